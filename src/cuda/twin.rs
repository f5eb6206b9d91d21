//! Handing the simulated driver a host twin of a kernel. Keep the types the same as in its `kernels/program.rs`.

use std::ffi::{CStr, c_char, c_void};

use super::driver::library;

/// Copies between a kernel's address and the twin's own memory, and returns a `CUresult`.
type Access = unsafe extern "C" fn(launch: *const c_void, address: u64, host: *mut u8, len: u64) -> u32;
/// It returns a `CUresult`.
type Twin = Box<dyn Fn(&RawLaunch) -> u32 + Send + Sync>;
type Run = unsafe extern "C" fn(twin: *const Twin, launch: &RawLaunch) -> u32;
type AddTwin = unsafe extern "C" fn(name: *const c_char, run: Run, twin: *const Twin) -> u32;

/// A launch, as the simulated driver shows it to a twin. Only that driver makes one.
#[repr(C)]
pub(crate) struct RawLaunch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The address and size of each argument.
    args: *const [usize; 2],
    arg_count: usize,
    launch: *const c_void,
    read: Access,
    write: Access,
}

impl RawLaunch {
    pub fn arg(&self, index: usize) -> Option<&[u8]> {
        // SAFETY: the driver keeps the arguments for as long as it lends this.
        (index < self.arg_count).then(|| unsafe {
            let [address, size] = self.args.add(index).read();
            std::slice::from_raw_parts(address as *const u8, size)
        })
    }

    /// Says whether the kernel may read those bytes.
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        // SAFETY: the driver checks the address, and writes only `into`.
        unsafe { (self.read)(self.launch, address, into.as_mut_ptr(), into.len() as u64) == 0 }
    }

    /// Says whether the kernel may write those bytes.
    pub fn write(&self, address: u64, from: &[u8]) -> bool {
        // SAFETY: the driver checks the address, and only reads `from`.
        unsafe { (self.write)(self.launch, address, from.as_ptr().cast_mut(), from.len() as u64) == 0 }
    }
}

fn entry() -> Option<AddTwin> {
    // SAFETY: only the simulated driver has this function, and this is its type.
    unsafe { library()?.get(b"gpulaneSimAddTwin\0") }.ok().map(|symbol| *symbol)
}

pub(crate) fn is_simulated() -> bool {
    entry().is_some()
}

/// Does nothing on a real driver. `twin` must not panic.
pub(crate) fn add(name: &CStr, twin: Twin) {
    unsafe extern "C" fn run(twin: *const Twin, launch: &RawLaunch) -> u32 {
        // SAFETY: the driver passes the pointer that it was given below, which is never freed.
        unsafe { (*twin)(launch) }
    }
    if let Some(add) = entry() {
        // SAFETY: these are the function's types. It fails only for a name that is not UTF-8.
        unsafe { add(name.as_ptr(), run, Box::into_raw(Box::new(twin))) };
    }
}
