//! Collectives as programs use them: with their own buffers, streams, graphs, threads and tasks.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulane::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
use gpulane::cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use gpulane::cudarc::driver::sys::cuLaunchHostFunc;
use gpulane::cudarc::driver::{CudaStream, LaunchConfig};
use gpulane::{DataType, ReduceOp::Sum, Rights, StreamGroup, Team};
use gpulane_testkit::Test;

use crate::cases::capture;
use crate::{PATIENCE, everywhere, named, new_stream, run, team};

pub fn tests() -> Vec<Test> {
    let bodies = named!("programs":
        a_trainer_queues_its_steps_on_cudarc_s_slices,
        a_graph_is_replayed_between_other_calls_and_outlives_its_team,
        a_region_comes_back_after_its_graph_s_last_launch,
        a_capture_holds_no_stream_that_has_yet_to_see_its_release,
        requests_overlap_and_may_be_awaited_or_dropped,
        rows_and_columns_work_at_once,
        teams_are_made_while_a_stream_waits,
        the_users_messages_never_meet_a_collective_s,
        a_barrier_waits_for_the_last_rank,
        a_rank_may_exit_as_soon_as_its_part_is_done,
    );
    let with_queues = |test: Test| test.env("CUDA_DEVICE_MAX_CONNECTIONS", "8");
    let tests = bodies.into_iter().flat_map(|(name, body)| everywhere(name, body)).map(with_queues);
    let copies = named!("programs":
        a_result_is_read_at_once_on_the_default_stream,
        a_result_is_read_at_once_on_another_stream,
        the_next_batch_is_uploaded_at_once,
    );
    let staged =
        |(name, body)| Test::any_gpu(format!("without_cuda_ipc::{name}"), body).env("GPULANE_LANES", "shm");
    tests
        .chain(copies.into_iter().flat_map(|(name, body)| everywhere(name, body)))
        .chain(copies.map(staged))
        .chain([Test::real_gpu(
            "one_gpu::programs::a_late_rank_s_kernel_finds_room",
            a_late_rank_s_kernel_finds_room,
        )])
        .collect()
}

/// It takes a whole multiprocessor, as a matrix product may, while the other ranks wait. That matters under MPS.
fn a_late_rank_s_kernel_finds_room() {
    const PTX: &str = ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry greedy() { ret; }";
    run(4, |_| {
        let team = team();
        let (cuda, stream) = (team.context().cuda().unwrap(), new_stream(&team));
        let most = cuda.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN).unwrap();
        let kernel = cuda.load_module(PTX.into()).unwrap().load_function("greedy").unwrap();
        kernel.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most).unwrap();
        let mut numbers = stream.clone_htod(&vec![1u32; 4 << 20]).unwrap();
        team.barrier().wait().unwrap();
        if team.rank() == 0 {
            std::thread::sleep(Duration::from_millis(300));
            let shape =
                LaunchConfig { grid_dim: (1, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: most as u32 };
            // SAFETY: it has no parameters, and does nothing.
            unsafe { stream.launch_builder(&kernel).launch(shape) }.unwrap();
        }
        team.all_reduce(&mut numbers, Sum).start_on(&stream).unwrap();
        stream.synchronize().unwrap();
        team.status().unwrap();
        assert!(stream.clone_dtoh(&numbers).unwrap() == vec![4; 4 << 20]);
    })
}

/// The early ranks are inside a copy of pageable memory before their first transfer needs anything of the driver.
fn copy_at_once(team: &Team, stream: &Arc<CudaStream>, uploads: bool) {
    let (batch, mut input) = (vec![7u8; 8 << 20], stream.alloc_zeros::<u8>(8 << 20).unwrap());
    for (late, count) in [50, 20_000, 3 << 20].into_iter().enumerate() {
        let mut numbers = stream.clone_htod(&vec![team.rank() as u32 + 1; count]).unwrap();
        team.barrier().wait().unwrap();
        std::thread::sleep(Duration::from_millis(if team.rank() == late { 100 } else { 0 }));
        team.all_reduce(&mut numbers, Sum).start_on(stream).unwrap();
        if uploads {
            stream.memcpy_htod(&batch, &mut input).unwrap();
        }
        let sums = stream.clone_dtoh(&numbers).unwrap();
        team.status().unwrap();
        assert!(sums == vec![6; count]);
    }
}

fn a_result_is_read_at_once_on_the_default_stream() {
    run(3, |_| {
        let team = team();
        copy_at_once(&team, &team.context().cuda().unwrap().default_stream(), false)
    })
}

fn a_result_is_read_at_once_on_another_stream() {
    run(3, |_| {
        let team = team();
        copy_at_once(&team, &new_stream(&team), false)
    })
}

fn the_next_batch_is_uploaded_at_once() {
    run(3, |_| {
        let team = team();
        copy_at_once(&team, &new_stream(&team), true)
    })
}

