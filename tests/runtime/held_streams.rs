//! What releases a stream that waits for transfers.

use std::future::Future;
use std::pin::Pin;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{self, Wake, Waker};
use std::time::Duration;

use gpulane::{Context, Error, StreamGroup};
use gpulane_testkit::Test;

use crate::support::{Kernels, pattern};

const LEN: usize = 70_001;
const DELAY: Duration = Duration::from_millis(20);

pub fn tests() -> Vec<Test> {
    vec![
        Test::any_gpu("held_streams::the_receivers_copy_releases_the_sender", || released_by_the_copy(0)),
        Test::any_gpu("held_streams::so_does_that_of_a_copy_engine", || released_by_the_copy(0))
            .env("GPULANE_COPY_ENGINES_ONLY", "1"),
        Test::simulated("held_streams::so_does_that_of_another_gpu", "dgx1-v100", || released_by_the_copy(1)),
        Test::any_gpu("held_streams::one_copy_does_not_release_a_sender_of_two", two_sends),
        Test::any_gpu("held_streams::the_watchdog_releases_a_stream_when_progress_is_stuck", watchdog),
        Test::any_gpu("held_streams::more_groups_than_a_stream_holds_all_complete", many_groups),
        Test::any_gpu("held_streams::new_workers_copy_while_a_stream_waits", new_workers_copy),
    ]
}

/// Each needs a stream for its copies, and making that many would wait for the whole GPU.
fn new_workers_copy() {
    let context = Context::open(0).unwrap();
    let stream = context.cuda().unwrap().new_stream().unwrap();
    let looped = || {
        let worker = context.worker().unwrap();
        worker.connect(&worker.address().unwrap()).unwrap()
    };
    let buffers = |seed| [pattern(LEN, seed), vec![0; LEN]].map(|bytes| stream.clone_htod(&bytes).unwrap());
    let (all, mut last, first) =
        (Vec::from_iter((0..80).map(buffers)), context.alloc::<u8>(LEN).unwrap(), looped());
    stream.synchronize().unwrap();

    let held = context.cuda().unwrap().new_stream().unwrap();
    let group =
        StreamGroup::new(&held).recv(&first, 1, &mut last).timeout(Duration::from_secs(20)).commit().unwrap();
    let copied = Vec::from_iter(all.into_iter().map(|[out, into]| {
        let peer = looped();
        let sent = peer.send(1, out);
        (peer.recv(1, into).wait().unwrap().0, sent.wait().unwrap(), peer)
    }));
    first.send(1, pattern(LEN, 99)).wait().unwrap();
    group.wait().unwrap();
    for (seed, (into, ..)) in (0..).zip(&copied) {
        assert!(stream.clone_dtoh(into).unwrap() == pattern(LEN, seed));
    }
}

/// A waker that keeps the progress thread until it is let go.
struct Trap {
    entered: Sender<()>,
    exit: Mutex<Receiver<()>>,
}

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        self.entered.send(()).unwrap();
        let _ = self.exit.lock().unwrap().recv();
    }
}

/// Stops the progress thread until the result is dropped.
fn stop_progress() -> Sender<()> {
    let worker = Context::host().unwrap().worker().unwrap();
    let peer = worker.connect(&worker.address().unwrap()).unwrap();
    let ((entered, trapped), (let_go, exit)) = (channel(), channel());
    let waker = Waker::from(Arc::new(Trap { entered, exit: Mutex::new(exit) }));
    let mut bait = worker.recv(1, ());
    assert!(Pin::new(&mut bait).poll(&mut task::Context::from_waker(&waker)).is_pending());
    peer.send(1, ()).wait().unwrap();
    trapped.recv().unwrap();
    let_go
}

