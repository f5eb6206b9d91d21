//! Modules and launches. On a real GPU these also show that the test kernels match their twins.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use gpulane_testkit::Test;

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        cudarc_runs_the_test_kernels,
        a_kernel_writes_pinned_and_registered_memory,
        bad_images_names_and_shapes_are_refused,
    );
    // A fault can disturb the other users of a real GPU.
    tests.extend(
        tests!(any_gpu: an_illegal_address_is_a_sticky_error, a_fault_shows_on_an_idle_stream)
            .into_iter()
            .map(Test::alone),
    );
    tests
}

fn cudarc_runs_the_test_kernels() -> Result<(), DriverError> {
    let context = CudaContext::new(0)?;
    let (stream, module) = (context.new_stream()?, context.load_module(Ptx::from_src(PTX))?);
    let [fill, check, add] =
        ["test_fill", "test_check", "test_add"].map(|name| module.load_function(name).unwrap());
    let shape = LaunchConfig { grid_dim: (3, 2, 1), block_dim: (32, 2, 2), shared_mem_bytes: 0 };
    let (len, delay) = (100_003u64, Duration::from_millis(20));
    let (mut bytes, mut wrong) = (stream.alloc_zeros::<u8>(len as usize)?, stream.alloc_zeros::<u64>(1)?);
    let mut words = stream.clone_htod(&[1, 2, u32::MAX])?;

    let start = Instant::now();
    // SAFETY: the arguments match the kernels' parameters, and the lengths the buffers.
    unsafe {
        let delay = delay.as_nanos() as u64;
        stream.launch_builder(&fill).arg(&mut bytes).arg(&len).arg(&7u32).arg(&delay).launch(shape)?;
        for seed in [7u32, 8] {
            stream.launch_builder(&check).arg(&bytes).arg(&len).arg(&seed).arg(&mut wrong).launch(shape)?;
        }
        stream.launch_builder(&add).arg(&mut words).arg(&3u64).arg(&5u32).launch(shape)?;
    }
    let (seven, eight) = (pattern(len as usize, 7), pattern(len as usize, 8));
    assert!(context.default_stream().clone_dtoh(&bytes)? == seven);
    assert!(start.elapsed() >= delay);
    assert_eq!(stream.clone_dtoh(&wrong)?, [seven.iter().zip(&eight).filter(|(a, b)| a != b).count() as u64]);
    assert_eq!(stream.clone_dtoh(&words)?, [6, 7, 4]);
    drop((bytes, wrong, words, fill, check, add, module, stream));
    context.check_err()
}

fn a_kernel_writes_pinned_and_registered_memory() {
    enter(0);
    let (fill, pinned) = (Fill::load(), pinned(64));
    assert_eq!(fill.run(pinned, 64, 1), 0);
    assert_eq!(peek::<[u8; 64]>(pinned)[..], pattern(64, 1));

    let mut bytes = vec![0u8; MIB];
    let host = bytes.as_mut_ptr().cast();
    ok!(cuMemHostRegister_v2(host, MIB, 3));
    assert_eq!(code!(cuMemHostRegister_v2(host, MIB, 3)), 712);
    assert_eq!(fill.run(get!(cuMemHostGetDevicePointer_v2(host, 0)), MIB, 2), 0);
    ok!(cuMemHostUnregister(host));
    assert_eq!(code!(cuMemHostUnregister(host)), 713);
    assert!(bytes == pattern(MIB, 2));
}

fn bad_images_names_and_shapes_are_refused() {
    enter(0);
    let garbage = code!(cuModuleLoadData(&mut null_mut(), c"not a module".as_ptr().cast()));
    assert!(matches!(garbage, 200 | 218), "{garbage}");
    let module = load_module();
    assert_eq!(code!(cuModuleGetFunction(&mut null_mut(), module, c"missing".as_ptr())), 500);
    let (add, mut zero) = (get!(cuModuleGetFunction(module, c"test_add".as_ptr())), 0u64);
    let mut arguments = [(&raw mut zero).cast(); 3];
    for (threads, expected) in [(0, 1), (2048, 1), (32, 0)] {
        let code = code!(cuLaunchKernel(
            add,
            1,
            1,
            1,
            threads,
            1,
            1,
            0,
            null_mut(),
            arguments.as_mut_ptr(),
            null_mut()
        ));
        assert_eq!(code, expected, "{threads} threads");
    }
    ok!(cuCtxSynchronize());
}

/// An address that no driver hands out.
fn unmapped() -> u64 {
    0x7000
}

fn an_illegal_address_is_a_sticky_error() {
    enter(0);
    let (stream, event) = (stream(), event());
    assert_eq!(Fill::load().run(unmapped(), 8, 0), 700);
    assert_eq!(code!(cuMemAlloc_v2(&mut 0, 8)), 700);
    assert_eq!(code!(cuStreamSynchronize(stream)), 700);
    assert_eq!(code!(cuEventRecord(event, stream)), 700);
}

fn a_fault_shows_on_an_idle_stream() {
    enter(0);
    let (busy, idle, start) = (stream(), stream(), Instant::now());
    assert_eq!(Fill::load().launch(busy, unmapped(), 8, 0), 0);
    while code!(cuStreamQuery(idle)) == 0 && start.elapsed() < Duration::from_secs(5) {}
    assert_eq!(code!(cuStreamQuery(idle)), 700);
}
