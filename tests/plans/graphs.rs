//! Plans in CUDA graphs.

use std::time::Duration;

use gpulane::{Context, Rights};
use gpulane_testkit::{Test, sim_control};

use crate::kernels::Gpu;
use crate::support::raw::{GLOBAL, RELAXED, THREAD_LOCAL};
use crate::support::{Side, Way, eventually};
use crate::{Swap, everywhere, plan, replays};

pub fn tests() -> Vec<Test> {
    let mut tests = everywhere(
        "graphs",
        crate::named![
            a_capture_in_any_mode_replays_between_other_starts,
            a_graph_keeps_what_it_needs,
            a_forked_stream_can_swap
        ],
    );
    tests.push(
        Way::IPC
            .test("graphs::many_replays_are_all_right", many_replays_are_all_right)
            .timeout(Duration::from_secs(600)),
    );
    tests.push(
        Way::SHM
            .test("graphs::a_long_queue_of_replays_is_no_deadlock", a_long_queue_of_replays_is_no_deadlock),
    );
    tests.push(Way::SHM.test(
        "graphs::a_free_waits_for_a_late_peer_and_no_longer",
        a_free_waits_for_a_late_peer_and_no_longer,
    ));
    tests.push(
        Way::IPC.test("graphs::a_plan_can_be_built_during_a_capture", a_plan_can_be_built_during_a_capture),
    );
    let simulated = Way { machine: Some("h100-1"), ..Way::IPC };
    tests.push(
        simulated.test("graphs::a_time_sliced_gpu_pauses_the_stream", |side| assert_eq!(pauses(side), 10)),
    );
    let mps = simulated.test("graphs::under_mps_no_stream_pauses", |side| assert_eq!(pauses(side), 0));
    tests.push(mps.env("GPULANE_SIM_MPS", "1"));
    tests.push(
        Way::IPC
            .test("graphs::deregistering_waits_for_queued_launches", deregistering_waits_for_queued_launches),
    );
    tests.push(
        simulated
            .test("graphs::a_loop_of_starts_lets_our_frees_run", a_loop_of_starts_lets_our_frees_run)
            .env("GPULANE_ARENA_LIMIT", "0"),
    );
    tests.extend(tests!(simulated "h100-1": our_own_frees_wait_while_a_graph_needs_launches));
    tests
}

fn a_capture_in_any_mode_replays_between_other_starts(side: &Side) {
    let (gpu, swap) = Swap::between(side, 65536);
    for mode in [GLOBAL, THREAD_LOCAL, RELAXED] {
        let graph = gpu.capture_in(mode, || (0..3).for_each(|_| swap.step(&gpu)));
        side.barrier();
        (0..4).for_each(|_| graph.launch().unwrap());
        swap.step(&gpu);
        gpu.stream.synchronize().unwrap();
        drop(graph);
        side.barrier();
    }
    swap.check(&gpu, 39);
    side.barrier();
}

/// A million with `GPULANE_TEST_REPLAYS=1000000`.
fn many_replays_are_all_right(side: &Side) {
    let ((gpu, swap), count) = (Swap::between(side, 65536), replays(500));
    let graph = swap.graph(&gpu, 1);
    (0..count).for_each(|_| graph.launch().unwrap());
    swap.check(&gpu, count);
}

fn a_long_queue_of_replays_is_no_deadlock(side: &Side) {
    let (gpu, swap) = Swap::between(side, 20_000);
    let graph = swap.graph(&gpu, 20);
    if side.first {
        std::thread::sleep(Duration::from_millis(200));
    }
    (0..100).for_each(|_| graph.launch().unwrap());
    (0..200).for_each(|_| swap.step(&gpu));
    swap.check(&gpu, 2200);
}

fn a_free_waits_for_a_late_peer_and_no_longer(side: &Side) {
    let (gpu, swap) = Swap::between(side, 100_000);
    let (graph, mut memory) = (swap.graph(&gpu, 5), 0);
    ok!(cuMemAlloc_v2(&mut memory, 1 << 20));
    side.barrier();
    if side.first {
        std::thread::sleep(Duration::from_millis(200));
    }
    graph.launch().unwrap();
    ok!(cuMemFree_v2(memory));
    swap.check(&gpu, 5);
}

fn a_graph_keeps_what_it_needs(side: &Side) {
    let (gpu, connection) = (Gpu::new(&side.worker), side.reconnect());
    let watched = side.worker.peer_event();
    side.barrier();
    let swap = Swap::new(&gpu, plan(&connection.peer), &connection.peer, 50_000, side.seeds(0));
    side.barrier();
    let graph = swap.graph(&gpu, 1);
    let Swap { plan, region, .. } = swap;
    drop((plan, region, connection));
    // These would take the memory, had it been freed.
    std::thread::sleep(Duration::from_millis(50));
    let others = [(); 4].map(|()| gpu.region(100_000, Rights::NONE));
    side.barrier();
    (0..20).for_each(|_| graph.launch().unwrap());
    assert_eq!(gpu.counts(), [20, 0]);
    assert!(others.iter().all(|other| gpu.read(&other.as_slice()) == [0; 100_000]));
    side.barrier();
    drop(graph);
    // Only now has the peer's plan let go of its endpoint.
    let mut events = std::iter::once(watched).chain(std::iter::repeat_with(|| side.worker.peer_event()));
    assert!(events.any(|event| matches!(
        event.wait_timeout(crate::PATIENCE).unwrap(),
        gpulane::PeerEvent::Closed { .. }
    )));
    side.barrier();
}

