//! The program captures CUDA graphs while transfers go on.

use std::time::Duration;

use gpulane::{After, Atomic, Context, Error, MemoryKind, RawBuffer, Rights, StreamGroup};
use gpulane_testkit::Test;

use crate::support::raw::{self, GLOBAL, RELAXED, THREAD_LOCAL, capturing};
use crate::support::{Kernels, Kind, Side, Way, assert_same, kernel_pattern, on_ways, pattern};
use crate::{LEN, looped, named};

/// Long enough for the background threads to have done what they were going to.
const A_WHILE: Duration = Duration::from_millis(300);

pub fn tests() -> Vec<Test> {
    let ways = [Way::COPY, Way::IPC, Way::SHM, Way::UCX];
    let mut tests: Vec<_> =
        ways.map(|way| way.test("captures::first_transfers_and_frees_spoil_none", beside)).into();
    tests.extend(on_ways(&[Way::IPC], "captures", named![the_capturing_thread_may_transfer]));
    tests.extend(tests!(any_gpu:
        work_on_a_capturing_stream_is_refused,
        the_default_stream_is_refused_while_a_blocking_one_captures,
        a_buffer_may_be_dropped_while_its_stream_captures,
        freeing_a_dropped_sends_foreign_buffer_spoils_none,
        a_copy_from_a_pinned_buffer_can_be_captured,
    ));
    tests
}

fn freeing_a_dropped_sends_foreign_buffer_spoils_none() {
    let context = Context::open(0).unwrap();
    let (peer, cuda) = (looped(&context), context.cuda().unwrap());
    // SAFETY: nothing depends on the bytes, and the owner holds them.
    drop(peer.send(1, unsafe {
        let mut pinned = cuda.alloc_pinned::<u8>(LEN).unwrap();
        RawBuffer::with_owner(pinned.as_mut_ptr().unwrap() as u64, LEN, pinned).unwrap()
    }));
    let receive = || (peer.recv(1, vec![0u8; LEN]).wait().unwrap(), std::thread::sleep(A_WHILE));
    assert_eq!(capturing(raw::stream(), GLOBAL, receive).1, 0);
}

fn a_copy_from_a_pinned_buffer_can_be_captured() {
    let context = Context::open(0).unwrap();
    let (pinned, cuda) = (context.alloc_pinned::<u8>(LEN).unwrap(), context.cuda().unwrap());
    // SAFETY: there is one stream.
    unsafe { cuda.disable_event_tracking() };
    let stream = cuda.new_stream().unwrap();
    let mut slice = stream.alloc_zeros::<u8>(LEN).unwrap();
    assert_eq!(
        capturing(stream.cu_stream(), GLOBAL, || stream.memcpy_htod(&pinned, &mut slice).unwrap()).1,
        0
    );
}

/// Background threads do all the work, the first copy and the closing of mappings included.
fn beside(side: &Side) {
    let (gpu, data) = (Kernels::load(&side.context), kernel_pattern(LEN, 1));
    if side.first {
        let mut sources = Kind::GPU.map(|kind| side.zeros(kind, LEN));
        sources.iter_mut().for_each(|source| gpu.fill(&mut source.on_gpu_mut(), 1, Duration::ZERO));
        gpu.stream.synchronize().unwrap();
        side.barrier();
        side.barrier();
        let sent = sources.map(|source| side.peer.send(1, source).wait().unwrap());
        // cudarc's own free of a slice would spoil a capture of this process.
        let [_slice, ours @ ..] = sent;
        drop(ours);
        std::thread::sleep(A_WHILE);
        side.barrier();
        side.barrier();
    } else {
        let mut sinks = [Kind::CUDA, Kind::Slice, Kind::Slice, Kind::Slice].map(|kind| side.zeros(kind, LEN));
        side.barrier();
        gpu.fill(&mut sinks[0].on_gpu_mut(), 9, Duration::from_millis(50));
        let receives = sinks.map(|sink| side.peer.recv(1, sink));
        let both_barriers = || [side.barrier(), side.barrier()];
        assert_eq!(
            capturing(gpu.stream.context().new_stream().unwrap().cu_stream(), GLOBAL, both_barriers).1,
            0
        );
        side.barrier();
        receives
            .into_iter()
            .for_each(|receive| assert_same(&receive.wait().unwrap().0.bytes(), &data, "a message"));
    }
}

