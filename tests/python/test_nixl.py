"""One suite for the agent interface. It runs against gpulane.nixl, and against NIXL's own wheel if that is installed."""

import importlib
import pickle
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ranks import Ranks


def load(package):
    return types.SimpleNamespace(
        package=package, **{name: importlib.import_module(f"{package}._{name}") for name in ("api", "bindings", "utils")}
    )


@pytest.fixture(params=["gpulane.nixl", "nixl"])
def nixl(request):
    pytest.importorskip(request.param)
    return load(request.param)


class Side:
    """An agent with registered host memory: rows of random bytes, each a region."""

    def __init__(self, nixl, rows=3, size=4096, **config):
        config = nixl.api.nixl_agent_config(sync_mode=nixl.api.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT, **config)
        self.agent = nixl.api.nixl_agent(str(uuid.uuid4()), config)
        self.name, self.data = self.agent.name, np.random.default_rng().integers(0, 255, (rows, size), np.uint8)
        self.base = self.data.ctypes.data
        self.registered = self.agent.register_memory([(self.base + row * size, size, 0, "") for row in range(rows)], "DRAM")

    def descs(self, *spans):
        return self.agent.get_xfer_descs([(self.base + start, length, 0) for start, length in spans], "DRAM")

    def notifs(self, count):
        found, deadline = {}, time.monotonic() + 30
        while sum(map(len, found.values())) < count and time.monotonic() < deadline:
            for name, messages in self.agent.get_new_notifs().items():
                found.setdefault(name, []).extend(messages)
        return found


@pytest.fixture
def sides(nixl):
    near, far = Side(nixl, capture_telemetry=True), Side(nixl)
    assert near.agent.add_remote_agent(far.agent.get_agent_metadata()) == far.name.encode()
    yield near, far
    near.agent.remove_remote_agent(far.name)


def finish(agent, handle, *notif):
    state, deadline = agent.transfer(handle, *notif), time.monotonic() + 60
    while state == "PROC" and time.monotonic() < deadline:
        state = agent.check_xfer_state(handle)
    assert state == "DONE"


@pytest.mark.parametrize("operation", ["READ", "WRITE"])
@pytest.mark.parametrize("count", [1, 5, 300])
def test_a_transfer_moves_its_descriptors_and_then_notifies(sides, operation, count):
    near, far = sides
    ours, theirs = (np.random.default_rng(seed).permutation(384)[:count] * 32 for seed in (1, 2))
    lengths = np.arange(count) % 32 + 1
    source, destination, reads, writes = (far, near, theirs, ours) if operation == "READ" else (near, far, ours, theirs)
    expected = destination.data.flatten()
    for read, write, length in zip(reads, writes, lengths, strict=True):
        expected[write : write + length] = source.data.ravel()[read : read + length]
    remote = np.column_stack([far.base + theirs, lengths, np.zeros(count, int)])
    remote = near.agent.deserialize_descs(far.agent.get_serialized_descs(far.agent.get_xfer_descs(remote, "DRAM")))
    handle = near.agent.initialize_xfer(
        operation, near.descs(*zip(ours.tolist(), lengths.tolist(), strict=True)), remote, far.name, b"moved"
    )
    finish(near.agent, handle)
    assert far.notifs(1) == {near.name: [b"moved"]} and (destination.data.ravel() == expected).all()
    telemetry = near.agent.get_xfer_telemetry(handle)
    assert telemetry.totalBytes == lengths.sum() and 0 < telemetry.descCount <= count
    assert telemetry.startTime > 0 and telemetry.xferDuration >= telemetry.postDuration >= 0
    near.agent.release_xfer_handle(handle)


