"""`nixl._bindings`: the constants, exceptions and descriptor lists that programs take from there."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .._errors import Error

__all__ = [
    "nixl_mem_t",
    "nixl_xfer_op_t",
    "nixlBackendError",
    "nixlCancelledError",
    "nixlInvalidParamError",
    "nixlMismatchError",
    "nixlNoTelemetryError",
    "nixlNotAllowedError",
    "nixlNotFoundError",
    "nixlNotPostedError",
    "nixlNotSupportedError",
    "nixlRemoteDisconnectError",
    "nixlRepostActiveError",
    "nixlUnknownError",
    "nixlXferTelemetry",
    "nixlXferDList",
    "nixlRegDList",
    "nixlRemoteDList",
    "DEFAULT_COMM_PORT",
    "NIXL_INIT_AGENT",
    "HAVE_UCX_GPU_DEVICE_API",
    "DRAM_SEG",
    "VRAM_SEG",
    "BLK_SEG",
    "OBJ_SEG",
    "FILE_SEG",
    "NIXL_READ",
    "NIXL_WRITE",
    "NIXL_THREAD_SYNC_NONE",
    "NIXL_THREAD_SYNC_STRICT",
    "NIXL_THREAD_SYNC_RW",
    "NIXL_THREAD_SYNC_DEFAULT",
]

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""
HAVE_UCX_GPU_DEVICE_API = False


class nixl_mem_t(enum.IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


class nixl_xfer_op_t(enum.IntEnum):
    NIXL_READ = 0
    NIXL_WRITE = 1


DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t
NIXL_READ, NIXL_WRITE = nixl_xfer_op_t
NIXL_THREAD_SYNC_NONE, NIXL_THREAD_SYNC_STRICT, NIXL_THREAD_SYNC_RW = range(3)
NIXL_THREAD_SYNC_DEFAULT = NIXL_THREAD_SYNC_NONE


class nixlBackendError(Error):
    """A transfer or a registration has failed."""


class nixlCancelledError(Error):
    """For programs that catch it. gpulane.nixl never raises it."""


class nixlInvalidParamError(Error):
    """An argument is wrong."""


class nixlMismatchError(Error):
    """The metadata is not an agent's of gpulane.nixl."""


class nixlNoTelemetryError(Error):
    """The agent does not capture telemetry."""


class nixlNotAllowedError(Error):
    """For programs that catch it. gpulane.nixl never raises it."""


class nixlNotFoundError(Error):
    """There is no such agent, back end or registered memory."""


class nixlNotPostedError(Error):
    """The transfer has not been posted."""


class nixlNotSupportedError(Error):
    """NIXL has this feature, and gpulane.nixl does not."""


class nixlRemoteDisconnectError(Error):
    """The peer is lost, and the agent has forgotten it."""


class nixlRepostActiveError(Error):
    """The transfer is still in flight."""


class nixlUnknownError(Error):
    """For programs that catch it. gpulane.nixl never raises it."""


@dataclasses.dataclass(frozen=True)
class nixlXferTelemetry:
    """Its times are in microseconds."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


class _DList:
    """Descriptors of one type of memory. They stay an array if they came as one, until the list is changed."""

    _FIELDS: ClassVar[int]

    def __init__(self, type: nixl_mem_t, descs: Iterable[tuple[Any, ...]] | NDArray[Any] | int = 0) -> None:
        self._type = nixl_mem_t(type)
        self._rows: list[tuple[Any, ...]] | NDArray[np.uint64]
        if isinstance(descs, np.ndarray):
            self._rows = _copy_of_rows(descs, 3)
        else:
            self._rows = [self._checked(desc) for desc in ([(0, 0, 0, b"")[: self._FIELDS]] * descs if isinstance(descs, int) else descs)]

    def _checked(self, desc: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(desc) != self._FIELDS:
            raise TypeError(f"a descriptor of a {type(self).__name__} has {self._FIELDS} fields, and {desc!r} has {len(desc)}")
        numbers = address, length, device = operator.index(desc[0]), operator.index(desc[1]), operator.index(desc[2])
        if (address | length | device) >> 64:
            raise TypeError(f"a descriptor's numbers must be from 0 to 2**64 - 1, unlike those of {desc!r}")
        return numbers if self._FIELDS == 3 else (*numbers, desc[3].encode() if isinstance(desc[3], str) else bytes(desc[3]))

    def _tuples(self) -> list[tuple[Any, ...]]:
        if isinstance(self._rows, np.ndarray):
            self._rows = [(*row, b"")[: self._FIELDS] for row in self._rows.tolist()]
        return self._rows

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._rows)

    def isEmpty(self) -> bool:
        return len(self._rows) == 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and (self._type, self._tuples()) == (other._type, other._tuples())

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self._tuples()[index]

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self._tuples()[index] = self._checked(desc)

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self._tuples().append(self._checked(desc))

    append = addDesc

    def index(self, desc: tuple[Any, ...]) -> int:
        try:
            return self._tuples().index(self._checked(desc))
        except ValueError:
            raise nixlNotFoundError(f"the list has no descriptor {desc!r}") from None

    def remDesc(self, index: int) -> None:
        del self._tuples()[index]

    def clear(self) -> None:
        self._rows = []

    def print(self) -> None:
        print(self._type.name, *self._tuples(), sep="\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (int(self._type), self._rows)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._rows)} in {self._type.name}>"


class nixlXferDList(_DList):
    """Each descriptor is an address, a length and a device."""

    _FIELDS = 3


class nixlRegDList(_DList):
    """Each descriptor is an address, a length, a device and bytes that gpulane does not use."""

    _FIELDS = 4

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, [desc[:3] for desc in self._tuples()])


class nixlRemoteDList(_DList):
    """Each descriptor also names an agent. Only memory views take one, and gpulane.nixl has none."""

    _FIELDS = 4


def _copy_of_rows(rows: NDArray[Any], columns: int) -> NDArray[np.uint64]:
    if rows.ndim != 2 or rows.shape[1] != columns or rows.dtype not in (np.uint64, np.int64):
        raise ValueError(f"descriptors must be an N x {columns} array of uint64 or int64, not {rows.shape} of {rows.dtype}")
    return rows.astype(np.uint64, order="C")


def __getattr__(name: str) -> object:
    if name in ("nixlAgent", "nixlAgentConfig"):
        raise AttributeError(f"gpulane.nixl has no {name}: it offers only the agent of nixl._api")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
