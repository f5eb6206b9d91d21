"""Sizes and offsets count bytes, and times seconds. docs/python.md is the manual."""

from collections.abc import Callable, Generator, Iterable, Sequence
from os import PathLike
from types import GenericAlias
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, final

from typing_extensions import Self, Unpack

_T_co = TypeVar("_T_co", covariant=True)

# A tensor, or anything with DLPack, `__cuda_array_interface__` or the buffer protocol.
_Array: TypeAlias = object
# A list, a tuple, a range or a host array of integers.
_Integers: TypeAlias = object
# A stream of PyTorch or CuPy, or anything with `__cuda_stream__`. None is the array's current stream, and False is none.
_Stream: TypeAlias = object
# A tag, and up to 4 KiB that the peer is sent with it once the data has moved.
_Notification: TypeAlias = tuple[int, bytes] | None
_AtomicOp: TypeAlias = Literal["add", "and", "or", "xor", "swap", "compare_swap"]
_ReduceOp: TypeAlias = Literal["sum", "product", "min", "max", "average"]

class _Options(TypedDict, total=False):
    out: _Array
    """Where the result goes. Without it, the collective works in place."""
    stream: _Stream
    stream_ordered: bool
    """Lets `wait` return as soon as the stream's later work is sure to follow the collective."""
    algorithm: str | None

__version__: str

def prepare_for_exit() -> None: ...
def next_woken() -> int: ...
@final
class Topology:
    """A machine's GPUs and the links between them."""

    @staticmethod
    def discover() -> Topology: ...
    @staticmethod
    def from_file(path: str | PathLike[str]) -> Topology:
        """Reads any file that `gpulane topo --from` does."""
    @property
    def gpus(self) -> list[Gpu]: ...
    def pair(self, source: Gpu, destination: Gpu) -> Pair | None: ...
    def host_estimate(self, gpu: Gpu) -> Estimate | None: ...
    def network_estimate(self, gpu: Gpu | None = None) -> Estimate: ...
    def nearest_cpus(self, gpu: Gpu) -> list[int]: ...
    def nearest_nic(self, gpu: Gpu) -> str | None: ...
    def best_connected(self, count: int) -> list[Gpu]: ...
    def explain(self, source: Gpu | None, destination: Gpu | None) -> str | None:
        """How the estimate between the two comes about. None is the host."""
    def render(self, format: Literal["table", "json", "dot", "svg"] = "table") -> str: ...

@final
class Gpu:
    @property
    def name(self) -> str: ...
    @property
    def bus_id(self) -> str: ...
    @property
    def uuid(self) -> str: ...
    @property
    def cuda_ordinal(self) -> int | None:
        """None if this process cannot see it."""
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Estimate:
    @property
    def bandwidth(self) -> float:
        """In bytes a second."""
    @property
    def latency(self) -> float: ...
    def time(self, nbytes: int) -> float: ...

@final
class Pair:
    """Two GPUs of one machine."""

    @property
    def link(self) -> str: ...
    @property
    def reachable(self) -> bool:
        """Whether one can copy straight to the other."""
    @property
    def reason(self) -> str | None:
        """Why not."""
    @property
    def direct(self) -> Estimate: ...
    @property
    def staged(self) -> Estimate: ...

@final
class Path:
    """The way from a context to a peer."""

    @property
    def lane(self) -> str: ...
    @property
    def link(self) -> str | None: ...
    @property
    def reachable(self) -> bool: ...
    @property
    def reason(self) -> str | None: ...
    @property
    def peer_gpu(self) -> Gpu | None:
        """The peer's GPU as this process knows it, if it is on this host."""
    @property
    def estimate(self) -> Estimate: ...

@final
class Context:
    """The communication context of the GPU with a CUDA ordinal, or of the host. docs/configuration.md lists the settings."""

    def __new__(cls, cuda_ordinal: int | None = None, **settings: object) -> Self: ...
    @property
    def gpu(self) -> Gpu | None: ...
    @property
    def topology(self) -> Topology: ...
    @property
    def has_key(self) -> bool: ...
    def worker(self) -> Worker: ...
    def path_to(self, address: Address) -> Path:
        """What an endpoint would find. It connects to nothing."""

@final
class Address:
    """What a peer connects to. It pickles, and `Address(bytes(address))` equals it."""

    def __new__(cls, data: bytes) -> Self: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    @property
    def worker_id(self) -> int: ...
    @property
    def host_name(self) -> str: ...

@final
class RemoteKey:
    """What lets a peer reach a region. It pickles, and `RemoteKey(bytes(key))` equals it."""

    def __new__(cls, data: bytes) -> Self: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    @property
    def nbytes(self) -> int: ...

@final
class Metadata:
    """A worker's address and the keys of its named regions. It pickles, and `Metadata(bytes(metadata))` equals it."""

    def __new__(cls, data: bytes) -> Self: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    @staticmethod
    def of(worker: Worker, regions: dict[str, Region]) -> Metadata: ...
    @property
    def address(self) -> Address: ...
    @property
    def keys(self) -> dict[str, RemoteKey]: ...

