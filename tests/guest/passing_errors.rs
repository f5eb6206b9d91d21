//! A driver call that fails once is no dead GPU, and costs no speed for good.

use std::time::Duration;

use gpulane::cudarc::driver::{DriverError, sys::CUresult};
use gpulane::topology::Protocol;
use gpulane::{Context, Error, Rights, StreamGroup};
use gpulane_testkit::{Test, sim_control};

use crate::support::{Kernels, Kind, Memory, Side, Way, assert_same, kernel_pattern, pattern};
use crate::{LEN, looped};

const OUT_OF_MEMORY: u32 = 2;
const CAPTURE_UNSUPPORTED: u32 = 900;

pub fn tests() -> Vec<Test> {
    let mut tests =
        tests!(simulated "h100-1": a_refused_query_gives_up_no_copy, a_failed_wait_sends_no_stale_data);
    tests.push(Way::PCIE.test("passing_errors::zero_copy_comes_back", zero_copy_comes_back));
    tests
}

fn a_refused_query_gives_up_no_copy() {
    let context = Context::open(0).unwrap();
    let (peer, stream, data) =
        (looped(&context), context.cuda().unwrap().new_stream().unwrap(), pattern(LEN, 1));
    let [mut source, sink, mut grouped] = [(); 3].map(|()| context.alloc::<u8>(LEN).unwrap());
    stream.memcpy_htod(&data, &mut source).unwrap();
    context.cuda().unwrap().synchronize().unwrap();
    sim_control::delay_streams(Duration::from_millis(200));
    let group =
        StreamGroup::new(&stream).send(&peer, 2, &source).recv(&peer, 2, &mut grouped).commit().unwrap();
    sim_control::fail_every_call("cuStreamQuery", CAPTURE_UNSUPPORTED);
    group.wait().unwrap();
    sim_control::stop_failing("cuStreamQuery");
    context.cuda().unwrap().synchronize().unwrap();
    let (sending, receiving) = (peer.send(1, source), peer.recv(1, sink));
    sim_control::fail_every_call("cuStreamQuery", CAPTURE_UNSUPPORTED);
    let (sink, _) = (receiving.wait().unwrap().0, sending.wait().unwrap());
    [sink, grouped].iter().for_each(|buffer| assert_same(&buffer.bytes(), &data, "a message"));
}

fn a_failed_wait_sends_no_stale_data() {
    let context = Context::open(0).unwrap();
    let (peer, gpu, cuda) = (looped(&context), Kernels::load(&context), context.cuda().unwrap());
    let mut source = cuda.default_stream().alloc_zeros::<u8>(LEN).unwrap();
    gpu.fill(&mut source.as_view_mut(), 1, Duration::from_millis(300));
    sim_control::fail_every_call("cuStreamWaitEvent", OUT_OF_MEMORY);
    let failure = peer.send(1, source).wait_timeout(Duration::from_secs(5)).unwrap_err();
    sim_control::stop_failing("cuStreamWaitEvent");
    assert_error!(failure.error(), Error::Cuda(_));

    // cudarc skips the wait while an error of the program's is on record.
    cuda.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
    let sending = peer.send(1, failure.into_buffer().unwrap());
    assert_same(&peer.recv(1, vec![0u8; LEN]).wait().unwrap().0, &kernel_pattern(LEN, 1), "the message");
    assert!(cuda.check_err().is_err());
    sending.wait().unwrap();
}

/// Each call fails for a while, from the first use of a pair of buffers.
fn zero_copy_comes_back(side: &Side) {
    let faults = [
        (Kind::CUDA, "cuMemAlloc"),
        (Kind::CUDA, "cuIpcOpenMemHandle"),
        (Kind::CUDA, "cuIpcGetMemHandle"),
        (Kind::VMM, "cuMemImportFromShareableHandle"),
        (Kind::VMM, "cuMemMap"),
        (Kind::POOL, "cuMemPoolImportFromShareableHandle"),
        (Kind::POOL, "cuMemPoolImportPointer"),
    ];
    // The first copy of a worker needs memory itself.
    crate::swap(side, Kind::Slice, Kind::Host);
    for (kind, call) in faults {
        let data = pattern(LEN, 1);
        let region = side.worker.register(side.holding(kind, &data), Rights::READ).unwrap();
        let (key, mut buffers) =
            (side.swap_keys(region.key()), Some((side.holding(kind, &data), side.zeros(Kind::Slice, LEN))));
        let mut both_are_zero_copy = || {
            let (source, sink) = buffers.take().unwrap();
            let sending = side.peer.send(1, source);
            let ((sink, message), source) =
                (side.peer.recv(1, sink).wait().unwrap(), sending.wait().unwrap());
            assert_same(&sink.bytes(), &data, call);
            let before = side.peer.counters();
            let sink = side.peer.get(sink, &key, 0).wait().unwrap();
            assert_same(&sink.bytes(), &data, call);
            side.barrier();
            let direct = side.peer.counters().zero_copy_bytes > before.zero_copy_bytes
                && side.peer.counters().sent == before.sent + 1;
            side.barrier();
            buffers = Some((source, sink));
            message.protocol() == Protocol::ZeroCopy && direct
        };
        sim_control::fail_every_call(call, OUT_OF_MEMORY);
        side.barrier();
        both_are_zero_copy();
        sim_control::stop_failing(call);
        side.barrier();
        let later: Vec<bool> = (0..16).map(|_| both_are_zero_copy()).collect();
        assert!(later.ends_with(&[true; 4]), "after {call} failed: {later:?}");
    }
}
