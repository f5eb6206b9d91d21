"""Where and when the callbacks of a work's future run.

A callback may start more collectives and wait for them, as PowerSGD's do. NCCL's futures are complete at once, so such collectives
come before any that the program starts later. Ours may complete later, and every rank must still get that same order.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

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


def delivery(complete: Callable[[], None], among: Deliveries | None) -> Callable[[], None]:
    """Gives a function that has another thread call `complete`."""
    delivered, pending = threading.Event(), set() if among is None else among.pending
    pending.add(delivered)

    def deliver() -> None:
        THREAD.is_in_callback = True
        try:
            complete()
        finally:
            delivered.set()
            pending.discard(delivered)

    def submit() -> None:
        # The interpreter may be exiting.
        with contextlib.suppress(RuntimeError):
            _POOL.submit(deliver)

    return submit
