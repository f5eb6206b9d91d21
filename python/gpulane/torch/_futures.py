"""Where and when the callbacks of a work's future run.

A callback may start more collectives and wait for them, as PowerSGD's do. NCCL's futures are complete at once, so such collectives
come before any that the program starts later. Ours may complete later, and every rank must still get that same order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

Future: TypeAlias = torch.futures.Future[list[torch.Tensor]]

# Its threads start as they are needed. A callback that blocks must not hold up other futures.
_POOL = ThreadPoolExecutor(1024, "gpulane-futures")


class _Thread(threading.local):
    is_in_callback = False


THREAD = _Thread()


class Deliveries:
    """The futures of a group's collectives whose callbacks have yet to run."""

    def __init__(self) -> None:
        self.pending: set[threading.Event] = set()

    def let_run(self) -> None:
        if not THREAD.is_in_callback:
            for delivered in self.pending.copy():
                delivered.wait()


class WatchedFuture(torch.futures.Future[list[torch.Tensor]]):
    """Once it has a callback, the group's next collective waits for that to have run."""

    def __init__(self, devices: list[Any], among: Deliveries | None) -> None:
        super().__init__(devices=devices)
        self._delivered, self._pending = threading.Event(), set() if among is None else among.pending

    def _watch(self) -> None:
        self._pending.add(self._delivered)
        if self._delivered.is_set():
            self._pending.discard(self._delivered)

    def then(self, callback: Callable[[Future], Any]) -> torch.futures.Future[Any]:
        self._watch()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Future], None]) -> None:
        self._watch()
        super().add_done_callback(callback)

    def complete(self, outcome: Callable[[], list[torch.Tensor]]) -> None:
        try:
            result = outcome()
        except Exception as error:
            self.set_exception(error)  # type: ignore[arg-type]
        else:
            self.set_result(result)
        finally:
            self._delivered.set()
            self._pending.discard(self._delivered)


def deliver(complete: Callable[[], None]) -> None:
    """Has another thread call it, or this one if the interpreter is exiting and starts no more."""
    once = threading.Lock()

    def run() -> None:
        # A pool that could not start a thread has still queued the call.
        if once.acquire(blocking=False):
            THREAD.is_in_callback = True
            try:
                complete()
            finally:
                THREAD.is_in_callback = False

    try:
        _POOL.submit(run)
    except RuntimeError:
        run()
