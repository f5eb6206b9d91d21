//! Receives that allocate, and probes that claim their message.

use gpulane::Error;
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Kind, Side, Way, assert_same, eventually, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(
        &Way::all(),
        "unknown_length",
        named![
            a_receive_allocates_whether_it_comes_first_or_last,
            a_claimed_message_goes_to_nobody_else_until_it_is_dropped,
            both_get_past_a_full_window,
        ],
    )
}

const LENS: [usize; 3] = [0, 9, 300_000];

fn a_receive_allocates_whether_it_comes_first_or_last(side: &Side) {
    let (ours, theirs) = side.seeds(0);
    for (kind, len) in Kind::FEW.into_iter().flat_map(|kind| LENS.map(|len| (kind, len))) {
        let (early, dropped) = (side.peer.recv_bytes(1), side.worker.recv_bytes(2));
        side.barrier();
        let sends = [1, 2, 3].map(|tag| side.peer.send(tag, side.holding(kind, &pattern(len, ours))));
        side.barrier();
        drop(dropped);
        for receive in [early, side.peer.recv_bytes(2), side.worker.recv_bytes(3)] {
            let (bytes, message) = receive.wait().unwrap();
            assert_same(&bytes, &pattern(len, theirs), (kind, message));
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
}

fn a_claimed_message_goes_to_nobody_else_until_it_is_dropped(side: &Side) {
    let (ours, theirs) = side.seeds(0);
    for (kind, len) in Kind::FEW.into_iter().flat_map(|kind| LENS.map(|len| (kind, len))) {
        let claim = side.peer.claim(1);
        assert!(side.worker.try_claim(1).is_none());
        side.barrier();
        let sends = [len, len + 1].map(|len| side.peer.send(1, side.holding(kind, &pattern(len, ours))));
        let (first, mut second) = (claim.wait().unwrap(), None);
        eventually("the second has arrived", || {
            second = side.peer.try_claim(1);
            second.is_some()
        });
        let second = second.unwrap();
        assert_eq!([first.message().len(), second.message().len()], [len, len + 1]);
        assert!(side.peer.probe(1).is_none());

        // Both go back to their places.
        assert_error!(second.receive(vec![0u8; len]).wait().unwrap_err().error(), Error::TooShort { .. });
        drop((first, side.worker.claim(1)));
        for len in [len, len + 1] {
            let claimed = side.worker.claim(1).wait().unwrap();
            let space = side.zeros(kind, claimed.message().len());
            assert_same(&claimed.receive(space).wait().unwrap().0.bytes(), &pattern(len, theirs), kind);
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
}

fn both_get_past_a_full_window(side: &Side) {
    if side.first {
        let mut sends = vec![side.peer.send(0, vec![0u8; 8000])];
        while sends.last_mut().unwrap().test_for(std::time::Duration::from_millis(200)) {
            sends.push(side.peer.send(0, vec![0u8; 8000]));
        }
        [1, 2].into_iter().for_each(|tag| drop(side.peer.send(tag, vec![sends.len()]).wait().unwrap()));
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    } else {
        let (count, _) = side.peer.recv_bytes(1).wait().unwrap();
        let (again, _) = side.peer.claim(2).wait().unwrap().receive(vec![0usize]).wait().unwrap();
        assert_eq!(count, again[0].to_ne_bytes());
        (0..again[0]).for_each(|_| assert_eq!(side.peer.recv_bytes(0).wait().unwrap().0.len(), 8000));
    }
}
