"""`nixl._utils`: host memory by address, as NIXL's examples and tests use it."""

import ctypes

_libc = ctypes.CDLL(None)
_libc.calloc.argtypes, _libc.calloc.restype = [ctypes.c_size_t, ctypes.c_size_t], ctypes.c_void_p
_libc.free.argtypes, _libc.free.restype = [ctypes.c_void_p], None


def malloc_passthru(size: int) -> int:
    address: int | None = _libc.calloc(max(size, 1), 1)
    if address is None:
        raise MemoryError(f"cannot allocate {size} bytes")
    return address


def free_passthru(address: int) -> None:
    _libc.free(address)


def ba_buf(address: int, size: int) -> None:
    """Fills it with the byte 0xba."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int) -> None:
    if ctypes.string_at(first, size) != ctypes.string_at(second, size):
        raise AssertionError(f"the {size} bytes at {first:#x} and {second:#x} differ")
