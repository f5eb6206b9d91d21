//! Keeping workers out of the driver during a free or a module load of ours.
//!
//! Those wait for every kernel on the GPU, and a launch, a copy or an allocation that is made meanwhile blocks until they
//! return. It would block with its worker locked, and so hold up every post.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};

use super::device::Device;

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

impl Device {
    /// Waits for the launches that have begun. It may be nested.
    pub fn drain(&self) -> Drain<'_> {
        self.draining.count.fetch_add(1, Ordering::Relaxed);
        drop(self.draining.launches.write());
        Drain(&self.draining)
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.draining.count.load(Ordering::Acquire) > 0
    }

    /// Unless one is under way, keeps any from starting until the result is dropped.
    #[inline]
    pub(super) fn hold_off_drains(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.draining.launches.try_read().filter(|_| !self.is_draining())
    }
}
