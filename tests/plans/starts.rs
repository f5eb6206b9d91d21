//! What a start moves, from the host and on streams.

use std::time::Duration;

use gpulane::{Context, Layout, Rights};
use gpulane_testkit::Test;

use crate::kernels::Gpu;
use crate::support::{Kind, Side, assert_same, pattern};
use crate::{Swap, everywhere, plan};

pub fn tests() -> Vec<Test> {
    let mut tests = everywhere(
        "starts",
        crate::named![
            each_start_moves_new_data_of_any_size_and_alignment,
            any_gpu_memory_will_do,
            layouts_may_differ_at_the_two_ends,
            a_message_follows_the_puts_and_gets,
            equal_tags_match_in_order_and_never_an_ordinary_message,
            plans_may_be_built_in_any_order,
            a_test_does_not_wait_for_the_match,
            a_buffer_can_be_swapped_in_place,
            the_ends_may_group_messages_differently,
            a_sender_that_runs_ahead_waits,
            a_dropped_plan_finishes_its_starts,
            two_threads_may_start_on_new_streams_at_once,
        ],
    );
    // Two streams wait, which would take both of the hardware queues that MPS gives by default.
    let several = everywhere("streams", crate::named![starts_on_several_streams_follow_each_other]);
    tests.extend(several.into_iter().map(|test| test.env("CUDA_DEVICE_MAX_CONNECTIONS", "4")));
    let both_ends = Test::any_gpu("starts::one_thread_starts_both_ends_of_many_plans", both_ends_of_many);
    tests.push(both_ends.env("CUDA_DEVICE_MAX_CONNECTIONS", "8"));
    tests
}

/// Each end needs a stream, and making that many would wait for the whole GPU, and so for the other end.
fn both_ends_of_many() {
    let worker = Context::open(0).unwrap().worker().unwrap();
    let (gpu, peer) = (Gpu::new(&worker), worker.connect(&worker.address().unwrap()).unwrap());
    let (from, into) = (gpu.region(4096, Rights::NONE), gpu.region(4096, Rights::NONE));
    let mut kept = Vec::new();
    for tag in 0..50 {
        let receive = plan(&peer).recv(&peer, tag, into.as_slice()).build().unwrap();
        let send = plan(&peer).send(&peer, tag, from.as_slice()).build().unwrap();
        gpu.write(&from.as_slice(), &pattern(4096, tag));
        send.ready().unwrap();
        receive.start().unwrap();
        std::thread::sleep(Duration::from_millis(2));
        send.start().unwrap();
        receive.wait().and(send.wait()).unwrap();
        assert_same(&gpu.read(&into.as_slice()), &pattern(4096, tag), tag);
        kept.push((receive, send));
    }
}

fn each_start_moves_new_data_of_any_size_and_alignment(side: &Side) {
    let gpu = Gpu::new(&side.worker);
    let (ours, theirs) = (gpu.region(5 << 20, Rights::NONE), gpu.region(5 << 20, Rights::NONE));
    for (len, skew) in [(0, 0), (1, 0), (4099, 1), (65536, 0), (100_001, 4), (4 << 20, 0), (3_000_003, 7)] {
        let (from, into) =
            (ours.slice(skew..skew + len).unwrap(), theirs.slice(3 * skew..3 * skew + len + 9).unwrap());
        let plan = plan(&side.peer)
            .send(&side.peer, 1, from.clone())
            .recv(&side.peer, 1, into.clone())
            .build()
            .unwrap();
        assert_eq!(plan.is_mapped().unwrap(), side.way.maps);
        gpu.write(&into, &vec![7; len + 9]);
        side.barrier();
        for round in 0..3 {
            let (ours, theirs) = side.seeds(round);
            gpu.write(&from, &pattern(len, ours));
            plan.start().unwrap();
            plan.wait().unwrap();
            assert!(plan.test().unwrap());
            assert_same(&gpu.read(&into), &[pattern(len, theirs), vec![7; 9]].concat(), (len, round));
        }
        side.barrier();
    }
}

