//! A context's pinned memory, through which copies from and to the client go.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use gpulane_abi::error::{Error, Result, ensure};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

/// For copies that run once.
const SHARED_BYTES: u64 = 64 << 20;
/// The most that a context's separate blocks may take together.
const SEPARATE_BYTES: u64 = 4 << 30;
/// Before a block's bytes: its [`Word`]s.
const HEAD: u64 = 64;

/// By these, a stream and the session tell each other how far a copy has come.
#[derive(Clone, Copy)]
pub enum Word {
    /// The stream is done with the block.
    Done,
    /// The stream waits for the client's answer.
    Asked,
    Answered,
}

#[derive(Default)]
pub struct Staging(Mutex<State>);

#[derive(Default)]
struct State {
    /// All that the driver gave.
    allocations: Vec<u64>,
    shared: Option<RangeAllocator<u64>>,
    /// Since when no block has come back to it, although one was wanted.
    full_since: Option<Instant>,
    /// Separate blocks that are not in use. Freeing pinned memory would wait for the GPU.
    spare: Vec<Range<u64>>,
    separate_bytes: u64,
}

/// Some of it, until this is dropped.
pub struct Block {
    pub staging: Arc<Staging>,
    range: Range<u64>,
    is_separate: bool,
    pub len: usize,
}

impl Staging {
    /// The driver's call may wait for a stream, so the lock, which streams' callbacks take, is not held.
    fn allocate(&self, len: u64) -> Result<Range<u64>> {
        let start = get!(cuMemHostAlloc(len, 0u32) as u64)?;
        ensure(start != 0, Error::OUT_OF_MEMORY)?;
        self.0.lock().allocations.push(start);
        Ok(start..start + len)
    }

    /// A block for one copy, or for how long there has been no room.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<std::result::Result<Block, Duration>> {
        if self.0.lock().shared.is_none() {
            let range = self.allocate(SHARED_BYTES)?;
            self.0.lock().shared.get_or_insert(RangeAllocator::new(range));
        }
        let (size, mut state) = (HEAD + (len as u64).next_multiple_of(HEAD), self.0.lock());
        Ok(match state.shared.as_mut().and_then(|shared| shared.allocate_range(size).ok()) {
            Some(range) => Ok(Block { staging: self.clone(), range, is_separate: false, len }),
            None => Err(state.full_since.get_or_insert_with(Instant::now).elapsed()),
        })
    }

    /// A block outside the shared memory, for a graph to keep or for a stream that stands still.
    pub fn take_separate(self: &Arc<Self>, len: usize) -> Result<Block> {
        let (size, mut state) = (HEAD + (len as u64).next_power_of_two().max(4096), self.0.lock());
        let range = match state.spare.iter().position(|range| range.end - range.start == size) {
            Some(index) => state.spare.swap_remove(index),
            None => {
                ensure(state.separate_bytes + size <= SEPARATE_BYTES, Error::OUT_OF_MEMORY)?;
                state.separate_bytes += size;
                drop(state);
                self.allocate(size)?
            }
        };
        Ok(Block { staging: self.clone(), range, is_separate: true, len })
    }

    /// For a context that has no more work, and whose blocks nobody will touch again.
    pub fn free(&self) {
        let state = std::mem::take(&mut *self.0.lock());
        state.allocations.into_iter().for_each(|start| _ = call!(cuMemFreeHost(start)));
    }
}

impl Block {
    pub fn address_of(&self, word: Word) -> u64 {
        self.range.start + 4 * word as u64
    }

    pub fn address(&self) -> u64 {
        self.range.start + HEAD
    }

    fn word(&self, word: Word) -> &AtomicU32 {
        // SAFETY: the block starts with these aligned words, which besides only its stream uses.
        unsafe { AtomicU32::from_ptr(self.address_of(word) as *mut u32) }
    }

    pub fn is(&self, word: Word) -> bool {
        self.word(word).load(Ordering::Acquire) != 0
    }

    pub fn set(&self, word: Word, value: bool) {
        self.word(word).store(value.into(), Ordering::Release);
    }

    /// # Safety
    /// No stream is writing the block.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the block has `len` bytes of pinned memory.
        unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.len) }
    }

    /// Takes as much of `bytes` as fits.
    ///
    /// # Safety
    /// Nothing else is using the block.
    pub unsafe fn fill(&self, bytes: &[u8]) {
        // SAFETY: as in `bytes`.
        unsafe {
            (self.address() as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(self.len))
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = self.staging.0.lock();
        if self.is_separate {
            state.spare.push(self.range.clone());
        } else if let Some(shared) = &mut state.shared {
            shared.free_range(self.range.clone());
            state.full_since = None;
        }
    }
}
