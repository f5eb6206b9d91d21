//! Programs that allocate a buffer for each message.

use std::time::Duration;

use gpulane::cudarc::driver::DevicePtr;
use gpulane::topology::Protocol;
use gpulane::{Context, DeviceBuffer, MemoryKind};
use gpulane_testkit::Test;

use crate::support::raw::{self, CUpointer_attribute, MIB};
use crate::support::{Kernels, Side, Way, assert_same, eventually, pattern};

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        memory_is_not_reused_under_a_kernel_that_nothing_tracks,
        without_arenas_each_buffer_is_its_own_allocation,
        threads_get_separate_zeros,
    );
    tests.extend(tests!(simulated "h100-1": what_is_kept_is_bounded_and_can_be_trimmed, an_allocation_gets_what_was_kept, a_full_gpu_reuses_dropped_buffers));
    tests.push(Way::IPC.test("arenas::new_buffers_are_zeros_and_need_no_new_mapping", new_buffers));
    tests
}

fn address(buffer: &DeviceBuffer<u8>) -> u64 {
    buffer.device_ptr(buffer.stream()).0
}

fn new_buffers(side: &Side) {
    const ROUNDS: usize = 600;
    let stream = side.context.cuda().unwrap().default_stream();
    for round in 0..ROUNDS {
        let (len, (ours, theirs)) = (1 + round * 7919 % 60_000, side.seeds(round));
        let [mut source, sink] = [len, len + 100].map(|len| side.context.alloc::<u8>(len).unwrap());
        stream.memcpy_htod(&pattern(len, ours), &mut source).unwrap();
        let send = side.peer.send(1, source);
        let (sink, message) = side.peer.recv(1, sink).wait().unwrap();
        assert_same(
            &stream.clone_dtoh(&sink).unwrap(),
            &[pattern(len, theirs), vec![0; 100]].concat(),
            round,
        );
        assert_eq!(message.protocol(), Protocol::ZeroCopy);
        // This leaves the mapping to the buffer's neighbours.
        side.worker.unmap(send.wait().unwrap()).wait().unwrap();
    }
    assert!(side.peer.counters().mappings_opened < 12, "{:?}", side.peer.counters());
}

/// A program may rely on a free to wait for its kernels, as `cuMemFree` does.
fn memory_is_not_reused_under_a_kernel_that_nothing_tracks() {
    let context = Context::builder().arena_limit(4 * MIB).open(0).unwrap();
    // SAFETY: the test orders its streams itself.
    unsafe { context.cuda().unwrap().disable_event_tracking() };
    let (gpu, stream) = (Kernels::load(&context), context.cuda().unwrap().default_stream());
    let mut buffer = context.alloc::<u8>(MIB).unwrap();
    let first = address(&buffer);
    stream.synchronize().unwrap();
    gpu.fill(&mut buffer.as_view_mut(), 1, Duration::from_millis(200));
    drop(buffer);
    let mut reused = None;
    eventually("the memory was reused", || {
        reused = Some(context.alloc::<u8>(MIB).unwrap()).filter(|buffer| address(buffer) == first);
        reused.is_some()
    });
    gpu.stream.synchronize().unwrap();
    assert_same(&stream.clone_dtoh(&reused.unwrap()).unwrap(), &vec![0; MIB], "the new buffer");
}

fn without_arenas_each_buffer_is_its_own_allocation() {
    let id = |buffer: &DeviceBuffer<u8>| {
        raw::attribute(address(buffer), CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID)
    };
    for (limit, shares) in [(256 * MIB, true), (0, false)] {
        let context = Context::builder().arena_limit(limit).open(0).unwrap();
        let [first, second] = [(); 2].map(|()| context.alloc::<u8>(100).unwrap());
        assert_eq!(id(&first) == id(&second), shares);
        assert!([&first, &second].iter().all(|buffer| address(buffer).is_multiple_of(256)));
    }
}

fn threads_get_separate_zeros() {
    let context = &Context::builder().arena_limit(8 * MIB).open(0).unwrap();
    let churn = |thread: u64| {
        let (stream, mut kept) = (context.cuda().unwrap().new_stream().unwrap(), Vec::new());
        for round in 0..200 {
            let data =
                pattern(1 + (round * 104_729 + thread as usize) % 200_000, thread * 1000 + round as u64);
            let mut buffer = context.alloc_on::<u8>(&stream, MemoryKind::Cuda, data.len()).unwrap();
            assert!(stream.clone_dtoh(&buffer).unwrap().iter().all(|&byte| byte == 0));
            stream.memcpy_htod(&data, &mut buffer).unwrap();
            kept.push((buffer, data));
            if kept.len() > 4 {
                let (buffer, data) = kept.swap_remove(round % 4);
                assert_same(&stream.clone_dtoh(&buffer).unwrap(), &data, (thread, round));
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || churn(thread)))));
}

fn what_is_kept_is_bounded_and_can_be_trimmed() {
    let context = Context::builder().arena_limit(16 * MIB).open(0).unwrap();
    context.cuda().unwrap().bind_to_thread().unwrap();
    let before = raw::free_memory();
    drop(Vec::from_iter((0..100).map(|_| context.alloc::<u8>(MIB).unwrap())));
    eventually("the rest went back", || before - raw::free_memory() <= 16 * MIB);
    drop(context.alloc::<u8>(MIB).unwrap());
    assert!(raw::free_memory() < before);
    context.trim().unwrap();
    assert_eq!(raw::free_memory(), before);
}

fn an_allocation_gets_what_was_kept() {
    let context = Context::open(0).unwrap();
    context.cuda().unwrap().bind_to_thread().unwrap();
    raw::allocate(raw::free_memory() - 150 * MIB);
    for kind in [MemoryKind::Cuda, MemoryKind::CudaVmm, MemoryKind::CudaAsync] {
        drop(context.alloc::<u8>(8 * MIB).unwrap());
        assert!(raw::free_memory() < 100 * MIB);
        drop(context.alloc_kind::<u8>(kind, 140 * MIB).unwrap());
        context.trim().unwrap();
    }
    // With no room for an arena, a small buffer still fits.
    raw::allocate(raw::free_memory() - 4 * MIB);
    context.alloc::<u8>(MIB).unwrap();
}

fn a_full_gpu_reuses_dropped_buffers() {
    let context = Context::open(0).unwrap();
    context.cuda().unwrap().bind_to_thread().unwrap();
    let mut buffers = Vec::from_iter((0..16).map(|_| context.alloc::<u8>(2 * MIB).unwrap()));
    raw::allocate(raw::free_memory());
    buffers.extend(std::iter::from_fn(|| context.alloc::<u8>(2 * MIB).ok()));
    for _ in 0..3 {
        let dropped = buffers.extract_if(.., |buffer| address(buffer) >> 21 & 1 == 0).count();
        assert!(dropped >= 8);
        buffers.extend((0..dropped).map(|_| context.alloc::<u8>(2 * MIB).unwrap()));
    }
}
