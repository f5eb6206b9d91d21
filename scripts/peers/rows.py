"""The cases of the comparison, and how each contender runs them."""

from dataclasses import dataclass, replace

KIB: int = 1 << 10
MIB: int = 1 << 20


@dataclass(frozen=True)
class Ucx:
    """One run of ucx_perftest."""

    test: str
    memory: str
    size: int
    iterations: int
    window: int | None = None
    variables: tuple[tuple[str, str], ...] = ()
    mps: bool = False


@dataclass(frozen=True)
class Gloo:
    """One size of gloo_all_reduce.py."""

    ranks: int
    size: int
    mps: bool


@dataclass(frozen=True)
class Row:
    id: str
    title: str
    # The flags of `gpulane perf`, less the size. Rows with the same flags and variables share one run.
    flags: str
    size: int
    # "us", of which less is better, or "GB/s" or "M/s".
    unit: str
    # "NIXL", "Mooncake", "NVSHMEM" and one of its cases, a run of UCX or of Gloo, or none.
    peer: Ucx | Gloo | str | None = None
    # A key of gpulane-floors' output.
    floor: str | None = None
    # How many times better than the peer gpulane must be, or than the floor if there is no peer.
    target: float | None = None
    # How many times the floor's time it may take.
    near_floor: float | None = None
    over_tcp: bool = False
    variables: tuple[tuple[str, str], ...] = ()
    mps: bool = False
    # In place of flags: a workload of gpulane-workloads, a dot, and one of its figures.
    workload: str = ""
    # Other cases of gpulane's, and how many times the time of the quickest it may take.
    versus: tuple["Row", ...] = ()
    within: float | None = None
    # The most that it may take, in microseconds.
    at_most: float | None = None

    def run(self) -> tuple[object, ...]:
        """What the rows that share one run have in common."""
        return self.flags, self.variables, self.over_tcp, self.mps

    def case(self) -> tuple[object, ...]:
        """What the rows that show one measurement have in common."""
        return *self.run(), self.size, self.workload


def tag_latency(name: str, size: int) -> Row:
    ucx, floor = Ucx("tag_lat", "cuda", size, 1000), f"ping_pong_{size}_us"
    return Row("tag-latency", f"tag latency, {name} (a)", "-t tag_lat -m cuda", size, "us", ucx, floor, 12, 1.2)


def tag_window(id: str, title: str, size: int, unit: str, target: float) -> Row:
    ucx = Ucx("tag_bw", "cuda", size, 50_000, 256)
    return Row(id, f"{title}, window 256", "-t tag_bw -m cuda", size, unit, ucx, target=target)


TCP = (("UCX_TLS", "tcp,cuda_copy"),)
ONLY_TCP = (("UCX_TLS", "tcp"),)
UCX_PUT = Ucx("ucp_put_bw", "host", 8, 3_000_000)
UCX_ATOMIC = Ucx("ucp_fadd", "host", 8, 3_000_000)
# gpulane's default window is 256, or what fits in 1 GiB: 4 at 256 MiB.
TARGETS: list[Row] = [
    tag_latency("8 B", 8),
    tag_latency("64 KiB", 64 * KIB),
    tag_latency("1 MiB", MIB),
    Row("get", "get, 8 B, one at a time", "-t get -m cuda", 8, "us", Ucx("ucp_get", "cuda", 8, 10_000, 1), "get_us", 1.6, 1.2),
    tag_window("tag-rate", "tag rate, 8 B", 8, "M/s", 10),
    tag_window("tag-64k", "tag bandwidth, 64 KiB", 64 * KIB, "GB/s", 10),
    tag_window("tag-1m", "tag bandwidth, 1 MiB", MIB, "GB/s", 4),
    Row("tag-256m", "tag bandwidth, 256 MiB, window 4", "-t tag_bw -m cuda", 256 * MIB, "GB/s",
        Ucx("tag_bw", "cuda", 256 * MIB, 300, 4), "copy_gbps", 0.97),
    Row("pieces", "put of 4,096 scattered pieces of 4 KiB", "-t put -m cuda --pieces 4096 --pitch 128KiB", 4 * KIB, "us",
        "NIXL", "pieces_us", 300, at_most=30),
    Row("default-pool", "default-pool memory, 256 MiB (b)", "-t tag_bw -m cuda-async", 256 * MIB, "GB/s", None, "pinned_gbps", 2),
    Row("host-latency", "host memory, 8 B latency", "-t tag_lat -m host", 8, "us", Ucx("tag_lat", "host", 8, 300_000), target=0.9),
    Row("host-rate", "host memory, 8 B rate, window 256", "-t tag_bw -m host", 8, "M/s",
        Ucx("tag_bw", "host", 8, 3_000_000, 256), target=0.9),
    Row("tcp", "GPU memory over loopback TCP, 64 MiB, window 4", "-t tag_bw -m cuda -O 4 -n 30", 64 * MIB, "GB/s",
        Ucx("tag_bw", "cuda", 64 * MIB, 30, 4, TCP), target=3, over_tcp=True),
]  # fmt: skip

