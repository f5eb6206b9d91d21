//! Which calls spoil a graph capture, and what a graph does and keeps.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gpulane_testkit::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    tests!(any_gpu:
        unsafe_calls_spoil_a_capture_unless_their_thread_is_relaxed,
        waiting_for_the_context_spoils_a_capture_in_any_mode,
        a_capturing_stream_can_be_asked_only_whether_it_captures,
        the_legacy_stream_spoils_the_capture_of_a_blocking_stream,
        a_graph_replays_its_work_and_keeps_its_user_objects,
        a_forked_stream_must_join_the_capture_again,
    )
}

fn a_graph_replays_its_work_and_keeps_its_user_objects() {
    static IS_DESTROYED: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" fn destroy(_: *mut std::ffi::c_void) {
        IS_DESTROYED.store(true, SeqCst);
    }
    enter(0);
    let (stream, memory, gate) = (stream(), allocate(16), Gate::new());
    ok!(cuStreamBeginCapture_v2(stream, GLOBAL));
    ok!(cuMemcpyDtoDAsync_v2(memory + 8, memory, 8, stream));
    let mut graph = null_mut();
    ok!(cuStreamEndCapture(stream, &mut graph));
    let object = get!(cuUserObjectCreate(null_mut(), Some(destroy), 1, 1));
    ok!(cuGraphRetainUserObject(graph, object, 1, 1));
    let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
    ok!(cuGraphDestroy(graph));
    for byte in [1, 2] {
        set(memory, byte, 8);
        ok!(cuGraphLaunch(executable, stream));
        ok!(cuStreamSynchronize(stream));
        assert_eq!(download(memory + 8, 8), [byte; 8]);
    }
    gate.hold(stream);
    ok!(cuGraphLaunch(executable, stream));
    ok!(cuGraphExecDestroy(executable));
    std::thread::sleep(A_WHILE);
    assert!(!IS_DESTROYED.load(SeqCst));
    gate.open();
    ok!(cuStreamSynchronize(stream));
    assert!((0..200).inspect(|_| std::thread::sleep(A_WHILE)).any(|_| IS_DESTROYED.load(SeqCst)));
}

fn a_forked_stream_must_join_the_capture_again() {
    enter(0);
    let memory = allocate(8);
    for (joins, expected) in [(true, 0), (false, 904)] {
        let (origin, fork, event) = (stream(), stream(), event());
        let ((), ended) = capturing(origin, GLOBAL, || {
            ok!(cuEventRecord(event, origin));
            ok!(cuStreamWaitEvent(fork, event, 0));
            ok!(cuMemsetD8Async(memory, 1, 8, fork));
            if joins {
                ok!(cuEventRecord(event, fork));
                ok!(cuStreamWaitEvent(origin, event, 0));
            }
        });
        assert_eq!(ended, expected);
    }
}

const WHOLE: (u32, u32) = (0, 0);
const SPOILED: (u32, u32) = (900, 901);

/// Makes a call in this thread mode, here or on a new thread.
fn call_in(mode: CUstreamCaptureMode, elsewhere: bool, call: impl FnOnce() -> u32 + Send) -> u32 {
    let run = || {
        enter(0);
        let earlier = exchange_mode(mode);
        (call(), exchange_mode(earlier)).0
    };
    if elsewhere { std::thread::scope(|threads| threads.spawn(run).join().unwrap()) } else { run() }
}

fn unsafe_calls_spoil_a_capture_unless_their_thread_is_relaxed() {
    enter(0);
    let (captured, other, event) = (stream(), stream() as usize, event() as usize);
    ok!(cuEventRecord(event as _, other as _));
    ok!(cuCtxSynchronize());
    let (mut graph, word) = (null_mut(), allocate(8));
    ok!(cuStreamBeginCapture_v2(captured, GLOBAL));
    ok!(cuMemsetD8Async(word, 1, 8, captured));
    ok!(cuStreamEndCapture(captured, &mut graph));
    let graph = graph as usize;
    let calls: [(&str, &(dyn Fn(u64) -> u32 + Sync)); 8] = [
        ("cuEventQuery", &|_| code!(cuEventQuery(event as _))),
        ("cuStreamQuery", &|_| code!(cuStreamQuery(other as _))),
        ("cuStreamSynchronize", &|_| code!(cuStreamSynchronize(other as _))),
        ("cuMemAlloc", &|_| code!(cuMemAlloc_v2(&mut 0, MIB))),
        ("cuMemHostAlloc", &|_| code!(cuMemHostAlloc(&mut null_mut(), MIB, 3))),
        ("cuMemFree", &|memory| code!(cuMemFree_v2(memory))),
        ("cuMemAllocAsync", &|_| code!(cuMemAllocAsync(&mut 0, MIB, other as _))),
        ("cuGraphInstantiate", &|_| code!(cuGraphInstantiateWithFlags(&mut null_mut(), graph as _, 0))),
    ];
    let cases = [
        (GLOBAL, GLOBAL, true, SPOILED),
        (GLOBAL, RELAXED, true, WHOLE),
        (GLOBAL, RELAXED, false, WHOLE),
        (THREAD_LOCAL, GLOBAL, true, WHOLE),
        (THREAD_LOCAL, GLOBAL, false, SPOILED),
        (THREAD_LOCAL, RELAXED, false, WHOLE),
        (RELAXED, GLOBAL, false, WHOLE),
    ];
    for (name, call) in calls {
        for (capture, thread, elsewhere, expected) in cases {
            let memory = allocate(4 * MIB);
            let got = capturing(captured, capture, || call_in(thread, elsewhere, || call(memory)));
            assert_eq!(
                got, expected,
                "{name} in {thread:?} during {capture:?}; on another thread: {elsewhere}"
            );
            ok!(cuCtxSynchronize());
        }
    }
}

fn waiting_for_the_context_spoils_a_capture_in_any_mode() {
    enter(0);
    assert_eq!(
        capturing(stream(), RELAXED, || call_in(RELAXED, true, || code!(cuCtxSynchronize()))),
        SPOILED
    );
}

fn status(stream: CUstream) -> (u32, u32) {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    (code!(cuStreamIsCapturing(stream, &mut status)), status as u32)
}

fn a_capturing_stream_can_be_asked_only_whether_it_captures() {
    enter(0);
    let (stream, earlier) = (stream(), event());
    ok!(cuEventRecord(earlier, stream));
    ok!(cuCtxSynchronize());
    assert_eq!(
        capturing(stream, RELAXED, || (status(stream), code!(cuEventQuery(earlier)))),
        (((0, 1), 0), 0)
    );
    assert_eq!(capturing(stream, RELAXED, || code!(cuStreamQuery(stream))), SPOILED);
    assert_eq!(capturing(stream, RELAXED, || code!(cuStreamWaitEvent(stream, earlier, 0))), (905, 901));
}

fn the_legacy_stream_spoils_the_capture_of_a_blocking_stream() {
    enter(0);
    let (blocking, legacy) = (get!(cuStreamCreate(0)), null_mut());
    assert_eq!(capturing(blocking, RELAXED, || status(legacy).0), (906, 0));
    assert_eq!(capturing(blocking, RELAXED, || code!(cuStreamQuery(legacy))), (906, 901));
    assert_eq!(capturing(stream(), RELAXED, || code!(cuStreamQuery(legacy))), WHOLE);
}