fn a_forked_stream_can_swap(side: &Side) {
    let other = side.context.cuda().unwrap().new_stream().unwrap();
    let (gpu, swap) = Swap::between(side, 8192);
    let graph = gpu.capture(|| {
        gpu.advance(&swap.edge, &swap.halo, swap.seeds);
        other.join(&gpu.stream).unwrap();
        swap.plan.start_on(&other).unwrap();
        gpu.stream.join(&other).unwrap();
    });
    side.barrier();
    (0..10).for_each(|_| graph.launch().unwrap());
    swap.check(&gpu, 10);
    side.barrier();
}

fn a_plan_can_be_built_during_a_capture(side: &Side) {
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let region = gpu.region(8000, Rights::NONE);
    let (edge, halo) = (region.slice(..4000).unwrap(), region.slice(4000..).unwrap());
    let graph = gpu.capture_in(GLOBAL, || {
        gpu.advance(&edge, &halo, side.seeds(0));
        plan(peer)
            .send(peer, 1, edge.clone())
            .recv(peer, 1, halo.clone())
            .build()
            .unwrap()
            .start_on(&gpu.stream)
            .unwrap();
    });
    (0..10).for_each(|_| graph.launch().unwrap());
    assert_eq!(gpu.counts(), [10, 0]);
    side.barrier();
}

fn deregistering_waits_for_queued_launches(side: &Side) {
    let (gpu, swap) = Swap::between(side, 8192);
    let graph = swap.graph(&gpu, 1);
    if side.first {
        std::thread::sleep(Duration::from_millis(100));
    }
    (0..20).for_each(|_| graph.launch().unwrap());
    swap.region.deregister().wait_timeout(crate::PATIENCE).unwrap();
    assert_eq!(gpu.counts(), [20, 0]);
    side.barrier();
}

/// The free must wait while the start does, since the peer starts only after a transfer that the free would block.
fn a_loop_of_starts_lets_our_frees_run(side: &Side) {
    let ((gpu, swap), frees) = (Swap::between(side, 4096), || sim_control::call_count("cuMemFree_v2"));
    let [spare, message] = [(); 2].map(|()| side.context.alloc::<u8>(4096).unwrap());
    let before = frees();
    if side.first {
        swap.step(&gpu);
        drop(spare);
    }
    let _message = if side.first {
        side.peer.recv(2, message).wait().unwrap().0
    } else {
        side.peer.send(2, message).wait().unwrap()
    };
    if !side.first {
        swap.step(&gpu);
    }
    eventually("the free runs between two starts", || {
        swap.step(&gpu);
        gpu.stream.synchronize().unwrap();
        let has_freed = frees() > before;
        let theirs = side.swap(&[has_freed.into()]);
        if side.first { has_freed } else { theirs == [1] }
    });
    swap.plan.status().unwrap();
    side.barrier();
}

/// How many of ten steps make their stream wait, so that no kernel spins.
fn pauses(side: &Side) -> u64 {
    let (gpu, swap) = Swap::between(side, 4096);
    (0..10).for_each(|_| swap.step(&gpu));
    swap.check(&gpu, 10);
    sim_control::call_count("cuStreamWaitValue32_v2")
}

/// A free would wait for the first graph, and block the launch of the second, for which that waits.
fn our_own_frees_wait_while_a_graph_needs_launches() {
    let context = Context::builder().arena_limit(0).open(0).unwrap();
    let workers = [(); 2].map(|()| context.worker().unwrap());
    let peers = [0, 1].map(|side| workers[side].connect(&workers[1 - side].address().unwrap()).unwrap());
    let (gpus, large) =
        (workers.each_ref().map(Gpu::new), [(); 2].map(|()| context.alloc::<u8>(1 << 20).unwrap()));
    let plans = peers.each_ref().map(|peer| plan(peer).send(peer, 1, ()).recv(peer, 1, ()).build().unwrap());
    plans.iter().for_each(|plan| plan.ready().unwrap());
    let graphs = [0, 1].map(|side| gpus[side].capture(|| plans[side].start_on(&gpus[side].stream).unwrap()));
    let ([first, second], frees) = (large, || sim_control::call_count("cuMemFree_v2"));
    let before = frees();
    graphs[0].launch().unwrap();
    drop(first);
    std::thread::sleep(Duration::from_millis(50));
    graphs[1].launch().unwrap();
    gpus.iter().for_each(|gpu| gpu.stream.synchronize().unwrap());
    plans.iter().for_each(|plan| plan.status().unwrap());
    assert_eq!(frees(), before);
    context.trim().unwrap();
    assert_eq!(frees(), before + 1);
    drop((second, graphs));
    eventually("the free runs once the graphs are gone", || frees() == before + 2);
}
