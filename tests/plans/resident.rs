//! The resident kernel, which takes small copies in place of launches.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use gpulane::{Context, DeviceBuffer, Endpoint, Error, Rights};
use gpulane_testkit::{Test, sim_control};

use crate::replays;
use crate::support::raw::enter;
use crate::support::{Kind, Side, Way, assert_same, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    let ways = Vec::from_iter(Way::all().into_iter().filter(|way| way.maps));
    let mut tests = on_ways(
        &ways,
        "resident",
        crate::named![small_and_large_copies_may_alternate, it_never_copies_what_it_has_cached],
    );
    tests.extend(tests!(any_gpu: frees_and_synchronisations_get_past_it));
    tests.extend(tests!(simulated "h100-1": it_saves_launches, a_failed_launch_fails_only_its_copy));
    tests.into_iter().map(|test| test.env("GPULANE_RESIDENT_KERNEL", "1")).collect()
}

fn small_and_large_copies_may_alternate(side: &Side) {
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..60 {
        let (ours, theirs) = side.seeds(round);
        let lens = Vec::from_iter(
            (0..rng.usize(1..4)).map(|_| [1, 8, 4099, 16_384, 16_385, 300_000][rng.usize(..6)]),
        );
        let buffers = Vec::from_iter(
            lens.iter()
                .map(|&len| (side.holding(Kind::CUDA, &pattern(len, ours)), side.zeros(Kind::CUDA, len))),
        );
        let requests = Vec::from_iter(
            buffers.into_iter().map(|(from, into)| (side.peer.send(1, from), side.peer.recv(1, into))),
        );
        for ((sending, receiving), len) in requests.into_iter().zip(lens) {
            assert_same(&receiving.wait().unwrap().0.bytes(), &pattern(len, theirs), round);
            sending.wait().unwrap();
        }
    }
}

/// The pauses straddle the moment at which it leaves. Between two reads of the same bytes, the peer has written them.
fn it_never_copies_what_it_has_cached(side: &Side) {
    let region = side.worker.register(side.context.alloc::<u64>(2).unwrap(), Rights::READ_WRITE).unwrap();
    let (key, mut seen) = (side.swap_keys(region.key()), side.context.alloc_pinned::<u64>(1).unwrap());
    let (own, copy) =
        (side.worker.connect(&side.worker.address().unwrap()).unwrap(), region.slice(8..).unwrap());
    for round in 1..=replays(30_000) / 100 {
        if side.first {
            seen[0] = round;
            seen = side.peer.put(seen, &key, 0).wait().unwrap();
        }
        side.barrier();
        if !side.first {
            let until = std::time::Instant::now() + Duration::from_micros(fastrand::u64(..300));
            while std::time::Instant::now() < until {}
            own.get(copy.clone(), &region.key(), 0).wait().unwrap();
            side.peer.put(copy.clone(), &key, 8).wait().unwrap();
        }
        side.barrier();
        if side.first {
            seen = own.get(seen, &region.key(), 8).wait().unwrap();
            assert_eq!(seen[0], round);
        }
    }
    side.barrier();
}

struct Puts(Endpoint, gpulane::Region<DeviceBuffer<u8>>);

impl Puts {
    fn new() -> Self {
        let context = Context::open(0).unwrap();
        let worker = context.worker().unwrap();
        let region = worker.register(context.alloc::<u8>(16).unwrap(), Rights::WRITE).unwrap();
        let puts = Self(worker.connect(&worker.address().unwrap()).unwrap(), region);
        (0..2).for_each(|_| puts.one().unwrap());
        puts
    }

    fn one(&self) -> Result<(), Error> {
        Ok(self.0.put(self.1.slice(..8).unwrap(), &self.1.key(), 8).wait().map(drop)?)
    }
}

fn frees_and_synchronisations_get_past_it() {
    let (puts, is_done) = (Puts::new(), AtomicBool::new(false));
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_done.load(SeqCst) {
                puts.one().unwrap();
            }
        });
        enter(0);
        for _ in 0..20 {
            let (mut memory, sent) = (0, puts.0.counters().sent);
            crate::support::eventually("the puts go on", || puts.0.counters().sent > sent);
            ok!(cuMemAlloc_v2(&mut memory, 1 << 20));
            ok!(cuCtxSynchronize());
            ok!(cuMemFree_v2(memory));
        }
        is_done.store(true, SeqCst);
    });
}

/// A busy machine may keep the host away for longer than the kernel stays, so one run of two puts on one launch will do.
fn it_saves_launches() {
    let puts = Puts::new();
    crate::support::eventually("a put needs no launch", || {
        puts.one().unwrap();
        let before = sim_control::call_count("cuLaunchKernel");
        puts.one().unwrap();
        sim_control::call_count("cuLaunchKernel") == before
    });
}

fn a_failed_launch_fails_only_its_copy() {
    let puts = Puts::new();
    enter(0);
    ok!(cuCtxSynchronize());
    sim_control::fail_nth_call("cuLaunchKernel", 1, 2);
    assert_error!(puts.one().unwrap_err(), Error::Cuda(_));
    puts.one().unwrap();
}
