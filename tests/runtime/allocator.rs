//! The allocator's buffers, another library's, and the import cache.

use std::time::Duration;

use gpulane::cudarc::driver::{DevicePtr, PushKernelArg};
use gpulane::topology::Protocol;
use gpulane::{Context, MemoryKind, RawBuffer, RawHostBuffer};
use gpulane_testkit::{Test, is_simulated, sim_control};

use crate::support::raw::{self, MIB};
use crate::support::{GRID, Kernels, Kind, Side, Way, assert_same, eventually, pattern};

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        buffers_work_in_launches_and_copies,
        pool_buffers_come_and_go_in_stream_order,
        raw_pointers_are_recognised,
        raw_host_memory_needs_no_driver_and_comes_back,
    );
    tests.push(
        Way::IPC
            .test("the_import_cache_is_bounded", the_import_cache_is_bounded)
            .env("GPULANE_IMPORT_CACHE", "4")
            .env("GPULANE_ARENA_LIMIT", "0"),
    );
    tests.push(
        Way::IPC
            .test("live_regions_stay_mapped", live_regions_stay_mapped)
            .env("GPULANE_IMPORT_CACHE", "4")
            .env("GPULANE_ARENA_LIMIT", "0"),
    );
    tests
}

fn buffers_work_in_launches_and_copies() {
    let context = Context::open(0).unwrap();
    let (gpu, other) = (Kernels::load(&context), context.cuda().unwrap().new_stream().unwrap());
    for kind in [MemoryKind::Cuda, MemoryKind::CudaAsync, MemoryKind::CudaVmm] {
        let [mut first, mut second] = [(); 2].map(|()| context.alloc_kind::<u32>(kind, 5).unwrap());
        assert_eq!((first.kind(), other.clone_dtoh(&first).unwrap()), (kind, vec![0; 5]));
        // The streams alternate, so cudarc's tracking has to order them.
        other.memcpy_htod(&[1, 2, 3, 4, 5], &mut first).unwrap();
        // SAFETY: these are the kernel's parameters, and the buffer has five words.
        unsafe { gpu.stream.launch_builder(&gpu.add).arg(&mut first).arg(&5u64).arg(&10u32).launch(GRID) }
            .unwrap();
        other.memcpy_dtod(&first, &mut second).unwrap();
        gpu.stream.memset_zeros(&mut second.try_slice_mut(1..2).unwrap()).unwrap();
        let chunks = second.into_chunks(2).unwrap();
        let words: Vec<_> = chunks.iter().map(|chunk| other.clone_dtoh(chunk).unwrap()).collect();
        assert_eq!(words, [&[11, 0][..], &[13, 14], &[15]], "{kind}");
    }
}

fn pool_buffers_come_and_go_in_stream_order() {
    let context = Context::open(0).unwrap();
    let mut gpu = Kernels::load(&context);
    let stream = gpu.stream.clone();
    let allocate = || context.alloc_on::<u8>(&stream, MemoryKind::CudaAsync, MIB).unwrap();
    let (gate, _pool_is_made) = (raw::Gate::new(), allocate());
    gate.hold(stream.cu_stream());
    for seed in 0..5 {
        let mut buffer = allocate();
        gpu.fill(&mut buffer.try_slice_mut(..).unwrap(), seed, Duration::ZERO);
        gpu.check(&buffer.as_view(), seed);
    }
    assert!(!gate.is_open(), "an allocation or a free waited for the stream");
    gate.open();
    assert_eq!(gpu.mismatches(), 0);
}

fn raw_pointers_are_recognised() {
    let worker = Context::open(0).unwrap().worker().unwrap();
    let (peer, mut pageable) = (worker.connect(&worker.address().unwrap()).unwrap(), vec![0u8; 100]);
    let slice = worker.context().cuda().unwrap().default_stream().alloc_zeros::<u8>(100).unwrap();
    slice.stream().synchronize().unwrap();
    for (kind, ptr) in [
        (MemoryKind::Host, pageable.as_mut_ptr() as u64),
        (MemoryKind::Pinned, raw::pinned(100)),
        (MemoryKind::Cuda, raw::allocate(100)),
        (MemoryKind::CudaAsync, slice.device_ptr(slice.stream()).0),
        (MemoryKind::CudaVmm, raw::map(0, &[raw::chunk(0, raw::NO_HANDLE)])),
    ] {
        // SAFETY: the memory lives, unused by anything else, until the test ends.
        let buffer = unsafe { RawBuffer::new(ptr + 1, 99) }.unwrap();
        assert_eq!((buffer.kind(), buffer.ordinal()), (kind, (!kind.is_host()).then_some(0)));
        drop(peer.send(1, pattern(99, 1)));
        drop(peer.send(2, worker.recv(1, buffer).wait().unwrap().0));
        assert_eq!(worker.recv(2, vec![0u8; 99]).wait().unwrap().0, pattern(99, 1), "{kind}");
    }
}

