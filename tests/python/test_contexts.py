"""Contexts, the topology map, estimates, and the package as a whole."""

import logging
import os
import subprocess
import sys

import pytest

import gpulane

from ranks import output_of


def test_the_map_of_a_simulated_machine(simulated, tmp_path):
    topology = gpulane.Topology.discover()
    first, second, *_ = gpus = topology.gpus
    pair = topology.pair(first, second)
    assert (len(set(gpus)), "H100" in first.name, pair.link, pair.reachable, pair.reason) == (8, True, "NV18", True, None)
    assert pair.direct.bandwidth > 1e11 > topology.host_estimate(first).bandwidth > pair.staged.bandwidth / 2
    assert pair.direct.time(10**9) == pytest.approx(10**9 / pair.direct.bandwidth, rel=0.1)
    assert len(topology.best_connected(4)) == 4 and topology.nearest_cpus(first) and "NVLink" in topology.explain(first, second)
    (tmp_path / "map.json").write_text(topology.render("json"))
    assert gpulane.Topology.from_file(tmp_path / "map.json").pair(first, second).link == "NV18"
    path = gpulane.Context(0).path_to(gpulane.Context(1).worker().address)
    assert (path.peer_gpu.cuda_ordinal, path.link, path.reachable) == (1, "NV18", True)


def test_wrong_settings_and_files_name_the_cause(gpu, tmp_path):
    for make, reason in [
        (lambda: gpulane.Context(99), "no GPU 99"),
        (lambda: gpulane.Context("cuda"), "expected an integer"),
        (lambda: gpulane.Context(stirct=True), 'no setting named "stirct"'),
        (lambda: gpulane.Context(ring="big"), "a value for ring"),
        (lambda: gpulane.Context(ring=1), "GPULANE_RING"),
        (lambda: gpulane.Context(lanes=["pigeon"]), "pigeon"),
        (lambda: gpulane.Topology.from_file(tmp_path / "missing"), "missing"),
        (lambda: gpulane.Topology.discover().best_connected(99), "cannot choose 99"),
    ]:
        with pytest.raises(gpulane.InvalidArgumentError, match=reason):
            make()
    assert gpulane.Context(key=b"k" * 16, connect_timeout=0.5, lanes=["shm"], socket_dir=tmp_path).has_key


def test_the_librarys_warnings_reach_pythons_logging(tmp_path, monkeypatch, caplog):
    (key := tmp_path / "key").write_text("k" * 32)
    key.chmod(0o644)
    monkeypatch.setenv("GPULANE_KEY_FILE", str(key))
    gpulane.Context()
    assert ("gpulane", logging.WARNING, f"gpulane: every user can read the key in {key}") in caplog.record_tuples


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "allowed").write_text("gpulane._native.__all__")
    ran = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "--allowlist=allowed", "gpulane._native"], capture_output=True, text=True, cwd=tmp_path
    )
    assert ran.returncode == 0, ran.stdout


def test_it_needs_no_driver_and_imports_no_framework(simulated):
    source = """
        import sys, gpulane
        worker = gpulane.Context().worker()
        worker.connect(worker.address).send(1, b"host")
        print(worker.recv_bytes(1).wait()[0], {"torch", "numpy", "nixl"} & set(sys.modules))
        try:
            gpulane.Context(0)
        except gpulane.Error as error:
            print(type(error).__name__ in ("CudaError", "InvalidArgumentError"))
    """
    hidden = {name: value for name, value in os.environ.items() if not name.startswith(("GPULANE_", "LD_LIBRARY_PATH"))}
    assert output_of(source, env={**hidden, "CUDA_VISIBLE_DEVICES": ""}) == "b'host' set()\nTrue\n"
