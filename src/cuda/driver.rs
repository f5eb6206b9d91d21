//! The driver's entry points.
//!
//! They come from the library that cudarc uses, but through a table of our own: cudarc panics on a missing
//! symbol, its result type is a closed enum that a newer driver can exceed, and its loader is gone if a program
//! turns on one of its linking features.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUDA_MEMCPY2D;

/// One of the driver's handles. They are pointers in C, but any thread may use them.
pub(crate) type Opaque = usize;
pub(crate) type RawContext = Opaque;
pub(crate) type RawStream = Opaque;
pub(crate) type RawEvent = Opaque;

/// A failure to load or call the CUDA driver.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// The driver library is not installed.
    #[error("no CUDA driver: libcuda.so.1 cannot be loaded; install NVIDIA's driver or use `gpulane sim`")]
    NoDriver,
    /// The driver lacks a function that gpulane calls.
    #[error("the CUDA driver has no {symbol}; gpulane needs a driver for CUDA 12.0 or later")]
    #[non_exhaustive]
    OldDriver {
        /// The missing function.
        symbol: &'static str,
    },
    /// A driver call failed.
    #[error("{call} failed with {} ({code})", error_name(*code))]
    #[non_exhaustive]
    Call {
        /// The function's name.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
    },
}

impl CudaError {
    /// The `CUresult` of a failed call.
    pub fn code(&self) -> Option<u32> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}

impl From<cudarc::driver::DriverError> for CudaError {
    fn from(error: cudarc::driver::DriverError) -> Self {
        Self::Call { call: "a cudarc call", code: error.0 as u32 }
    }
}

/// The `CUresult` values that gpulane tells apart.
pub(crate) mod code {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NO_DEVICE: u32 = 100;
    pub const NOT_READY: u32 = 600;
    pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
    pub const STREAM_CAPTURE_IMPLICIT: u32 = 906;
}

