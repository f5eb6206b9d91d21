"""The process group. Its methods have the names and arguments by which PyTorch calls them."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store, _create_work_from_future  # type: ignore[attr-defined]

from .. import _errors
from . import _collectives as collectives
from ._callers import is_for_join, untraced
from ._messages import Messages, Receiving
from ._runner import Runner, Tensors
from ._teams import Teams
from ._work import Started, Work, as_torch_error

# One of PyTorch's classes of options, a bare reduction or root, or None.
Options = Any

_SUM: Any = dist.ReduceOp.SUM


def _op_of(opts: Options) -> dist.ReduceOp:
    op = getattr(opts, "reduceOp", opts)
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(dist.ReduceOp.SUM if op is None else op)


def _only(tensors: Sequence[Any]) -> Any:  # noqa: ANN401
    if len(tensors) != 1:
        raise ValueError(f"gpulane takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


@untraced
class ProcessGroupGpulane(dist.ProcessGroup):
    """What `init_process_group("gpulane")` and `new_group` give."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        try:
            self._teams = Teams(store, rank, size, timeout)
        except _errors.Error as error:
            raise as_torch_error(error) from error
        self._messages = Messages(self._teams.host)
        self._store, self._name, self._description = store, "", ""
        self._runner = Runner(self._teams)

    def _start(self, start: Callable[..., Started], args: tuple[Any, ...], result: Tensors, read: Tensors, opts: Options) -> Work:
        return self._runner.collective(start, args, result, read, getattr(opts, "asyncOp", True))

    def _start_each(
        self, start: Callable[..., Started], each: Sequence[tuple[Any, ...]], result: Tensors, read: Tensors, opts: Options
    ) -> Work:
        if not result:
            return self._runner.finished
        return self._start(lambda team: collectives.together([start(team, *args) for args in each]), (), result, read, opts)

    # Collectives

    def allreduce(self, tensors: Tensors | Tensor, opts: Options = None) -> dist.Work:
        if type(opts) is dist.AllreduceOptions and not opts.asyncOp and len(tensors) == 1 and opts.reduceOp == _SUM:
            # Short sums are the calls whose latency counts, so they go straight to the team. One that it refuses has not started.
            if self._runner.deliveries.pending:
                self._runner.deliveries.let_run()
            try:
                request = self._teams.on(tensors[0].get_device()).all_reduce(tensors[0], stream_ordered=True)
            except _errors.InvalidArgumentError:
                pass
            except _errors.Error as error:
                raise as_torch_error(error) from error
            else:
                return self._runner.wait(request)
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if (tensor := _only(tensors)).is_sparse:
            return self._start(collectives.all_reduce_sparse, (tensor, whole := tensor.to_dense(), _op_of(opts)), tensors, [whole], opts)
        work = self._start(collectives.all_reduce, (tensor, _op_of(opts)), tensors, [], opts)
        return _create_work_from_future(work.plain_future()) if is_for_join() else work

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        return self._start_each(collectives.all_reduce, [(tensor, _op_of(opts)) for tensor in tensors], tensors, [], opts)

    def reduce(self, tensors: Tensors, opts: Options) -> Work:
        return self._start(collectives.reduce, (_only(tensors), _op_of(opts), opts.rootRank), tensors, [], opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Options = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._start(collectives.broadcast, (_only(tensors), getattr(opts, "rootRank", opts)), tensors, [], opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        return self._start(collectives.all_gather_list, (_only(outputs), _only(inputs)), outputs[0], inputs, opts)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self._start(collectives.all_gather, (output, input), [output], [input], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options = None) -> Work:
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise ValueError(f"each rank's list of outputs must have {len(inputs)} tensors, as the inputs have")
        each = list(zip(zip(*outputs, strict=True), inputs, strict=True))
        return self._start_each(collectives.all_gather_list, each, [tensor for of_rank in outputs for tensor in of_rank], inputs, opts)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        return self._start_each(collectives.all_gather, list(zip(outputs, inputs, strict=True)), outputs, inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = None) -> Work:
        return self._start(collectives.reduce_scatter_list, (_only(outputs), _only(inputs), _op_of(opts)), outputs, inputs[0], opts)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self._start(collectives.reduce_scatter, (output, input, _op_of(opts)), [output], [input], opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        each = [(output, input, _op_of(opts)) for output, input in zip(outputs, inputs, strict=True)]
        return self._start_each(collectives.reduce_scatter, each, outputs, inputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options) -> Work:
        gathered = _only(outputs) if outputs else []
        return self._start(collectives.gather, (gathered, _only(inputs), opts.rootRank), gathered, inputs, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options) -> Work:
        scattered = _only(inputs) if inputs else []
        return self._start(collectives.scatter, (_only(outputs), scattered, opts.rootRank), outputs, scattered, opts)

    def alltoall_base(self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Options = None) -> Work:
        return self._start(collectives.all_to_all, (output, input, output_rows, input_rows), [output], [input], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = None) -> Work:
        return self._start(collectives.all_to_all_list, (outputs, inputs), outputs, inputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        parts = list(output.view(self.size(), -1).unbind()) if opts.rootRank == self.rank() else None
        return self.gather([parts] if parts else [], [input], opts)

    # The names that later releases of PyTorch call.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def barrier(self, opts: Options = None) -> Work:
        return self._runner.barrier(getattr(opts, "asyncOp", True))

    # Sends and receives

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._runner.message(Work, self._messages.send, _only(tensors), dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._runner.message(Receiving, self._messages.recv, _only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._runner.message(Receiving, self._messages.recv, _only(tensors), None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._runner.coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._runner.coalesced = self._runner.coalesced or [], None
        requests = [request for work in works for request in work._requests]
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        return Work(Started([], lambda: [work.wait() for work in works], requests), [], stream, self._teams.timeout)

    # The group itself

    def shutdown(self) -> None:
        self._runner.shut_down()

    def abort(self) -> None:
        self._teams.close()

    def getBackendName(self) -> str:
        return "gpulane"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """None while PyTorch sets the group up, or it would attach its flight recorder, which needs a backend object."""
        return [torch.device("cpu"), torch.device("cuda")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> types.SimpleNamespace:
        """PyTorch keeps no backend object for a group that is written in Python, but asks one what it supports."""
        return types.SimpleNamespace(supports_splitting=False, supports_coalescing=False, supports_time_estimate=False)
