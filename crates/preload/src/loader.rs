//! Finds the functions that this library replaces: glibc's `dlsym` and the driver's own.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

pub(crate) type Address = NonNull<c_void>;
pub(crate) type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// An address that is cached once a look-up has found it. It takes no lock and allocates nothing, because allocators
/// and sanitizers call `dlsym` before locks or `malloc` work.
pub(crate) struct Cached(AtomicPtr<c_void>);

impl Cached {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    pub fn get(&self, find: impl FnOnce() -> Option<Address>) -> Option<Address> {
        NonNull::new(self.0.load(Ordering::Acquire))
            .or_else(|| find().inspect(|found| self.0.store(found.as_ptr(), Ordering::Release)))
    }
}

pub(crate) fn real_dlsym() -> Dlsym {
    // The symbol versions of `dlsym`: since it moved into libc, and before that on x86-64 and on AArch64.
    const VERSIONS: [&CStr; 3] = [c"GLIBC_2.34", c"GLIBC_2.2.5", c"GLIBC_2.17"];
    static REAL: Cached = Cached::new();
    let find = |version: &CStr| {
        // SAFETY: both are C strings.
        NonNull::new(unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr()) })
    };
    let real = REAL.get(|| VERSIONS.into_iter().find_map(find)).expect("the preload library needs glibc");
    // SAFETY: that is the type of dlsym.
    unsafe { std::mem::transmute::<Address, Dlsym>(real) }
}

/// Calls the real `dlsym`. It works out `RTLD_NEXT` from its return address, which must lie in this library, so this is
/// neither inlined nor a tail call.
#[inline(never)]
pub(crate) fn find(handle: *mut c_void, name: &CStr) -> Option<Address> {
    // SAFETY: `handle` is one of the special ones or comes from dlopen.
    NonNull::new(std::hint::black_box(unsafe { real_dlsym()(handle, name.as_ptr()) }))
}

/// Opens libcuda. The handle is never closed, so that the addresses taken from it stay valid.
fn open_driver(flags: i32) -> Option<Address> {
    static DRIVER: Cached = Cached::new();
    // SAFETY: loading the driver runs only its initialisers.
    DRIVER.get(|| NonNull::new(unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | flags) }))
}

pub(crate) fn load_driver() -> bool {
    open_driver(0).is_some()
}

/// The driver's own function, if the program has loaded the driver.
pub(crate) fn in_driver(name: &CStr) -> Option<Address> {
    find(open_driver(libc::RTLD_NOLOAD)?.as_ptr(), name)
}

/// What a linked call would have reached without this library: another interposer, or the driver.
pub(crate) fn next(name: &CStr) -> Option<Address> {
    in_driver(name)
        .map(|own| find(libc::RTLD_NEXT, name).unwrap_or(own))
        .or_else(|| find(libc::RTLD_NEXT, name))
}

/// Turns off AddressSanitizer's check that its library is loaded first, which would end any program that preloads this
/// one. The check guards against a replaced `malloc`, and this library replaces none. A program's own definition of
/// this function takes precedence.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
