//! `--managed` and `--memory-limit`.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpulane::cudarc::driver::sys::{self, CUresult};
use gpulane_testkit::{Channel, Test, sim_control};

use crate::cuda::*;
use crate::fixtures::{WAYS, client, gpulane_run, stdout, under};

const MIB: usize = 1 << 20;
const LIMITED: &[&str] = &["--managed", "--memory-limit", "64MiB"];

pub fn tests() -> Vec<Test> {
    let limited = |name: &str, body| Test::any_gpu(format!("managed::{name}"), under(LIMITED, body));
    let mut tests = vec![
        Test::simulated("managed::exceeds_the_card", "dgx1-v100", under(&["--managed"], exceeds_the_card)),
        Test::simulated(
            "managed::without_it_the_card_is_the_limit",
            "dgx1-v100",
            under(&["--memory-limit", "1TiB"], |_| {
                start();
                assert_eq!(try_allocate(20 << 30), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
                assert_eq!(free_and_total().1, 16 << 30);
            }),
        ),
        Test::simulated(
            "managed::blocks_stay_with_their_gpu",
            "pcie-4",
            under(LIMITED, blocks_stay_with_their_gpu),
        ),
        Test::simulated(
            "managed::a_block_is_not_reused_on_a_failed_query",
            "h100-1",
            under(LIMITED, a_block_is_not_reused_on_a_failed_query),
        ),
        Test::any_gpu("managed::the_limit_holds_without_it", under(&LIMITED[1..], the_limit_holds)),
        limited("the_limit_holds", the_limit_holds),
        limited("a_loop_reuses_its_block", a_loop_reuses_its_block),
        limited("a_free_waits_for_earlier_work", a_free_waits_for_earlier_work),
        limited("at_the_limit_one_stream_waits_for_another", at_the_limit_one_stream_waits_for_another),
        limited("a_pool_counts_what_it_was_asked_for", a_pool_counts_what_it_was_asked_for),
        limited("a_second_free_is_refused", a_second_free_is_refused),
        limited("a_reset_gives_everything_back", a_reset_gives_everything_back),
        limited("a_capture_is_not_spoilt", a_capture_is_not_spoilt),
        limited("threads_never_share_a_block", threads_never_share_a_block),
    ];
    for way in WAYS {
        tests.push(Test::any_gpu(format!("managed::catches_every_call_through_{way}"), move || {
            catches_every_call(way)
        }));
        tests.push(Test::simulated(
            format!("managed::leaves_the_old_abi_through_{way}"),
            "h100-1",
            move || {
                assert_eq!(stdout(&mut gpulane_run(LIMITED, &[&client(way), way, "old-abi"])), "201 7\n");
            },
        ));
    }
    tests
}

fn catches_every_call(way: &str) {
    let client = client(way);
    let expected = |kind: &str| format!("{kind} ").repeat(4) + "15 of 64 MiB\n0 of 64 MiB\n";
    for calls in ["allocate", "per-thread"] {
        assert_eq!(stdout(&mut gpulane_run(LIMITED, &[&client, way, calls])), expected("managed"));
    }
    assert_eq!(stdout(&mut gpulane_run(&LIMITED[1..], &[&client, way, "allocate"])), expected("device"));
}

fn exceeds_the_card(_: &mut Channel) {
    start();
    let (stream, bytes) = (new_stream(), 12 << 30);
    assert_eq!(free_and_total().1, 16 << 30);
    let ends =
        [try_allocate(bytes).unwrap(), allocate_in(stream, bytes)].map(|block| block + bytes as u64 - 1);
    assert_eq!(free_and_total(), (0, 16 << 30), "memory that is not on the card counts too");
    cu!(cuMemsetD8Async(ends[0], 1, 1, stream));
    cu!(cuMemsetD8Async(ends[1], 2, 1, stream));
    assert_eq!(ends.map(|end| byte_at(end, stream)), [1, 2]);
}

fn blocks_stay_with_their_gpu(_: &mut Channel) {
    start_on(1);
    let of_second = new_stream();
    start();
    let block = allocate_in(of_second, MIB);
    cu!(cuMemFreeAsync(block, new_stream()));
    assert_ne!(try_allocate(MIB), Ok(block));
    assert_eq!(allocate_in(of_second, MIB), block);
}

fn the_limit_holds(_: &mut Channel) {
    start();
    let stream = new_stream();
    let (first, second) = (try_allocate(40 * MIB).unwrap(), allocate_in(stream, 24 * MIB));
    assert_eq!(free_and_total(), (0, 64 * MIB));
    assert_eq!(try_allocate(1), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    assert_eq!(try_allocate(usize::MAX), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    assert_eq!(try_cu!(cuMemAllocManaged(&mut 0, MIB, 1)), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));

    let first_id = buffer_id(first);
    cu!(cuMemFree_v2(first));
    cu!(cuMemFreeAsync(second, stream));
    assert_eq!(free_and_total(), (64 * MIB, 64 * MIB));
    try_allocate(64 * MIB).unwrap();
    assert_ne!(buffer_id(first), first_id, "kept blocks count against the limit too");
}

fn a_loop_reuses_its_block(_: &mut Channel) {
    start();
    let stream = new_stream();
    let first = allocate_in(stream, MIB);
    let id = buffer_id(first);
    hold(stream);
    for round in 0..100 {
        cu!(cuMemFreeAsync(first, stream));
        assert_eq!((allocate_in(stream, MIB - round * 8), buffer_id(first)), (first, id));
    }
    OPEN.store(true, Ordering::SeqCst);
    cu!(cuMemFreeAsync(first, stream));
    cu!(cuStreamSynchronize(stream));

    let mut pool = null_mut();
    cu!(cuDeviceGetDefaultMemPool(&mut pool, 0));
    cu!(cuMemPoolTrimTo(pool, 0));
    assert_eq!(buffer_id(first), None);
}

fn a_free_waits_for_earlier_work(_: &mut Channel) {
    start();
    let (held, other) = (new_stream(), new_stream());
    let (block, spare) = (allocate_in(held, MIB), allocate_in(other, MIB));
    cu!(cuMemsetD8Async(block, 1, MIB, held));
    hold(held);
    cu!(cuMemsetD8Async(block, 2, MIB, held));
    cu!(cuMemFreeAsync(block, held));
    cu!(cuMemFreeAsync(spare, other));
    assert_eq!(allocate_in(other, MIB), spare, "the older block is still to be written");
    assert_eq!(try_cu!(cuStreamQuery(held)), Err(CUresult::CUDA_ERROR_NOT_READY));

    OPEN.store(true, Ordering::SeqCst);
    cu!(cuStreamSynchronize(held));
    assert_eq!(allocate_in(other, MIB), block);
}

fn at_the_limit_one_stream_waits_for_another(_: &mut Channel) {
    start();
    let (held, other) = (new_stream(), new_stream());
    let block = allocate_in(held, 48 * MIB);
    hold(held);
    cu!(cuMemsetD8Async(block, 1, 1, held));
    cu!(cuMemFreeAsync(block, held));
    assert_eq!(allocate_in(other, 48 * MIB), block);
    cu!(cuMemsetD8Async(block, 2, 1, other));
    std::thread::sleep(Duration::from_millis(100));

    OPEN.store(true, Ordering::SeqCst);
    cu!(cuCtxSynchronize());
    assert_eq!(byte_at(block, other), 2);
}

fn a_pool_counts_what_it_was_asked_for(_: &mut Channel) {
    use sys::CUmemPool_attribute::{CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH};
    start();
    let (stream, mut pool) = (new_stream(), null_mut());
    cu!(cuDeviceGetDefaultMemPool(&mut pool, 0));
    let used_and_peak = || {
        [CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH].map(|attribute| {
            let mut bytes = 0usize;
            cu!(cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()));
            bytes
        })
    };
    try_allocate(8 * MIB).unwrap();
    let (first, _second) = (allocate_in(stream, 2 * MIB), allocate_in(stream, MIB));
    cu!(cuMemFreeAsync(first, stream));
    assert_eq!(used_and_peak(), [MIB, 3 * MIB]);
    cu!(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, std::ptr::from_mut(&mut 0u64).cast()));
    assert_eq!(used_and_peak(), [MIB, MIB]);
}

