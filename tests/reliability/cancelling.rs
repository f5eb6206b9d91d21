//! Receives that are dropped, cancelled or timed out at any moment lose nothing, and keep the order.

use std::time::Duration;

use gpulane::{Context, Error, Request, TagFilter};
use gpulane_testkit::{Peer, Test, sim_control};

use crate::common::*;
use crate::named;
use crate::support::{Kind, Side, Way, assert_same, on_ways, pattern};

/// Eager, fetched, and staged in several chunks.
const SIZES: [usize; 4] = [8, 5000, 200_000, 3 << 20];

pub fn tests() -> Vec<Test> {
    let mut tests = on_ways(
        &[Way::COPY, Way::IPC, Way::SHM, Way::UCX],
        "cancelling",
        named![
            a_dropped_receive_gives_its_message_to_the_next,
            receives_that_ended_unseen_give_their_messages_back_in_order,
            a_dropped_recv_am_gives_its_message_to_the_next,
            a_dropped_read_gives_its_bytes_to_the_next,
            a_read_exact_that_is_given_up_keeps_its_bytes,
            a_timeout_loses_no_message_whose_send_succeeded,
            a_dropped_receive_into_a_loan_loses_nothing,
            tokios_timeout_and_select_lose_nothing,
        ],
    );
    tests.push(
        Test::no_driver("cancelling::timeouts_outlast_a_sender_that_pauses", paused_sender)
            .env("GPULANE_LANES", "shm")
            // Otherwise the receiver needs no help from it.
            .env("GPULANE_CMA", "0"),
    );
    tests.push(Test::simulated(
        "cancelling::timeouts_shorter_than_a_copy_get_the_message",
        "h100-1",
        short_timeouts,
    ));
    tests.push(Test::no_driver("cancelling::a_dropped_accept_gives_its_caller_to_the_next", accepts));
    tests
}

/// Each size with each way of treating memory, so that the list is the same at both sides.
fn cases() -> impl Iterator<Item = (u64, usize, Kind)> {
    let pairs = SIZES.into_iter().flat_map(|len| Kind::FEW.map(|kind| (len, kind)));
    (0..).zip(pairs).map(|(n, (len, kind))| (n, len, kind))
}

/// Drops a request after this many rounds of progress, without looking at it.
fn drop_after<B: Send + 'static, T>(side: &Side, rounds: u64, request: Request<B, T>) {
    (0..rounds).for_each(|_| _ = side.worker.progress());
    drop(request);
}

fn a_dropped_receive_gives_its_message_to_the_next(side: &Side) {
    for (n, len, kind) in cases() {
        if side.first {
            let sends = [0, 1].map(|m| side.peer.send(n, side.holding(kind, &pattern(len, n + m))));
            side.barrier();
            sends.into_iter().for_each(|send| drop(ended(send).unwrap()));
            continue;
        }
        side.barrier();
        for (m, first) in [(0, 0), (1, 2)] {
            for (rounds, kind) in [0, 1, 3, 200].into_iter().zip(Kind::FEW.into_iter().cycle().skip(first)) {
                drop_after(side, rounds, side.peer.recv(n, side.zeros(kind, len + 3)));
            }
            let (buffer, message) = ended(side.worker.recv(n, side.zeros(kind, len))).unwrap();
            assert_same(&buffer.bytes(), &pattern(len, n + m), (len, kind, m));
            assert_eq!((message.len(), message.tag(), message.sender()), (len, n, side.peer.peer()));
        }
    }
    assert!(side.worker.probe(TagFilter::ANY).is_none());
}

fn receives_that_ended_unseen_give_their_messages_back_in_order(side: &Side) {
    for (n, len, kind) in cases().filter(|&(_, len, _)| len < 1 << 20) {
        let mut receives: Vec<_> =
            (0..3).map(|_| side.peer.recv(TagFilter::ANY, side.zeros(kind, len))).collect();
        side.barrier();
        for tag in 0..3 {
            ended(side.peer.send(tag, side.holding(kind, &pattern(len, n + tag)))).unwrap();
        }
        let last = side.peer.send(3, side.holding(kind, &pattern(len, n + 3)));
        side.barrier();
        [1, 1, 0].into_iter().for_each(|at| drop(receives.remove(at)));
        assert_eq!(side.peer.probe(TagFilter::ANY).map(|message| message.tag()), Some(0));
        assert_error!(error_of(side.peer.recv(0, vec![0u8; len - 1])), Error::TooShort { .. });
        for tag in 0..4 {
            let (buffer, message) = ended(side.peer.recv(TagFilter::ANY, side.zeros(kind, len))).unwrap();
            assert_eq!(message.tag(), tag);
            assert_same(&buffer.bytes(), &pattern(len, n + tag), (len, kind, tag));
        }
        ended(last).unwrap();
    }
}

