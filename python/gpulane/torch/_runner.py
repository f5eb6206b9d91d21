"""Starting a group's operations: on which team and stream, and with what `Work`."""

from __future__ import annotations

import atexit
import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _callbacks, _errors
from .._native import Request
from ._collectives import plain
from ._futures import Deliveries
from ._teams import Teams
from ._work import Finished, Started, Work, as_torch_error

Tensors = list[Tensor]

# How long the interpreter's exit waits for collectives that the program has not waited for, since other ranks need them.
SECONDS_AT_EXIT = 5
_AS_IS = contextlib.nullcontext()


class _Barrier(Work):
    """An asynchronous one, which leaves the rank's earlier collectives to `wait`."""

    def __init__(self, request: Request[None], drain: Callable[[], None]) -> None:
        super().__init__(Started([request]), [], None, None)
        self._drain = drain

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        super().wait(timeout)
        self._drain()
        return True


class Runner:
    def __init__(self, teams: Teams) -> None:
        self.teams, self.deliveries, self.finished = teams, Deliveries(), Finished()
        # For each GPU, where asynchronous collectives run beside the caller's kernels.
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._unfinished: set[Work] = set()
        self.coalesced: list[Work] | None = None
        # Once the main thread has ended, no other can be started.
        _callbacks.start_thread()
        _RUNNERS.add(self)

    def collective(self, start: Callable[..., Started], args: tuple[Any, ...], result: Tensors, read: Tensors, is_async: bool) -> Work:
        """Calls `start` with the tensors' team and `args`. `result` has the tensors that it writes, and `read` the others."""
        self.deliveries.let_run()
        tensors = [plain(tensor) for tensor in result + read]
        if tensors[-1].is_sparse:
            raise dist.DistBackendError("gpulane: only all_reduce takes sparse tensors")
        try:
            team = self.teams.on(device := tensors[-1].get_device())
            stream = self._stream_after(device, tensors) if is_async and device >= 0 else None
            with torch.no_grad(), _AS_IS if stream is None else torch.cuda.stream(stream):
                started = start(team, *args)
        except _errors.Error as error:
            raise as_torch_error(error) from error
        if is_async:
            work = self._coalesce(Work(started, result, stream, None))
            work.deliveries = self.deliveries
            self._unfinished.add(work)
            work.when_finished(lambda: self._unfinished.discard(work))
            return work
        self.wait(*started.requests)
        if started.finish is not None:
            with torch.no_grad():
                started.finish()
        return self.finished

    def _stream_after(self, device: int, tensors: Tensors) -> torch.cuda.Stream:
        if (stream := self._streams.get(device)) is None:
            stream = self._streams[device] = torch.cuda.Stream(device, priority=-1)
        stream.wait_stream(torch.cuda.current_stream(device))
        for tensor in tensors:
            if not tensor.is_sparse:
                tensor.record_stream(stream)
        return stream

    def wait(self, *requests: Request[Any]) -> Work:
        try:
            for request in requests:
                request.wait()
        except _errors.Error as error:
            raise as_torch_error(error) from error
        return self.finished

    def message(self, kind: type[Work], start: Callable[..., Started], tensor: Tensor, rank: int | None, tag: int) -> Work:
        try:
            with torch.no_grad():
                started = start(plain(tensor), rank, tag)
        except _errors.Error as error:
            raise as_torch_error(error) from error
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda and started.finish else None
        return self._coalesce(kind(started, [tensor], stream, self.teams.timeout))

    def _coalesce(self, work: Work) -> Work:
        if self.coalesced is not None:
            self.coalesced.append(work)
        return work

    def barrier(self, is_async: bool) -> Work:
        """It comes after this rank's earlier collectives, and reports the failure of any that ran on a GPU."""
        if is_async:
            self.deliveries.let_run()
        else:
            self.drain()
        try:
            request = self.teams.host.barrier()
        except _errors.Error as error:
            raise as_torch_error(error) from error
        return _Barrier(request, self.drain) if is_async else self.wait(request)

    def drain(self) -> None:
        self.deliveries.let_run()
        for work in self._unfinished.copy():
            work.wait()
        for device, team in list(self.teams.gpus.items()):
            for stream in filter(None, (self._streams.get(device), torch.cuda.current_stream(device))):
                stream.synchronize()
            try:
                team.status()
            except _errors.Error as error:
                raise as_torch_error(error) from error

    def shut_down(self) -> None:
        try:
            self.drain()
        except RuntimeError as error:
            logging.getLogger("gpulane").error("a collective of this group has failed, and its results are invalid: %s", error)
        self.teams.close()


_RUNNERS: weakref.WeakSet[Runner] = weakref.WeakSet()


@atexit.register
def _let_collectives_end() -> None:
    deadline = time.monotonic() + SECONDS_AT_EXIT
    for work in [work for runner in list(_RUNNERS) for work in runner._unfinished.copy()]:
        with contextlib.suppress(RuntimeError, _errors.Error):
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-3)))
