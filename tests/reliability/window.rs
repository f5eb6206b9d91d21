//! A full receive window holds back only the messages that nobody waits for.

use gpulane::{Atomic, Context, Endpoint, Error, Request, Rights, TagFilter, Worker};
use gpulane_testkit::Test;

use crate::common::*;
use crate::support::{assert_same, eventually, pattern};

const WINDOW: usize = 64 << 10;
/// Several windows of eager messages.
const FLOOD: u64 = 100;
const EAGER: usize = 4000;
const SIZES: [usize; 3] = [0, EAGER, 200_000];

pub fn tests() -> Vec<Test> {
    let bodies: [(&str, fn()); 8] = [
        ("accesses_get_past", accesses),
        ("messages_that_a_receive_waits_for_get_past", wanted),
        ("both_sides_receive_in_reverse", reverse),
        ("matching_keeps_its_order", order),
        ("a_receive_that_is_given_up_costs_no_message", given_up),
        ("a_notification_holds_back_its_put_and_no_other", notification),
        ("thousands_of_waiting_receives_are_served", many_wants),
        ("a_stall_is_logged_once_with_its_cause", logged),
    ];
    let on = |lane| bodies.map(|(name, body)| on_lane("window", lane, name, false, body));
    ["cuda_copy", "shm", "ucx"].into_iter().flat_map(on).collect()
}

fn pair() -> [Endpoint; 2] {
    let [near, far]: [Worker; 2] =
        [(); 2].map(|()| Context::builder().receive_window(WINDOW).host().unwrap().worker().unwrap());
    [near.connect(&far.address().unwrap()).unwrap(), far.connect(&near.address().unwrap()).unwrap()]
}

/// Fills the peer's window with messages of tag 0.
fn flood(sender: &Endpoint) -> Vec<Request<Vec<u8>>> {
    let mut sends: Vec<_> = (0..FLOOD).map(|n| sender.send(0, pattern(EAGER, n))).collect();
    assert!(!sends.last_mut().unwrap().test_for(BRIEF), "the window never filled");
    sends
}

fn drain(receiver: &Endpoint, sends: Vec<Request<Vec<u8>>>) {
    for n in 0..FLOOD {
        assert_same(&ended(receiver.recv(0, vec![0u8; EAGER])).unwrap().0, &pattern(EAGER, n), n);
    }
    sends.into_iter().for_each(|send| drop(ended(send).unwrap()));
    assert!(receiver.probe(TagFilter::ANY).is_none());
}

fn accesses() {
    let [near, far] = pair();
    let region = far.worker().register(vec![0u8; 8 + EAGER], Rights::READ_WRITE).unwrap();
    let (sends, key) = (flood(&near), region.key());
    // More than a window of their own.
    for n in 0..FLOOD {
        ended(near.put(pattern(EAGER, n), &key, 8)).unwrap();
        near.fence();
        assert_same(&ended(near.get(vec![0u8; EAGER], &key, 8)).unwrap(), &pattern(EAGER, n), n);
        assert_eq!(ended(near.atomic(&key, 0, Atomic::Add(1u64))).unwrap(), n);
    }
    let mut flush = near.flush();
    assert!(!flush.test_for(BRIEF), "a flush passed messages that had not left");
    drain(&far, sends);
    ended(flush).unwrap();
}

fn wanted() {
    let [near, far] = pair();
    let sends = flood(&near);
    for len in SIZES {
        let data = || pattern(len, 1);
        let early = far.worker().recv(1, vec![0u8; len]);
        let ours = [
            near.send(1, data()),
            near.send(0x102, data()),
            near.send_am(3, b"head", data()),
            near.write(data()),
        ];
        assert_same(&ended(early).unwrap().0, &data(), "posted first");
        assert_same(
            &ended(far.recv(TagFilter::masked(2, 0xFF), vec![0u8; len])).unwrap().0,
            &data(),
            "masked",
        );
        let message = ended(far.recv_am(3)).unwrap();
        assert_eq!(message.header(), b"head");
        assert_same(&ended(message.receive(vec![0u8; len])).unwrap().0, &data(), "active");
        assert_same(&ended(far.read_exact(vec![0u8; len])).unwrap(), &data(), "the stream");
        // No read waits for an empty write.
        ours.into_iter().take(if len == 0 { 3 } else { 4 }).for_each(|send| drop(ended(send).unwrap()));
    }
    drain(&far, sends);
}