fn released_by_the_copy(receiving_gpu: usize) {
    let contexts = [0, receiving_gpu].map(|gpu| Context::open(gpu).unwrap());
    let [producer, mut consumer] = contexts.each_ref().map(Kernels::load);
    let [mut out, mut into] = contexts.each_ref().map(|context| context.alloc::<u8>(LEN).unwrap());
    let listener = contexts[1].worker().unwrap().listen("127.0.0.1:0").unwrap();
    let near = contexts[0].worker().unwrap().connect_to(listener.local_addr()).unwrap();
    let far = listener.accept().wait().unwrap();
    let stopped = stop_progress();
    let mut groups = Vec::new();
    for seed in 0..3 {
        producer.fill(&mut out.as_view_mut(), seed, Duration::ZERO);
        let send = StreamGroup::new(&producer.stream).send(&near, 1, &out).timeout(Duration::from_secs(10));
        groups.push(send.commit().unwrap());
        // The copy comes late, and the next step overwrites its source.
        consumer.fill(&mut into.as_view_mut(), 9, DELAY);
        groups.push(StreamGroup::new(&consumer.stream).recv(&far, 1, &mut into).commit().unwrap());
        consumer.check(&into.as_view(), seed);
    }
    producer.stream.synchronize().unwrap();
    drop(stopped);
    // Had the watchdog released the stream, these would fail.
    groups.into_iter().for_each(|group| drop(group.wait().unwrap()));
    assert_eq!(consumer.mismatches(), 0);
}

fn two_sends() {
    let context = Context::open(0).unwrap();
    let worker = context.worker().unwrap();
    let peer = worker.connect(&worker.address().unwrap()).unwrap();
    let [producer, mut consumer] = [(); 2].map(|()| Kernels::load(&context));
    let [mut out, mut into] = [(); 2].map(|()| context.alloc::<u8>(LEN).unwrap());
    producer.fill(&mut out.as_view_mut(), 1, Duration::ZERO);
    let sends =
        StreamGroup::new(&producer.stream).send(&peer, 1, &out).send(&peer, 2, &out).commit().unwrap();
    producer.fill(&mut out.as_view_mut(), 2, Duration::ZERO);
    for tag in [1, 2] {
        assert!(producer.is_held());
        StreamGroup::new(&consumer.stream).recv(&peer, tag, &mut into).commit().unwrap().wait().unwrap();
        consumer.check(&into.as_view(), 1);
    }
    sends.wait().unwrap();
    assert_eq!(consumer.mismatches(), 0);
}

fn watchdog() {
    let context = Context::open(0).unwrap();
    let (worker, stream) = (context.worker().unwrap(), context.cuda().unwrap().default_stream());
    let peer = worker.connect(&worker.address().unwrap()).unwrap();
    let mut sink = context.alloc::<u8>(8).unwrap();
    let stopped = stop_progress();

    let group = StreamGroup::new(&stream).recv(&peer, 2, &mut sink).timeout(Duration::from_millis(20));
    let committed = group.commit().unwrap();
    stream.synchronize().unwrap();
    drop(stopped);
    // The stream has gone on, so a late message must not reach its buffer.
    drop(peer.send(2, vec![7u8; 8]));
    let error = committed.wait().unwrap_err();
    assert!(matches!(error, Error::Timeout | Error::PeerLost { .. }), "{error}");
    assert_eq!(stream.clone_dtoh(&sink).unwrap(), [0; 8]);
}

fn many_groups() {
    const GROUPS: u8 = 200;
    let context = Context::open(0).unwrap();
    let (worker, stream) = (context.worker().unwrap(), context.cuda().unwrap().default_stream());
    let peer = worker.connect(&worker.address().unwrap()).unwrap();
    let mut sinks = context.alloc::<u8>(GROUPS.into()).unwrap().into_chunks(1).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            // The receiver has reached the limit by then.
            std::thread::sleep(Duration::from_millis(300));
            (0..GROUPS).for_each(|n| drop(peer.send(1, vec![n]).wait().unwrap()));
        });
        let commit = |sink| StreamGroup::new(&stream).recv(&peer, 1, sink).commit().unwrap();
        let groups: Vec<_> = sinks.iter_mut().map(commit).collect();
        groups.into_iter().for_each(|group| drop(group.wait().unwrap()));
    });
    let got: Vec<u8> = sinks.iter().flat_map(|sink| stream.clone_dtoh(sink).unwrap()).collect();
    assert_eq!(got, Vec::from_iter(0..GROUPS));
}
