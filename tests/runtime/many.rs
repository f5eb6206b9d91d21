//! Waiting for many requests at once, and for peers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gpulane::{CompletionQueue, Context, Endpoint, Error, PeerEvent, Worker, WorkerId, wait_all, wait_any};
use gpulane_testkit::{Peer, Test};

use crate::support::swap_addresses;

pub fn tests() -> Vec<Test> {
    tests!(no_driver:
        wait_any_sleeps_until_a_request_of_any_worker_ends,
        wait_all_gives_each_result_and_gives_up_the_late,
        an_empty_message_takes_no_other_receives_vector,
        a_queue_never_looks_at_idle_requests,
        a_queue_wakes_for_other_workers_and_in_async_code,
        a_pair_has_one_event_at_each_end_of_its_life,
        an_idle_endpoint_among_many_is_heard,
        a_pair_that_has_ended_is_not_reported_as_connected,
        a_killed_peer_is_reported_to_a_worker_with_no_request_on_it,
    )
}

const BRIEF: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(30);

fn worker() -> Worker {
    Context::host().unwrap().worker().unwrap()
}

fn endpoint_to(worker: &Worker) -> Endpoint {
    self::worker().connect(&worker.address().unwrap()).unwrap()
}

/// Sends once the receiver has gone to sleep.
fn send_later(peer: &Endpoint, tag: u64) {
    let peer = peer.clone();
    std::thread::spawn(move || {
        std::thread::sleep(5 * BRIEF);
        peer.send(tag, vec![tag]).wait().unwrap();
    });
}

fn wait_any_sleeps_until_a_request_of_any_worker_ends() {
    let workers = [worker(), worker()];
    let peers = workers.each_ref().map(endpoint_to);
    let mut requests: Vec<_> = (0..4).map(|tag| workers[tag as usize % 2].recv(tag, vec![0u64])).collect();
    assert!(wait_any(&mut requests, BRIEF).is_none() && wait_any(&mut requests, Duration::ZERO).is_none());
    for (tag, index) in [(2, 2), (3, 2), (0, 0)] {
        send_later(&peers[tag as usize % 2], tag);
        let (ended, result) = wait_any(&mut requests, Duration::MAX).unwrap();
        assert_eq!((ended, result.unwrap().0), (index, vec![tag]));
    }
    requests.push(workers[0].recv(9, vec![0u64]));
    requests[1].cancel();
    assert_error!(wait_any(&mut requests, PATIENCE).unwrap(), (1, Err(_)));
    requests.clear();
    assert!(wait_any(&mut requests, Duration::MAX).is_none());
}

fn wait_all_gives_each_result_and_gives_up_the_late() {
    let worker = worker();
    let peer = endpoint_to(&worker);
    [0, 2].into_iter().for_each(|tag| drop(peer.send(tag, vec![tag])));
    peer.flush().wait().unwrap();
    let results = wait_all((0..3).map(|tag| worker.recv(tag, vec![9u64])), BRIEF);
    let [Ok(first), Err(late), Ok(last)] = &results[..] else { panic!("{results:?}") };
    assert_eq!((first.0[0], last.0[0]), (0, 2));
    assert_error!(late.error(), Error::Timeout);
}

fn an_empty_message_takes_no_other_receives_vector() {
    let worker = worker();
    let (first, second, peer) = (worker.recv_bytes(1), worker.recv_bytes(2), endpoint_to(&worker));
    peer.send(1, vec![7u8; 100]).wait().unwrap();
    peer.send(2, ()).wait().unwrap();
    assert_eq!([second, first].map(|request| request.wait().unwrap().0), [vec![], vec![7; 100]]);
}

fn a_queue_never_looks_at_idle_requests() {
    let (worker, polls) = (worker(), &AtomicUsize::new(0));
    let (peer, mut queue) = (endpoint_to(&worker), CompletionQueue::new(&worker));
    for tag in 0..10_000 {
        let mut receive = worker.recv(tag, vec![0u64]);
        queue.push(std::future::poll_fn(move |context| {
            polls.fetch_add(1, Ordering::Relaxed);
            std::pin::Pin::new(&mut receive).poll(context)
        }));
    }
    assert!(queue.test_for(BRIEF).is_none() && queue.test().is_none());
    assert_eq!(polls.swap(0, Ordering::Relaxed), 10_000);
    for tag in (0..10_000).step_by(100) {
        peer.send(tag, vec![tag]).wait().unwrap();
        assert_eq!(queue.wait().unwrap().unwrap().0, [tag]);
    }
    assert_eq!((polls.load(Ordering::Relaxed), queue.len()), (100, 9_900));
}

