//! What transfers cannot do without, made before a stream waits for them. Later the driver may be [blocked](super::blocked).

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::device::Device;
use super::driver::CudaError;
use super::memory::alloc_pinned;
use super::per_device::PerDevice;

#[derive(Default)]
struct Reserve {
    is_full: AtomicBool,
    /// Sizes and addresses.
    pinned: Mutex<Vec<(usize, u64)>>,
}

static RESERVES: PerDevice<Reserve> = PerDevice::new();

/// Calls `stock` if something has been taken since it last ran. What it cannot allocate is tried again then.
pub(super) fn fill(device: &'static Device, stock: fn(&Device) -> Result<(), CudaError>) {
    let is_full = &RESERVES.of(device).is_full;
    if !is_full.load(Relaxed) {
        is_full.store(true, Relaxed);
        if device.unless_blocked(move || stock(device)).is_none() {
            note_taken(device);
        }
    }
}

pub(super) fn note_taken(device: &Device) {
    RESERVES.of(device).is_full.store(false, Relaxed);
}

/// Pins memory for the current `device` until `count` blocks of this size are spare.
pub(super) fn stock_pinned(device: &Device, size: usize, count: usize) -> Result<(), CudaError> {
    let pinned = &RESERVES.of(device).pinned;
    while pinned.lock().iter().filter(|(known, _)| *known == size).count() < count {
        let ptr = alloc_pinned(device, size)?;
        pinned.lock().push((size, ptr));
    }
    Ok(())
}

/// Pinned memory that is never freed. It is a spare block, if there is one of this size.
pub(super) fn take_pinned(device: &Device, size: usize) -> Result<u64, CudaError> {
    let kept = RESERVES.of(device).pinned.lock().extract_if(.., |(known, _)| *known == size).next();
    note_taken(device);
    kept.map_or_else(|| alloc_pinned(device, size), |(_, ptr)| Ok(ptr))
}
