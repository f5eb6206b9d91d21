//! The driver's allocators. Each returns a pointer, and a closure that frees it.

use super::device::Device;
use super::driver::{AccessRights, CudaError, Driver, VmmProperties, out};

/// `PORTABLE | DEVICEMAP`: every GPU can address the memory.
const FOR_ALL_GPUS: u32 = 3;
const ATTACH_GLOBAL: u32 = 1;

/// Undoes an allocation, a mapping or a registration. It may wait for the whole GPU.
pub(crate) type Release = Box<dyn FnOnce() + Send + Sync>;

/// Logs a failure to release memory, as there is no caller to return it to.
pub(super) fn log_failure(result: Result<(), CudaError>) {
    if let Err(error) = result {
        tracing::debug!(%error, "could not release GPU memory");
    }
}

/// A release that runs `call` with `device` current. `call` must not wait for the GPU.
pub(super) fn quick_release(
    device: &'static Device,
    call: impl FnOnce() -> Result<(), CudaError> + Send + Sync + 'static,
) -> Release {
    Box::new(move || log_failure(device.enter().and_then(|_current| call())))
}

/// A release whose `call` waits for every kernel on the GPU, and is therefore announced as a drain.
pub(super) fn release(
    device: &'static Device,
    call: impl FnOnce() -> Result<(), CudaError> + Send + Sync + 'static,
) -> Release {
    quick_release(device, move || {
        let _draining = device.drain();
        call()
    })
}

pub(super) fn alloc_pinned(device: &Device, size: usize) -> Result<u64, CudaError> {
    let _current = device.enter()?;
    // SAFETY: `out` supplies the place for the result.
    out(|ptr| unsafe { device.driver.cuMemHostAlloc(ptr, size, FOR_ALL_GPUS) })
}

pub(crate) fn pinned(device: &'static Device, size: usize) -> Result<(u64, Release), CudaError> {
    let ptr = alloc_pinned(device, size)?;
    // SAFETY: the pointer is freed once, by its owner.
    Ok((ptr, release(device, move || unsafe { device.driver.cuMemFreeHost(ptr) })))
}

pub(crate) fn plain(
    device: &'static Device,
    size: usize,
    managed: bool,
) -> Result<(u64, Release), CudaError> {
    let (driver, _current) = (device.driver, device.enter()?);
    // SAFETY: `out` supplies the place for the result.
    let ptr = out(|ptr| unsafe {
        if managed {
            driver.cuMemAllocManaged(ptr, size, ATTACH_GLOBAL)
        } else {
            driver.cuMemAlloc_v2(ptr, size)
        }
    })?;
    // SAFETY: the pointer is freed once, by its owner.
    Ok((ptr, release(device, move || unsafe { driver.cuMemFree_v2(ptr) })))
}

/// Waits for the work that is queued on the GPU. `cuCtxSynchronize` would invalidate any graph capture. A free waits for
/// the same work and leaves captures alone.
pub(crate) fn wait_for_kernels(device: &'static Device) -> Result<(), CudaError> {
    let _current = device.enter()?;
    // SAFETY: `out` supplies the place for the result.
    let byte = out(|ptr| unsafe { device.driver.cuMemAlloc_v2(ptr, 1) })?;
    let _draining = device.drain();
    // SAFETY: the byte was just allocated.
    unsafe { device.driver.cuMemFree_v2(byte) }
}

/// The driver's handle for physical memory. A mapping keeps the memory alive without it.
pub(crate) struct Physical {
    pub(super) driver: &'static Driver,
    pub(super) handle: u64,
    pub(super) size: usize,
}

impl Drop for Physical {
    fn drop(&mut self) {
        if !crate::process::is_fork() {
            // SAFETY: the handle is released once.
            log_failure(super::keeping_context(|| unsafe { self.driver.cuMemRelease(self.handle) }));
        }
    }
}