fn a_queue_wakes_for_other_workers_and_in_async_code() {
    let (worker, other) = (worker(), worker());
    let (peers, mut queue) = ([&worker, &other].map(endpoint_to), CompletionQueue::new(&worker));
    (0..3).for_each(|tag| queue.push(if tag == 1 { &other } else { &worker }.recv(tag, vec![0u64])));
    for tag in 0..3 {
        send_later(&peers[tag as usize % 2], tag);
        let result = if tag == 2 { pollster::block_on(queue.next()) } else { queue.wait() };
        assert_eq!(result.unwrap().unwrap().0, [tag]);
    }
    assert!(queue.wait().is_none() && queue.is_empty());
}

#[track_caller]
fn next_event(worker: &Worker) -> (&'static str, WorkerId) {
    match worker.peer_event().wait_timeout(PATIENCE).unwrap() {
        PeerEvent::Connected { peer, .. } => ("connected", peer.worker()),
        PeerEvent::Closed { peer, .. } => ("closed", peer.worker()),
        PeerEvent::Lost { peer, error: Error::PeerLost { .. }, .. } => ("lost", peer.worker()),
        other => panic!("{other:?}"),
    }
}

fn a_pair_has_one_event_at_each_end_of_its_life() {
    let worker = worker();
    let [early, aborter] = [(); 2].map(|()| endpoint_to(&worker));
    let ids = [&early, &aborter].map(|peer| peer.worker().id());
    let pair = worker.connect(&early.worker().address().unwrap()).unwrap();
    // Its event goes to the next request.
    drop(worker.peer_event());
    assert_eq!([next_event(&worker), next_event(&worker)], ids.map(|id| ("connected", id)));

    // The peer's endpoint is still open.
    drop(pair);
    aborter.abort();
    assert_eq!(next_event(&worker), ("lost", ids[1]));
    let waiting = worker.peer_event();
    early.close().wait().unwrap();
    assert_error!(waiting.wait_timeout(PATIENCE).unwrap(), PeerEvent::Closed { .. });
    assert_error!(worker.peer_event().wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
}

fn a_pair_that_has_ended_is_not_reported_as_connected() {
    let worker = worker();
    let theirs = endpoint_to(&worker);
    let other = theirs.worker().clone();
    let ours = worker.connect(&other.address().unwrap()).unwrap();
    drop(theirs);
    assert_error!(ours.recv(1, ()).wait_timeout(PATIENCE).unwrap_err().error(), Error::Closed);
    assert_error!(worker.peer_event().wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
}

fn a_killed_peer_is_reported_to_a_worker_with_no_request_on_it() {
    let mut victim = Peer::spawn(|parent| {
        let worker = worker();
        let _endpoint = worker.connect(&swap_addresses(parent, &worker)).unwrap();
        parent.recv_bytes();
    });
    let worker = worker();
    let id = swap_addresses(&mut victim, &worker).worker();
    assert_eq!(next_event(&worker), ("connected", id));
    let event = worker.peer_event();
    victim.kill();
    assert_error!(
        event.wait_timeout(PATIENCE).unwrap(),
        PeerEvent::Lost { error: Error::PeerLost { .. }, .. }
    );
}

/// A waiter looks at idle endpoints only in turn.
fn an_idle_endpoint_among_many_is_heard() {
    let context = Context::builder().progress_thread(false).host().unwrap();
    let mut sender = gpulane_testkit::Peer::spawn(|parent| {
        let worker = Context::host().unwrap().worker().unwrap();
        let address = crate::support::swap_addresses(parent, &worker);
        let peers = Vec::from_iter((0..100).map(|_| worker.connect(&address).unwrap()));
        peers.iter().for_each(|peer| peer.send(0, ()).wait().unwrap());
        while let Some(nth) = parent.recv::<Option<usize>>() {
            peers[nth].send(1, vec![nth]).wait().unwrap();
            parent.send(&());
        }
    });
    let worker = context.worker().unwrap();
    crate::support::swap_addresses(&mut sender, &worker);
    (0..100).for_each(|_| _ = worker.recv(0, ()).wait().unwrap());
    for nth in (0..100usize).map(|step| step * 37 % 100) {
        let mut receive = (nth % 4 != 0).then(|| worker.recv(1, vec![0usize]));
        sender.send(&Some(nth));
        sender.recv::<()>();
        std::thread::sleep(Duration::from_millis(1));
        // One look is enough for whatever has arrived.
        match (nth % 4, &mut receive) {
            (0, _) => assert!(worker.probe(1).is_some()),
            (1, Some(receive)) => assert!(receive.test()),
            (2, Some(receive)) => assert!(receive.test_for(Duration::ZERO)),
            _ => {}
        }
        assert_eq!(receive.unwrap_or_else(|| worker.recv(1, vec![0usize])).wait().unwrap().0, [nth]);
    }
    sender.send(&None::<usize>);
}
