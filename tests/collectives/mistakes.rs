//! Calls that are wrong at one rank, and ranks that disagree.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use gpulane::{Algorithm, DataType, DeviceBuffer, Error, Layout, ReduceOp::*, Region, Result, Rights, Team};
use gpulane_testkit::Test;

use crate::cases::capture;
use crate::{everywhere, named, new_stream, run, team};

pub fn tests() -> Vec<Test> {
    let bodies = named!("mistakes":
        wrong_arguments_are_named_and_leave_the_team_whole,
        ranks_that_disagree_are_shown_both_calls,
        ranks_that_capture_different_calls_are_shown_both,
        a_failed_call_s_output_is_not_passed_on,
        a_waker_may_use_the_team_or_panic,
        a_scope_that_ends_early_fails_the_team_and_gets_its_memory,
        a_region_that_a_graph_uses_comes_back_and_fails_the_team,
    );
    let held_up = Test::simulated(
        "mistakes::a_free_behind_a_waiting_stream_ends_in_an_error",
        "h100-1",
        a_free_behind_a_waiting_stream_ends_in_an_error,
    );
    let tests = bodies.into_iter().flat_map(|(name, body)| everywhere(name, body));
    tests.chain([held_up.env("GPULANE_TEAM_TIMEOUT", "4s")]).collect()
}

#[track_caller]
fn refused<T>(result: Result<T>, cause: &str) {
    let text = result.err().expect("it must be refused").to_string();
    assert!(text.contains(cause), "{text}");
}

fn wrong_arguments_are_named_and_leave_the_team_whole() {
    run(2, |_| {
        let team = team();
        let (stream, mut on_gpu) = (new_stream(&team), team.context().alloc::<f32>(8).unwrap());
        let region = team.worker().register(team.context().alloc::<f32>(8).unwrap(), Rights::NONE).unwrap();
        let on_host = team.worker().register(vec![0u8; 8], Rights::NONE).unwrap();
        if team.rank() == 0 {
            refused(team.broadcast(vec![0u8], 2).wait(), "no rank 2");
            refused(team.all_gather(vec![0u8; 3]).wait(), "3 elements cannot be divided among 2 ranks");
            refused(
                team.all_gather((vec![0u8; 3], vec![0u8; 4])).wait(),
                "the input must have 2 bytes, not 3",
            );
            refused(team.all_reduce((vec![0i32], vec![0f32]), Sum).wait(), "different types");
            refused(team.all_reduce(region.as_slice(), Sum).wait(), "data_type");
            refused(team.all_reduce(vec![0u8; 3], Sum).data_type(DataType::F16).wait(), "no whole number");
            refused(team.all_reduce((vec![0f32; 8], &mut on_gpu), Sum).wait(), "one buffer is on the host");
            refused(
                team.broadcast(Layout::strided(0, 1, 2, 4).unwrap().over(vec![0u8; 8]), 0).wait(),
                "contiguous",
            );
            refused(team.broadcast(on_host.as_slice(), 0).wait(), "region in host memory");
            refused(
                team.broadcast((region.slice(..8).unwrap(), region.slice(4..12).unwrap()), 0).wait(),
                "overlap",
            );
            refused(team.all_to_all_v(vec![0u8; 4], &[1], &[1, 1]).wait(), "1 counts");
            refused(team.all_to_all_v(vec![0u8; 4], &[1, usize::MAX], &[1, 1]).wait(), "add up to");
            refused(team.all_to_all_v(vec![0u8; 4], &[1, 2], &[1, 1]).wait(), "must be equal");
            refused(team.barrier().algorithm(Algorithm::Ring).wait(), "these can: one-shot");
            refused(team.broadcast(&mut [0u8], 0).start_on(&stream), "cannot borrow host memory");
            refused(capture(&stream, || team.broadcast(&mut on_gpu, 0).start_on(&stream)), "register it");
            assert_eq!(
                team.gather(vec![7u8; 3], 0).start().wait().unwrap_err().into_buffer(),
                Some(vec![7; 3])
            );
        }
        assert_eq!(team.all_reduce(&mut [1, 2], Sum).wait().unwrap(), &[2, 4]);
    })
}

