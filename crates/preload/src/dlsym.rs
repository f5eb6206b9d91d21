//! The replacement of `dlsym`, which gives a program a hook where it asks for the driver's function.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};

use crate::loader::{Dlsym, find, in_driver, next, real_dlsym};
use crate::{devices, hooks};

// glibc takes the meaning of RTLD_NEXT and RTLD_DEFAULT from the return address. So `dlsym` asks `route`
// who should answer, and jumps there with the caller's return address in place.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "sub rsp, 8",
        "call {route}",
        "add rsp, 8",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        route = sym route,
    )
}

#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {route}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        route = sym route,
    )
}

/// Chooses the function that answers a call of `dlsym`: the real one, [`find_hook`] or [`find_nothing`].
unsafe extern "C" fn route(handle: *mut c_void, name: *const c_char) -> Dlsym {
    if name.is_null() {
        return real_dlsym();
    }
    // SAFETY: dlsym takes a C string.
    let name = unsafe { CStr::from_ptr(name) };
    let is_library = handle != libc::RTLD_NEXT && handle != libc::RTLD_DEFAULT;
    if is_library && is_nvidia_opencl_starting(handle, name) {
        // OpenCL offers no way to fail from here, and the reason has been printed.
        let _ = devices::renumber_once();
    }
    let Some(hook) = hooks::ALL.iter().find(|hook| hook.symbol == name) else { return real_dlsym() };

    let found = find(if is_library { handle } else { libc::RTLD_DEFAULT }, name);
    if found == Some((hook.exported)()) && next(name).is_none() {
        // A program that looks for CUDA in a process without it must not find our exports.
        find_nothing
    } else if is_library && found.is_some() && found == in_driver(name) {
        find_hook
    } else {
        real_dlsym()
    }
}

/// OpenCL's loader asks each vendor's library for this function before it calls anything there.
fn is_nvidia_opencl_starting(handle: *mut c_void, name: &CStr) -> bool {
    if name != c"clGetExtensionFunctionAddress" {
        return false;
    }
    // SAFETY: this loads nothing, and gives back the reference that it takes.
    unsafe {
        let nvidia = libc::dlopen(c"libnvidia-opencl.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !nvidia.is_null() && libc::dlclose(nvidia) == 0 && nvidia == handle
    }
}

/// Fails through the real `dlsym`, so that `dlerror` has something to say.
unsafe extern "C" fn find_nothing(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: dlsym takes a C string.
    find(libc::RTLD_NEXT, unsafe { CStr::from_ptr(name) }).map_or(null_mut(), NonNull::as_ptr)
}

unsafe extern "C" fn find_hook(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: dlsym takes a C string.
    let name = unsafe { CStr::from_ptr(name) };
    hooks::ALL
        .iter()
        .find(|hook| hook.symbol == name)
        .map_or(null_mut(), |hook| hook.hand_out("dlsym").as_ptr())
}
