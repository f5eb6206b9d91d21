//! Memory that gpulane's own requests share.

use std::sync::Arc;

use super::arena::Arenas;
use super::buffer::{Description, RecvBuffer, SendBuffer};
use super::pinned::PinnedBuffer;
use super::scratch::Scratch;
use super::span::Span;
use crate::Result;
use crate::cuda::pointer::Class;
use crate::cuda::{Device, reclaim};

/// Memory with whatever keeps it valid, as the buffer of any number of requests.
#[derive(Clone)]
pub(crate) struct Kept {
    pub span: Span,
    /// Whether nothing else will use the memory, so that a peer may still write it after a failure.
    is_ours: bool,
    _owner: Arc<dyn Send + Sync>,
}

impl Kept {
    /// # Safety
    /// `owner` keeps the memory valid, and no Rust reference sees it.
    pub unsafe fn new(span: Span, is_ours: bool, owner: Arc<dyn Send + Sync>) -> Self {
        Self { span, is_ours, _owner: owner }
    }

    pub fn nothing() -> Self {
        Self { span: Span::EMPTY, is_ours: true, _owner: Arc::new(()) }
    }

    /// New host memory.
    pub fn on_heap(len: usize) -> Self {
        let mut bytes = vec![0u8; len];
        // SAFETY: the vector is never read as a slice again.
        unsafe { Self::new(Span::host(bytes.as_mut_ptr() as u64, len), true, Arc::new(bytes)) }
    }

    /// New GPU memory, as [`Scratch::new`] gives.
    pub fn scratch(
        device: &'static Device,
        len: usize,
        start: &[u8],
        arenas: (&Arc<Arenas>, usize),
    ) -> Result<Self> {
        let scratch = Scratch::new(device, len, start, arenas)?;
        // SAFETY: it keeps its memory, which is the GPU's.
        Ok(unsafe { Self::new(Span { len, ..scratch.span() }, true, Arc::new(scratch)) })
    }

    /// New pinned memory. Freeing it waits for the GPU, which is left to the reclaim thread.
    pub fn pinned(device: &'static Device, len: usize) -> Result<Self> {
        struct FreedLater(Option<PinnedBuffer<u8>>);

        impl Drop for FreedLater {
            fn drop(&mut self) {
                let buffer = self.0.take();
                reclaim::defer(move || drop(buffer));
            }
        }
        let mut buffer = PinnedBuffer::<u8>::zeroed(device, len)?;
        let span = Span { class: Class::Pinned, ..Span::host(buffer.as_mut_ptr() as u64, len) };
        // SAFETY: the buffer is never read as a slice again.
        Ok(unsafe { Self::new(span, true, Arc::new(FreedLater(Some(buffer)))) })
    }

    pub fn is_ours(&self) -> bool {
        self.is_ours
    }

    /// These of its bytes, which must be contiguous.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let span = self.span.clone().slice(offset as u64, len).expect("a part lies within its whole");
        Self { span, ..self.clone() }
    }
}

impl SendBuffer for Kept {
    fn source(&self) -> Result<Description> {
        Ok(Description { owned: self.is_ours, ..Description::owned(self.span.clone()) })
    }
}

impl RecvBuffer for Kept {
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }
}
