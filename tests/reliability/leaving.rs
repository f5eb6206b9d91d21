//! Closing and dropping endpoints works alike by port and by address, and from both sides at once.

use std::sync::Arc;

use gpulane::{Context, Endpoint, Error, TagFilter, Worker};
use gpulane_testkit::Test;

use crate::common::*;
use crate::support::{assert_same, eventually, pattern};

/// Its send waits for a receive.
const LEN: usize = 200_000;
const WINDOW: usize = 1 << 20;

/// Connects two workers, and gives the endpoint of each.
type Join = fn(&[Worker; 2]) -> [Endpoint; 2];
type Body = fn(Join);

pub fn tests() -> Vec<Test> {
    let bodies: [(&str, Body); 9] = [
        ("the_peer_sees_a_close", |join| the_peer_sees_the_end(join, |end| ended(end.close()).unwrap())),
        ("the_peer_sees_a_drop", |join| the_peer_sees_the_end(join, drop)),
        ("both_close_with_sends_that_nobody_takes", both_close),
        ("a_close_reports_a_dropped_send_that_nobody_took", untaken_and_dropped),
        ("both_drop_and_everything_is_freed", both_drop),
        ("a_close_waits_for_a_peer_that_still_receives", slow_reader),
        ("a_dropped_close_goes_on", dropped_close),
        ("dropped_sends_both_ways_reach_the_workers", forgotten),
        ("a_read_outlives_its_endpoint", orphaned_read),
    ];
    let others: [(&str, fn()); 5] = [
        ("an_endpoint_opened_late_sees_the_close", late_endpoint),
        ("calls_on_short_lived_endpoints_work_both_ways", calls),
        ("a_worker_receives_after_its_endpoint_has_closed", send_close_receive),
        ("departed_peers_share_one_bound", departed),
        ("callers_that_were_never_accepted_share_it_too", unaccepted),
    ];
    let mut tests = Vec::new();
    for lane in ["cuda_copy", "shm", "ucx"] {
        for ((name, body), (by, join)) in bodies
            .into_iter()
            .flat_map(|body| [(body, ("port", by_port as Join)), (body, ("address", by_address))])
        {
            tests.push(on_lane("leaving", lane, &format!("by_{by}::{name}"), false, move || body(join)));
        }
        tests.extend(others.map(|(name, body)| on_lane("leaving", lane, name, false, body)));
    }
    tests
}

fn workers() -> [Worker; 2] {
    [(); 2].map(|()| Context::builder().receive_window(WINDOW).host().unwrap().worker().unwrap())
}

fn by_port([near, far]: &[Worker; 2]) -> [Endpoint; 2] {
    let listener = far.listen("127.0.0.1:0").unwrap();
    [near.connect_to(listener.local_addr()).unwrap(), ended(listener.accept()).unwrap()]
}

fn by_address([near, far]: &[Worker; 2]) -> [Endpoint; 2] {
    [near.connect(&far.address().unwrap()).unwrap(), far.connect(&near.address().unwrap()).unwrap()]
}

fn the_peer_sees_the_end(join: Join, end: fn(Endpoint)) {
    let workers = workers();
    let [near, far] = join(&workers);
    let waiting = (far.recv(9, vec![0u8]), far.recv_am(9));
    for tag in [1, 2] {
        ended(near.send(tag, vec![7u8; 8])).unwrap();
    }
    ended(near.write(vec![5u8])).unwrap();
    ended(far.recv(1, vec![0u8; 8])).unwrap();
    let before = far.counters();
    end(near);

    assert_error!(error_of(waiting.0), Error::Closed);
    assert_error!(error_of(waiting.1), Error::Closed);
    assert_eq!(ended(far.recv(2, vec![0u8; 8])).unwrap().0, [7; 8]);
    assert_error!(error_of(far.recv(2, vec![0u8; 8])), Error::Closed);
    assert_eq!(ended(far.read(vec![0u8; 2])).unwrap(), (vec![5, 0], 1));
    assert_eq!(ended(far.read(vec![0u8])).unwrap().1, 0);
    eventually("the status showed the end", || matches!(far.status(), Err(Error::Closed)));
    assert!(before.received >= 1 && far.counters().received == 3, "{before:?}, then {:?}", far.counters());
    assert_error!(error_of(far.write(vec![0u8])), Error::Closed);
    ended(far.close()).unwrap();
}

