//! Stream-ordered memory that peers can map.
//!
//! CUDA's manual says that a pool which can be exported never gives memory back while it lives. So allocations are
//! spread over pools of bounded size, and a pool is destroyed when the last of them is freed.

use std::sync::Arc;

use parking_lot::Mutex;

use super::device::Device;
use super::driver::{AccessRights, CudaError, Opaque, Properties, out};
use super::memory::{Release, log_failure};
use super::per_device::PerDevice;
use super::pooled_event::PooledEvent;
use super::reclaim;
use super::stream::Stream;
use crate::process;

/// What an empty pool may keep for the next allocations. A larger allocation gets a pool of its own.
const KEPT_BYTES: usize = 256 << 20;
/// The most that is allocated from one shared pool. Each pool that was exported takes a descriptor, so they are few.
const SHARED_BYTES: usize = 1 << 30;

/// The oldest comes first.
static POOLS: PerDevice<Mutex<Vec<Pool>>> = PerDevice::new();
/// The handle and name of the pool that [`share_current`] has made. It is never destroyed.
static CURRENT: PerDevice<Mutex<Option<(Opaque, u64)>>> = PerDevice::new();

struct Pool {
    raw: Opaque,
    /// Identifies the pool for good. `raw` cannot, as the driver reuses the handles of destroyed pools.
    name: u64,
    /// Whether it serves many allocations at once, and not a single large or lasting one.
    is_shared: bool,
    used: usize,
    peak: usize,
    /// The last free on each stream that was busy. Driver 580 can crash if a pool is destroyed before they have run.
    frees: Vec<Arc<PooledEvent>>,
}

impl Pool {
    /// `device` must be current.
    fn new(device: &Device, is_shared: bool) -> Result<Self, CudaError> {
        // SAFETY: the properties are complete, and `out` supplies the place for the result.
        let raw = out(|pool| unsafe {
            device.driver.cuMemPoolCreate(pool, &Properties::exportable(device.ordinal))
        })?;
        Ok(Self { raw, name: process::serial(), is_shared, used: 0, peak: 0, frees: Vec::new() })
    }

    /// Counts an allocation, and gives the pool's handle and name.
    fn count(&mut self, size: usize) -> (Opaque, u64) {
        self.used += size;
        (self.raw, self.name)
    }

    /// Whether it can serve an allocation. `shares` says whether that belongs in a shared pool.
    fn takes(&self, size: usize, shares: bool) -> bool {
        match self.is_shared {
            true => shares && self.used + size <= SHARED_BYTES,
            // An empty pool that awaits destruction can be reused, if the allocation fills at least half of what it
            // holds.
            false => !shares && self.used == 0 && self.peak / 2 <= size,
        }
    }
}

/// The empty pools to destroy. Unless `all` is set, one small shared pool is kept for the next allocations.
fn surplus(pools: &[Pool], all: bool) -> impl Iterator<Item = &Pool> {
    let empty = pools.iter().filter(|pool| pool.used == 0);
    let kept =
        empty.clone().find(|pool| !all && pool.is_shared && pool.peak <= KEPT_BYTES).map(|pool| pool.name);
    empty.filter(move |pool| Some(pool.name) != kept)
}

/// Destroys those [`surplus`] pools whose queued frees have run, and returns whether none is left.
fn sweep(device: &Device, all: bool) -> bool {
    let mut pools = POOLS.of(device).lock();
    let is_idle = |pool: &&Pool| pool.frees.iter().all(|free| free.is_over());
    let doomed: Vec<Opaque> = surplus(&pools, all).filter(is_idle).map(|pool| pool.raw).collect();
    pools.retain(|pool| !doomed.contains(&pool.raw));
    let is_all = surplus(&pools, all).next().is_none();
    drop(pools);
    for raw in doomed {
        // SAFETY: the pool is destroyed once, and nothing uses it.
        log_failure(device.enter().and_then(|_current| unsafe { device.driver.cuMemPoolDestroy(raw) }));
    }
    is_all
}

/// Subtracts `size` bytes from a pool's use, and schedules the destruction of pools that are now surplus.
///
/// `free` is `Ok` with the event after the queued free, if its stream was busy, or `Err` if the allocation failed.
fn give_back(device: &'static Device, name: u64, size: usize, free: Result<Option<Arc<PooledEvent>>, ()>) {
    let mut pools = POOLS.of(device).lock();
    let Some(pool) = pools.iter_mut().find(|pool| pool.name == name) else { return };
    // An allocation that failed took nothing.
    pool.peak = pool.peak.max(pool.used - if free.is_err() { size } else { 0 });
    pool.used -= size;
    if let Ok(Some(free)) = free {
        let is_implied =
            |earlier: &PooledEvent| earlier.stream == free.stream && !free.stream.is_per_thread();
        pool.frees.retain(|earlier| !is_implied(earlier) && !earlier.is_over());
        pool.frees.push(free);
    }
    if pool.used == 0 && surplus(&pools, false).next().is_some() {
        reclaim::defer_until(move || sweep(device, false), || {});
    }
}

