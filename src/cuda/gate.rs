//! Holding a user's stream until the host, or a copy on another stream, says so.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::device::Device;
use super::driver::CudaError;
use super::janitor::{self, ClosedGate};
use super::memory::alloc_pinned;
use super::scheduling::waiting_stream_limit;
use super::stream::Stream;
use crate::{Error, Result};

/// `CU_STREAM_WAIT_VALUE_GEQ`. It compares cyclically, so a word can be reused by counting up.
const AT_LEAST: u32 = 0;
const WORDS_PER_PAGE: usize = 1024;

static SPARE_WORDS: Mutex<Vec<&'static AtomicU32>> = Mutex::new(Vec::new());

/// Later work on a stream waits until this is dropped. Opening it takes no driver call, so it cannot fail.
pub(crate) struct Gate(Arc<Opener>);

/// The write that opens a gate. Whoever has a GPU make it keeps this until then: on a word that had gone to another
/// gate, it would close that one again.
pub(crate) struct Opener {
    word: &'static AtomicU32,
    value: u32,
}

impl Opener {
    /// The address and the value.
    pub(super) fn write(&self) -> (u64, u32) {
        (self.word.as_ptr() as u64, self.value)
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        SPARE_WORDS.lock().push(self.word);
    }
}

impl Gate {
    /// Closes a gate. If it is still closed at `deadline`, the watchdog calls `on_expiry` and opens it.
    pub fn close(
        stream: Stream,
        deadline: Instant,
        on_expiry: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let word = take_word(stream.device)?;
        let value = word.load(Ordering::Relaxed).wrapping_add(1);
        let gate = Self(Arc::new(Opener { word, value }));
        let mut board =
            janitor::quiet_board().ok_or_else(|| Error::invalid("cannot start a watchdog thread"))?;
        board.add(ClosedGate { word, value, stream, deadline, on_expiry: Box::new(on_expiry) });
        drop(board);
        let (driver, _current) = (stream.device.driver, stream.enter()?);
        // SAFETY: the word is pinned memory that is never freed, and the stream is alive during this call.
        unsafe { driver.cuStreamWaitValue32_v2(stream.raw, word.as_ptr() as u64, value, AT_LEAST) }?;
        Ok(gate)
    }

    pub fn opener(&self) -> Arc<Opener> {
        self.0.clone()
    }

    /// How many gates hold `stream`. Fails if one more waiting stream could starve our own.
    pub fn count(stream: Stream) -> Result<usize> {
        let board = janitor::board_for(stream.device);
        let mut streams = SmallVec::<[Stream; 8]>::from_elem(stream, 1);
        for gate in board.gates.iter().filter(|gate| gate.stream.device == stream.device) {
            if !streams.contains(&gate.stream) {
                streams.push(gate.stream);
            }
        }
        let what = "streams of one GPU that wait for transfers (raise CUDA_DEVICE_MAX_CONNECTIONS)";
        Error::check_limit(what, streams.len(), waiting_stream_limit())?;
        Ok(board.gates.iter().filter(|gate| gate.stream == stream).count())
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        janitor::open(self.0.word, self.0.value);
    }
}

fn take_word(device: &Device) -> Result<&'static AtomicU32, CudaError> {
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
