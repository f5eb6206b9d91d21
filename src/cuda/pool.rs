//! Stream-ordered memory that peers can map.
//!
//! CUDA's manual says that a pool which can be exported never gives memory back while it lives. So allocations are
//! spread over pools of bounded size, and a pool is destroyed when the last of them is freed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::device::Device;
use super::driver::{CudaError, Opaque, Properties, out};
use super::memory::{Release, log_failure};
use super::stream::Stream;
use crate::process;

/// What an empty pool may keep for the next allocations. A larger allocation gets a pool of its own.
const KEPT_BYTES: usize = 256 << 20;
/// The most that is allocated from one shared pool. Each pool that was exported takes a descriptor, so they are few.
const SHARED_BYTES: usize = 1 << 30;

/// The handle and the name of each live pool. The driver gives handles out again.
static NAMES: Mutex<Vec<(Opaque, u64)>> = Mutex::new(Vec::new());

pub(super) struct Pool {
    device: &'static Device,
    raw: Opaque,
    used: AtomicUsize,
    peak: AtomicUsize,
}

impl Pool {
    /// `device` must be current.
    fn new(device: &'static Device) -> Result<Arc<Self>, CudaError> {
        // SAFETY: the properties are complete, and `out` supplies the place for the result.
        let raw = out(|pool| unsafe {
            device.driver.cuMemPoolCreate(pool, &Properties::exportable(device.ordinal))
        })?;
        NAMES.lock().push((raw, process::serial()));
        Ok(Arc::new(Self { device, raw, used: 0.into(), peak: 0.into() }))
    }

    fn with_room(device: &'static Device, size: usize) -> Result<Arc<Self>, CudaError> {
        let mut shared = device.pool.lock();
        match shared.as_ref().filter(|pool| pool.used.load(Relaxed) + size <= SHARED_BYTES) {
            Some(pool) => Ok(pool.clone()),
            None => Ok(shared.insert(Self::new(device)?).clone()),
        }
    }

    fn free(self: Arc<Self>, stream: Stream, ptr: u64, size: usize) {
        // SAFETY: the pointer is freed once, by its owner.
        log_failure(
            stream.enter().and_then(|_current| unsafe { self.device.driver.cuMemFreeAsync(ptr, stream.raw) }),
        );
        if self.used.fetch_sub(size, Relaxed) == size && self.peak.load(Relaxed) > KEPT_BYTES {
            self.device.pool.lock().take_if(|shared| Arc::ptr_eq(shared, &self));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        NAMES.lock().retain(|&(raw, _)| raw != self.raw);
        // SAFETY: the pool is destroyed once. The driver keeps it until its queued frees have run.
        log_failure(
            self.device.enter().and_then(|_current| unsafe { self.device.driver.cuMemPoolDestroy(self.raw) }),
        );
    }
}

/// Allocates in the order of `stream`, which `owner` keeps alive. The release never waits.
///
/// Memory that is `lasting` gets a pool of its own, so that it keeps no other memory from the GPU.
pub(crate) fn allocate(
    stream: Stream,
    size: usize,
    lasting: bool,
    owner: impl Send + Sync + 'static,
) -> Result<(u64, Release), CudaError> {
    let (device, _current) = (stream.device, stream.enter()?);
    let pool = if lasting || size > KEPT_BYTES { Pool::new(device) } else { Pool::with_room(device, size) }?;
    // SAFETY: the pool is alive, and `out` supplies the place for the result.
    let ptr = out(|ptr| unsafe { device.driver.cuMemAllocFromPoolAsync(ptr, size, pool.raw, stream.raw) })?;
    pool.peak.fetch_max(pool.used.fetch_add(size, Relaxed) + size, Relaxed);
    let free = move || {
        pool.free(stream, ptr, size);
        super::keeping_context(|| drop(owner));
    };
    Ok((ptr, Box::new(move || if stream.is_capturing() { stream.defer(free) } else { free() })))
}

/// Gives the GPU back what an empty pool keeps, and says whether there was one.
pub(crate) fn trim(device: &Device) -> bool {
    device.pool.lock().take_if(|pool| pool.used.load(Relaxed) == 0 && pool.peak.load(Relaxed) > 0).is_some()
}

/// A number for one of these pools that no other pool ever has. `None` for a pool of the program's.
pub(crate) fn name(pool: Opaque) -> Option<u64> {
    NAMES.lock().iter().find(|&&(raw, _)| raw == pool).map(|&(_, name)| name)
}
