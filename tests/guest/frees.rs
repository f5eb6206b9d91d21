//! When memory that was sent may be freed, and when the GPU gets it back.

use std::time::Duration;

use gpulane::cudarc::driver::{CudaContext, DevicePtr};
use gpulane::topology::Protocol;
use gpulane::{Context, Layout, MemoryKind, RawBuffer, StreamGroup};
use gpulane_testkit::{Channel, Peer, Test, sim_control};

use crate::support::raw::{self, CUpointer_attribute, MIB};
use crate::support::{Kernels, Kind, Side, Way, assert_same, eventually, pattern, swap_addresses};
use crate::{LEN, looped};

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        a_group_keeps_our_buffer_until_it_has_ended,
        our_buffer_outlives_a_peers_mapping_however_it_was_sent,
        unmapping_waits_for_the_peer,
        a_pool_outlives_its_queued_free,
        a_free_follows_the_kernels_of_another_context,
        a_dropped_requests_buffer_follows_the_per_thread_stream,
        a_panic_in_a_buffers_drop_stops_no_later_free,
    );
    tests.extend(
        tests!(any_gpu: pool_memory_goes_back_to_the_gpu, small_survivors_keep_few_pools)
            .into_iter()
            .map(Test::alone),
    );
    tests.push(Way::IPC.test("frees::a_pool_allocation_too_large_to_import_is_staged", too_large).alone());
    tests
}

pub fn is_allocated(ptr: u64) -> bool {
    raw::attribute(ptr, CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID) != 0
}

/// An arena stays allocated until it is trimmed.
pub fn are_freed(context: &Context, pointers: &[u64]) -> bool {
    context.trim().unwrap();
    !pointers.iter().copied().any(is_allocated)
}

fn a_group_keeps_our_buffer_until_it_has_ended() {
    let context = Context::open(0).unwrap();
    let (peer, stream) = (looped(&context), context.cuda().unwrap().new_stream().unwrap());
    let mut buffer = context.alloc_on::<u8>(&stream, MemoryKind::CudaAsync, LEN).unwrap();
    stream.memcpy_htod(&pattern(LEN, 1), &mut buffer).unwrap();
    let ptr = buffer.device_ptr(&stream).0;
    let group = StreamGroup::new(&stream).send(&peer, 1, &buffer).commit().unwrap();
    drop(buffer);
    assert!(is_allocated(ptr), "its free was queued before its copy was launched");
    assert_same(&peer.recv(1, vec![0u8; LEN]).wait().unwrap().0, &pattern(LEN, 1), "the message");
    group.wait().unwrap();
    eventually("it was freed", || !is_allocated(ptr));
}

/// Maps what it is sent, until the connection ends.
fn mapper(parent: &mut Channel) {
    let worker = Context::open(0).unwrap().worker().unwrap();
    swap_addresses(parent, &worker);
    let (mut slice, count) = (Kind::Slice.zeros(worker.context(), LEN), parent.recv());
    for _ in 0..count {
        let (buffer, message) = worker.recv(1, slice).wait().unwrap();
        assert_eq!(message.protocol(), Protocol::ZeroCopy);
        slice = buffer;
    }
    parent.barrier();
    assert!(!gpulane_testkit::is_simulated() || sim_control::open_imports() == 0);
}

fn our_buffer_outlives_a_peers_mapping_however_it_was_sent() {
    let (context, mut other) = (Context::open(0).unwrap(), Peer::spawn(mapper));
    let (worker, stream) = (context.worker().unwrap(), context.cuda().unwrap().default_stream());
    let peer = worker.connect(&swap_addresses(&mut other, &worker)).unwrap();
    other.send(&3);
    let [lent, grouped, owned] = [(); 3].map(|()| context.alloc::<u8>(LEN).unwrap());
    let pointers = [&lent, &grouped, &owned].map(|buffer| buffer.device_ptr(&stream).0);
    gpulane::scope(|scope| drop(peer.send(1, scope.lend_gpu(&lent)).wait().unwrap()));
    StreamGroup::new(&stream).send(&peer, 1, &grouped).commit().unwrap().wait().unwrap();
    let owned = peer.send(1, owned).wait().unwrap();
    other.stop();
    drop((lent, grouped));
    // Nor does the end of the connection close the peer's mappings.
    peer.abort();
    drop(owned);
    context.trim().unwrap();
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(pointers.map(is_allocated), [true; 3]);
    other.resume();
    eventually("they were freed", || !pointers.into_iter().any(is_allocated));
    other.barrier();
}

fn unmapping_waits_for_the_peer() {
    let (worker, mut other) = (Context::open(0).unwrap().worker().unwrap(), Peer::spawn(mapper));
    let peer = worker.connect(&swap_addresses(&mut other, &worker)).unwrap();
    other.send(&2);
    raw::enter(0);
    // SAFETY: the memory is never freed.
    let mut buffer = unsafe { RawBuffer::new(raw::allocate(LEN), LEN) }.unwrap();
    // The second round shows that it can be sent again, and that the connection need not last.
    for ends in [false, true] {
        buffer = peer.send(1, buffer).wait().unwrap();
        other.stop();
        ends.then(|| peer.abort());
        let mut unmapping = worker.unmap(buffer);
        assert!(!unmapping.test_for(Duration::from_millis(100)));
        other.resume();
        buffer = unmapping.wait().unwrap();
    }
    other.barrier();
}

