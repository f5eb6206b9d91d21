//! What a program with one server may rely on beyond the driver's contract.

use std::ffi::CString;
use std::ptr::null_mut;

use gpulane_testkit::Test;

use crate::rig::*;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    tests!(any_gpu:
        queued_work_costs_no_round_trip,
        one_threads_wait_holds_up_no_other,
        pinned_memory_is_read_when_the_stream_comes_to_it,
        a_download_is_in_place_before_anything_says_so,
        a_blocking_upload_follows_a_host_function_that_fills_its_source,
        a_host_function_holds_up_no_other_streams_upload,
        late_uploads_go_on_beside_calls_that_wait_for_the_whole_gpu,
        copies_may_exceed_the_servers_staging_memory,
        a_library_loads_with_options_and_launches_its_kernel,
        a_pool_gives_a_block_to_another_stream_only_after_its_free,
        what_is_not_supported_fails_and_is_named_once,
        a_queued_call_that_fails_is_reported_by_the_next_wait,
        a_large_module_is_sent_once,
        a_copy_stays_within_its_allocation,
        a_reset_ends_registrations,
        a_program_may_have_closed_its_standard_streams,
    )
}

fn host(address: u64, len: usize) -> &'static mut [u8] {
    // SAFETY: the tests pass pinned memory that they never free, once no stream uses it.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
}

fn queued_work_costs_no_round_trip() {
    let log = run(|_| {
        enter(0);
        let (fill, stream, page) = (Fill::load(), stream(), pinned(64));
        for seed in 0..500 {
            let (memory, event) = (get!(cuMemAllocAsync(64, stream)), event());
            assert_eq!(fill.launch(stream, memory, 64, seed), 0);
            ok!(cuMemcpyAsync(page, memory, 64, stream));
            assert_eq!(attribute(memory, CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE), 2);
            ok!(cuEventRecord(event, stream));
            ok!(cuEventDestroy_v2(event));
            ok!(cuMemFreeAsync(memory, stream));
        }
        ok!(cuStreamSynchronize(stream));
        assert_eq!(host(page, 64), pattern(64, 499));
    });
    assert!(traffic(&log)[0] <= 10, "{log}");
}

fn one_threads_wait_holds_up_no_other() {
    run(|_| {
        enter(0);
        let (fill, memory, gate) = (Fill::load(), allocate(64), Gate::new());
        let (held, free, page) = (stream() as usize, stream(), pinned(64));
        gate.hold(held as _);
        let waiters = [(); 8].map(|()| std::thread::spawn(move || code!(cuStreamSynchronize(held as _))));
        std::thread::sleep(A_WHILE);
        assert_eq!(fill.launch(free, memory, 64, 3), 0);
        ok!(cuMemcpyAsync(page, memory, 64, free));
        ok!(cuStreamSynchronize(free));
        assert!(!gate.is_open() && host(page, 64) == pattern(64, 3));
        gate.open();
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [0; 8]);
    });
}

fn pinned_memory_is_read_when_the_stream_comes_to_it() {
    run(|_| {
        enter(0);
        let len = 3 * MIB + 5;
        let (fill, stream, page, [first, second]) =
            (Fill::load(), stream(), pinned(len), [len; 2].map(allocate));
        for seed in 0..5 {
            assert_eq!(fill.launch(stream, first, len, seed), 0);
            ok!(cuMemcpyAsync(page, first, len, stream));
            ok!(cuMemcpyAsync(second, page, len, stream));
            ok!(cuStreamSynchronize(stream));
            assert!(download(second, len) == pattern(len, seed));
        }
        let gate = Gate::new();
        gate.hold(stream);
        ok!(cuMemcpyAsync(second, page, len, stream));
        host(page, len).fill(7);
        gate.open();
        ok!(cuStreamSynchronize(stream));
        assert!(download(second, len) == vec![7; len]);
    });
}

fn a_download_is_in_place_before_anything_says_so() {
    const LEN: usize = 4 * MIB;
    unsafe extern "C" fn copy_last_to_first(page: *mut std::ffi::c_void) {
        poke(page as u64, !peek::<u8>(page as u64 + LEN as u64 - 1));
    }
    run(|_| {
        enter(0);
        let (stream, event, memory, page) = (stream(), event(), allocate(LEN), pinned(LEN));
        let waits: [&dyn Fn() -> bool; 5] = [
            &|| code!(cuStreamSynchronize(stream)) == 0,
            &|| code!(cuStreamQuery(stream)) == 0,
            &|| code!(cuEventSynchronize(event)) == 0,
            &|| code!(cuEventQuery(event)) == 0,
            &|| code!(cuCtxSynchronize()) == 0,
        ];
        for (byte, is_done) in (1..).zip(waits.iter().cycle().take(20)) {
            ok!(cuMemsetD8Async(memory, byte, LEN, stream));
            ok!(cuMemcpyAsync(page, memory, LEN, stream));
            ok!(cuEventRecord(event, stream));
            while !is_done() {}
            assert_eq!(peek::<u8>(page + LEN as u64 - 1), byte);
        }
        ok!(cuMemsetD8Async(memory, 99, LEN, stream));
        ok!(cuMemcpyAsync(page, memory, LEN, stream));
        ok!(cuLaunchHostFunc(stream, Some(copy_last_to_first), page as _));
        ok!(cuStreamSynchronize(stream));
        assert_eq!(peek::<u8>(page), !99);
    });
}