fn both_close(join: Join) {
    // The last is more than a window holds.
    for (count, len) in [(1, WINDOW), (50, 8), (1000, 4000)] {
        let (workers, data): (_, Arc<[u8]>) = (workers(), pattern(len, 1).into());
        let ends = join(&workers);
        let sends: Vec<_> = ends
            .iter()
            .flat_map(|end| (0..count).flat_map(|tag| [end.send(tag, data.clone()), end.write(data.clone())]))
            .collect();
        ends.each_ref().map(Endpoint::close).into_iter().for_each(|close| ended(close).unwrap());
        let errors: Vec<Error> =
            sends.into_iter().filter_map(|send| Some(ended(send).err()?.into())).collect();
        assert!(errors.iter().all(|error| matches!(error, Error::Closed)), "{errors:?}");
        assert_eq!(errors.is_empty(), len == 8);
        eventually("every buffer was freed", || Arc::strong_count(&data) == 1);
    }
}

fn untaken_and_dropped(join: Join) {
    let workers = workers();
    let [near, far] = join(&workers);
    drop(near.send(1, pattern(WINDOW, 1)));
    ended(far.close()).unwrap();
    eventually("the close was seen", || near.status().is_err());
    assert_error!(error_of(near.close()), Error::Closed);
}

fn both_drop(join: Join) {
    let (workers, mut open) = (workers(), None);
    for (count, len) in [(1, LEN), (1, 8), (1, WINDOW), (1000, 4000)] {
        let data: Arc<[u8]> = pattern(len, 1).into();
        for end in join(&workers) {
            (0..count).for_each(|tag| drop((end.send(tag, data.clone()), end.write(data.clone()))));
        }
        eventually("every buffer was freed", || Arc::strong_count(&data) == 1);
        // The first round opens what a worker keeps.
        let open = *open.get_or_insert_with(descriptors);
        eventually("every descriptor was closed", || descriptors() <= open);
    }
}

fn slow_reader(join: Join) {
    let workers = workers();
    let [near, far] = join(&workers);
    let sends = (near.send(1, pattern(LEN, 1)), near.write(pattern(LEN, 2)));
    let mut closing = near.close();
    assert!(!closing.test_for(BRIEF));
    assert_same(&ended(far.read_exact(vec![0u8; LEN])).unwrap(), &pattern(LEN, 2), "the stream");
    assert_same(&ended(far.recv(1, vec![0u8; LEN])).unwrap().0, &pattern(LEN, 1), "the message");
    ended(sends.0).and(ended(sends.1)).unwrap();
    ended(closing).unwrap();
}

fn dropped_close(join: Join) {
    let workers = workers();
    let [near, far] = join(&workers);
    drop((near.write(pattern(LEN, 1)), near.close()));
    assert_same(&ended(far.read_exact(vec![0u8; LEN])).unwrap(), &pattern(LEN, 1), "the stream");
    assert_eq!(ended(far.read(vec![0u8])).unwrap().1, 0);
}

fn late_endpoint() {
    let [near, far] = workers();
    let early = near.connect(&far.address().unwrap()).unwrap();
    ended(early.send(1, vec![1u8])).and(ended(early.write(vec![2u8]))).unwrap();
    ended(early.close()).unwrap();
    let late = far.connect(&near.address().unwrap()).unwrap();
    assert_eq!(ended(late.recv(1, vec![0u8])).unwrap().0, [1]);
    assert_error!(error_of(late.recv(1, vec![0u8])), Error::Closed);
    assert_eq!(ended(late.read(vec![0u8])).unwrap(), (vec![2], 1));
    assert_eq!(ended(late.read(vec![0u8])).unwrap().1, 0);

    ended(near.connect(&far.address().unwrap()).unwrap().close()).unwrap();
    let late = far.connect(&near.address().unwrap()).unwrap();
    assert_eq!(ended(late.read(vec![0u8])).unwrap().1, 0);
}

