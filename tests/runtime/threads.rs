//! Many threads on one worker, and many lanes on one word.

use gpulane::cudarc::driver::CudaSlice;
use gpulane::*;
use gpulane_testkit::{Channel, Launch, Test};

use crate::named;
use crate::support::{Kind, Side, Way, assert_same, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    let mut tests = on_ways(
        &Way::ONE_GPU,
        "threads",
        named![
            many_threads_share_a_worker,
            puts_and_gets_of_many_threads_land_and_are_counted,
            a_flush_waits_for_every_threads_puts,
            no_threads_put_outlasts_its_region,
        ],
    );
    tests.extend(tests!(simulated "h100-1": an_abort_fails_every_threads_puts_in_flight));
    tests.extend(tests!(any_gpu: every_threads_puts_end_when_the_peer_dies));
    tests.extend(tests!(any_gpu: a_counter_is_exact_under_atomics_from_several_lanes));
    tests
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Context, ContextBuilder, Worker, Endpoint, Listener, Address, RemoteKey, Path, Wakeup)>();
    shareable::<(Layout, Error, Received, ActiveMessage, Committed, Loan, LoanMut, RawBuffer)>();
    shareable::<(DeviceBuffer<f32>, PinnedBuffer<f32>, Region<DeviceBuffer<f32>>)>();
    shareable::<(Request<Vec<u8>>, RecvRequest<CudaSlice<f32>>, Failure<Vec<u8>>)>();
};

fn many_threads_share_a_worker(side: &Side) {
    let (threads, rounds) = (8, 30);
    let exchange = |tag: u64| {
        side.context.cuda().unwrap().bind_to_thread().unwrap();
        for round in 0..rounds {
            let (kind, seed) = (Kind::ALL[(tag + round) as usize % Kind::ALL.len()], tag * rounds + round);
            let data = pattern(seed as usize * 7919 % 50_000, seed);
            let send = side.peer.send(tag, side.holding(kind, &data));
            let (buffer, _) = side.worker.recv(tag, side.zeros(kind, data.len())).wait().unwrap();
            assert_same(&buffer.bytes(), &data, (tag, round));
            send.wait().unwrap();
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|tag| drop(scope.spawn(move || exchange(tag)))));
}

const THREADS: usize = 4;
const PART: usize = 1000;

/// Runs `work` on several threads at once, often enough for their worker to count as shared.
fn on_threads(context: &Context, work: impl Fn(usize, u64) + Sync) {
    let (work, in_step) = (&work, &std::sync::Barrier::new(THREADS));
    let rounds = |thread| {
        context.cuda().unwrap().bind_to_thread().unwrap();
        for round in 0..12 {
            in_step.wait();
            work(thread, round);
        }
    };
    std::thread::scope(|scope| (0..THREADS).for_each(|thread| drop(scope.spawn(move || rounds(thread)))));
}

/// A buffer that no stream is still writing.
fn idle(context: &Context, bytes: &[u8]) -> crate::support::Buffer {
    let buffer = Kind::CUDA.holding(context, bytes);
    context.cuda().unwrap().default_stream().synchronize().unwrap();
    buffer
}

fn puts_and_gets_of_many_threads_land_and_are_counted(side: &Side) {
    let register =
        |()| side.worker.register(side.zeros(Kind::CUDA, THREADS * PART), Rights::READ_WRITE).unwrap();
    let regions = [(); 3].map(register);
    let keys = regions.each_ref().map(|region| side.swap_keys(region.key()));
    if side.first {
        let before = side.peer.counters();
        on_threads(&side.context, |thread, round| {
            let data = |nth| pattern(PART, (round * 3 + nth) * THREADS as u64 + thread as u64);
            let sources = [0, 1, 2].map(|nth| idle(&side.context, &data(nth)));
            let puts = Vec::from_iter(
                sources.into_iter().zip(&keys).map(|(from, key)| side.peer.put(from, key, thread * PART)),
            );
            // Each buffer then gets another's bytes.
            let buffers = Vec::from_iter(puts.into_iter().map(|put| put.wait().unwrap()));
            let gets = buffers
                .into_iter()
                .zip([1, 2, 0])
                .map(|(to, nth)| (side.peer.get(to, &keys[nth], thread * PART), nth));
            for (get, nth) in Vec::from_iter(gets) {
                assert_same(&get.wait().unwrap().bytes(), &data(nth as u64), (thread, round));
            }
        });
        let (after, each) = (side.peer.counters(), (12 * 3 * THREADS * PART) as u64);
        assert_eq!(
            (after.bytes_sent - before.bytes_sent, after.bytes_received - before.bytes_received),
            (each, each)
        );
        side.peer.send(1, ()).wait().unwrap();
    } else {
        side.peer.recv(1, ()).wait().unwrap();
    }
}

