"""Times scattered blocks and 8 bytes between the GPU tensors of two Python processes, and prints each median in microseconds.

Usage: blocks.py [SIDE...]     of gpulane, gpulane.nixl, nixl and mooncake; by default all

The first case moves the same 8 bytes each time, by each side's cheapest call: for NIXL, a transfer that is posted again. In the others
every call has new random indices, into NIXL's prepared lists or Mooncake's addresses. Their drawing is not timed, but everything from
those arrays to the transfer's end is. Each case is checked afterwards.
"""

import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

LAYERS, BLOCKS, BLOCK_BYTES = 32, 8192, 4096
# The blocks of a transfer, and the bytes of each. No count stands for the fixed 8 bytes of the first block.
CASES = [(None, 8), (1, 8), (4096, BLOCK_BYTES), (100_000, BLOCK_BYTES)]
SECONDS_FOR_A_CASE = 0.5

Indices = NDArray[np.int32]
# Takes whether to read, our blocks and theirs.
Transfer = Callable[[bool, Indices, Indices], None]


class Gpulane:
    def __init__(self, name: str, layers: list[torch.Tensor]) -> None:
        self.gpulane = gpulane = importlib.import_module("gpulane")
        self.worker, self.word = gpulane.Context(0).worker(), layers[0][0, :1]
        self.regions = {str(nth): self.worker.register(layer) for nth, layer in enumerate(layers)}
        self.offer = gpulane.Metadata.of(self.worker, self.regions)

    def connect(self, offer: Any) -> Callable[[int, bool], Transfer]:  # noqa: ANN401
        gpulane, peer = self.gpulane, self.worker.connect(offer.address)

        def prepare(size: int, is_fixed: bool) -> Transfer:
            if is_fixed:
                word, key = self.word, offer.keys["0"]
                return lambda reads, *_: (peer.get if reads else peer.put)(word, key).wait()
            blocks = gpulane.Blocks(BLOCKS, size, stride=BLOCK_BYTES)
            local, remote = (gpulane.BlockTable.flat(side.values(), blocks) for side in (self.regions, offer.keys))
            return lambda reads, ours, theirs: (peer.get_batch if reads else peer.put_batch)(
                gpulane.Batch(local, ours, remote, theirs)
            ).wait()

        return prepare


class Nixl:
    def __init__(self, name: str, layers: list[torch.Tensor]) -> None:
        self.agent = importlib.import_module("nixl_cu13._api" if name == "nixl" else name).nixl_agent(str(os.getpid()))
        self.agent.register_memory(layers)
        self.offer = self.agent.get_agent_metadata(), [layer.data_ptr() for layer in layers]

    def connect(self, offer: Any) -> Callable[[int, bool], Transfer]:  # noqa: ANN401
        agent, name = self.agent, self.agent.add_remote_agent(offer[0])

        def finish(handle: object) -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)

        def prepare(size: int, is_fixed: bool) -> Transfer:
            if is_fixed:
                words = [agent.get_xfer_descs([(bases[0], size, 0)], "VRAM") for bases in (self.offer[1], offer[1])]
                handles = [agent.initialize_xfer(operation, *words, name) for operation in ("WRITE", "READ")]
                return lambda reads, *_: finish(handles[reads])
            local, remote = (
                agent.prep_xfer_dlist(owner, np.array([(base, size, 0, BLOCK_BYTES, BLOCKS) for base in bases], np.uint64), "VRAM")
                for owner, bases in (("", self.offer[1]), (name, offer[1]))
            )

            def transfer(reads: bool, ours: Indices, theirs: Indices) -> None:
                handle = agent.make_prepped_xfer("READ" if reads else "WRITE", local, ours, remote, theirs)
                finish(handle)
                agent.release_xfer_handle(handle)

            return transfer

        return prepare