@final
class RawBuffer:
    """Host or GPU memory at an address, as an array of bytes. It must stay valid while `owner` lives and a transfer uses it."""

    def __new__(cls, ptr: int, nbytes: int, owner: object) -> Self: ...
    @property
    def ptr(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class Request(Generic[_T_co]):
    """An operation in flight, which keeps its arrays alive. Dropping it cancels a receive, and lets any other go on."""

    def test(self) -> bool:
        """Whether it has ended. If so, `wait` returns or raises at once."""
    def wait(self, timeout: float | None = None) -> _T_co:
        """Gives the result, or raises the failure. After TimeoutError or KeyboardInterrupt it goes on, and can be waited for again."""
    def cancel(self) -> None:
        """Makes it end soon, with CancelledError unless it is too late. A send or a put may still take effect. A collective goes on."""
    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls it now if the request has ended, and otherwise later on a thread that all callbacks share. It should not block."""
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def __class_getitem__(cls, item: object) -> GenericAlias: ...
    def _test_or_wake(self, token: int) -> bool: ...
    def _abandon(self) -> None: ...

@final
class Received:
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def sender(self) -> int:
        """The `worker_id` of its address."""
    @property
    def protocol(self) -> str: ...

@final
class Worker:
    """Matches messages, and owns endpoints and regions. Threads may share it."""

    @property
    def context(self) -> Context: ...
    @property
    def address(self) -> Address: ...
    def connect(self, peer: Address | str) -> Endpoint:
        """To an address, or to the listener at "host:port"."""
    def listen(self, at: str) -> Listener: ...
    def reply_to(self, message: Received) -> Endpoint: ...
    def recv(self, tag: int | None, array: _Array, *, mask: int | None = None, stream: _Stream = None) -> Request[Received]:
        """Takes a message from any peer. The tag None matches all. With a mask, only its bits are compared."""
    def recv_bytes(self, tag: int | None, *, mask: int | None = None) -> Request[tuple[bytes, Received]]: ...
    def probe(self, tag: int | None, *, mask: int | None = None) -> Received | None:
        """The message that `recv` would take now."""
    def register(self, array: _Array, rights: Literal["rw", "r", "w", ""] = "rw") -> Region:
        """Lets peers read or write a contiguous array. It first waits for the array's current stream."""
    def unmap(self, array: _Array) -> Request[None]:
        """Has peers close their mappings of a GPU array's allocation."""

@final
class Listener:
    @property
    def port(self) -> int: ...
    def accept(self) -> Request[Endpoint]: ...

@final
class Endpoint:
    """A connection to one peer. Each transfer starts after the work on its array's current stream, or on `stream`."""

    def send(self, tag: int, array: _Array, *, stream: _Stream = None) -> Request[None]: ...
    def recv(self, tag: int | None, array: _Array, *, mask: int | None = None, stream: _Stream = None) -> Request[Received]:
        """As `Worker.recv`, from this peer only. It fails if the peer is lost."""
    def recv_bytes(self, tag: int | None, *, mask: int | None = None) -> Request[tuple[bytes, Received]]: ...
    def probe(self, tag: int | None, *, mask: int | None = None) -> Received | None: ...
    def put(
        self, array: _Array, key: RemoteKey, offset: int = ..., *, notify: _Notification = None, stream: _Stream = None
    ) -> Request[None]: ...
    def get(
        self, array: _Array, key: RemoteKey, offset: int = ..., *, notify: _Notification = None, stream: _Stream = None
    ) -> Request[None]: ...
    def atomic(self, key: RemoteKey, offset: int, op: _AtomicOp, value: int, *, expected: int | None = None) -> Request[int]:
        """Changes an unsigned word of 64 bits, and gives its earlier value. "compare_swap" does so only if the word is `expected`."""
    def put_batch(self, batch: Batch, *, notify: _Notification = None, stream: _Stream = None) -> Request[None]: ...
    def get_batch(self, batch: Batch, *, notify: _Notification = None, stream: _Stream = None) -> Request[None]: ...
    def fence(self) -> None:
        """Holds back later operations until the earlier puts, gets and atomics are complete."""
    def flush(self) -> Request[None]: ...
    def close(self) -> Request[None]:
        """Ends the connection once its sends, puts and gets have ended."""
    def abort(self) -> None: ...
    def status(self) -> None:
        """Raises if the connection has ended."""
    @property
    def path(self) -> Path: ...
    @property
    def fallback(self) -> str | None:
        """Why a transfer between GPUs last had to be staged, if one had to."""
    def counters(self) -> dict[str, int]: ...

@final
class Region:
    """A registered array. Its key is revoked when it is deregistered, or when nothing refers to it any more."""

    @property
    def key(self) -> RemoteKey: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def cuda_ordinal(self) -> int | None: ...
    def deregister(self) -> Request[None]:
        """The request ends once no access is in flight."""

@final
class Blocks:
    """Where blocks lie in a region: `count` of them, `stride` apart from `offset`. Each has `repeats` pieces, `pitch` apart."""

    def __new__(
        cls, count: int, nbytes: int, *, offset: int = ..., stride: int | None = None, repeats: int = ..., pitch: int = ...
    ) -> Self: ...

@final
class BlockTable:
    """Numbered blocks of this process's regions, or of a peer's keys."""

    @staticmethod
    def layers(regions: Iterable[Region] | Iterable[RemoteKey], blocks: Blocks) -> BlockTable:
        """Every region has a piece of every block, as the layers of a KV cache do."""
    @staticmethod
    def flat(regions: Iterable[Region] | Iterable[RemoteKey], blocks: Blocks) -> BlockTable:
        """The blocks are numbered through the first region, then through the second, and so on."""
    @staticmethod
    def list(regions: Iterable[Region] | Iterable[RemoteKey], ranges: _Integers) -> BlockTable:
        """Each row of `ranges` is a block: the index of its region, its offset and its length."""
    def __len__(self) -> int: ...

@final
class Batch:
    """Pairs the local block `local_blocks[i]` with the remote block `remote_blocks[i]`. It can be posted any number of times."""

    def __new__(cls, local: BlockTable, local_blocks: _Integers, remote: BlockTable, remote_blocks: _Integers) -> Self: ...
    @property
    def nbytes(self) -> int: ...

@final
class PlanBuilder:
    def send(self, endpoint: Endpoint, tag: int, array: _Array) -> Self: ...
    def recv(self, endpoint: Endpoint, tag: int, array: _Array) -> Self: ...
    def put(self, endpoint: Endpoint, array: _Array, key: RemoteKey, offset: int = ...) -> Self: ...
    def get(self, endpoint: Endpoint, array: _Array, key: RemoteKey, offset: int = ...) -> Self: ...
    def build(self, timeout: float | None = None) -> Plan:
        """It does not wait for the peers. The timeout bounds the matching, and each wait of a start."""

@final
class Plan:
    """Transfers of GPU arrays that are matched once, and started many times. It keeps its arrays alive."""

    @staticmethod
    def builder(worker: Worker) -> PlanBuilder: ...
    def start(self, *, stream: _Stream = None) -> None:
        """Queues it on the current stream of its first array, or on `stream`. A graph can capture that."""
    def test(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> None:
        """Until it is matched and its starts have ended. Launches of graphs do not count."""
    def status(self) -> None:
        """Raises if it has failed. Call it after synchronising, before trusting what was received."""

@final
class Team:
    """Ranks that make the same collective calls in the same order, on contiguous arrays. docs/collectives.md describes each."""

    @staticmethod
    def from_env(context: Context | None = None) -> Team:
        """The ranks that `gpulane launch`, torchrun, mpirun or srun has started."""
    @staticmethod
    def meet_at(at: str, rank: int, size: int, context: Context | None = None) -> Team: ...
    @staticmethod
    def from_all_gather(rank: int, size: int, all_gather: Callable[[bytes], Sequence[bytes]], context: Context | None = None) -> Team: ...
    def split(self, color: int, key: int = 0) -> Team: ...
    def shrink(self) -> Team: ...
    def close(self) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def job_ranks(self) -> list[int]: ...
    @property
    def context(self) -> Context: ...
    @property
    def worker(self) -> Worker: ...
    def address(self, rank: int) -> Address: ...
    def peer(self, rank: int) -> Endpoint: ...
    def status(self) -> None:
        """Raises if a collective has failed. After `stream_ordered` ones, call it before trusting their results."""
    @property
    def last_choice(self) -> str | None:
        """The algorithm of the last collective and the reason for it, as a sentence to read."""
    def counters(self) -> dict[str, int]: ...
    def barrier(self) -> Request[None]: ...
    def broadcast(self, array: _Array, root: int, **options: Unpack[_Options]) -> Request[None]: ...
    def reduce(self, array: _Array, op: _ReduceOp = "sum", *, root: int, **options: Unpack[_Options]) -> Request[None]: ...
    def all_reduce(self, array: _Array, op: _ReduceOp = "sum", **options: Unpack[_Options]) -> Request[None]: ...
    def all_gather(self, array: _Array, **options: Unpack[_Options]) -> Request[None]: ...
    def reduce_scatter(self, array: _Array, op: _ReduceOp = "sum", **options: Unpack[_Options]) -> Request[None]: ...
    def gather(self, array: _Array, root: int, **options: Unpack[_Options]) -> Request[None]: ...
    def scatter(self, array: _Array, root: int, **options: Unpack[_Options]) -> Request[None]: ...
    def all_to_all(self, array: _Array, **options: Unpack[_Options]) -> Request[None]: ...
    def all_to_all_v(self, array: _Array, send_counts: _Integers, recv_counts: _Integers, **options: Unpack[_Options]) -> Request[None]:
        """The counts are of elements."""
