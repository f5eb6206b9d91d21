//! Short forms of raw driver calls.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

pub use cudarc::driver::sys::*;

pub const MIB: usize = 1 << 20;
pub const PTX: &str = include_str!("../kernels/kernels.ptx");
pub const POSIX_FD: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
pub const NO_HANDLE: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE;

/// The `CUresult` of a call, as a number.
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {{
        // Calls nest.
        #[allow(unused_unsafe)]
        // SAFETY: each test passes pointers that are valid for as long as cuda.h demands.
        let result = unsafe { cudarc::driver::sys::$name($($argument),*) };
        result as u32
    }};
}

/// A call that must succeed.
macro_rules! ok {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!(code!($name($($argument),*)), 0, stringify!($name))
    };
}

/// The result of a call that must succeed and that takes a place for it first.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = std::mem::MaybeUninit::zeroed();
        ok!($name(result.as_mut_ptr() $(, $argument)*));
        $crate::support::written(result)
    }};
}

/// Tests named after their module and function.
macro_rules! tests {
    ($constructor:ident $machine:literal: $($name:ident),* $(,)?) => {
        vec![$(gpulane_testkit::Test::$constructor(tests!(@name $name), $machine, $name)),*]
    };
    ($constructor:ident: $($name:ident),* $(,)?) => {
        vec![$(gpulane_testkit::Test::$constructor(tests!(@name $name), $name)),*]
    };
    (@name $name:ident) => {
        format!("{}::{}", module_path!().split_once("::").map_or("", |(_, module)| module), stringify!($name))
    };
}

/// For `get!`.
pub fn written<T>(result: std::mem::MaybeUninit<T>) -> T {
    // SAFETY: the call succeeded, so it wrote the result.
    unsafe { result.assume_init() }
}

/// Makes a device's primary context current.
pub fn enter(device: i32) -> CUcontext {
    ok!(cuInit(0));
    let context = get!(cuDevicePrimaryCtxRetain(device));
    ok!(cuCtxSetCurrent(context));
    context
}

/// A stream that does not wait for the legacy one.
pub fn stream() -> CUstream {
    get!(cuStreamCreate(1))
}

pub fn event() -> CUevent {
    get!(cuEventCreate(CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
}

pub fn allocate(len: usize) -> u64 {
    get!(cuMemAlloc_v2(len))
}

pub fn pinned(len: usize) -> u64 {
    // Portable and mapped.
    get!(cuMemHostAlloc(len, 3)) as u64
}

/// Reads pinned or managed memory.
pub fn peek<T: Copy>(address: u64) -> T {
    // SAFETY: the tests pass an aligned address of memory that the CPU can read.
    unsafe { (address as *const T).read_volatile() }
}

pub fn poke<T: Copy>(address: u64, value: T) {
    // SAFETY: as in `peek`.
    unsafe { (address as *mut T).write_volatile(value) }
}

pub fn set(address: u64, byte: u8, len: usize) {
    ok!(cuMemsetD8_v2(address, byte, len));
    ok!(cuCtxSynchronize());
}

pub fn upload(address: u64, bytes: &[u8]) {
    ok!(cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()));
    ok!(cuCtxSynchronize());
}

pub fn download(address: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0u8; len];
    ok!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, len));
    bytes
}

pub fn free_memory() -> usize {
    let (mut free, mut total) = (0, 0);
    ok!(cuMemGetInfo_v2(&mut free, &mut total));
    free
}

/// A `CUpointer_attribute`, widened to 64 bits.
pub fn attribute(address: u64, mut which: CUpointer_attribute) -> u64 {
    let mut value = 0u64;
    ok!(cuPointerGetAttributes(1, &mut which, &mut (&raw mut value).cast(), address));
    value
}

