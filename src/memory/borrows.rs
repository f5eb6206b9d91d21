//! Borrowing cudarc's buffers for work on a stream, as a kernel launch does.

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::span::Span;
use crate::cuda::{Stream, keeping_context, tracked};
use crate::{Result, process};

/// Drop it once the work is queued, which tells cudarc when the buffers are free again. It is public only in name.
pub struct Borrows<'a> {
    stream: &'a CudaStream,
    records: Vec<SyncOnDrop<'a>>,
}

impl<'a> Borrows<'a> {
    pub(crate) fn new(stream: &'a CudaStream) -> Self {
        Self { stream, records: Vec::new() }
    }

    /// The `len` bytes at the pointer that `borrow` asks cudarc for.
    pub(crate) fn add(
        &mut self,
        len: usize,
        borrow: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> Result<Span> {
        process::refuse_fork()?;
        // Borrowing makes the stream wait for the buffer's events, which would spoil a capture.
        // SAFETY: the stream is borrowed.
        let _current = unsafe { Stream::of(self.stream) }?.enter_outside_capture()?;
        let ((ptr, record), ordered) = tracked(self.stream.context(), || borrow(self.stream));
        self.records.push(record);
        ordered?;
        Ok(Span::detect_gpu(ptr, len)?.async_freeable())
    }
}

impl Drop for Borrows<'_> {
    fn drop(&mut self) {
        if self.records.is_empty() {
            return;
        }
        if let (_, Err(error)) = keeping_context(|| tracked(self.stream.context(), || self.records.clear())) {
            tracing::warn!(%error, "cudarc cannot order other streams after gpulane's work on a buffer");
        }
    }
}
