//! libcudart 12 and 13, on the driver's functions. The two have the same codes, handles and most structures.

/// Exports functions that first make a context current, as nearly all of the runtime's do.
macro_rules! runtime {
    ($(fn $name:ident $(| $alias:ident)* $([$suffix:ident])? ($($arguments:tt)*) $body:block)*) => {
        exports! { crate::runtime::status; $(fn $name $(| $alias)* $([$suffix])? ($($arguments)*) {
            crate::runtime::enter()?;
            $body.map(drop)
        })* }
    };
}

/// Exports functions that have the arguments of one of the driver's.
macro_rules! same_as {
    ($($name:ident $(| $alias:ident)* $([$suffix:ident])? = $driver:path [$($argument:ident: $type:ty),*];)*) => {
        runtime! { $(fn $name $(| $alias)* $([$suffix])? ($($argument: $type),*) { $driver($($argument),*) })* }
    };
}

mod device;
mod kernels;
mod memory;
mod properties;
mod streams;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};

use gpulane_abi::error::{Error, Result, describe, ensure};
use gpulane_abi::pointers::{Out, Text};
use parking_lot::Mutex;

use crate::client;
use crate::context::{CURRENT, Context};
use crate::driver::device::cuDriverGetVersion;
use crate::driver::lookup::cuGetProcAddress_v2;

/// The runtime's own codes.
const INVALID_CONFIGURATION: Error = Error(9);
const INVALID_PITCH: Error = Error(12);
const INVALID_SYMBOL: Error = Error(13);
const INVALID_DIRECTION: Error = Error(21);
const MISSING_CONFIGURATION: Error = Error(52);
const INVALID_FUNCTION: Error = Error(98);

thread_local! {
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
    /// The device of a thread that has no context.
    static DEVICE: Cell<i32> = const { Cell::new(0) };
}

/// A `cudaError_t`, which is also kept for `cudaGetLastError`.
pub fn status(outcome: Result) -> u32 {
    if let Some(error) = outcome.err().filter(|error| *error != Error::NOT_READY) {
        LAST_ERROR.set(error.0);
    }
    crate::driver::status(outcome)
}

/// A device's primary context, which the runtime starts if need be, and keeps one reference to.
fn primary(ordinal: i32) -> Result<&'static Context> {
    static RETAINED: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());
    client::init()?;
    let context = client::device(ordinal)?.primary();
    let mut life = context.life.lock();
    context.start(&life)?;
    life.references += u32::from(RETAINED.lock().insert(ordinal));
    Ok(context)
}

fn current_device() -> Result<i32> {
    client::init().map(|_| CURRENT.get().map_or(DEVICE.get(), |context| context.device.ordinal))
}

/// The thread's context. Without one, its device's primary context becomes current.
pub fn enter() -> Result<&'static Context> {
    client::init()?;
    match CURRENT.get() {
        Some(context) if context.id() != 0 || !context.is_primary => Ok(context),
        _ => primary(current_device()?).inspect(|context| CURRENT.set(Some(context))),
    }
}

/// It asks no server. It does give the failure of a queued call, if that is known by now.
fn last_error() -> Result {
    if LAST_ERROR.get() == 0 && client::get().is_ok() {
        status(CURRENT.get().map_or(Ok(()), Context::hint_at_deferred));
    }
    ensure(LAST_ERROR.get() == 0, Error(LAST_ERROR.get()))
}

fn names(code: u32) -> (&'static CStr, &'static CStr) {
    match Error(code) {
        INVALID_CONFIGURATION => (c"cudaErrorInvalidConfiguration", c"invalid configuration argument"),
        INVALID_PITCH => (c"cudaErrorInvalidPitchValue", c"invalid pitch argument"),
        INVALID_SYMBOL => (c"cudaErrorInvalidSymbol", c"invalid device symbol"),
        INVALID_DIRECTION => (c"cudaErrorInvalidMemcpyDirection", c"invalid direction for a copy"),
        MISSING_CONFIGURATION => (c"cudaErrorMissingConfiguration", c"the launch has no configuration"),
        INVALID_FUNCTION => (c"cudaErrorInvalidDeviceFunction", c"invalid device function"),
        _ => describe(code).map_or((c"unrecognized error code", c"unrecognized error code"), |names| {
            (names.runtime_name, names.text)
        }),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: u32) -> *const c_char {
    names(code).0.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: u32) -> *const c_char {
    names(code).1.as_ptr()
}

exports! { crate::driver::status;
    fn cudaGetLastError() {
        last_error().inspect_err(|_| LAST_ERROR.set(0))
    }

    fn cudaPeekAtLastError() {
        last_error()
    }
}

exports! { self::status;
    fn cudaDriverGetVersion(version: Out<i32>) {
        cuDriverGetVersion(version)
    }

    fn cudaGetDriverEntryPointByVersion[ptsz](
        name: Text,
        function: Out<usize>,
        version: i32,
        flags: u64,
        status: Out<u32>,
    ) {
        let flags = if flags == 0 && crate::export::PER_THREAD.get() { 2 } else { flags };
        cuGetProcAddress_v2(name, function, version, flags, status)
    }

    // CUDA 13 has dropped it from its header.
    fn cudaGetDriverEntryPoint[ptsz](name: Text, function: Out<usize>, flags: u64, status: Out<u32>) {
        cudaGetDriverEntryPointByVersion(name, function, 12000, flags, status)
    }
}