fn a_dropped_recv_am_gives_its_message_to_the_next(side: &Side) {
    for (n, len, kind) in cases() {
        let early = side.peer.recv_am(7);
        side.barrier();
        let sends = [0, 1].map(|m| side.peer.send_am(7, &[m], side.holding(kind, &pattern(len, n))));
        side.barrier();
        drop((side.worker.recv_am(7), early));
        for m in [0, 1] {
            let message = ended(side.peer.recv_am(7)).unwrap();
            assert_eq!(message.header(), [m]);
            assert_same(&ended(message.receive(vec![0u8; len])).unwrap().0, &pattern(len, n), (len, kind));
        }
        sends.into_iter().for_each(|send| drop(ended(send).unwrap()));
    }
}

fn a_dropped_read_gives_its_bytes_to_the_next(side: &Side) {
    let all: Vec<u8> = cases().flat_map(|(n, len, _)| pattern(len, n)).collect();
    if side.first {
        let writes: Vec<_> =
            cases().map(|(n, len, kind)| side.peer.write(side.holding(kind, &pattern(len, n)))).collect();
        return writes.into_iter().for_each(|write| drop(ended(write).unwrap()));
    }
    let mut got = Vec::new();
    for (n, len, kind) in std::iter::repeat_with(cases).flatten() {
        drop_after(side, n * n, side.peer.read(side.zeros(Kind::FEW[n as usize / 2 % 3], len + 11)));
        drop_after(side, n, side.peer.read_exact(side.zeros(kind, 2 * len)));
        let (buffer, count) = ended(side.peer.read(side.zeros(kind, len / 3))).unwrap();
        got.extend(&buffer.bytes()[..count]);
        if got.len() == all.len() {
            return assert_same(&got, &all, "the stream");
        }
    }
}

fn a_read_exact_that_is_given_up_keeps_its_bytes(side: &Side) {
    for kind in Kind::FEW {
        ended(side.peer.write(vec![1u8, 2])).unwrap();
        side.barrier();
        let read = || side.peer.read_exact(side.zeros(kind, 3));
        drop(read());
        let late = read().wait_timeout(BRIEF).err().unwrap();
        assert_error!(late.error(), Error::Timeout);
        assert!(late.into_buffer().is_some());
        let mut cancelled = read();
        while !cancelled.test() {
            cancelled.cancel();
        }
        assert_error!(error_of(cancelled), Error::Cancelled);
        side.barrier();
        ended(side.peer.write(vec![3u8])).unwrap();
        assert_eq!(ended(read()).unwrap().bytes(), [1, 2, 3]);
    }
}

fn a_timeout_loses_no_message_whose_send_succeeded(side: &Side) {
    let mut delivered = Vec::new();
    for (n, len, kind) in cases() {
        if side.first {
            delivered.push(u8::from(ended(side.peer.send(n, side.holding(kind, &pattern(len, n)))).is_ok()));
            ended(side.peer.send_am(n, &[], ())).unwrap();
            continue;
        }
        // On a busy machine a transfer can outlast its grace, and then its sender is told.
        let (mut sent, mut got) = (side.peer.recv_am(n), None);
        while got.is_none() && !(sent.test() && side.peer.probe(n).is_none()) {
            got = side.peer.recv(n, side.zeros(kind, len)).wait_timeout(Duration::from_micros(20)).ok();
        }
        delivered.push(u8::from(got.is_some()));
        got.into_iter().for_each(|(buffer, _)| assert_same(&buffer.bytes(), &pattern(len, n), (len, kind)));
    }
    assert_eq!(side.swap(&delivered), delivered);
    assert!(delivered.contains(&1));
}

