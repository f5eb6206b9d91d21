"""PyTorch's collectives as a team's. Tensors that a team cannot take pass through contiguous ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgumentError
from .._native import Request, Team
from ._work import Started

Op = Literal["sum", "product", "min", "max", "average"]
# A `dist.ReduceOp`, whose stub lacks its fields.
ReduceOp = Any
_R: Any = dist.ReduceOp
_OPS: dict[int, Op] = {int(_R.SUM): "sum", int(_R.PRODUCT): "product", int(_R.MIN): "min", int(_R.MAX): "max", int(_R.AVG): "average"}
_BITWISE = {int(_R.BAND): torch.bitwise_and, int(_R.BOR): torch.bitwise_or, int(_R.BXOR): torch.bitwise_xor}
_ON_BOOLS: dict[Op, Op] = {"sum": "max", "max": "max", "product": "min", "min": "min"}


def plain(tensor: Tensor) -> Tensor:
    """A functional collective, as in tensor parallelism, gives a wrapper with no memory, which stands for a result that is to come."""
    return tensor if type(tensor) is Tensor or not hasattr(tensor, "trigger_wait") else tensor.trigger_wait()


def dense(tensor: Tensor) -> Tensor:
    return plain(tensor).resolve_conj().resolve_neg().contiguous()


def sink(tensor: Tensor) -> Tensor:
    """Memory for a result that is to end up in `tensor`."""
    is_direct = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return plain(tensor) if is_direct else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def into(tensor: Tensor, used: Tensor, request: Request[Any]) -> Started:
    return Started([request], None if used is plain(tensor) else lambda: tensor.copy_(used))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _into_each(tensors: Sequence[Tensor], start: Callable[[Tensor], Request[None]]) -> Started:
    whole = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    parts = whole.split([tensor.numel() for tensor in tensors])
    return Started([start(whole)], lambda: [tensor.copy_(part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True)])


def _check_list(team: Team, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != team.size:
        raise InvalidArgumentError(f"the list has {len(tensors)} tensors, but the group has {team.size} ranks")
    if any((tensor.dtype, tensor.device) != (like.dtype, like.device) for tensor in tensors):
        raise InvalidArgumentError(f"every tensor in the list must be {like.dtype} on {like.device}")


def _reduction(op: ReduceOp, source: Tensor) -> tuple[Op, Tensor]:
    """The team's reduction, and what it is to reduce."""
    if (code := int(op.op)) == int(_R.PREMUL_SUM):
        return "sum", source * op.__getstate__()[1]
    if code not in _OPS or (source.dtype is torch.bool and _OPS[code] not in _ON_BOOLS):
        raise InvalidArgumentError(f"cannot reduce {source.dtype} with {op.op}")
    if source.is_complex() and _OPS[code] not in ("sum", "average"):
        raise InvalidArgumentError(f"complex numbers have no {_OPS[code]}")
    return (_ON_BOOLS[_OPS[code]] if source.dtype is torch.bool else _OPS[code]), source


