//! The copies and reductions of a collective that is moved by messages, on the host or on a stream of gpulane's own.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::call::Call;
use super::reduce::{self, Elements};
use crate::Result;
use crate::cuda::collective_abi::{CombineJob, PAGE};
use crate::cuda::{Device, Kernel, OwnStream, PooledEvent};

/// A block's share of a launch: what its threads have in flight at once.
const PIECE: usize = 4 * PAGE;

pub enum Combiner {
    Host,
    Gpu(Kernel<CombineJob>, OwnStream),
}

impl Combiner {
    pub fn on(device: &'static Device) -> Result<Self> {
        device.prepare()?;
        Ok(Self::Gpu(Kernel::combine(device)?, OwnStream::take_or_share(device)?))
    }

    /// Combines `len` bytes of elements from each source into `sink`. A GPU may only begin to, and gives the end of that.
    ///
    /// # Safety
    /// The memory is where the combiner is, and stays valid until then. The sink is a source, or overlaps none.
    pub unsafe fn combine(
        &self,
        call: &Call,
        (sources, sink): (&[Elements], Elements),
        len: usize,
        divisor: u32,
    ) -> Result<Option<Arc<PooledEvent>>> {
        let Self::Gpu(kernel, stream) = self else {
            // SAFETY: the caller vouches for the memory.
            unsafe {
                match call.reduction().filter(|_| sources.len() > 1) {
                    Some(how) => reduce::combine(how, sources, sink, len / how.0.size(), divisor),
                    None => (sink.ptr as *mut u8).copy_from(sources[0].ptr as *const u8, len),
                }
            }
            return Ok(None);
        };
        let mut job = CombineJob {
            math: call.math(),
            sink: sink.ptr,
            wide_sources: sources.iter().rev().fold(0, |bits, source| bits << 1 | u64::from(source.is_wide)),
            len: len as u32,
            piece: PIECE as u32,
            source_count: sources.len() as u32,
            divisor,
            is_sink_wide: sink.is_wide.into(),
            is_aligned: sources.iter().chain([&sink]).all(|each| each.ptr.is_multiple_of(16)).into(),
            ..Zeroable::zeroed()
        };
        job.sources.iter_mut().zip(sources).for_each(|(ptr, source)| *ptr = source.ptr);
        let end = PooledEvent::deferred_unless_blocked(stream.stream())?;
        // SAFETY: the stream is ours, and the caller vouches for the memory.
        unsafe {
            kernel.launch(stream.stream(), &mut job, len.div_ceil(PIECE))?;
            end.as_ref().map_or_else(|| stream.synchronize(), |end| end.place())?;
        }
        Ok(end)
    }
}
