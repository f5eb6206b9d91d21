"""What is particular to gpulane.nixl: standing in for NIXL, its metadata, GPU memory, and what it lacks."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from test_nixl import Side, _own, finish, load

import gpulane
import gpulane.nixl as ours
from gpulane.nixl._metadata import AgentMetadata

from gpu_memory import GpuArray
from ranks import Ranks, output_of

NIXL = load("gpulane.nixl")


@pytest.fixture
def sides():
    near, far = Side(NIXL), Side(NIXL)
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    return near, far


def serve(*command):
    return subprocess.run([sys.executable, "-m", "gpulane.nixl", *command], capture_output=True, text=True, timeout=60)


def test_the_launcher_serves_children_too_and_says_so_once():
    child = "import nixl._api, nixl._bindings, nixl._utils, nixl.logging; print(nixl.nixl_agent.__module__); exit(3)"
    ran = serve("--", sys.executable, "-c", f"import subprocess, sys; exit(subprocess.call([sys.executable, '-c', {child!r}]))")
    assert (ran.returncode, ran.stdout, len(ran.stderr.splitlines())) == (3, "gpulane.nixl._api\n", 1)
    assert "served by gpulane" in ran.stderr
    assert serve("--", "echo", "--", "-h").stdout == "-- -h\n"
    assert (serve().returncode, (missing := serve("--", "no-such-program")).returncode) == (2, 127)
    assert "cannot run 'no-such-program'" in missing.stderr


def test_a_program_that_checks_nixls_version_sees_ours():
    check = "from importlib.metadata import *; print(version(packages_distributions()['nixl'][0]))"
    assert serve("--", sys.executable, "-c", check).stdout == "1.5.2+gpulane\n"


def test_it_never_takes_nixls_place_unasked():
    source = """
        import importlib.util, sys, gpulane.nixl
        print("nixl" in sys.modules, "gpulane" in str(importlib.util.find_spec("nixl")).split("site-packages")[-1])
    """
    assert output_of(source) == "False False\n"


def test_metadata_of_version_1_opens_whole():
    golden = (Path(__file__).parent / "nixl-metadata-v1.bin").read_bytes()
    metadata = AgentMetadata.from_bytes(golden)
    assert (metadata.name, metadata.address.host_name, metadata.edition, metadata.is_partial) == ("prefill", "node7", 2, False)
    assert [(*entry[:-1], entry.key.nbytes) for entry in metadata.entries] == [
        (1, 3, 8192, 4096, 0, 1, 4096),
        (0, 0, 12288, 4096, -1, 2, 4096),
    ]
    assert metadata.to_bytes() == golden


def test_foreign_damaged_and_newer_metadata_say_so(sides):
    near, far = sides
    good = far.agent.get_agent_metadata()
    for metadata, reason in [
        (b"nixlSerDes|Agent", "real NIXL"),
        (b"", "not the metadata"),
        (good[:-9], "truncated"),
        (b"GPLN\2\0", "version 2"),
    ]:
        with pytest.raises(ours.nixlMismatchError, match=reason):
            near.agent.add_remote_agent(metadata)


def test_real_nixls_metadata_is_recognised(sides):
    real = pytest.importorskip("nixl").nixl_agent("real")
    with pytest.raises(ours.nixlMismatchError, match="from real NIXL"):
        sides[0].agent.add_remote_agent(real.get_agent_metadata())


def test_what_it_lacks_is_named(sides):
    agent = sides[0].agent
    for call, reason in [
        (lambda: ours.nixl_agent("a", ours.nixl_agent_config(backends=["GDS"])), "no back end 'GDS'"),
        (lambda: agent.register_memory([(0, 8, 0, "key")], "OBJ"), "only DRAM and VRAM"),
        (lambda: agent.fetch_remote_metadata("b", "127.0.0.1"), "sockets or etcd"),
        (lambda: agent.register_memory([(4096, 8, 0, "")], "DRAM"), "no memory"),
        (lambda: agent.register_memory([(sides[0].base, 8, 0, "")], "VRAM"), "are host memory"),
        (lambda: agent.get_xfer_telemetry(None), "capture_telemetry"),
    ]:
        with pytest.raises(gpulane.Error, match=reason):
            call()


def test_deregistered_memory_is_refused_and_old_metadata_does_not_replace_new(sides):
    near, far = sides
    old, before = far.agent.get_agent_metadata(), far.data.copy()
    write = near.agent.initialize_xfer("WRITE", near.descs((0, 64)), far.descs((0, 64)), far.name, b"never")
    far.agent.deregister_memory(far.registered)
    with pytest.raises(ours.nixlBackendError, match="revoked"):
        finish(near.agent, write)
    assert (far.data == before).all() and not far.agent.get_new_notifs()
    far.agent.register_memory(far.registered)
    for metadata in (far.agent.get_agent_metadata(), old):
        near.agent.add_remote_agent(metadata)
        finish(near.agent, near.agent.initialize_xfer("WRITE", near.descs((0, 64)), far.descs((0, 64)), far.name))


def test_overlapping_and_repeated_registrations_stand_alone(sides):
    near, far = sides
    for _ in range(2):
        inner = near.agent.register_memory([(near.base + 8, 8, 0, "")], "DRAM")
    finish(near.agent, near.agent.initialize_xfer("READ", near.descs((8, 100)), far.descs((0, 100)), far.name))
    near.agent.deregister_memory(near.registered)
    near.agent.deregister_memory(inner)
    finish(near.agent, near.agent.initialize_xfer("READ", near.descs((8, 8)), far.descs((200, 8)), far.name))
    assert near.data[0, 8:108].tolist() == far.data[0, [*range(200, 208), *range(8, 100)]].tolist()


def test_an_agent_that_is_deleted_takes_its_memory_back(sides):
    near, far = sides
    far.agent.add_remote_agent(near.agent.get_agent_metadata())
    kept = far.agent.prep_xfer_dlist("", far.descs((0, 8)))
    write = near.agent.initialize_xfer("WRITE", near.descs((0, 64)), far.descs((0, 64)), far.name)
    del far.agent
    gc.collect()
    with pytest.raises((ours.nixlBackendError, ours.nixlRemoteDisconnectError)):
        finish(near.agent, write)
    assert kept and (near.data[0, :64] != far.data[0, :64]).any()


def test_a_release_succeeds_only_once_the_transfer_has_ended():
    near = Side(NIXL)
    with Ranks(1) as ranks:
        metadata, base, data = ranks.run(_own, NIXL.package)[0]
        theirs = near.agent.get_xfer_descs([(base, 4096, 0)], "DRAM")
        handle = near.agent.initialize_xfer("READ", near.descs((0, 4096)), theirs, near.agent.add_remote_agent(metadata))
        os.kill(ranks.processes[0].pid, signal.SIGSTOP)
        try:
            time.sleep(0.1)
            assert near.agent.transfer(handle) == "PROC"
            for call in (near.agent.transfer, near.agent.release_xfer_handle, near.agent.release_xfer_handle):
                with pytest.raises(ours.nixlRepostActiveError):
                    call(handle)
        finally:
            os.kill(ranks.processes[0].pid, signal.SIGCONT)
        while near.agent.check_xfer_state(handle) == "PROC":
            pass
        near.agent.release_xfer_handle(handle)
    assert (near.data[0] == data[0]).all()


def test_a_released_write_no_longer_reads_its_source():
    near, far = (Side(NIXL, 1, 32 << 20) for _ in range(2))
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    sent, handle = near.data.copy(), near.agent.initialize_xfer("WRITE", near.registered.trim(), far.registered.trim(), far.name, b"x")
    near.agent.transfer(handle)
    near.agent.release_xfer_handle(handle)
    near.data[:] = 0
    assert far.notifs(1) and (far.data == sent).all()


def _notify_and_leave(me, metadata):
    agent = me.kept["agent"] = ours.nixl_agent("brief")
    agent.send_notif(agent.add_remote_agent(metadata), b"goodbye")


def test_a_notification_outlives_its_sender():
    far = Side(NIXL)
    with Ranks(1) as ranks:
        ranks.run(_notify_and_leave, far.agent.get_agent_metadata())
    time.sleep(0.3)
    assert far.notifs(1) == {"brief": [b"goodbye"]}


def _exchange_layers(me, devices):
    values = np.random.default_rng(3).integers(0, 255, (2, 64, 512), np.uint8)
    layers, agent = (
        [GpuArray(layer * me.rank, device) for layer, device in zip(values, devices, strict=True)],
        ours.nixl_agent(f"rank {me.rank}"),
    )
    agent.register_memory([(layer.ptr, layer.like.nbytes, layer.device, "") for layer in layers], "VRAM")
    runs = np.array([(layer.ptr, 512, layer.device, 512, 64) for layer in layers], np.uint64)
    metadata, their_runs = me.swap((agent.get_agent_metadata(), runs))
    if me.rank == 1:
        while not agent.check_remote_xfer_done("rank 0", b"read"):
            time.sleep(0.001)
        return me.swap(True)
    name, order = agent.add_remote_agent(metadata), np.random.default_rng(4).permutation(128)
    local, remote = agent.prep_xfer_dlist("", runs, "VRAM"), agent.prep_xfer_dlist(name, their_runs, "VRAM")
    finish(agent, agent.make_prepped_xfer("READ", local, np.arange(128), remote, order, b"read"))
    me.swap(True)
    counters = agent._peer(name).endpoint.counters()
    assert (counters["staged_bytes"], counters["bounced_bytes"]) == (0, 0)
    return bool((np.concatenate([layer.get() for layer in layers]) == values.reshape(128, 512)[order]).all())


@pytest.mark.parametrize("devices", [(0, 0), (1, 2)], ids=["one GPU", "two GPUs"])
def test_vram_is_zero_copy_between_processes(request, devices):
    request.getfixturevalue("simulated" if any(devices) else "gpu")
    with Ranks(2) as ranks:
        assert ranks.run(_exchange_layers, devices) == [True, True]