# The offset, length, stride and count of each run of descriptors.
LISTS = {
    "regular": [(row * 4096 + 64, 32, 64, 60) for row in range(3)],
    "two runs in a region": [(row * 4096 + half, 32, 64, 64) for row in range(3) for half in (0, 32)],
    "uneven regions": [(0, 32, 32, 128), (4096, 32, 32, 5), (8192 + 96, 32, 128, 30)],
    "block by block": [(row * 4096 + block * 32, 32, 32, 1) for block in range(50) for row in range(3)],
    "backwards": [(4064 - block * 32, 32, 32, 1) for block in range(128)],
}


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("runs", LISTS.values(), ids=LISTS)
def test_prepared_lists_are_picked_by_index(sides, runs, is_strided):
    near, far = sides
    starts = np.array([offset + nth * stride for offset, _, stride, count in runs for nth in range(count)])

    def prepare(name, base):
        strided = [(base + offset, length, 0, stride, count) for offset, length, stride, count in runs]
        return near.agent.prep_xfer_dlist(
            name, np.array(strided if is_strided else [(base + at, 32, 0) for at in starts], np.uint64), "DRAM"
        )

    local, remote = prepare("NIXL_INIT_AGENT", near.base), prepare(far.name, far.base)
    ours, theirs = (np.random.default_rng(seed).permutation(len(starts))[:100] for seed in (1, 2))
    expected = near.data.flatten()
    expected[starts[ours, None] + np.arange(32)] = far.data.ravel()[starts[theirs, None] + np.arange(32)]
    finish(near.agent, near.agent.make_prepped_xfer("READ", local, ours.astype(np.int32), remote, theirs.tolist()))
    assert (near.data.ravel() == expected).all()
    near.agent.release_dlist_handle(local)
    near.agent.release_dlist_handle(remote)


def test_a_list_of_millions_of_uneven_descriptors(nixl):
    near, far = Side(nixl, 1, 3 << 20), Side(nixl, 1, 3 << 20)
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    local, remote = (
        near.agent.prep_xfer_dlist(name, np.array([(base, 1, 0, 3, 1 << 20), (base + 1, 2, 0, 3, 1 << 20)], np.uint64), "DRAM")
        for name, base in (("", near.base), (far.name, far.base))
    )
    finish(near.agent, near.agent.make_prepped_xfer("WRITE", local, [5, (2 << 20) - 1], remote, [7, 1 << 20], b"done"))
    assert far.notifs(1) and far.data[0, [21, 1, 2]].tolist() == near.data[0, [15, -2, -1]].tolist()


def test_a_transfer_over_thousands_of_regions(nixl):
    near, far = Side(nixl, 2500, 16), Side(nixl, 2500, 16)
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    finish(near.agent, near.agent.initialize_xfer("WRITE", near.registered.trim(), far.registered.trim(), far.name, b"all"))
    assert far.notifs(1) == {near.name: [b"all"]} and (near.data == far.data).all()


def test_a_handle_is_posted_again_with_its_last_notification(sides):
    near, far = sides
    handle = near.agent.initialize_xfer("WRITE", near.descs((0, 8)), far.descs((8, 8)), far.name, b"first")
    long = bytes(range(256)) * 400
    for notif, expected in [((), b"first"), (("text",), b"text"), ((), b"text"), ((long,), long)]:
        near.data += 1
        finish(near.agent, handle, *notif)
        assert far.notifs(1) == {near.name: [expected]} and (far.data[0, 8:16] == near.data[0, :8]).all()


def test_notifications_keep_their_order_and_can_be_looked_up(sides):
    near, far = sides
    messages = [b"", b"x" * 100_000, *(b"%d" % number for number in range(300))]
    for message in messages:
        near.agent.send_notif(far.name.encode(), message)
    assert sorted(found := far.notifs(len(messages))[near.name]) == sorted(messages) and [m for m in found if m.isdigit()] == messages[2:]
    near.agent.send_notif(far.name, b"request 7 is read")
    while not far.agent.update_notifs():
        pass
    assert [far.agent.check_remote_xfer_done(near.name, tag) for tag in (b"7", b"request", b"request")] == [False, True, False]


def test_an_agent_reaches_its_own_memory(sides):
    near, _ = sides
    finish(near.agent, near.agent.initialize_xfer("WRITE", near.descs((0, 4096)), near.descs((4096, 4096)), near.name, b"me"))
    assert near.notifs(1) == {near.name: [b"me"]} and (near.data[0] == near.data[1]).all()


