"""The handles of prepared lists and of transfers."""

from __future__ import annotations

import time
from collections.abc import Iterator

from .. import _errors
from .._native import Batch, Endpoint, Request
from ._batches import Prepared
from ._bindings import nixlInvalidParamError, nixlNotPostedError, nixlRepostActiveError, nixlXferTelemetry
from ._peer import TAG, Peer, as_bytes

# The longest notification that travels with its batch, from docs/rma.md.
MAX_NOTIFICATION = 4096
# How long, in seconds, a transfer's first release waits for it to end.
PATIENCE = 2


class nixl_prepped_dlist_handle:
    __slots__ = ("_peer", "_prepared")

    def __init__(self, prepared: Prepared, peer: Peer | None) -> None:
        self._prepared: Prepared | None = prepared
        # None for the local side.
        self._peer = peer

    def release(self) -> None:
        self._prepared = None


class _Several:
    """Batches that one request cannot carry with their notification. The last to end sends it, unless one has failed."""

    def __init__(self, endpoint: Endpoint, requests: list[Request[None]], notification: bytes | None) -> None:
        self._endpoint, self._requests, self._notification = endpoint, requests, notification
        self._outcome: Request[None] | None = None
        self._follow(iter(requests))

    def _follow(self, rest: Iterator[Request[None]]) -> None:
        for request in rest:
            if not request.test():
                return request.add_done_callback(lambda _: self._follow(rest))
        for request in self._requests:
            try:
                request.wait()
            except _errors.Error:
                self._outcome = request
                return
        self._outcome = self._requests[0] if self._notification is None else self._endpoint.send(TAG, self._notification)

    def test(self) -> bool:
        return self._outcome is not None and self._outcome.test()

    def wait(self) -> None:
        assert self._outcome is not None
        self._outcome.wait()


class nixl_xfer_handle:
    __slots__ = ("_batches", "_count", "_ended", "_header", "_is_read", "_notif", "_patience", "_peer", "_posted", "_request", "_started")

    def __init__(self, peer: Peer, is_read: bool, batches: list[Batch], count: int, header: bytes, notif: bytes | str) -> None:
        self._peer, self._is_read, self._batches, self._count, self._header = peer, is_read, batches, count, header
        self._notif = as_bytes(notif) if notif else b""
        self._request: Request[None] | _Several | None = None
        self._started = self._posted = self._ended = 0
        self._patience = PATIENCE

    def _post(self, notif: bytes | str) -> str:
        if not self._batches:
            raise nixlInvalidParamError("the transfer's handle has been released")
        if self._request is not None and not self._request.test():
            raise nixlRepostActiveError("the transfer is still in flight, so it cannot be posted again")
        if notif:
            self._notif = as_bytes(notif)
        endpoint, notification = self._peer.endpoint, self._header + self._notif if self._notif else None
        post = endpoint.get_batch if self._is_read else endpoint.put_batch
        self._started, self._ended = time.monotonic_ns(), 0
        if len(self._batches) > 1 or (notification and len(notification) > MAX_NOTIFICATION):
            self._request = _Several(endpoint, [post(batch) for batch in self._batches], notification)
        else:
            self._request = post(self._batches[0], notify=(TAG, notification) if notification else None)
        self._posted = time.monotonic_ns()
        return self._state()

    def _state(self) -> str:
        if (request := self._request) is None:
            raise nixlNotPostedError("the transfer has not been posted, or its handle has been released")
        if not request.test():
            return "PROC"
        try:
            request.wait()
        except _errors.Error as error:
            raise self._peer.failure(error) from error
        self._ended = self._ended or time.monotonic_ns()
        return "DONE"

    def _telemetry(self) -> nixlXferTelemetry:
        if self._state() != "DONE":
            raise nixlRepostActiveError("the transfer is still in flight, so it has no telemetry yet")
        post, whole = (-((self._started - end) // 1000) for end in (self._posted, self._ended))
        return nixlXferTelemetry(self._started // 1000, post, whole, sum(batch.nbytes for batch in self._batches), self._count)

    def release(self) -> None:
        """Once it has returned, the transfer touches no memory. Cancelling would not ensure that, as the peer may be copying."""
        if (request := self._request) is not None and not request.test():
            deadline, self._patience = time.monotonic() + self._patience, 0
            while not request.test():
                if time.monotonic() >= deadline:
                    raise nixlRepostActiveError("the transfer is still in flight; keep its memory, and release it again later")
                time.sleep(1e-4)
        self._request, self._batches = None, []
