//! The library's own ring and revocation epochs, compiled against loom, which tries the orders that their atomics allow.

#![allow(dead_code, reason = "the two files have more than is checked here")]

mod block;
#[path = "../../src/transport/lanes/revocation.rs"]
mod revocation;
#[path = "../../src/transport/lanes/ring.rs"]
mod ring;

mod socket {
    pub fn has_exited(_process: &std::os::fd::OwnedFd) -> bool {
        false
    }
}

mod transport {
    pub mod protocol {
        pub type Violation = &'static str;

        pub mod frame {
            pub const MAX_FRAME: usize = crate::DATA / 2;
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::sync::atomic::AtomicU64;
use loom::thread;
use revocation::{AccessEpochs, RevocationEpoch};
use ring::{Ring, Segment};

/// A ring with two slots, so that the third frame reuses memory.
const DATA: usize = 512;

fn rings() -> [Ring; 2] {
    let segment = Segment::private(DATA);
    [0, 1].map(|side| Ring::new(segment.clone(), side))
}

fn epochs() -> [RevocationEpoch; 2] {
    rings().map(|ring| RevocationEpoch::new(&ring, None))
}

/// Memory that must never be touched by two threads at once.
struct Buffer(Cell<u8>);

// SAFETY: the checker fails the test if two accesses are not ordered.
unsafe impl Sync for Buffer {}

/// Neither side waits, as the checker would follow a loop for ever. What is left is moved after the two have met.
fn frames_arrive(lens: [usize; 3]) {
    loom::model(move || {
        let [mut writer, mut reader] = rings();
        let frames = [0, 1, 2].map(|n| vec![n as u8 + 1; lens[n]]);
        let mut unsent = std::collections::VecDeque::from(frames.clone());
        let sending = thread::spawn(move || {
            while unsent.front().is_some_and(|frame| writer.send(&[frame])) {
                unsent.pop_front();
            }
            (writer, unsent)
        });
        let (mut got, mut frame) = (Vec::new(), Vec::new());
        let mut drain = || {
            while reader.recv(&mut frame).unwrap() {
                got.push(frame.clone());
            }
        };
        drain();
        let (mut writer, unsent) = sending.join().unwrap();
        drain();
        assert!(unsent.iter().all(|frame| writer.send(&[frame])));
        drain();
        assert_eq!(got, frames);
    });
}

#[test]
fn short_frames_arrive_whole_while_their_slots_are_reused() {
    frames_arrive([3, 56, 1]);
}

#[test]
fn long_frames_arrive_whole_while_their_bytes_are_reused() {
    frames_arrive([200, 130, 100]);
}

#[test]
fn a_reader_that_goes_to_sleep_is_woken_or_sees_the_frame() {
    loom::model(|| {
        let [mut writer, reader] = rings();
        let sending = thread::spawn(move || writer.send(&[b"x"]) && writer.take_sleeper());
        let (sleeps, wakes) = (reader.arm(), sending.join().unwrap());
        assert!(wakes || !sleeps);
    });
}

#[test]
fn memory_that_is_safe_again_is_not_written_by_the_peer() {
    for revoke in [RevocationEpoch::revoke, RevocationEpoch::close] {
        loom::model(move || {
            let ([owner, peer], buffer) = (epochs(), Arc::new(Buffer(Cell::new(0))));
            let mapped = buffer.clone();
            let writing = thread::spawn(move || {
                let mut accesses = AccessEpochs::default();
                // The second overlaps the first, and the third follows both.
                let overlapping = [accesses.begin_access(&peer), accesses.begin_access(&peer)];
                let write = |accesses: &mut AccessEpochs, access| {
                    mapped.0.set(1);
                    accesses.end_access(&peer, access);
                };
                overlapping.into_iter().flatten().for_each(|access| write(&mut accesses, access));
                accesses.begin_access(&peer).into_iter().for_each(|access| write(&mut accesses, access));
            });
            let revocation = revoke(&owner);
            if owner.is_safe(revocation) {
                buffer.0.set(2);
            }
            writing.join().unwrap();
            assert!(owner.is_safe(revocation));
        });
    }
}

#[test]
fn a_reader_that_saw_a_reused_buffer_sees_the_revocation() {
    for revoke in [RevocationEpoch::revoke, RevocationEpoch::close] {
        loom::model(move || {
            // This race is meant, so the buffer is an atomic with no ordering.
            let ([owner, peer], buffer) = (epochs(), Arc::new(AtomicU64::new(1)));
            let reused = buffer.clone();
            let owning = thread::spawn(move || {
                revoke(&owner);
                reused.store(2, Relaxed);
            });
            let read = buffer.load(Relaxed);
            assert!(read == 1 || !AccessEpochs::default().is_current(&peer));
            owning.join().unwrap();
        });
    }
}