def test_newer_metadata_adds_regions(sides):
    near, far = sides
    more = np.full(64, 9, np.uint8)
    registered = far.agent.register_memory(np.array([(more.ctypes.data, 64, 0)]), "DRAM")
    assert not near.agent.check_remote_metadata(far.name, registered.trim())
    for metadata in (far.agent.get_partial_agent_metadata(registered, True), far.agent.get_agent_metadata()):
        near.agent.add_remote_agent(metadata)
        assert near.agent.check_remote_metadata(far.name, registered.trim()) and near.agent.check_remote_metadata(
            far.name, far.descs((0, 1))
        )
    finish(near.agent, near.agent.initialize_xfer("READ", near.descs((0, 64)), registered.trim(), far.name))
    assert (near.data[0, :64] == 9).all()


def test_removing_an_agent_makes_its_lists_stale_and_leaves_the_other_direction(nixl, sides):
    near, far = sides
    far.agent.add_remote_agent(near.agent.get_agent_metadata())
    local, remote = near.agent.prep_xfer_dlist("", near.descs((0, 8))), near.agent.prep_xfer_dlist(far.name, far.descs((0, 8)))
    finish(near.agent, near.agent.make_prepped_xfer("READ", local, [0], remote, [0]))
    for _ in range(2):
        near.agent.remove_remote_agent(far.name)
        assert not near.agent.check_remote_metadata(far.name)
        finish(far.agent, far.agent.initialize_xfer("READ", far.descs((0, 64)), near.descs((64, 64)), near.name, b"still"))
        assert near.notifs(1) == {far.name: [b"still"]}
        near.agent.add_remote_agent(far.agent.get_agent_metadata())
        with pytest.raises(nixl.bindings.nixlNotFoundError):
            near.agent.make_prepped_xfer("READ", local, [0], remote, [0])
        finish(near.agent, near.agent.initialize_xfer("READ", near.descs((0, 8)), far.descs((0, 8)), far.name))


