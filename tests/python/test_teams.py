"""Teams and their collectives."""

import asyncio
import contextlib
import itertools
import mmap
import subprocess
import sys

import numpy as np
import pytest

import gpulane

from gpu_memory import GpuArray, Stream
from ranks import Ranks


def _form(me, folder, device):
    rounds = iter(range(100))

    def all_gather(own):
        names = [folder / f"{round}-{rank}" for round in [next(rounds)] for rank in range(me.size)]
        (folder / f"new{me.rank}").write_bytes(own)
        (folder / f"new{me.rank}").rename(names[me.rank])
        while not all(name.exists() for name in names):
            asyncio.run(asyncio.sleep(0.005))
        return [name.read_bytes() for name in names]

    ordinal = {"host": None, "one GPU": 0, "a GPU each": me.rank}[device]
    me.kept["team"] = gpulane.Team.from_all_gather(me.rank, me.size, all_gather, gpulane.Context(ordinal, team_timeout=30))
    me.kept["ordinal"] = ordinal


def _every_collective(me):
    team, ordinal = me.kept["team"], me.kept["ordinal"]
    everyones = np.arange(18, dtype=np.float32).reshape(3, 6)
    own, rank = everyones[team.rank], team.rank

    def check(start, source, expected):
        arrays = [np.array(source), np.zeros_like(expected)]
        source, out = arrays if ordinal is None else (GpuArray(array, ordinal) for array in arrays)
        start(source, out=out).wait()
        assert (out if ordinal is None else out.get()).tolist() == expected.tolist()

    nothing = own[:0]
    check(team.all_reduce, own, everyones.sum(0))
    check(lambda x, out: team.all_reduce(x, "average", out=out, algorithm="two-shot"), own, everyones.mean(0))
    check(lambda x, out: team.reduce(x, "max", root=1, out=out), own, everyones[2] if rank == 1 else nothing)
    check(lambda x, out: team.broadcast(x, 2, out=out), own > 12, everyones[2] > 12)
    check(team.all_gather, own, everyones)
    check(team.reduce_scatter, own, everyones.sum(0)[2 * rank :][:2])
    check(lambda x, out: team.gather(x, 0, out=out), own, everyones if rank == 0 else nothing)
    check(lambda x, out: team.scatter(x, 0, out=out), everyones, own)
    check(team.all_to_all, own, everyones[:, 2 * rank :][:, :2])
    # The last rank sends and receives nothing.
    counts = [1, 1, 0] if rank < 2 else [0, 0, 0]
    sent, received = (values.astype(np.complex64)[: sum(counts)] for values in (own, everyones[:, rank]))
    check(lambda x, out: team.all_to_all_v(x, counts, counts, out=out), sent, received)
    assert team.context.gpu == team.worker.context.gpu
    half = team.split(rank % 2)
    team.barrier().wait()
    return half.job_ranks


@pytest.mark.parametrize("device", ["host", "one GPU", "a GPU each"])
def test_every_collective(request, tmp_path, device):
    if device != "host":
        request.getfixturevalue("gpu" if device == "one GPU" else "simulated")
    with Ranks(3) as ranks:
        ranks.run(_form, tmp_path, device)
        assert ranks.run(_every_collective) == [[0, 2], [1], [0, 2]]


def _in_stream_order(me):
    team, ordinal = me.kept["team"], me.kept["ordinal"]
    stream = Stream(ordinal)
    values = GpuArray(np.zeros(4096, np.uint8), ordinal, stream)
    stream.fill_late(values, me.rank + 1)
    team.all_reduce(values, stream_ordered=True).wait()
    replay = stream.capture(lambda: team.all_reduce(values, stream_ordered=True).wait())
    replay()
    stream.synchronize()
    team.status()
    return np.unique(values.get()).tolist()


@pytest.mark.parametrize("device", ["one GPU", "a GPU each"])
def test_a_stream_and_a_graph_order_a_collective(request, tmp_path, device):
    request.getfixturevalue("gpu" if device == "one GPU" else "simulated")
    with Ranks(2) as ranks:
        ranks.run(_form, tmp_path, device)
        assert ranks.run(_in_stream_order) == [[6], [6]]


def _broadcast_read_only_pages(me):
    for size, algorithm in itertools.product((4096, 4 << 20), (None, "one-shot", "two-shot", "ring", "tree")):
        pages = mmap.mmap(-1, size, prot=mmap.PROT_READ) if me.rank == 1 else bytearray(b"x" * size)
        with contextlib.suppress(gpulane.InvalidArgumentError) if algorithm else contextlib.nullcontext():
            me.kept["team"].broadcast(pages, 1, algorithm=algorithm).wait()
            assert pages[:] == bytes(size)


def test_the_root_of_a_broadcast_is_only_read(tmp_path):
    with Ranks(3) as ranks:
        ranks.run(_form, tmp_path, "host")
        ranks.run(_broadcast_read_only_pages)


def _survive(me):
    with pytest.raises(gpulane.PeerError, match="rank 1 is lost"):
        me.kept["team"].all_reduce(np.ones(4)).wait()
    team = me.kept["team"].shrink()

    async def total():
        await team.all_reduce(ones := np.ones(1))
        return ones.item()

    return team.job_ranks, asyncio.run(total())


def test_the_survivors_of_a_kill_shrink_the_team(tmp_path):
    with Ranks(3) as ranks:
        ranks.run(_form, tmp_path, "host")
        ranks.kill(1)
        assert ranks.run(_survive, on=[0, 2]) == [([0, 2], 2.0)] * 2


def test_a_mistake_leaves_the_team_whole():
    team = gpulane.Team.from_env(gpulane.Context())
    for call, reason in [
        (lambda: team.all_reduce(np.zeros(4)[::2]), "contiguous"),
        (lambda: team.all_reduce(np.zeros(4, bool)), "can be reduced"),
        (lambda: team.all_reduce(np.zeros(4, ">f4")), "can be reduced"),
        (lambda: team.all_reduce(b"1234"), "read-only"),
        (lambda: team.all_reduce(np.zeros(4), "median"), "must be sum"),
        (lambda: team.all_reduce(np.zeros(4), out=np.zeros(4, int)), "different types"),
        (lambda: team.all_reduce(np.zeros(4), output=None), "no option named"),
        (lambda: team.broadcast(np.zeros(4), 1).wait(), "no rank 1"),
        (lambda: team.peer(1), "no rank 1"),
    ]:
        with pytest.raises(gpulane.InvalidArgumentError, match=reason):
            call()
    team.barrier().wait()
    team.close()
    with pytest.raises(gpulane.InvalidArgumentError, match="closed"):
        team.barrier()
    with pytest.raises(ZeroDivisionError):
        gpulane.Team.from_all_gather(0, 2, lambda _: 1 / 0)


def test_ranks_from_the_launcher_find_each_other():
    source = (
        "import gpulane; team = gpulane.Team.from_env(); team.all_gather(bytes([team.rank]), out=(out := bytearray(2))).wait(); print(*out)"
    )
    launched = subprocess.run(
        ["gpulane", "launch", "-n", "2", "--", sys.executable, "-c", source], capture_output=True, text=True, check=True
    )
    assert sorted(launched.stdout.splitlines()) == ["[0] 0 1", "[1] 0 1"]