EXTRAS: list[Row] = [
    Row("pool-latency", "default-pool memory, 8 B latency (c)", "-t tag_lat -m cuda-async", 8, "us", TARGETS[0].peer),
    Row("pool-rate", "default-pool memory, 8 B rate, window 256 (c)", "-t tag_bw -m cuda-async", 8, "M/s", TARGETS[4].peer),
    Row("compute", "8 B latency, a kernel at each side in each step (d)", "-t tag_lat -m cuda --compute", 8, "us",
        TARGETS[0].peer, "turns_us"),
    Row("cold", "first transfer of 4 MiB, cold import cache (e)", "-t tag_cold -m cuda", 4 * MIB, "us", None, "open_us",
        variables=(("GPULANE_ARENA_LIMIT", "0"),)),
    replace(TARGETS[8], peer="Mooncake", target=None, at_most=None),
    Row("host-vec-put", "put rate into a Vec, 8 B (f)", "-t put_bw -m host", 8, "M/s", UCX_PUT),
    Row("host-vec-atomic", "fetch-and-add on a Vec (f)", "-t atomic -m host", 8, "M/s", UCX_ATOMIC),
]  # fmt: skip


def on_host(id: str, title: str, flags: str, size: int, unit: str, ucx: Ucx) -> Row:
    return Row(id, title, flags, size, unit, ucx, target=1, over_tcp=bool(ucx.variables))


HOST: list[Row] = [
    row
    for memory, name in [("host", "a Vec"), ("host-shared", "shared host memory")]
    for row in [
        on_host("host-64k", f"tag latency, 64 KiB of {name}", f"-t tag_lat -m {memory}", 64 * KIB, "us",
                Ucx("tag_lat", "host", 64 * KIB, 30_000)),
        on_host("host-64k", f"tag bandwidth, 64 KiB of {name}, window 32", f"-t tag_bw -m {memory} -O 32", 64 * KIB, "GB/s",
                Ucx("tag_bw", "host", 64 * KIB, 60_000, 32)),
    ]
] + [
    replace(on_host("one-source", "tag bandwidth, 64 KiB of one Vec into 32, window 32 (g)", "", 64 * KIB, "GB/s",
                    Ucx("tag_bw", "host", 64 * KIB, 60_000, 32)), workload="one-source.one_source"),
    on_host("host-put", "put rate into shared host memory, 8 B", "-t put_bw -m host-shared", 8, "M/s", UCX_PUT),
    on_host("host-atomic", "fetch-and-add on shared host memory", "-t atomic -m host-shared", 8, "M/s", UCX_ATOMIC),
    on_host("host-am", "active message latency, 8 B", "-t am_lat -m host", 8, "us", Ucx("ucp_am_lat", "host", 8, 500_000)),
    on_host("tcp-latency", "TCP latency, 8 B", "-t tag_lat -m host", 8, "us", Ucx("tag_lat", "host", 8, 30_000, None, ONLY_TCP)),
    on_host("tcp-rate", "TCP rate, 8 B, window 256", "-t tag_bw -m host", 8, "M/s", Ucx("tag_bw", "host", 8, 100_000, 256, ONLY_TCP)),
]  # fmt: skip

SHARED_POOL = (("GPULANE_SHARE_POOL", "1"),)


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def one_way(id: str, title: str, memory: str, size: int, variables: tuple[tuple[str, str], ...] = ()) -> Row:
    return Row(id, title, f"-t tag_bw -O 1 -m {memory} --time 50ms", size, "us", variables=variables)


def slice_routes(size: int) -> Row:
    routes = tuple(
        one_way("slice", name, "cuda-async", size, (("GPULANE_BOUNCE_THRESHOLD", threshold),))
        for name, threshold in [("through the host", "1TB"), ("through a bounce buffer", "1")]
    )
    return replace(one_way("slice", f"CudaSlice, {size_name(size)}", "cuda-async", size), versus=routes, within=1.25)