class Mooncake:
    def __init__(self, name: str, layers: list[torch.Tensor]) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "nvlink_intra", ""):
            sys.exit("Mooncake did not start")
        if any(self.engine.register_memory(layer.data_ptr(), layer.nbytes) for layer in layers):
            sys.exit("Mooncake did not register the layers")
        self.offer = f"127.0.0.1:{self.engine.get_rpc_port()}", [layer.data_ptr() for layer in layers]

    def connect(self, offer: Any) -> Callable[[int, bool], Transfer]:  # noqa: ANN401
        near, far = (np.add.outer(bases, np.arange(BLOCKS) * BLOCK_BYTES).ravel() for bases in (self.offer[1], offer[1]))

        def prepare(size: int, is_fixed: bool) -> Transfer:
            if is_fixed:
                calls, words = (self.engine.transfer_sync_write, self.engine.transfer_sync_read), (self.offer[1][0], offer[1][0])
                return lambda reads, *_: calls[reads](offer[0], *words, size)

            def transfer(reads: bool, ours: Indices, theirs: Indices) -> None:
                call = self.engine.batch_transfer_sync_read if reads else self.engine.batch_transfer_sync_write
                if call(offer[0], near[ours].tolist(), far[theirs].tolist(), [size] * len(ours)):
                    sys.exit("the transfer failed")

            return transfer

        return prepare


SIDES: dict[str, type[Gpulane | Nixl | Mooncake]] = {"gpulane": Gpulane, "gpulane.nixl": Nixl, "nixl": Nixl, "mooncake": Mooncake}


def serve(name: str, pipe: Connection, measures: bool) -> None:
    """Each block begins with a word that says whose it is, and which."""
    layers = [torch.zeros(BLOCKS, BLOCK_BYTES // 8, dtype=torch.int64, device="cuda") for _ in range(LAYERS)]

    def first_words(sign: int) -> NDArray[np.int64]:
        """Gives them, and marks the blocks anew."""
        found = torch.cat([layer[:, 0] for layer in layers]).cpu().numpy()
        for nth, layer in enumerate(layers):
            layer[:, 0] = sign * (1 + nth * BLOCKS + torch.arange(BLOCKS, device="cuda"))
        torch.cuda.synchronize()
        return found

    side = SIDES[name](name, layers)
    if not measures:
        pipe.send(side.offer)
        while pipe.recv():
            pipe.send(first_words(-1))
        return

    def both_first_words() -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        pipe.send(True)
        return first_words(1), pipe.recv()

    prepare, rng = side.connect(pipe.recv()), np.random.default_rng()

    def draw(count: int | None) -> list[Indices]:
        if count is None:
            return [np.zeros(1, np.int32)] * 2
        return [rng.choice(LAYERS * BLOCKS, count, replace=False).astype(np.int32) for _ in range(2)]

    for count, size in CASES:
        transfer = prepare(size, count is None)
        for reads in (True, False):
            times: list[float] = []
            while len(times) < 5 or (sum(times[2:]) < SECONDS_FOR_A_CASE and len(times) < 20 + 1_000_000 // max(count or 0, 1000)):
                ours, theirs = draw(count)
                start = time.perf_counter()
                transfer(reads, ours, theirs)
                times.append(time.perf_counter() - start)
            both_first_words()
            transfer(reads, ours, theirs)
            near, far = both_first_words()
            if not (near[ours] == -1 - theirs if reads else far[theirs] == 1 + ours).all():
                sys.exit("the blocks did not arrive")
            print(
                f"{name} {'READ' if reads else 'WRITE'} {count or 'fixed'} x {size} B: {statistics.median(times[2:]) * 1e6:.1f} us",
                flush=True,
            )
    pipe.send(False)


def main() -> None:
    # The peers' best settings on one host.
    for variable, value in {"UCX_NET_DEVICES": "lo", "NIXL_UCX_SGL_ENABLE": "1", "MC_INTRANODE_NVLINK": "1"}.items():
        os.environ.setdefault(variable, value)
    if not set(names := sys.argv[1:] or list(SIDES)) <= set(SIDES):
        sys.exit(__doc__)
    spawn, failed = multiprocessing.get_context("spawn"), []
    for name in names:
        ends = spawn.Pipe()
        processes = [spawn.Process(target=serve, args=(name, end, bool(measures))) for measures, end in enumerate(ends)]
        for process, end in zip(processes, ends, strict=True):
            process.start()
            end.close()
        for process in processes:
            process.join()
        failed += [name] * (processes[1].exitcode != 0)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
