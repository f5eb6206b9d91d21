//! Makes a user's stream wait on a word in pinned memory, until the host or a copy on another stream writes it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::device::Device;
use super::driver::CudaError;
use super::memory::alloc_pinned;
use super::pooled_event::PooledEvent;
use super::queue::Queue;
use super::scheduling::waiting_stream_limit;
use super::stream::Stream;
use super::watchdog::WaitingStream;
use super::{reclaim, reserve};
use crate::{Error, Result};

/// `CU_STREAM_WAIT_VALUE_GEQ`. It compares cyclically, so a word can be reused by counting up.
const AT_LEAST: u32 = 0;
/// `CU_STREAM_WAIT_VALUE_EQ`.
pub(super) const EQUAL: u32 = 1;
const WORDS_PER_PAGE: usize = 1024;

/// A stream may look at its word long after its release, when the word has another user. So a word never falls below the value
/// that it had here.
static SPARE_WORDS: Mutex<Vec<&'static AtomicU32>> = Mutex::new(Vec::new());

/// Blocks the later work on a stream until this is dropped.
///
/// Dropping it only writes to host memory, with no driver call, so releasing the stream cannot fail.
pub(crate) struct StreamWait(Arc<StreamRelease>);

/// The address and value whose write releases a waiting stream.
///
/// If you queue this write on a GPU, keep the handle until the write has run. Dropping the last handle returns the word
/// to a pool. A late write would then replace the next user's value with an older one, and that user's stream could
/// block again.
pub(crate) struct StreamRelease {
    word: &'static AtomicU32,
    value: u32,
}

impl StreamRelease {
    /// The address and the value.
    pub(super) fn write(&self) -> (u64, u32) {
        (self.word.as_ptr() as u64, self.value)
    }
}

impl Drop for StreamRelease {
    fn drop(&mut self) {
        SPARE_WORDS.lock().push(self.word);
    }
}

impl StreamWait {
    /// Queues a wait on `stream`. If the stream is still waiting at `deadline`, the watchdog calls `on_expiry` and
    /// releases it.
    pub fn queue(
        stream: Stream,
        deadline: Instant,
        on_expiry: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let word = take_word(stream.device)?;
        let value = word.load(Ordering::Relaxed).wrapping_add(1);
        let wait = Self(Arc::new(StreamRelease { word, value }));
        if !reclaim::watch(WaitingStream { word, value, stream, deadline, on_expiry: Box::new(on_expiry) }) {
            return Err(Error::invalid("cannot start a watchdog thread"));
        }
        let (driver, _current) = (stream.device.driver, stream.enter()?);
        // SAFETY: the word is pinned memory that is never freed, and the stream is alive during this call.
        unsafe { driver.cuStreamWaitValue32_v2(stream.raw, word.as_ptr() as u64, value, AT_LEAST) }?;
        Ok(wait)
    }

    /// The write with which a GPU can release the stream, sooner than the host would.
    pub fn release_write(&self) -> Arc<StreamRelease> {
        self.0.clone()
    }

    /// Blocks while `stream` has so many waits that more would fill the driver's queue, and block the calls that release them.
    pub fn make_room(stream: Stream) -> Result<()> {
        const MAX_WAITS: usize = 64;
        while Self::count(stream)? >= MAX_WAITS {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// How many waits are queued on `stream`. Fails if making it wait would leave too few hardware queues for gpulane's
    /// own copies.
    fn count(stream: Stream) -> Result<usize> {
        let watchdog = reclaim::watchdog_for(stream.device);
        let mut streams = SmallVec::<[Stream; 8]>::from_elem(stream, 1);
        for waiting in watchdog.streams().filter(|waiting| waiting.device == stream.device) {
            if !streams.contains(&waiting) {
                streams.push(waiting);
            }
        }
        let what = "streams of one GPU that wait for transfers (raise CUDA_DEVICE_MAX_CONNECTIONS)";
        Error::check_limit(what, streams.len(), waiting_stream_limit())?;
        Ok(watchdog.streams().filter(|&waiting| waiting == stream).count())
    }
}

impl Drop for StreamWait {
    fn drop(&mut self) {
        reclaim::release(self.0.word, self.0.value);
    }
}

/// A place in a graph at which each launch says that it has come, and waits for the host. Keep it for as long as the graph.
pub(crate) struct GraphWait {
    write: StreamRelease,
}

impl GraphWait {
    pub fn new(device: &'static Device) -> Result<Self, CudaError> {
        let word = take_word(device)?;
        Ok(Self { write: StreamRelease { word, value: word.load(Ordering::Relaxed) } })
    }

    /// Adds it to the graph that `stream` is capturing.
    pub fn capture(&self, stream: Stream) -> Result<(), CudaError> {
        let ((word, released), driver, _current) =
            (self.write.write(), stream.device.driver, stream.enter()?);
        // SAFETY: the word is pinned memory that is never freed, and the stream is alive during this call.
        unsafe {
            driver.cuStreamWriteValue32_v2(stream.raw, word, released.wrapping_add(1), 0)?;
            driver.cuStreamWaitValue32_v2(stream.raw, word, released, EQUAL)
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.write.word.load(Ordering::Acquire) != self.write.value
    }

    /// Lets the launch that is waiting go on. It makes no driver call.
    pub fn release(&self) {
        self.write.word.store(self.write.value, Ordering::Release);
    }
}

fn take_word(device: &'static Device) -> Result<&'static AtomicU32, CudaError> {
    reserve::fill(device, |device| Queue::stock(device).and(PooledEvent::stock(device)));
    let mut spare = SPARE_WORDS.lock();
    if let Some(word) = spare.pop() {
        return Ok(word);
    }
    let page = alloc_pinned(device, WORDS_PER_PAGE * size_of::<u32>())? as *mut AtomicU32;
    // SAFETY: the page was just allocated with this size, and is never freed.
    let words = unsafe {
        page.write_bytes(0, WORDS_PER_PAGE);
        std::slice::from_raw_parts(page, WORDS_PER_PAGE)
    };
    spare.extend(&words[1..]);
    Ok(&words[0])
}
