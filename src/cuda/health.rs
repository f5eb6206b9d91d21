//! Telling a GPU that has faulted from a query that merely failed.
//!
//! After a fault nothing runs any more, so the buffers of copies in flight can be handed back. After any other error
//! those copies may still be running.

use std::time::{Duration, Instant};

use super::driver::CudaError;

/// The errors that cuda.h says leave a context unusable: shutdown, ECC and NVLink errors, a kernel's faults, and the
/// end of MPS.
const STICKY: [u32; 16] = [4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810];
/// Any error that lasts this long counts as a fault too. A GPU that has left the bus gives only "unknown error".
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn is_sticky(error: &CudaError) -> bool {
    error.code().is_some_and(|code| STICKY.contains(&code))
}

#[derive(Default)]
pub(super) struct Health {
    failing_since: Option<Instant>,
}

impl Health {
    /// Filters the result of asking whether work has ended. Only a GPU fault stays an error. Any other error becomes
    /// `Ok(false)`, so that the caller asks again.
    pub fn judge(&mut self, has_ended: Result<bool, CudaError>) -> Result<bool, CudaError> {
        let Err(error) = has_ended else {
            self.failing_since = None;
            return has_ended;
        };
        let is_fault =
            is_sticky(&error) || self.failing_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
        if is_fault { Err(error) } else { Ok(false) }
    }
}
