"""Waiting, awaiting, Ctrl-C, threads, exit and fork."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpulane

from ranks import output_of, program

LINK = """
import asyncio, os, threading, time, numpy as np, gpulane
context = gpulane.Context()
near, far = context.worker(), context.worker()
peer = near.connect(far.address)
"""


def test_a_wait_that_times_out_can_be_repeated(link):
    request = link[1].recv_bytes(1)
    with pytest.raises(TimeoutError) as caught:
        request.wait(0.01)
    assert isinstance(caught.value, gpulane.Error) and not request.test()
    link[0].send(1, b"late")
    assert request.wait()[0] == request.wait(0)[0] == b"late"
    with pytest.raises(gpulane.InvalidArgumentError):
        link[1].recv_bytes(1).wait(-1)


def test_a_dropped_receive_leaves_its_array_alone(link):
    link[1].recv(1, untouched := bytearray(4))
    link[0].send(1, b"abcd").wait()
    assert (link[1].recv_bytes(1).wait()[0], untouched) == (b"abcd", bytes(4))


def test_masks_probes_and_replies(link):
    peer, far = link
    peer.send(0x1234, b"ping").wait()
    assert far.recv(0x1200, bytearray(9), mask=0xFF00).wait().tag == 0x1234
    peer.send(5, b"ping")
    _, message = far.recv_bytes(None).wait()
    (reply := far.reply_to(message)).send(6, b"pong").wait()
    assert peer.recv_bytes(6).wait()[0] == b"pong" and peer.probe(None) is None
    reply.abort()
    with pytest.raises(gpulane.PeerError):
        peer.recv_bytes(6).wait()


def test_a_listener_takes_a_connection_by_port():
    server, client = (gpulane.Context().worker() for _ in range(2))
    listener = server.listen("127.0.0.1:0")
    (near := client.connect(f"127.0.0.1:{listener.port}")).send(1, b"hello")
    assert listener.accept().wait(20).recv_bytes(1).wait(20)[0] == b"hello"
    assert near.counters()["bytes_sent"] == 5


def test_threads_wait_for_one_request_while_another_cancels_it(link):
    request = link[1].recv_bytes(1)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(request.wait) for _ in range(3)]
        time.sleep(0.05)
        request.cancel()
        assert all(isinstance(wait.exception(20), gpulane.CancelledError) for wait in waits)


def test_many_threads_share_a_worker(link):
    def talk(tag):
        for round in range(50):
            sent = link[0].send(tag, np.full(5000, round))
            link[1].recv(tag, arrived := np.zeros(5000, int)).wait()
            sent.wait()
            assert (arrived == round).all()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(talk, range(6)))


def test_awaiting_leaves_the_loop_free(link):
    async def receive(tag):
        return (await link[1].recv_bytes(tag))[0]

    async def main():
        receives = asyncio.gather(*map(receive, range(2000)))
        await asyncio.sleep(0.05)
        for tag in reversed(range(2000)):
            await link[0].send(tag, b"%d" % tag)
        return await receives

    for _ in range(2):
        assert asyncio.run(main()) == [b"%d" % tag for tag in range(2000)]


def test_a_cancelled_await_loses_no_message(link):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(link[1].recv(1, untouched := bytearray(4)), 0.02)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(link[1].recv_bytes(1), 0.02)
        await link[0].send(1, b"abcd")
        return (await asyncio.wait_for(link[1].recv_bytes(1), 20))[0], untouched

    assert asyncio.run(main()) == (b"abcd", bytes(4))


def test_nor_does_one_that_is_cancelled_just_as_its_message_arrives(link):
    async def main():
        task = asyncio.ensure_future(link[1].recv(1, bytearray(4)))
        await asyncio.sleep(0.02)
        link[0].send(1, b"abcd").wait()
        time.sleep(0.05)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), link[1].recv_bytes(1).wait(20)[0]

    assert asyncio.run(main()) == (True, b"abcd")


def test_a_callback_runs_even_after_a_wait_has_timed_out(link):
    request, called = link[1].recv_bytes(1), threading.Event()
    request.add_done_callback(lambda _: 1 / 0)
    request.add_done_callback(lambda ended: ended is request and called.set())
    with pytest.raises(TimeoutError):
        request.wait(0.02)
    link[0].send(1, b"")
    assert called.wait(20)


@pytest.mark.parametrize(
    "wait",
    [
        "far.recv_bytes(1).wait()",
        "peer.send(1, np.zeros(1 << 20)).wait()",
        "asyncio.run(asyncio.wait_for(far.recv_bytes(1), None))",
        "gpulane.Team.meet_at('127.0.0.1:0', 0, 2)",
        "gpulane.Team.from_all_gather(0, 2, lambda own: time.sleep(100))",
    ],
)
def test_ctrl_c_ends_a_wait(wait):
    # A shell's background job inherits the signal as ignored.
    handle = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with program(f"{LINK}{handle}\nprint(flush=True)\n{wait}") as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        try:
            errors = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert (process.returncode, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


def test_the_interpreter_exits_with_everything_in_flight():
    busy = """