fn any_gpu_memory_will_do(side: &Side) {
    let (ours, theirs) = side.seeds(0);
    for kind in Kind::GPU {
        let from = side.worker.register(side.holding(kind, &pattern(9000, ours)), Rights::NONE).unwrap();
        let into = side.worker.register(side.zeros(kind, 9000), Rights::NONE).unwrap();
        let plan = plan(&side.peer)
            .send(&side.peer, 1, from.as_slice())
            .recv(&side.peer, 1, into.as_slice())
            .build()
            .unwrap();
        assert_eq!(plan.is_mapped().unwrap(), side.way.maps, "{kind:?}");
        side.barrier();
        plan.start().unwrap();
        // This waits for the start, and then ends the plan.
        assert_same(&into.deregister().wait().unwrap().bytes(), &pattern(9000, theirs), kind);
        assert!(plan.start().unwrap_err().to_string().contains("deregistered"));
        side.barrier();
    }
}

fn layouts_may_differ_at_the_two_ends(side: &Side) {
    const LEN: usize = 600_000;
    let (gpu, mut rng) = (Gpu::new(&side.worker), fastrand::Rng::with_seed(1));
    let mut shuffled = |width: usize| {
        let mut pieces = Vec::from_iter((0..96_000 / width).map(|at| 2 * at * width..(2 * at + 1) * width));
        rng.shuffle(&mut pieces);
        (Layout::pieces(pieces.clone()).unwrap(), pieces)
    };
    let face = |width: usize, pitch: usize| {
        let (rows, plane) = (96_000 / 40 / width, 96_000 / 40 / width * pitch + 32);
        let starts = (0..40 * rows).map(|piece| 16 + piece / rows * plane + piece % rows * pitch);
        (
            Layout::strided(16, width, rows, pitch).unwrap().repeated(40, plane).unwrap(),
            Vec::from_iter(starts.map(|at| at..at + width)),
        )
    };
    let layouts = [face(4, 24), shuffled(100), face(3, 7), shuffled(6000), face(48, 64)];
    let (from, into) = (gpu.region(LEN, Rights::NONE), gpu.region(2 * LEN, Rights::WRITE));
    let ((ours, theirs), key) = (side.seeds(0), side.swap_keys(into.key()));
    gpu.write(&from.as_slice(), &pattern(LEN, ours));
    for pair in layouts.windows(2) {
        let [(source, source_pieces), (sink, sink_pieces)] = pair else { unreachable!() };
        gpu.write(&into.as_slice(), &vec![0; 2 * LEN]);
        let plan = plan(&side.peer)
            .put(&side.peer, source.over(from.as_slice()), &key, sink)
            .send(&side.peer, 1, source.over(from.as_slice()))
            .recv(&side.peer, 1, sink.over(into.slice(LEN..).unwrap()));
        let plan = plan.build().unwrap();
        plan.ready().unwrap();
        side.barrier();
        plan.start().and_then(|()| plan.wait()).unwrap();
        let (sent, mut expected) = (pattern(LEN, theirs), vec![0; LEN]);
        let places = source_pieces.iter().cloned().flatten().zip(sink_pieces.iter().cloned().flatten());
        places.for_each(|(from, to)| expected[to] = sent[from]);
        assert_same(&gpu.read(&into.as_slice()), &expected.repeat(2), pair[0].0.extent());
        side.barrier();
    }
}

