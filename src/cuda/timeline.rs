//! Streams and timed events that gpulane makes for a user, and destroys again.

use super::device::Device;
use super::driver::{CudaError, has_ended, out};
use super::event::CachedEvent;
use super::stream::{NON_BLOCKING, Stream};

/// Work that is queued on it goes on after it is dropped.
pub(crate) struct OwnedStream(Stream);

impl OwnedStream {
    pub fn new(device: &'static Device) -> Result<Self, CudaError> {
        let (flags, _current) = (NON_BLOCKING, device.enter()?);
        // SAFETY: `out` supplies the place for the result.
        let raw = out(|stream| unsafe { device.driver.cuStreamCreateWithPriority(stream, flags, 0) })?;
        Ok(Self(Stream { device, context: device.context, raw }))
    }

    /// # Safety
    /// As for [`Stream::of`].
    pub unsafe fn get(&self) -> Stream {
        self.0
    }

    pub fn is_idle(&self) -> Result<bool, CudaError> {
        let _current = self.0.device.enter()?;
        // SAFETY: the stream is ours.
        has_ended(unsafe { self.0.device.driver.cuStreamQuery(self.0.raw) })
    }

    pub fn synchronize(&self) -> Result<(), CudaError> {
        let _current = self.0.device.enter()?;
        // SAFETY: the stream is ours.
        unsafe { self.0.device.driver.cuStreamSynchronize(self.0.raw) }
    }

    /// The end of the work that is queued now.
    pub fn record(&self) -> Result<Event, CudaError> {
        let (device, _current) = (self.0.device, self.0.device.enter()?);
        // SAFETY: `out` supplies the place for the result.
        let raw = out(|event| unsafe { device.driver.cuEventCreate(event, 0) })?;
        // SAFETY: only dropping the `Event` destroys it.
        let event = Event { device, event: unsafe { CachedEvent::new(raw) } };
        // SAFETY: both are ours.
        unsafe { device.driver.cuEventRecord(raw, self.0.raw) }.map(|()| event)
    }

    /// Makes later work follow an event of any GPU.
    pub fn follow(&self, event: &Event) -> Result<(), CudaError> {
        let _current = self.0.device.enter()?;
        // SAFETY: both are ours.
        unsafe { self.0.device.driver.cuStreamWaitEvent(self.0.raw, event.event.raw(), 0) }
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let Stream { device, raw, .. } = self.0;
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
