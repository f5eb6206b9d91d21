//! Loading the kernels and making streams ahead of the first transfer.
//!
//! Loading a module waits for every kernel on the GPU, so posting a request should never have to do it.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::device::Device;
use super::driver::CudaError;
use super::kernels::Kernels;
use super::per_device::PerDevice;
use super::queue::Queue;
use super::reclaim;
use super::stream_copy::CompletionFlags;
use crate::backoff::Backoff;

/// When to try loading the kernels again. `None` while a load is under way, and after one has succeeded.
struct NextLoad(Option<Backoff>);

impl Default for NextLoad {
    fn default() -> Self {
        Self(Some(Backoff::default()))
    }
}

static NEXT_LOAD: PerDevice<Mutex<NextLoad>> = PerDevice::new();
/// Set once [`Device::prepare`] has succeeded.
static PREPARED: PerDevice<OnceLock<()>> = PerDevice::new();

impl Device {
    /// Whether the kernels are loaded. Loading them waits for every kernel on the GPU.
    pub fn is_warm(&self) -> bool {
        Kernels::are_loaded(self)
    }

    /// Loads the kernels and makes a stream: on this thread, unless a user's stream is waiting for a transfer.
    ///
    /// Call it while setting things up. Loading waits for every kernel on the GPU, of which there are few that early.
    pub fn warm_up(&'static self) {
        warm_up_with(self, reclaim::run_or_defer);
    }

    /// Loads the kernels and allocates the completion flags. Call it before making a user's stream wait.
    ///
    /// Afterwards it would be too late: that work waits for the whole GPU, and so for the waiting stream.
    pub fn prepare(&'static self) -> Result<(), CudaError> {
        let prepared = PREPARED.of(self);
        if prepared.get().is_some() {
            return Ok(());
        }
        load_kernels(self)?;
        let _current = self.enter()?;
        // A failure is not retried, since each try would leak what it had allocated. Without the flags, copies only
        // take longer to queue.
        prepared.get_or_init(|| drop(CompletionFlags::allocate(self)));
        Ok(())
    }
}

/// As [`Device::warm_up`], but always on the reclaim thread. It is for a launch that finds the kernels missing.
pub(super) fn warm_up_later(device: &'static Device) {
    warm_up_with(device, reclaim::defer);
}

/// Gives `run` the work of warming up, unless that is done, is under way, or has failed too recently.
fn warm_up_with(device: &'static Device, run: fn(Box<dyn FnOnce() + Send>)) {
    let Some(mut backoff) = NEXT_LOAD.of(device).lock().0.take_if(Backoff::is_due) else { return };
    run(Box::new(move || match load_kernels(device) {
        Ok(()) => {
            if let Ok(queue) = device.enter().and_then(|_current| Queue::take(device)) {
                queue.give_back(device);
            }
        }
        Err(error) => {
            tracing::debug!(%error, "cannot load the kernels; the driver does the copies");
            backoff.failed();
            NEXT_LOAD.of(device).lock().0 = Some(backoff);
        }
    }));
}

fn load_kernels(device: &Device) -> Result<(), CudaError> {
    if !Kernels::are_loaded(device) {
        let (_current, _draining) = (device.enter()?, device.drain());
        Kernels::of(device)?;
    }
    Ok(())
}
