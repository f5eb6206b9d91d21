"""The arrays of PyTorch, JAX and CuPy."""

import numpy as np
import pytest

import gpulane

from ranks import Ranks


@pytest.fixture(params=["cpu", "cuda"])
def torch_on(request):
    torch = pytest.importorskip("torch") if request.param == "cpu" else request.getfixturevalue("torch_cuda")
    return torch, request.param


def move(link, source, destination):
    sent = link[0].send(7, source)
    link[1].recv(7, destination).wait(20)
    sent.wait(20)


def test_tensors_of_any_type_and_stride_move(link, torch_on):
    torch, device = torch_on
    for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn):
        source, destination = torch.rand(30, 40, device=device).round().to(dtype), torch.zeros(40, 60, device=device).to(dtype)
        move(link, source.T, destination[:, ::2])
        assert destination[:, ::2].tolist() == source.T.tolist() and not any(destination[:, 1::2].flatten().tolist())
    move(link, weights := torch.nn.Parameter(torch.rand(5, device=device)), copy := torch.nn.Parameter(torch.zeros(5, device=device)))
    assert torch.equal(weights, copy)


def test_tensors_without_plain_memory_are_refused(link, torch_on):
    torch, device = torch_on
    freed = torch.ones(8, device=device)[2:]
    freed.untyped_storage().resize_(0)
    for tensor in (freed, torch.ones(2, device="meta"), torch.eye(2, device=device).to_sparse(), torch.tensor([1j], device=device).conj()):
        with pytest.raises(gpulane.InvalidArgumentError):
            link[0].send(1, tensor)


def test_a_tensor_that_is_given_other_data_keeps_the_old_for_its_send(link, torch_on):
    torch, device = torch_on
    source = torch.ones(1 << 20, device=device)
    link[0].send(1, source)
    source.data = torch.zeros(1, device=device)
    scribbled = [torch.full((1 << 20,), 2.0, device=device) for _ in range(4)]
    link[1].recv(1, scribbled[0]).wait()
    assert bool((scribbled[0] == 1).all())


def test_transfers_follow_pytorchs_current_stream(link, torch_cuda):
    torch, (peer, far) = torch_cuda, link
    source, pinned, arrived = torch.zeros(4096, device="cuda"), torch.zeros(4096).pin_memory(), torch.zeros(4096, device="cuda")
    blocks, theirs = gpulane.Blocks(1, source.nbytes), far.register(arrived)
    near = far.context.worker()
    batch = gpulane.Batch(gpulane.BlockTable.flat([near.register(source)], blocks), [0], gpulane.BlockTable.flat([theirs.key], blocks), [0])
    posts = [lambda: peer.put(source, theirs.key), lambda: peer.put(pinned, theirs.key), lambda: peer.put_batch(batch)]
    for value, post in enumerate(posts * 2, 1):
        with torch.cuda.stream(torch.cuda.Stream() if value > len(posts) else torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)
            pinned.copy_(source.fill_(value), non_blocking=True)
            post().wait()
        assert bool((arrived == value).all())
        torch.cuda.synchronize()


def test_a_cuda_graph_replays_a_plan_and_an_all_reduce(torch_cuda):
    torch, team = torch_cuda, gpulane.Team.from_env(gpulane.Context(0))
    grid, total, itself = torch.zeros(64, 64, device="cuda"), torch.zeros(64, device="cuda"), team.peer(0)
    plan = gpulane.Plan.builder(team.worker).send(itself, 1, grid[:, 0]).recv(itself, 1, grid[:, -1]).build()
    plan.wait()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grid[:, 0] += 1
        plan.start()
        team.all_reduce(grid[:, -1].contiguous(), out=total, stream_ordered=True).wait()
    for _ in range(5):
        graph.replay()
    torch.cuda.synchronize()
    plan.status()
    team.status()
    assert total.tolist() == [5.0] * 64 and not grid[:, 1:-1].any()


def _swap_fresh_tensors(me):
    import torch

    worker = gpulane.Context(0, strict=True).worker()
    peer = worker.connect(me.swap(worker.address))
    for round, size in enumerate([4096, 1 << 20, 100 << 20, 1 << 20, 30 << 20, 100 << 20] * 2):
        ours, theirs = (torch.full((size,), value, dtype=torch.uint8, device="cuda") for value in (round + me.rank, 255))
        sent = peer.send(round, ours)
        peer.recv(round, theirs).wait()
        sent.wait()
        assert bool((theirs == round + 1 - me.rank).all())
        region = worker.register(ours, "r")
        peer.get(theirs.zero_(), me.swap(region.key)).wait()
        assert bool((theirs == round + 1 - me.rank).all())
        me.swap(None)
        region.deregister().wait()
        del ours, theirs, region
        torch.cuda.empty_cache()
    me.swap(None)
    return peer.counters(), peer.fallback, torch.cuda.memory_reserved()


@pytest.mark.parametrize("expandable", [False, True])
def test_pytorchs_memory_is_zero_copy_between_processes_also_after_empty_cache(torch_cuda, expandable):
    with Ranks(2, PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}") as ranks:
        for counters, fallback, reserved in ranks.run(_swap_fresh_tensors):
            assert (counters["staged_bytes"], counters["bounced_bytes"], fallback, reserved) == (0, 0, None, 0)
            assert counters["zero_copy_bytes"] > 0


def test_jax_arrays_are_sent_when_ready_and_cannot_be_written(link):
    jnp = pytest.importorskip("jax.numpy")
    matrix = jnp.ones((512, 512))
    for dtype in (jnp.float32, jnp.bfloat16):
        product = (matrix @ matrix @ matrix).astype(dtype)
        move(link, product, arrived := np.zeros(product.nbytes, np.uint8))
        assert arrived.tobytes() == np.asarray(product).tobytes()
        with pytest.raises(gpulane.InvalidArgumentError, match="read-only"):
            link[1].recv(1, product)


def test_cupy_views_move_after_its_current_stream(link, torch_cuda):
    cupy = pytest.importorskip("cupy")
    source, destination = cupy.zeros((64, 64), cupy.int32), cupy.zeros((64, 64), cupy.int32)
    source += 1
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch_cuda.cuda.stream(torch_cuda.cuda.ExternalStream(stream.ptr)):
            torch_cuda.cuda._sleep(200_000_000)
        source += 1
        move(link, source[::2], destination[:, ::-2])
    assert bool((destination[:, 1::2] == 2).all()) and not destination[:, ::2].any()
