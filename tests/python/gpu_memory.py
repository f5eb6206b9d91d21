"""GPU arrays and streams made with the driver alone, as no framework runs on the simulated one."""

import ctypes
import functools
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np


@functools.cache
def _driver():
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == 0
    return driver


@functools.cache
def _context(device):
    context = c_void_p()
    assert _driver().cuDevicePrimaryCtxRetain(byref(context), device) == 0
    return context


def call(name, *args, device=0):
    assert _driver().cuCtxSetCurrent(_context(device)) == 0
    assert (status := getattr(_driver(), name)(*args)) == 0, f"{name} gave {status}"


_NAP = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: time.sleep(0.2))


class Stream:
    def __init__(self, device=0):
        self.handle, self.call = c_void_p(), functools.partial(call, device=device)
        self.call("cuStreamCreate", byref(self.handle), 1)

    def __cuda_stream__(self):
        return 0, self.handle.value

    def fill_late(self, array, byte):
        """Queues a pause and then the fill, so that a transfer that does not follow the stream sees the old bytes."""
        self.call("cuLaunchHostFunc", self.handle, _NAP, None)
        self.call("cuMemsetD8Async", c_uint64(array.ptr), byte, c_size_t(array.like.nbytes), self.handle)

    def synchronize(self):
        self.call("cuStreamSynchronize", self.handle)

    def capture(self, work):
        """Gives a function that launches the graph of `work` on this stream."""
        graph, executable = c_void_p(), c_void_p()
        self.call("cuStreamBeginCapture_v2", self.handle, 0)
        work()
        self.call("cuStreamEndCapture", self.handle, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        return lambda: self.call("cuGraphLaunch", executable, self.handle)


class GpuArray:
    """A copy of a NumPy array, with `__cuda_array_interface__`. Indexing gives a view."""

    def __init__(self, values, device=0, stream=None):
        self.like, self.device, self.stream, self.base, ptr = np.array(values), device, stream, None, c_uint64()
        call("cuMemAlloc_v2", byref(ptr), c_size_t(max(self.like.nbytes, 1)), device=device)
        self.ptr = ptr.value
        self.set(self.like)

    def set(self, values):
        self.like[...] = values
        call("cuMemcpyHtoD_v2", c_uint64(self.ptr), c_void_p(self.like.ctypes.data), c_size_t(self.like.nbytes), device=self.device)
        call("cuCtxSynchronize", device=self.device)

    def get(self):
        call("cuMemcpyDtoH_v2", c_void_p(self.like.ctypes.data), c_uint64(self.ptr), c_size_t(self.like.nbytes), device=self.device)
        return self.like.copy()

    def __getitem__(self, index):
        view = object.__new__(GpuArray)
        view.like, view.stream, view.base = self.like[index], self.stream, self
        view.ptr = self.ptr + view.like.ctypes.data - self.like.ctypes.data
        return view

    @property
    def __cuda_array_interface__(self):
        stream = self.stream and self.stream.handle.value
        return {**self.like.__array_interface__, "data": (self.ptr, False), "stream": stream}

    def __del__(self):
        if self.base is None and call is not None:
            call("cuMemFree_v2", c_uint64(self.ptr), device=self.device)