fn a_dropped_receive_into_a_loan_loses_nothing(side: &Side) {
    for (tag, len) in [(1, 8), (2, 200_000)] {
        let (mut host, mut gpu) = (vec![0u8; len], side.context.alloc::<u8>(len).unwrap());
        gpulane::scope(|scope| {
            let receives = (
                side.peer.recv(tag, scope.lend_mut(&mut host)),
                side.peer.recv(tag, scope.lend_gpu_mut(&mut gpu)),
            );
            (0..2).for_each(|n| drop(ended(side.peer.send(tag, pattern(len, n))).unwrap()));
            side.barrier();
            drop(receives);
        });
        host.fill(0);
        gpu.stream().clone().memset_zeros(&mut gpu).unwrap();
        for n in 0..2 {
            assert_same(&ended(side.peer.recv(tag, vec![0u8; len])).unwrap().0, &pattern(len, n), (len, n));
        }
    }
}

fn tokios_timeout_and_select_lose_nothing(side: &Side) {
    const MESSAGES: u64 = 60;
    let content = |n: u64| pattern(SIZES[n as usize % 3], n);
    let tick = Duration::from_millis(1);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        if side.first {
            for n in 0..MESSAGES {
                tokio::time::sleep(tick * (n % 3) as u32).await;
                side.peer.send(1, content(n)).await.unwrap();
                side.peer.write(content(n)).await.unwrap();
            }
            return;
        }
        let (all, mut n, mut bytes) = ((0..MESSAGES).flat_map(content).collect::<Vec<_>>(), 0, Vec::new());
        while n < MESSAGES || bytes.len() < all.len() {
            tokio::select! {
                received = tokio::time::timeout(tick, side.peer.recv(1, vec![0u8; SIZES[2]])) => {
                    if let Ok(received) = received {
                        let (buffer, message) = received.unwrap();
                        assert_same(&buffer[..message.len()], &content(n), n);
                        n += 1;
                    }
                }
                read = side.peer.read(vec![0u8; 70_000]) => {
                    let (buffer, count) = read.unwrap();
                    bytes.extend(&buffer[..count]);
                }
            }
        }
        assert_same(&bytes, &all, "the stream");
    });
}

fn paused_sender() {
    let mut sender = Peer::spawn(|parent| {
        let peer = meet(parent, &Context::builder().progress_thread(false).host().unwrap().worker().unwrap());
        let sends = (peer.send(1, pattern(SIZES[3], 1)), peer.write(pattern(SIZES[3], 2)));
        parent.barrier();
        parent.barrier();
        ended(sends.0).and(ended(sends.1)).unwrap();
    });
    let peer = meet(&mut sender, &Context::host().unwrap().worker().unwrap());
    let (recv, read) = (|| peer.recv(1, vec![0u8; SIZES[3]]), || peer.read_exact(vec![0u8; SIZES[3]]));
    sender.barrier();
    for _ in 0..2 {
        assert_error!(recv().wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
        assert_error!(read().wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
    }
    sender.barrier();
    assert_same(&ended(recv()).unwrap().0, &pattern(SIZES[3], 1), "the message");
    assert_same(&ended(read()).unwrap(), &pattern(SIZES[3], 2), "the stream");
}

fn short_timeouts() {
    let (worker, data) = (worker(), pattern(SIZES[2], 1));
    let (own, buffer) =
        (worker.connect(&worker.address().unwrap()).unwrap(), || ready(worker.context(), Kind::CUDA, &data));
    let (sending, mut sinks) = (own.send(1, buffer()), Vec::from_iter((0..10).map(|_| buffer())));
    sim_control::delay_streams(Duration::from_millis(20));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let receive = |sink| {
        runtime.block_on(async { tokio::time::timeout(Duration::from_millis(1), own.recv(1, sink)).await })
    };
    while own.probe(1).is_none() {}
    drop(own.recv(1, sinks.pop().unwrap()));
    ended(sending).unwrap();
    assert!(sinks.into_iter().any(|sink| receive(sink).is_ok_and(|received| received.is_ok())));
}

fn accepts() {
    let [server, client] = [(); 2].map(|()| Context::host().unwrap().worker().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let unseen = listener.accept();
    let callers = [0u8, 1].map(|n| {
        let caller = client.connect_to(listener.local_addr()).unwrap();
        drop(caller.send(0, vec![n]));
        ended(caller.flush()).unwrap();
        caller
    });
    drop(unseen);
    for (n, caller) in (0..).zip(callers) {
        let accepted = ended(listener.accept()).unwrap();
        assert_eq!(ended(accepted.recv(0, vec![9u8])).unwrap().0, [n]);
        caller.status().unwrap();
    }
}
