//! Pinned memory. No GPU can reach this host's memory, so it is ordinary memory whose copies need not wait.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::Rows;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Allocation, Claim, Kind, Place};
use crate::context::Context;
use crate::{errands, streams};

pub fn allocate(context: &'static Context, len: usize, flags: u32) -> Result<u64> {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
    Allocation::new(start as u64, len, context, Kind::Pinned(flags)).add()
}

pub fn register(context: &'static Context, start: u64, len: usize, flags: u32) -> Result {
    let is_on_gpu = matches!(super::locate(Rows::flat(start, 1), Claim::Host)?, Place::Device(_));
    ensure(len > 0 && !is_on_gpu, Error::INVALID_VALUE)?;
    Allocation::new(start, len, context, Kind::Registered(flags)).add().map(drop)
}

/// Waits for the streams that may yet use it. One that has failed will not, so its failure is left to a later call.
fn withdraw(allocation: &Allocation) -> Result {
    let rows = Rows::flat(allocation.start, allocation.len);
    for context in errands::users(&rows) {
        streams::synchronize(context).or_else(|error| context.check().map_or(Ok(()), |_| Err(error)))?;
    }
    super::take(allocation)
}

pub fn free(address: u64) -> Result {
    let found = super::starting_at(address).filter(|found| matches!(found.kind, Kind::Pinned(_)));
    let allocation = found.ok_or(Error::INVALID_VALUE)?;
    withdraw(&allocation).map(|()| unmap(&allocation))
}

/// For any allocation that is no longer listed. One that a stream or a graph would still copy is left mapped.
pub fn unmap(&Allocation { start, len, kind, .. }: &Allocation) {
    if matches!(kind, Kind::Pinned(_)) && !errands::will_copy(&Rows::flat(start, len)) {
        // SAFETY: `allocate` mapped it, and the program has given it up.
        let _ = unsafe { mm::munmap(start as _, len) };
    }
}

pub fn unregister(address: u64) -> Result {
    let found = super::starting_at(address).filter(|found| matches!(found.kind, Kind::Registered(_)));
    withdraw(&found.ok_or(Error::HOST_MEMORY_NOT_REGISTERED)?)
}
