"""`nixl._api`: the agent."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from .. import _errors
from . import _batches
from . import _bindings as nixlBind
from ._bindings import (
    DEFAULT_COMM_PORT,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotSupportedError,
    nixlRegDList,
    nixlRemoteDisconnectError,
    nixlXferDList,
    nixlXferTelemetry,
)
from ._descriptors import MEMORY_TYPES, as_list, as_list_or_none
from ._handles import nixl_prepped_dlist_handle, nixl_xfer_handle
from ._metadata import AgentMetadata
from ._peer import TAG, Inbox, Peer, as_bytes, header_of
from ._registry import Registry

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int

# The one back end, under the name that programs ask for.
_BACKEND = "UCX"
_NIXL_BACKENDS = {"AZURE_BLOB", "GDS", "GDS_MT", "GPUNETIO", "GUSLI", "HF3FS", "INFINIA", "LIBFABRIC", "Mooncake", "OBJ", "POSIX", "UCCL"}
_IS_READ = {"READ": True, "WRITE": False}
_log = logging.getLogger("gpulane.nixl")


class nixl_thread_sync_t(enum.Enum):
    """Threads may share an agent under any of them."""

    NIXL_THREAD_SYNC_NONE = nixlBind.NIXL_THREAD_SYNC_NONE
    NIXL_THREAD_SYNC_STRICT = nixlBind.NIXL_THREAD_SYNC_STRICT
    NIXL_THREAD_SYNC_RW = nixlBind.NIXL_THREAD_SYNC_RW
    NIXL_THREAD_SYNC_DEFAULT = nixlBind.NIXL_THREAD_SYNC_DEFAULT


@dataclasses.dataclass
class nixl_agent_config:
    """Only `capture_telemetry` and `backends` have an effect."""

    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    listen_port: int = DEFAULT_COMM_PORT
    capture_telemetry: bool = False
    num_threads: int = 0
    backends: Sequence[str] = (_BACKEND,)
    sync_mode: nixl_thread_sync_t | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.sync_mode, (nixl_thread_sync_t, type(None))):
            raise TypeError(f"sync_mode must be a nixl_thread_sync_t or None, not {type(self.sync_mode).__name__}")
        self.backends = list(self.backends)


def _lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise nixlNotSupportedError(f"gpulane.nixl does not {what}")

    return refuse


def _no_such_backend(name: str) -> nixlNotFoundError:
    return nixlNotFoundError(f"gpulane.nixl has no back end {name!r}: its only one, for DRAM and VRAM, is named {_BACKEND!r}")


def _as_name(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


class nixl_agent:
    """Registers memory, learns of other agents from their metadata, and reads and writes theirs."""

    nixl_mems = MEMORY_TYPES
    nixl_ops = {"READ": nixlBind.NIXL_READ, "WRITE": nixlBind.NIXL_WRITE}
    _started: Registry | None = None

    def __init__(self, agent_name: str, nixl_conf: nixl_agent_config | None = None, instantiate_all: bool = False) -> None:
        if not agent_name:
            raise ValueError("an agent needs a name")
        config = nixl_conf or nixl_agent_config()
        self.name, self.plugin_list = agent_name, [_BACKEND]
        self.backends: dict[str, nixl_backend_handle] = {}
        self.notifs: dict[str, list[bytes]] = {}
        self._header, self._lock = header_of(_as_name(agent_name)), threading.RLock()
        self._peers: dict[str, Peer] = {}
        asked = os.environ.get("NIXL_TELEMETRY_ENABLE", "").lower()
        self._has_telemetry = asked in ("y", "yes", "1", "on", "true") if asked else config.capture_telemetry
        if config.enable_listen_thread:
            _log.warning("agent %r listens on no port: gpulane.nixl takes metadata only through add_remote_agent", agent_name)
        for backend in dict.fromkeys(config.backends):
            if backend == _BACKEND or (backend in _NIXL_BACKENDS and _BACKEND not in config.backends):
                self.create_backend(backend)
            else:
                _log.warning("%s", _no_such_backend(backend))

    def __del__(self) -> None:
        # Handles keep regions alive, but the program may now free their memory.
        if self._started is not None and not sys.is_finalizing():
            with contextlib.suppress(_errors.Error):
                self._started.deregister(None)

    # Back ends

    def create_backend(self, backend: str, initParams: dict[str, str] | None = None) -> None:
        """The parameters tune UCX, and are ignored. `GPULANE_*` variables tune gpulane."""
        with self._lock:
            if backend != _BACKEND:
                raise _no_such_backend(backend)
            if self.backends:
                raise nixlInvalidParamError(f"the agent already has the back end {backend!r}")
            registry = Registry(_as_name(self.name))
            self._inbox = Inbox(registry.worker)
            self._started, self.backends[backend] = registry, 1

    def _registry(self, backends: Sequence[str] = ()) -> Registry:
        if self._started is None:
            raise nixlNotFoundError(f"the agent has no back end yet; call create_backend({_BACKEND!r})")
        for backend in backends:
            if backend != _BACKEND:
                raise _no_such_backend(backend)
        return self._started

    def get_plugin_list(self) -> list[str]:
        return self.plugin_list

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return ["DRAM_SEG", "VRAM_SEG"] if backend == _BACKEND else []

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return self.get_plugin_mem_types(backend) if backend in self.backends else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {}

    get_backend_params = get_plugin_params

    # Descriptors and memory

    def get_reg_descs(self, descs: object, mem_type: str | None = None) -> nixlRegDList | None:
        return as_list_or_none(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: object, mem_type: str | None = None) -> nixlXferDList | None:
        return as_list_or_none(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlRegDList | nixlXferDList) -> bytes:
        return pickle.dumps(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> Any:  # noqa: ANN401
        """It unpickles, as NIXL's does, so the bytes must come from someone you trust."""
        return pickle.loads(serialized_descs)

    def register_memory(self, reg_list: object, mem_type: str | None = None, backends: Sequence[str] = ()) -> nixlRegDList:
        descs = as_list(nixlRegDList, reg_list, mem_type)
        self._registry(backends).register(descs)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        self._registry(backends).deregister(as_list(nixlRegDList, dereg_list, None))

    # Other agents

    def get_agent_metadata(self) -> bytes:
        return self._registry().metadata().to_bytes()

    def get_partial_agent_metadata(self, descs: nixlRegDList, inc_conn_info: bool = False, backends: Sequence[str] = ()) -> bytes:
        return self._registry(backends).metadata(as_list(nixlRegDList, descs, None)).to_bytes()

    def add_remote_agent(self, metadata: bytes) -> bytes:
        """Connects, and gives the agent's name. Adding it again brings its regions up to date."""
        theirs = AgentMetadata.from_bytes(as_bytes(metadata))
        if theirs.name == _as_name(self.name):
            raise nixlInvalidParamError(f"the metadata is of an agent with this one's own name, {theirs.name!r}")
        self._learn(theirs)
        return theirs.name.encode()

    def _learn(self, theirs: AgentMetadata) -> Peer:
        def known() -> Peer | None:
            peer = self._peers.get(theirs.name)
            return peer if peer is not None and peer.is_known and peer.worker_id == theirs.address.worker_id else None

        try:
            # Connecting may take seconds, so other threads are not held up by it.
            candidate = known() or Peer(theirs.name, self._registry().worker.connect(theirs.address), theirs.address.worker_id)
        except _errors.PeerError as error:
            raise nixlRemoteDisconnectError(f"agent {theirs.name!r}: {error}") from error
        with self._lock:
            if (peer := known()) is None:
                self.remove_remote_agent(theirs.name)
                peer = self._peers[theirs.name] = candidate
            peer.learn(theirs)
            return peer

    def _peer(self, name: str | bytes) -> Peer:
        if (name := _as_name(name)) == _as_name(self.name):
            own = self._registry().metadata()
            return self._learn(own._replace(entries=[entry._replace(region=entry.key) for entry in own.entries]))
        if (peer := self._peers.get(name)) is None or not peer.is_known:
            raise nixlNotFoundError(f"there is no remote agent {name!r}: it was never added, or was removed or lost")
        return peer

    def remove_remote_agent(self, agent: str | bytes) -> None:
        with self._lock:
            if peer := self._peers.pop(_as_name(agent), None):
                peer.forget()

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        try:
            peer = self._peer(agent)
            if descs is not None:
                peer.memory.directory(descs.getType()).find_all(_batches.rows_of(descs))
        except nixlNotFoundError:
            return False
        return True

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        self._registry(backends)
        self._peer(remote_agent)

    # Transfers

    def prep_xfer_dlist(
        self, agent_name: str | bytes, xfer_list: object, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixl_prepped_dlist_handle:
        """An N x 5 array gives each descriptor a stride and a count."""
        registry = self._registry(backends)
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            if mem_type is None:
                raise ValueError("strided descriptors need a mem_type")
            kind, rows = MEMORY_TYPES[mem_type], nixlBind._copy_of_rows(xfer_list, 5)
        else:
            descs = as_list(nixlXferDList, xfer_list, mem_type)
            kind, rows = descs.getType(), _batches.rows_of(descs)
        peer = None if _as_name(agent_name) in ("", "NIXL_INIT_AGENT") else self._peer(agent_name)
        return nixl_prepped_dlist_handle(_batches.Prepared((peer or registry).memory.directory(kind), rows), peer)

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Sequence[int] | np.ndarray[Any, Any],
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Sequence[int] | np.ndarray[Any, Any],
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        is_read = _IS_READ[operation]
        local, remote, peer = local_xfer_side._prepared, remote_xfer_side._prepared, remote_xfer_side._peer
        self._registry(backends)
        if local is None or remote is None or peer is None or local_xfer_side._peer is not None:
            raise nixlInvalidParamError("a transfer needs a list of this agent's and then one of a remote agent's, and neither released")
        peer.endpoint  # noqa: B018  It raises if the list is stale.
        try:
            batches = _batches.from_prepared(local, local_indices, remote, remote_indices)
        except _errors.InvalidArgumentError as error:
            raise nixlInvalidParamError(str(error)) from error
        return nixl_xfer_handle(peer, is_read, batches, len(local_indices), self._header, notif_msg)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        is_read, registry, peer = _IS_READ[operation], self._registry(backends), self._peer(remote_agent)
        ours, theirs = as_list(nixlXferDList, local_descs, None), as_list(nixlXferDList, remote_descs, None)
        try:
            batches = _batches.from_lists(registry.memory.directory(ours._type), ours, peer.memory.directory(theirs._type), theirs)
        except _errors.InvalidArgumentError as error:
            raise nixlInvalidParamError(str(error)) from error
        return nixl_xfer_handle(peer, is_read, batches, ours.descCount(), self._header, notif_msg)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Posts it, and gives "DONE" or "PROC". It waits for no kernel."""
        return handle._post(notif_msg)

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return handle._state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._has_telemetry:
            raise nixlNoTelemetryError("the agent has no telemetry; give it capture_telemetry=True, or set NIXL_TELEMETRY_ENABLE=y")
        return handle._telemetry()

    def estimate_xfer_cost(self, req_handle: nixl_xfer_handle) -> tuple[int, int, str]:
        """NIXL's answer for a back end that has no estimate."""
        return 0, 0, "UNKNOWN"

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return _BACKEND

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    # Notifications

    def send_notif(self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None) -> None:
        self._registry([backend] if backend else [])
        peer = self._peer(remote_agent_name)
        request = peer.endpoint.send(TAG, self._header + as_bytes(notif_msg))
        try:
            if request.test():
                request.wait()
        except _errors.Error as error:
            raise peer.failure(error) from error

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        self._registry(backends)
        return self._inbox.drain_into({})

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        """As `get_new_notifs`, but they gather in `notifs`."""
        self._registry(backends)
        return self._inbox.drain_into(self.notifs)

    def check_remote_xfer_done(
        self, remote_agent_name: str | bytes, lookup_tag: bytes, backends: Sequence[str] = (), tag_is_prefix: bool = True
    ) -> bool:
        """Takes the agent's first notification that begins with the tag, or else that contains it."""
        with self._lock:
            messages = self.update_notifs(backends).get(_as_name(remote_agent_name), [])
            for nth, message in enumerate(messages):
                if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                    del messages[nth]
                    return True
        return False

    send_local_metadata = send_partial_agent_metadata = fetch_remote_metadata = invalidate_local_metadata = _lacking(
        "exchange metadata through sockets or etcd; pass the bytes of get_agent_metadata to add_remote_agent"
    )
    prep_mem_view = release_mem_view = get_remote_descs = _lacking("have memory views for kernels")
    query_memory = _lacking("have storage back ends to query")
