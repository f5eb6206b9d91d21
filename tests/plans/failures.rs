//! Peers that are late, leave, or take their memory back.

use std::time::{Duration, Instant};

use gpulane::sim::Status;
use gpulane::{Error, Refusal, Rights};
use gpulane_testkit::{Test, sim_control};

use crate::calls::windowed;
use crate::kernels::{Call, GROUPS, Gpu, Group};
use crate::support::{Side, Way, assert_same, eventually, pattern};
use crate::{PATIENCE, Swap, everywhere, plan};

const SHORT: Duration = Duration::from_millis(500);

pub fn tests() -> Vec<Test> {
    let mut tests = everywhere(
        "failures",
        crate::named![
            a_late_peer_times_a_graph_out_and_learns_of_it,
            a_kernel_s_wait_times_out,
            a_lost_connection_ends_every_wait,
            what_was_sent_outlasts_its_sender_s_plan,
            a_region_comes_back_from_a_peer_s_plan,
            a_region_comes_back_from_our_own_graph,
            matching_can_be_tried_again,
        ],
    );
    let simulated = Way { machine: Some("h100-1"), ..Way::IPC };
    tests.push(simulated.test("failures::a_failed_launch_fails_both_ends", a_failed_launch_fails_both_ends));
    tests.push(simulated.test("failures::a_faulted_gpu_is_reported", a_faulted_gpu_is_reported));
    tests.push(
        simulated
            .test("failures::ended_plans_leave_nothing_behind", ended_plans_leave_nothing_behind)
            .env("GPULANE_RECEIVE_WINDOW", "64KiB"),
    );
    tests
}

fn a_late_peer_times_a_graph_out_and_learns_of_it(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    side.barrier();
    let swap = Swap::new(
        &gpu,
        plan(&side.peer).timeout(if side.first { 4 * SHORT } else { PATIENCE }),
        &side.peer,
        9000,
        side.seeds(0),
    );
    side.barrier();
    if side.first {
        let (graph, start) = (swap.graph(&gpu, 10), Instant::now());
        (0..5).for_each(|_| graph.launch().unwrap());
        assert_eq!(gpu.counts()[0], 50);
        // Only the first start has waited.
        assert!((4 * SHORT..PATIENCE).contains(&start.elapsed()));
        assert_error!(swap.plan.status().unwrap_err(), Error::Timeout);
        assert_error!(swap.plan.start().unwrap_err(), Error::Timeout);
    }
    side.barrier();
    if !side.first {
        // At most the first message was sent. Nothing that was computed from a missing halo follows it.
        let graph = swap.graph(&gpu, 2);
        graph.launch().unwrap();
        assert_eq!(gpu.counts()[0], 2);
        assert_error!(swap.plan.wait().unwrap_err(), Error::Aborted | Error::Closed);
    }
    side.barrier();
}

fn a_kernel_s_wait_times_out(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    let ours = gpu.region(8, Rights::READ_WRITE);
    let key = side.swap_keys(ours.key());
    let plans = GROUPS.map(|_| plan(&side.peer).window(&side.peer, &key).timeout(SHORT).build().unwrap());
    plans.iter().for_each(|plan| plan.ready().unwrap());
    side.barrier();
    for (group, plan) in GROUPS.into_iter().zip(&plans).filter(|_| side.first) {
        assert_eq!(gpu.call(plan, group, Call::Wait(&ours.as_slice(), 1)), Status::Timeout as u32);
        assert_error!(plan.status().unwrap_err(), Error::Timeout);
    }
    side.barrier();
}

fn a_lost_connection_ends_every_wait(side: &Side) {
    let (other, doomed) = (Gpu::new(&side.worker), side.reconnect());
    let (word, windows) = windowed(&doomed, &other, 8, Rights::READ_WRITE);
    let (gpu, swap) = Swap::between(&doomed, 9000);
    if side.first {
        other.queue_call(&windows, Group::Block, 0, Call::Wait(&word.as_slice(), 1));
        swap.step(&gpu);
    }
    side.barrier();
    if side.first {
        assert_eq!(other.status(), Status::PeerLost as u32);
        assert_error!(windows.status().unwrap_err(), Error::PeerLost { .. });
        assert_error!(swap.plan.wait().unwrap_err(), Error::PeerLost { .. });
    } else {
        doomed.peer.abort();
    }
    side.barrier();
    // Each side's plan still exists, and has let go of the other's region.
    word.deregister().wait_timeout(PATIENCE).unwrap();
    side.barrier();
}

fn what_was_sent_outlasts_its_sender_s_plan(side: &Side) {
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let region = gpu.region(30_000, Rights::NONE);
    let plan = if side.first {
        plan(peer).send(peer, 1, region.as_slice())
    } else {
        plan(peer).recv(peer, 1, region.as_slice())
    };
    let plan = plan.build().unwrap();
    plan.ready().unwrap();
    side.barrier();
    if side.first {
        gpu.write(&region.as_slice(), &pattern(30_000, 1));
        plan.start().and_then(|()| plan.wait()).unwrap();
        drop(plan);
        side.barrier();
    } else {
        side.barrier();
        std::thread::sleep(Duration::from_millis(50));
        plan.start().and_then(|()| plan.wait()).unwrap();
        assert_same(&gpu.read(&region.as_slice()), &pattern(30_000, 1), "the last message");
        assert_error!(plan.start().and_then(|()| plan.wait()).unwrap_err(), Error::Closed);
    }
    side.barrier();
}

