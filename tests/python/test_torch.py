"""The `torch.distributed` backend. Each test's body runs on three ranks, with CPU tensors and with all ranks on one GPU."""

import copy
import ctypes.util
import functools
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from ranks import Ranks, output_of

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402

import gpulane.torch  # noqa: E402, F401

SIZE = 3
BODIES = {}
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000


def _join(me, store, device, seconds=60):
    torch.set_num_threads(1)
    options = {"device_id": torch.device("cuda", 0)} if device == "cuda" else {}
    dist.init_process_group("gpulane", f"file://{store}", timedelta(seconds=seconds), me.size, me.rank, **options)


def _leave(_):
    dist.destroy_process_group()


def _run(me, name, device):
    BODIES[name](me.rank, device)
    dist.barrier()


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def job(request, tmp_path_factory):
    if request.param == "cuda" and ("GPULANE_SIMULATED" in os.environ or not torch.cuda.is_available()):
        pytest.skip("PyTorch needs a real GPU")
    with Ranks(SIZE) as ranks:
        ranks.run(_join, tmp_path_factory.mktemp("job") / "store", request.param)
        yield ranks, request.param
        if not ranks.has_failed:
            ranks.run(_leave)


def on_every_rank(body):
    BODIES[body.__name__] = body

    def test(job):
        assert not job[0].has_failed, "an earlier failure has left the ranks out of step"
        job[0].run(_run, body.__name__, job[1])

    return test


def values(rank, device, dtype=torch.float32):
    return (torch.arange(24, device=device).view(6, 4) % 5 + rank).to(dtype)


def ended(work):
    assert work is None or (work.wait() and work.is_success())


@on_every_rank
def test_reductions_of_every_type(rank, device):
    R = dist.ReduceOp
    cases = [
        (R.SUM, torch.add, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.complex64)
    ]
    cases += [(R.PRODUCT, torch.mul, torch.float64), (R.MIN, torch.minimum, torch.int32), (R.MAX, torch.maximum, torch.int8)]
    cases += [(R.SUM, torch.logical_or, torch.bool), (R.MIN, torch.logical_and, torch.bool)]
    cases += [(R.BAND, torch.bitwise_and, torch.int32), (R.BOR, torch.bitwise_or, torch.bool), (R.BXOR, torch.bitwise_xor, torch.int64)]
    for op, combine, dtype in cases:
        expected = functools.reduce(combine, [values(other, device, dtype) for other in range(SIZE)])
        for is_async, turn in (
            (False, lambda x: x),
            (True, lambda x: x),
            (False, lambda x: x.T.contiguous().T),
            (True, lambda x: x.T.contiguous().T),
        ):
            everywhere, at_root, part = (
                turn(tensor) for tensor in (values(rank, device, dtype), values(rank, device, dtype), expected[:2] * 0)
            )
            ended(dist.all_reduce(everywhere, op, async_op=is_async))
            ended(dist.reduce(at_root, 1, op, async_op=is_async))
            ended(dist.reduce_scatter_tensor(part := part.to(dtype), turn(values(rank, device, dtype)), op, async_op=is_async))
            assert torch.equal(everywhere, expected) and torch.equal(part, expected[2 * rank :][:2]), (op, dtype)
            assert torch.equal(at_root, expected if rank == 1 else values(rank, device, dtype))
    dist.all_reduce(mean := values(rank, device), R.AVG)
    dist.all_reduce(scaled := values(rank, device), dist._make_nccl_premul_sum(2.0))
    ended(dist.all_reduce(sparse := values(rank, device).to_sparse(1), async_op=True))
    assert torch.equal(sparse.to_dense(), SIZE * mean)
    assert torch.equal(mean, values(1, device)) and torch.equal(scaled, 6 * mean)


@on_every_rank
def test_the_collectives_that_only_move(rank, device):
    everyones = [values(other, device) for other in range(SIZE)]
    own, blank = everyones[rank], lambda: [torch.zeros(4, 6, device=device).T for _ in range(SIZE)]
    for is_async in (False, True):
        ended(dist.broadcast(heard := own.clone().T, 2, async_op=is_async))
        ended(dist.all_gather(listed := blank(), own, async_op=is_async))
        ended(dist.all_gather_into_tensor(joined := torch.zeros(18, 4, device=device), own, async_op=is_async))
        ended(dist.gather(own, gathered := blank() if rank == 1 else None, 1, async_op=is_async))
        ended(dist.scatter(mine := blank()[0], everyones if rank == 0 else None, 0, async_op=is_async))
        ended(dist.all_to_all(swapped := blank(), [own + 10 * other for other in range(SIZE)], async_op=is_async))
        assert torch.equal(heard, everyones[2].T) and torch.equal(mine, own) and torch.equal(joined, torch.cat(everyones))
        assert all(torch.equal(torch.cat(found), joined) for found in (listed, gathered or listed))
        assert torch.equal(torch.cat(swapped), joined + 10 * rank)


