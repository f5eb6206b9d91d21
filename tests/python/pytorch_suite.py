"""Runs the distributed tests that PyTorch's wheel ships, with four ranks, and lists each that does not pass with the reason.

Usage: pytorch_suite.py [--backend NAME] [--jobs N] [--verbose] [PATTERN]

The suite chooses its tests by the backend's name, so this takes every test that it would run for Gloo, NCCL or MPI. It also wants a
GPU for each rank. With only one, its source is changed to name GPU 0 wherever it names the rank's GPU. It exits with 1 if a test
fails that is not among the known ones.
"""

import argparse
import collections
import datetime
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import types
import unittest
from pathlib import Path

# Every test forks, so this process must not start CUDA.
os.environ |= {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "WORLD_SIZE": "4",
    "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
os.environ |= {"UCX_NET_DEVICES": "lo", "NCCL_SOCKET_IFNAME": "lo"}

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import gpulane.torch  # noqa: E402, F401

RANKS, SECONDS = 4, 180
SUITE = "torch.testing._internal.distributed.distributed_test"
HAS_GPU = "GPULANE_SIMULATED" not in os.environ and torch.cuda.is_available()
RANK_AS_GPU = r"(gpus = \[|device(?:_id)? ?= ?|device_ids=\[|(?:\.cuda|\.to|set_device|torch\.device|Stream|MyModel)\()(self\.)?rank\b"

# Why these cannot pass, by a pattern of their names.
KNOWN = {
    "monitored_barrier": "PyTorch allows monitored_barrier only on Gloo",
    "by_enumeration$|ddp_device$|logging_data_gpu|parity_allreduce_process_group": "it takes a rank's GPU for its rank",
    "average_parameters|nccl_high_priority": "it opens a group of NCCL's own",
    "ddp_profiling": "it looks for Gloo's or NCCL's events in the profiler",
}


def device_count(real=torch.cuda.device_count):
    """The suite is told of a GPU for each rank, and the rest of PyTorch of the real ones."""
    is_suite = sys._getframe(1).f_globals["__name__"].startswith(("suite_", "torch.testing"))
    return HAS_GPU * (RANKS if is_suite else real())


def load_suite(chosen_for, backend):
    os.environ["BACKEND"] = chosen_for
    source = Path(importlib.util.find_spec(SUITE).origin).read_text()
    suite = sys.modules[f"suite_{chosen_for}"] = types.ModuleType(f"suite_{chosen_for}")
    exec(compile(re.sub(RANK_AS_GPU, r"\g<1>0", source) if HAS_GPU else source, SUITE, "exec"), vars(suite))

    class Name(str):
        """Some tests ask again within their bodies."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return other in (chosen_for, backend)

    suite.BACKEND, suite.init_multigpu_helper = Name(backend), lambda size, _: {rank: [0] for rank in range(size)}
    return suite


def run_rank(suite, name, rank, folder, report):
    from torch.testing._internal.common_distributed import TEST_SKIPS

    os.environ["TEMP_DIR"] = folder
    os.dup2(log := os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(log, 2)
    test = type("Test", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})(name)
    test.rank, test.file_name = rank, f"{folder}/store"
    try:
        dist.init_process_group(str(suite.BACKEND), test.init_method, datetime.timedelta(seconds=SECONDS / 2), RANKS, rank)
        torch.manual_seed(1234)
        getattr(test, name)()
        report.send(("passed", ""))
    except unittest.SkipTest as skip:
        report.send(("skipped", str(skip)))
    except SystemExit as exit:
        report.send(("skipped", next(skip.message for skip in TEST_SKIPS.values() if skip.exit_code == exit.code)))
    except BaseException as error:
        report.send(("failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))
    # The other rank may still need this one.
    report.recv()


class Run:
    """One test's ranks."""

    def __init__(self, suite, name):
        self.name, self.folder, self.deadline = name, tempfile.TemporaryDirectory(), time.monotonic() + SECONDS
        for part in ("barrier", "test_dir"):
            os.mkdir(f"{self.folder.name}/{part}")
        fork, self.waiting, self.processes, self.results = multiprocessing.get_context("fork"), [], [], []
        for rank in range(RANKS):
            ours, theirs = fork.Pipe()
            self.processes.append(fork.Process(target=run_rank, args=(suite, name, rank, self.folder.name, theirs)))
            self.processes[-1].start()
            self.waiting.append(ours)
            theirs.close()
        self.pipes = list(self.waiting)

    def outcome(self):
        for pipe in multiprocessing.connection.wait(self.waiting, 0.01):
            self.waiting.remove(pipe)
            try:
                self.results.append(pipe.recv())
            except EOFError:
                self.results.append(("failed", "a rank has died"))
        other = next((result for result in self.results if result[0] != "passed"), None)
        if self.waiting and not other and time.monotonic() < self.deadline:
            return None
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()
        return other or (("failed", f"it has not ended after {SECONDS} s") if self.waiting else ("passed", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gpulane")
    parser.add_argument("--jobs", type=int, default=max(len(os.sched_getaffinity(0)) // RANKS, 1))
    parser.add_argument("--verbose", action="store_true", help="report each test as it ends")
    parser.add_argument("pattern", nargs="?", default="")
    args = parser.parse_args()

    torch.cuda.device_count, torch.cuda.is_available = device_count, lambda: HAS_GPU
    dist.is_mpi_available = lambda: True
    suites = [load_suite(name, args.backend) for name in ("gloo", "mpi", "nccl")[: 2 + HAS_GPU]]
    # Under any other name, the tests of subgroups skip themselves with fewer than eight ranks.
    os.environ["BACKEND"] = "mpi"
    for feature in suites[0].DistTestCases.backend_feature.values():
        feature.add(args.backend)
    names = [name for name in dir(suites[0].DistributedTest._DistTestBase) if name.startswith("test_") and re.search(args.pattern, name)]
    outcomes, queue, running = {}, collections.deque(), []
    for name in names:
        reasons = [getattr(getattr(suite.DistributedTest._DistTestBase, name), "__unittest_skip_why__", None) for suite in suites]
        if all(reasons):
            outcomes[name] = "skipped", reasons[0]
        else:
            queue.append((suites[reasons.index(None)], name))
    while queue or running:
        while queue and len(running) < args.jobs:
            running.append(Run(*queue.popleft()))
        for run in list(running):
            if outcome := run.outcome():
                outcomes[run.name] = outcome
                running.remove(run)
                if args.verbose:
                    print(run.name, *outcome, file=sys.stderr, flush=True)

    groups = collections.defaultdict(list)
    for name, (status, reason) in sorted(outcomes.items()):
        known = next((why for pattern, why in KNOWN.items() if re.search(pattern, name)), None)
        groups[("known to fail", known) if status == "failed" and known else (status, reason)].append(name)
    for (status, reason), group in sorted(groups.items()):
        if status != "passed":
            print(f"{len(group)} {status}: {reason}\n    {' '.join(group) if len(group) < 25 else '...'}")
    counts = collections.Counter(status for status, _ in outcomes.values())
    print(
        f"PyTorch {torch.__version__}, {args.backend}, {len(names)} tests:", ", ".join(f"{count} {what}" for what, count in counts.items())
    )
    sys.exit(any(status == "failed" for status, _ in groups))


if __name__ == "__main__":
    main()
