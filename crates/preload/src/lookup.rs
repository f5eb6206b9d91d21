//! `cuGetProcAddress`, where one name stands for several functions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::driver::Result;
use crate::hooks::{self, Hook};
use crate::loader;

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD_FLAG: u64 = 2;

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
/// Which ABI a version stands for is the driver's to say: `ask` puts the question again with a hook's
/// own version and flags. An ABI that is older or newer than all our hooks is thus left alone.
///
/// # Safety
/// `name` is a C string and `out` holds the driver's answer.
pub(crate) unsafe fn replace(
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
    if let Some(hook) = hooks::ALL.iter().find(is_answer).filter(|_| !out.is_null()) {
        *out = hook.hand_out("cuGetProcAddress").as_ptr();
    }
}
