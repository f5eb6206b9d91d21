//! One allocation, and the work that may still use it after it was freed.

use std::ffi::c_uint;

use super::pools::Share;
use crate::driver::{self, Context, Error, Event, PER_THREAD_STREAM, Result, Stream, get, in_context};

pub(super) struct Block {
    pub address: u64,
    pub bytes: usize,
    /// The context of a managed block that we made. `None` for the program's own allocation.
    pub context: Option<Context>,
    /// Counts the block in a pool's statistics, while it stands in for a stream-ordered allocation.
    pub share: Option<Share>,
    buffer_id: Option<u64>,
    /// Made at the first stream-ordered free, and recorded at each.
    event: Option<Event>,
    /// Where the last free was queued, if in a stream.
    freed_in: Option<Queue>,
}

/// A stream, told apart by thread where the handle is the same for all threads.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Queue(Stream, libc::pthread_t);

impl Queue {
    fn of(stream: Stream) -> Self {
        // SAFETY: pthread_self has no conditions.
        Self(stream, if stream == PER_THREAD_STREAM { unsafe { libc::pthread_self() } } else { 0 })
    }
}

fn buffer_id(address: u64) -> Result<u64> {
    const BUFFER_ID: c_uint = 7;
    get(|id| driver::cuPointerGetAttribute(id, BUFFER_ID, address))
}

impl Block {
    pub fn new(address: u64, bytes: usize, context: Option<Context>) -> Self {
        Self {
            address,
            bytes,
            context,
            share: None,
            buffer_id: buffer_id(address).ok(),
            event: None,
            freed_in: None,
        }
    }

    /// Whether the allocation still exists. Resetting or destroying its context frees it, and its event too.
    ///
    /// It compares buffer ids, which are never reused, because the address may be another allocation's by now.
    pub fn exists(&self) -> bool {
        match buffer_id(self.address) {
            Ok(id) => self.buffer_id.is_none_or(|own| own == id),
            Err(Error::INVALID_VALUE) => self.buffer_id.is_none(),
            // Any other error is about the caller's context, not about the address.
            Err(_) => true,
        }
    }

    /// The event that was recorded at the last free, if that was stream-ordered.
    fn pending(&self) -> Option<Event> {
        self.freed_in.and(self.event)
    }

    /// Whether the work that came before its free is known to have run.
    pub fn is_finished(&self) -> bool {
        !self.exists() || self.pending().is_none_or(|event| driver::cuEventQuery(event).is_ok())
    }

    pub fn was_freed_in(&self, stream: Stream) -> bool {
        self.freed_in == Some(Queue::of(stream))
    }

    /// Notes what a later user of the block must wait for. `context` is the block's own.
    pub fn mark_freed(&mut self, context: Context, stream: Option<Stream>) -> Result {
        const NO_TIMING: c_uint = 2;
        self.freed_in = None;
        match stream {
            // cuMemFree waits for the device, except on stream-ordered memory, and programs rely on it.
            None if self.share.is_some() => Ok(()),
            None => in_context(context, driver::cuCtxSynchronize),
            // Our event cannot be recorded in another context's stream.
            Some(stream) if get(|owner| driver::cuStreamGetCtx(stream, owner))? != context => {
                driver::cuStreamSynchronize(stream)
            }
            Some(stream) => in_context(context, || {
                let event = match self.event {
                    Some(event) => event,
                    None => *self.event.insert(get(|event| driver::cuEventCreate(event, NO_TIMING))?),
                };
                driver::cuEventRecord(event, stream)?;
                self.freed_in = Some(Queue::of(stream));
                Ok(())
            }),
        }
    }

    /// Makes `stream` wait for the work that was queued before the block's free.
    ///
    /// It waits even if it has the handle of the stream that freed the block, as that stream may have been destroyed
    /// and its handle reused.
    pub fn make_wait(&self, stream: Stream) -> Result {
        self.pending().map_or(Ok(()), |event| driver::cuStreamWaitEvent(stream, event, 0))
    }

    /// Gives a freed block back to the driver. It may wait for the device.
    pub fn release(self) {
        let Some(context) = self.context.filter(|_| self.exists()) else { return };
        // After a failure the context is broken, and the program's next call will tell it so.
        let _ = in_context(context, || {
            if let Some(event) = self.event {
                driver::cuEventSynchronize(event)?;
                driver::cuEventDestroy_v2(event)?;
            }
            driver::cuMemFree_v2(self.address)
        });
    }
}
