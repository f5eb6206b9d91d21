//! Keeps workers out of the driver while gpulane frees memory or loads a module.
//!
//! Such a call drains the GPU: it waits for every kernel there. Any launch, copy or allocation that another thread
//! makes meanwhile blocks until it returns. A worker would block with its lock held, and no thread could post to it. So
//! workers check for a drain first, and leave their GPU work for later.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};

#[derive(Default)]
pub(super) struct Draining {
    /// The drains that are under way or about to begin.
    count: AtomicUsize,
    /// Held for reading during a launch.
    launches: RwLock<()>,
}

/// Counts as a drain until it is dropped.
pub(crate) struct Drain<'a>(&'a Draining);

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Ordering::Release);
    }
}

impl Draining {
    pub fn begin(&self) -> Drain<'_> {
        self.count.fetch_add(1, Ordering::Relaxed);
        drop(self.launches.write());
        Drain(self)
    }

    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.count.load(Ordering::Acquire) > 0
    }

    #[inline]
    pub fn hold_off(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.launches.try_read().filter(|_| !self.is_under_way())
    }
}
