//! Asking the driver whether an event has completed.

use std::sync::atomic::{AtomicBool, Ordering};

use super::current::Current;
use super::driver::{CudaError, RawEvent, has_ended};

/// A CUDA event that is recorded once. When the driver has said that it is complete, it is not asked again.
pub(super) struct CachedEvent {
    raw: RawEvent,
    passed: AtomicBool,
}

impl CachedEvent {
    /// # Safety
    /// `raw` stays a valid event for as long as the result is used.
    pub unsafe fn new(raw: RawEvent) -> Self {
        Self { raw, passed: AtomicBool::new(false) }
    }

    pub fn raw(&self) -> RawEvent {
        self.raw
    }

    /// Whether the work before the event has ended. `enter` makes its context current, if the driver must be asked.
    #[inline]
    pub fn has_passed(&self, enter: impl FnOnce() -> Result<Current, CudaError>) -> Result<bool, CudaError> {
        if self.passed.load(Ordering::Acquire) {
            return Ok(true);
        }
        let current = enter()?;
        // SAFETY: the caller of `new` keeps the event valid.
        let passed = has_ended(unsafe { current.driver.cuEventQuery(self.raw) })?;
        self.passed.fetch_or(passed, Ordering::Release);
        Ok(passed)
    }
}
