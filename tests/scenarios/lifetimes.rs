//! Memory that is still being written, or already freed or reused, when a transfer is posted.

use std::time::Duration;

use gpulane::cudarc::driver::DevicePtr;
use gpulane::topology::Protocol;
use gpulane::{After, Error, MemoryKind, RawBuffer, SendBuffer, StreamGroup, scope};
use gpulane_testkit::Test;

use crate::support::raw::MIB;
use crate::support::{Body, Kernels, Kind, Side, Way, assert_same, kernel_pattern, pattern};

pub fn tests() -> Vec<Test> {
    let bodies: [(&str, Body); 3] = [
        ("c3_a_send_follows_the_kernel_that_writes_it", a_send_follows_its_kernel),
        ("c3_a_kernel_follows_the_receive_that_it_reads", a_kernel_follows_its_receive),
        ("c4_an_abandoned_receive_leaves_memory_alone", an_abandoned_receive_leaves_memory_alone),
    ];
    let freed = Way::all()
        .into_iter()
        .map(|way| way.test("c1_pool_memory_can_be_freed_right_after_its_transfer", freed_at_once));
    let unpinned =
        Way::SHM.test("c1_also_with_no_pinned_staging", freed_at_once).env("GPULANE_HOST_STAGING", "0");
    // Longer than the staging memory, and than what the kernel copies of other memory.
    let long = Way::ONE_GPU.map(|way| {
        way.real_gpu_test("c1_also_when_it_is_long", |side| freed_right_after_both(side, 80 * MIB + 3))
    });
    let others = Way::ONE_GPU.iter().flat_map(|way| bodies.map(|(name, body)| way.test(name, body)));
    freed.chain([unpinned]).chain(long).chain(others).collect()
}

const SLOW: Duration = Duration::from_millis(100);

fn freed_at_once(side: &Side) {
    freed_right_after_the_send(side);
    freed_right_after_both(side, MIB + 3);
}

fn freed_right_after_both(side: &Side, len: usize) {
    let mut gpu = Kernels::load(&side.context);
    let (ours, theirs) = side.seeds(0);
    side.barrier();
    let [mut out, mut into] = [(); 2].map(|()| gpu.stream.alloc_zeros::<u8>(len).unwrap());
    gpu.fill(&mut out.as_view_mut(), ours, SLOW / 10);
    let group =
        StreamGroup::new(&gpu.stream).send(&side.peer, 1, &out).recv(&side.peer, 1, &mut into).commit();
    gpu.check(&into.as_view(), theirs);
    drop((out, into));
    group.unwrap().wait().unwrap();
    assert_eq!(gpu.mismatches(), 0);
    side.barrier();
}

fn freed_right_after_the_send(side: &Side) {
    let gpu = Kernels::load(&side.context);
    // The longer delay outlasts the periodic look for freed exports.
    let cases = [(MIB, SLOW / 50), (1000, SLOW / 50), (MIB, 3 * SLOW)];
    for (exportable, (len, delay)) in cases.into_iter().flat_map(|case| [(false, case), (true, case)]) {
        eprintln!("{len} bytes after {delay:?}, exportable: {exportable}");
        let sink = side.zeros(Kind::Slice, len);
        side.barrier();
        if side.first {
            let mut source: crate::support::Buffer = match exportable {
                true => {
                    Box::new(side.context.alloc_on::<u8>(&gpu.stream, MemoryKind::CudaAsync, len).unwrap())
                }
                false => Box::new(gpu.stream.alloc_zeros::<u8>(len).unwrap()),
            };
            gpu.fill(&mut source.on_gpu_mut(), 1, delay);
            let group = StreamGroup::new(&gpu.stream).send(&side.peer, 1, &source.on_gpu()).commit().unwrap();
            drop(source);
            // The pool may hand the same memory out again at once.
            gpu.fill(&mut gpu.stream.alloc_zeros::<u8>(len).unwrap().as_view_mut(), 2, Duration::ZERO);
            group.wait().unwrap();
        } else {
            let (buffer, message) = side.peer.recv(1, sink).wait().unwrap();
            assert_same(&buffer.bytes(), &kernel_pattern(len, 1), exportable);
            assert_eq!(
                message.protocol() == Protocol::ZeroCopy,
                side.way.maps && if side.way.same_process { side.way.gpu == 0 } else { exportable },
                "{delay:?}"
            );
        }
        side.barrier();
    }
}

