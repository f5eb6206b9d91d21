//! Windows of small messages between idle `DeviceBuffer`s, which take the shortest path and share their copies' records.

use std::time::Duration;

use gpulane::{DeviceBuffer, Error, RecvRequest, Request};
use gpulane_testkit::{Test, sim_control};

use crate::support::raw::MIB;
use crate::support::{Side, Way, assert_same, pattern};

type Buffer = DeviceBuffer<u8>;

const LEN: usize = 40 << 10;

pub fn tests() -> Vec<Test> {
    let simulated = Way { machine: Some("hgx-h100"), ..Way::IPC };
    vec![
        Way::IPC.test("pulls::each_message_of_a_long_window_reaches_its_own_receive", long_window),
        Way::IPC
            .test("pulls::the_same_on_copy_engines_only", long_window)
            .env("GPULANE_COPY_ENGINES_ONLY", "1"),
        Way::IPC.test("pulls::a_dropped_send_keeps_its_memory_and_a_late_one_gets_it_back", dropped_and_late),
        simulated.test("pulls::a_cancelled_send_and_a_dropped_receive_leave_their_neighbours_alone", mishaps),
        simulated.test("pulls::a_failed_launch_fails_every_message_in_it_at_both_sides", failed_launch),
    ]
}

/// Buffers with the patterns 0, 1 and so on, which have been sent once and not touched since. Some are of another allocation.
fn idle_buffers(side: &Side, count: usize) -> Vec<Buffer> {
    let stream = side.context.cuda().unwrap().default_stream();
    let mut apart = side.context.alloc::<u8>(80 * MIB).unwrap().into_chunks(LEN).unwrap();
    let fill = |index: usize| {
        let separate = (index % 100 >= 97).then(|| apart.pop()).flatten();
        let mut buffer = separate.unwrap_or_else(|| side.context.alloc(LEN).unwrap());
        stream.memcpy_htod(&pattern(LEN, index as u64), &mut buffer).unwrap();
        buffer
    };
    let buffers = Vec::from_iter((0..count).map(fill));
    stream.synchronize().unwrap();
    if side.first {
        send_all(side, buffers).into_iter().map(|send| send.wait().unwrap()).collect()
    } else {
        // One further on, so that none holds what the test will send it.
        let mut buffers = Vec::from_iter(receive_all(side, buffers).into_iter().map(|r| r.wait().unwrap().0));
        buffers.rotate_left(1);
        buffers
    }
}

/// Sends them once their receives are posted, and returns once the peer has read the offers.
fn send_all(side: &Side, buffers: Vec<Buffer>) -> Vec<Request<Buffer>> {
    side.barrier();
    let sends = buffers.into_iter().map(|buffer| side.peer.send(1, buffer)).collect();
    (0..2).for_each(|_| side.barrier());
    sends
}

fn receive_all(side: &Side, buffers: Vec<Buffer>) -> Vec<RecvRequest<Buffer>> {
    let receives = buffers.into_iter().map(|buffer| side.peer.recv(1, buffer)).collect();
    (0..3).for_each(|_| side.barrier());
    receives
}

#[track_caller]
fn assert_holds(side: &Side, receive: RecvRequest<Buffer>, index: usize) {
    let bytes = side.context.cuda().unwrap().default_stream().clone_dtoh(&receive.wait().unwrap().0).unwrap();
    assert_same(&bytes, &pattern(LEN, index as u64), index);
}

fn long_window(side: &Side) {
    let count = if gpulane_testkit::is_simulated() { 300 } else { 5000 };
    let buffers = idle_buffers(side, count);
    if side.first {
        send_all(side, buffers).into_iter().for_each(|send| drop(send.wait().unwrap()));
    } else {
        (0..).zip(receive_all(side, buffers)).for_each(|(index, receive)| assert_holds(side, receive, index));
    }
    let counters = side.peer.counters();
    assert_eq!((counters.zero_copy_bytes, counters.failures), ((2 * count * LEN) as u64, 0));
}

fn dropped_and_late(side: &Side) {
    let mut buffers = idle_buffers(side, 2);
    let (late, early) = (buffers.pop().unwrap(), buffers.pop().unwrap());
    if !side.first {
        side.barrier();
        return assert_holds(side, side.peer.recv(1, early), 0);
    }
    drop(side.peer.send(1, early));
    // Were its memory free, these would zero it.
    (0..2000).for_each(|_| drop(side.context.alloc::<u8>(LEN).unwrap()));
    side.barrier();
    side.peer.clone().close().wait().unwrap();
    let failure = side.peer.send(1, late).wait().unwrap_err();
    assert!(matches!(failure.error(), Error::Closed) && failure.into_buffer().is_some());
}

fn mishaps(side: &Side) {
    const CANCELLED: usize = 5;
    const DROPPED: usize = 9;
    let buffers = idle_buffers(side, 40);
    if side.first {
        let mut sends = send_all(side, buffers);
        let mut cancelled = sends.remove(CANCELLED);
        cancelled.cancel();
        assert!(matches!(cancelled.wait().unwrap_err().error(), Error::Cancelled));
        return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
    let spare = side.context.alloc(LEN).unwrap();
    sim_control::delay_streams(Duration::from_millis(500));
    let mut receives = Vec::from_iter(receive_all(side, buffers).into_iter().enumerate());
    drop(receives.remove(DROPPED));
    receives.push((DROPPED, side.peer.recv(1, spare)));
    assert!(matches!(receives.remove(CANCELLED).1.wait().unwrap_err().error(), Error::Aborted));
    sim_control::delay_streams(Duration::ZERO);
    receives.into_iter().for_each(|(index, receive)| assert_holds(side, receive, index));
}

fn failed_launch(side: &Side) {
    const OUT_OF_RESOURCES: u32 = 701;
    let buffers = idle_buffers(side, 40);
    if side.first {
        return send_all(side, buffers).into_iter().for_each(|send| assert!(send.wait().is_err()));
    }
    for call in ["cuLaunchKernel", "cuMemcpyAsync"] {
        sim_control::fail_every_call(call, OUT_OF_RESOURCES);
    }
    for receive in receive_all(side, buffers) {
        let failure = receive.wait().unwrap_err();
        assert!(matches!(failure.error(), Error::Cuda { .. }) && failure.into_buffer().is_some());
    }
}
