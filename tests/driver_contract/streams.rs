//! The order of work, and which calls wait for it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::thread::sleep;

use gpulane_testkit::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        work_runs_later_and_in_order,
        an_event_orders_two_streams,
        the_legacy_stream_waits_for_blocking_streams_only,
        a_wait_for_a_value_counts_across_wraparound,
        a_pageable_source_may_be_reused_at_once,
        freeing_unregistering_and_loading_wait_for_every_stream,
        allocating_waits_for_no_stream,
        a_waiting_copy_blocks_allocations_and_on_the_legacy_stream_launches,
        streams_tell_their_context_priority_and_capture,
    );
    let queues = Test::any_gpu("streams::waiting_streams_hold_the_hardware_queues", queues_are_held);
    tests.push(queues.env("CUDA_DEVICE_MAX_CONNECTIONS", "2"));
    tests
}

fn word() -> u64 {
    let word = pinned(8);
    poke(word, 0u64);
    word
}

fn work_runs_later_and_in_order() {
    unsafe extern "C" fn double(word: *mut c_void) {
        poke(word as u64, 2 * peek::<u32>(word as u64));
    }
    enter(0);
    let (stream, gate, word, done) = (stream(), Gate::new(), word(), event());
    gate.hold(stream);
    ok!(cuStreamWriteValue32_v2(stream, word, 21, 0));
    ok!(cuEventRecord(done, stream));
    sleep(A_WHILE);
    assert_eq!((code!(cuStreamQuery(stream)), code!(cuEventQuery(done)), peek::<u32>(word)), (600, 600, 0));
    ok!(cuLaunchHostFunc(stream, Some(double), word as *mut _));
    gate.open();
    ok!(cuStreamSynchronize(stream));
    assert_eq!((code!(cuStreamQuery(stream)), code!(cuEventQuery(done)), peek::<u32>(word)), (0, 0, 42));
}

fn an_event_orders_two_streams() {
    enter(0);
    let (first, second, gate, word, event) = (stream(), stream(), Gate::new(), word(), event());
    ok!(cuEventQuery(event));
    gate.hold(first);
    ok!(cuEventRecord(event, first));
    ok!(cuStreamWaitEvent(second, event, 0));
    // The wait is for the record as it was then.
    ok!(cuEventDestroy_v2(event));
    ok!(cuStreamWriteValue64_v2(second, word, 1 << 40, 0));
    sleep(A_WHILE);
    assert_eq!(peek::<u64>(word), 0);
    gate.open();
    ok!(cuStreamSynchronize(second));
    assert_eq!(peek::<u64>(word), 1 << 40);
}

fn the_legacy_stream_waits_for_blocking_streams_only() {
    enter(0);
    let (free, before, after) = (stream(), get!(cuStreamCreate(0)), get!(cuStreamCreate(0)));
    let (gate, word) = (Gate::new(), word());
    gate.hold(free);
    ok!(cuStreamWriteValue32_v2(null_mut(), word, 1, 0));
    ok!(cuStreamSynchronize(null_mut()));
    assert!(!gate.is_open());

    gate.hold(before);
    ok!(cuStreamWriteValue32_v2(null_mut(), word, 2, 0));
    ok!(cuStreamWriteValue32_v2(after, word, 3, 0));
    sleep(A_WHILE);
    assert_eq!(peek::<u32>(word), 1);
    gate.open();
    ok!(cuCtxSynchronize());
    assert_eq!(peek::<u32>(word), 3);
}

fn a_wait_for_a_value_counts_across_wraparound() {
    enter(0);
    let (stream, word) = (stream(), word());
    poke(word, u32::MAX);
    ok!(cuStreamWaitValue32_v2(stream, word, 2, 0));
    sleep(A_WHILE);
    let early = code!(cuStreamQuery(stream));
    poke(word, 3u32);
    ok!(cuStreamSynchronize(stream));
    assert_eq!(early, 600);
}

fn a_pageable_source_may_be_reused_at_once() {
    enter(0);
    let (stream, device) = (stream(), allocate(MIB));
    for len in [100, MIB] {
        let (gate, mut bytes) = (Gate::new(), pattern(len, 1));
        gate.hold(stream);
        gate.open_after(A_WHILE);
        ok!(cuMemcpyHtoDAsync_v2(device, bytes.as_ptr().cast(), len, stream));
        bytes.fill(0);
        ok!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), device, len, stream));
        ok!(cuStreamSynchronize(stream));
        assert!(bytes == pattern(len, 1), "{len} bytes");
    }
}