fn raw_host_memory_needs_no_driver_and_comes_back() {
    let worker = Context::host().unwrap().worker().unwrap();
    let (peer, mut bytes) = (worker.connect(&worker.address().unwrap()).unwrap(), *b"ab..");
    let ptr = bytes.as_mut_ptr() as u64;
    // SAFETY: the bytes outlive the requests, each of which is waited for.
    let raw = |offset| unsafe { RawHostBuffer::new(ptr + offset, 2) }.unwrap();
    let mut cancelled = worker.recv(1, raw(2));
    assert!(!cancelled.test_released(Duration::from_millis(1)) && !cancelled.has_ended());
    cancelled.cancel();
    let sink = cancelled.wait_released().unwrap_err().into_buffer().unwrap();
    assert!(peer.send(1, raw(0)).has_ended());
    worker.recv(1, sink).wait_released().unwrap();
    assert_eq!(&bytes, b"abab");
    // SAFETY: it is refused.
    assert!(unsafe { RawHostBuffer::new(0, 1) }.is_err());
    assert!(!is_simulated() || sim_control::call_count("cuPointerGetAttributes") == 0);
}

fn the_import_cache_is_bounded(side: &Side) {
    let mut sources: Vec<_> =
        (0..12).map(|n| side.holding(Kind::GPU[1 + n % 3], &pattern(1000, n as u64))).collect();
    let imports = || if is_simulated() { sim_control::open_imports() } else { 0 };
    // The second round maps again what the first evicted.
    for _ in 0..2 {
        let exchange = |(source, seed)| {
            let send = side.peer.send(1, source);
            let (buffer, message) = side.peer.recv(1, side.zeros(Kind::Slice, 1000)).wait().unwrap();
            assert_same(&buffer.bytes(), &pattern(1000, seed), seed);
            assert_eq!(message.protocol(), Protocol::ZeroCopy, "{:?}", side.peer.fallback());
            send.wait().unwrap()
        };
        sources = sources.into_iter().zip(0..).map(exchange).collect();
        eventually("evicted mappings are closed", || imports() <= 4);
        assert!(!is_simulated() || imports() == 4);
        side.barrier();
    }
    let counters = side.peer.counters();
    assert_eq!((counters.mappings_opened, counters.mappings_evicted), (24, 20));
    drop(sources);
    eventually("freed buffers are closed", || imports() == 0);
}

fn live_regions_stay_mapped(side: &Side) {
    let register =
        |seed| side.worker.register(side.holding(Kind::CUDA, &pattern(1000, seed)), gpulane::Rights::READ);
    let regions = Vec::from_iter((0..12).map(|seed| register(seed).unwrap()));
    let keys = Vec::from_iter(regions.iter().map(|region| side.swap_keys(region.key())));
    let mut sink = side.zeros(Kind::Slice, 1000);
    for (key, seed) in keys.iter().zip(0..).cycle().take(36) {
        sink = side.peer.get(sink, key, 0).wait().unwrap();
        assert_same(&sink.bytes(), &pattern(1000, seed), seed);
    }
    let counters = side.peer.counters();
    assert_eq!((counters.mappings_opened, counters.mappings_evicted), (12, 0));
    side.barrier();
    // Once they are regions no longer, the next mapping brings the cache back within its bound.
    let _kept = Vec::from_iter(regions.into_iter().map(|region| region.deregister().wait().unwrap()));
    side.barrier();
    // The revocations come on our connection of the pair, and the barrier on the peer's.
    side.peer.flush().wait().unwrap();
    let send = side.peer.send(1, side.zeros(Kind::CUDA, 1000));
    side.peer.recv(1, sink).wait().and(send.wait()).unwrap();
    assert_eq!(side.peer.counters().mappings_evicted, 9);
    side.barrier();
}