fn a_flush_waits_for_every_threads_puts(side: &Side) {
    const LONG: usize = 1 << 20;
    let region =
        side.worker.register(side.context.alloc::<u8>(THREADS * LONG).unwrap(), Rights::WRITE).unwrap();
    let (key, stream) = (side.swap_keys(region.key()), side.context.cuda().unwrap().new_stream().unwrap());
    let data = |thread: usize, round: u64| pattern(LONG, round * THREADS as u64 + thread as u64);
    if side.first {
        let posted = std::sync::Barrier::new(THREADS);
        on_threads(&side.context, |thread, round| {
            let put = side.peer.put(idle(&side.context, &data(thread, round)), &key, thread * LONG);
            if posted.wait().is_leader() {
                side.peer.flush().wait().unwrap();
                side.barrier();
                side.barrier();
            }
            posted.wait();
            put.wait().unwrap();
        });
    } else {
        for round in 0..12 {
            side.barrier();
            let expected = Vec::from_iter((0..THREADS).flat_map(|thread| data(thread, round)));
            assert_same(&stream.clone_dtoh(&region.view()).unwrap(), &expected, round);
            side.barrier();
        }
    }
}

/// Keeps a window of puts in flight on each of several threads until they fail, and gives the errors.
fn put_until_failure(peer: &Endpoint, key: &RemoteKey, on_the_way: impl Fn() + Sync) -> Vec<Error> {
    let (on_the_way, context) = (&on_the_way, peer.worker().context());
    let flood = |thread: usize| {
        let put = |buffer| peer.put(buffer, key, thread * PART);
        let sources = Vec::from_iter((0..8).map(|_| idle(context, &[1; PART])));
        let mut window = std::collections::VecDeque::from_iter(sources.into_iter().map(put));
        for count in 0.. {
            match window.pop_front().unwrap().wait_timeout(std::time::Duration::from_secs(20)) {
                Ok(buffer) => window.push_back(put(buffer)),
                Err(failure) => return failure.into(),
            }
            if (thread, count) == (0, 500) {
                on_the_way();
            }
        }
        unreachable!()
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || flood(thread))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn no_threads_put_outlasts_its_region(side: &Side) {
    let region =
        side.worker.register(side.context.alloc::<u8>(THREADS * PART).unwrap(), Rights::WRITE).unwrap();
    let key = side.swap_keys(region.key());
    if side.first {
        for error in put_until_failure(&side.peer, &key, || side.barrier()) {
            assert_error!(error, Error::Refused(Refusal::UnknownKey));
        }
        return side.barrier();
    }
    side.barrier();
    let (mut buffer, stream) =
        (region.deregister().wait().unwrap(), side.context.cuda().unwrap().default_stream());
    stream.memset_zeros(&mut buffer).and_then(|()| stream.synchronize()).unwrap();
    side.barrier();
    assert_same(&stream.clone_dtoh(&buffer).unwrap(), &[0; THREADS * PART], "the buffer");
}

/// Another process with a region, an endpoint to it, and the key.
fn region_elsewhere() -> (gpulane_testkit::Peer, Endpoint, RemoteKey) {
    let mut owner = gpulane_testkit::Peer::spawn(|parent| {
        let worker = Context::open(0).unwrap().worker().unwrap();
        crate::support::swap_addresses(parent, &worker);
        let region =
            worker.register(worker.context().alloc::<u8>(THREADS * PART).unwrap(), Rights::WRITE).unwrap();
        parent.send_bytes(&region.key().to_bytes());
        parent.barrier();
    });
    let worker = Context::open(0).unwrap().worker().unwrap();
    let peer = worker.connect(&crate::support::swap_addresses(&mut owner, &worker)).unwrap();
    let key = RemoteKey::from_bytes(&owner.recv_bytes()).unwrap();
    (owner, peer, key)
}

fn an_abort_fails_every_threads_puts_in_flight() {
    let (mut owner, peer, key) = region_elsewhere();
    let mut buffer = idle(peer.worker().context(), &[1; PART]);
    let put_from_a_new_thread =
        |buffer| std::thread::scope(|scope| scope.spawn(|| peer.put(buffer, &key, 0)).join().unwrap());
    for _ in 0..50 {
        buffer = peer.put(put_from_a_new_thread(buffer).wait().unwrap(), &key, 0).wait().unwrap();
    }
    gpulane_testkit::sim_control::delay_streams(std::time::Duration::from_secs(3));
    let mut put = put_from_a_new_thread(buffer);
    peer.abort();
    assert!(put.test_for(std::time::Duration::from_secs(2)), "it waits for its copy");
    assert!(put.wait().is_err());
    owner.barrier();
}

fn every_threads_puts_end_when_the_peer_dies() {
    let (owner, peer, key) = region_elsewhere();
    let owner = std::sync::Mutex::new(Some(owner));
    for error in put_until_failure(&peer, &key, || owner.lock().unwrap().take().unwrap().kill()) {
        assert_error!(error, Error::PeerLost { .. });
    }
    crate::support::eventually("the region was unmapped", || {
        !gpulane_testkit::is_simulated() || gpulane_testkit::sim_control::open_imports() == 0
    });
}

const ADDS: u64 = 400;
const KINDS: [Kind; 3] = [Kind::Host, Kind::CUDA, Kind::Slice];

/// Counts up each region's word, in windows, and gives the earlier values that it saw in each.
fn count_up(lane: Lane, address: &[u8], keys: &[Vec<u8>]) -> Vec<Vec<u64>> {
    let worker = Context::open(0).unwrap().worker().unwrap();
    let peer = worker.connect(&Address::from_bytes(address).unwrap()).unwrap();
    assert_eq!(peer.path().lane(), lane);
    let add = |key: &Vec<u8>| {
        let key = RemoteKey::from_bytes(key).unwrap();
        let window =
            |_| [(); 8].map(|()| peer.atomic(&key, 8, Atomic::Add(1u64))).map(|add| add.wait().unwrap());
        (0..ADDS / 8).flat_map(window).collect()
    };
    keys.iter().map(add).collect()
}

fn a_counter_is_exact_under_atomics_from_several_lanes() {
    fn remote(parent: &mut Channel) {
        let (lane, address, keys): (String, Vec<u8>, Vec<Vec<u8>>) = parent.recv();
        Context::open(0).unwrap();
        parent.barrier();
        parent.send(&count_up(lane.parse().unwrap(), &address, &keys));
    }
    let worker = Context::open(0).unwrap().worker().unwrap();
    let regions =
        KINDS.map(|kind| worker.register(kind.zeros(worker.context(), 16), Rights::READ_WRITE).unwrap());
    let (address, keys) =
        (worker.address().unwrap().to_bytes(), regions.each_ref().map(|region| region.key().to_bytes()));
    let mut others = ["cuda_ipc", "shm"].map(|lane| {
        let mut other = Launch::new().env("GPULANE_LANES", format!("shm,{lane}")).spawn(remote);
        other.send(&(lane, &address, &keys));
        other
    });
    others.iter_mut().for_each(|other| other.barrier());
    let mut seen = vec![count_up(Lane::CudaCopy, &address, &keys)];
    seen.extend(others.iter_mut().map(|other| other.recv::<Vec<Vec<u64>>>()));

    let total = ADDS * seen.len() as u64;
    for (n, region) in regions.into_iter().enumerate() {
        let mut values: Vec<u64> = seen.iter().flat_map(|lane| &lane[n]).copied().collect();
        values.sort();
        assert!(values.into_iter().eq(0..total), "{:?} gave a value twice", KINDS[n]);
        assert_eq!(region.deregister().wait().unwrap().bytes()[8..], total.to_le_bytes());
    }
}
