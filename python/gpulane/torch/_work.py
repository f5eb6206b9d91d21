"""The `Work` of a collective, a send or a receive."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _errors
from .._native import Request
from ._callers import untraced
from ._futures import THREAD, Deliveries, delivery


class Started(NamedTuple):
    """What a call has started."""

    requests: Sequence[Request[Any]]
    # Moves the result from temporary tensors to the caller's, once the requests have ended.
    finish: Callable[[], object] | None = None
    # These must end too, but may fail.
    unchecked: Sequence[Request[Any]] = ()


@untraced
class Work(dist.Work):
    """`wait` makes the caller's current stream follow the work. It blocks the host only while the CPU has a part in that."""

    # Those of its group, if it is a collective.
    deliveries: Deliveries | None = None

    def __init__(self, started: Started, result: list[torch.Tensor], stream: torch.cuda.Stream | None, timeout: float | None) -> None:
        """`stream` is the one that the requests are ordered on, if they have GPU tensors."""
        super().__init__()
        self._started: Started | None = started
        self._requests, self._result, self._stream, self._timeout = [*started.requests, *started.unchecked], result, stream, timeout
        self._lock = threading.RLock()
        self._event: torch.cuda.Event | None = None
        self._error: Exception | None = None
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        if started.finish is not None or stream is not None:
            self._when_ended(self._finish)

    def _when_ended(self, call: Callable[[], None]) -> None:
        for request in self._requests:
            if not request.test():
                return request.add_done_callback(lambda _: self._when_ended(call))
        call()

    def _finish(self) -> None:
        with self._lock:
            if (started := self._started) is None:
                return
            try:
                for request in started.requests:
                    request.wait()
                if started.finish is not None:
                    with torch.no_grad(), self._on_stream():
                        started.finish()
                if self._stream is not None:
                    self._event = self._stream.record_event()
            except Exception as error:
                self._error = error
            self._started = None

    def _on_stream(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for request in self._requests:
            try:
                request.wait(timeout.total_seconds() or self._timeout)
            except _errors.Error as error:
                if not request.test():
                    raise as_torch_error(error) from error
        self._finish()
        if self._error is not None:
            raise as_torch_error(self._error)
        if self._event is not None and self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        with self._lock:
            if self._future is not None:
                return self._future
            # PyTorch's own code does not see an exception that Python has set on a future, but it does see a callback's.
            ended: torch.futures.Future[None] = torch.futures.Future(devices=list({t.device for t in self._result if t.is_cuda}))
            future = self._future = ended.then(lambda _: self._outcome())
        if (THREAD.is_in_callback and self.deliveries is not None) or all(request.test() for request in self._requests):
            ended.set_result(None)
        else:
            # With no Python caller it is DDP's own, which starts nothing from its callbacks and should not be held up.
            self._when_ended(delivery(lambda: ended.set_result(None), self.deliveries if sys._getframe().f_back else None))
        return future

    def _outcome(self) -> list[torch.Tensor]:
        self.wait()
        return self._result

    def is_completed(self) -> bool:
        if not all(request.test() for request in self._requests):
            return False
        self._finish()
        return self._event is None or self._event.query()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return as_torch_error(self._error) if self.is_completed() and self._error is not None else None

    def result(self) -> list[torch.Tensor]:
        return self._result

    def synchronize(self) -> None:
        self.wait()


@untraced
class Finished(Work):
    """That of every call that is not asynchronous."""

    def __init__(self) -> None:
        super().__init__(Started([]), [], None, None)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return True


def as_torch_error(error: Exception) -> Exception:
    """Programs catch what PyTorch's own backends raise, which is a RuntimeError."""
    if not isinstance(error, _errors.Error):
        return error
    reason = "the timeout passed while waiting for another rank" if isinstance(error, _errors.TimeoutError) else error
    theirs = dist.DistBackendError(f"gpulane: {reason}")
    theirs.__cause__ = error
    return theirs
