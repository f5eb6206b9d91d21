//! A GPU's primary context, and what gpulane keeps in it.

use std::sync::{Once, OnceLock};

use parking_lot::Mutex;

use super::current::Current;
use super::draining::Draining;
use super::driver::{CudaError, Driver, RawContext, RawEvent, code, driver, out};
use super::kernels::Kernels;
use super::pool::Pool;
use super::queue::Queue;
use super::reclaim;
use super::stream_copy::CompletionFlags;
use crate::backoff::Backoff;

static DEVICES: OnceLock<Box<[OnceLock<Device>]>> = OnceLock::new();

/// A GPU whose primary context this process holds until it ends.
///
/// Streams, events and pinned pages are recycled here and never freed, because a free waits for the whole GPU.
pub(crate) struct Device {
    pub ordinal: usize,
    pub context: RawContext,
    pub(super) driver: &'static Driver,
    /// Whether gpulane created the context, and not the program.
    is_ours: bool,
    pub(super) draining: Draining,
    pub(super) kernels: OnceLock<Kernels>,
    /// When to try loading them again. `None` while a load is under way, and after one has succeeded.
    next_load: Mutex<Option<Backoff>>,
    pub(super) pools: Mutex<Vec<Pool>>,
    pub(super) spare_events: Mutex<Vec<RawEvent>>,
    pub(super) spare_queues: Mutex<Vec<Queue>>,
    pub(super) flag_pool: Mutex<Option<CompletionFlags>>,
    prepared: Once,
    /// The GPUs to which peer access was enabled. If the program disables it again, it stays off.
    peers: Mutex<Vec<usize>>,
}

impl Device {
    /// The GPU with this CUDA ordinal. The first call creates its context.
    pub fn get(ordinal: usize) -> Result<&'static Self, CudaError> {
        if let Some(device) = DEVICES.get().and_then(|all| all.get(ordinal)?.get()) {
            return Ok(device);
        }
        let driver = driver()?;
        let (handle, _current) = (driver.device(ordinal)?, Current::keep(driver)?);
        // SAFETY: `out` supplies the place for the result.
        let count = out(|count| unsafe { driver.cuDeviceGetCount(count) })?;
        let slot = &DEVICES.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect())[ordinal];
        // Another thread of ours must not take the context that this one creates for the program's.
        static OPENING: OnceLock<Box<[Mutex<()>]>> = OnceLock::new();
        let _opening = OPENING.get_or_init(|| (0..count).map(|_| Mutex::new(())).collect())[ordinal].lock();
        // SAFETY: each result has a place.
        let (was_active, context) = unsafe {
            let was_active = out(|active| driver.cuDevicePrimaryCtxGetState(handle, &mut 0, active))?;
            (was_active, out(|context| driver.cuDevicePrimaryCtxRetain(context, handle))?)
        };
        Ok(slot.get_or_init(|| Self {
            ordinal,
            context,
            driver,
            is_ours: was_active == 0,
            draining: Draining::default(),
            kernels: OnceLock::new(),
            next_load: Mutex::new(Some(Backoff::default())),
            pools: Mutex::default(),
            spare_events: Mutex::default(),
            spare_queues: Mutex::default(),
            flag_pool: Mutex::default(),
            prepared: Once::new(),
            peers: Mutex::default(),
        }))
    }

    /// Those that [`get`](Self::get) has given.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        DEVICES.get().into_iter().flatten().filter_map(OnceLock::get)
    }

    /// Makes this GPU current until the guard drops, which also undoes any `bind_to_thread` of cudarc's.
    #[inline]
    pub fn enter(&self) -> Result<Current, CudaError> {
        // SAFETY: the context is retained for good.
        unsafe { Current::enter(self.driver, self.context) }
    }

    /// Lets this GPU reach the `cuMemAlloc` memory of another one in this process, if that is `allowed`. By default it
    /// is where gpulane created both contexts: a program that enables it again gets an error.
    pub fn enable_peer(&self, peer: &Self, allowed: Option<bool>) -> Result<(), CudaError> {
        let mut peers = self.peers.lock();
        if !allowed.unwrap_or(self.is_ours && peer.is_ours) || peers.contains(&peer.ordinal) {
            return Ok(());
        }
        let _current = self.enter()?;
        // SAFETY: the context is retained for good.
        match unsafe { self.driver.cuCtxEnablePeerAccess(peer.context, 0) } {
            Err(error) if error.code() == Some(code::PEER_ACCESS_ALREADY_ENABLED) => {}
            other => other?,
        }
        peers.push(peer.ordinal);
        Ok(())
    }

    fn load_kernels(&self) -> Result<(), CudaError> {
        if self.kernels.get().is_none() {
            let (_current, _draining) = (self.enter()?, self.drain());
            Kernels::of(self)?;
        }
        Ok(())
    }

    /// Loads the kernels and makes a stream, so that a post need not. `run` is given that work unless it is done or
    /// under way.
    fn warm_up_with(&'static self, run: fn(Box<dyn FnOnce() + Send>)) {
        let Some(mut backoff) = self.next_load.lock().take_if(Backoff::is_due) else { return };
        run(Box::new(move || match self.load_kernels() {
            Ok(()) => {
                let queue = self.enter().and_then(|_current| Queue::take(self));
                self.spare_queues.lock().extend(queue);
            }
            Err(error) => {
                tracing::debug!(%error, "cannot load the kernels; the driver does the copies");
                backoff.failed();
                *self.next_load.lock() = Some(backoff);
            }
        }));
    }

    /// For a call that sets things up. Loading waits for every kernel on the GPU, of which there are few this early.
    pub fn warm_up(&'static self) {
        self.warm_up_with(reclaim::run_or_defer);
    }

    /// For a post that finds the kernels missing.
    pub(super) fn warm_up_later(&'static self) {
        self.warm_up_with(reclaim::defer);
    }

    /// Does now what would wait for the whole GPU at first use, and so for a stream that is about to be held.
    pub fn prepare(&'static self) -> Result<(), CudaError> {
        if self.prepared.is_completed() {
            return Ok(());
        }
        self.load_kernels()?;
        let _current = self.enter()?;
        // Without them, copies only take longer to queue. A try that fails keeps what it had allocated.
        self.prepared.call_once(|| *self.flag_pool.lock() = CompletionFlags::new(self).ok());
        Ok(())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}