def test_mistakes_raise_the_same_exceptions(nixl, sides):
    (near, far), errors = sides, nixl.bindings
    agent, eight = near.agent, near.descs((0, 8))
    local, remote = agent.prep_xfer_dlist("", near.descs((0, 8), (8, 4))), agent.prep_xfer_dlist(far.name, far.descs((0, 8)))
    unposted = agent.initialize_xfer("READ", eight, far.descs((0, 8)), far.name)
    for kind, call in [
        (ValueError, lambda: nixl.api.nixl_agent("")),
        (TypeError, lambda: nixl.api.nixl_agent_config(sync_mode=1)),
        (TypeError, lambda: agent.register_memory([(near.base, 8, 0)], "DRAM")),
        (ValueError, lambda: agent.get_xfer_descs(np.zeros((1, 3)), "DRAM")),
        (KeyError, lambda: agent.make_prepped_xfer("COPY", local, [0], remote, [0])),
        (errors.nixlNotFoundError, lambda: agent.create_backend("PIGEON")),
        (errors.nixlInvalidParamError, lambda: agent.create_backend("UCX")),
        (errors.nixlNotFoundError, lambda: agent.register_memory([(0, 8, 3, "")], "FILE")),
        (errors.nixlNotFoundError, lambda: agent.deregister_memory(far.registered)),
        (errors.nixlMismatchError, lambda: agent.add_remote_agent(b"something else")),
        (errors.nixlInvalidParamError, lambda: agent.add_remote_agent(agent.get_agent_metadata())),
        (errors.nixlNotFoundError, lambda: agent.send_notif("nobody", b"")),
        (errors.nixlNotFoundError, lambda: agent.initialize_xfer("READ", eight, far.descs((0, 8)), "nobody")),
        (errors.nixlNotFoundError, lambda: agent.initialize_xfer("READ", far.descs((0, 8)), far.descs((0, 8)), far.name)),
        (errors.nixlNotFoundError, lambda: agent.initialize_xfer("READ", eight, far.descs((4090, 8)), far.name)),
        (errors.nixlNotFoundError, lambda: agent.prep_xfer_dlist("", [(near.base, 8, 1)], "DRAM")),
        (errors.nixlNotFoundError, lambda: agent.prep_xfer_dlist("", [(near.base - 1, 8, 0)], "DRAM")),
        (errors.nixlNotFoundError, lambda: agent.prep_xfer_dlist(far.name, np.array([(far.base, 8, 0, 64, 65)], np.uint64), "DRAM")),
        (errors.nixlInvalidParamError, lambda: agent.initialize_xfer("READ", eight, far.descs((0, 9)), far.name)),
        (errors.nixlInvalidParamError, lambda: agent.initialize_xfer("READ", eight, far.descs((0, 4), (4, 4)), far.name)),
        (errors.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", local, [2], remote, [0])),
        (errors.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", local, [-1], remote, [0])),
        (errors.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", local, [1], remote, [0])),
        (errors.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", local, [], remote, [])),
        (errors.nixlInvalidParamError, lambda: agent.make_prepped_xfer("READ", remote, [0], local, [0])),
        (errors.nixlNotPostedError, lambda: agent.check_xfer_state(unposted)),
        (errors.nixlNotPostedError, lambda: agent.get_xfer_telemetry(unposted)),
    ]:
        with pytest.raises(kind):
            call()
    for descs, mem_type in [([(1, 2, 3)], None), ([(1, 2)], "DRAM"), (np.zeros((1, 4), int), "DRAM"), (near.registered, None), ([5], None)]:
        assert agent.get_xfer_descs(descs, mem_type) is None


def test_lists_can_be_read_changed_and_pickled(nixl):
    descs = nixl.bindings.nixlXferDList(nixl.bindings.VRAM_SEG, [(1, 2, 3), (4, 5, 6)])
    descs.append((7, 8, 9))
    descs.remDesc(0)
    descs[0] = (4, 5, 0)
    assert (descs.descCount(), descs[1], descs.index((4, 5, 0)), descs.getType()) == (2, (7, 8, 9), 0, nixl.bindings.VRAM_SEG)
    assert pickle.loads(pickle.dumps(descs)) == descs != nixl.bindings.nixlXferDList(nixl.bindings.VRAM_SEG)
    assert nixl.bindings.nixlRegDList(nixl.bindings.DRAM_SEG, [(1, 2, 3, "note")])[0] == (1, 2, 3, b"note")


def test_tensors_are_descriptors(nixl, sides):
    torch, (near, far) = pytest.importorskip("torch"), sides
    ours, theirs = torch.zeros(4, 100), torch.rand(4, 100)
    near.agent.register_memory(ours)
    far.agent.register_memory(list(theirs))
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    finish(near.agent, near.agent.initialize_xfer("READ", *(near.agent.get_xfer_descs(list(side)) for side in (ours, theirs)), far.name))
    assert torch.equal(ours, theirs) and near.agent.get_xfer_descs(ours.T) is None


def test_threads_share_an_agent_and_release_nothing(sides):
    near, far = sides

    def write(row):
        for _ in range(30):
            finish(near.agent, near.agent.initialize_xfer("WRITE", *(side.descs((row * 4096, 4096)) for side in sides), far.name, b"w"))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert len(far.notifs(90)[near.name]) == 90 and (near.data == far.data).all()


def _own(me, package):
    side = me.kept["side"] = Side(load(package))
    return side.agent.get_agent_metadata(), side.base, side.data


def test_a_dead_peer_is_a_disconnect_and_is_forgotten(nixl):
    near = Side(nixl)
    with Ranks(1) as ranks:
        metadata, base, data = ranks.run(_own, nixl.package)[0]
        name = near.agent.add_remote_agent(metadata)
        handle = near.agent.initialize_xfer("READ", near.descs((0, 4096)), near.agent.get_xfer_descs([(base, 4096, 0)], "DRAM"), name, b"x")
        finish(near.agent, handle)
        assert (near.data[0] == data[0]).all()
        ranks.kill(0)
    deadline = time.monotonic() + 30
    with pytest.raises(nixl.bindings.nixlRemoteDisconnectError):
        while time.monotonic() < deadline:
            finish(near.agent, handle)
    # NIXL itself forgets the peer only for some of its calls' failures.
    assert nixl.package == "nixl" or not near.agent.check_remote_metadata(name)
    near.agent.release_xfer_handle(handle)
