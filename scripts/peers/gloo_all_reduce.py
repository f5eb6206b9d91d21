"""Times Gloo's all-reduce of CUDA tensors from PyTorch, with every rank on GPU 0, and prints each size's median.

Usage: gloo_all_reduce.py RANKS BYTES...

With TORCH_BACKEND=gpulane it times that backend instead.
"""

import importlib
import os
import statistics
import sys
import tempfile
import time
from typing import Any

# It is not installed where this is type-checked.
torch: Any = importlib.import_module("torch")


def measure(rank: int, ranks: int, store: str, sizes: list[int]) -> None:
    if (backend := os.environ.get("TORCH_BACKEND", "gloo")) == "gpulane":
        importlib.import_module("gpulane.torch")
    torch.distributed.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=ranks)
    for size in sizes:
        tensor, times = torch.empty(size // 4, device="cuda"), []
        for _ in range(13 if size > 1 << 24 else 203):
            tensor.fill_(1)
            torch.cuda.synchronize()
            start = time.perf_counter()
            torch.distributed.all_reduce(tensor)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        if not bool((tensor == ranks).all()):
            raise ValueError("the sum is wrong")
        if rank == 0:
            print(size, f"{statistics.median(times[3:]) * 1e6:.1f}", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    count, *lengths = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (count, f"{folder}/store", lengths), count)
