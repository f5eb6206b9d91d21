//! The twins that a program adds for its own kernels. Keep the types the same as in the library's src/cuda/twin.rs.

use std::collections::BTreeMap;

use parking_lot::RwLock;

use super::Launch;
use crate::error::{Error, Result, ensure};

type Access = unsafe extern "C" fn(launch: &Launch, address: u64, host: *mut u8, len: u64) -> u32;
pub type Run = unsafe extern "C" fn(twin: usize, launch: &RawLaunch<'_>) -> u32;

#[repr(C)]
pub struct RawLaunch<'a> {
    grid: [u32; 3],
    block: [u32; 3],
    args: *const [usize; 2],
    arg_count: usize,
    launch: &'a Launch,
    read: Access,
    write: Access,
}

/// The program's function, and what to pass it.
#[derive(Clone, Copy)]
pub struct ProgramTwin(pub Run, pub usize);

static TWINS: RwLock<BTreeMap<String, ProgramTwin>> = RwLock::new(BTreeMap::new());

unsafe extern "C" fn read(launch: &Launch, address: u64, host: *mut u8, len: u64) -> u32 {
    // SAFETY: the kernel's range is checked, and the caller vouches for its own.
    let copy = |from| unsafe { host.copy_from(from, len as usize) };
    launch.readable(address, len).map(copy).map_or_else(|error| error.0, |()| 0)
}

unsafe extern "C" fn write(launch: &Launch, address: u64, host: *mut u8, len: u64) -> u32 {
    // SAFETY: as in `read`.
    let copy = |to| unsafe { host.copy_to(to, len as usize) };
    launch.writable(address, len).map(copy).map_or_else(|error| error.0, |()| 0)
}

impl ProgramTwin {
    pub fn add(self, name: &str) {
        TWINS.write().insert(name.to_owned(), self);
    }

    pub fn find(name: &str) -> Option<Self> {
        TWINS.read().get(name).copied()
    }

    pub fn run(self, launch: &Launch) -> Result {
        let args: Vec<_> =
            launch.params().iter().map(|bytes| [bytes.as_ptr() as usize, bytes.len()]).collect();
        let (grid, block) = (launch.grid, launch.block);
        let raw = RawLaunch { grid, block, args: args.as_ptr(), arg_count: args.len(), launch, read, write };
        // SAFETY: whoever added the twin vouches for the function.
        let code = unsafe { self.0(self.1, &raw) };
        ensure(code == 0, Error(code))
    }
}
