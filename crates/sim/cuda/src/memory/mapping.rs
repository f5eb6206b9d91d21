//! Owned ranges of the process's address space.

use std::fs::File;
use std::ptr::null_mut;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::error::{Error, Result, ensure};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const SPARSE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub struct Mapping {
    address: u64,
    len: u64,
}

impl Mapping {
    fn anonymous(len: u64, protection: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let address = unsafe { mm::mmap_anonymous(null_mut(), len as usize, protection, SPARSE) }?;
        Ok(Self { address: address as u64, len })
    }

    /// Addresses that fault when touched.
    pub fn inaccessible(len: u64) -> Result<Self> {
        Self::anonymous(len, ProtFlags::empty())
    }

    /// The same, exactly there, unless something else is.
    pub fn inaccessible_at(address: u64, len: u64) -> Result<Self> {
        let flags = SPARSE | MapFlags::FIXED_NOREPLACE;
        // SAFETY: it replaces nothing.
        let address = unsafe { mm::mmap_anonymous(address as _, len as usize, ProtFlags::empty(), flags) }?;
        Ok(Self { address: address as u64, len })
    }

    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.len
    }

    /// Memory that costs nothing until it is touched.
    pub fn private(len: u64) -> Result<Self> {
        Self::anonymous(len, READ_WRITE)
    }

    pub fn shared(file: &File, offset: u64, len: u64) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let address =
            unsafe { mm::mmap(null_mut(), len as usize, READ_WRITE, MapFlags::SHARED, file, offset) }?;
        // Reading ahead in a sparse file would fill the page cache with zeros.
        // SAFETY: advice on our own mapping, which changes no content.
        let _ = unsafe { mm::madvise(address, len as usize, mm::Advice::Random) };
        Ok(Self { address: address as u64, len })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Puts part of a file, or else blank memory, at `offset` in this mapping.
    pub fn replace(&self, offset: u64, len: u64, source: Option<(&File, u64)>) -> Result {
        ensure(offset.checked_add(len).is_some_and(|end| end <= self.len), Error::INVALID_VALUE)?;
        let (at, len) = ((self.address + offset) as *mut _, len as usize);
        // SAFETY: the range is inside this mapping, to which no Rust reference points.
        unsafe {
            match source {
                Some((file, from)) => {
                    mm::mmap(at, len, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, from)
                }
                None => mm::mmap_anonymous(at, len, READ_WRITE, SPARSE | MapFlags::FIXED),
            }
        }?;
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we own the range, and whoever uses it keeps us alive.
        let _ = unsafe { mm::munmap(self.address as *mut _, self.len as usize) };
    }
}
