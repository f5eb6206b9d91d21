//! Memory and streams that are not the ordinary ones of a primary context.

use std::time::Duration;

use gpulane::cudarc::driver::CudaContext;
use gpulane::{Context, Layout, MemoryKind, RawBuffer, StreamGroup};
use gpulane_testkit::{Test, is_simulated, sim_control};

use crate::support::{Kernels, Kind, assert_same, kernel_pattern, pattern, raw};
use crate::{LEN, looped};

pub fn tests() -> Vec<Test> {
    tests!(any_gpu:
        transfers_follow_the_streams_of_another_context,
        memory_of_another_context_is_copied_by_the_driver,
        write_combined_memory_moves,
        dropping_a_context_leaves_the_threads_own,
        cudarcs_copies_with_a_pinned_buffer_act_as_with_a_vec,
    )
}

fn dropping_a_context_leaves_the_threads_own() {
    let (own, context) = (CudaContext::new_non_primary(0, 0).unwrap(), Context::open(0).unwrap());
    drop(context.alloc::<u8>(8).unwrap());
    drop(context);
    assert_eq!(get!(cuCtxGetCurrent()), own.cu_ctx());
}

fn transfers_follow_the_streams_of_another_context() {
    let cuda = CudaContext::new_non_primary(0, 0).unwrap();
    let context = Context::from_cuda(&cuda).unwrap();
    let (peer, mut gpu) = (looped(&context), Kernels::load(&context));
    for (seed, stream) in (0..).zip([gpu.stream.clone(), cuda.default_stream()]) {
        gpu.stream = stream.clone();
        let (mut slice, mut ours) =
            (stream.alloc_zeros::<u8>(LEN).unwrap(), context.alloc::<u8>(LEN).unwrap());
        gpu.fill(&mut slice.as_view_mut(), seed, Duration::from_millis(100));
        let sending = peer.send(1, slice);
        assert_same(&peer.recv(1, vec![0u8; LEN]).wait().unwrap().0, &kernel_pattern(LEN, seed), seed);
        let mut slice = sending.wait().unwrap();
        gpu.fill(&mut slice.as_view_mut(), seed + 2, Duration::from_millis(100));
        let group =
            StreamGroup::new(&stream).send(&peer, 1, &slice).recv(&peer, 1, &mut ours).commit().unwrap();
        gpu.check(&ours.as_view(), seed + 2);
        group.wait().unwrap();
        assert_eq!(gpu.mismatches(), 0);
    }
}

/// Sends pieces of `buffer` to the GPU, which would be the kernel's work, and checks them.
fn send_pieces(context: &Context, buffer: RawBuffer, data: &[u8]) {
    let (peer, layout) = (looped(context), Layout::strided(0, 100, 100, 200).unwrap());
    let sending = peer.send(1, layout.over(buffer));
    let got = peer.recv(1, Kind::CUDA.zeros(context, 10_000)).wait().unwrap().0;
    sending.wait().unwrap();
    assert_same(&got.bytes(), &data.chunks(100).step_by(2).collect::<Vec<_>>().concat(), "the pieces");
}

fn memory_of_another_context_is_copied_by_the_driver() {
    let (context, cuda, data) =
        (Context::open(0).unwrap(), CudaContext::new_non_primary(0, 0).unwrap(), pattern(20_000, 1));
    cuda.bind_to_thread().unwrap();
    let ptr = raw::allocate(data.len());
    raw::upload(ptr, &data);
    // SAFETY: the memory lives as long as its context.
    let buffer = unsafe { RawBuffer::new(ptr, data.len()) }.unwrap();
    assert_eq!(buffer.kind(), MemoryKind::Cuda);
    send_pieces(&context, buffer, &data);
}

fn write_combined_memory_moves() {
    let (context, data) = (Context::open(0).unwrap(), pattern(20_000, 1));
    raw::enter(0);
    let ptr = get!(cuMemHostAlloc(data.len(), 7)) as u64;
    (ptr..).zip(&data).for_each(|(at, &byte)| raw::poke(at, byte));
    // SAFETY: the memory is never freed.
    send_pieces(&context, unsafe { RawBuffer::new(ptr, data.len()) }.unwrap(), &data);
}

fn cudarcs_copies_with_a_pinned_buffer_act_as_with_a_vec() {
    let context = Context::open(0).unwrap();
    let (gpu, mut memory) = (Kernels::load(&context), context.alloc::<u8>(LEN).unwrap());
    let mut pinned = context.alloc_pinned::<u8>(LEN).unwrap();
    is_simulated().then(|| sim_control::delay_streams(Duration::from_millis(20)));
    gpu.fill(&mut memory.as_view_mut(), 1, Duration::from_millis(50));
    gpu.stream.memcpy_dtoh(&memory, &mut pinned).unwrap();
    assert_same(&pinned, &kernel_pattern(LEN, 1), "a download");
    pinned.fill(1);
    gpu.fill(&mut memory.as_view_mut(), 2, Duration::from_millis(50));
    gpu.stream.memcpy_htod(&pinned, &mut memory).unwrap();
    pinned.fill(2);
    assert_same(&gpu.stream.clone_dtoh(&memory).unwrap(), &vec![1; LEN], "an upload");

    let device = gpulane::devices::DeviceMap::new([0]).unwrap().open().unwrap().remove(0);
    let (stream, mut back) = (device.new_stream().unwrap(), vec![0; LEN]);
    for len in [4096, LEN] {
        let buffer = device.alloc::<u8>(len).unwrap();
        pinned.fill(1);
        stream.upload(&pinned[..len], &buffer).unwrap();
        pinned.fill(2);
        stream.download(&buffer, &mut back[..len]).unwrap();
        assert_same(&back[..len], &vec![1; len], "an upload to a virtual device");
    }
}
