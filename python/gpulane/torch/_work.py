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
from ._futures import THREAD, Deliveries, Future, WatchedFuture, deliver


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
        self._is_inference = torch.is_inference_mode_enabled()
        if started.finish is not None:
            self._when_ended(self._finish)

    def _when_ended(self, call: Callable[[], object]) -> None:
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
                    with torch.inference_mode(self._is_inference), torch.no_grad(), self._on_stream():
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

    def when_finished(self, call: Callable[[], object]) -> None:
        def finish_and_call() -> None:
            self._finish()
            call()

        self._when_ended(finish_and_call)

    def get_future(self) -> Future:
        # DDP's own hook calls from C++, where an error must be PyTorch's own kind. It starts no collectives from its callbacks.
        caller = sys._getframe().f_back
        if caller is None or caller.f_code.co_name == "_engine_run_backward":
            return self.plain_future()
        future = WatchedFuture(self._devices(), self.deliveries)
        self._complete(lambda: future.complete(self._outcome))
        return future

    def plain_future(self) -> Future:
        """C++ does not see an exception that Python has set on a future, but it does see a callback's."""
        ended: torch.futures.Future[None] = torch.futures.Future(devices=self._devices())
        future = ended.then(lambda _: self._outcome())
        self._complete(lambda: ended.set_result(None))
        return future

    def _devices(self) -> list[Any]:
        return list({tensor.device for tensor in self._result if tensor.is_cuda})

    def _complete(self, complete: Callable[[], None]) -> None:
        if (THREAD.is_in_callback and self.deliveries is not None) or all(request.test() for request in self._requests):
            complete()
        else:
            self._when_ended(lambda: deliver(complete))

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
