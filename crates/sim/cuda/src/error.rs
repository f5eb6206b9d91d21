//! `CUresult`.

use std::ffi::CStr;

/// A `CUresult` other than success. Injected faults may carry any number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Error(pub u32);

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Fails with `error` unless `condition` holds.
pub fn ensure(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        // Some codes only ever arrive by injection.
        #[allow(dead_code)]
        impl Error {
            $(pub const $name: Self = Self($code);)*
        }

        /// The name and the description of a code.
        pub fn describe(code: u32) -> Option<(&'static CStr, &'static CStr)> {
            let (name, text) = match code {
                0 => ("CUDA_SUCCESS\0", c"no error"),
                $($code => (concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
                _ => return None,
            };
            Some((CStr::from_bytes_with_nul(name.as_bytes()).ok()?, text))
        }
    };
}

errors! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    DEINITIALIZED = 4, c"the driver is shutting down";
    DEVICE_UNAVAILABLE = 46, c"the device is busy or unavailable";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"the kernel image is invalid";
    INVALID_CONTEXT = 201, c"invalid device context";
    MAP_FAILED = 205, c"the mapping failed";
    ALREADY_MAPPED = 208, c"the resource is already mapped";
    NO_BINARY_FOR_GPU = 209, c"the simulated driver has no host twin of this kernel";
    ECC_UNCORRECTABLE = 214, c"uncorrectable ECC error";
    UNSUPPORTED_LIMIT = 215, c"the limit is not supported";
    PEER_ACCESS_UNSUPPORTED = 217, c"these two devices have no peer access";
    INVALID_PTX = 218, c"the PTX does not compile";
    NVLINK_UNCORRECTABLE = 220, c"uncorrectable NVLink error";
    UNSUPPORTED_PTX_VERSION = 222, c"the PTX is newer than the driver";
    FILE_NOT_FOUND = 301, c"file not found";
    OPERATING_SYSTEM = 304, c"a call to the operating system failed";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the operation is not valid in this state";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    LAUNCH_OUT_OF_RESOURCES = 701, c"the launch needs too many resources";
    LAUNCH_TIMEOUT = 702, c"the launch timed out";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access has not been enabled";
    CONTEXT_IS_DESTROYED = 709, c"the context is destroyed";
    ASSERT = 710, c"a device-side assertion failed";
    TOO_MANY_PEERS = 711, c"too many peers";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"part of the range is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the pointer is not that of a registered range";
    ILLEGAL_INSTRUCTION = 715, c"illegal instruction";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"not permitted while the stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, c"an earlier error ended the capture";
    STREAM_CAPTURE_MERGE = 902, c"two captures would be merged";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture did not begin on this stream";
    STREAM_CAPTURE_UNJOINED = 904, c"a stream that was forked from the capture has not joined it again";
    STREAM_CAPTURE_ISOLATION = 905, c"a capture would depend on work outside it";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, c"the event was last recorded in a capture";
    UNKNOWN = 999, c"unknown error";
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