@on_every_rank
def test_uneven_and_empty_parts(rank, device):
    parts = [torch.full((other, 2), other, device=device) for other in range(SIZE)]
    dist.all_gather(found := [torch.zeros_like(part) for part in parts], parts[rank])
    dist.reduce_scatter(total := torch.zeros_like(parts[rank]), parts)
    rows = [rank * other for other in range(SIZE)]
    dist.all_to_all_single(
        swapped := torch.zeros(sum(rows), 2, device=device), torch.full((sum(rows), 2), float(rank), device=device), rows, rows
    )
    dist.all_reduce(torch.zeros(0, device=device))
    assert torch.equal(torch.cat(found), torch.cat(parts)) and torch.equal(total, SIZE * parts[rank])
    assert swapped[:, 0].tolist() == [other for other in range(SIZE) for _ in range(rows[other])]


@on_every_rank
def test_objects(rank, device):
    dist.all_gather_object(found := [None] * SIZE, {"rank": "x" * rank})
    dist.broadcast_object_list(heard := [rank, "hello"], 1)
    assert (found, heard) == ([{"rank": "x" * other} for other in range(SIZE)], [1, "hello"])


@on_every_rank
def test_sends_and_receives(rank, device):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    large, strided = torch.zeros(1 << 20, device=device), torch.zeros(4, 6, device=device).T
    steps = [(dist.isend, torch.full_like(large, rank), after, 1), (dist.isend, values(rank, device), after, 2)]
    steps += [(dist.irecv, strided, before, 2), (dist.irecv, large, before, 1)]
    for work in dist.batch_isend_irecv([dist.P2POp(op, tensor, peer, tag=tag) for op, tensor, peer, tag in steps]):
        work.wait()
    assert bool((large == before).all()) and torch.equal(strided, values(before, device))
    if rank == 0:
        assert sorted((dist.recv(large, tag=3), int(large[-1])) for _ in range(2)) == [(1, 1), (2, 2)]
    else:
        dist.send(large.fill_(rank), 0, tag=3)


@on_every_rank
def test_futures_and_works_that_nobody_waits_for(rank, device):
    tensors = [values(rank, device) for _ in range(20)]
    time.sleep(0.05 * rank)
    futures = [dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()[0] / SIZE) for tensor in tensors]
    dist.all_reduce(forgotten := values(rank, device).T.contiguous().T, async_op=True)
    assert all(torch.equal(future.wait(), values(1, device)) for future in futures)
    dist.barrier()
    assert torch.equal(forgotten, SIZE * values(1, device))


@on_every_rank
def test_collectives_follow_and_precede_the_current_stream(rank, device):
    tensor = torch.zeros(1 << 18, device=device)
    for round, is_async in enumerate((False, True, False, True)):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" and round > 1 else None):
            if device == "cuda":
                torch.cuda._sleep(50_000_000 * (rank + 1))
            ended(dist.all_reduce(tensor.fill_(round), async_op=is_async))
            assert bool((tensor == SIZE * round).all())


def _replay(me):
    total, step = torch.zeros(1024, device="cuda"), torch.ones(1024, device="cuda")
    dist.all_reduce(total)
    total += step
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(total)
        total += step
    for _ in range(3):
        graph.replay()
    dist.barrier()
    return total.unique().tolist()


def test_a_cuda_graph_replays_a_collective(job):
    if job[1] == "cpu":
        pytest.skip("graphs are for GPUs")
    assert job[0].run(_replay) == [[40.0]] * SIZE


@on_every_rank
def test_subgroups_and_coalescing(rank, device):
    ends = dist.new_group([0, 2])
    if rank != 1:
        with dist._coalescing_manager(ends, torch.device(device)):
            for tensor in (tensors := [values(rank, device), values(rank, device, torch.int32)]):
                dist.all_reduce(tensor, group=ends)
        assert all(torch.equal(tensor, 2 * values(1, device, tensor.dtype)) for tensor in tensors)
        (dist.send if rank == 2 else dist.recv)(tensors[0].fill_(rank), 2 - rank, ends)
        assert bool((tensors[0] == 2).all())
        dist.destroy_process_group(ends)


