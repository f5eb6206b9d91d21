"""Sums with numba: by its own reduction, and by a kernel with shared memory on a stream."""

import warnings

import maps
import numpy as np
from numba import cuda, float64

warnings.simplefilter("ignore")


@cuda.reduce
def add(a, b):
    return a + b


@cuda.jit
def block_sums(values, sums):
    shared = cuda.shared.array(256, float64)
    shared[cuda.threadIdx.x] = values[cuda.grid(1)]
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        total = 0.0
        for value in shared:
            total += value
        sums[cuda.blockIdx.x] = total


values = np.random.default_rng(1).random(1 << 20)
print("the reduction gives", float(add(values)).hex())
stream, sums = cuda.stream(), cuda.pinned_array(len(values) // 256)
on_gpu = cuda.device_array_like(sums, stream=stream)
block_sums[len(sums), 256, stream](cuda.to_device(values, stream=stream), on_gpu)
on_gpu.copy_to_host(sums, stream=stream)
stream.synchronize()
assert np.allclose(sums, values.reshape(-1, 256).sum(1))
print("the blocks give", sums.sum().hex())
maps.check()
