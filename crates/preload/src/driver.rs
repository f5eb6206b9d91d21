//! The driver's types, and the functions that this library calls for itself.

use std::ffi::{CStr, c_int, c_uint};
use std::mem::MaybeUninit;

use crate::loader::{self, Address, Cached};

/// A `CUresult` other than success.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Error(pub u32);

impl Error {
    pub const INVALID_VALUE: Self = Self(1);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const INVALID_DEVICE: Self = Self(101);
    pub const INVALID_CONTEXT: Self = Self(201);
    pub const SYMBOL_NOT_FOUND: Self = Self(302);
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

pub(crate) fn check(code: u32) -> Result {
    if code == 0 { Ok(()) } else { Err(Error(code)) }
}

/// The driver's handles, which are only passed back to it.
pub(crate) type Context = usize;
pub(crate) type Stream = usize;
pub(crate) type Event = usize;
pub(crate) type Pool = usize;

/// `CU_STREAM_PER_THREAD`.
pub(crate) const PER_THREAD_STREAM: Stream = 2;

/// A pointer to a result. It may be null.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// `CUmemLocation`.
#[repr(C)]
pub(crate) struct Location {
    kind: c_uint,
    pub id: c_int,
}

impl Location {
    /// The host, one of its NUMA nodes, or the calling thread's node.
    pub fn is_host(&self) -> bool {
        (2..=4).contains(&self.kind)
    }
}

pub(crate) const fn symbol(with_nul: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(with_nul.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("not a C string"),
    }
}

/// Each function is safe to call with references and with handles that came from the driver or
/// from the program, which vouches for its own.
macro_rules! functions {
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case)]
        pub(crate) fn $name($($arg: $type),*) -> Result {
            static ADDRESS: Cached = Cached::new();
            let address = ADDRESS.get(|| loader::in_driver(symbol(concat!(stringify!($name), "\0"))));
            let address = address.ok_or(Error::SYMBOL_NOT_FOUND)?;
            // SAFETY: the type is that of the function in cuda.h.
            check(unsafe { std::mem::transmute::<Address, extern "C" fn($($type),*) -> u32>(address) }($($arg),*))
        }
    )*};
}

functions! {
    cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: c_int);
    cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int);
    cuDeviceGetMemPool(pool: &mut Pool, device: c_int);
    cuCtxGetDevice(device: &mut c_int);
    cuCtxGetCurrent(context: &mut Context);
    cuCtxPushCurrent_v2(context: Context);
    cuCtxPopCurrent_v2(context: &mut Context);
    cuCtxSynchronize();
    cuStreamGetCtx(stream: Stream, context: &mut Context);
    cuStreamIsCapturing(stream: Stream, status: &mut c_uint);
    cuStreamSynchronize(stream: Stream);
    cuStreamWaitEvent(stream: Stream, event: Event, flags: c_uint);
    cuThreadExchangeStreamCaptureMode(mode: &mut c_uint);
    cuEventCreate(event: &mut Event, flags: c_uint);
    cuEventRecord(event: Event, stream: Stream);
    cuEventQuery(event: Event);
    cuEventSynchronize(event: Event);
    cuEventDestroy_v2(event: Event);
    cuMemAllocManaged(address: &mut u64, bytes: usize, flags: c_uint);
    cuMemFree_v2(address: u64);
    cuPointerGetAttribute(value: &mut u64, attribute: c_uint, address: u64);
}

/// Calls a function that has one result parameter, and returns that result.
pub(crate) fn get<T: Default>(call: impl FnOnce(&mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

pub(crate) fn in_context<T>(context: Context, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if get(cuCtxGetCurrent)? == context {
        return work();
    }
    cuCtxPushCurrent_v2(context)?;
    let result = work();
    get(cuCtxPopCurrent_v2).and(result)
}

/// Runs `work` with this thread's capture mode relaxed.
///
/// Otherwise, while any stream is being captured, the driver refuses to allocate or to query an event, and invalidates
/// the capture. A program may call the stream-ordered functions during a capture, so our replacements must work then
/// too.
pub(crate) fn despite_captures<T>(work: impl FnOnce() -> T) -> T {
    const RELAXED: c_uint = 2;
    let mut mode = RELAXED;
    let exchanged = cuThreadExchangeStreamCaptureMode(&mut mode).is_ok();
    let result = work();
    if exchanged {
        let _ = cuThreadExchangeStreamCaptureMode(&mut mode);
    }
    result
}
