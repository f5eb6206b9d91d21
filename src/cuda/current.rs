//! A thread's CUDA state while it runs gpulane's code, and putting the program's back.

use cudarc::driver::CudaContext;

use super::driver::{CudaError, Driver, RawContext, initialised, out};

/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;

/// Restores the thread's current context and its capture mode.
///
/// While it lives, the thread's capture mode is relaxed. In the other modes, the driver refuses an allocation, a free
/// or a query while a graph is being captured, and invalidates that capture.
pub(crate) struct Current {
    pub(super) driver: &'static Driver,
    previous: RawContext,
    mode: u32,
}

impl Current {
    /// Saves the thread's state and relaxes its capture mode, without changing its context.
    #[inline]
    pub(super) fn keep(driver: &'static Driver) -> Result<Self, CudaError> {
        let mut mode = RELAXED;
        // SAFETY: both are valid places for a result.
        unsafe {
            let previous = out(|context| driver.cuCtxGetCurrent(context))?;
            driver.cuThreadExchangeStreamCaptureMode(&mut mode).map(|()| Self { driver, previous, mode })
        }
    }

    /// # Safety
    /// `context` lives as long as the result.
    #[inline]
    pub(super) unsafe fn enter(driver: &'static Driver, context: RawContext) -> Result<Self, CudaError> {
        let current = Self::keep(driver)?;
        if current.previous != context {
            // SAFETY: the caller vouches for the context.
            unsafe { driver.cuCtxSetCurrent(context) }?;
        }
        Ok(current)
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `previous` was current on this thread a moment ago, and `mode` is a valid place.
        unsafe {
            if self.mode != RELAXED {
                let _ = self.driver.cuThreadExchangeStreamCaptureMode(&mut self.mode);
            }
            if out(|context| self.driver.cuCtxGetCurrent(context)) != Ok(self.previous) {
                let _ = self.driver.cuCtxSetCurrent(self.previous);
            }
        }
    }
}

/// Runs code that may call cudarc, and leaves the thread's current context as it was.
pub(crate) fn keeping_context<T>(work: impl FnOnce() -> T) -> T {
    let _current = initialised().and_then(|driver| Current::keep(driver).ok());
    work()
}

/// Runs `work`, in which cudarc orders a stream by a buffer's events, and says whether that succeeded.
///
/// cudarc does not return such a failure. It stores it in the context, and skips the ordering while any failure is
/// stored. So an earlier one, which belongs to the program, is taken out first and put back afterwards.
#[inline]
pub(crate) fn tracked<T>(cuda: &CudaContext, work: impl FnOnce() -> T) -> (T, Result<(), CudaError>) {
    let earlier = cuda.check_err();
    let (value, result) = (work(), cuda.check_err());
    cuda.record_err(earlier);
    (value, result.map_err(CudaError::from))
}
