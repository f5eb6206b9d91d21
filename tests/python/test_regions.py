"""Regions, batches and plans."""

import pickle

import numpy as np
import pytest

import gpulane
from gpulane import Batch, Blocks, BlockTable

from gpu_memory import GpuArray, Stream
from ranks import Ranks


@pytest.fixture
def ends():
    """A worker, its endpoint to another, and that one."""
    near, far = (gpulane.Context().worker() for _ in range(2))
    return near, near.connect(far.address), far


def test_puts_gets_atomics_and_notifications(link):
    peer, far = link
    region = far.register(words := np.zeros(4, np.uint64))
    metadata = pickle.loads(pickle.dumps(gpulane.Metadata.of(far, {"words": region})))
    key = gpulane.RemoteKey(bytes(metadata.keys["words"]))
    assert (metadata.address, key.nbytes) == (far.address, 32)
    peer.put(np.array([40, 7], np.uint64), key, 8, notify=(3, b"put"))
    assert far.recv_bytes(3).wait()[0] == b"put" and words.tolist() == [0, 40, 7, 0]
    assert [peer.atomic(key, 8, "add", 2).wait(), peer.atomic(key, 16, "compare_swap", 1, expected=6).wait()] == [40, 7]
    peer.get(copy := np.zeros(2, np.uint64), key, 8).wait()
    assert copy.tolist() == [42, 7]


def test_refusals(link):
    peer, far = link
    region = far.register(b"constant", "r")
    for access in (peer.put(b"x", region.key), peer.get(bytearray(9), region.key)):
        with pytest.raises(gpulane.RefusedError):
            access.wait()
    region.deregister().wait()
    with pytest.raises(gpulane.RefusedError, match="revoked"):
        peer.get(bytearray(1), region.key).wait()
    for array, rights, reason in [(b"constant", "rw", "read-only"), (np.zeros(4)[::2], "r", "contiguous"), (bytearray(1), "x", "rights")]:
        with pytest.raises(gpulane.InvalidArgumentError, match=reason):
            far.register(array, rights)
    for kind in (gpulane.Address, gpulane.RemoteKey, gpulane.Metadata):
        with pytest.raises(gpulane.InvalidArgumentError, match="not a gpulane"):
            kind(b"something else entirely")


def _pull_blocks(me):
    worker, rng = gpulane.Context(me.rank % len(gpulane.Topology.discover().gpus), strict=True).worker(), np.random.default_rng(1)
    values = rng.integers(0, 255, (3, 50, 256), np.uint8)
    layers = [GpuArray(layer * me.rank, worker.context.gpu.cuda_ordinal) for layer in values]
    regions = {str(nth): worker.register(layer) for nth, layer in enumerate(layers)}
    theirs = me.swap(gpulane.Metadata.of(worker, regions))
    if me.rank == 1:
        return worker.recv_bytes(9).wait(60)[0]
    ours, wanted = rng.permutation(50)[:20], rng.permutation(50)[:20]
    local, remote = (BlockTable.layers(side.values(), Blocks(50, 256)) for side in (regions, theirs.keys))
    worker.connect(theirs.address).get_batch(Batch(local, ours, remote, wanted), notify=(9, b"read")).wait()
    expected = np.zeros_like(values)
    expected[:, ours] = values[:, wanted]
    return bool((np.stack([layer.get() for layer in layers]) == expected).all())


def test_a_batch_pulls_blocks_of_every_layer_from_another_process(gpu):
    with Ranks(2) as ranks:
        assert ranks.run(_pull_blocks) == [True, b"read"]


@pytest.mark.parametrize("form", [list, tuple, *(lambda x, t=t: np.array(x, t) for t in "bBhHiIlL"), lambda x: np.repeat(x, 2)[::2]])
def test_indices_come_in_any_form(ends, form):
    near, peer, far = ends
    theirs, ours = far.register(b"aabbcc", "r"), bytearray(b"......")
    local = BlockTable.list([near.register(ours)], [(0, 0, 2), (0, 4, 2)])
    peer.get_batch(Batch(local, range(2), BlockTable.flat([theirs.key], Blocks(3, 2)), form([2, 1]))).wait()
    assert ours == b"cc..bb"


def test_wrong_batches_say_what_is_wrong(ends):
    near, peer, far = ends
    theirs, ours = far.register(bytearray(6)), near.register(b"aabbcc", "")
    local, remote = BlockTable.flat([ours], Blocks(3, 2)), BlockTable.flat([theirs.key], Blocks(3, 2))
    for make, reason in [
        (lambda: Batch(local, [3], remote, [0]), "no block 3 in a table of 3"),
        (lambda: Batch(local, np.array([-1]), remote, [0]), "-1 is out of range"),
        (lambda: Batch(local, np.array([2**32]), remote, [0]), "4294967296 is out of range"),
        (lambda: Batch(local, np.array([-1], np.int32), remote, [0]), "no block"),
        (lambda: Batch(local, np.zeros(1), remote, [0]), "expected integers"),
        (lambda: Batch(local, [0, 1], remote, [0]), "no partner"),
        (lambda: Batch(remote, [0], local, [0]), "first table"),
        (lambda: BlockTable.flat([ours, theirs.key], Blocks(1, 1)), "expected regions"),
        (lambda: BlockTable.list([ours], [(1, 0, 2)]), "no region 1"),
        (lambda: BlockTable.list([ours], np.zeros((3, 2), int)), "rows of three"),
        (lambda: peer.get_batch(Batch(local, [0], remote, [0])), "read-only"),
    ]:
        with pytest.raises(gpulane.InvalidArgumentError, match=reason):
            make()


def test_a_batch_follows_the_stream_of_its_regions(ends, gpu):
    near, peer, far = ends
    stream, arrived = Stream(), np.zeros(4096, np.uint8)
    source, theirs = GpuArray(arrived, stream=stream), far.register(arrived)
    batch = Batch(BlockTable.flat([near.register(source)], Blocks(1, 4096)), [0], BlockTable.flat([theirs.key], Blocks(1, 4096)), [0])
    stream.fill_late(source, 5)
    peer.put_batch(batch).wait()
    assert (arrived == 5).all()


def _swap_halos(me):
    worker, stream = gpulane.Context(0).worker(), Stream()
    peer, grid = worker.connect(me.swap(worker.address)), GpuArray(np.zeros((32, 32), np.int32), stream=stream)
    plan = gpulane.Plan.builder(worker).send(peer, 1, grid[:, 1]).recv(peer, 1, grid[:, 0]).build()
    plan.wait()
    replay, seen = stream.capture(plan.start), []
    for step, start in enumerate([plan.start, replay, replay]):
        grid.set(10 * step + me.rank)
        start()
        stream.synchronize()
        plan.status()
        seen.append(np.unique(grid.get()[:, 0]).tolist())
    me.swap(None)
    return seen


def test_a_plan_swaps_columns_on_a_stream_and_from_a_graph(gpu):
    with Ranks(2) as ranks:
        assert ranks.run(_swap_halos) == [[[1], [11], [21]], [[0], [10], [20]]]


def test_a_plan_that_nobody_matches_times_out(gpu):
    near, far = gpu.worker(), gpu.worker()
    builder = gpulane.Plan.builder(near).send(near.connect(far.address), 1, GpuArray(np.zeros(4)))
    plan = builder.build(timeout=1)
    assert not plan.test()
    with pytest.raises(gpulane.TimeoutError):
        plan.start()
    with pytest.raises(gpulane.InvalidArgumentError, match="has been built"):
        builder.build()