/// Allocates in the order of `stream`. The release frees on the same stream, and never waits.
///
/// Memory that is `lasting` gets a pool of its own. In a shared pool it would keep the whole pool from being destroyed.
///
/// # Safety
/// `owner` keeps `stream` alive.
pub(crate) unsafe fn allocate(
    stream: Stream,
    size: usize,
    lasting: bool,
    owner: impl Send + Sync + 'static,
) -> Result<(u64, Release), CudaError> {
    let (device, shares, _current) = (stream.device, !lasting && size <= KEPT_BYTES, stream.enter()?);
    // The oldest comes first, so that long-lived allocations gather in few.
    let found =
        POOLS.of(device).lock().iter_mut().find(|pool| pool.takes(size, shares)).map(|pool| pool.count(size));
    let (raw, name) = match found {
        Some(found) => found,
        None => {
            let mut pool = Pool::new(device, shares)?;
            let counted = pool.count(size);
            POOLS.of(device).lock().push(pool);
            counted
        }
    };
    // SAFETY: the pool lives while it counts as used, and `out` supplies the place for the result.
    let ptr = out(|ptr| unsafe { device.driver.cuMemAllocFromPoolAsync(ptr, size, raw, stream.raw) })
        .inspect_err(|_| give_back(device, name, size, Err(())))?;
    let free = move || {
        // SAFETY: the pointer is freed once, by its owner.
        let freed =
            stream.enter().and_then(|_current| unsafe { device.driver.cuMemFreeAsync(ptr, stream.raw) });
        log_failure(
            freed
                .and_then(|()| PooledEvent::if_busy(stream))
                .map(|free| give_back(device, name, size, Ok(free))),
        );
        super::keeping_context(|| drop(owner));
    };
    let release = move || match stream.is_capturing() {
        // SAFETY: `free` holds `owner`, which keeps the stream alive.
        true => unsafe { reclaim::defer_past_capture(stream, free) },
        false => free(),
    };
    Ok((ptr, Box::new(release)))
}

/// Destroys all empty pools, and returns whether that gave memory back to the GPU, or will once queued frees have run.
pub(crate) fn trim(device: &Device) -> bool {
    let any = surplus(&POOLS.of(device).lock(), true).any(|pool| pool.peak > 0);
    sweep(device, true);
    any
}

/// Gives the GPU a current pool that can be exported, once. `cuMemAllocAsync`, and so every `CudaSlice`, allocates there.
pub(crate) fn share_current(device: &Device) -> Result<(), CudaError> {
    let mut current = CURRENT.of(device).lock();
    if current.is_some() {
        return Ok(());
    }
    let (driver, handle, _context) = (device.driver, device.driver.device(device.ordinal)?, device.enter()?);
    let Pool { raw, name, .. } = Pool::new(device, true)?;
    // SAFETY: both pools are alive, and `out` supplies the places for the results.
    let replace = || unsafe {
        let earlier = out(|pool| driver.cuDeviceGetMemPool(pool, handle))?;
        // The program's kernels on other GPUs keep the access that it had given them.
        for other in (0..Device::count()).filter(|&other| other != device.ordinal) {
            let AccessRights([kind, id, _]) = AccessRights::read_write(other);
            if let Ok(rights @ 1..) = out(|rights| driver.cuMemPoolGetAccess(rights, earlier, &[kind, id])) {
                driver.cuMemPoolSetAccess(raw, &AccessRights([kind, id, rights]), 1)?;
            }
        }
        driver.cuDeviceSetMemPool(handle, raw)
    };
    // SAFETY: nothing has allocated from a pool that did not become current.
    replace().inspect_err(|_| log_failure(unsafe { driver.cuMemPoolDestroy(raw) }))?;
    *current = Some((raw, name));
    Ok(())
}

/// The name of one of gpulane's pools, which no other pool ever has. `None` for a pool of the program's.
pub(crate) fn name(pool: Opaque) -> Option<u64> {
    Device::all()
        .find_map(|device| {
            let (pools, current) = (POOLS.of(device).lock(), *CURRENT.of(device).lock());
            pools.iter().map(|ours| (ours.raw, ours.name)).chain(current).find(|&(raw, _)| raw == pool)
        })
        .map(|(_, name)| name)
}
