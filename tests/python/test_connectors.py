"""The NIXL connectors of vLLM, SGLang and Ray, unmodified, on host memory: over gpulane.nixl, and over NIXL to check the tests.

Rank 0 has the data, as a prefill instance does, and rank 1 wants it.
"""

import contextlib
import copy
import dataclasses
import importlib.util
import os
import socket
import time
import unittest.mock
import uuid

import numpy as np
import pytest

import wheel_modules
from ranks import Ranks
from wheel_modules import Settings, returning, stub

HOST = "127.0.0.1"
LAYERS, BLOCKS, HEADS, TOKENS, CHANNELS = SHAPE = 3, 64, 4, 16, 32
DATA = np.random.default_rng(0).integers(1, 256, SHAPE, np.uint8)
SOURCES, DESTINATIONS = [5, 6, 7, 63, 0, 20], [9, 10, 11, 0, 63, 2]
EXPECTED = np.zeros_like(DATA)
EXPECTED[:, DESTINATIONS] = DATA[:, SOURCES]


def need(*wheels):
    for wheel in wheels:
        if importlib.util.find_spec(wheel) is None:
            pytest.skip(f"{wheel} is not installed")


def install(me, package):
    wheel_modules.install(package)


@pytest.fixture(scope="module", params=["gpulane.nixl", "nixl"])
def package(request):
    need(request.param, "torch")
    return request.param


def start(package):
    # SGLang would otherwise choose an outward address, and send its HTTP requests to any proxy.
    ranks = Ranks(2, SGLANG_HOST_IP=HOST, VLLM_NIXL_SIDE_CHANNEL_HOST=HOST, no_proxy=HOST, OMP_NUM_THREADS="1")
    ranks.run(install, package)
    return ranks


@pytest.fixture(scope="module")
def shared(package):
    kept = [start(package)]
    yield kept
    kept[0].__exit__()


@pytest.fixture
def ranks(shared, package):
    """The imports take seconds, so the ranks are replaced only after a failure or a death."""
    if shared[0].has_failed or not all(process.is_alive() for process in shared[0].processes):
        shared[0].__exit__()
        shared[0] = start(package)
    return shared[0]


def until(poll):
    deadline = time.monotonic() + 30
    while not (result := poll()):
        assert time.monotonic() < deadline, "it has not happened in 30 s"
        time.sleep(1e-3)
    return result


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def stub_vllm():
    platform = Settings(device_type="cpu", discover_numa_topology=list, get_nixl_supported_devices=dict, is_rocm=bool)
    platform.get_nixl_memory_type = platform.set_device = returning(None)
    backend = Settings(get_name=returning("FLASH_ATTN"))
    stub("vllm", __version__="0")
    stub("vllm.platforms", current_platform=platform)
    stub("vllm.config", get_layers_from_vllm_config=returning({}), set_current_vllm_config=contextlib.nullcontext)
    stub("vllm.config.utils", hash_factors=repr)
    stub("vllm.utils.torch_utils", get_dtype_size=lambda dtype: dtype.itemsize)
    stub("vllm.v1.attention.selector", get_attn_backend=returning(backend))
    stub("vllm.v1.worker.utils", select_common_block_size=returning(TOKENS))
    stub(
        "vllm.distributed.parallel_state",
        get_tensor_model_parallel_rank=lambda: Engine.rank,
        get_tensor_model_parallel_world_size=lambda: Engine.size,
    )