def shared_pool(size: int) -> Row:
    row = one_way("shared-pool", f"CudaSlice, pool shared, {size_name(size)}", "cuda-async", size, SHARED_POOL)
    return replace(row, versus=(one_way("shared-pool", "exportable memory", "cuda", size),), within=1.3)


def workload(title: str, name: str, unit: str = "us") -> Row:
    return Row(name.partition(".")[0], title, "", 0, unit, workload=name)


def against(row: Row, title: str, name: str, within: float | None) -> Row:
    return replace(row, versus=(workload(title, name, row.unit),), within=within)


SLICE_SIZES: list[int] = [4 * KIB, 64 * KIB, 256 * KIB, MIB, 2 * MIB, 4 * MIB, 8 * MIB, 16 * MIB, 64 * MIB]
PROGRAMS: list[Row] = [
    *(replace(slice_routes(size), at_most=80 if size == MIB else None) for size in SLICE_SIZES),
    *(shared_pool(size) for size in (4 * KIB, MIB, 64 * MIB)),
    replace(workload("300 CudaSlices, 1.05 GB, pool shared", "weights.weights"), variables=SHARED_POOL, at_most=1000),
    workload("the same, pool not shared", "weights.weights"),
    against(workload("a new Context::alloc for each message, 1 MiB", "buffers.new"), "reused", "buffers.reused", 2),
    against(workload("the same, mean", "buffers.new_mean"), "reused", "buffers.reused", None),
    replace(workload("get of 8,192 pieces of 4 KiB, new lists each time", "pages.get_4k"), at_most=80),
    against(workload("message with pieces at both ends, 256 MiB", "pages.message_32k"), "the get", "pages.get_32k", 1.2),
    against(workload("4 threads on one worker, puts of 4 KiB", "threads.one_worker", "M/s"), "four workers", "threads.four_workers", 2),
    against(workload("the same", "threads.one_worker", "M/s"), "one thread", "threads.one_thread", None),
    against(workload("4 threads on one worker, puts into shared host memory", "host-threads.host_one_worker", "M/s"),
            "one thread", "host-threads.host_one_thread", None),
]  # fmt: skip

GROWTH: list[Row] = [
    against(workload(f"{title}, {many}", f"{name}_many"), few, f"{name}_few", 2)
    for title, name, few, many in [
        ("a receive in a scope", "scopes.scopes", "10", "100,000 other receives"),
        ("a receive by endpoint or mask", "matching.matching", "1,000", "80,000 other messages"),
        ("a round trip", "endpoints.endpoints", "10", "1,000 idle endpoints"),
        ("a first send", "allocations.first_send", "100", "10,000 allocations"),
        ("a drop", "allocations.drop", "100", "10,000 allocations"),
        ("cancelling a write", "cancels.cancels", "10,000", "100,000 queued"),
        ("a put to each region in turn", "regions.regions", "100", "1,200 regions"),
    ]
]


def under_mps(row: Row, target: float | None = None) -> Row:
    """The floors are measured without MPS."""
    peer = replace(row.peer, mps=True) if isinstance(row.peer, Ucx) else None
    row = replace(row, id=f"mps-{row.id}", title=row.title.removesuffix(" (a)"), mps=True, peer=peer, target=target)
    return replace(row, floor=None, near_floor=None, versus=tuple(map(under_mps, row.versus)))


MPS: list[Row] = [
    *map(under_mps, TARGETS[:4]),
    under_mps(TARGETS[4], 20),
    under_mps(TARGETS[5]),
    under_mps(TARGETS[6], 9.7),
    under_mps(TARGETS[7]),
    under_mps(Row("compute", "8 B latency, a kernel at each side in each step", EXTRAS[2].flags, 8, "us")),
    under_mps(Row("both-ways", "tag bandwidth both ways, 1 MiB, window 256", "-t tag_bibw -m cuda", MIB, "GB/s")),
    under_mps(Row("shared-pool", "CudaSlice latency, 8 B, pool shared", "-t tag_lat -m cuda-async", 8, "us", variables=SHARED_POOL,
                  versus=(replace(TARGETS[0], title="exportable memory"),), within=1.1)),
    under_mps(replace(EXTRAS[0], title="CudaSlice latency, 8 B, pool not shared (c)")),
    *(under_mps(slice_routes(size)) for size in SLICE_SIZES[:5]),
]  # fmt: skip