fn reverse() {
    let ends = pair();
    let sends = ends.each_ref().map(|end| Vec::from_iter((0..FLOOD).map(|n| end.send(n, pattern(EAGER, n)))));
    for (n, end) in (0..FLOOD).rev().flat_map(|n| ends.iter().map(move |end| (n, end))) {
        assert_same(&ended(end.recv(n, vec![0u8; EAGER])).unwrap().0, &pattern(EAGER, n), n);
    }
    sends.into_iter().flatten().for_each(|send| drop(ended(send).unwrap()));
}

fn order() {
    let [near, far] = pair();
    let sends = flood(&near);
    let odd = TagFilter::masked(1, 1);
    let receives = [odd, 3.into(), odd, 1.into()].map(|filter| far.recv(filter, vec![0u8]));
    let ours = [(3, 0u8), (1, 1), (1, 2), (3, 3)].map(|(tag, n)| near.send(tag, vec![n]));
    assert_eq!(receives.map(|receive| ended(receive).unwrap().0[0]), [0, 3, 1, 2]);
    ours.into_iter().for_each(|send| drop(ended(send).unwrap()));
    drain(&far, sends);
}

fn given_up() {
    let [near, far] = pair();
    let sends = flood(&near);
    for len in [EAGER, 200_000] {
        assert_error!(far.recv(1, vec![0u8; len]).wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
        let send = near.send(1, pattern(len, 1));
        assert_error!(error_of(far.recv(1, vec![0u8; 8])), Error::TooShort { .. });
        (0..20).for_each(|_| drop((far.recv(1, vec![0u8; len]), far.worker().progress())));
        assert_same(&ended(far.recv(1, vec![0u8; len])).unwrap().0, &pattern(len, 1), len);
        ended(send).unwrap();
    }
    drain(&far, sends);
}

fn notification() {
    let [near, far] = pair();
    let region = far.worker().register(vec![0u8; 8], Rights::READ_WRITE).unwrap();
    let (sends, key) = (flood(&near), region.key());
    let mut putting = near.put_notify(vec![5u8; 8], &key, 0, 1, b"done");
    near.fence();
    assert_eq!(ended(near.get(vec![0u8; 8], &key, 0)).unwrap(), [5; 8]);
    assert!(!putting.test_for(BRIEF), "it ended before its notification had left");
    assert_eq!(ended(far.recv(1, vec![0u8; 4])).unwrap().0, b"done");
    ended(putting).unwrap();
    drain(&far, sends);
}

/// Their names are more than a ring holds.
fn many_wants() {
    const COUNT: u64 = 20_000;
    let [near, far] = pair();
    let sends = flood(&near);
    let receives: Vec<_> = (1..=COUNT).map(|tag| far.recv(tag, vec![0u64])).collect();
    (1..=COUNT).for_each(|tag| drop(near.send(tag, vec![tag])));
    (1..).zip(receives).for_each(|(tag, receive)| assert_eq!(ended(receive).unwrap().0, [tag]));
    drain(&far, sends);
}

fn logged() {
    let (count, [near, far]) = (warnings(), pair());
    let mut sends = flood(&near);
    eventually("the stall was logged", || count("receive window is full") > 0);
    assert!(!sends.last_mut().unwrap().test_for(25 * BRIEF));
    drain(&far, sends);
    assert_eq!(count("GPULANE_RECEIVE_WINDOW"), 1);
}