fn a_trainer_queues_its_steps_on_cudarc_s_slices() {
    run(3, |_| {
        let team = team();
        let (stream, other) = (new_stream(&team), new_stream(&team));
        let mut weights = other.clone_htod(&vec![team.rank() as u32 + 1; 3000]).unwrap();
        let mut shard = stream.alloc_zeros::<u32>(1000).unwrap();
        team.broadcast(&mut weights, 1).start_on(&stream).unwrap();
        for _ in 0..100 {
            team.reduce_scatter((&weights, &mut shard), Sum).start_on(&stream).unwrap();
            team.all_gather((&shard, &mut weights)).start_on(&stream).unwrap();
        }
        team.all_reduce(&mut weights.slice_mut(1..2), Sum).start_on(&stream).unwrap();
        // cudarc has the other stream follow.
        let copy = other.clone_dtod(&weights).unwrap();
        other.synchronize().unwrap();
        team.status().unwrap();
        let expected = (0..3000).map(|index| 3u32.wrapping_pow(100 + u32::from(index == 1)).wrapping_mul(2));
        assert!(other.clone_dtoh(&copy).unwrap().into_iter().eq(expected));
    })
}

fn a_graph_is_replayed_between_other_calls_and_outlives_its_team() {
    run(3, |_| {
        let team = team();
        let stream = new_stream(&team);
        let region = team.worker().register(stream.clone_htod(&[1u64; 500]).unwrap(), Rights::NONE).unwrap();
        let triple = || team.all_reduce(region.as_slice(), Sum).data_type(DataType::U64).start_on(&stream);
        let graph = capture(&stream, || triple().and_then(|()| team.barrier().start_on(&stream))).unwrap();
        for step in 0..20 {
            graph.launch().unwrap();
            assert_eq!(team.all_reduce(vec![step], Sum).wait().unwrap(), [3 * step]);
            triple().unwrap();
        }
        drop(team);
        graph.launch().and_then(|()| stream.synchronize()).unwrap();
        drop(graph);
        assert_eq!(
            stream.clone_dtoh(&region.deregister().wait().unwrap()).unwrap(),
            [3u64.wrapping_pow(41); 500]
        );
    })
}

fn a_region_comes_back_after_its_graph_s_last_launch() {
    run(2, |_| {
        let team = team();
        let stream = new_stream(&team);
        let region = team.worker().register(stream.clone_htod(&[1u8; 9]).unwrap(), Rights::NONE).unwrap();
        let graph = capture(&stream, || {
            team.all_reduce(region.as_slice(), Sum).data_type(DataType::U8).start_on(&stream)
        })
        .unwrap();
        std::thread::sleep(Duration::from_millis(500 * team.rank() as u64));
        graph.launch().unwrap();
        drop(graph);
        assert_eq!(stream.clone_dtoh(&region.deregister().wait().unwrap()).unwrap(), [2; 9]);
        team.barrier().wait().unwrap();
    })
}

/// The captured wait takes over the word that released the group.
fn a_capture_holds_no_stream_that_has_yet_to_see_its_release() {
    extern "C" fn nap(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(300));
    }
    run(2, |_| {
        let team = team();
        let (busy, stream) = (new_stream(&team), new_stream(&team));
        let region = team.worker().register(stream.clone_htod(&[1u8; 9]).unwrap(), Rights::NONE).unwrap();
        let sum = || team.all_reduce(region.as_slice(), Sum).data_type(DataType::U8).start_on(&stream);
        let (peer, mut unsent) = (team.peer(1 - team.rank()).unwrap(), busy.alloc_zeros::<u8>(9).unwrap());
        sum().and_then(|()| Ok(stream.synchronize()?)).unwrap();
        // SAFETY: the function takes no data, and calls no CUDA.
        unsafe { cuLaunchHostFunc(busy.cu_stream(), Some(nap), std::ptr::null_mut()) }.result().unwrap();
        let mut group = StreamGroup::new(&busy).recv(peer, 1, &mut unsent).commit().unwrap();
        group.cancel();
        group.wait().unwrap_err();
        let (end, start) = (busy.record_event(None).unwrap(), Instant::now());
        let graph = capture(&stream, sum).unwrap();
        while !end.is_complete() {
            assert!(start.elapsed() < PATIENCE, "the stream is held again");
            std::thread::sleep(Duration::from_millis(1));
        }
        graph.launch().unwrap();
        assert_eq!(stream.clone_dtoh(&region.view()).unwrap(), [4; 9]);
    })
}

fn requests_overlap_and_may_be_awaited_or_dropped() {
    run(3, |_| {
        let team = team();
        let stream = new_stream(&team);
        let start =
            |value: i32| team.all_reduce(stream.clone_htod(&vec![value; 10_000]).unwrap(), Sum).start();
        let (first, dropped, mut last) = (start(1), start(2), start(3));
        drop((dropped, team.all_reduce(vec![1u8; 100_000], Sum).start()));
        let on_host = team.all_gather((vec![team.rank()], vec![0usize; 3]));
        assert_eq!(pollster::block_on(on_host.into_future()).unwrap().1, [0, 1, 2]);
        let awaited = pollster::block_on(start(4)).unwrap();
        drop(team);
        while !last.test() {}
        let results = [first.wait().unwrap(), last.wait().unwrap(), awaited];
        assert_eq!(results.map(|sums| stream.clone_dtoh(&sums).unwrap()[9999]), [3, 9, 12]);
    })
}

