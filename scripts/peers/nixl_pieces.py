"""Times NIXL's write of 4,096 scattered pieces of 4 KiB into the GPU memory of another process.

The transfer is prepared once, and checked afterwards.
"""

import importlib
import importlib.util
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from gpu_buffer import MARK, PIECE, REPEATS, WARM_UP, Buffer, Owner, load_runtime


class Side:
    """An agent with a registered buffer from cuMemAlloc on GPU 0."""

    def __init__(self, name: str, fill: int) -> None:
        package = next(filter(importlib.util.find_spec, ["nixl_cu13", "nixl_cu12", "nixl"]), None)
        if not package:
            sys.exit("NIXL is not installed; give --nixl")
        load_runtime(package.removeprefix("nixl").removeprefix("_cu"))
        self.buffer = Buffer(fill)
        self.agent = importlib.import_module(f"{package}._api").nixl_agent(name)
        self.agent.register_memory([(self.buffer.address, self.buffer.size, 0, "")], "VRAM")
        self.pieces = [(address, PIECE, 0) for address in self.buffer.pieces]


def own_the_target(writer: Connection) -> None:
    side = Side("owner", 0)
    writer.send((side.agent.get_agent_metadata(), side.pieces))
    writer.recv()
    writer.send(side.buffer.is_marked())


def write(agent: Any, transfer: Any) -> float:
    start, state = time.perf_counter(), agent.transfer(transfer)
    while state != "DONE":
        if state == "ERR":
            sys.exit("the transfer failed")
        state = agent.check_xfer_state(transfer)
    return time.perf_counter() - start


def main() -> None:
    owner = Owner(own_the_target)
    side = Side("writer", MARK)
    agent, (metadata, remote_pieces) = side.agent, owner.pipe.recv()
    agent.add_remote_agent(metadata)
    ours, theirs = (agent.get_xfer_descs(pieces, "VRAM") for pieces in (side.pieces, remote_pieces))
    transfer = agent.initialize_xfer("WRITE", ours, theirs, "owner")
    times = [write(agent, transfer) for _ in range(WARM_UP + REPEATS)]
    agent.release_xfer_handle(transfer)
    agent.remove_remote_agent("owner")
    owner.check_and_report(times)


if __name__ == "__main__":
    main()
