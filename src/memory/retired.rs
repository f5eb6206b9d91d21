//! Telling workers which allocations were dropped while a peer may still map them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

/// A worker that is further behind looks at all its exports instead.
const REMEMBERED: usize = 1024;

static COUNT: AtomicU64 = AtomicU64::new(0);
/// The ids of the latest.
static LATEST: Mutex<VecDeque<u64>> = Mutex::new(VecDeque::new());

pub(super) fn note(id: u64) {
    let mut latest = LATEST.lock();
    latest.truncate(REMEMBERED - 1);
    latest.push_front(id);
    COUNT.fetch_add(1, Ordering::Release);
}

/// How many there have been.
#[inline]
pub(crate) fn retirements() -> u64 {
    COUNT.load(Ordering::Acquire)
}

/// The ids of those after the first `seen`, unless some are forgotten. It raises `seen` past them all.
pub(crate) fn retired_since(seen: &mut u64) -> Option<Vec<u64>> {
    let (latest, now) = (LATEST.lock(), retirements());
    let count = (now - std::mem::replace(seen, now)) as usize;
    (count <= latest.len()).then(|| latest.range(..count).copied().collect())
}
