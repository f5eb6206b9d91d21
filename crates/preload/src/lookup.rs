//! Chooses the hook for a call of `cuGetProcAddress`, where one name stands for several ABIs of a function.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::driver::Result;
use crate::loader::{self, Address};
use crate::log::debug;

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD_FLAG: u64 = 2;

/// One ABI of one function.
pub(crate) struct Hook {
    /// The name that the driver exports it under.
    pub symbol: &'static CStr,
    /// The CUDA version that brought this ABI, from cudaTypedefs.h.
    pub version: c_int,
    /// The hook for calls that the program has linked. It passes them to the next library that has the symbol.
    pub exported: fn() -> Address,
    /// The hook that `dlsym` and `cuGetProcAddress` return. It passes calls straight to the driver: the one who asked
    /// may be another interposer, and passing a call back to that would recurse for ever.
    pub direct: fn() -> Address,
}

impl Hook {
    /// The address to give a program that looks the function up. `asked_through` is for the debug log.
    pub fn hand_out(&self, asked_through: &str) -> Address {
        debug(format_args!("caught {} through {asked_through}", self.symbol.to_string_lossy()));
        (self.direct)()
    }
}

/// The name and flags with which `cuGetProcAddress` is asked for a hook's ABI.
fn request(hook: &Hook) -> (&[u8], u64) {
    let symbol = hook.symbol.to_bytes();
    match symbol.strip_suffix(b"_ptsz") {
        Some(name) => (name, PER_THREAD_FLAG),
        None => (symbol.strip_suffix(b"_v2").or(symbol.strip_suffix(b"_v3")).unwrap_or(symbol), 0),
    }
}

/// Swaps the function that the driver gave for the hook of the same ABI, if there is one.
///
/// Only the driver knows which ABI it gives for a CUDA version. So `ask` repeats the look-up with each candidate hook's
/// own version and flags, and the hook that gets the same function has the right ABI. An ABI that is older or newer
/// than all our hooks is left alone.
///
/// # Safety
/// `name` is a C string and `out` holds the driver's answer.
pub(crate) unsafe fn replace(
    hooks: &[Hook],
    name: *const c_char,
    out: *mut *mut c_void,
    ask: impl Fn(&mut *mut c_void, c_int, u64) -> Result,
) {
    // SAFETY: the caller's promise.
    let (name, out) = unsafe { (CStr::from_ptr(name).to_bytes(), &mut *out) };
    let is_answer = |hook: &&Hook| {
        let (own_name, flags) = request(hook);
        let mut function = null_mut();
        own_name == name
            && loader::in_driver(hook.symbol).is_some_and(|exported| {
                exported.as_ptr() == *out
                    || (ask(&mut function, hook.version, flags).is_ok() && function == *out)
            })
    };
    if let Some(hook) = hooks.iter().find(is_answer).filter(|_| !out.is_null()) {
        *out = hook.hand_out("cuGetProcAddress").as_ptr();
    }
}
