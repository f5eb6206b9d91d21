//! Streams and timed events that gpulane makes for a user, and destroys again.

use super::device::Device;
use super::driver::{CudaError, has_ended, out};
use super::event::CachedEvent;
use super::new_stream::Priority;
use super::stream::Stream;

/// Work that is queued on it goes on after it is dropped.
pub(crate) struct OwnedStream {
    stream: Stream,
    is_shared: bool,
}

impl OwnedStream {
    pub fn new(device: &'static Device) -> Result<Self, CudaError> {
        let (_current, context) = (device.enter()?, device.context);
        Ok(Self {
            stream: Stream { device, context, raw: device.new_stream(Priority::Normal)? },
            is_shared: false,
        })
    }

    /// For work that waits for nothing, and so can [share a stream](super::new_stream).
    pub fn new_or_shared(device: &'static Device) -> Result<Self, CudaError> {
        let (_current, context) = (device.enter()?, device.context);
        let (raw, is_shared) = device.new_or_shared_stream(Priority::Normal)?;
        Ok(Self { stream: Stream { device, context, raw }, is_shared })
    }

    /// # Safety
    /// As for [`Stream::of`].
    pub unsafe fn get(&self) -> Stream {
        self.stream
    }

    pub fn is_idle(&self) -> Result<bool, CudaError> {
        let _current = self.stream.device.enter()?;
        // SAFETY: the stream is ours.
        has_ended(unsafe { self.stream.device.driver.cuStreamQuery(self.stream.raw) })
    }

    pub fn synchronize(&self) -> Result<(), CudaError> {
        let _current = self.stream.device.enter()?;
        // SAFETY: the stream is ours.
        unsafe { self.stream.device.driver.cuStreamSynchronize(self.stream.raw) }
    }

    /// The end of the work that is queued now.
    pub fn record(&self) -> Result<Event, CudaError> {
        let (device, _current) = (self.stream.device, self.stream.device.enter()?);
        // SAFETY: `out` supplies the place for the result.
        let raw = out(|event| unsafe { device.driver.cuEventCreate(event, 0) })?;
        // SAFETY: only dropping the `Event` destroys it.
        let event = Event { device, event: unsafe { CachedEvent::new(raw) } };
        // SAFETY: both are ours.
        unsafe { device.driver.cuEventRecord(raw, self.stream.raw) }.map(|()| event)
    }

    /// Makes later work follow an event of any GPU.
    pub fn follow(&self, event: &Event) -> Result<(), CudaError> {
        let _current = self.stream.device.enter()?;
        // SAFETY: both are ours.
        unsafe { self.stream.device.driver.cuStreamWaitEvent(self.stream.raw, event.event.raw(), 0) }
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let Self { stream: Stream { device, raw, .. }, is_shared: false } = *self else { return };
        // SAFETY: the stream is destroyed once. That does not wait for its work.
        let _ = device.enter().and_then(|_current| unsafe { device.driver.cuStreamDestroy_v2(raw) });
    }
}

/// A recorded point in a stream. Unlike a [`PooledEvent`](super::PooledEvent), it knows its time and outlives its stream.
pub(crate) struct Event {
    device: &'static Device,
    event: CachedEvent,
}

impl Event {
    pub fn has_passed(&self) -> Result<bool, CudaError> {
        self.event.has_passed(|| self.device.enter())
    }

    /// Both events must have passed, on one GPU.
    pub fn milliseconds_since(&self, start: &Self) -> Result<f32, CudaError> {
        let _current = self.device.enter()?;
        // SAFETY: the events are ours, and `out` supplies the place for the result.
        out(|time| unsafe {
            self.device.driver.cuEventElapsedTime(time, start.event.raw(), self.event.raw())
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let driver = self.device.driver;
        // SAFETY: the event is destroyed once. Streams that wait for it still do.
        let _ =
            self.device.enter().and_then(|_current| unsafe { driver.cuEventDestroy_v2(self.event.raw()) });
    }
}