pub fn location(device: i32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

pub fn read_write(device: i32) -> CUmemAccessDesc {
    CUmemAccessDesc {
        location: location(device),
        flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

pub fn exportable_pool(device: i32) -> CUmemoryPool {
    // SAFETY: all zeros is a valid value of this C struct.
    let mut properties: CUmemPoolProps = unsafe { std::mem::zeroed() };
    properties.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    (properties.handleTypes, properties.location) = (POSIX_FD, location(device));
    get!(cuMemPoolCreate(&properties))
}

pub const CHUNK: usize = 2 * MIB;

/// Physical memory of one [`CHUNK`].
pub fn chunk(device: i32, handle_type: CUmemAllocationHandleType) -> CUmemGenericAllocationHandle {
    // SAFETY: all zeros is a valid value of this C struct.
    let mut properties: CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    (properties.requestedHandleTypes, properties.location) = (handle_type, location(device));
    get!(cuMemCreate(CHUNK, &properties, 0))
}

/// Maps chunks side by side for a device, and lets go of their handles.
pub fn map(device: i32, chunks: &[CUmemGenericAllocationHandle]) -> u64 {
    let start = get!(cuMemAddressReserve(chunks.len() * CHUNK, 0, 0, 0));
    for (index, &chunk) in chunks.iter().enumerate() {
        ok!(cuMemMap(start + (index * CHUNK) as u64, CHUNK, 0, chunk, 0));
        ok!(cuMemRelease(chunk));
    }
    ok!(cuMemSetAccess(start, chunks.len() * CHUNK, &read_write(device), 1));
    start
}

/// The bytes that `test_fill` writes.
pub fn pattern(len: usize, seed: u32) -> Vec<u8> {
    let byte =
        |index: u32| index.wrapping_mul(2_654_435_761).wrapping_add(seed.wrapping_mul(0x9E37_79B9)) >> 24;
    (0..len as u32).map(|index| byte(index) as u8).collect()
}

pub fn load_module() -> CUmodule {
    let text = CString::new(PTX).unwrap();
    get!(cuModuleLoadData(text.as_ptr().cast()))
}

/// `test_fill`, in the context that was current when it was loaded.
pub struct Fill(pub CUfunction);

impl Fill {
    pub fn load() -> Self {
        Self(get!(cuModuleGetFunction(load_module(), c"test_fill".as_ptr())))
    }

    pub fn launch(&self, stream: CUstream, mut address: u64, mut len: usize, mut seed: u32) -> u32 {
        let mut delay = 0u64;
        let mut arguments: [*mut c_void; 4] = [
            (&raw mut address).cast(),
            (&raw mut len).cast(),
            (&raw mut seed).cast(),
            (&raw mut delay).cast(),
        ];
        code!(cuLaunchKernel(self.0, 8, 1, 1, 128, 1, 1, 0, stream, arguments.as_mut_ptr(), null_mut()))
    }

    /// Launches it and gives the result of waiting for it.
    pub fn run(&self, address: u64, len: usize, seed: u32) -> u32 {
        assert_eq!(self.launch(null_mut(), address, len, seed), 0);
        code!(cuCtxSynchronize())
    }
}

/// A word that holds streams back until it is opened, so that no test depends on timing.
#[derive(Clone, Copy)]
pub struct Gate(&'static AtomicU32);

impl Gate {
    pub fn new() -> Self {
        // SAFETY: pinned memory is aligned, and this is never freed.
        let gate = Self(unsafe { AtomicU32::from_ptr(pinned(4) as *mut u32) });
        gate.0.store(0, SeqCst);
        // A call that wrongly waits then fails an assertion instead of hanging.
        gate.open_after(Duration::from_secs(20));
        gate
    }

    pub fn hold(self, stream: CUstream) {
        ok!(cuStreamWaitValue32_v2(stream, self.0.as_ptr() as u64, 1, 0));
    }

    pub fn open(self) {
        self.0.store(1, SeqCst);
    }

    pub fn is_open(self) -> bool {
        self.0.load(SeqCst) == 1
    }

    pub fn open_after(self, delay: Duration) {
        thread::spawn(move || {
            thread::sleep(delay);
            self.open();
        });
    }
}

/// Long enough for work that is wrongly free to run to have done so.
pub const A_WHILE: Duration = Duration::from_millis(50);

pub const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
pub const THREAD_LOCAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
pub const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// Runs `work` while `stream` captures, and gives its result with that of ending the capture.
pub fn capturing<T>(stream: CUstream, mode: CUstreamCaptureMode, work: impl FnOnce() -> T) -> (T, u32) {
    ok!(cuStreamBeginCapture_v2(stream, mode));
    (work(), code!(cuStreamEndCapture(stream, &mut null_mut())))
}

/// Sets this thread's capture mode, and gives the earlier one.
pub fn exchange_mode(mut mode: CUstreamCaptureMode) -> CUstreamCaptureMode {
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    mode
}

/// The address at which kernels of the current context reach this memory, if they do.
pub fn device_pointer(address: u64) -> Option<u64> {
    let (mut seen, which) = (0u64, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
    (code!(cuPointerGetAttribute((&raw mut seen).cast(), which, address)) == 0).then_some(seen)
}
