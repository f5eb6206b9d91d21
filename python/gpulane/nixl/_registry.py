"""An agent's own worker and registered memory."""

from __future__ import annotations

import threading

from .. import _errors
from .._native import Context, RawBuffer, Region
from ._bindings import DRAM_SEG, VRAM_SEG, nixlBackendError, nixlNotFoundError, nixlRegDList
from ._directory import HOST, Entry, Memory
from ._metadata import AgentMetadata

# NIXL keeps any number of unread notifications. This is the most that gpulane can be told to.
RECEIVE_WINDOW = 1 << 30


class Registry:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        # A worker takes memory of any GPU.
        self.worker = Context(receive_window=RECEIVE_WINDOW).worker()
        self._edition = 0
        # By type, device, address and length, with how often each has been registered.
        self._entries: dict[tuple[int, ...], tuple[Entry, int]] = {}
        self._memory: Memory | None = None

    @property
    def memory(self) -> Memory:
        if (memory := self._memory) is None:
            with self._lock:
                memory = self._memory = Memory("this agent", (entry for entry, _ in self._entries.values()))
        return memory

    def metadata(self, descs: nixlRegDList | None = None) -> AgentMetadata:
        with self._lock:
            entries = [self._entries[key][0] for key in (self._entries if descs is None else self._keys_of(descs))]
            return AgentMetadata(self._name, self.worker.address, self._edition, descs is not None, entries)

    def _keys_of(self, descs: nixlRegDList) -> list[tuple[int, ...]]:
        keys: list[tuple[int, ...]] = [(descs.getType(), device, address, length) for address, length, device, _ in descs._tuples()]
        for _, device, address, length in (key for key in keys if key not in self._entries):
            raise nixlNotFoundError(f"this agent has no registration of exactly {length} bytes at {address:#x} on device {device}")
        return keys

    def register(self, descs: nixlRegDList) -> None:
        """All of them, or none."""
        if (kind := descs.getType()) not in (DRAM_SEG, VRAM_SEG):
            raise nixlNotFoundError(f"gpulane.nixl moves only DRAM and VRAM, and has no back end for {kind.name}")
        with self._lock:
            changed: dict[tuple[int, ...], tuple[Entry, int]] = {}
            for address, length, device, _ in descs._tuples():
                key = (kind, device, address, length)
                if key not in self._entries and key not in changed:
                    region = self._region(address, length, kind == VRAM_SEG)
                    place = HOST if region.cuda_ordinal is None else region.cuda_ordinal
                    changed[key] = (Entry(kind, device, address, length, place, self._edition + 1, region), 0)
                entry, count = changed.get(key) or self._entries[key]
                changed[key] = (entry, count + 1)
            self._entries.update(changed)
            self._edition, self._memory = self._edition + 1, None

    def _region(self, address: int, length: int, is_on_gpu: bool) -> Region:
        try:
            region = self.worker.register(RawBuffer(address, length, None))
        except _errors.Error as error:
            raise nixlBackendError(f"cannot register {length} bytes at {address:#x}: {error}") from error
        if is_on_gpu and length and region.cuda_ordinal is None:
            raise nixlBackendError(f"the {length} bytes at {address:#x} are called VRAM, but are host memory")
        return region

    def deregister(self, descs: nixlRegDList | None) -> None:
        """None is everything. Once it has returned, no peer and no transfer touches the memory."""
        regions = []
        with self._lock:
            for key in list(self._entries) if descs is None else self._keys_of(descs):
                entry, count = self._entries.pop(key, (None, 0))
                if entry is not None and count > 1 and descs is not None:
                    self._entries[key] = (entry, count - 1)
                elif entry is not None and isinstance(entry.region, Region):
                    regions.append(entry.region)
            self._edition, self._memory = self._edition + 1, None
        for request in [region.deregister() for region in regions]:
            request.wait()
