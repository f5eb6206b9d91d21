//! Counters and faults of the simulated driver.
//!
//! Each acts on this process, unless it says otherwise. A device is a CUDA ordinal. A function is
//! named as in cuda.h: `cuMemAlloc` covers `cuMemAlloc_v2` too. Everything here panics on a real driver.

use std::ffi::{CString, c_char};
use std::time::Duration;

fn symbol(name: &str) -> *mut libc::c_void {
    assert!(crate::is_simulated(), "{name} needs the simulated driver");
    // SAFETY: both names are terminated, and loading the driver runs nothing but its initialisers.
    let address = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "cannot load the simulated driver");
        libc::dlsym(library, text(name).as_ptr())
    };
    assert!(!address.is_null(), "this libcuda has no {name}");
    address
}

fn text(name: &str) -> CString {
    CString::new(name).expect("a name has no NUL")
}

macro_rules! call {
    ($name:ident($($value:expr => $type:ty),*)) => {{
        // SAFETY: the types are those in crates/sim/cuda/src/api/control.rs, or in cuda.h.
        let code = unsafe {
            type Function = unsafe extern "C" fn($($type),*) -> u32;
            std::mem::transmute::<*mut libc::c_void, Function>(symbol(stringify!($name)))($($value),*)
        };
        assert_eq!(code, 0, "{} failed", stringify!($name));
    }};
}

fn init() {
    call!(cuInit(0 => u32));
}

/// How often `function` has been called, failures included. Panics on an unknown name.
pub fn call_count(function: &str) -> u64 {
    let mut count = 0;
    call!(gpulaneSimCallCount(text(function).as_ptr() => *const c_char, &mut count => *mut u64));
    count
}

fn fail(function: &str, skip: u64, count: u64, code: u32) {
    let name = text(function);
    call!(gpulaneSimFailCalls(name.as_ptr() => *const c_char, skip => u64, count => u64, code => u32));
}

/// Makes the `nth` call of `function` from now, counting from 1, do nothing and return `code`.
pub fn fail_nth_call(function: &str, nth: u64, code: u32) {
    fail(function, nth.checked_sub(1).expect("the next call is number 1"), 1, code);
}

/// Makes every call of `function` do nothing and return `code`, until [`stop_failing`].
pub fn fail_every_call(function: &str, code: u32) {
    fail(function, 0, u64::MAX, code);
}

/// Takes back the failures planned for `function`.
pub fn stop_failing(function: &str) {
    fail(function, 0, 0, 1);
}

/// Faults the device's contexts as a bad kernel would: queued work is dropped and calls return `code`.
pub fn raise_sticky_error(device: usize, code: u32) {
    call!(gpulaneSimRaiseStickyError(device as i32 => i32, code => u32));
}

fn set_lossy(first: usize, second: usize, lose: bool) {
    init();
    for (from, to) in [(first, second), (second, first)] {
        call!(gpulaneSimLosePeerWrites(from as i32 => i32, to as i32 => i32, lose.into() => i32));
    }
}

/// Makes copies between two devices, and the writes of one's kernels to the other's memory, succeed
/// without effect, as behind a bad IOMMU. It holds for every process of the machine.
pub fn lose_peer_writes(first: usize, second: usize) {
    set_lossy(first, second, true);
}

/// Undoes [`lose_peer_writes`].
pub fn restore_peer_writes(first: usize, second: usize) {
    set_lossy(first, second, false);
}

/// Makes writes from one GPU into another's pool memory succeed without effect, while other memory works.
pub fn lose_pool_writes() {
    call!(gpulaneSimLosePoolWrites());
}

/// How many imported allocations are mapped: from IPC handles, pools and descriptors.
pub fn open_imports() -> u64 {
    init();
    let mut count = 0;
    call!(gpulaneSimOpenImports(&mut count => *mut u64));
    count
}

/// How much host memory is pinned or registered.
pub fn pinned_bytes() -> u64 {
    init();
    let mut bytes = 0;
    call!(gpulaneSimPinnedBytes(&mut bytes => *mut u64));
    bytes
}

/// Makes pinning fail with "out of memory" where it would take [`pinned_bytes`] past `bytes`.
pub fn limit_pinned_bytes(bytes: u64) {
    call!(gpulaneSimLimitPinnedBytes(bytes => u64));
}

/// Makes every piece of work on every stream start this much later, so that a missing wait shows.
pub fn delay_streams(delay: Duration) {
    call!(gpulaneSimDelayStreams(u64::try_from(delay.as_nanos()).unwrap_or(u64::MAX) => u64));
}
