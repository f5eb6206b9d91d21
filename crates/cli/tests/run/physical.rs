//! `cuMemCreate` under `--memory-limit`.

use std::ffi::c_void;

use gpulane::cudarc::driver::sys::{self, CUresult};
use gpulane_testkit::{Channel, Test};

use crate::cuda::*;
use crate::fixtures::{WAYS, client, gpulane_run, stdout, under};

const MIB: usize = 1 << 20;
const LIMITED: &[&str] = &["--managed", "--memory-limit", "64MiB"];

pub fn tests() -> Vec<Test> {
    let limited = |name: &str, body| Test::any_gpu(format!("physical::{name}"), under(&LIMITED[1..], body));
    let mut tests = vec![
        limited("shares_the_limit", shares_the_limit),
        Test::any_gpu("physical::shares_the_limit_with_managed_blocks", under(LIMITED, shares_the_limit)),
        limited("counts_until_released_and_unmapped", counts_until_released_and_unmapped),
        limited("a_retained_handle_keeps_it", a_retained_handle_keeps_it),
        limited("a_failed_call_changes_nothing", a_failed_call_changes_nothing),
        limited("threads_keep_the_count_exact", threads_keep_the_count_exact),
    ];
    for way in WAYS {
        tests.push(Test::any_gpu(format!("physical::is_counted_through_{way}"), move || {
            let output = stdout(&mut gpulane_run(&LIMITED[1..], &[&client(way), way, "create"]));
            assert_eq!(output, "8 of 64 MiB\n8 of 64 MiB\n0 of 64 MiB\n");
        }));
    }
    tests
}

fn create(bytes: usize) -> Result<u64, CUresult> {
    // SAFETY: zero is a value of each field.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let mut handle = 0;
    try_cu!(cuMemCreate(&mut handle, bytes, &properties, 0)).map(|()| handle)
}

fn reserve(bytes: usize) -> u64 {
    let mut address = 0;
    cu!(cuMemAddressReserve(&mut address, bytes, 0, 0, 0));
    address
}

fn used_mib() -> usize {
    let (free, total) = free_and_total();
    (total - free) / MIB
}

fn shares_the_limit(_: &mut Channel) {
    start();
    assert_eq!(create(66 * MIB), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    let (handle, block) = (create(40 * MIB).unwrap(), try_allocate(24 * MIB).unwrap());
    assert_eq!(create(2 * MIB), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));
    assert_eq!(try_allocate(1), Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY));

    cu!(cuMemFree_v2(block));
    cu!(cuMemRelease(handle));
    create(64 * MIB).unwrap();
    assert_eq!(buffer_id(block), None, "a block that was kept for reuse has made room");
}

fn counts_until_released_and_unmapped(_: &mut Channel) {
    start();
    let (base, [first, second]) = (reserve(24 * MIB), [(); 2].map(|()| create(8 * MIB).unwrap()));
    let at = |piece: usize| base + (piece * 8 * MIB) as u64;
    for (piece, handle) in [first, second, first].into_iter().enumerate() {
        cu!(cuMemMap(at(piece), 8 * MIB, 0, handle, 0));
    }
    cu!(cuMemRelease(first));
    cu!(cuMemUnmap(at(0), 16 * MIB));
    assert_eq!(used_mib(), 16, "one has a mapping left, and the other its handle");
    cu!(cuMemUnmap(at(2), 8 * MIB));
    assert_eq!(used_mib(), 8);
    cu!(cuMemRelease(second));
    assert_eq!(used_mib(), 0);
}

fn a_retained_handle_keeps_it(_: &mut Channel) {
    start();
    let (address, handle, mut retained) = (reserve(8 * MIB), create(8 * MIB).unwrap(), [0; 2]);
    cu!(cuMemMap(address, 8 * MIB, 0, handle, 0));
    cu!(cuMemRelease(handle));
    cu!(cuMemRetainAllocationHandle(&mut retained[0], address as *mut c_void));
    cu!(cuMemRetainAllocationHandle(&mut retained[1], (address + 4096) as *mut c_void));
    cu!(cuMemUnmap(address, 8 * MIB));
    for handle in retained {
        assert_eq!(used_mib(), 8);
        cu!(cuMemRelease(handle));
    }
    assert_eq!(used_mib(), 0);
}

fn a_failed_call_changes_nothing(_: &mut Channel) {
    start();
    assert_eq!(create(MIB + 1), Err(CUresult::CUDA_ERROR_INVALID_VALUE));
    let (address, handle) = (reserve(8 * MIB), create(8 * MIB).unwrap());
    try_cu!(cuMemMap(address + 1, 8 * MIB, 0, handle, 0)).unwrap_err();
    cu!(cuMemMap(address, 8 * MIB, 0, handle, 0));
    cu!(cuMemRelease(handle));
    try_cu!(cuMemUnmap(address, 1)).unwrap_err();
    assert_eq!(used_mib(), 8);
    cu!(cuMemUnmap(address, 8 * MIB));
    assert_eq!(used_mib(), 0);
}

fn threads_keep_the_count_exact(_: &mut Channel) {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                start();
                let address = reserve(16 * MIB);
                for _ in 0..50 {
                    let handle = create(16 * MIB).unwrap();
                    cu!(cuMemMap(address, 16 * MIB, 0, handle, 0));
                    cu!(cuMemRelease(handle));
                    cu!(cuMemUnmap(address, 16 * MIB));
                }
            });
        }
    });
    start();
    assert_eq!(used_mib(), 0);
}
