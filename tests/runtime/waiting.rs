//! Futures, the wake-up descriptor, the progress thread and sleeping.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Wake, Waker};
use std::thread::ThreadId;
use std::time::Duration;

use gpulane::{Context, Error, Rights, StreamGroup};
use gpulane_testkit::Test;
use rustix::event::{Timespec, epoll};

use crate::named;
use crate::support::{Kind, Side, Way, assert_same, eventually, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    let ways = [Way::COPY, Way::IPC];
    let bodies =
        named![futures_run_under_tokio_and_block_on, the_descriptor_wakes_epoll, an_idle_wait_uses_no_cpu];
    let mut tests = on_ways(&ways, "waiting", bodies);
    let mut unthreaded = on_ways(&ways, "waiting_without_the_thread", bodies);
    tests.push(
        Way::IPC.test("the_progress_thread_serves_an_absent_owner", |side| serves_while_absent(side, true)),
    );
    unthreaded.push(
        Way::IPC.test("without_the_thread_nothing_moves_unpolled", |side| serves_while_absent(side, false)),
    );
    tests.extend(
        tests!(any_gpu: waiting_streams_leave_queues_for_copies, a_send_keeps_its_buffer_if_a_waker_panics),
    );
    tests.extend(unthreaded.into_iter().map(|test| test.env("GPULANE_PROGRESS_THREAD", "0")));
    tests
}

/// Now and then a send makes progress, and so wakes the tasks of other requests.
fn a_send_keeps_its_buffer_if_a_waker_panics() {
    struct PanicsOn(ThreadId);
    impl Wake for PanicsOn {
        fn wake(self: Arc<Self>) {
            if std::thread::current().id() == self.0 {
                resume_unwind(Box::new(()));
            }
        }
    }
    let worker = Context::host().unwrap().worker().unwrap();
    let peer = worker.connect(&worker.address().unwrap()).unwrap();
    let waker = Waker::from(Arc::new(PanicsOn(std::thread::current().id())));
    let data: Arc<[u8]> = pattern(LEN, 1).into();
    // The progress thread may be the one that wakes it.
    let has_panicked = (0..100_000).any(|_| {
        let mut awaited = worker.recv(1, ());
        assert!(Pin::new(&mut awaited).poll(&mut task::Context::from_waker(&waker)).is_pending());
        let small = catch_unwind(AssertUnwindSafe(|| drop(peer.send(1, ()))));
        let before = Arc::strong_count(&data);
        let large = catch_unwind(AssertUnwindSafe(|| drop(peer.send(2, data.clone()))));
        assert_eq!(Arc::strong_count(&data), before + 1, "the unreceived message has lost its buffer");
        // A third send in each round has the progress fall to each in turn.
        _ = catch_unwind(AssertUnwindSafe(|| drop(peer.send(3, ()))));
        _ = catch_unwind(AssertUnwindSafe(|| drop(awaited.wait())));
        small.is_ok() && large.is_err()
    });
    assert!(has_panicked);
    assert_same(&worker.recv(2, vec![0u8; LEN]).wait().unwrap().0, &data, "the first");
}

const LEN: usize = 300_000;
/// Longer than a wait polls, so that the other side has gone to sleep.
const PAUSE: Duration = Duration::from_millis(20);

fn futures_run_under_tokio_and_block_on(side: &Side) {
    let exchange = |tag: u64, kind: Kind| {
        let (peer, first) = (side.peer.clone(), side.first);
        let (source, sink) = (side.holding(kind, &pattern(LEN, tag)), side.zeros(kind, LEN));
        async move {
            let receive = peer.recv(tag, sink);
            std::thread::sleep(if first { PAUSE } else { Duration::ZERO });
            peer.send(tag, source).await.unwrap();
            assert_same(&receive.await.unwrap().0.bytes(), &pattern(LEN, tag), kind);
        }
    };
    Kind::FEW.into_iter().for_each(|kind| pollster::block_on(exchange(1, kind)));

    // cudarc frees a slice in whatever context is current on the thread that drops it.
    let cuda = side.context.cuda().unwrap().clone();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_time().on_thread_start(move || cuda.bind_to_thread().unwrap());
    let runtime = builder.build().unwrap();
    let tasks: Vec<_> =
        Kind::ALL.into_iter().zip(0..).map(|(kind, tag)| runtime.spawn(exchange(tag, kind))).collect();
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());

    let mut receive = side.peer.recv(9, vec![0u8; 2]);
    assert!(runtime.block_on(async { tokio::time::timeout(PAUSE, &mut receive).await }).is_err());
    let (stream, source) =
        (side.context.cuda().unwrap().new_stream().unwrap(), side.holding(Kind::CUDA, b"hi"));
    side.barrier();
    let group = StreamGroup::new(&stream).send(&side.peer, 9, &source.on_gpu()).commit().unwrap();
    assert_eq!(runtime.block_on(receive).unwrap().0, b"hi");
    runtime.block_on(group).unwrap();
}