fn pool_memory_goes_back_to_the_gpu() {
    let context = Context::open(0).unwrap();
    let allocate = |len| context.alloc_kind::<u8>(MemoryKind::CudaAsync, len).unwrap();
    let (_long_lived, stream) = (allocate(8), context.cuda().unwrap().default_stream());
    raw::enter(0);
    let before = raw::free_memory();
    // The simulator keeps in host memory all that is written.
    let sizes = if gpulane_testkit::is_simulated() { vec![600 * MIB] } else { vec![8192 * MIB, 600 * MIB] };
    for len in sizes {
        drop(allocate(len));
        stream.synchronize().unwrap();
        eventually("the GPU got it back", || raw::free_memory() + 128 * MIB >= before);
    }
}

fn a_pool_outlives_its_queued_free() {
    let context = Context::open(0).unwrap();
    let stream = context.cuda().unwrap().new_stream().unwrap();
    // It is large enough for a pool of its own.
    let buffer = context.alloc_on::<u8>(&stream, MemoryKind::CudaAsync, 300 * MIB).unwrap();
    raw::enter(0);
    let (ptr, gate) = (buffer.device_ptr(&stream).0, raw::Gate::new());
    gate.hold(stream.cu_stream());
    drop(buffer);
    std::thread::sleep(4 * raw::A_WHILE);
    assert!(!gpulane_testkit::is_simulated() || sim_control::call_count("cuMemPoolDestroy") == 0);
    gate.open();
    stream.synchronize().unwrap();
    assert!(!is_allocated(ptr));
    eventually("the pool was destroyed", || {
        !gpulane_testkit::is_simulated() || sim_control::call_count("cuMemPoolDestroy") == 1
    });
}

fn small_survivors_keep_few_pools() {
    let context = Context::open(0).unwrap();
    let allocate = |len| context.alloc_kind::<u8>(MemoryKind::CudaAsync, len).unwrap();
    let mut survivors = vec![allocate(8)];
    raw::enter(0);
    let before = raw::free_memory();
    for _ in 0..3 {
        drop([(); 5].map(|()| allocate(250 * MIB)));
        survivors.push(allocate(8));
        context.cuda().unwrap().synchronize().unwrap();
    }
    eventually("one full pool and one small were left", || raw::free_memory() + 1400 * MIB >= before);
}

fn a_free_follows_the_kernels_of_another_context() {
    let cuda = CudaContext::new_non_primary(0, 0).unwrap();
    let context = Context::from_cuda(&cuda).unwrap();
    let (gpu, mut buffer) = (Kernels::load(&context), context.alloc::<u8>(LEN).unwrap());
    gpu.fill(&mut buffer.as_view_mut(), 1, Duration::from_millis(200));
    let ptr = buffer.device_ptr(&gpu.stream).0;
    drop(buffer);
    gpu.stream.synchronize().unwrap();
    eventually("it was freed", || !is_allocated(ptr));
}

fn a_dropped_requests_buffer_follows_the_per_thread_stream() {
    let context = Context::open(0).unwrap();
    let (peer, mut gpu) = (looped(&context), Kernels::load(&context));
    gpu.stream = context.cuda().unwrap().per_thread_stream();
    // SAFETY: there is one stream. cudarc does not count the per-thread one as a second either.
    unsafe { gpu.stream.context().disable_event_tracking() };
    let mut ours = context.alloc_on::<u8>(&gpu.stream, MemoryKind::CudaAsync, LEN).unwrap();
    let mut slice = gpu.stream.alloc_zeros::<u8>(LEN).unwrap();
    gpu.fill(&mut ours.as_view_mut(), 1, Duration::from_millis(200));
    gpu.fill(&mut slice.as_view_mut(), 1, Duration::ZERO);
    let pointers = [ours.device_ptr(&gpu.stream).0, slice.device_ptr(&gpu.stream).0];
    drop((peer.recv(1, ours), peer.recv(1, slice)));
    gpu.stream.synchronize().unwrap();
    eventually("they were freed", || !pointers.into_iter().any(is_allocated));
}

fn a_panic_in_a_buffers_drop_stops_no_later_free() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let context = Context::open(0).unwrap();
    let (peer, stream) = (looped(&context), context.cuda().unwrap().default_stream());
    let buffers = [(); 2].map(|()| context.alloc::<u8>(LEN).unwrap());
    let pointers = buffers.each_ref().map(|buffer| buffer.device_ptr(&stream).0);
    let [first, second] = buffers;
    // SAFETY: the owner holds the memory.
    drop(peer.recv(1, unsafe { RawBuffer::with_owner(pointers[0], LEN, (first, Bomb)) }.unwrap()));
    drop(peer.recv(1, second));
    eventually("both were freed", || are_freed(&context, &pointers));
}

fn too_large(side: &Side) {
    if side.first {
        raw::enter(0);
        let ptr = get!(cuMemAllocFromPoolAsync(6 << 30, raw::exportable_pool(0), std::ptr::null_mut()));
        raw::upload(ptr, &pattern(MIB, 1));
        let part = || {
            // SAFETY: the memory is never freed.
            Layout::range(0..MIB).unwrap().over(unsafe { RawBuffer::with_owner(ptr, 6 << 30, ()) }.unwrap())
        };
        side.peer.send(1, part()).wait().unwrap();
        side.peer.recv(1, part()).wait().unwrap();
        assert_same(&raw::download(ptr, MIB), &pattern(MIB, 2), "into it");
    } else {
        assert_same(
            &side.peer.recv(1, side.zeros(Kind::Slice, MIB)).wait().unwrap().0.bytes(),
            &pattern(MIB, 1),
            "from it",
        );
        side.peer.send(1, side.holding(Kind::Slice, &pattern(MIB, 2))).wait().unwrap();
        assert!(side.peer.fallback().unwrap().contains("5 GiB"));
    }
}
