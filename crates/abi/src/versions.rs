//! `cuGetProcAddress`: which form of a function a program of some CUDA version means.

use crate::error::{Error, Result, ensure};

/// The CUDA version whose driver this is.
pub const VERSION: i32 = 13000;

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;

/// `CUdriverProcAddressQueryResult`.
#[derive(Clone, Copy)]
pub enum Status {
    /// There is a function.
    Found = 0,
    /// The name is unknown.
    NoSuchSymbol = 1,
    /// The function is newer than the version that was asked for.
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
        "cuStreamGetCaptureInfo_v3" => 12030,
        "cuGraphExecUpdate_v2" | "cuGetProcAddress_v2" | "cuCtxGetId" | "cuStreamGetId" => 12000,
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

/// The address of the newest form of a function that a program built for `version` knows, or 0.
///
/// `find` gives a symbol's address. Its second argument asks for the form that uses the thread's default stream.
pub fn resolve(
    name: &str,
    version: i32,
    flags: u64,
    find: impl Fn(&str, bool) -> Option<usize>,
) -> Result<(usize, Status)> {
    ensure(version <= VERSION && flags <= PER_THREAD, Error::INVALID_VALUE)?;
    // Callers name a function without its suffixes.
    let symbols =
        ["_v4", "_v3", "_v2", ""].iter().filter(|_| !name.contains('_')).map(|end| format!("{name}{end}"));
    let mut forms =
        symbols.filter_map(|symbol| Some((find(&symbol, flags == PER_THREAD)?, symbol))).peekable();
    let missing = if forms.peek().is_some() { Status::VersionTooOld } else { Status::NoSuchSymbol };
    let form = forms.find(|(_, symbol)| introduced(symbol) <= version);
    Ok(form.map_or((0, missing), |(address, _)| (address, Status::Found)))
}