fn the_descriptor_wakes_epoll(side: &Side) {
    let (wakeup, poller) =
        (side.worker.wakeup().unwrap(), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    epoll::add(&poller, &wakeup, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
    let wakes_within = |time: Duration| {
        let (mut events, time) = ([std::mem::MaybeUninit::uninit()], Timespec::try_from(time).unwrap());
        !epoll::wait(&poller, &mut events, Some(&time)).unwrap().0.is_empty()
    };
    let sleep_until = |is_done: &mut dyn FnMut() -> bool| {
        while wakeup.arm().map(|()| !is_done()).unwrap() {
            assert!(wakes_within(Duration::from_secs(20)), "no wake-up came");
        }
    };
    for kind in Kind::FEW {
        if side.first {
            side.peer.recv(2, ()).wait().unwrap();
            std::thread::sleep(PAUSE);
            side.peer.send(1, side.holding(kind, &pattern(LEN, 1))).wait().unwrap();
            continue;
        }
        wakeup.arm().unwrap();
        assert!(!wakes_within(PAUSE), "there was no news");
        side.peer.send(2, ()).wait().unwrap();
        sleep_until(&mut || side.worker.probe(1).is_some());
        let mut receive = side.worker.recv(1, side.zeros(kind, LEN));
        sleep_until(&mut || receive.test());
        assert_same(&receive.wait().unwrap().0.bytes(), &pattern(LEN, 1), kind);
    }
}

fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

fn an_idle_wait_uses_no_cpu(side: &Side) {
    let send = side.peer.send(1, side.zeros(Kind::CUDA, LEN));
    let _mapped = (side.peer.recv(1, side.zeros(Kind::CUDA, LEN)).wait().unwrap(), send.wait().unwrap());
    let mut receive = side.worker.recv(2, side.zeros(Kind::CUDA, LEN));
    assert!(!receive.test_for(10 * PAUSE));
    let before = cpu_time();
    assert!(!receive.test_for(Duration::from_secs(1)));
    let used = cpu_time() - before;
    // A wait begins by polling for 2 ms, and some kernels count in ticks of 10 ms.
    assert!(used < Duration::from_millis(50), "{used:?} of CPU time");
}

fn serves_while_absent(side: &Side, expected: bool) {
    let region = side.worker.register(vec![0u8; 1], Rights::WRITE).unwrap();
    let (key, note) = (side.swap_keys(region.key()), |name| gpulane_testkit::scratch().join(name));
    if side.first {
        std::fs::write(note("absent"), "").unwrap();
        eventually("the peer has tried", || note("tried").exists());
        return side.barrier();
    }
    eventually("the owner is absent", || note("absent").exists());
    let mut put = side.peer.put(vec![7u8], &key, 0);
    assert_eq!(put.test_for(if expected { Duration::from_secs(20) } else { 15 * PAUSE }), expected);
    std::fs::write(note("tried"), "").unwrap();
    put.wait().unwrap();
    side.barrier();
}

fn waiting_streams_leave_queues_for_copies() {
    let context = Context::open(0).unwrap();
    let worker = context.worker().unwrap();
    let peer = worker.connect(&worker.address().unwrap()).unwrap();
    let source = std::sync::Arc::new(context.alloc::<u8>(LEN).unwrap());
    let mut waiters =
        [(); 7].map(|()| (context.cuda().unwrap().new_stream().unwrap(), context.alloc::<u8>(LEN).unwrap()));
    context.cuda().unwrap().synchronize().unwrap();
    let [groups @ .., seventh] = waiters.each_mut().map(|(stream, sink)| {
        StreamGroup::new(stream).recv(&peer, 1, sink).timeout(Duration::from_secs(20)).commit()
    });
    assert_error!(seventh.unwrap_err(), Error::Limit { limit: 6, .. });
    for group in groups {
        peer.send(1, source.clone()).wait().unwrap();
        assert_eq!(group.unwrap().wait().unwrap()[0].len(), LEN);
    }
}
