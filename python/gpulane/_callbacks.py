"""The thread that learns when requests may have ended. It runs their callbacks, and wakes the tasks that await them."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ._native import Request, next_woken

T = TypeVar("T")

# By the id of the request: what to call each time that it may have ended.
_watchers: dict[int, list[Callable[[], None]]] = {}
_lock = threading.RLock()
# Held while callbacks run, and while what they kept is freed.
_running = threading.Lock()


@functools.cache
def _start_once() -> None:
    threading.Thread(target=_serve, name="gpulane-callbacks", daemon=True).start()


def start_thread() -> None:
    with _lock:
        _start_once()


class _EndOfCallbacks:
    """Lets the running callback end, and starts no more: stopping the thread within another library crashes the process."""

    def __del__(self) -> None:
        _running.acquire(timeout=1)


# Every exit handler may still need callbacks. Their arguments are dropped after the last has run, and before threads are stopped.
atexit.register(id, _EndOfCallbacks())


def _serve() -> None:
    while True:
        token = next_woken()
        with _running:
            _tell_watchers(token)


def _tell_watchers(token: int) -> None:
    with _lock:
        watchers = list(_watchers.get(token, ()))
    for watcher in watchers:
        try:
            watcher()
        except BaseException:
            logging.getLogger("gpulane").exception("a request's callback has raised")


def _watch(request: Request[Any], watcher: Callable[[], None]) -> None:
    with _lock:
        _start_once()
        _watchers.setdefault(id(request), []).append(watcher)


def _unwatch(request: Request[Any], watcher: Callable[[], None]) -> bool:
    """Says whether it was watching."""
    with _lock:
        if watcher not in (watchers := _watchers.get(id(request), [])):
            return False
        watchers.remove(watcher)
        if not watchers:
            del _watchers[id(request)]
        return True


class _Callback:
    def __init__(self, request: Request[T], callback: Callable[[Request[T]], object]) -> None:
        self._request, self._callback = request, callback

    def __call__(self) -> None:
        if self._request._test_or_wake(id(self._request)) and _unwatch(self._request, self):
            self._callback(self._request)


def add(request: Request[T], callback: Callable[[Request[T]], object]) -> None:
    # After a fork this raises, before the lock is needed.
    if request._test_or_wake(id(request)):
        callback(request)
    else:
        _watch(request, watcher := _Callback(request, callback))
        watcher()


async def result_of(request: Request[T]) -> T:
    """Only the task itself tests the request, so one that is cancelled has taken no message."""
    if not request._test_or_wake(id(request)):
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            # The loop may have been closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(woken.set)

        _watch(request, wake)
        try:
            while not request._test_or_wake(id(request)):
                await woken.wait()
                woken.clear()
        except asyncio.CancelledError:
            request._abandon()
            raise
        finally:
            _unwatch(request, wake)
    return request.wait()