RESIDENT = (("GPULANE_RESIDENT_KERNEL", "1"),)
ON_GPU: list[Row] = [
    replace(under_mps(TARGETS[0], 2.2), id="resident", title="tag latency, 8 B, resident kernel", variables=RESIDENT),
    Row("graph-swap", "halo swap of 64 KiB, replayed", "-t graph_swap -m cuda", 64 * KIB, "us", "NVSHMEM swap",
        mps=True, at_most=6),
    Row("graph-swap", "the same, with a kernel in each step", "-t graph_swap -m cuda --compute", 64 * KIB, "us",
        "NVSHMEM swap_compute", mps=True, at_most=6),
    Row("graph-swap", "halo swap of 64 MiB, replayed", "-t graph_swap -m cuda", 64 * MIB, "us", mps=True),
    Row("graph-lat", "latency in a graph, 8 B", "-t graph_lat -m cuda", 8, "us", mps=True),
    Row("kernel-lat", "put with signal from a kernel, 16 B", "-t kernel_lat -m cuda", 16, "us", "NVSHMEM signal_16", "put_signal_us",
        near_floor=1.5, mps=True),
    Row("kernel-lat", "put with signal from a kernel, 64 KiB", "-t kernel_lat -m cuda", 64 * KIB, "us", "NVSHMEM signal_65536", mps=True),
    Row("graph-swap", "halo swap of 64 KiB, replayed", "-t graph_swap -m cuda", 64 * KIB, "us"),
    Row("graph-swap", "the same, through the host", "-t graph_swap -m cuda --lane shm", 64 * KIB, "us", mps=True),
    Row("kernel-lat", "put with signal from a kernel, 16 B", "-t kernel_lat -m cuda", 16, "us"),
    Row("kernel-lat", "put with signal, 16 B, through the host", "-t kernel_lat -m cuda --lane shm", 16, "us", mps=True),
]  # fmt: skip


def all_reduce(ranks: int, size: int, mps: bool, target: float | None, how: str = "", flags: str = "-m cuda") -> Row:
    title = f"all-reduce, {ranks} ranks, {size_name(size) if size >= KIB else f'{size} B'}{how}"
    return Row("all-reduce", title, f"-t all_reduce --ranks {ranks} {flags}", size, "us", Gloo(ranks, size, mps), target=target, mps=mps)


ALL_REDUCE_SIZES: list[int] = [8, MIB, 64 * MIB]
COLLECTIVES: list[Row] = [
    all_reduce(ranks, size, mps, target, how, flags)
    for mps, targets, how, flags in [
        (True, [12, 20, 100], "", "-m cuda"),
        (True, [None] * 3, ", CudaSlices on a stream", "-m cuda-async --start stream"),
        (True, [None] * 3, ", replayed", "-m cuda --start graph"),
        (False, [None, None, 50], "", "-m cuda"),
        (False, [None] * 3, ", CudaSlices on a stream", "-m cuda-async --start stream"),
    ]
    for ranks in (2, 4)
    for size, target in zip(ALL_REDUCE_SIZES, targets)
]

MATMULS: list[Row] = [
    Row("matmul", f"puts of {name}, {how}", f"-t put_bw -m cuda --matmul 2048{flag}", size, "GB/s")
    for how, flag in [("default settings", ""), ("copy engines only", " --copy-engines-only")]
    for name, size in [("64 KiB", 64 * KIB), ("64 MiB", 64 * MIB)]
]

NOTES: dict[str, str] = {
    "(a)": "UCX's figure is the cost of two processes taking turns on one GPU without MPS, and would not appear between two "
    "GPUs. gpulane avoids it only with exportable memory and a peer that runs no kernel meanwhile: see the rows for "
    "default-pool memory and for a kernel at each side.",
    "(b)": "The ratio is to the driver's copy to pinned host memory. gpulane has its default 64 MiB of GPU staging.",
    "(c)": "ucx_perftest cannot use the default pool, so UCX's figure is for cuMemAlloc memory.",
    "(d)": "ucx_perftest runs no kernel. The driver's figure is for two processes that run one in turn.",
    "(e)": "ucx_perftest reuses one buffer, so it has no such case. The ratio is to one cuIpcOpenMemHandle of 1 GiB.",
    "(f)": "ucx_perftest's target is always memory that UCX has allocated as shared, so its figure is for that.",
    "(g)": "ucx_perftest sends from one buffer into one buffer, which stay in the caches. `gpulane perf` has 32 at each side.",
}
