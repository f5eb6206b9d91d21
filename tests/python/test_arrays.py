"""What is taken as an array, and what is refused."""

import array
import gc
import time
import weakref

import numpy as np
import pytest

import gpulane

from gpu_memory import GpuArray, Stream

VIEWS = [np.s_[...], np.s_[1], np.s_[:, 2], np.s_[::2, 1:5, ::3], np.s_[::-1], np.s_[:, ::-2, ::-1], np.s_[:0], np.s_[1:2, 3:4, 2]]


def move(link, source, destination, **options):
    sent = link[0].send(7, source, **options)
    received = link[1].recv(7, destination).wait(20)
    sent.wait(20)
    return received


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


@pytest.mark.parametrize("wrap", [lambda x: x, memoryview, OnlyDlpack, OldDlpack])
@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_view_moves_in_c_order_and_touches_nothing_else(link, view, wrap):
    source = np.arange(4 * 60 * 70, dtype=np.int32).reshape(4, 60, 70)
    packed, destination, expected = np.zeros(source[view].shape, np.int32), np.zeros_like(source), np.zeros_like(source)
    assert move(link, wrap(source[view]), packed).nbytes == packed.nbytes
    move(link, packed, wrap(destination[view]))
    expected[view] = source[view]
    assert (packed == source[view]).all() and (destination == expected).all()


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_gpu_view_does_the_same(link, gpu, view):
    values = np.arange(4 * 60 * 70, dtype=np.int32).reshape(4, 60, 70)
    destination, expected = GpuArray(np.zeros_like(values)), np.zeros_like(values)
    move(link, GpuArray(values)[view], destination[view])
    expected[view] = values[view]
    assert (destination.get() == expected).all()


def test_transposed_broadcast_and_scalar_arrays_are_sent_as_their_values(link):
    for source in (np.arange(12).reshape(3, 4).T, np.broadcast_to(np.arange(3), (5000, 3)), np.array(5)):
        move(link, source, destination := np.zeros(source.shape, source.dtype))
        assert (destination == source).all()


def test_the_standard_librarys_buffers_are_arrays(link):
    move(link, b"abcd", destination := bytearray(4))
    move(link, destination, numbers := array.array("H", [0, 0]))
    assert numbers.tobytes() == b"abcd"


@pytest.mark.parametrize("wrong", [None, 5, "text", [1, 2], object(), np.zeros(1, "datetime64[s]")], ids=lambda wrong: type(wrong).__name__)
def test_what_is_no_array_is_a_wrong_type(link, wrong):
    with pytest.raises(gpulane.WrongTypeError, match="expected an array"):
        link[0].send(1, wrong)


@pytest.mark.parametrize("tag", [-1, 2**64, "7", 1.0])
def test_so_is_what_is_no_tag(link, tag):
    with pytest.raises(gpulane.WrongTypeError, match="expected an integer"):
        link[0].send(tag, b"")


def test_read_only_broadcast_and_object_destinations_are_refused_and_the_message_stays(link):
    frozen = np.zeros(4, np.uint8)
    frozen.flags.writeable = False
    link[0].send(1, b"abcd").wait()
    for destination, reason in [
        (b"....", "read-only"),
        (frozen, "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (4,), (0,)), "broadcast"),
        (np.array([None]), "Python objects"),
        (np.zeros(1, [("a", "i4"), ("b", "O")]), "Python objects"),
    ]:
        with pytest.raises(gpulane.InvalidArgumentError, match=reason):
            link[1].recv(1, destination)
    with pytest.raises(gpulane.InvalidArgumentError, match="has 4 bytes, but the receive buffer holds 3"):
        link[1].recv(1, bytearray(3)).wait()
    assert link[1].recv_bytes(1).wait()[0] == b"abcd"


@pytest.mark.parametrize(
    "change",
    [{"data": (4096, False)}, {"shape": (-1,)}, {"shape": (2**40,)}, {"shape": (2**62, 2**62)}, {"strides": (1, 1)}, {"strides": (2**62,)}]
    + [{"typestr": ""}, {"typestr": "|O8"}, {"data": None}, {"mask": 1}, {"stream": "x"}],
    ids=str,
)
def test_a_false_array_interface_is_an_error(link, gpu, change):
    real = GpuArray(np.zeros(8, np.uint8))
    false = type("False", (), {"__cuda_array_interface__": {**real.__cuda_array_interface__, **change}})()
    with pytest.raises(gpulane.InvalidArgumentError):
        link[0].send(1, false)


def test_an_address_with_no_memory_is_an_error(link):
    with pytest.raises(gpulane.InvalidArgumentError, match="no memory of 8 bytes at 0x1000"):
        link[0].send(1, gpulane.RawBuffer(4096, 8, None))


def test_a_request_keeps_its_array_until_it_ends_even_if_it_is_dropped(link):
    source = np.full(1 << 20, 3, np.uint8)
    alive = weakref.ref(source)
    link[0].send(1, source)
    del source
    gc.collect()
    assert alive() is not None
    assert link[1].recv_bytes(1).wait()[0] == b"\3" * (1 << 20)
    deadline = time.monotonic() + 20
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() is None


def test_a_bytearray_cannot_be_resized_while_in_use(link):
    request = link[1].recv(1, destination := bytearray(4))
    with pytest.raises(BufferError):
        destination.extend(b"more")
    link[0].send(1, b"abcd")
    request.wait()
    destination.extend(b"more")
    assert destination == b"abcdmore"


def test_an_arrays_finalizer_may_call_gpulane(link):
    class Noisy(bytearray):
        def __del__(self):
            link[0].send(2, b"freed").wait()

    link[0].send(1, Noisy(1 << 20))
    link[1].recv_bytes(1).wait()
    assert link[1].recv_bytes(2).wait(20)[0] == b"freed"


@pytest.mark.parametrize("is_named", [False, True])
def test_a_send_follows_the_arrays_stream_or_the_named_one(link, gpu, is_named):
    stream, destination = Stream(), np.zeros(4096, np.uint8)
    source = GpuArray(destination, stream=None if is_named else stream)
    stream.fill_late(source, 9)
    move(link, source, destination, stream=stream if is_named else None)
    assert (destination == 9).all()


def test_a_number_is_no_stream(link):
    with pytest.raises(gpulane.WrongTypeError, match="expected a stream"):
        link[0].send(1, b"", stream=12345)
