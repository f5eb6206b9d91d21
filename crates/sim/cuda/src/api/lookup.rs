//! Names: of errors, and of functions by CUDA version.

use std::ffi::c_char;

use gpulane_abi::versions::{Status, resolve};

use crate::abi::{Out, Text};
use crate::error::{Error, Result, describe, ensure};

fn look_up(name: &Text, function: &Out<usize>, version: i32, flags: u64) -> Result<Status> {
    let (address, status) = resolve(name.get()?, version, flags, |symbol, per_thread| {
        let entry = super::find(symbol)?;
        Some(entry.per_thread_address.first().filter(|_| per_thread).unwrap_or(&entry.address)())
    })?;
    function.set(address).map(|()| status)
}

api! {
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        name.set(std::ptr::null())?;
        name.set(describe(code).ok_or(Error::INVALID_VALUE)?.name.as_ptr())
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        text.set(std::ptr::null())?;
        text.set(describe(code).ok_or(Error::INVALID_VALUE)?.text.as_ptr())
    }

    fn cuGetProcAddress(name: Text, function: Out<usize>, version: i32, flags: u64) {
        ensure(matches!(look_up(&name, &function, version, flags)?, Status::Found), Error::NOT_FOUND)
    }

    fn cuGetProcAddress_v2(name: Text, function: Out<usize>, version: i32, flags: u64, status: Out<u32>) {
        look_up(&name, &function, version, flags).map(|found| status.set_optional(found as u32))
    }
}
