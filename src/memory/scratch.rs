//! GPU memory that gpulane itself uses for a while. It belongs to no stream of cudarc's.

use std::sync::Arc;

use super::allocation::Allocation;
use super::arena::Arenas;
use super::device_buffer::Owner;
use super::span::Span;
use crate::Result;
use crate::cuda::Device;

/// Memory that peers can map. Drop it only when no kernel of ours can touch it.
pub(crate) struct Scratch(Owner);

impl Scratch {
    /// `size` bytes, which begin with `start`. The rest are undefined.
    pub fn new(
        device: &'static Device,
        size: usize,
        start: &[u8],
        (arenas, limit): (&Arc<Arenas>, usize),
    ) -> Result<Self> {
        let (_current, size) = (device.enter()?, size.max(start.len()).max(1));
        let (allocation, zeroing) = Allocation::patiently(device, || match arenas.take_gpu(size, limit) {
            Some(part) => Ok(part),
            None => Ok((Allocation::exportable(device, size)?, None)),
        })?;
        let scratch = Self(Owner::new(allocation));
        while zeroing.as_ref().is_some_and(|event| !event.is_over()) {
            std::thread::yield_now();
        }
        // SAFETY: the allocation holds these bytes, and is ours.
        unsafe { device.write_now(scratch.0.ptr, start) }?;
        Ok(scratch)
    }

    pub fn span(&self) -> Span {
        Span::within(Arc::<Allocation>::clone(&self.0), 0, self.0.size)
    }

    pub fn ptr(&self) -> u64 {
        self.0.ptr
    }
}
