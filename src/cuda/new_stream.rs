//! Making gpulane's own streams.
//!
//! Now and then, making a stream waits for the whole GPU and blocks every launch meanwhile, as a free does (seen with
//! driver 580). So while a user's stream waits for a transfer, work that waits for nothing shares one stream instead.

use std::sync::OnceLock;

use super::device::Device;
use super::driver::{CudaError, RawStream, out};
use super::per_device::PerDevice;
use super::reclaim;
use super::stream::NON_BLOCKING;

/// It is made with a GPU's first queue, and so before any stream waits there. It is never destroyed.
static SHARED: PerDevice<OnceLock<RawStream>> = PerDevice::new();

#[derive(Clone, Copy)]
pub(super) enum Priority {
    Normal,
    Highest,
}

impl Device {
    /// A non-blocking stream. This device must be current.
    pub(super) fn new_stream(&self, priority: Priority) -> Result<RawStream, CudaError> {
        // SAFETY: `out` supplies the places for the results.
        unsafe {
            let priority = match priority {
                Priority::Normal => 0,
                Priority::Highest => {
                    out(|greatest| self.driver.cuCtxGetStreamPriorityRange(&mut 0, greatest))?
                }
            };
            out(|stream| self.driver.cuStreamCreateWithPriority(stream, NON_BLOCKING, priority))
        }
    }

    /// As [`new_stream`](Self::new_stream), but while a user's stream waits it gives the shared one, and `true`.
    pub(super) fn new_or_shared_stream(&self, priority: Priority) -> Result<(RawStream, bool), CudaError> {
        let shared = match SHARED.of(self).get() {
            Some(&shared) => shared,
            None => self.new_stream(Priority::Highest).map(|new| *SHARED.of(self).get_or_init(|| new))?,
        };
        let own = reclaim::try_run(|| self.new_stream(priority)).transpose()?;
        Ok((own.unwrap_or(shared), own.is_none()))
    }
}
