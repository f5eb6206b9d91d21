//! A static with one value for each GPU.

use std::sync::OnceLock;

use super::device::Device;

/// One `T` for each GPU, which lives until the process ends. A look-up takes no lock and computes no hash.
///
/// Streams, events and pinned pages are recycled in these and never freed, because a free waits for the whole GPU.
pub(super) struct PerDevice<T>(OnceLock<Box<[T]>>);

impl<T: Default> PerDevice<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub fn of(&self, device: &Device) -> &T {
        &self.0.get_or_init(|| (0..Device::count()).map(|_| T::default()).collect())[device.ordinal]
    }
}