def _numbers(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _folded(team: Team, result: Tensor | None, op: ReduceOp, source: Tensor, start: Callable[..., Request[None]]) -> Started:
    """A bitwise reduction, which a team lacks: `start` gathers every rank's share, and PyTorch combines them."""
    if source.is_floating_point() or source.is_complex():
        raise InvalidArgumentError(f"cannot reduce {source.dtype} with {op.op}")
    shares = source.new_empty((team.size, *(source if result is None else result).shape))
    request, combine = start(dense(source), out=shares, stream_ordered=True), _BITWISE[int(op.op)]
    return Started([request], None if result is None else lambda: result.copy_(functools.reduce(combine, shares.unbind())))


def reduce(team: Team, tensor: Tensor, op: ReduceOp, root: int | None) -> Started:
    """With no root, every rank gets the result."""
    result = tensor if root in (None, team.rank) else None
    if int(op.op) in _BITWISE:
        return _folded(team, result, op, tensor, team.all_gather)
    name, source = _reduction(op, tensor)
    used = dense(source)
    start = team.all_reduce if root is None else functools.partial(team.reduce, root=root)
    request = start(_numbers(used), op=name, stream_ordered=True)
    return Started([request]) if result is None else into(tensor, used, request)


def all_reduce(team: Team, tensor: Tensor, op: ReduceOp) -> Started:
    return reduce(team, tensor, op, None)


def all_reduce_sparse(team: Team, tensor: Tensor, whole: Tensor, op: ReduceOp) -> Started:
    """`whole` is the tensor's dense form, in which it travels."""
    return together([all_reduce(team, whole, op), Started([], lambda: tensor.copy_(whole.to_sparse(tensor.sparse_dim())))])


def reduce_scatter(team: Team, output: Tensor, source: Tensor, op: ReduceOp) -> Started:
    if int(op.op) in _BITWISE:
        return _folded(team, output, op, source, team.all_to_all)
    (name, source), used = _reduction(op, source), sink(output)
    return into(output, used, team.reduce_scatter(_numbers(dense(source)), name, out=_numbers(used), stream_ordered=True))


def reduce_scatter_list(team: Team, output: Tensor, sources: Sequence[Tensor], op: ReduceOp) -> Started:
    _check_list(team, sources, output)
    if sources[team.rank].numel() != output.numel():
        raise InvalidArgumentError(f"the output has {output.numel()} elements, but this rank's input {sources[team.rank].numel()}")
    if len({source.numel() for source in sources}) == 1:
        return reduce_scatter(team, output, _joined(sources), op)
    copies = [source.clone(memory_format=torch.contiguous_format) for source in sources]
    all_started = together([reduce(team, copy, op, root) for root, copy in enumerate(copies)])
    return together([all_started, Started([], lambda: output.copy_(copies[team.rank].view(output.shape)))])


def broadcast(team: Team, tensor: Tensor, root: int) -> Started:
    used = dense(tensor) if root == team.rank else sink(tensor)
    return into(used if root == team.rank else tensor, used, team.broadcast(used, root, stream_ordered=True))


def all_gather(team: Team, output: Tensor, source: Tensor) -> Started:
    return into(output, used := sink(output), team.all_gather(dense(source), out=used, stream_ordered=True))


def all_gather_list(team: Team, outputs: Sequence[Tensor], source: Tensor) -> Started:
    _check_list(team, outputs, source)
    if outputs[team.rank].numel() != source.numel():
        raise InvalidArgumentError(f"the input has {source.numel()} elements, but this rank's output {outputs[team.rank].numel()}")
    if len({output.numel() for output in outputs}) == 1:
        return _into_each(outputs, lambda whole: team.all_gather(dense(source), out=whole, stream_ordered=True))
    outputs[team.rank].copy_(source.reshape(outputs[team.rank].shape))
    return together([broadcast(team, output, root) for root, output in enumerate(outputs)])


def gather(team: Team, outputs: Sequence[Tensor], source: Tensor, root: int) -> Started:
    if root != team.rank:
        return Started([team.gather(dense(source), root, stream_ordered=True)])
    _check_list(team, outputs, source)
    return _into_each(outputs, lambda whole: team.gather(dense(source), root, out=whole, stream_ordered=True))


def scatter(team: Team, output: Tensor, sources: Sequence[Tensor], root: int) -> Started:
    used = sink(output)
    if root != team.rank:
        return into(output, used, team.scatter(used, root, stream_ordered=True))
    _check_list(team, sources, output)
    return into(output, used, team.scatter(_joined(sources), root, out=used, stream_ordered=True))


def _counts(team: Team, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """The elements for each rank, of a tensor that is split along its first axis."""
    total = tensor.shape[0] if tensor.dim() else 1
    rows = rows or [total // team.size] * team.size
    if len(rows) != team.size or sum(rows) != total:
        raise InvalidArgumentError(f"a tensor of {total} rows cannot be split as {list(rows)} among {team.size} ranks")
    return [count * (tensor.numel() // max(total, 1)) for count in rows]


def all_to_all(team: Team, output: Tensor, source: Tensor, output_rows: Sequence[int], source_rows: Sequence[int]) -> Started:
    counts, used = (_counts(team, source, source_rows), _counts(team, output, output_rows)), sink(output)
    return into(output, used, team.all_to_all_v(dense(source), *counts, out=used, stream_ordered=True))


def all_to_all_list(team: Team, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> Started:
    for tensors in (sources, outputs):
        _check_list(team, tensors, sources[0])
    sent, received = ([tensor.numel() for tensor in tensors] for tensors in (sources, outputs))
    return _into_each(outputs, lambda whole: team.all_to_all_v(_joined(sources), sent, received, out=whole, stream_ordered=True))


def together(each: Sequence[Started]) -> Started:
    finishes = [started.finish for started in each if started.finish is not None]
    requests = [request for started in each for request in started.requests]
    return Started(requests, (lambda: [finish() for finish in finishes]) if finishes else None)