region, pending = far.register(np.zeros(1000)), [peer.send(1, np.zeros(1 << 20)), far.recv(2, bytearray(8))]
team = gpulane.Team.from_env()
pending[1].add_done_callback(print)
def chatter():
    while True:
        peer.send(3, np.zeros(100_000))
        far.recv_bytes(3).wait()
for target in (chatter, far.recv_bytes(4).wait):
    threading.Thread(target=target, daemon=True).start()
time.sleep(0.1)
"""
    for _ in range(5):
        assert output_of(LINK + busy) == ""


def test_an_exit_handler_can_await():
    late = """
import atexit
async def receive(tag):
    asyncio.get_running_loop().call_later(0.05, peer.send, tag, b"late")
    print((await far.recv_bytes(tag))[0])
atexit.register(lambda: asyncio.run(receive(2)))
asyncio.run(receive(1))
"""
    assert output_of(LINK + late) == "b'late'\n" * 2


def test_the_exit_waits_while_a_callback_is_freed():
    """Stopping a thread in one of PyTorch's destructors, which let go of the GIL, aborts the process."""
    freeing = """
has_begun = threading.Event()
class Slow:
    def __del__(self):
        has_begun.set()
        time.sleep(0.3)
        print("freed")
far.recv_bytes(1).add_done_callback(lambda _, kept=Slow(): None)
sending = peer.send(1, b"")
has_begun.wait()
"""
    assert output_of(LINK + freeing) == "freed\n"


def test_a_forked_child_gets_errors_and_leaves_the_parent_whole():
    forking = """
import warnings; warnings.simplefilter("ignore")
region, request, team = far.register(np.zeros(8)), far.recv_bytes(1), gpulane.Team.from_env()
waiter = threading.Thread(target=request.wait)
waiter.start()
time.sleep(0.05)
if os.fork() == 0:
    calls = [request.wait, request.cancel, lambda: request.add_done_callback(id), gpulane.Context, context.worker]
    calls += [lambda: peer.send(1, b"child").wait(), lambda: team.barrier().wait(), lambda: near.connect(far.address)]
    for call in calls:
        try:
            call()
        except gpulane.Error as error:
            print("after fork" in str(error))
    raise SystemExit
assert os.wait()[1] == 0
peer.put(np.ones(8), region.key).wait()
peer.send(1, b"parent")
waiter.join()
print(request.wait()[0])
"""
    assert output_of(LINK + forking).split() == ["True"] * 8 + ["b'parent'"]


def test_a_child_that_was_forked_before_any_context_can_use_gpulane():
    source = """
        import os, gpulane
        if os.fork() == 0:
            worker = gpulane.Context().worker()
            worker.connect(worker.address).send(1, b"child")
            print(worker.recv_bytes(1).wait()[0])
        else:
            assert os.wait()[1] == 0
    """
    assert output_of(source) == "b'child'\n"
