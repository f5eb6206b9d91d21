"""The GPU memory with which NIXL and Mooncake are timed: 4,096 scattered pieces of 4 KiB, from cuMemAlloc on GPU 0.

Each side's script also starts and ends its second process here.
"""

import ctypes
import importlib
import importlib.util
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

PIECES: int = 4096
PIECE: int = 4 << 10
PITCH: int = 128 << 10
MARK: int = 0xA7
WARM_UP: int = 3
REPEATS: int = 12


def load_runtime(major: str) -> None:
    """The peers' wheels link to the CUDA runtime, and count on a toolkit or on PyTorch to supply it."""
    try:
        ctypes.CDLL(f"libcudart.so.{major}")
    except OSError:
        if importlib.util.find_spec("torch"):
            importlib.import_module("torch")


class Buffer:
    def __init__(self, fill: int) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, address, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(PIECES * PITCH)
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(address), size)
        self.call("cuMemsetD8_v2", address, fill, size)
        self.call("cuCtxSynchronize")
        self.address, self.size = address.value, size.value
        self.pieces = [self.address + place * PITCH for place in random.sample(range(PIECES), PIECES)]

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.driver, function)(*arguments):
            sys.exit(f"{function} failed with {status}")

    def is_marked(self) -> bool:
        """Whether every piece is filled with the mark."""
        piece = ctypes.create_string_buffer(PIECE)
        for address in self.pieces:
            self.call("cuMemcpyDtoH_v2", piece, ctypes.c_uint64(address), ctypes.c_size_t(PIECE))
            if piece.raw != bytes([MARK]) * PIECE:
                return False
        return True


class Owner:
    """The process with the target. It sends what the writer needs, and when asked, whether the pieces have arrived."""

    def __init__(self, own_the_target: Callable[[Connection], None]) -> None:
        multiprocessing.set_start_method("spawn")
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=own_the_target, args=[other_end], daemon=True)
        self.process.start()
        other_end.close()

    def check_and_report(self, seconds: list[float]) -> None:
        """Prints the median of the times after the warm-up."""
        self.pipe.send("check")
        if not self.pipe.recv():
            sys.exit("the pieces did not arrive")
        self.process.join(5)
        print(f"median {statistics.median(seconds[WARM_UP:]) * 1e6:.1f} us", flush=True)
