//! Kernels' own puts, gets, signals and waits.

use gpulane::sim::Status;
use gpulane::{Error, Plan, Refusal, Rights};
use gpulane_testkit::Test;

use crate::kernels::{Call, GROUPS, Gpu, Group, Memory, NO_POINTER, swaps_bytes};
use crate::support::{Side, assert_same, pattern};
use crate::{everywhere, plan, replays};

const OK: u32 = Status::Ok as u32;

pub fn tests() -> Vec<Test> {
    everywhere(
        "calls",
        crate::named![
            every_group_puts_gets_and_signals,
            many_groups_swap_at_once,
            a_pointer_is_given_only_to_what_is_mapped,
            mistakes_are_refused_and_the_host_learns_of_them,
            a_graph_keeps_the_windows,
            a_handle_may_outlive_a_capture,
        ],
    )
}

/// Our region, and a plan with a window on the peer's.
pub fn windowed(side: &Side, gpu: &Gpu, len: usize, rights: Rights) -> (Memory, Plan) {
    let ours = gpu.region(len, rights);
    let plan = plan(&side.peer).window(&side.peer, &side.swap_keys(ours.key())).build().unwrap();
    assert_eq!(plan.is_mapped().unwrap(), side.way.maps);
    side.barrier();
    (ours, plan)
}

fn every_group_puts_gets_and_signals(side: &Side) {
    const LEN: usize = 150_001;
    let gpu = Gpu::new(&side.worker);
    let local = gpu.region(2 * LEN, Rights::NONE);
    let (shown, plan) = windowed(side, &gpu, LEN + 16, Rights::READ_WRITE);
    let (word, from, into) =
        (shown.slice(..8).unwrap(), local.slice(..LEN).unwrap(), local.slice(LEN..).unwrap());
    for (round, (group, at)) in GROUPS.into_iter().zip([9, 12, 16]).enumerate() {
        let ((ours, theirs), count) = (side.seeds(round), (round as u64 + 1) << 31);
        gpu.write(&from, &pattern(LEN, ours));
        for call in [
            Call::Put(at, &from),
            Call::Signal(0, count),
            Call::Wait(&word, count),
            Call::Flush,
            Call::Get(at, &into),
        ] {
            assert_eq!(gpu.call(&plan, group, call), OK, "{group:?}");
        }
        assert_same(&gpu.read(&shown.slice(at..at + LEN).unwrap()), &pattern(LEN, theirs), group);
        assert_same(&gpu.read(&into), &pattern(LEN, ours), group);
        side.barrier();
    }
    plan.wait().unwrap();
}

fn many_groups_swap_at_once(side: &Side) {
    let (gpu, rounds) = (Gpu::new(&side.worker), if side.way.maps { replays(1000) / 100 } else { 3 });
    for (group, words) in GROUPS.into_iter().zip([3, 1000, 20_000]) {
        let (ours, plan) = windowed(side, &gpu, swaps_bytes(group, words), Rights::READ_WRITE);
        gpu.swaps(&plan, group, &ours, words, 1..1 + rounds, side.seeds(0));
        plan.wait().unwrap();
        assert_eq!(gpu.counts()[1], 0, "{group:?}");
        assert_eq!(gpu.read(&ours.slice(..8).unwrap()), rounds.to_le_bytes());
        side.barrier();
    }
}

fn a_pointer_is_given_only_to_what_is_mapped(side: &Side) {
    let (gpu, (ours, theirs)) = (Gpu::new(&side.worker), side.seeds(0));
    let local = gpu.region(1000, Rights::NONE);
    let ((shown, plan), (_read_only, other)) =
        (windowed(side, &gpu, 1001, Rights::WRITE), windowed(side, &gpu, 1001, Rights::READ));
    gpu.write(&local.as_slice(), &pattern(1000, ours));
    let store = |plan, at| gpu.call(plan, Group::Block, Call::Store(at, &local.as_slice()));
    assert_eq!([store(&plan, 2), store(&plan, usize::MAX), store(&other, 1)], [NO_POINTER; 3]);
    assert_eq!(store(&plan, 1), if side.way.maps { OK } else { NO_POINTER });
    plan.wait().unwrap();
    side.barrier();
    let expected = if side.way.maps { pattern(1000, theirs) } else { vec![0; 1000] };
    assert_same(&gpu.read(&shown.slice(1..).unwrap()), &expected, "stores");
}