/// Allocates VMM memory. Its release does not wait, so all work on the memory must have ended by then.
pub(crate) fn vmm(device: &'static Device, size: usize) -> Result<(u64, Release), CudaError> {
    let (driver, _current) = (device.driver, device.enter()?);
    let properties = VmmProperties::exportable(device.ordinal);
    // SAFETY: the properties are complete, and `out` supplies the place for the result.
    let granule = out(|granule| unsafe { driver.cuMemGetAllocationGranularity(granule, &properties, 0) })?;
    let size = size.next_multiple_of(granule.max(1));
    // SAFETY: as above.
    let handle = out(|handle| unsafe { driver.cuMemCreate(handle, size, &properties, 0) })?;
    map_chunks(device, &[Physical { driver, handle, size }])
}

/// Allocates VMM memory whose release first waits for the program's kernels, as `cuMemFree` does. Unmapping alone would
/// not wait.
///
/// It does so as [`wait_for_kernels`] does, with a byte that is allocated now, so that the release cannot fail.
pub(crate) fn vmm_for_kernels(device: &'static Device, size: usize) -> Result<(u64, Release), CudaError> {
    let (ptr, unmap) = vmm(device, size)?;
    match plain(device, 1, false) {
        Ok((_, wait_for_kernels)) => {
            Ok((ptr, Box::new(move || [wait_for_kernels, unmap].into_iter().for_each(|step| step()))))
        }
        Err(error) => {
            unmap();
            Err(error)
        }
    }
}

/// Maps chunks side by side for `device`. The release does not wait for work that uses them.
pub(crate) fn map_chunks(device: &'static Device, chunks: &[Physical]) -> Result<(u64, Release), CudaError> {
    let (driver, total, _current) =
        (device.driver, chunks.iter().map(|chunk| chunk.size).sum(), device.enter()?);
    // SAFETY: `out` supplies the place for the result.
    let base = out(|ptr| unsafe { driver.cuMemAddressReserve(ptr, total, 0, 0, 0) })?;
    let (mut mapped, mut next) = (Vec::new(), base);
    let result = chunks.iter().try_for_each(|&Physical { handle, size, .. }| {
        // SAFETY: the range lies in our reservation.
        unsafe { driver.cuMemMap(next, size, 0, handle, 0) }?;
        mapped.push((next, size));
        next += size as u64;
        Ok(())
    });
    let result = result.and_then(|()| grant(device, base, total));
    // SAFETY: the range is unmapped once, by its owner.
    let undo = quick_release(device, move || unsafe {
        mapped.iter().try_for_each(|&(ptr, size)| driver.cuMemUnmap(ptr, size))?;
        driver.cuMemAddressFree(base, total)
    });
    match result {
        Ok(()) => Ok((base, undo)),
        Err(error) => {
            undo();
            Err(error)
        }
    }
}

/// Lets the kernels of `device` use whole VMM mappings of ours, on any GPU.
pub(crate) fn grant(device: &Device, ptr: u64, size: usize) -> Result<(), CudaError> {
    let _current = device.enter()?;
    // SAFETY: the driver checks the range.
    unsafe { device.driver.cuMemSetAccess(ptr, size, &AccessRights::read_write(device.ordinal), 1) }
}

/// Pins host memory, if it can, and says whether GPUs address it by the same pointer.
///
/// # Safety
/// The range stays mapped until the release has run.
pub(crate) unsafe fn pin(device: &'static Device, ptr: u64, size: usize) -> Option<(bool, Release)> {
    let (driver, _current) = (device.driver, device.enter().ok()?);
    // SAFETY: the caller vouches for the range, and `out` supplies the place for the result.
    unsafe {
        driver.cuMemHostRegister_v2(ptr, size, FOR_ALL_GPUS).ok()?;
        let same_pointer = out(|mapped| driver.cuMemHostGetDevicePointer_v2(mapped, ptr, 0)) == Ok(ptr);
        Some((same_pointer, release(device, move || driver.cuMemHostUnregister(ptr))))
    }
}
