//! Events that tell the host when the work on a user's stream has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::CudaEvent;
use parking_lot::Mutex;

use super::current::Current;
use super::device::Device;
use super::driver::{CudaError, RawEvent, has_ended, out};
use super::event::CachedEvent;
use super::health::is_sticky;
use super::per_device::PerDevice;
use super::stream::Stream;
use super::{keeping_context, reclaim};

const DISABLE_TIMING: u32 = 2;
const STOCK: usize = 32;

/// Unused events of each primary context.
static SPARE_EVENTS: PerDevice<Mutex<Vec<RawEvent>>> = PerDevice::new();

/// A CUDA event that marks the work queued on a stream at some moment. Dropping it returns the event to a pool.
pub(crate) struct PooledEvent {
    pub stream: Stream,
    event: CachedEvent,
    /// An event must belong to its stream's context, and the pool serves only the primary one. In any other context,
    /// this owns the event and keeps that context alive.
    owner: Option<CudaEvent>,
    deferred: AtomicBool,
}

impl PooledEvent {
    /// Marks the work now on `stream`, unless there is none.
    #[inline]
    pub fn if_busy(stream: Stream) -> Result<Option<Arc<Self>>, CudaError> {
        Self::if_busy_within(stream, &stream.enter()?)
    }

    /// The same for a caller that has entered the stream's context.
    #[inline]
    pub fn if_busy_within(stream: Stream, _current: &Current) -> Result<Option<Arc<Self>>, CudaError> {
        // SAFETY: the stream is alive during this call.
        match has_ended(unsafe { stream.device.driver.cuStreamQuery(stream.raw) })? {
            true => Ok(None),
            false => Self::record(stream).map(Some),
        }
    }

    pub fn record(stream: Stream) -> Result<Arc<Self>, CudaError> {
        let event = Self::deferred(stream)?;
        // SAFETY: the stream is alive during this call.
        unsafe { event.place() }.map(|()| event)
    }

    /// Takes an event without recording it, for a caller that may not need it or must not fail later. It does not pass
    /// until [`place`](Self::place) has recorded it.
    pub fn deferred(stream: Stream) -> Result<Arc<Self>, CudaError> {
        let (device, _current) = (stream.device, stream.enter()?);
        let owner = stream.other_context().map(|context| context.new_event(None)).transpose()?;
        let spare = owner
            .as_ref()
            .map(|owner| owner.cu_event() as RawEvent)
            .or_else(|| SPARE_EVENTS.of(device).lock().pop());
        Ok(Self::new(stream, spare.map_or_else(|| create(device), Ok)?, owner))
    }

    /// The same for one of our own streams, unless that needs a new event and the driver is [blocked](super::blocked).
    pub fn deferred_unless_blocked(stream: Stream) -> Result<Option<Arc<Self>>, CudaError> {
        let spare = SPARE_EVENTS.of(stream.device).lock().pop();
        match spare {
            Some(raw) => Ok(Some(Self::new(stream, raw, None))),
            None => {
                let make = move || Self::stock(stream.device).and_then(|()| Self::deferred(stream));
                stream.device.unless_blocked(make).transpose()
            }
        }
    }

    fn new(stream: Stream, raw: RawEvent, owner: Option<CudaEvent>) -> Arc<Self> {
        // SAFETY: a spare event is never destroyed, and any other lives as long as `owner`.
        let event = unsafe { CachedEvent::new(raw) };
        Arc::new(Self { stream, event, owner, deferred: true.into() })
    }

    /// Makes events until there are some to spare.
    pub(super) fn stock(device: &Device) -> Result<(), CudaError> {
        let _current = device.enter()?;
        while SPARE_EVENTS.of(device).lock().len() < STOCK {
            let raw = create(device)?;
            SPARE_EVENTS.of(device).lock().push(raw);
        }
        Ok(())
    }

    pub fn is_deferred(&self) -> bool {
        self.deferred.load(Ordering::Acquire)
    }

    /// Records a deferred event, and does nothing for one that is recorded.
    ///
    /// # Safety
    /// If it is still deferred, its stream is alive. That is known only within the call to which the user passed it.
    pub unsafe fn place(&self) -> Result<(), CudaError> {
        if self.is_deferred() {
            let _current = self.stream.enter()?;
            // SAFETY: the event is ours, and the caller vouches for the stream.
            unsafe { self.stream.device.driver.cuEventRecord(self.event.raw(), self.stream.raw) }?;
            self.deferred.store(false, Ordering::Release);
        }
        Ok(())
    }

    pub fn has_passed(&self) -> Result<bool, CudaError> {
        Ok(!self.is_deferred() && self.event.has_passed(|| self.stream.enter())?)
    }

    /// Polls until it has passed.
    pub fn wait(&self) -> Result<(), CudaError> {
        while !self.has_passed()? {
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
        Ok(())
    }

    /// Whether the marked work no longer runs: it has ended, was never marked, or its GPU has faulted.
    pub fn is_over(&self) -> bool {
        self.is_deferred() || self.has_passed().unwrap_or_else(|error| is_sticky(&error))
    }

    /// Makes later work on `stream` follow the marked work.
    pub fn precede(&self, stream: Stream) -> Result<(), CudaError> {
        if stream == self.stream && !stream.is_per_thread() {
            return Ok(());
        }
        let _current = stream.enter()?;
        // SAFETY: the event is ours, and the stream is alive during this call.
        unsafe { stream.device.driver.cuStreamWaitEvent(stream.raw, self.event.raw(), 0) }
    }
}

fn create(device: &Device) -> Result<RawEvent, CudaError> {
    // SAFETY: `out` supplies the place for the result.
    out(|event| unsafe { device.driver.cuEventCreate(event, DISABLE_TIMING) })
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        match self.owner.take() {
            // The event may hold the last reference to its context, and destroying a context waits for the GPU.
            Some(owner) => reclaim::defer(move || keeping_context(|| drop(owner))),
            None if crate::process::is_fork() => {}
            None => SPARE_EVENTS.of(self.stream.device).lock().push(self.event.raw()),
        }
    }
}
