//! What transfers cannot do without, made before a stream waits for them. Later the driver may be [blocked](super::blocked).

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::device::Device;
use super::driver::CudaError;
use super::memory::alloc_pinned;
use super::per_device::PerDevice;
use super::pooled_event::PooledEvent;
use super::queue::{Queue, RELAY_SIZE, TABLES_SIZE};
use super::resident::WORDS_SIZE;

/// Enough for two workers that have yet to copy anything.
const QUEUES: usize = 2;
/// What each of them pins on first use.
const PINNED_SIZES: [usize; 3] = [WORDS_SIZE, RELAY_SIZE, TABLES_SIZE];

#[derive(Default)]
struct Reserve {
    is_full: AtomicBool,
    /// Sizes and addresses.
    pinned: Mutex<Vec<(usize, u64)>>,
}

static RESERVES: PerDevice<Reserve> = PerDevice::new();

/// Call it before making a stream of `device` wait. What cannot be allocated is tried again once something has been taken.
pub(super) fn fill(device: &'static Device) {
    let is_full = &RESERVES.of(device).is_full;
    if !is_full.load(Relaxed) {
        is_full.store(true, Relaxed);
        if device.unless_blocked(move || make_all(device)).is_none() {
            note_taken(device);
        }
    }
}

fn make_all(device: &Device) -> Result<(), CudaError> {
    let (pinned, _current) = (&RESERVES.of(device).pinned, device.enter()?);
    Queue::stock(device, QUEUES)?;
    PooledEvent::stock(device)?;
    for size in PINNED_SIZES {
        while pinned.lock().iter().filter(|(known, _)| *known == size).count() < QUEUES {
            let ptr = alloc_pinned(device, size)?;
            pinned.lock().push((size, ptr));
        }
    }
    Ok(())
}

pub(super) fn note_taken(device: &Device) {
    RESERVES.of(device).is_full.store(false, Relaxed);
}

/// Pinned memory of one of the [`PINNED_SIZES`], which is never freed.
pub(super) fn take_pinned(device: &Device, size: usize) -> Result<u64, CudaError> {
    let kept = RESERVES.of(device).pinned.lock().extract_if(.., |(known, _)| *known == size).next();
    note_taken(device);
    kept.map_or_else(|| alloc_pinned(device, size), |(_, ptr)| Ok(ptr))
}
