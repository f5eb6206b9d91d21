//! cuBLAS and cuBLASLt. The products run in the server's libraries, and all that only describes one stays here.

pub mod arguments;
mod descriptors;
mod handles;

use std::ffi::{CStr, c_char};

use gpulane_abi::error::{Error, Result};
use gpulane_abi::pointers::Out;
use gpulane_remote_protocol::wire::BLAS_STATUS;

use crate::{calls, runtime};

/// A `cublasStatus_t`.
pub fn status(outcome: Result) -> u32 {
    match outcome {
        Ok(()) => 0,
        Err(Error(code @ BLAS_STATUS..)) => code - BLAS_STATUS,
        Err(Error::NOT_INITIALIZED | Error::NO_DEVICE | Error::INVALID_HANDLE) => 1,
        Err(Error::OUT_OF_MEMORY) => 3,
        Err(Error::INVALID_VALUE) => 7,
        Err(Error::NOT_SUPPORTED) => 15,
        Err(_) => 13,
    }
}

fn name(status: u32) -> &'static CStr {
    match status {
        0 => c"CUBLAS_STATUS_SUCCESS",
        1 => c"CUBLAS_STATUS_NOT_INITIALIZED",
        3 => c"CUBLAS_STATUS_ALLOC_FAILED",
        7 => c"CUBLAS_STATUS_INVALID_VALUE",
        8 => c"CUBLAS_STATUS_ARCH_MISMATCH",
        11 => c"CUBLAS_STATUS_MAPPING_ERROR",
        13 => c"CUBLAS_STATUS_EXECUTION_FAILED",
        14 => c"CUBLAS_STATUS_INTERNAL_ERROR",
        15 => c"CUBLAS_STATUS_NOT_SUPPORTED",
        _ => c"an unknown cuBLAS status",
    }
}

macro_rules! names_of_statuses {
    ($($symbol:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $symbol(status: u32) -> *const c_char {
            name(status).as_ptr()
        }
    )*};
}

names_of_statuses!(cublasGetStatusName cublasGetStatusString cublasLtGetStatusName cublasLtGetStatusString);

/// That of the current device's server.
fn version() -> Result<i32> {
    (0..3).try_fold(0, |version, part| {
        Ok(100 * version + Out::collect(|place| cublasGetProperty(part, place))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    version().unwrap_or(0) as usize
}

exports! { self::status;
    fn cublasGetProperty | cublasLtGetProperty(property: u32, value: Out<i32>) {
        runtime::enter().and_then(|_| calls::cublasGetProperty(property, value)).map(drop)
    }

    fn cublasGetVersion_v2(_handle: u64, place: Out<i32>) {
        place.set(version()?)
    }
}
