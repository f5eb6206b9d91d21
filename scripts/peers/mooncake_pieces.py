"""Times Mooncake's write of 4,096 scattered pieces of 4 KiB into the GPU memory of another process, and checks it."""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from gpu_buffer import MARK, PIECE, PIECES, REPEATS, WARM_UP, Buffer, Owner, load_runtime


def start(fill: int) -> tuple[Any, Buffer]:
    """An engine on its transport for one host, with a registered buffer."""
    os.environ["MC_INTRANODE_NVLINK"] = "1"
    load_runtime("13")
    try:
        module = importlib.import_module("mooncake.engine")
    except ImportError as error:
        sys.exit(f"Mooncake cannot be loaded ({error}); give --mooncake")
    buffer, engine = Buffer(fill), module.TransferEngine()
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "nvlink_intra", ""):
        sys.exit("Mooncake did not start")
    if engine.register_memory(buffer.address, buffer.size):
        sys.exit("Mooncake did not register the buffer")
    return engine, buffer


def own_the_target(writer: Connection) -> None:
    engine, buffer = start(0)
    writer.send((f"127.0.0.1:{engine.get_rpc_port()}", buffer.pieces))
    writer.recv()
    writer.send(buffer.is_marked())


def main() -> None:
    owner = Owner(own_the_target)
    engine, buffer = start(MARK)
    (name, remote_pieces), lengths, times = owner.pipe.recv(), [PIECE] * PIECES, []
    for _ in range(WARM_UP + REPEATS):
        begin = time.perf_counter()
        if engine.batch_transfer_sync_write(name, buffer.pieces, remote_pieces, lengths):
            sys.exit("the transfer failed")
        times.append(time.perf_counter() - begin)
    owner.check_and_report(times)


if __name__ == "__main__":
    main()
