"""A remote agent, and the notifications between agents."""

from __future__ import annotations

import threading

from .. import _errors
from .._native import Endpoint, Worker
from ._bindings import nixlBackendError, nixlNotFoundError, nixlRemoteDisconnectError
from ._directory import Memory
from ._metadata import AgentMetadata

TAG = 1


def as_bytes(text: bytes | str) -> bytes:
    return text.encode() if isinstance(text, str) else memoryview(text).tobytes()


def header_of(name: str) -> bytes:
    """What precedes an agent's notifications, as the receiver may never have heard of it."""
    encoded = name.encode()
    return len(encoded).to_bytes(4, "little") + encoded


class _Lost(nixlRemoteDisconnectError, nixlNotFoundError):
    """For a list or a transfer whose agent was forgotten after a disconnect. NIXL raises either."""


class Peer:
    def __init__(self, name: str, endpoint: Endpoint, worker_id: int) -> None:
        self.name, self.worker_id = name, worker_id
        self.memory = Memory(f"agent {name!r}")
        self._endpoint: Endpoint | None = endpoint
        # That of the newest whole metadata.
        self._edition = -1
        self._stale = nixlNotFoundError

    @property
    def is_known(self) -> bool:
        return self._endpoint is not None

    @property
    def endpoint(self) -> Endpoint:
        if (endpoint := self._endpoint) is None:
            raise self._stale(f"agent {self.name!r} was removed or lost; add it again, and make its lists and transfers anew")
        return endpoint

    def forget(self) -> None:
        """The connection ends once its transfers have."""
        self._endpoint = None

    def learn(self, metadata: AgentMetadata) -> None:
        """Metadata may arrive in any order. The newest whole one says which of the older regions are left."""
        if metadata.edition <= self._edition:
            return
        kept = [entry for entry in self.memory.entries if metadata.is_partial or entry.edition > metadata.edition]
        entries = {entry[:4]: entry for entry in sorted([*kept, *metadata.entries], key=lambda entry: entry.edition)}
        self.memory = Memory(self.memory.owner, entries.values())
        if not metadata.is_partial:
            self._edition = metadata.edition

    def failure(self, error: _errors.Error) -> _errors.Error:
        """NIXL's exception for one of gpulane's."""
        if isinstance(error, _errors.PeerError):
            self._stale = _Lost
            self.forget()
            return nixlRemoteDisconnectError(f"agent {self.name!r}: {error}")
        return nixlBackendError(f"a transfer with agent {self.name!r} has failed: {error}")


class Inbox:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._next = worker.recv_bytes(TAG)

    def drain_into(self, notifs: dict[str, list[bytes]]) -> dict[str, list[bytes]]:
        with self._lock:
            while self._next.test():
                ended, self._next = self._next, self._worker.recv_bytes(TAG)
                try:
                    message, _ = ended.wait()
                except _errors.PeerError:
                    # The sender died in the middle of a long one.
                    continue
                end = 4 + int.from_bytes(message[:4], "little")
                notifs.setdefault(message[4:end].decode(), []).append(message[end:])
        return notifs