fn the_capturing_thread_may_transfer(side: &Side) {
    raw::enter(0);
    for (round, mode) in [GLOBAL, THREAD_LOCAL, RELAXED].into_iter().enumerate() {
        let ((ours, theirs), slice) = (side.seeds(round), side.zeros(Kind::Slice, LEN));
        let source = side.holding(Kind::VMM, &pattern(LEN, ours));
        let transfer = || {
            let region =
                side.worker.register(side.context.alloc::<u64>(1).unwrap(), Rights::READ_WRITE).unwrap();
            side.peer.atomic(&side.swap_keys(region.key()), 0, Atomic::Add(1u64)).wait().unwrap();
            let sending = side.peer.send(1, source);
            let slice = side.peer.recv(1, slice).wait().unwrap().0;
            drop((sending.wait().unwrap(), side.context.alloc_pinned::<u8>(8).unwrap()));
            drop(
                [MemoryKind::CudaVmm, MemoryKind::CudaAsync]
                    .map(|kind| side.context.alloc_kind::<u8>(kind, 8).unwrap()),
            );
            side.barrier();
            slice
        };
        let (slice, ended) = capturing(raw::stream(), mode, transfer);
        assert_eq!((ended, raw::exchange_mode(GLOBAL)), (0, GLOBAL), "{mode:?}");
        assert_same(&slice.bytes(), &pattern(LEN, theirs), mode);
    }
}

#[track_caller]
fn assert_refused(error: impl Into<Error>) {
    assert_error!(error.into(), Error::InvalidArgument { ref reason, .. } if reason.contains("captur"));
}

fn work_on_a_capturing_stream_is_refused() {
    let context = Context::open(0).unwrap();
    let (peer, stream) = (looped(&context), context.cuda().unwrap().new_stream().unwrap());
    let [out, mut into] = [1, 2].map(|seed| stream.clone_htod(&pattern(LEN, seed)).unwrap());
    let mut slice = Some(stream.alloc_zeros::<u8>(LEN).unwrap());
    for mode in [GLOBAL, THREAD_LOCAL, RELAXED] {
        let mistakes = || {
            let group = StreamGroup::new(&stream).send(&peer, 1, &out).recv(&peer, 1, &mut into);
            assert_refused(group.commit().unwrap_err());
            assert_refused(StreamGroup::new(&stream).send(&peer, 1, &out).commit().unwrap_err());
            assert_refused(peer.send(1, After::new(&stream, vec![0u8; LEN])).wait().unwrap_err());
            assert_refused(context.alloc_on::<u8>(&stream, MemoryKind::Cuda, 8).unwrap_err());
            let failure = peer.recv(1, slice.take().unwrap()).wait().unwrap_err();
            assert_refused(failure.error().clone());
            slice = failure.into_buffer();
        };
        assert_eq!(capturing(stream.cu_stream(), mode, mistakes).1, 0, "{mode:?}");
    }
    assert!(peer.probe(1).is_none());
    StreamGroup::new(&stream)
        .send(&peer, 1, &out)
        .recv(&peer, 1, &mut into)
        .commit()
        .unwrap()
        .wait()
        .unwrap();
    assert!(stream.clone_dtoh(&into).unwrap() == pattern(LEN, 1));
}

fn the_default_stream_is_refused_while_a_blocking_one_captures() {
    let context = Context::open(0).unwrap();
    let (peer, slice) = (looped(&context), Kind::Slice.zeros(&context, LEN));
    raw::enter(0);
    let (sent, ended) = capturing(get!(cuStreamCreate(0)), GLOBAL, || peer.send(1, slice).wait());
    assert_refused(sent.err().unwrap());
    assert_eq!(ended, 0);
}

fn a_buffer_may_be_dropped_while_its_stream_captures() {
    let context = Context::open(0).unwrap();
    let stream = context.cuda().unwrap().new_stream().unwrap();
    let kinds = [MemoryKind::Cuda, MemoryKind::CudaAsync, MemoryKind::CudaVmm];
    let buffers = kinds.map(|kind| context.alloc_on::<u8>(&stream, kind, LEN).unwrap());
    let pointers =
        buffers.each_ref().map(|buffer| gpulane::cudarc::driver::DevicePtr::device_ptr(buffer, &stream).0);
    let dropping = || {
        drop(buffers);
        std::thread::sleep(A_WHILE);
    };
    assert_eq!(capturing(stream.cu_stream(), GLOBAL, dropping).1, 0);
    crate::support::eventually("they were freed", || crate::frees::are_freed(&context, &pointers));
}
