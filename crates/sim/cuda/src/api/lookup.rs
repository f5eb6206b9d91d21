//! Names: of errors, and of functions by CUDA version.

use std::ffi::c_char;

use crate::abi::{Out, Text};
use crate::driver::VERSION;
use crate::error::{Error, Result, describe, ensure};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;

/// `CUdriverProcAddressQueryResult`.
#[derive(Clone, Copy)]
enum Status {
    Found = 0,
    NoSuchSymbol = 1,
    VersionTooOld = 2,
}

/// The CUDA version that brought a symbol, as in cudaTypedefs.h.
fn introduced(symbol: &str) -> i32 {
    match symbol {
        "cuCtxGetDevice_v2" | "cuCtxSynchronize_v2" => 13000,
        "cuEventElapsedTime_v2" | "cuStreamGetDevice" => 12080,
        "cuCtxCreate_v4" | "cuStreamGetCtx_v2" => 12050,
        "cuFuncGetParamInfo" | "cuFuncLoad" => 12040,
        "cuMemAdvise_v2" | "cuMemPrefetchAsync_v2" => 12020,
        "cuGetProcAddress_v2" | "cuCtxGetId" | "cuStreamGetId" => 12000,
        "cuCtxCreate_v3" | "cuDeviceGetUuid_v2" => 11040,
        "cuGraphInstantiateWithFlags" => 11040,
        "cuGetProcAddress" | "cuStreamGetCaptureInfo_v2" => 11030,
        _ if symbol.contains("UserObject") => 11030,
        "cuMemAllocAsync" | "cuMemAllocFromPoolAsync" | "cuMemFreeAsync" => 11020,
        "cuIpcOpenMemHandle_v2" => 11000,
        "cuStreamBeginCapture_v2" => 10010,
        "cuMemHostRegister_v2" => 6050,
        "cuMemAllocManaged" => 6000,
        "cuCtxDestroy_v2" | "cuCtxPopCurrent_v2" | "cuCtxPushCurrent_v2" => 4000,
        "cuEventDestroy_v2" | "cuStreamDestroy_v2" => 4000,
        _ if symbol.starts_with("cuMemPool") => 11020,
        _ if symbol.starts_with("cuStream") && symbol.contains("Value") => 11070,
        _ if symbol.starts_with("cuDevicePrimaryCtx") && symbol.ends_with("_v2") => 11000,
        _ if symbol.ends_with("_v2") => 3020,
        _ => 2000,
    }
}

/// The newest form of a function that a program built for `version` knows.
fn resolve(name: &str, version: i32, flags: u64) -> (usize, Status) {
    // Callers name a function without its suffixes.
    let forms = ["_v4", "_v3", "_v2", ""].iter().filter(|_| !name.contains('_'));
    let mut forms = forms.filter_map(|suffix| super::find(&format!("{name}{suffix}"))).peekable();
    let missing = if forms.peek().is_some() { Status::VersionTooOld } else { Status::NoSuchSymbol };
    forms.find(|entry| introduced(entry.name) <= version).map_or((0, missing), |entry| {
        let variant = entry.per_thread_address.first().filter(|_| flags == PER_THREAD);
        (variant.unwrap_or(&entry.address)(), Status::Found)
    })
}

fn look_up(name: &Text, function: &Out<usize>, version: i32, flags: u64) -> Result<Status> {
    ensure(version <= VERSION && flags <= PER_THREAD, Error::INVALID_VALUE)?;
    let (address, status) = resolve(name.get()?, version, flags);
    function.set(address).map(|()| status)
}

api! {
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        name.set(std::ptr::null())?;
        name.set(describe(code).ok_or(Error::INVALID_VALUE)?.0.as_ptr())
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        text.set(std::ptr::null())?;
        text.set(describe(code).ok_or(Error::INVALID_VALUE)?.1.as_ptr())
    }

    fn cuGetProcAddress(name: Text, function: Out<usize>, version: i32, flags: u64) {
        ensure(matches!(look_up(&name, &function, version, flags)?, Status::Found), Error::NOT_FOUND)
    }

    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, version: i32, flags: u64, status: Out<u32>) {
        look_up(&name, &function, version, flags).map(|found| status.set_optional(found as u32))
    }
}
