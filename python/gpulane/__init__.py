"""Moves arrays between GPUs: in one process, between processes and between hosts. docs/python.md is the manual."""

import atexit

from . import _native
from ._errors import CancelledError, CudaError, Error, InvalidArgumentError, PeerError, RefusedError, TimeoutError, WrongTypeError
from ._native import (
    Address,
    Batch,
    Blocks,
    BlockTable,
    Context,
    Endpoint,
    Estimate,
    Gpu,
    Listener,
    Metadata,
    Pair,
    Path,
    Plan,
    PlanBuilder,
    RawBuffer,
    Received,
    Region,
    RemoteKey,
    Request,
    Team,
    Topology,
    Worker,
)

__version__: str = _native.__version__

__all__ = [
    "Address",
    "Batch",
    "BlockTable",
    "Blocks",
    "CancelledError",
    "Context",
    "CudaError",
    "Endpoint",
    "Error",
    "Estimate",
    "Gpu",
    "InvalidArgumentError",
    "Listener",
    "Metadata",
    "Pair",
    "Path",
    "PeerError",
    "Plan",
    "PlanBuilder",
    "Received",
    "RefusedError",
    "Region",
    "RemoteKey",
    "Request",
    "Team",
    "TimeoutError",
    "Topology",
    "RawBuffer",
    "Worker",
    "WrongTypeError",
]

atexit.register(_native.prepare_for_exit)
