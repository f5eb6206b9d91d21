"""Turning descriptors into block tables and batches."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._native import Batch, Blocks, BlockTable
from ._bindings import nixlInvalidParamError, nixlXferDList
from ._directory import Directory, Rows

# The limits of a table and of a batch, from docs/reliability.md. Longer transfers become several batches.
MAX_REGIONS = 2048
MAX_BLOCKS = 1 << 20
# Up to so many descriptors are found without NumPy, whose calls have a fixed cost.
FEW = 24


class Prepared:
    """A list whose descriptors are chosen by index. It is kept as runs of evenly spaced descriptors."""

    def __init__(self, directory: Directory, descs: Rows) -> None:
        """Each row of `descs` is an address, a length and a device, and may go on with a stride and a count."""
        self.directory = directory
        self._strides, self._counts = descs[:, 3:].T if descs.shape[1] == 5 else np.ones((2, len(descs)), np.uint64)
        lengths, steps = descs[:, 1], self._counts - np.uint64(1)
        if (self._counts == 0).any() or (steps.astype(float) * self._strides + lengths > 2.0**62).any():
            raise nixlInvalidParamError("each strided descriptor must have a count of 1 or more, and fit in memory")
        self._runs = directory.find_all(np.column_stack([descs[:, 0], lengths + steps * self._strides, descs[:, 2]]))
        self._runs[:, 2] = lengths
        self._firsts = np.concatenate([[0], np.cumsum(self._counts.astype(np.int64))])
        self.count = int(self._firsts[-1])
        self.table = self._table()

    def _table(self) -> BlockTable | None:
        """One table for all the descriptors, if they fit one."""
        used = np.unique(self._runs[:, 0])
        if len(used) > MAX_REGIONS or len(set(self.directory.places[used].tolist())) != 1:
            return None
        if flat := self._flat_table():
            return flat
        return BlockTable.list(self.directory.regions, self.select(np.arange(self.count))) if self.count <= MAX_BLOCKS else None

    def _flat_table(self) -> BlockTable | None:
        """If every region has the same evenly spaced blocks, a kernel finds them and the CPU only copies indices."""
        regions, offsets, lengths = self._runs.astype(np.int64).T
        strides, counts = self._strides.astype(np.int64), self._counts.astype(np.int64)
        goes_on = regions[1:] == regions[:-1]
        stride = int(strides[0] if counts[0] > 1 else offsets[1] - offsets[0] if goes_on[:1].any() else lengths[0])
        starts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
        totals = np.add.reduceat(counts, starts)
        if (
            stride < 0
            or len(starts) > MAX_REGIONS
            or self.count >= 1 << 31
            or (lengths != lengths[0]).any()
            or (strides[counts > 1] != stride).any()
            or (offsets[1:] != offsets[:-1] + counts[:-1] * stride)[goes_on].any()
            or (offsets[starts] != offsets[0]).any()
            or (totals != totals[0]).any()
        ):
            return None
        blocks = Blocks(int(totals[0]), int(lengths[0]), offset=int(offsets[0]), stride=stride)
        return BlockTable.flat([self.directory.regions[nth] for nth in regions[starts].tolist()], blocks)

    def select(self, indices: object) -> Rows:
        """The entry, the offset and the length of each of these descriptors."""
        chosen = np.asarray(indices).ravel()
        if chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= self.count:
            raise nixlInvalidParamError(f"the indices must be integers from 0 to {self.count - 1}")
        chosen = chosen.astype(np.int64, copy=False)
        runs = np.searchsorted(self._firsts, chosen, "right") - 1
        rows: Rows = self._runs.take(runs, axis=0)
        rows[:, 1] += (chosen - self._firsts.take(runs)).astype(np.uint64) * self._strides.take(runs)
        return rows


def from_prepared(local: Prepared, ours: Any, remote: Prepared, theirs: Any) -> list[Batch]:  # noqa: ANN401
    _check_counts(len(ours), len(theirs))
    if local.table is not None and remote.table is not None and len(ours) <= MAX_BLOCKS:
        return [Batch(local.table, ours, remote.table, theirs)]
    return _from_rows(local.directory, local.select(ours), remote.directory, remote.select(theirs))


def from_lists(local: Directory, ours: nixlXferDList, remote: Directory, theirs: nixlXferDList) -> list[Batch]:
    count = ours.descCount()
    _check_counts(count, theirs.descCount())
    if count <= FEW and local.is_in_one_place and remote.is_in_one_place:
        return [Batch(_small_table(local, ours), range(count), _small_table(remote, theirs), range(count))]
    return _from_rows(local, local.find_all(rows_of(ours)), remote, remote.find_all(rows_of(theirs)))


def rows_of(descs: nixlXferDList) -> Rows:
    return np.asarray(descs._rows, np.uint64).reshape(-1, 3)


def _check_counts(ours: int, theirs: int) -> None:
    if ours != theirs or ours == 0:
        raise nixlInvalidParamError(f"a transfer needs as many local descriptors as remote ones, and not none: it has {ours} and {theirs}")


def _small_table(directory: Directory, descs: nixlXferDList) -> BlockTable:
    found = [directory.find(desc) for desc in descs._tuples()]
    return BlockTable.list([directory.regions[row[0]] for row in found], [(nth, *row[1:]) for nth, row in enumerate(found)])


def _from_rows(local: Directory, ours: Rows, remote: Directory, theirs: Rows) -> list[Batch]:
    groups = [(ours, theirs)]
    if not (local.is_in_one_place and remote.is_in_one_place):
        pairs = (local.places[ours[:, 0]] << 32) + remote.places[theirs[:, 0]]
        groups = [(ours[pairs == pair], theirs[pairs == pair]) for pair in np.unique(pairs)]
    step, batches = MAX_BLOCKS if max(len(local.regions), len(remote.regions)) <= MAX_REGIONS else MAX_REGIONS, []
    for ours, theirs in groups:
        for start in range(0, len(ours), step):
            near, far = (BlockTable.list(side.regions, rows[start : start + step]) for side, rows in ((local, ours), (remote, theirs)))
            every = np.arange(len(near), dtype=np.uint32)
            batches.append(Batch(near, every, far, every))
    return batches