fn rows_and_columns_work_at_once() {
    run(6, |_| {
        let team = team();
        let (row, column) = (team.rank() / 3, team.rank() % 3);
        let teams = [team.split(row as u64, 0).unwrap(), team.split(column as u64, -(row as i64)).unwrap()];
        assert_eq!(
            (teams[0].job_ranks(), teams[0].rank()),
            (&[3 * row, 3 * row + 1, 3 * row + 2][..], column)
        );
        assert_eq!((teams[1].job_ranks(), teams[1].rank()), (&[column + 3, column][..], 1 - row));
        assert_eq!(teams[1].address(0).unwrap().worker(), team.address(column + 3).unwrap().worker());
        let work = |part: &gpulane::Team| {
            let stream = new_stream(part);
            let mut own = part.context().alloc::<u64>(1).unwrap();
            for step in 0..30 {
                stream.memcpy_htod(&[team.rank() as u64 * step], &mut own).unwrap();
                own = part.all_reduce(own, Sum).wait().unwrap();
                assert_eq!(
                    stream.clone_dtoh(&own).unwrap(),
                    [part.job_ranks().iter().sum::<usize>() as u64 * step]
                );
            }
        };
        std::thread::scope(|threads| teams.iter().for_each(|part| drop(threads.spawn(|| work(part)))));
    })
}

/// Making a stream for each would wait for the whole GPU.
fn teams_are_made_while_a_stream_waits() {
    run(2, |_| {
        let team = team();
        let (peer, stream) = (team.peer(1 - team.rank()).unwrap(), new_stream(&team));
        let mut last = team.context().alloc::<u8>(1).unwrap();
        let group = StreamGroup::new(&stream).recv(peer, 1, &mut last).timeout(PATIENCE).commit().unwrap();
        let parts = Vec::from_iter((0..12).map(|_| team.split(0, 0).unwrap()));
        peer.send(1, vec![7u8]).wait().unwrap();
        group.wait().unwrap();
        for part in parts {
            last = part.all_reduce(last, gpulane::ReduceOp::Max).wait().unwrap();
        }
        assert_eq!(stream.clone_dtoh(&last).unwrap(), [7]);
    })
}

fn the_users_messages_never_meet_a_collective_s() {
    run(3, |_| {
        let team = team();
        let anything = team.worker().recv(gpulane::TagFilter::ANY, vec![0usize]);
        assert_eq!(team.all_to_all(vec![team.rank(); 3]).wait().unwrap(), [0, 1, 2]);
        team.peer((team.rank() + 1) % 3).unwrap().send(7, vec![team.rank()]).wait().unwrap();
        assert_eq!(anything.wait().unwrap().0, [(team.rank() + 2) % 3]);
        assert!(team.peer(3).unwrap_err().to_string().contains("no rank 3"));
        team.barrier().wait().unwrap();
    })
}

fn a_barrier_waits_for_the_last_rank() {
    let mut ranks = crate::spawn(5, |parent| {
        let team = team();
        let stream = new_stream(&team);
        let mut started = None;
        if team.rank() != 3 {
            team.barrier().start_on(&stream).unwrap();
            let mut pending = team.barrier().start();
            let end = stream.record_event(None).unwrap();
            assert!(!pending.test_for(Duration::from_millis(100)) && !end.is_complete());
            started = Some(pending);
        }
        parent.send(&());
        parent.barrier();
        let start = || team.barrier().start_on(&stream).map(|()| team.barrier().start()).unwrap();
        started.unwrap_or_else(start).wait().unwrap();
        stream.synchronize().unwrap();
        team.status().unwrap();
    });
    ranks.iter_mut().for_each(|rank| rank.recv::<()>());
    ranks.iter_mut().for_each(|rank| rank.barrier());
}

fn a_rank_may_exit_as_soon_as_its_part_is_done() {
    run(6, |_| {
        let team = team();
        let stream = new_stream(&team);
        let numbers = team.reduce(stream.clone_htod(&vec![1u32; 1 << 20]).unwrap(), Sum, 5).wait().unwrap();
        assert_eq!(stream.clone_dtoh(&numbers).unwrap()[77], if team.rank() == 5 { 6 } else { 1 });
        let all = team.gather((vec![team.rank() as u8; 1 << 20], vec![0u8; 6 << 20]), 0).wait().unwrap().1;
        assert_eq!(all[5 << 20], if team.rank() == 0 { 5 } else { 0 });
        std::process::exit(0)
    })
}