fn mistakes_are_refused_and_the_host_learns_of_them(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    let local = gpu.region(100, Rights::NONE);
    let all = &local.as_slice();
    gpu.write(all, &[1; 100]);
    let (outside, no_right) =
        ((Status::OutOfBounds, Refusal::OutOfBounds), (Status::NoRight, Refusal::NoRight));
    let cases = [
        (Rights::READ_WRITE, 0, Call::Put(1, all), outside),
        (Rights::READ_WRITE, 0, Call::Get(usize::MAX - 50, all), outside),
        (Rights::READ_WRITE, 0, Call::Signal(96, 1), outside),
        (Rights::READ_WRITE, 1, Call::Flush, outside),
        (Rights::READ, 0, Call::Put(0, all), no_right),
        (Rights::WRITE, 0, Call::Get(0, all), no_right),
        (Rights::READ_WRITE, 0, Call::Signal(4, 1), (Status::Misaligned, Refusal::Misaligned)),
    ];
    for ((rights, window, call, (status, refusal)), group) in
        cases.into_iter().zip(GROUPS.into_iter().cycle())
    {
        let (shown, plan) = windowed(side, &gpu, 100, rights);
        gpu.queue_call(&plan, group, window, call);
        // Only a region's owner knows its alignment, if it is not mapped.
        assert_eq!(
            gpu.status(),
            if status == Status::Misaligned && !side.way.maps { OK } else { status as u32 }
        );
        assert_error!(plan.wait().unwrap_err(), Error::Refused(got) if got == refusal);
        assert_error!(plan.device_handle(&gpu.stream).unwrap_err(), Error::Refused(_));
        side.barrier();
        assert_eq!(gpu.read(&shown.as_slice()), [0; 100]);
    }
}

fn a_handle_may_outlive_a_capture(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    let (shown, plan) = windowed(side, &gpu, 8, Rights::READ_WRITE);
    let handle = plan.device_handle(&gpu.stream).unwrap();
    let graph = gpu.capture(|| {
        gpu.queue_call_with(&handle, Group::Thread, 0, Call::Signal(0, 7));
        gpu.queue_call_with(&handle, Group::Thread, 0, Call::Flush);
    });
    drop(handle);
    drop(plan);
    std::thread::sleep(std::time::Duration::from_millis(50));
    // This would take the plan's memory, had it been freed.
    let _other = windowed(side, &gpu, 8, Rights::READ_WRITE);
    graph.launch().unwrap();
    assert_eq!(gpu.status(), OK);
    side.barrier();
    assert_eq!(gpu.read(&shown.as_slice()), 7u64.to_le_bytes());
    side.barrier();
}

fn a_graph_keeps_the_windows(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    let local = gpu.region(5000, Rights::NONE);
    let (shown, plan) = windowed(side, &gpu, 5000, Rights::READ_WRITE);
    let graph = gpu.capture(|| {
        gpu.queue_call(&plan, Group::Block, 0, Call::Put(0, &local.as_slice()));
        gpu.queue_call(&plan, Group::Warp, 0, Call::Flush);
    });
    drop(plan);
    std::thread::sleep(std::time::Duration::from_millis(50));
    for round in 0..3 {
        let (ours, theirs) = side.seeds(round);
        side.barrier();
        gpu.write(&local.as_slice(), &pattern(5000, ours));
        graph.launch().unwrap();
        assert_eq!(gpu.status(), OK);
        side.barrier();
        assert_same(&gpu.read(&shown.as_slice()), &pattern(5000, theirs), round);
    }
    side.barrier();
}