fn freeing_unregistering_and_loading_wait_for_every_stream() {
    enter(0);
    let (stream, device, mut bytes) = (stream(), allocate(4 * MIB), vec![0u8; MIB]);
    let bytes_side_by_side = [allocate(1), allocate(1)];
    let module = load_module();
    get!(cuModuleGetFunction(module, c"test_fill".as_ptr()));
    let host = bytes.as_mut_ptr().cast();
    ok!(cuMemHostRegister_v2(host, MIB, 0));
    let calls: [(&str, &dyn Fn()); 5] = [
        ("cuMemFree", &|| ok!(cuMemFree_v2(device))),
        ("cuMemFree of one byte", &|| ok!(cuMemFree_v2(bytes_side_by_side[1]))),
        ("cuMemHostUnregister", &|| ok!(cuMemHostUnregister(host))),
        ("cuModuleUnload", &|| ok!(cuModuleUnload(module))),
        ("cuModuleLoadData", &|| _ = Fill::load()),
    ];
    for (name, call) in calls {
        let gate = Gate::new();
        gate.hold(stream);
        gate.open_after(4 * A_WHILE);
        call();
        assert!(gate.is_open(), "{name} did not wait");
    }
}

fn allocating_waits_for_no_stream() {
    enter(0);
    let (stream, gate) = (stream(), Gate::new());
    gate.hold(stream);
    allocate(4 * MIB);
    let host = pinned(MIB);
    assert_eq!(device_pointer(host + 1), Some(host + 1));
    ok!(cuMemUnmap(map(0, &[chunk(0, NO_HANDLE)]), CHUNK));
    assert!(!gate.is_open());
    gate.open();
    ok!(cuStreamSynchronize(stream));
}

fn a_waiting_copy_blocks_allocations_and_on_the_legacy_stream_launches() {
    enter(0);
    let (held, free, device, fill) = (stream() as usize, stream(), allocate(MIB), Fill::load());
    let (page, mut bytes) = (pinned(8), vec![0u8; MIB]);
    let host = bytes.as_mut_ptr().cast();
    let launch = || {
        assert_eq!(fill.launch(free, page, 8, 1), 0);
        ok!(cuStreamSynchronize(free));
    };
    let launch_beside_a_blocked_call = || {
        std::thread::spawn(|| _ = (enter(0), event()));
        std::thread::sleep(A_WHILE);
        launch();
    };
    let cases: [(&str, usize, &dyn Fn(), bool); 8] = [
        ("cuEventCreate", held, &|| _ = event(), true),
        ("cuStreamCreate", held, &|| _ = stream(), true),
        ("cuMemAlloc", held, &|| _ = allocate(4), true),
        ("cuMemHostAlloc", held, &|| _ = pinned(4), true),
        ("cuMemHostRegister", held, &|| ok!(cuMemHostRegister_v2(host, MIB, 0)), true),
        ("mapping", held, &|| _ = map(0, &[chunk(0, NO_HANDLE)]), false),
        ("a launch", held, &launch_beside_a_blocked_call, false),
        ("a launch beside the legacy stream", 0, &launch, true),
    ];
    for (name, held, call, waits) in cases {
        let (gate, (entered, is_entered)) = (Gate::new(), std::sync::mpsc::channel());
        gate.hold(held as _);
        let copier = std::thread::spawn(move || {
            enter(0);
            entered.send(()).unwrap();
            ok!(cuMemcpyDtoHAsync_v2([0u8; 8].as_mut_ptr().cast(), device, 8, held as _));
        });
        is_entered.recv().unwrap();
        std::thread::sleep(4 * A_WHILE);
        waits.then(|| gate.open_after(2 * A_WHILE));
        call();
        assert_eq!(gate.is_open(), waits, "{name}");
        gate.open();
        copier.join().unwrap();
    }
}

fn streams_tell_their_context_priority_and_capture() {
    let context = enter(0);
    let (mut greatest, mut priority, mut owner) = (0, 0, null_mut());
    ok!(cuCtxGetStreamPriorityRange(&mut 0, &mut greatest));
    let stream = get!(cuStreamCreateWithPriority(1, -100));
    ok!(cuStreamGetPriority(stream, &mut priority));
    ok!(cuStreamGetCtx(stream, &mut owner));
    assert_eq!((priority, owner), (greatest, context));

    let capturing = || {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        ok!(cuStreamIsCapturing(stream, &mut status));
        status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE
    };
    let (device, mut graph) = (allocate(8), null_mut());
    set(device, 1, 8);
    ok!(cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED));
    ok!(cuMemsetD8Async(device, 2, 8, stream));
    assert!(capturing());
    ok!(cuStreamEndCapture(stream, &mut graph));
    ok!(cuGraphDestroy(graph));
    ok!(cuStreamSynchronize(stream));
    assert_eq!((capturing(), download(device, 8)), (false, vec![1; 8]));
}

fn queues_are_held() {
    enter(0);
    let (fill, memory, gate, urgent) =
        (Fill::load(), allocate(8), Gate::new(), get!(cuStreamCreateWithPriority(1, -5)));
    assert_eq!(fill.run(memory, 8, 0), 0);
    let with_one_more_waiting = |waiting| {
        gate.hold(waiting);
        assert_eq!(fill.launch(waiting, memory, 8, 0), 0);
        sleep(4 * A_WHILE);
        assert_eq!(fill.launch(urgent, memory, 8, 0), 0);
        sleep(10 * A_WHILE);
        code!(cuStreamQuery(urgent))
    };
    let queries = [stream(), stream()].map(with_one_more_waiting);
    gate.open();
    ok!(cuCtxSynchronize());
    assert_eq!(queries, [0, 600]);
}
