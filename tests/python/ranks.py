"""Other processes for a test: ranks that run its functions, and whole programs."""

import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import textwrap
import traceback


class Rank:
    """What a function is given. Rank 0 has a pipe to rank 1, and `kept` lasts from one function to the next."""

    def __init__(self, rank, size, pipe):
        self.rank, self.size, self.kept = rank, size, {}
        self.send, self.recv = pipe.send, pipe.recv

    def swap(self, value):
        self.send(value)
        return self.recv()


def exit_before_nixl_can_crash(status):
    """Where the system has a libnl, the one in NIXL's own wheel faults as it is unloaded."""
    if "nixl_cu13" in sys.modules:
        sys.stdout.flush()
        os._exit(status)


def _serve(orders, variables, *identity):
    os.environ.update(variables)
    me = Rank(*identity)
    while (order := orders.recv()) is not None:
        try:
            orders.send((order[0](me, *order[1]), None))
        except BaseException:
            orders.send((None, traceback.format_exc()))
    exit_before_nixl_can_crash(0)


class Ranks:
    def __init__(self, size, **variables):
        spawn = multiprocessing.get_context("spawn")
        between, self.orders, self.processes = spawn.Pipe(), [], []
        for rank in range(size):
            ours, theirs = spawn.Pipe()
            self.orders.append(ours)
            self.processes.append(spawn.Process(target=_serve, args=(theirs, variables, rank, size, between[rank % 2])))
            self.processes[-1].start()
            theirs.close()
        self.has_failed = False

    def run(self, function, *args, on=None, timeout=120):
        """Gives each rank's result, or raises the first failure."""
        chosen = [self.orders[rank] for rank in on or range(len(self.orders))]
        self.has_failed, results = True, {}
        for orders in chosen:
            orders.send((function, args))
        while len(results) < len(chosen):
            ready = multiprocessing.connection.wait([orders for orders in chosen if orders not in results], timeout)
            assert ready, f"{function.__name__} has not ended after {timeout} s"
            results[ready[0]], failure = ready[0].recv()
            assert failure is None, f"rank {self.orders.index(ready[0])}: {failure}"
        self.has_failed = False
        return [results[orders] for orders in chosen]

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes[rank].join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        alive = [rank for rank, process in enumerate(self.processes) if process.is_alive()]
        for rank in alive:
            self.orders[rank].send(None)
        for rank in alive:
            self.processes[rank].join(2 if self.has_failed else 60)
            self.kill(rank)
        assert self.has_failed or all(self.processes[rank].exitcode == 0 for rank in alive), "a rank did not exit cleanly"


def program(source, **options):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def output_of(source, **options):
    """What a program prints. It must succeed, and write no error."""
    with program(source, **options) as process:
        try:
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, ""), f"status {process.returncode}: {errors}"
    return output