fn calls() {
    let workers = workers();
    // The last caller's endpoint goes before the next call, or in the middle of it.
    for (lingers, closes) in [(false, false), (false, true), (true, false), (true, true)] {
        let end = |endpoint: Endpoint| closes.then(|| ended(endpoint.close()).unwrap());
        let mut last = None;
        for (caller, callee) in [(&workers[0], &workers[1]), (&workers[1], &workers[0])] {
            let endpoint = caller.connect(&callee.address().unwrap()).unwrap();
            ended(endpoint.send(1, vec![1u8])).unwrap();
            let (answer, (_, call)) =
                (endpoint.recv(2, vec![0u8]), ended(callee.recv(1, vec![0u8])).unwrap());
            last.take().map(end);
            std::thread::sleep(BRIEF);
            ended(callee.reply_to(&call).unwrap().send(2, vec![2u8])).unwrap();
            assert_eq!(ended(answer).unwrap().0, [2]);
            last = Some(endpoint);
            last.take_if(|_| !lingers).map(end);
        }
    }
}

fn send_close_receive() {
    for len in [8, WINDOW] {
        let workers = workers();
        let [early, late] = by_address(&workers);
        ended(early.send(1, vec![1u8])).unwrap();
        ended(early.close()).unwrap();
        eventually("the close was seen", || late.status().is_err());
        let sending = late.send(1, pattern(len, 1));
        assert_same(&ended(workers[0].recv(1, vec![0u8; len])).unwrap().0, &pattern(len, 1), len);
        ended(sending).unwrap();
        ended(late.close()).unwrap();
    }
}

fn forgotten(join: Join) {
    let (workers, data): (_, Arc<[u8]>) = (workers(), pattern(LEN, 1).into());
    join(&workers).into_iter().for_each(|end| drop(end.send(1, data.clone())));
    eventually("the senders were freed", || Arc::strong_count(&data) == 1);
    for worker in workers {
        assert_same(&ended(worker.recv(1, vec![0u8; LEN])).unwrap().0, &data, "the message");
    }
}

fn orphaned_read(join: Join) {
    for len in [8, LEN] {
        let workers = workers();
        let [near, far] = join(&workers);
        let reading = far.read_exact(vec![0u8; 2 * len]);
        drop(far);
        for _ in 0..2 {
            ended(near.write(pattern(len, 1))).unwrap();
            std::thread::sleep(BRIEF);
        }
        assert_same(&ended(reading).unwrap(), &pattern(len, 1).repeat(2), len);
    }
}

fn unaccepted() {
    let [server, client] = workers();
    let listener = server.listen("127.0.0.1:0").unwrap();
    for tag in 0..40 {
        let visit = client.connect_to(listener.local_addr()).unwrap();
        (0..40).for_each(|_| drop(visit.send(tag, vec![0u8; 4000])));
        ended(visit.close()).unwrap();
    }
    eventually("the first caller's messages were dropped", || server.probe(0).is_none());
    (0..39).for_each(|_| drop(ended(listener.accept()).unwrap()));
    let last = ended(listener.accept()).unwrap();
    (0..40).for_each(|_| drop(ended(last.recv(39, vec![0u8; 4000])).unwrap()));
}

fn departed() {
    const PEERS: u64 = 40;
    const EACH: usize = 40;
    let (count, [server, client]) = (warnings(), workers());
    let staying = client.connect(&server.address().unwrap()).unwrap();
    ended(staying.send(PEERS, vec![0u8; 4000])).unwrap();
    for tag in 0..PEERS {
        let visit = client.connect(&server.address().unwrap()).unwrap();
        (0..EACH).for_each(|_| drop(visit.send(tag, vec![0u8; 4000])));
        ended(visit.close()).unwrap();
        assert!(tag > 5 || count("departed peers") == 0);
    }
    eventually("the first peer's messages were dropped", || server.probe(0).is_none());
    let mut tags = Vec::new();
    while server.probe(TagFilter::ANY).is_some() {
        tags.push(ended(server.recv(TagFilter::ANY, vec![0u8; 4000])).unwrap().1.tag());
    }
    // One more may not have been seen to leave yet.
    assert!((WINDOW..=2 * WINDOW + EACH * 4000).contains(&(tags.len() * 4000)), "{} are left", tags.len());
    assert_eq!((tags[0], tags[tags.len() - 1]), (PEERS, PEERS - 1));
    assert!(count("departed peers") > 0);
}
