//! The driver's three ways to export GPU memory to another process: legacy IPC handles, pools, and VMM chunks.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;

use super::device::Device;
use super::driver::{AccessRights, BY_DESCRIPTOR, CudaError, IpcHandle, Opaque, code, driver, out};
use super::memory::{Physical, Release, quick_release, release};

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
/// Driver 580 imports a pool allocation of this size. From about 5.2 GiB on, it crashes the importing process.
pub(crate) const LARGEST_POOL_IMPORT: usize = 5 << 30;

/// Takes over a descriptor that the driver has just made.
///
/// # Safety
/// `fd` is negative, or is open and has no other owner.
unsafe fn own(fd: i32) -> Result<OwnedFd, CudaError> {
    if fd < 0 {
        return Err(CudaError::Call { call: "exporting a descriptor", code: code::INVALID_VALUE });
    }
    // SAFETY: the caller hands it over.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    let _ = rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC);
    Ok(fd)
}

pub(crate) fn export_legacy(device: &Device, base: u64) -> Result<IpcHandle, CudaError> {
    let _current = device.enter()?;
    // SAFETY: `out` supplies the place for the result. The driver checks the pointer.
    out(|handle| unsafe { device.driver.cuIpcGetMemHandle(handle, base) })
}

pub(crate) fn import_legacy(device: &'static Device, handle: IpcHandle) -> Result<(u64, Release), CudaError> {
    let _current = device.enter()?;
    // SAFETY: `out` supplies the place for the result. The driver checks the handle.
    let ptr =
        out(|ptr| unsafe { device.driver.cuIpcOpenMemHandle_v2(ptr, handle, LAZY_ENABLE_PEER_ACCESS) })?;
    // SAFETY: the mapping is closed once, by its owner.
    Ok((ptr, release(device, move || unsafe { device.driver.cuIpcCloseMemHandle(ptr) })))
}

/// The handle of the pool allocation at `base`, and a descriptor for its pool.
///
/// # Safety
/// `pool` has not been destroyed.
pub(crate) unsafe fn export_pooled(
    device: &Device,
    pool: Opaque,
    base: u64,
) -> Result<(IpcHandle, OwnedFd), CudaError> {
    let (driver, _current) = (device.driver, device.enter()?);
    // SAFETY: the caller vouches for the pool, `out` supplies the places for the results, and the descriptor is new.
    unsafe {
        let fd = own(out(|fd| driver.cuMemPoolExportToShareableHandle(fd, pool, BY_DESCRIPTOR, 0))?)?;
        Ok((out(|handle| driver.cuMemPoolExportPointer(handle, base))?, fd))
    }
}

/// Another process's pool.
pub(crate) struct ImportedPool {
    device: &'static Device,
    pool: Opaque,
    /// By the exporter's id of the allocation.
    pointers: Mutex<HashMap<u64, Imported>>,
    /// The GPUs that have been given access.
    users: Mutex<Vec<usize>>,
}

struct Imported {
    ptr: u64,
    /// Its addresses in the exporter.
    theirs: Range<u64>,
    /// How many releases of it are owed.
    owed: usize,
}

impl ImportedPool {
    pub fn open(device: &'static Device, fd: &OwnedFd) -> Result<Self, CudaError> {
        let (fd, _current) = (fd.as_raw_fd() as usize, device.enter()?);
        // SAFETY: `out` supplies the place for the result. The driver checks the descriptor.
        let pool = out(|pool| unsafe {
            device.driver.cuMemPoolImportFromShareableHandle(pool, fd, BY_DESCRIPTOR, 0)
        })?;
        Ok(Self { device, pool, pointers: Mutex::default(), users: Mutex::default() })
    }

