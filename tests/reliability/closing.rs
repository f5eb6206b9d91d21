//! Closing, aborting, and dropping in any order.

use std::sync::Arc;

use gpulane::{Context, Error, Rights};
use gpulane_testkit::Test;

use crate::common::*;
use crate::named;
use crate::support::{Kind, Side, Way, assert_same, eventually, on_ways, pattern};

const LEN: usize = 200_000;

pub fn tests() -> Vec<Test> {
    let mut tests = on_ways(
        &Way::ONE_GPU,
        "closing",
        named![
            a_close_delivers_all_that_was_sent_before_it,
            an_abort_fails_both_sides_and_gives_back_their_buffers,
            a_close_that_times_out_aborts,
            a_write_that_was_cancelled_leaves_no_silent_gap,
        ],
    );
    tests.extend(
        ["cuda_copy", "shm"]
            .map(|lane| on_lane("closing", lane, "values_drop_in_any_order", false, every_order)),
    );
    tests
}

fn a_close_delivers_all_that_was_sent_before_it(side: &Side) {
    let message = |n: u64| pattern(if n.is_multiple_of(100) { LEN } else { 500 }, n);
    if side.first {
        let kind = |n| if n % 200 == 0 { Kind::CUDA } else { Kind::Host };
        (0..1000).for_each(|n| drop(side.peer.send(n, side.holding(kind(n), &message(n)))));
        drop(side.peer.write(message(0)));
        let waiting = side.peer.recv(0, vec![0u8]);
        ended(side.peer.close()).unwrap();
        assert_error!(error_of(waiting), Error::Closed);
        assert_error!(error_of(side.peer.send(0, ())), Error::Closed);
    } else {
        for n in 0..1000 {
            assert_same(&ended(side.peer.recv(n, vec![0u8; message(n).len()])).unwrap().0, &message(n), n);
        }
        assert_same(&ended(side.peer.read_exact(vec![0u8; LEN])).unwrap(), &message(0), "the stream");
        assert_eq!(ended(side.peer.read(vec![0u8])).unwrap().1, 0);
        side.peer.abort();
    }
}

fn an_abort_fails_both_sides_and_gives_back_their_buffers(side: &Side) {
    let data = pattern(LEN, 1);
    if side.first {
        let sends = Kind::FEW.map(|kind| side.peer.send(1, side.holding(kind, &data)));
        side.barrier();
        side.peer.abort();
        for failure in sends.map(|sending| ended(sending).err().unwrap()) {
            assert_error!(failure.error(), Error::Closed);
            assert_same(&failure.into_buffer().unwrap().bytes(), &data, "a send buffer");
        }
        // The stream was cut off, which is not its end.
        assert_error!(error_of(side.peer.read(vec![0u8])), Error::Closed);
    } else {
        let reading = side.peer.read(vec![0u8]);
        side.barrier();
        assert_error!(error_of(reading), Error::PeerLost { .. });
        assert!(side.peer.probe(1).is_none());
        side.peer.abort();
    }
}

fn a_close_that_times_out_aborts(side: &Side) {
    if side.first {
        let untaken = side.peer.send(1, vec![0u8; LEN]);
        assert_error!(side.peer.close().wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
        assert_error!(error_of(untaken), Error::Closed);
    } else {
        assert_error!(error_of(side.peer.read(vec![0u8])), Error::PeerLost { .. });
        side.peer.abort();
    }
}

fn a_write_that_was_cancelled_leaves_no_silent_gap(side: &Side) {
    let region = side.worker.register(vec![0u8; 8], Rights::READ).unwrap();
    let key = side.swap_keys(region.key());
    if side.first {
        ended(side.peer.write(vec![1u8])).unwrap();
        // The fence keeps the writes from being sent at once. If it has passed already, try again.
        loop {
            drop(side.peer.get(vec![0u8; 8], &key, 0));
            side.peer.fence();
            let mut writing = side.peer.write(vec![1u8]);
            writing.cancel();
            if ended(writing).is_err() {
                break;
            }
        }
        ended(side.peer.write(vec![2u8])).unwrap();
    } else {
        let read = || ended(side.peer.read_exact(vec![0u8]));
        let gap = std::iter::repeat_with(read).find(|byte| !matches!(byte.as_deref(), Ok([1]))).unwrap();
        assert_error!(gap.unwrap_err().error(), Error::Aborted);
    }
    side.barrier();
}

fn every_order() {
    const VALUES: usize = 6;
    let (data, mut open): (Arc<[u8]>, _) = (pattern(LEN, 1).into(), None);
    for mut order in 0..(1..=VALUES).product() {
        let [near, far] = [(); 2].map(|()| Context::host().unwrap().worker().unwrap());
        open.get_or_insert_with(descriptors);
        let listener = far.listen("127.0.0.1:0").unwrap();
        let (endpoint, accepting) = (near.connect_to(listener.local_addr()).unwrap(), listener.accept());
        let region = far.register(vec![0u8; LEN], Rights::WRITE).unwrap();
        let sends = [endpoint.send(1, data.clone()), endpoint.send(2, data.clone())];
        let ours = (sends, endpoint.put(data.clone(), &region.key(), 0), endpoint.recv(1, vec![0u8]));
        let theirs = (far.recv(1, vec![0u8; LEN]), far.recv_am(0), accepting);
        let mut values: Vec<Box<dyn Send>> = vec![
            Box::new((near, far)),
            Box::new(listener),
            Box::new(endpoint),
            Box::new(region),
            Box::new(ours),
            Box::new(theirs),
        ];
        while let left @ 1.. = values.len() {
            drop(values.remove(order % left));
            order /= left;
            gpulane::progress_all();
        }
        eventually("every buffer was freed", || Arc::strong_count(&data) == 1);
    }
    eventually("every descriptor was closed", || Some(descriptors()) <= open);
}
