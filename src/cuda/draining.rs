//! Keeping workers out of the driver during a free or a module load of ours.
//!
//! Those wait for every kernel on the GPU, and a launch, a copy or an allocation that is made meanwhile blocks until they
//! return. It would block with its worker locked, and so hold up every post.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};

#[derive(Default)]
pub(super) struct Draining {
    count: AtomicUsize,
    /// Held for reading during a launch.
    launches: RwLock<()>,
}

/// Such a call is under way while this lives.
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