fn a_blocking_upload_follows_a_host_function_that_fills_its_source() {
    unsafe extern "C" fn fill(word: *mut std::ffi::c_void) {
        std::thread::sleep(A_WHILE);
        poke(word as u64, [7u8; 8]);
    }
    run(|_| {
        enter(0);
        let (memory, source) = (allocate(8), Box::into_raw(Box::new([0u8; 8])));
        ok!(cuLaunchHostFunc(null_mut(), Some(fill), source.cast()));
        ok!(cuMemcpyHtoD_v2(memory, source.cast(), 8));
        assert_eq!(download(memory, 8), [7; 8]);
    });
}

fn a_host_function_holds_up_no_other_streams_upload() {
    unsafe extern "C" fn wait(word: *mut std::ffi::c_void) {
        eventually("the other stream ends", || peek::<u8>(word as u64) == 1);
    }
    run(|_| {
        enter(0);
        let ([held, free], memory, page) = ([stream(), stream()], allocate(8), pinned(8));
        ok!(cuLaunchHostFunc(held, Some(wait), page as _));
        ok!(cuMemcpyAsync(memory, page, 8, free));
        ok!(cuStreamSynchronize(free));
        poke(page, 1u8);
        ok!(cuStreamSynchronize(held));
    });
}

fn a_library_loads_with_options_and_launches_its_kernel() {
    run(|_| {
        enter(0);
        let (text, memory) = (CString::new(PTX).unwrap(), allocate(64));
        let (mut names, mut values) = ([CUjit_option::CU_JIT_MAX_REGISTERS], [64 as *mut _]);
        let (names, values) = (names.as_mut_ptr(), values.as_mut_ptr());
        let library =
            get!(cuLibraryLoadData(text.as_ptr().cast(), names, values, 1, null_mut(), null_mut(), 0));
        assert_eq!(code!(cuLibraryGetKernel(&mut null_mut(), library, c"missing".as_ptr())), 500);
        let fill = Fill(get!(cuLibraryGetKernel(library, c"test_fill".as_ptr())).cast());
        assert_eq!((fill.run(memory, 64, 1), download(memory, 64)), (0, pattern(64, 1)));
        ok!(cuLibraryUnload(library));
        assert_eq!(fill.launch(null_mut(), memory, 64, 1), 400);
    });
}

