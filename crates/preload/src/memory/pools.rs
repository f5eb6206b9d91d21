//! Tracks whether each pool is on the host, and the statistics that it would have if its allocations were not turned
//! into managed ones. PyTorch reads its memory statistics from the default pool, and would otherwise see zero.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::{Mutex, PoisonError};

use crate::driver::{Location, Pool};

// `CUmemPool_attribute`.
const RESERVED: c_uint = 5;
const RESERVED_PEAK: c_uint = 6;
const USED: c_uint = 7;
const USED_PEAK: c_uint = 8;

/// Freed blocks belong to no pool, so a pool reserves just what it uses.
#[derive(Default)]
struct Usage {
    bytes: u64,
    reserved_peak: u64,
    used_peak: u64,
    on_host: bool,
}

fn with_usage<T>(pool: Pool, work: impl FnOnce(&mut Usage) -> T) -> T {
    static POOLS: Mutex<BTreeMap<Pool, Usage>> = Mutex::new(BTreeMap::new());
    work(POOLS.lock().unwrap_or_else(PoisonError::into_inner).entry(pool).or_default())
}

/// Records the place of a pool that the driver has just given out. A destroyed pool may have had the same handle.
///
/// # Safety
/// The driver has just written a handle to `pool`.
pub(crate) unsafe fn locate(pool: *mut Pool, location: Option<&Location>) {
    // SAFETY: the caller's promise.
    with_usage(unsafe { pool.read() }, |usage| usage.on_host = location.is_some_and(Location::is_host));
}

/// Whether the pool is in host memory. Such a pool takes nothing from a GPU, so it is neither counted nor managed.
pub(super) fn is_on_host(pool: Pool) -> bool {
    with_usage(pool, |usage| usage.on_host)
}

/// Bytes that count as a pool's until this is dropped.
pub(super) struct Share {
    pool: Pool,
    bytes: u64,
}

impl Share {
    pub fn new(pool: Pool, bytes: usize) -> Self {
        let bytes = bytes as u64;
        with_usage(pool, |usage| {
            usage.bytes += bytes;
            usage.reserved_peak = usage.reserved_peak.max(usage.bytes);
            usage.used_peak = usage.used_peak.max(usage.bytes);
        });
        Self { pool, bytes }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        with_usage(self.pool, |usage| usage.bytes -= self.bytes);
    }
}

/// Adds our bytes to the driver's, if the attribute counts bytes.
///
/// # Safety
/// The driver has just written the attribute to `value`.
pub(crate) unsafe fn add_usage(pool: Pool, attribute: c_uint, value: *mut u64) {
    let ours = with_usage(pool, |usage| match attribute {
        RESERVED | USED => Some(usage.bytes),
        RESERVED_PEAK => Some(usage.reserved_peak),
        USED_PEAK => Some(usage.used_peak),
        _ => None,
    });
    if let Some(ours) = ours {
        // SAFETY: these four attributes have 64 bits.
        unsafe { value.write_unaligned(value.read_unaligned() + ours) };
    }
}

/// Setting a peak, which the driver allows only to zero, brings it down to the present use.
pub(crate) fn reset_peak(pool: Pool, attribute: c_uint) {
    with_usage(pool, |usage| match attribute {
        RESERVED_PEAK => usage.reserved_peak = usage.bytes,
        USED_PEAK => usage.used_peak = usage.bytes,
        _ => {}
    });
}
