//! The ring and the revocation epoch on real memory. Their own files are also compiled against the model checker's.

use super::ring::{Ring, Segment};
use super::{AccessEpochs, RING_SIZES, RevocationEpoch};
use crate::transport::protocol::frame::MAX_FRAME;

fn pair() -> (Ring, Ring) {
    let segment = Segment::private(*RING_SIZES.start());
    (Ring::new(segment.clone(), 0), Ring::new(segment, 1))
}

#[test]
fn frames_of_every_size_arrive_whole_and_in_order_between_threads() {
    let frames = if cfg!(miri) { 60 } else { 5_000 };
    let frame = |n: usize| vec![n as u8; if n.is_multiple_of(3) { n * 7919 % MAX_FRAME } else { n % 70 }];
    let (mut writer, mut reader) = pair();
    let sending = std::thread::spawn(move || {
        for n in 0..frames {
            while !writer.send(&[&frame(n)]) {
                std::thread::yield_now();
            }
        }
    });
    let mut got = Vec::new();
    for n in 0..frames {
        while !reader.recv(&mut got).unwrap() {
            std::thread::yield_now();
        }
        assert_eq!(got, frame(n));
    }
    sending.join().unwrap();
}

#[test]
fn an_armed_reader_is_woken_once() {
    let (mut writer, reader) = pair();
    assert!(reader.arm());
    assert!(writer.send(&[b"x"]) && writer.take_sleeper() && !writer.take_sleeper());
    assert!(!reader.arm());
}

#[test]
fn a_revocation_waits_for_older_accesses_only() {
    let segment = Segment::private(64 << 10);
    let [owner, peer] = [0, 1].map(|side| RevocationEpoch::new(&Ring::new(segment.clone(), side), None));
    let mut accesses = AccessEpochs::default();
    let old = accesses.begin_access(&peer).unwrap();
    let revocation = owner.revoke();
    assert!(accesses.begin_access(&peer).is_none() && !owner.is_safe(revocation));
    accesses.seen += 1;
    let new = accesses.begin_access(&peer).unwrap();
    assert!(!owner.is_safe(revocation));
    accesses.end_access(&peer, old);
    assert!(owner.is_safe(revocation));
    let closing = owner.close();
    assert!(!owner.is_safe(closing));
    accesses.end_access(&peer, new);
    assert!(owner.is_safe(closing) && accesses.begin_access(&peer).is_none());
}
