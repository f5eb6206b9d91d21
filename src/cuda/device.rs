//! A GPU's primary context.

use std::sync::OnceLock;

use parking_lot::{Mutex, RwLockReadGuard};

use super::current::Current;
use super::draining::{Drain, Draining};
use super::driver::{CudaError, Driver, RawContext, code, driver, out};

static DEVICES: OnceLock<Box<[OnceLock<Device>]>> = OnceLock::new();

/// A GPU whose primary context this process holds until it ends.
///
/// What gpulane keeps for each GPU, such as spare streams and events, lies beside its type in a
/// [`PerDevice`](super::per_device::PerDevice).
pub(crate) struct Device {
    pub ordinal: usize,
    pub context: RawContext,
    pub(super) driver: &'static Driver,
    /// Whether gpulane created the context, and not the program.
    is_ours: bool,
    draining: Draining,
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
        // One thread at a time, or a second would see the context that the first has just created, and conclude that
        // the program had created it.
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
            peers: Mutex::default(),
        }))
    }

    /// The GPUs that [`get`](Self::get) has opened so far.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        DEVICES.get().into_iter().flatten().filter_map(OnceLock::get)
    }

    /// The number of GPUs that CUDA shows. It is known once any `Device` exists.
    pub(super) fn count() -> usize {
        DEVICES.get().map_or(0, |all| all.len())
    }

    /// Makes this GPU current until the guard drops, which also undoes any `bind_to_thread` of cudarc's.
    #[inline]
    pub fn enter(&self) -> Result<Current, CudaError> {
        // SAFETY: the context is retained for good.
        unsafe { Current::enter(self.driver, self.context) }
    }

    /// Enables peer access, so that this GPU reaches the `cuMemAlloc` memory of another one in this process.
    ///
    /// `allowed` is the user's setting. Without one, access is enabled only if gpulane created both contexts. A program
    /// that created one may enable access itself later, and would get an error if it were already on.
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

    /// Announces a driver call that waits for every kernel on this GPU, and lasts until the guard drops.
    ///
    /// It first waits for the launches that have begun. Calls may be nested.
    pub fn drain(&self) -> Drain<'_> {
        self.draining.begin()
    }

    /// Whether a [`drain`](Self::drain) is under way, during which a launch, a copy or an allocation would block.
    #[inline]
    pub fn is_draining(&self) -> bool {
        self.draining.is_under_way()
    }

    /// Keeps any [`drain`](Self::drain) from starting until the guard drops. `None` if one is already under way.
    #[inline]
    pub(super) fn hold_off_drains(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.draining.hold_off()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal == other.ordinal
    }
}