fn a_block_is_not_reused_on_a_failed_query(_: &mut Channel) {
    const CAPTURE_UNSUPPORTED: u32 = 900;
    start();
    let held = new_stream();
    let block = allocate_in(held, MIB);
    hold(held);
    cu!(cuMemFreeAsync(block, held));
    sim_control::fail_every_call("cuEventQuery", CAPTURE_UNSUPPORTED);
    assert_ne!(try_allocate(MIB).unwrap(), block);
    OPEN.store(true, Ordering::SeqCst);
}

fn a_second_free_is_refused(_: &mut Channel) {
    start();
    let block = try_allocate(MIB).unwrap();
    cu!(cuMemFree_v2(block));
    assert_eq!(try_cu!(cuMemFree_v2(block)), Err(CUresult::CUDA_ERROR_INVALID_VALUE));
    assert_eq!(try_allocate(0), Err(CUresult::CUDA_ERROR_INVALID_VALUE));
}

fn a_reset_gives_everything_back(_: &mut Channel) {
    for _ in 0..2 {
        start();
        let stream = new_stream();
        try_allocate(40 * MIB).unwrap();
        let block = allocate_in(stream, 16 * MIB);
        cu!(cuMemsetD8Async(block, 7, 1, stream));
        assert_eq!(byte_at(block, stream), 7);
        cu!(cuMemFreeAsync(block, stream));
        cu!(cuDevicePrimaryCtxReset_v2(0));
    }
}

fn a_capture_is_not_spoilt(_: &mut Channel) {
    start();
    let (captured, other) = (new_stream(), new_stream());
    let outside = allocate_in(other, MIB);
    cu!(cuStreamBeginCapture_v2(captured, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL));
    cu!(cuMemFreeAsync(allocate_in(other, 2 * MIB), other));
    assert_eq!(try_cu!(cuMemFreeAsync(outside, captured)), Err(CUresult::CUDA_ERROR_INVALID_VALUE));
    cu!(cuStreamEndCapture(captured, &mut null_mut()));
    cu!(cuMemFreeAsync(outside, other));
    assert_eq!(free_and_total().0, 64 * MIB);
}

fn threads_never_share_a_block(_: &mut Channel) {
    std::thread::scope(|scope| {
        for mark in 1..=4 {
            scope.spawn(move || {
                start();
                let stream = new_stream();
                for round in 0..100 {
                    let block = allocate_in(stream, (1 + round % 3) * 4 * MIB);
                    cu!(cuMemsetD8Async(block, mark, 1, stream));
                    assert_eq!(byte_at(block, stream), mark);
                    cu!(cuMemsetD8Async(block, 0, 1, stream));
                    cu!(cuMemFreeAsync(block, stream));
                }
            });
        }
    });
    start();
    assert_eq!(free_and_total().0, 64 * MIB);
}