fn ranks_that_disagree_are_shown_both_calls() {
    /// What rank 2 calls if it `is_odd`, and what the error must show.
    type Disagreement = (fn(&Team, bool) -> Result<()>, [&'static str; 2]);
    fn gpu<T: bytemuck::Pod>(team: &Team, count: usize) -> DeviceBuffer<T> {
        team.context().alloc(count).unwrap()
    }
    const CASES: [Disagreement; 9] = [
        (
            |team, is_odd| team.all_reduce(vec![0f32; if is_odd { 5 } else { 50_000 }], Sum).wait().map(drop),
            ["(5 x f32", "(50000 x f32"],
        ),
        (
            |team, is_odd| {
                team.all_reduce(gpu::<f32>(team, if is_odd { 900_000 } else { 0 }), Sum).wait().map(drop)
            },
            ["(900000 x f32", "(0 x f32"],
        ),
        (
            |team, is_odd| {
                team.all_reduce(gpu::<u8>(team, 8), Sum)
                    .data_type(if is_odd { DataType::I32 } else { DataType::F32 })
                    .wait()
                    .map(drop)
            },
            ["i32", "f32"],
        ),
        (
            |team, is_odd| {
                team.all_reduce(gpu::<u8>(team, 8), if is_odd { Max } else { Sum }).wait().map(drop)
            },
            ["maximum", "sum"],
        ),
        (
            |team, is_odd| team.broadcast(vec![0u8], if is_odd { 2 } else { 0 }).wait().map(drop),
            ["root 2", "root 0"],
        ),
        (
            |team, is_odd| {
                if is_odd {
                    team.barrier().wait()
                } else {
                    team.all_gather(gpu::<u8>(team, 8)).wait().map(drop)
                }
            },
            ["barrier", "all_gather"],
        ),
        (
            |team, is_odd| {
                if is_odd {
                    team.all_to_all(gpu::<u8>(team, 8)).wait().map(drop)
                } else {
                    team.all_to_all(vec![0u8; 8]).wait().map(drop)
                }
            },
            ["on the GPU", "on the host"],
        ),
        (
            |team, is_odd| {
                let buffers = (gpu::<u8>(team, 8), gpu::<u8>(team, 8));
                team.all_to_all_v(buffers, &[1 + usize::from(is_odd), 1, 1, 1], &[1; 4]).wait()?;
                team.barrier().wait()
            },
            ["2 x u8 to rank 0", "1 x u8 from it"],
        ),
        (
            |team, is_odd| {
                let stream = new_stream(team);
                let barrier = || team.barrier().start_on(&stream);
                let graph =
                    if is_odd { Some(capture(&stream, barrier)?) } else { barrier().map(|()| None)? };
                graph.iter().try_for_each(|graph| graph.launch())?;
                stream.synchronize()?;
                team.status()
            },
            ["in a graph", "on the GPU)"],
        ),
    ];
    run(4, |_| {
        let world = team();
        for (call, shown) in CASES {
            let team = world.split(0, 0).unwrap();
            let error = call(&team, team.rank() == 2).unwrap_err();
            assert!(matches!(error, Error::Mismatch { ranks, .. } if ranks.contains(&2)), "{error}");
            assert!(shown.iter().all(|part| error.to_string().contains(part)), "{error}");
            assert!(matches!((team.barrier().wait(), team.status()), (Err(Error::Mismatch { .. }), Err(_))));
        }
    })
}

/// On a DGX-1 one is a kernel, and the other is not.
fn ranks_that_capture_different_calls_are_shown_both() {
    run(8, |_| {
        let team = team();
        let (stream, region) = (new_stream(&team), region(&team, 64));
        let call = if team.rank() == 0 {
            team.all_to_all(region.as_slice())
        } else {
            team.all_gather(region.as_slice())
        };
        let launch = capture(&stream, || call.start_on(&stream))
            .and_then(|graph| Ok(graph.launch().and_then(|()| stream.synchronize())?));
        let text = launch.and_then(|()| team.status()).unwrap_err().to_string();
        assert!(text.contains("all_to_all") && text.contains("all_gather"), "{text}");
    })
}

fn region(team: &Team, len: usize) -> Region<DeviceBuffer<u8>> {
    team.worker().register(team.context().alloc(len).unwrap(), Rights::NONE).unwrap()
}

/// Only ranks 0 and 7 disagree, so the others' first call may succeed.
fn a_failed_call_s_output_is_not_passed_on() {
    run(8, |_| {
        let team = team();
        let (stream, input, output) = (new_stream(&team), region(&team, 16), region(&team, 16));
        let mut sends = [1; 8];
        sends[0] += usize::from(team.rank() == 7);
        std::thread::sleep(Duration::from_millis(if team.rank() == 3 { 300 } else { 0 }));
        team.barrier().start_on(&stream).unwrap();
        let exchange = team.all_to_all_v((input.as_slice(), output.as_slice()), &sends, &[1; 8]);
        let sum = || team.all_reduce(output.as_slice(), Sum).data_type(DataType::U8).start_on(&stream);
        let queued = exchange.start_on(&stream).and_then(|()| sum());
        stream.synchronize().unwrap();
        refused(queued.and(team.status()), "the ranks disagree");
    })
}

fn a_waker_may_use_the_team_or_panic() {
    struct Calls<F>(F);
    impl<F: Fn()> Wake for Calls<F> {
        fn wake(self: Arc<Self>) {
            self.0()
        }
    }
    run(2, |_| {
        let world = team();
        let (team, mut borrowed) = (Arc::new(world.split(0, 0).unwrap()), vec![world.rank() as u8; 100_000]);
        let pause = || std::thread::sleep(Duration::from_millis(300));
        if team.rank() == 1 {
            pause();
            team.barrier().wait().unwrap();
            world.barrier().wait().unwrap();
            return refused(
                team.broadcast(&mut borrowed, 1).wait().and_then(|_| team.barrier().wait()),
                "panicked",
            );
        }
        let (mut first, shared) = (team.barrier().start(), team.clone());
        let waker = Waker::from(Arc::new(Calls(move || {
            shared.status().map(|()| panic!("in a waker")).unwrap_or(())
        })));
        assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
        assert!(catch_unwind(AssertUnwindSafe(|| drop(team.broadcast(&mut borrowed, 1).wait()))).is_err());
        world.barrier().wait().unwrap();
        pause();
        assert!(first.wait().is_ok() && borrowed == [0; 100_000]);
    })
}

fn a_scope_that_ends_early_fails_the_team_and_gets_its_memory() {
    run(2, |_| {
        let (world, mut numbers) = (team(), vec![1u8; 1 << 20]);
        let team = world.split(0, 0).unwrap();
        if team.rank() == 0 {
            gpulane::scope(|scope| std::mem::forget(team.broadcast(scope.lend_mut(&mut numbers), 1).start()));
        }
        world.barrier().wait().unwrap();
        refused(team.broadcast(vec![2u8; 1 << 20], 1).wait(), "a scope ended");
        assert!(numbers == vec![1; 1 << 20]);
    })
}

/// The free waits for the stream, and blocks the launches that the stream waits for.
fn a_free_behind_a_waiting_stream_ends_in_an_error() {
    run(2, |_| {
        let team = team();
        let (stream, mut numbers) = (new_stream(&team), team.context().alloc::<f32>(100).unwrap());
        team.context().cuda().unwrap().bind_to_thread().unwrap();
        // SAFETY: the memory is never used.
        let memory = unsafe { gpulane::cudarc::driver::result::malloc_sync(8) }.unwrap();
        std::thread::sleep(Duration::from_millis(300 * team.rank() as u64));
        team.all_reduce(&mut numbers, Sum).start_on(&stream).unwrap();
        if team.rank() == 0 {
            // SAFETY: it was allocated above.
            unsafe { gpulane::cudarc::driver::result::free_sync(memory) }.unwrap();
        }
        stream.synchronize().unwrap();
        assert!(matches!(team.status(), Err(Error::Timeout)));
    })
}

fn a_region_that_a_graph_uses_comes_back_and_fails_the_team() {
    run(2, |_| {
        let team = team();
        let stream = new_stream(&team);
        let region = team.worker().register(team.context().alloc::<u8>(64).unwrap(), Rights::NONE).unwrap();
        let graph = capture(&stream, || team.all_gather(region.as_slice()).start_on(&stream)).unwrap();
        let mut buffer = region.deregister().wait().unwrap();
        stream.memcpy_htod(&[team.rank() as u8; 64], &mut buffer).unwrap();
        graph.launch().and_then(|()| stream.synchronize()).unwrap();
        refused(team.status(), "deregistered");
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [team.rank() as u8; 64]);
    })
}
