"""Finding the region that holds each descriptor's bytes."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._native import Region, RemoteKey
from ._bindings import nixl_mem_t, nixlNotFoundError

Rows: TypeAlias = NDArray[np.uint64]

HOST = -1


class Entry(NamedTuple):
    """One registration, ours or a peer's."""

    type: nixl_mem_t
    # What the program called its device, which need not be true.
    device: int
    address: int
    length: int
    # Its owner's ordinal of its GPU, or HOST.
    place: int
    # The owner's count of changes when it was registered.
    edition: int
    region: Region | RemoteKey

    @property
    def key(self) -> RemoteKey:
        return self.region.key if isinstance(self.region, Region) else self.region


class Directory:
    """The registrations of one agent and one type of memory, as they were when it was made."""

    def __init__(self, owner: str, type: nixl_mem_t, entries: Iterable[Entry]) -> None:
        self.owner, self.type = owner, type
        self.entries = sorted((entry for entry in entries if entry.type == type), key=lambda entry: (entry.device, entry.address))
        self.regions: list[Any] = [entry.region for entry in self.entries]
        self.places = np.array([entry.place for entry in self.entries], np.int64)
        self.is_in_one_place = len(set(self.places.tolist())) <= 1
        self._starts = [(entry.device, entry.address) for entry in self.entries]
        # Registrations may overlap. Of those that start up to each one, this is the one that reaches furthest.
        reach = [(entry.device, entry.address + entry.length, entry.edition, nth) for nth, entry in enumerate(self.entries)]
        self._furthest = [best[3] for best in itertools.accumulate(reach, max)]
        self._table = np.array([(entry.device, entry.address, entry.length) for entry in self.entries], np.uint64).reshape(-1, 3)

    def missing(self, address: int, length: int, device: int) -> nixlNotFoundError:
        kind = self.type.name.removesuffix("_SEG")
        return nixlNotFoundError(f"{self.owner} has not registered the {length} bytes of {kind} at {address:#x} on device {device}")

    def find(self, desc: Sequence[int]) -> tuple[int, int, int]:
        """The descriptor's entry, its offset there and its length."""
        address, length, device = desc
        if after := bisect.bisect_right(self._starts, (device, address)):
            entry = self.entries[nth := self._furthest[after - 1]]
            if entry.device == device and address + length <= entry.address + entry.length:
                return nth, address - entry.address, length
        raise self.missing(address, length, device)

    def find_all(self, descs: Rows) -> Rows:
        """As `find`, for each row."""
        found, (addresses, lengths, devices) = np.empty((len(descs), 3), np.uint64), descs.T
        labels = devices[:1] if (devices == devices[:1]).all() else np.unique(devices)
        for device in labels.tolist():
            rows = slice(None) if len(labels) == 1 else devices == device
            first, end = (bisect.bisect_left(self._starts, (label,)) for label in (device, device + 1))
            if first == end:
                raise self.missing(*descs[rows][0].tolist())
            # An address below the first entry gets a huge offset in some other.
            nth = np.array(self._furthest[first:end])[np.searchsorted(self._table[first:end, 1], addresses[rows], "right") - 1]
            offsets, sizes = addresses[rows] - self._table[:, 1].take(nth), self._table[:, 2].take(nth)
            if (outside := (offsets > sizes) | (lengths[rows] > sizes - offsets)).any():
                raise self.missing(*descs[rows][outside][0].tolist())
            found[rows, 0], found[rows, 1] = nth, offsets
        found[:, 2] = lengths
        return found


class Memory:
    """An agent's registrations. It never changes: a change makes a new one, so transfers need no lock."""

    def __init__(self, owner: str, entries: Iterable[Entry] = ()) -> None:
        self.owner, self.entries = owner, tuple(entries)
        self._directories: dict[nixl_mem_t, Directory] = {}

    def directory(self, type: nixl_mem_t) -> Directory:
        if type not in self._directories:
            self._directories[type] = Directory(self.owner, type, self.entries)
        return self._directories[type]
