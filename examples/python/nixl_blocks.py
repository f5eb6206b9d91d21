"""A program for NIXL that knows nothing of gpulane: one process reads chosen blocks of another's host memory.

python -m gpulane.nixl -- python nixl_blocks.py
"""

import multiprocessing
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from nixl._api import nixl_agent
from numpy.typing import NDArray

BLOCKS, BLOCK_BYTES = 256, 4096


def register(name: str, cache: NDArray[np.uint8]) -> tuple[Any, NDArray[np.uint64]]:
    """An agent, and the cache's blocks as one strided descriptor."""
    agent = nixl_agent(name)
    agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
    return agent, np.array([(cache.ctypes.data, BLOCK_BYTES, 0, BLOCK_BYTES, BLOCKS)], np.uint64)


def own(reader: Connection) -> None:
    cache = np.arange(BLOCKS, dtype=np.uint8).repeat(BLOCK_BYTES)
    agent, blocks = register("owner", cache)
    reader.send((agent.get_agent_metadata(), blocks))
    while not agent.check_remote_xfer_done("reader", b"read"):
        time.sleep(0.001)
    reader.recv()


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    pipe, other_end = spawn.Pipe()
    (owner := spawn.Process(target=own, args=(other_end,), daemon=True)).start()
    other_end.close()

    cache = np.zeros((BLOCKS, BLOCK_BYTES), np.uint8)
    (agent, our_blocks), (metadata, their_blocks) = register("reader", cache), pipe.recv()
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", our_blocks, "DRAM")
    remote = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), their_blocks, "DRAM")

    wanted = [200, 7, 41]
    handle = agent.make_prepped_xfer("READ", local, [0, 1, 2], remote, wanted, b"read")
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    agent.release_xfer_handle(handle)
    assert (cache[:3].T == wanted).all()
    print(f"read the blocks {wanted} with {nixl_agent.__module__}")
    pipe.send(None)
    owner.join()


if __name__ == "__main__":
    main()
