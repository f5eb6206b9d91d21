//! `CUresult`.

use std::ffi::CStr;

/// A `CUresult` other than success. Injected faults may carry any number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Error(pub u32);

/// What a function of the driver gives.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Fails with `error` unless `condition` holds.
pub fn ensure(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

/// What a code is called.
pub struct Description {
    /// By the driver.
    pub name: &'static CStr,
    /// By the runtime, whose codes have the same numbers.
    pub runtime_name: &'static CStr,
    /// For people.
    pub text: &'static CStr,
}

macro_rules! errors {
    ($($name:ident = $code:literal, $runtime:literal, $text:literal;)*) => {
        impl Error {
            $(#[doc = concat!("`cudaError", $runtime, "`.")] pub const $name: Self = Self($code);)*
        }

        /// The names of a code.
        pub fn describe(code: u32) -> Option<Description> {
            let (name, runtime, text) = match code {
                0 => ("CUDA_SUCCESS\0", "cudaSuccess\0", c"no error"),
                $($code => (concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!("cudaError", $runtime, "\0"), $text),)*
                _ => return None,
            };
            let terminated = |name: &'static str| CStr::from_bytes_with_nul(name.as_bytes()).ok();
            Some(Description { name: terminated(name)?, runtime_name: terminated(runtime)?, text })
        }
    };
}

errors! {
    INVALID_VALUE = 1, "InvalidValue", c"invalid argument";
    OUT_OF_MEMORY = 2, "MemoryAllocation", c"out of memory";
    NOT_INITIALIZED = 3, "InitializationError", c"initialization error";
    DEINITIALIZED = 4, "CudartUnloading", c"the driver is shutting down";
    DEVICE_UNAVAILABLE = 46, "DevicesUnavailable", c"the device is busy or unavailable";
    NO_DEVICE = 100, "NoDevice", c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, "InvalidDevice", c"invalid device ordinal";
    INVALID_IMAGE = 200, "InvalidKernelImage", c"the kernel image is invalid";
    INVALID_CONTEXT = 201, "DeviceUninitialized", c"invalid device context";
    MAP_FAILED = 205, "MapBufferObjectFailed", c"the mapping failed";
    ALREADY_MAPPED = 208, "AlreadyMapped", c"the resource is already mapped";
    NO_BINARY_FOR_GPU = 209, "NoKernelImageForDevice", c"no kernel image is available for this device";
    ECC_UNCORRECTABLE = 214, "ECCUncorrectable", c"uncorrectable ECC error";
    UNSUPPORTED_LIMIT = 215, "UnsupportedLimit", c"the limit is not supported";
    PEER_ACCESS_UNSUPPORTED = 217, "PeerAccessUnsupported", c"these two devices have no peer access";
    INVALID_PTX = 218, "InvalidPtx", c"the PTX does not compile";
    NVLINK_UNCORRECTABLE = 220, "NvlinkUncorrectable", c"uncorrectable NVLink error";
    JIT_COMPILER_NOT_FOUND = 221, "JitCompilerNotFound", c"the driver has no compiler for PTX";
    UNSUPPORTED_PTX_VERSION = 222, "UnsupportedPtxVersion", c"the PTX is newer than the driver";
    INVALID_SOURCE = 300, "InvalidSource", c"the source is invalid";
    FILE_NOT_FOUND = 301, "FileNotFound", c"file not found";
    SHARED_OBJECT_SYMBOL_NOT_FOUND = 302, "SharedObjectSymbolNotFound", c"a shared object lacks a symbol";
    OPERATING_SYSTEM = 304, "OperatingSystem", c"a call to the operating system failed";
    INVALID_HANDLE = 400, "InvalidResourceHandle", c"invalid resource handle";
    ILLEGAL_STATE = 401, "IllegalState", c"the operation is not valid in this state";
    NOT_FOUND = 500, "SymbolNotFound", c"named symbol not found";
    NOT_READY = 600, "NotReady", c"device not ready";
    ILLEGAL_ADDRESS = 700, "IllegalAddress", c"an illegal memory access was encountered";
    LAUNCH_OUT_OF_RESOURCES = 701, "LaunchOutOfResources", c"the launch needs too many resources";
    LAUNCH_TIMEOUT = 702, "LaunchTimeout", c"the launch timed out";
    LAUNCH_INCOMPATIBLE_TEXTURING = 703, "LaunchIncompatibleTexturing", c"incompatible texturing mode";
    PEER_ACCESS_ALREADY_ENABLED = 704, "PeerAccessAlreadyEnabled", c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, "PeerAccessNotEnabled", c"peer access has not been enabled";
    PRIMARY_CONTEXT_ACTIVE = 708, "SetOnActiveProcess", c"the primary context is active";
    CONTEXT_IS_DESTROYED = 709, "ContextIsDestroyed", c"the context is destroyed";
    ASSERT = 710, "Assert", c"device-side assert triggered";
    TOO_MANY_PEERS = 711, "TooManyPeers", c"too many peers";
    HOST_MEMORY_ALREADY_REGISTERED = 712, "HostMemoryAlreadyRegistered", c"part of the range is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, "HostMemoryNotRegistered", c"the pointer is not that of a registered range";
    HARDWARE_STACK_ERROR = 714, "HardwareStackError", c"hardware stack error";
    ILLEGAL_INSTRUCTION = 715, "IllegalInstruction", c"illegal instruction";
    MISALIGNED_ADDRESS = 716, "MisalignedAddress", c"misaligned address";
    INVALID_ADDRESS_SPACE = 717, "InvalidAddressSpace", c"an operation does not suit its address space";
    INVALID_PC = 718, "InvalidPc", c"invalid program counter";
    LAUNCH_FAILED = 719, "LaunchFailure", c"unspecified launch failure";
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, "CooperativeLaunchTooLarge", c"too many blocks for a cooperative launch";
    NOT_PERMITTED = 800, "NotPermitted", c"operation not permitted";
    NOT_SUPPORTED = 801, "NotSupported", c"operation not supported";
    SYSTEM_NOT_READY = 802, "SystemNotReady", c"the system is not ready";
    SYSTEM_DRIVER_MISMATCH = 803, "SystemDriverMismatch", c"the display driver does not match the CUDA driver";
    STREAM_CAPTURE_UNSUPPORTED = 900, "StreamCaptureUnsupported", c"not permitted while the stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, "StreamCaptureInvalidated", c"an earlier error ended the capture";
    STREAM_CAPTURE_MERGE = 902, "StreamCaptureMerge", c"two captures would be merged";
    STREAM_CAPTURE_UNMATCHED = 903, "StreamCaptureUnmatched", c"the capture did not begin on this stream";
    STREAM_CAPTURE_UNJOINED = 904, "StreamCaptureUnjoined", c"a stream that was forked from the capture has not joined it again";
    STREAM_CAPTURE_ISOLATION = 905, "StreamCaptureIsolation", c"a capture would depend on work outside it";
    STREAM_CAPTURE_IMPLICIT = 906, "StreamCaptureImplicit", c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, "CapturedEvent", c"the event was last recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, "StreamCaptureWrongThread", c"the capture began on another thread";
    GRAPH_EXEC_UPDATE_FAILURE = 910, "GraphExecUpdateFailure", c"the graph cannot be updated in place";
    INVALID_CLUSTER_SIZE = 912, "InvalidClusterSize", c"the cluster size is invalid";
    UNKNOWN = 999, "Unknown", c"unknown error";
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        use rustix::io::Errno;
        match errno {
            Errno::NOMEM | Errno::NOSPC | Errno::FBIG => Self::OUT_OF_MEMORY,
            _ => Self::OPERATING_SYSTEM,
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        rustix::io::Errno::from_io_error(&error).map_or(Self::OPERATING_SYSTEM, Self::from)
    }
}