fn a_send_follows_its_kernel(side: &Side) {
    let (gpu, mut seed) = (Kernels::load(&side.context), 0);
    let mut arrives_whole = |how: &str, delay| {
        let (mut source, sink) = (side.context.alloc::<u8>(MIB).unwrap(), side.zeros(Kind::CUDA, MIB));
        side.context.cuda().unwrap().synchronize().unwrap();
        // SAFETY: the memory outlives the request. Where nothing orders the two, the GPUs race on plain bytes.
        let raw = unsafe { RawBuffer::new(source.device_ptr(&gpu.stream).0, MIB) }.unwrap();
        seed += 1;
        side.barrier();
        if !side.first {
            let whole = side.peer.recv(1, sink).wait().unwrap().0.bytes() == kernel_pattern(MIB, seed);
            side.swap(&[whole.into()]);
            return whole;
        }
        gpu.fill(&mut source.try_slice_mut(..).unwrap(), seed, delay);
        let buffer: Box<dyn SendBuffer> = match how {
            "own" => Box::new(source),
            "after" => Box::new(After::new(&gpu.stream, raw)),
            _ => Box::new(raw),
        };
        let _buffer = side.peer.send(1, buffer).wait().unwrap();
        side.swap(&[]) == [1]
    };
    assert!(arrives_whole("own", SLOW));
    assert!(arrives_whole("after", SLOW));
    // On a busy machine, a transfer that does not wait can still come too late to see the old bytes.
    assert!([1, 4, 16].into_iter().any(|factor| !arrives_whole("with the wait removed", factor * SLOW)));
}

fn a_kernel_follows_its_receive(side: &Side) {
    let mut gpu = Kernels::load(&side.context);
    for (ordered, seed) in [(true, 1), (false, 2)] {
        let (mut buffer, peer) = (side.context.alloc::<u8>(MIB).unwrap(), &side.peer);
        side.barrier();
        if side.first {
            // Nothing is sent until the reader's launch has returned, so its host cannot have waited.
            side.barrier();
            gpu.fill(&mut buffer.try_slice_mut(..).unwrap(), seed, SLOW);
            StreamGroup::new(&gpu.stream).send(peer, 1, &buffer).commit().unwrap().wait().unwrap();
        } else if ordered {
            let group = StreamGroup::new(&gpu.stream).recv(peer, 1, &mut buffer).commit().unwrap();
            gpu.check(&buffer.as_view(), seed);
            side.barrier();
            assert_eq!(gpu.mismatches(), 0);
            group.wait().unwrap();
        } else {
            // SAFETY: the memory outlives the request, and the kernel ends before anything is sent.
            let receive =
                peer.recv(1, unsafe { RawBuffer::new(buffer.device_ptr(&gpu.stream).0, MIB) }.unwrap());
            gpu.check(&buffer.as_view(), seed);
            assert!(gpu.mismatches() > 0, "with the wait removed");
            side.barrier();
            receive.wait().unwrap();
        }
        side.barrier();
    }
}

fn an_abandoned_receive_leaves_memory_alone(side: &Side) {
    for (kind, len) in Kind::FEW.into_iter().flat_map(|kind| [(kind, 100), (kind, MIB)]) {
        drop(side.peer.recv(1, side.zeros(kind, len)));
        std::mem::forget(side.peer.recv(2, side.zeros(kind, len)));
        let reused = [(); 2].map(|()| side.zeros(kind, len));

        let (mut on_host, mut on_gpu) = (vec![0u8; len], side.context.alloc::<u8>(len).unwrap());
        let escaped = scope(|scope| {
            std::mem::forget(side.peer.recv(1, scope.lend_mut(&mut on_host)));
            side.peer.recv(1, scope.lend_gpu_mut(&mut on_gpu))
        });
        let failure = escaped.wait().unwrap_err();
        assert_error!(failure.error(), Error::Cancelled);
        let stale = side.peer.recv(1, failure.into_buffer().unwrap());
        assert_eq!(stale.wait().unwrap_err().to_string(), "the loan's scope has ended");
        side.barrier();

        let sends = [1, 2].map(|tag| side.peer.send(tag, side.holding(kind, &pattern(len, 1))));
        side.barrier();
        assert_same(
            &side.peer.recv(1, side.zeros(kind, len)).wait().unwrap().0.bytes(),
            &pattern(len, 1),
            kind,
        );
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        side.barrier();
        for bytes in
            [reused[0].bytes(), reused[1].bytes(), on_host, on_gpu.stream().clone_dtoh(&on_gpu).unwrap()]
        {
            assert_same(&bytes, &vec![0; len], (kind, len));
        }
    }
}