fn a_region_comes_back_from_a_peer_s_plan(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    let (local, shown) = (gpu.region(1000, Rights::NONE), gpu.region(1000, Rights::WRITE));
    let key = side.swap_keys(shown.key());
    let puts = plan(&side.peer).put(&side.peer, local.as_slice(), &key, 0).build().unwrap();
    let windows = plan(&side.peer).window(&side.peer, &key).build().unwrap();
    puts.ready().and(windows.ready()).unwrap();
    side.barrier();
    let graph = gpu.capture(|| {
        puts.start_on(&gpu.stream).unwrap();
        gpu.queue_call(&windows, Group::Warp, 0, Call::Put(0, &local.as_slice()));
        gpu.queue_call(&windows, Group::Warp, 0, Call::Flush);
    });
    graph.launch().unwrap();
    assert_eq!(gpu.status(), Status::Ok as u32);
    side.barrier();
    let buffer = shown.deregister().wait_timeout(PATIENCE).unwrap();
    side.barrier();
    gpu.write(&local.as_slice(), &[1; 1000]);
    graph.launch().unwrap();
    assert_eq!(gpu.status(), Status::Revoked as u32);
    for plan in [puts, windows] {
        assert_error!(plan.status().unwrap_err(), Error::Refused(Refusal::UnknownKey));
    }
    side.barrier();
    assert_eq!(gpu.stream.clone_dtoh(&buffer).unwrap(), [0; 1000]);
}

fn a_region_comes_back_from_our_own_graph(side: &Side) {
    let (gpu, swap) = Swap::between(side, 9000);
    gpu.write(&swap.edge, &[1; 9000]);
    let graph = gpu.capture(|| swap.plan.start_on(&gpu.stream).unwrap());
    side.barrier();
    // Within a process, the other side's graph puts frees off meanwhile.
    if !side.first {
        side.barrier();
    }
    let buffer = swap.region.deregister().wait_timeout(PATIENCE).unwrap();
    if side.first {
        side.barrier();
    }
    side.barrier();
    graph.launch().unwrap();
    gpu.stream.synchronize().unwrap();
    assert!(swap.plan.status().unwrap_err().to_string().contains("deregistered"));
    assert_eq!(gpu.stream.clone_dtoh(&buffer).unwrap()[9000..], [0; 9000]);
    side.barrier();
}

fn matching_can_be_tried_again(side: &Side) {
    let peer = &side.peer;
    if side.first {
        let alone = || plan(peer).send(peer, 1, ()).recv(peer, 1, ());
        assert_error!(alone().timeout(SHORT / 10).build().unwrap().start().unwrap_err(), Error::Timeout);
        assert!(!alone().build().unwrap().test_for(SHORT / 10).unwrap());
        std::thread::sleep(SHORT / 2);
    }
    side.barrier();
    let (gpu, swap) = Swap::between(side, 1000);
    swap.step(&gpu);
    swap.check(&gpu, 1);
    side.barrier();
}

fn a_failed_launch_fails_both_ends(side: &Side) {
    let (_gpu, swap) = Swap::between(side, 1000);
    if side.first {
        sim_control::fail_nth_call("cuLaunchKernel", 2, 2);
        assert_error!(swap.plan.start().unwrap_err(), Error::Cuda(_));
        assert_error!(swap.plan.wait().unwrap_err(), Error::Cuda(_));
    } else {
        let result = (0..2).try_for_each(|_| swap.plan.start().and_then(|()| swap.plan.wait()));
        assert_error!(result.unwrap_err(), Error::Aborted | Error::Closed);
    }
    side.barrier();
}

fn a_faulted_gpu_is_reported(side: &Side) {
    let (_gpu, swap) = Swap::between(side, 1000);
    if side.first {
        swap.plan.start().unwrap();
        sim_control::raise_sticky_error(0, 700);
        assert_error!(swap.plan.wait().unwrap_err(), Error::Cuda(_));
        swap.region.deregister().wait_timeout(PATIENCE).unwrap();
    }
    side.barrier();
}

/// Notes that nobody took would fill the small receive window.
fn ended_plans_leave_nothing_behind(side: &Side) {
    let (peer, mut pinned) = (&side.peer, 0);
    for round in 0..150 {
        let plan = (0..3)
            .fold(plan(peer), |plan, tag| plan.send(peer, tag, ()).recv(peer, tag, ()))
            .build()
            .unwrap();
        plan.start().and_then(|()| plan.wait()).unwrap();
        if round == 50 {
            pinned = sim_control::pinned_bytes();
        }
    }
    peer.send(1, vec![0u8; 100]).wait_timeout(PATIENCE).unwrap();
    side.barrier();
    eventually("the memory is reused", || sim_control::pinned_bytes() < pinned + (64 << 10));
    eventually("the threads end", || {
        let name = |task: std::io::Result<std::fs::DirEntry>| {
            std::fs::read_to_string(task.ok()?.path().join("comm")).ok()
        };
        let ours = ["gpulane-plans", "gpulane-deadlin", "gpulane-match"];
        !std::fs::read_dir("/proc/self/task")
            .unwrap()
            .filter_map(name)
            .any(|name| ours.contains(&name.trim()))
    });
    side.barrier();
}