@on_every_rank
def test_either_end_of_a_message_may_leave_at_once(rank, device):
    for _ in range(20):
        group, tensor = dist.new_group(), torch.full((2,), rank, device=device)
        if rank < 2:
            (dist.send if rank == 1 else dist.recv)(tensor, 1 - rank, group)
            assert tensor.tolist() == [1, 1]
        dist.destroy_process_group(group)


@on_every_rank
def test_dtensors(rank, device):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh, whole = init_device_mesh(device, (SIZE,)), values(0, device)
    product = distribute_tensor(whole.T, mesh, [Shard(1)]) @ distribute_tensor(whole, mesh, [Shard(0)])
    assert torch.equal(product.redistribute(mesh, [Shard(0)]).redistribute(mesh, [Replicate()]).to_local(), whole.T @ whole)


@on_every_rank
def test_a_functional_collectives_result_is_a_tensor_like_any_other(rank, device):
    from torch.distributed._functional_collectives import all_reduce

    def pending():
        return all_reduce(values(rank, device), "sum", dist.group.WORLD)

    dist.all_reduce(twice := pending())
    ended(dist.all_gather_into_tensor(gathered := torch.zeros(18, 4, device=device), pending(), async_op=True))
    sent = dist.isend(pending(), (rank + 1) % SIZE)
    dist.recv(received := torch.zeros(6, 4, device=device), (rank - 1) % SIZE)
    sent.wait()
    assert torch.equal(received, SIZE * values(1, device)) and torch.equal(twice, SIZE * received) and torch.equal(gathered[:6], received)


@on_every_rank
def test_asynchronous_calls_return_before_the_others_come_also_in_inference_mode(rank, device):
    dist.all_reduce(torch.zeros(1, device=device))
    with torch.inference_mode():
        token, own, gathered = torch.zeros(1), values(rank, device), [torch.zeros(6, 4, device=device) for _ in range(SIZE)]
        if rank > 0:
            dist.recv(token, 0)
        works = [dist.all_gather(gathered, own, async_op=True) for _ in range(2)]
        futures, barrier = [work.get_future() for work in works], dist.barrier(async_op=True)
        for other in range(1, SIZE * (rank == 0)):
            dist.send(token, other)
        torch.futures.wait_all(futures)
        barrier.wait()
        assert torch.equal(gathered[2], values(2, device))


def _model_and_data(device):
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(SIZE)]
    return torch.nn.Sequential(*layers).to(device), torch.randn(12, 16).to(device), torch.randn(12, 16).to(device)


def _losses(model, inputs, targets):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(model(inputs), targets))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@on_every_rank
def test_ddp_and_fsdp2_train_as_one_process_does(rank, device):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model, inputs, targets = _model_and_data(device)
    sharded, mesh = copy.deepcopy(model), init_device_mesh(device, (SIZE,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    wrapped = [torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=find) for find in (False, True)]
    reference = _losses(model, inputs, targets)
    for parallel in (*wrapped, sharded):
        dist.all_reduce(losses := _losses(parallel, inputs.chunk(SIZE)[rank], targets.chunk(SIZE)[rank]), dist.ReduceOp.AVG)
        torch.testing.assert_close(losses, reference)


@on_every_rank
def test_callbacks_may_start_collectives_and_all_ranks_keep_one_order(rank, device):
    def again(done):
        time.sleep(0.01 * rank)
        return dist.all_reduce(done.value()[0] + 1, async_op=True).get_future().wait()[0]

    time.sleep(0.05 * rank)
    futures = [dist.all_reduce(torch.full((4,), step, device=device), async_op=True).get_future().then(again) for step in range(8)]
    assert [future.wait().tolist() for future in futures] == [[SIZE * (SIZE * step + 1)] * 4 for step in range(8)]


@on_every_rank
def test_ddp_joins_ranks_with_fewer_inputs(rank, device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to(device))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.ones(2, device=device)).backward()
            assert model.module.weight.grad.tolist() == [[1, 1]]


@on_every_rank
def test_ddp_runs_under_the_compiler(rank, device):
    model = torch.nn.Linear(2, 1, bias=False).to(device)
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, static_graph=True), backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        compiled(torch.full((2,), 3.0 * rank, device=device)).backward()
    torch.testing.assert_close(model.weight.grad.cpu(), torch.full((1, 2), 3.0))