/// Loading a module waits for every stream, and holds up other threads' calls meanwhile.
fn late_uploads_go_on_beside_calls_that_wait_for_the_whole_gpu() {
    run(|_| {
        let copy = || {
            enter(0);
            let (stream, page, memory) = (stream(), pinned(8), allocate(16));
            for byte in 1..60 {
                ok!(cuMemsetD8Async(memory, byte, 8, stream));
                ok!(cuMemcpyAsync(page, memory, 8, stream));
                (0..16).for_each(|_| ok!(cuMemcpyAsync(memory + 8, page, 8, stream)));
                ok!(cuModuleUnload(load_module()));
                assert_eq!(download(memory + 8, 8), [byte; 8]);
            }
        };
        [(); 6].map(|()| std::thread::spawn(copy)).into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// The call that releases the stream comes after them.
fn copies_may_exceed_the_servers_staging_memory() {
    run(|_| {
        enter(0);
        let (len, [stream, other], gate) = (80 * MIB + 1, [stream(), stream()], allocate(4));
        let (memory, page, bytes) = (allocate(len), pinned(len), pattern(1_000_003, 1).repeat(84));
        set(gate, 0, 4);
        ok!(cuStreamWaitValue32_v2(stream, gate, 1, 0));
        ok!(cuMemcpyHtoDAsync_v2(memory, bytes.as_ptr().cast(), len, stream));
        ok!(cuMemcpyAsync(page, memory, len, stream));
        ok!(cuStreamWriteValue32_v2(other, gate, 1, 0));
        ok!(cuStreamSynchronize(stream));
        assert!(host(page, len) == &bytes[..len]);
    });
}

fn a_pool_gives_a_block_to_another_stream_only_after_its_free() {
    run(|_| {
        enter(0);
        let (pool, [first, second], gate) =
            (get!(cuDeviceGetDefaultMemPool(0)), [stream(), stream()], Gate::new());
        let reserved = || {
            let (mut bytes, which) = (0usize, CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
            ok!(cuMemPoolGetAttribute(pool, which, (&raw mut bytes).cast()));
            bytes
        };
        let block = get!(cuMemAllocAsync(4 * MIB, first));
        gate.hold(first);
        ok!(cuMemFreeAsync(block, first));
        assert_eq!(get!(cuMemAllocAsync(4 * MIB, first)), block);
        ok!(cuMemFreeAsync(block, first));
        ok!(cuStreamSynchronize(second));
        assert_ne!(get!(cuMemAllocAsync(4 * MIB, second)), block);
        gate.open();
        ok!(cuStreamSynchronize(first));
        assert_eq!((get!(cuMemAllocAsync(4 * MIB, second)), reserved()), (block, 8 * MIB));
        ok!(cuMemFree_v2(block));
        ok!(cuMemPoolTrimTo(pool, 0));
        assert_eq!(reserved(), 4 * MIB);
    });
}

fn what_is_not_supported_fails_and_is_named_once() {
    let log = run(|_| {
        enter(0);
        assert_eq!([(); 2].map(|()| code!(cuMemAllocManaged(&mut 0, 8, 1))), [801; 2]);
        assert_eq!(get!(cuDeviceGetAttribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 0)), 0);
        assert_eq!(Fill::load().launch(null_mut(), pinned(8), 8, 0), 801);
        assert_eq!(code!(cuGetExportTable(&mut std::ptr::null(), &CUuuid { bytes: [1; 16] })), 801);
        let stream = stream();
        assert_eq!(capturing(stream, RELAXED, || code!(cuMemAllocAsync(&mut 0, 8, stream))), (900, 901));
        ok!(cuCtxSynchronize());
    });
    for words in
        ["cuMemAllocManaged is not supported", "pinned host memory", "nvcc -cudart shared", "stream-ordered"]
    {
        assert_eq!(log.matches(words).count(), 1, "{words} in {log}");
    }
}

fn a_queued_call_that_fails_is_reported_by_the_next_wait() {
    let log = run(|_| {
        enter(0);
        let ([first, second], event) = ([stream(), stream()], event());
        ok!(cuStreamWaitEvent(second, event, 0));
        assert_eq!(capturing(first, RELAXED, || code!(cuEventRecord(event, first))), (0, 0));
        // The same call has passed before, and only the server knows that the event is now of a capture that has ended.
        ok!(cuStreamWaitEvent(second, event, 0));
        assert_ne!(code!(cuStreamSynchronize(second)), 0);
        ok!(cuStreamSynchronize(second));
    });
    assert!(log.contains("an earlier cuStreamWaitEvent on device 0 failed"), "{log}");
}

fn a_large_module_is_sent_once() {
    let server = serve(&[]);
    let sent = [(); 2].map(|()| {
        let log = run_on(&format!("{}/0", server.at), |_| {
            enter(0);
            let text = CString::new(format!("{PTX}{}", "// padding\n".repeat(MIB / 11))).unwrap();
            get!(cuModuleGetFunction(get!(cuModuleLoadData(text.as_ptr().cast())), c"test_add".as_ptr()));
        });
        traffic(&log)[1]
    });
    assert!(sent[0] > MIB && sent[1] < 4096, "{sent:?}");
}

fn a_copy_stays_within_its_allocation() {
    run(|_| {
        enter(0);
        let ([first, second], mut bytes) = ([512; 2].map(allocate), [0u8; 1024]);
        set(second, 1, 512);
        assert_eq!(code!(cuMemcpyHtoD_v2(first, bytes.as_ptr().cast(), 513)), 1);
        assert_eq!(code!(cuMemsetD8_v2(first + 1, 0, usize::MAX)), 1);
        ok!(cuMemFree_v2(first));
        assert_eq!(code!(cuMemcpy(bytes.as_mut_ptr() as u64, first, 1)), 1);
        assert_eq!(download(second, 512), [1; 512]);
    });
}

fn a_reset_ends_registrations() {
    run(|_| {
        let mut bytes = vec![0u8; MIB];
        for _ in 0..2 {
            enter(0);
            ok!(cuMemHostRegister_v2(bytes.as_mut_ptr().cast(), MIB, 0));
            ok!(cuDevicePrimaryCtxReset_v2(0));
        }
    });
}

fn a_program_may_have_closed_its_standard_streams() {
    run(|_| {
        // SAFETY: nothing in this process owns them.
        (0..3).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
        enter(0);
        // SAFETY: it only asks.
        assert_eq!([0, 1, 2].map(|descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) }), [-1; 3]);
        set(allocate(8), 1, 8);
    });
}
