//! Dropping the buffer of a request that is gone.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::span::Span;
use crate::cuda::{Device, Stream, reclaim};

/// Has the reclaim thread drop `buffer`, which holds `span`, and whose drop may queue work on `freed_on`.
///
/// A free can wait for a stream that waits for the calling thread. And on another thread than the user's, the per-thread
/// stream is another stream, so the work that was queued on the buffer has to end first.
pub(crate) fn drop_later(buffer: Box<dyn Send>, span: Span, freed_on: Option<Arc<CudaStream>>) {
    // SAFETY: `freed_on` is dropped last.
    let stream = freed_on.as_ref().and_then(|stream| unsafe { Stream::of(stream) }.ok());
    let Span { device, event, .. } = span;
    let is_ready = move || {
        event.as_ref().is_none_or(|event| event.is_over()) && !stream.is_some_and(Stream::is_capturing)
    };
    reclaim::defer_until(is_ready, move || {
        // cudarc frees in whatever context is current, and makes a later call report a failure.
        let _current = stream.map(Stream::enter).or_else(|| device.map(Device::enter));
        // Freeing pinned memory waits for every GPU.
        let waited_for = Device::all().filter(|&other| device.is_none_or(|device| device == other));
        let _draining: Vec<_> = waited_for.map(Device::drain).collect();
        drop((buffer, freed_on));
    });
}