@on_every_rank
def test_a_pipeline_gives_the_gradients_of_one_process(rank, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, inputs, targets = _model_and_data(device)
    stage = copy.deepcopy(model[rank])
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    schedule = Schedule1F1B(PipelineStage(stage, rank, SIZE, inputs.device), 4, torch.nn.functional.mse_loss)
    schedule.step(*[inputs][rank:], target=targets if rank == SIZE - 1 else None)
    torch.testing.assert_close(stage[0].weight.grad, model[rank][0].weight.grad)


@on_every_rank
def test_a_mistake_leaves_the_group_whole(rank, device):
    own = values(rank, device)
    for call, reason in [
        (lambda: dist.all_gather([own], own), "1 tensors, but the group has 3"),
        (lambda: dist.all_gather_into_tensor(own.clone(), own), "must have"),
        (lambda: dist.all_reduce(own, dist.ReduceOp.BOR), "cannot reduce"),
        (lambda: dist.broadcast(own.to_sparse(), 0), "sparse"),
        (lambda: dist.all_to_all_single(own.clone(), own, [1, 1, 1], [1, 1, 1]), "cannot be split"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            call()


def _join_from_a_network_of_its_own(me, store):
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET | CLONE_NEWNS) == 0
    # UCX finds its devices there.
    subprocess.run("mount --make-rprivate / && mount -t sysfs sysfs /sys", shell=True, check=True)
    if me.rank == 0:
        subprocess.run(["ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", str(me.recv())], check=True)
    else:
        me.send(os.getpid())
    me.swap(None)
    for command in (f"address add 10.9.0.{me.rank + 1}/24 dev wire", "link set wire up", "link set lo up"):
        subprocess.run(["ip", *command.split()], check=True)
    while Path("/sys/class/net/wire/operstate").read_text() != "up\n":
        time.sleep(0.01)
    _join(me, store, "cpu")
    dist.all_reduce(total := torch.full((100_000,), me.rank + 1))
    lane = dist.group.WORLD._teams.host.peer(1 - me.rank).path.lane
    dist.barrier()
    return total.unique().tolist(), lane


def test_ranks_on_two_hosts_need_no_key(tmp_path):
    if subprocess.run("unshare --net --mount ip link", shell=True, capture_output=True).returncode or not ctypes.util.find_library("ucp"):
        pytest.skip("it needs UCX, and the right to make network namespaces")
    with Ranks(2, UCX_NET_DEVICES="wire") as ranks:
        assert ranks.run(_join_from_a_network_of_its_own, tmp_path / "store") == [([3], "ucx")] * 2


def _fail(_, call, reason):
    tensor = torch.ones(4)
    calls = {"recv": lambda: dist.recv(tensor, 1), "future": lambda: dist.all_reduce(tensor, async_op=True).get_future().wait()}
    with pytest.raises(RuntimeError, match=reason):
        calls.get(call, lambda: dist.all_reduce(tensor))()


def test_a_rank_that_exits_first_finishes_its_collectives(tmp_path):
    source = f"""
        import time, torch, torch.distributed as dist, gpulane.torch
        dist.init_process_group("gpulane", "file://{tmp_path}/store", world_size=2, rank=RANK)
        time.sleep(RANK)
        future = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(lambda done: done.value()[0].tolist())
        print(RANK and future.wait())
    """
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(output_of, [source.replace("RANK", rank) for rank in "01"])) == ["0\n", "[2.0, 2.0]\n"]


def test_a_callback_that_begins_during_the_exit_may_end():
    source = """
        import atexit, time
        atexit.register(lambda: (request.cancel(), time.sleep(0.2)))
        import torch, gpulane
        request, future = gpulane.Context().worker().recv_bytes(1), torch.futures.Future()
        future.then(lambda _: (time.sleep(0.3), print("ended")))
        request.add_done_callback(future.set_result)
    """
    assert output_of(source) == "ended\n"


def _import_this_module(_):
    """That takes longer than a short timeout allows."""


def _send(me):
    dist.send(torch.full((2,), 7), 0)


def _receive(me):
    dist.recv(tensor := torch.zeros(2, dtype=int), 1)
    return tensor.tolist()


def test_late_and_dead_ranks_are_errors_and_what_was_sent_arrives(tmp_path):
    with Ranks(2) as ranks:
        ranks.run(_import_this_module)
        ranks.run(_join, tmp_path / "first", "cpu", 2)
        ranks.run(_fail, "recv", "timeout passed", on=[0])
        ranks.run(_fail, "all_reduce", "timeout passed", on=[0])
        ranks.run(_leave)
        ranks.run(_join, tmp_path / "second", "cpu")
        ranks.run(_send, on=[1])
        ranks.kill(1)
        assert ranks.run(_receive, on=[0]) == [[7, 7]]
        for call, reason in [("future", "rank 1 is lost"), ("all_reduce", "rank 1 is lost"), ("recv", "gpulane: ")]:
            ranks.run(_fail, call, reason, on=[0])
        ranks.run(_leave, on=[0])