class Engine:
    """A vLLM instance without a model: the scheduler's connector, and a worker's connector and cache for each tensor-parallel rank."""

    def __init__(self, is_prefill, kind, layout, size):
        import torch

        stub_vllm()
        from vllm.distributed.kv_transfer.kv_connector.v1.nixl import connector
        from vllm.v1 import kv_cache_interface as interface
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        FullAttentionManager.prefix_replay_tokens = returning(0)
        layout, self.port, Engine.size = interface.KVCacheLayout[layout], free_port(), size
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(self.port)
        spec = interface.AttentionSpec(TOKENS, num_kv_heads=HEADS // size, head_size=CHANNELS // 2, dtype=torch.uint8)
        group = interface.KVCacheGroup({f"layer.{nth}": spec for nth in range(LAYERS)}, Settings(manager_cls=FullAttentionManager), TOKENS)
        plan = interface.KVCacheConfig(BLOCKS, [], [group], global_kv_cache_groups=(group,))
        model = dict(get_total_num_kv_heads=HEADS, get_head_size=CHANNELS // 2, get_total_num_hidden_layers=LAYERS)
        ones = dict.fromkeys(("prefill_context_parallel_size", "decode_context_parallel_size", "pipeline_parallel_size"), 1)
        config = Settings(
            kv_transfer_config=Settings(engine_id=str(uuid.uuid4()), kv_buffer_device="cpu", get_from_extra_config={}.get),
            model_config=Settings(**{name: returning(value) for name, value in model.items()}),
            cache_config=Settings(block_size=TOKENS, get_resolved_kv_cache_layout=returning(layout)),
            parallel_config=Settings(tensor_parallel_size=size, data_parallel_index=0, **ones),
            scheduler_config=Settings(),
            num_reprefillable_tokens=0,
        )
        self.scheduler = getattr(connector, kind)(config, connector.KVConnectorRole.SCHEDULER, plan)
        self.workers, self.caches = [], []
        for Engine.rank, heads in enumerate(np.split(DATA * is_prefill, size, axis=2)):
            self.caches.append(torch.empty_permuted(heads.shape, layout.stride_order, dtype=torch.uint8).copy_(torch.from_numpy(heads)))
            self.workers.append(getattr(connector, kind)(config, connector.KVConnectorRole.WORKER, plan))
            self.workers[-1].register_kv_caches(dict(zip(group.layer_names, self.caches[-1], strict=True)))
        self.publish()

    def publish(self):
        self.scheduler.set_xfer_handshake_metadata_pp_aware({(0, nth): w.get_handshake_metadata() for nth, w in enumerate(self.workers)})

    def schedule(self, name, blocks, tokens, params):
        from vllm.v1.request import RequestStatus

        request = Settings(request_id=name, kv_transfer_params=params, status=RequestStatus.FINISHED_STOPPED, num_computed_tokens=tokens)
        self.scheduler.update_state_after_alloc(request, Settings(get_unhashed_block_ids_all_groups=lambda: [blocks], blocks=[]), tokens)
        return request

    def finish(self, name):
        """Steps until every worker has reported the request, and gives their reports."""
        reports = {}

        def step():
            metadata = self.scheduler.build_connector_meta(Settings())
            for nth, worker in enumerate(self.workers):
                worker.bind_connector_metadata(copy.deepcopy(metadata))
                worker.start_load_kv(None)
                results = dataclasses.asdict(worker.get_transfer_results(set()))
                if found := {field for field, names in results.items() if name in (names or ())}:
                    reports[nth] = found
            return len(reports) == len(self.workers)

        until(step)
        return list(reports.values())

    def prefill(self, name):
        request = self.schedule(name, SOURCES, len(SOURCES) * TOKENS, {"do_remote_decode": True, "transfer_id": name})
        return {**self.scheduler.request_finished(request, SOURCES)[1], "transfer_id": name}

    def decode(self, name, params):
        for cache in self.caches:
            cache.zero_()
        self.schedule(name, DESTINATIONS, len(DESTINATIONS) * TOKENS, params)
        return self.finish(name)

    def serve(self, me, name):
        if me.rank == 0:
            me.send(self.prefill(name))
            assert self.finish(name) == [{"finished_sending"}] * len(self.workers)
        else:
            assert self.decode(name, me.recv()) == [{"finished_recving"}] * len(self.workers)
            assert (np.concatenate(self.caches, axis=2) == EXPECTED).all()
        me.swap(None)

    def shut_down(self):
        """Gives the bytes that the workers have counted, and checks that they have counted no failure."""
        stats = [stats.data for worker in self.workers if (stats := worker.get_kv_connector_stats())]
        assert not [name for data in stats for name in data if data[name] and name.startswith("num_") and name != "num_descriptors"]
        for connector in (*self.workers, self.scheduler):
            connector.shutdown()
        return sum(sum(data["bytes_transferred"]) for data in stats)


def vllm_serves(me, kind, layout, sizes):
    engine = Engine(me.rank == 0, kind, layout, sizes[me.rank])
    for name in ("first", "second"):
        engine.serve(me, name)
    return engine.shut_down()


@pytest.mark.parametrize("kind", ["NixlPullConnector", "NixlPushConnector"])
@pytest.mark.parametrize(("layout", "sizes"), [("LBHNC", (1, 1)), ("BLHNC", (1, 2)), ("LBNHC", (2, 1))], ids=str)
def test_vllm_moves_a_requests_blocks_and_reports_it_on_both_sides(ranks, kind, layout, sizes):
    need("vllm")
    moved = 2 * DATA[:, SOURCES].nbytes
    assert ranks.run(vllm_serves, kind, layout, sizes) == ([0, moved] if kind == "NixlPullConnector" else [moved, 0])


def vllm_sleeps(me):
    engine = Engine(me.rank == 0, "NixlPullConnector", "LBHNC", 1)
    engine.serve(me, "before")
    engine.workers[0].unregister_kv_caches()
    engine.workers[0].restore_kv_caches()
    engine.publish()
    engine.serve(me, "after")
    engine.shut_down()


def test_vllm_registers_its_caches_again_after_a_sleep(ranks):
    need("vllm")
    ranks.run(vllm_sleeps)


def vllm_cpu_transports(me):
    stub_vllm()
    from vllm.distributed.ec_transfer.ec_connector.cpu.data.nixl import NixlDataTransport
    from vllm.v1.kv_offload.tiering.p2p.data.nixl import NixlTransport

    written, read = (DATA[nth].reshape(BLOCKS, -1) * (me.rank == 0) for nth in (0, 1))
    tier = NixlTransport(f"tier {me.rank}", memoryview(written))
    tier.add_remote_peer("peer", *me.swap((tier.get_agent_metadata(), tier.base_addr, tier.num_blocks, tier.block_len)))
    encoder = NixlDataTransport(f"encoder {me.rank}", read.ctypes.data, *read.shape, read.nbytes)
    peer = encoder.add_remote_peer(*me.swap((encoder.get_agent_metadata(), encoder.get_mem_descriptor())))
    if me.rank == 0:
        transfer = tier.write_blocks("peer", SOURCES, DESTINATIONS)
        assert list(until(lambda: tier.poll().done)) == [transfer]
        assert until(encoder.get_new_notifs) == {"encoder 1": [b"read"]}
    else:
        handle = encoder.post_read(DESTINATIONS, peer, SOURCES, b"read")
        until(lambda: encoder.check_xfer_state(handle) == "DONE")
        encoder.release_xfer_handle(handle)
    me.swap(None)
    encoder.remove_remote_peer(peer)
    encoder.deregister()
    tier.close()
    return np.stack([written, read]).tobytes()


def test_vllms_offload_tier_writes_and_its_encoder_cache_reads(ranks):
    need("vllm")
    assert ranks.run(vllm_cpu_transports) == [DATA[:2].tobytes(), EXPECTED[:2].tobytes()]


def stub_sglang():
    ones = dict.fromkeys(("attn_tp_size", "attn_cp_size", "attn_dcp_size", "attn_dp_size", "dp_size", "pp_size", "num_dp_ranks"), 1)
    zeros = dict.fromkeys(("attn_tp_rank", "attn_cp_rank", "attn_dcp_rank", "attn_dp_rank"), 0)
    runtime = Settings(device="cpu", host=HOST, disaggregation_transfer_backend="nixl", **ones, **zeros)
    runtime.disaggregation_decode_allocation_policy, runtime.disaggregation_max_top_logprobs_num = "early", 128
    getters = ("device", "disagg", "memory", "observability", "parallel", "schedule", "serving", "spec")
    stub("sglang.srt.runtime_context", linear_attn_tp_size=returning(1), **{f"get_{name}": returning(runtime) for name in getters})
    stub("sglang.srt.utils.common", run_with_deadline=lambda function, **_: function())
    stub("sglang.srt.observability.trace", TraceNullContext=unittest.mock.Mock)
    stub("sglang.srt.speculative.spec_info", SpeculativeAlgorithm=Settings(from_string=returning(Settings(is_dflash_family=bool))))


def sglang_serves(me, port):
    stub_sglang()
    from sglang.srt.disaggregation.nixl import conn

    conn.get_parallel().disaggregation_bootstrap_port = port
    cache, aux, args = DATA * (me.rank == 0), DATA[0, :, 0, 0] * (me.rank == 0), conn.KVArgs()
    for prefix, buffers in (("kv", cache), ("aux", [aux])):
        vars(args)[f"{prefix}_data_ptrs"] = [buffer.ctypes.data for buffer in buffers]
        vars(args)[f"{prefix}_data_lens"] = [buffer.nbytes for buffer in buffers]
        vars(args)[f"{prefix}_item_lens"] = [buffer[0].nbytes for buffer in buffers]
    vars(args).update({name: [] for name in args.__annotations__ if name.startswith("state_")}, kv_layer_ids=[], page_size=TOKENS)
    vars(args).update(dict.fromkeys(("engine_rank", "gpu_id", "pp_rank", "system_dp_rank", "prefill_start_layer"), 0))
    vars(args).update(kv_data_mem_kinds=["DRAM"] * LAYERS, kv_cache_dtype_str="uint8", ib_device=None)
    server = conn.NixlKVBootstrapServer(HOST, port) if me.rank == 0 else None
    mode = conn.DisaggregationMode.DECODE if me.rank else conn.DisaggregationMode.PREFILL
    manager = conn.NixlKVManager(args, mode, Settings(enable_pd_role_switch=True))
    try:
        me.swap(None)
        if me.rank == 0:
            request = conn.NixlKVSender(manager, f"{HOST}:{port}", 7)
            until(lambda: request.poll() != conn.KVPoll.Bootstrapping)
            request.init(len(SOURCES), SOURCES[0])
            for chunk in np.split(np.int32(SOURCES), 2):
                request.send(chunk)
        else:
            assert manager.try_ensure_parallel_info(f"{HOST}:{port}")
            request = conn.NixlKVReceiver(manager, f"{HOST}:{port}", 7)
            request.init(0)
            request.send_metadata(np.int32(DESTINATIONS), DESTINATIONS[0])
        until(lambda: request.poll() in (conn.KVPoll.Success, conn.KVPoll.Failed))
        assert request.poll() == conn.KVPoll.Success, manager.failure_records
        assert me.rank == 0 or ((cache == EXPECTED).all() and (aux[DESTINATIONS[0]] == DATA[0, SOURCES[0], 0, 0]).all())
        me.swap(None)
    finally:
        # Its threads would otherwise keep the process alive.
        manager._stopped = True
    manager.transport.close()
    if me.rank == 0:
        server.close()
    else:
        manager._heartbeat_shutdown.set()


def test_sglang_sends_a_requests_pages_in_chunks(ranks):
    need("sglang")
    ranks.run(sglang_serves, free_port())


def sglang_transport(me):
    stub_sglang()
    from sglang.srt.disaggregation.nixl.transport import Copy, NixlTransport, Status, StridedRun

    def outcome(handles):
        until(lambda: transport.status_all(handles).status != Status.PENDING)
        return transport.status_all(handles).status

    cache, page, head = DATA * (me.rank == 0), DATA[0, 0].nbytes, DATA[0, 0, 0].nbytes
    transport = NixlTransport.create(backend="UCX", backend_params={}, num_threads=0, gpu_id=0, init_timeout_s=30)
    bases = {layer: cache[layer].ctypes.data for layer in range(LAYERS)}
    for layer, base in bases.items():
        transport.register(layer, base, cache[layer].nbytes, -1)
    theirs = me.swap(dict(agent_name=transport.agent_name, metadata=transport.agent_metadata, bases=bases))
    if me.rank == 0:
        remote = transport.import_registration(**theirs, devices=dict.fromkeys(bases, -1))
        ranges = np.column_stack([SOURCES, DESTINATIONS, np.ones(len(SOURCES), int)]) * page
        assert outcome(transport.write_all(remote, [Copy(layer, layer, ranges) for layer in (0, 1)])) == Status.DONE
        for side in (None, remote):
            transport.prepare(side, "heads", [StridedRun(2, nth * head, head, page, BLOCKS) for nth in range(HEADS)], allow_expansion=False)
        sources, destinations = (np.int32(np.add.outer(np.arange(HEADS) * BLOCKS, blocks).ravel()) for blocks in (SOURCES, DESTINATIONS))
        write = dict(src_layout="heads", src_indices=sources, remote=remote, dst_layout="heads", dst_indices=destinations)
        transport.unload(remote)
        assert not transport.is_loaded(remote) and outcome(transport.write_prepared(**write)) == Status.FAILED
        transport.reload(remote)
        assert transport.is_loaded(remote) and outcome(transport.write_prepared(**write)) == Status.DONE
    me.swap(None)
    transport.close()
    return cache.tobytes()


def test_sglangs_transport_writes_ranges_and_strided_heads_and_reloads_a_peer(ranks):
    need("sglang")
    assert ranks.run(sglang_transport) == [DATA.tobytes(), EXPECTED.tobytes()]


def ray_fetches(me, has_pool):
    import torch

    stub("ray", get_runtime_context=returning(Settings(get_actor_id=returning(None))))
    stub("ray._private.ray_constants", NIXL_REMOTE_AGENT_CACHE_MAXSIZE=1000, RDT_FETCH_FAIL_TIMEOUT_SECONDS=30)
    from ray.experimental.rdt.nixl_tensor_transport import NixlCommunicatorMetadata, NixlTensorTransport

    transport = NixlTensorTransport()
    if has_pool:
        transport.register_nixl_memory_pool(DATA.nbytes, torch.device("cpu"))
    # Without a pool, each object has registrations of its own, so the reader meets new metadata of an agent that it knows.
    for nth, layer in enumerate(DATA):
        tensors = [torch.tensor(layer), torch.tensor([nth + 0.5]), torch.arange(nth, 1000)]
        if me.rank == 0:
            me.send(metadata := transport.extract_tensor_transport_metadata(str(nth), tensors))
            me.recv()
            transport.garbage_collect(str(nth), metadata, tensors)
        else:
            targets = [torch.zeros_like(tensor) for tensor in tensors] if nth else None
            fetched = transport.recv_multiple_tensors(str(nth), me.recv(), NixlCommunicatorMetadata(), targets)
            assert all(torch.equal(*pair) for pair in zip(targets or fetched, tensors, strict=True))
            me.send(None)


@pytest.mark.parametrize("has_pool", [False, True])
def test_ray_fetches_tensors(ranks, has_pool):
    need("ray")
    ranks.run(ray_fetches, has_pool)


def vllm_leaves_a_request(me):
    engine = me.kept["engine"] = Engine(me.rank == 0, "NixlPullConnector", "LBHNC", 1)
    engine.serve(me, "served")
    return engine.prefill("lost") if me.rank == 0 else None


def vllm_fails(me, params):
    engine = me.kept.pop("engine")
    assert engine.decode("lost", params) == [{"finished_recving", "failed_recving"}]
    assert engine.workers[0].get_block_ids_with_load_errors() == set(DESTINATIONS)
    assert engine.workers[0].get_kv_connector_stats().data["num_failed_transfers"] == [1]
    # The step after a lost connection, if not the same one, drops the peer.
    engine.workers[0].connector_worker._step_housekeeping()
    assert not engine.workers[0].connector_worker._remote_agents
    engine.shut_down()


# It comes last, as the ranks must be started again after it.
def test_vllm_fails_a_request_whose_prefill_has_died(ranks):
    need("vllm")
    params, _ = ranks.run(vllm_leaves_a_request)
    ranks.kill(0)
    ranks.run(vllm_fails, params, on=[1])