fn a_message_follows_the_puts_and_gets(side: &Side) {
    const LEN: usize = 300_000;
    let gpu = Gpu::new(&side.worker);
    // Between processes, the second is served by its owner even where messages are mapped.
    for kind in [Kind::CUDA, Kind::Slice] {
        let (local, shown) = (gpu.region(2 * LEN, Rights::NONE), side.zeros(kind, 2 * LEN));
        let shown = side.worker.register(shown, Rights::READ_WRITE).unwrap();
        let (key, half) = (side.swap_keys(shown.key()), |whole: gpulane::RegionSlice, at| {
            whole.slice(at..at + LEN).unwrap()
        });
        let plan = plan(&side.peer)
            .put(&side.peer, half(local.as_slice(), 0), &key, 0)
            .get(&side.peer, half(local.as_slice(), LEN), &key, LEN)
            .send(&side.peer, 1, ())
            .recv(&side.peer, 1, ());
        let plan = plan.build().unwrap();
        plan.ready().unwrap();
        for round in 0..3 {
            let (ours, theirs) = side.seeds(round);
            gpu.write(&local.as_slice(), &pattern(LEN, ours));
            gpu.write(&half(shown.as_slice(), LEN), &pattern(LEN, 50 + ours));
            side.barrier();
            plan.start_on(&gpu.stream).unwrap();
            assert_same(&gpu.read(&half(shown.as_slice(), 0)), &pattern(LEN, theirs), (kind, "put"));
            assert_same(&gpu.read(&half(local.as_slice(), LEN)), &pattern(LEN, 50 + theirs), (kind, "get"));
            plan.wait().unwrap();
        }
        side.barrier();
    }
}

fn equal_tags_match_in_order_and_never_an_ordinary_message(side: &Side) {
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let region = gpu.region(8, Rights::NONE);
    gpu.write(&region.as_slice(), &[1, 2, 3, 4]);
    let (byte, ordinary) = (|at: usize| region.slice(at..at + 1).unwrap(), peer.send(u64::MAX, vec![9u8]));
    let sends = plan(peer).send(peer, u64::MAX, byte(0)).send(peer, u64::MAX >> 1, byte(1)).send(
        peer,
        u64::MAX,
        byte(2),
    );
    let sends = sends.send(peer, u64::MAX, byte(3)).build().unwrap();
    let first = plan(peer).recv(peer, u64::MAX, byte(4)).recv(peer, u64::MAX, byte(5)).build().unwrap();
    let second = plan(peer).recv(peer, u64::MAX >> 1, byte(6)).recv(peer, u64::MAX, byte(7)).build().unwrap();
    [&sends, &first, &second].iter().for_each(|plan| plan.ready().unwrap());
    side.barrier();
    [&sends, &second, &first].iter().for_each(|plan| plan.start_on(&gpu.stream).unwrap());
    assert_eq!(gpu.read(&region.as_slice())[4..], [1, 3, 2, 4]);
    assert_eq!(peer.recv(gpulane::TagFilter::ANY, vec![0u8]).wait().unwrap().0, [9]);
    ordinary.wait().unwrap();
    side.barrier();
}

fn plans_may_be_built_in_any_order(side: &Side) {
    let (peer, tags) = (&side.peer, if side.first { [1, 2] } else { [2, 1] });
    let plans = tags.map(|tag| plan(peer).recv(peer, tag, ()).send(peer, tag, ()).build().unwrap());
    plans.iter().for_each(|plan| plan.ready().unwrap());
    side.barrier();
    let plan = &plans[usize::from(side.first)];
    plan.start().and_then(|()| plan.wait()).unwrap();
    side.barrier();
}

fn a_test_does_not_wait_for_the_match(side: &Side) {
    let build = || plan(&side.peer).send(&side.peer, 1, ()).recv(&side.peer, 1, ()).build().unwrap();
    let early = side.first.then(build).inspect(|plan| assert!(!plan.test().unwrap()));
    side.barrier();
    let plan = early.unwrap_or_else(build);
    plan.ready().unwrap();
    assert!(plan.test().unwrap());
    side.barrier();
}

fn a_buffer_can_be_swapped_in_place(side: &Side) {
    let (gpu, peer, (ours, theirs)) = (Gpu::new(&side.worker), &side.peer, side.seeds(0));
    for len in [200_000, 2 << 20] {
        let region = gpu.region(len + 50_000, Rights::NONE);
        let (from, into) = (region.slice(50_000..).unwrap(), region.slice(..len).unwrap());
        let plan = plan(peer).send(peer, 1, from.clone()).recv(peer, 1, into.clone()).build().unwrap();
        gpu.write(&from, &pattern(len, ours));
        plan.ready().unwrap();
        side.barrier();
        // The other side's message is then there before ours has been read.
        if side.first {
            std::thread::sleep(Duration::from_millis(20));
        }
        plan.start_on(&gpu.stream).unwrap();
        assert_same(&gpu.read(&into), &pattern(len, theirs), len);
        side.barrier();
    }
}

