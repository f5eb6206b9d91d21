//! How a copy is done: by which processor, and by which way.

use crate::cuda::{AtomicEntry, Device, Piece, Pieces, Via};
use crate::memory::{Span, pair_up};

pub enum Plan {
    /// The CPU has done it.
    Done,
    One(&'static Device, Via, Piece),
    Many(&'static Device, Via, Box<dyn Pieces>),
    Atomic(&'static Device, AtomicEntry),
}

impl Plan {
    /// How to copy `len` bytes from `skip` bytes into `src` to `at` bytes into `dst`. Between two GPUs, `ours` does it.
    ///
    /// # Safety
    /// Both spans hold those bytes, and stay valid until the plan's job is done. The span of `ours`
    /// [`copies_with`](Span::copies_with) the other.
    #[inline(always)]
    pub unsafe fn new(
        dst: &Span,
        at: usize,
        src: &Span,
        skip: usize,
        len: usize,
        ours: Option<&'static Device>,
    ) -> Self {
        let (device, via) = match (src.device, dst.device) {
            (None, None) => {
                // SAFETY: the caller vouches for the memory.
                unsafe { dst.copy_from(at, src, skip, len) };
                return Self::Done;
            }
            (Some(from), Some(to)) => {
                let device = if ours == Some(from) { from } else { to };
                (device, Span::via(src, dst, device))
            }
            (None, Some(to)) if src.is_pinned_for(to) && dst.is_mapped_on(to) => (to, Via::Upload),
            (Some(from), None) if dst.is_pinned_for(from) && src.is_mapped_on(from) => (from, Via::Download),
            (None, Some(device)) | (Some(device), None) => (device, Via::Pageable),
        };
        let via = if src.is_async_freeable() || dst.is_async_freeable() {
            via.without_driver(src.is_host())
        } else {
            via
        };
        if src.layout.is_none() && dst.layout.is_none() {
            Self::One(
                device,
                via,
                Piece { src: src.ptr + skip as u64, dst: dst.ptr + at as u64, len: len as u64 },
            )
        } else {
            Self::Many(device, via, Box::new(pair_up(src.cursor(skip), dst.cursor(at), len)))
        }
    }
}