fn error_name(code: u32) -> String {
    let mut name = std::ptr::null();
    let known = table().is_ok_and(|table| {
        // SAFETY: `name` is a valid place for the result.
        unsafe { table.cuGetErrorName(code, &mut name) }.is_ok()
    });
    if !known || name.is_null() {
        return "an unknown CUDA error".into();
    }
    // SAFETY: the driver returned a static C string.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

/// `CUipcMemHandle`, and `CUmemPoolPtrExportData`, which has the same size.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct IpcHandle(pub [u8; 64]);

impl Default for IpcHandle {
    fn default() -> Self {
        Self([0; 64])
    }
}

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(crate) const BY_DESCRIPTOR: c_uint = 1;

// cudarc's versions of the next structures change with its CUDA version feature.

/// `CUmemPoolProps` and `CUmemAllocationProp`, which differ only in how many zeros end them.
#[repr(C)]
pub(crate) struct Properties<const REST: usize>([c_int; 4], [u64; REST]);
pub(crate) type PoolProperties = Properties<9>;
pub(crate) type VmmProperties = Properties<2>;

impl<const REST: usize> Properties<REST> {
    /// Resident memory of this GPU that can be exported by descriptor.
    pub fn exportable(ordinal: usize) -> Self {
        Self([1, BY_DESCRIPTOR as c_int, 1, ordinal as c_int], [0; REST])
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct AccessRights(pub [c_int; 3]);

impl AccessRights {
    pub fn read_write(ordinal: usize) -> Self {
        Self([1, ordinal as c_int, 3])
    }
}

/// Calls a function that has one result parameter, and returns that.
#[inline]
pub(crate) fn out<T: Default>(call: impl FnOnce(*mut T) -> Result<(), CudaError>) -> Result<T, CudaError> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// Turns the result of a query into whether the work has ended.
#[inline]
pub(crate) fn has_ended(query: Result<(), CudaError>) -> Result<bool, CudaError> {
    match query {
        Err(error) if error.code() == Some(code::NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

macro_rules! entry_points {
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            library: &'static libloading::Library,
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn resolve(library: &'static libloading::Library) -> Result<Self, CudaError> {
                Ok(Self {
                    library,
                    // SAFETY: the type is that of the function in cuda.h.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| CudaError::OldDriver { symbol: stringify!($name) })?,)*
                })
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name(&self, $($arg: $type),*) -> Result<(), CudaError> {
                    // SAFETY: the caller upholds the driver's contract for this function.
                    match unsafe { (self.$name)($($arg),*) } {
                        0 => Ok(()),
                        code => Err(CudaError::Call { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuGetErrorName(code: u32, name: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int);

    cuDevicePrimaryCtxRetain(context: *mut RawContext, device: c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int);
    cuCtxGetCurrent(context: *mut RawContext);
    cuCtxSetCurrent(context: RawContext);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint);
    cuCtxEnablePeerAccess(peer: RawContext, flags: c_uint);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);

    cuStreamCreateWithPriority(stream: *mut RawStream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: RawStream);
    cuStreamGetFlags(stream: RawStream, flags: *mut c_uint);
    cuStreamIsCapturing(stream: RawStream, status: *mut c_uint);
    cuStreamGetCaptureInfo_v2(
        stream: RawStream, status: *mut c_uint, id: *mut u64, graph: *mut Opaque, nodes: *mut u64, count: *mut u64
    );
    cuUserObjectCreate(
        object: *mut Opaque, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), count: c_uint, flags: c_uint
    );
    cuUserObjectRelease(object: Opaque, count: c_uint);
    cuGraphRetainUserObject(graph: Opaque, object: Opaque, count: c_uint, flags: c_uint);
    cuStreamQuery(stream: RawStream);
    cuStreamSynchronize(stream: RawStream);
    cuStreamWaitEvent(stream: RawStream, event: RawEvent, flags: c_uint);
    cuStreamWaitValue32_v2(stream: RawStream, word: u64, value: u32, flags: c_uint);
    cuStreamWriteValue32_v2(stream: RawStream, word: u64, value: u32, flags: c_uint);
    cuEventCreate(event: *mut RawEvent, flags: c_uint);
    cuEventRecord(event: RawEvent, stream: RawStream);
    cuEventQuery(event: RawEvent);
    cuEventElapsedTime(milliseconds: *mut f32, start: RawEvent, end: RawEvent);
    cuEventDestroy_v2(event: RawEvent);

    cuModuleLoadData(module: *mut Opaque, image: *const c_char);
    cuModuleLoadDataEx(
        module: *mut Opaque, image: *const c_char, count: c_uint, options: *const c_uint, values: *mut usize
    );
    cuModuleUnload(module: Opaque);
    cuFuncSetAttribute(function: Opaque, attribute: c_uint, value: c_int);
    cuModuleGetFunction(function: *mut Opaque, module: Opaque, name: *const c_char);
    cuLaunchKernel(
        function: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint,
        stream: RawStream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );

    cuMemcpyAsync(dst: u64, src: u64, len: usize, stream: RawStream);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: RawStream);
    cuMemcpyPeerAsync(dst: u64, to: RawContext, src: u64, from: RawContext, len: usize, stream: RawStream);
    cuMemsetD8Async(dst: u64, value: u8, len: usize, stream: RawStream);

    cuPointerGetAttribute(value: *mut u64, attribute: c_uint, ptr: u64);
    cuPointerGetAttributes(count: c_uint, attributes: *const c_uint, values: *const *mut u64, ptr: u64);
    cuMemGetAddressRange_v2(base: *mut u64, size: *mut usize, ptr: u64);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(ptr: *mut u64, size: usize);
    cuMemAllocManaged(ptr: *mut u64, size: usize, flags: c_uint);
    cuMemFree_v2(ptr: u64);
    cuMemHostAlloc(ptr: *mut u64, size: usize, flags: c_uint);
    cuMemFreeHost(ptr: u64);
    cuMemHostRegister_v2(ptr: u64, size: usize, flags: c_uint);
    cuMemHostUnregister(ptr: u64);
    cuMemHostGetDevicePointer_v2(mapped: *mut u64, ptr: u64, flags: c_uint);

    cuIpcGetMemHandle(handle: *mut IpcHandle, ptr: u64);
    cuIpcOpenMemHandle_v2(ptr: *mut u64, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(ptr: u64);

    cuMemPoolCreate(pool: *mut Opaque, properties: *const PoolProperties);
    cuMemPoolDestroy(pool: Opaque);
    cuDeviceGetMemPool(pool: *mut Opaque, device: c_int);
    cuDeviceSetMemPool(device: c_int, pool: Opaque);
    cuMemPoolGetAccess(rights: *mut c_int, pool: Opaque, location: *const [c_int; 2]);
    cuMemPoolSetAccess(pool: Opaque, access: *const AccessRights, count: usize);
    cuMemAllocFromPoolAsync(ptr: *mut u64, size: usize, pool: Opaque, stream: RawStream);
    cuMemFreeAsync(ptr: u64, stream: RawStream);
    cuMemPoolExportToShareableHandle(fd: *mut c_int, pool: Opaque, handle_type: c_uint, flags: u64);
    cuMemPoolImportFromShareableHandle(pool: *mut Opaque, fd: usize, handle_type: c_uint, flags: u64);
    cuMemPoolExportPointer(handle: *mut IpcHandle, ptr: u64);
    cuMemPoolImportPointer(ptr: *mut u64, pool: Opaque, handle: *const IpcHandle);

    cuMemGetAllocationGranularity(size: *mut usize, properties: *const VmmProperties, option: c_uint);
    cuMemCreate(handle: *mut u64, size: usize, properties: *const VmmProperties, flags: u64);
    cuMemRelease(handle: u64);
    cuMemRetainAllocationHandle(handle: *mut u64, ptr: u64);
    cuMemAddressReserve(ptr: *mut u64, size: usize, alignment: usize, hint: u64, flags: u64);
    cuMemAddressFree(ptr: u64, size: usize);
    cuMemMap(ptr: u64, size: usize, offset: usize, handle: u64, flags: u64);
    cuMemUnmap(ptr: u64, size: usize);
    cuMemSetAccess(ptr: u64, size: usize, access: *const AccessRights, count: usize);
    cuMemExportToShareableHandle(fd: *mut c_int, handle: u64, handle_type: c_uint, flags: u64);
    cuMemImportFromShareableHandle(handle: *mut u64, fd: usize, handle_type: c_uint);
}

/// `cuFuncGetParamInfo`: takes a function and a parameter's index, and gives its offset and size.
pub(super) type ParameterQuery = unsafe extern "C" fn(Opaque, usize, *mut usize, *mut usize) -> u32;

impl Driver {
    pub(crate) fn device(&self, ordinal: usize) -> Result<c_int, CudaError> {
        let mut device = 0;
        // SAFETY: `device` is a valid place for the result.
        unsafe { self.cuDeviceGet(&mut device, ordinal as c_int) }.map(|()| device)
    }

    pub(crate) fn attribute(&self, device: c_int, attribute: u32) -> Result<u32, CudaError> {
        let mut value = 0;
        // SAFETY: `value` is a valid place for the result.
        unsafe { self.cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value as u32)
    }

    /// `cuFuncGetParamInfo`, if the driver has it. It came with CUDA 12.4, and an entry in the table would make gpulane
    /// refuse older drivers.
    pub(super) fn parameter_query(&self) -> Option<ParameterQuery> {
        // SAFETY: the type is that of the function in cuda.h.
        unsafe { self.library.get(b"cuFuncGetParamInfo".as_slice()) }.ok().map(|function| *function)
    }
}

/// libcuda, which stays loaded.
pub(super) fn library() -> Option<&'static libloading::Library> {
    static LIBRARY: OnceLock<Option<libloading::Library>> = OnceLock::new();
    // SAFETY: loading libcuda runs only its initialisers.
    let open = |name: &str| unsafe { libloading::Library::new(name) }.ok();
    // In cudarc's order, so that both get the same driver.
    LIBRARY.get_or_init(|| open("libcuda.so").or_else(|| open("libcuda.so.1"))).as_ref()
}

fn table() -> Result<&'static Driver, CudaError> {
    static TABLE: OnceLock<Result<Driver, CudaError>> = OnceLock::new();
    TABLE
        .get_or_init(|| Driver::resolve(library().ok_or(CudaError::NoDriver)?))
        .as_ref()
        .map_err(Clone::clone)
}

static READY: OnceLock<Result<&'static Driver, CudaError>> = OnceLock::new();
static MAX_CONNECTIONS: OnceLock<Option<usize>> = OnceLock::new();

/// The value that `CUDA_DEVICE_MAX_CONNECTIONS` had when [`driver`] started the driver.
pub(super) fn max_connections() -> Option<usize> {
    MAX_CONNECTIONS.get().copied().flatten()
}

/// The driver, if [`driver`] has loaded it.
pub(super) fn initialised() -> Option<&'static Driver> {
    READY.get()?.as_ref().ok().copied()
}

/// The initialised driver. This creates no context.
#[inline]
pub(crate) fn driver() -> Result<&'static Driver, CudaError> {
    let start = || {
        // The driver reads its variables once, as it starts. Reading this one at the same moment gives the same value.
        MAX_CONNECTIONS.get_or_init(|| std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok()?.parse().ok());
        // SAFETY: cuInit takes no pointer.
        table().and_then(|table| unsafe { table.cuInit(0) }.map(|()| table))
    };
    READY.get_or_init(start).clone()
}