fn the_ends_may_group_messages_differently(side: &Side) {
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let plans = if side.first {
        // The second is built only when the first has matched.
        Vec::from([1, 2].map(|tag| {
            plan(peer).send(peer, tag, ()).build().and_then(|plan| plan.ready().map(|()| plan)).unwrap()
        }))
    } else {
        vec![plan(peer).recv(peer, 2, ()).recv(peer, 1, ()).build().unwrap()]
    };
    plans.iter().for_each(|plan| plan.ready().unwrap());
    side.barrier();
    plans.iter().flat_map(|plan| [plan; 2]).for_each(|plan| plan.start_on(&gpu.stream).unwrap());
    plans.iter().for_each(|plan| plan.wait().unwrap());
    side.barrier();
}

fn a_sender_that_runs_ahead_waits(side: &Side) {
    const STEPS: u64 = 30;
    let (gpu, peer) = (Gpu::new(&side.worker), &side.peer);
    let region = gpu.region(40_000, Rights::NONE);
    let (all, none) = (region.as_slice(), region.slice(..0).unwrap());
    let plan = if side.first {
        plan(peer).send(peer, 1, all.clone())
    } else {
        plan(peer).recv(peer, 1, all.clone())
    };
    let ((edge, halo), plan) =
        (if side.first { (&all, &none) } else { (&none, &all) }, plan.build().unwrap());
    let step = || {
        gpu.advance(edge, halo, side.seeds(0));
        plan.start_on(&gpu.stream).unwrap();
    };
    plan.ready().unwrap();
    side.barrier();
    if side.first {
        step();
        plan.wait().unwrap();
        (1..STEPS).for_each(|_| step());
        std::thread::sleep(Duration::from_millis(50));
        assert!(!plan.test().unwrap());
    }
    side.barrier();
    if !side.first {
        (0..STEPS).for_each(|_| step());
    }
    gpu.advance(edge, halo, side.seeds(0));
    assert_eq!(gpu.counts(), [STEPS + 1, 0]);
    plan.wait().unwrap();
    side.barrier();
}

fn starts_on_several_streams_follow_each_other(side: &Side) {
    let other = side.context.cuda().unwrap().new_stream().unwrap();
    let (gpu, swap) = Swap::between(side, 10_000);
    gpu.advance(&swap.edge, &swap.halo, swap.seeds);
    gpu.stream.synchronize().unwrap();
    if side.first {
        std::thread::sleep(Duration::from_millis(30));
    }
    // The first side's start is late, so the second's are all queued by then.
    for stream in [&gpu.stream, &other, &gpu.stream] {
        swap.plan.start_on(if side.first { &gpu.stream } else { stream }).unwrap();
    }
    swap.check(&gpu, 1);
    side.barrier();
}

/// A real driver may otherwise give both streams one hardware queue.
fn two_threads_may_start_on_new_streams_at_once(side: &Side) {
    let swap = plan(&side.peer).send(&side.peer, 1, ()).recv(&side.peer, 1, ()).build().unwrap();
    swap.ready().unwrap();
    for _ in 0..50 {
        let stream = side.context.cuda().unwrap().new_stream().unwrap();
        side.barrier();
        (0..3).for_each(|_| swap.start_on(&stream).unwrap());
        swap.wait().unwrap();
        side.barrier();
    }
}

fn a_dropped_plan_finishes_its_starts(side: &Side) {
    let (gpu, swap) = Swap::between(side, 10_000);
    if side.first {
        std::thread::sleep(Duration::from_millis(30));
    }
    (0..5).for_each(|_| swap.step(&gpu));
    let Swap { plan, edge, halo, seeds, .. } = swap;
    drop(plan);
    gpu.advance(&edge, &halo, seeds);
    assert_eq!(gpu.counts(), [6, 0]);
    side.barrier();
}