    /// The imports that must be freed before an allocation at these addresses of the exporter can be imported.
    ///
    /// For one that begins within an earlier import, driver 580 makes no new one. It gives a pointer into that, which ends
    /// where that does and is freed with it. So only an import of the very same addresses may stay, and only if it is counted
    /// with the new one: if that `is_ours` to make.
    pub fn in_the_way(&self, new: &Range<u64>, is_ours: bool) -> Vec<u64> {
        let collides =
            |old: &Range<u64>| old.start < new.end && new.start < old.end && !(is_ours && old == new);
        self.pointers.lock().iter().filter(|(_, old)| collides(&old.theirs)).map(|(&id, _)| id).collect()
    }

    /// Imports the allocation that its exporter calls `id`, unless that is still imported. The driver would give the
    /// same pointer again, and one free would end both.
    pub fn import(
        self: &Arc<Self>,
        device: &'static Device,
        (id, theirs): (u64, Range<u64>),
        handle: &IpcHandle,
    ) -> Result<(u64, Release), CudaError> {
        let (driver, _current, mut pointers) = (device.driver, device.enter()?, self.pointers.lock());
        if !self.users.lock().contains(&device.ordinal) {
            // SAFETY: the pool is alive.
            unsafe { driver.cuMemPoolSetAccess(self.pool, &AccessRights::read_write(device.ordinal), 1) }?;
            self.users.lock().push(device.ordinal);
        }
        let Imported { ptr, owed, .. } = match pointers.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                // SAFETY: the pool is alive, and `out` supplies the place for the result. The driver checks the handle.
                let ptr = out(|ptr| unsafe { driver.cuMemPoolImportPointer(ptr, self.pool, handle) })?;
                place.insert(Imported { ptr, theirs, owed: 0 })
            }
        };
        *owed += 1;
        let this = self.clone();
        Ok((*ptr, quick_release(device, move || this.release(id))))
    }

    fn release(&self, id: u64) -> Result<(), CudaError> {
        let mut pointers = self.pointers.lock();
        let ptr = match pointers.entry(id).and_modify(|imported| imported.owed -= 1) {
            Entry::Occupied(last) if last.get().owed == 0 => last.remove().ptr,
            _ => return Ok(()),
        };
        // A program may have freed the memory and allocated it anew, while it was still imported here.
        if pointers.values().any(|other| other.ptr == ptr) {
            return Ok(());
        }
        // SAFETY: the pointer is freed once, by its last owner. For pool memory that does not wait.
        unsafe { self.device.driver.cuMemFree_v2(ptr) }
    }
}

impl Drop for ImportedPool {
    fn drop(&mut self) {
        let (device, pool) = (self.device, self.pool);
        // SAFETY: the pool is destroyed once.
        super::reclaim::defer(quick_release(device, move || unsafe { device.driver.cuMemPoolDestroy(pool) }));
    }
}

/// A descriptor for the VMM chunk at `base`.
pub(crate) fn export_chunk(device: &Device, base: u64) -> Result<OwnedFd, CudaError> {
    let (driver, _current) = (device.driver, device.enter()?);
    // SAFETY: `out` supplies the places for the results, the descriptor is new, and the handle is released once.
    unsafe {
        let handle = out(|handle| driver.cuMemRetainAllocationHandle(handle, base))?;
        let fd = out(|fd| driver.cuMemExportToShareableHandle(fd, handle, BY_DESCRIPTOR, 0))
            .and_then(|fd| own(fd));
        driver.cuMemRelease(handle).and(fd)
    }
}

/// Another process's VMM chunk. This needs no context, and the handle does not need the descriptor to stay open.
pub(crate) fn import_chunk(fd: &OwnedFd, size: usize) -> Result<Physical, CudaError> {
    let (driver, fd) = (driver()?, fd.as_raw_fd() as usize);
    // SAFETY: `out` supplies the place for the result. The driver checks the descriptor.
    let import = || out(|handle| unsafe { driver.cuMemImportFromShareableHandle(handle, fd, BY_DESCRIPTOR) });
    Ok(Physical { driver, handle: super::keeping_context(import)?, size })
}
