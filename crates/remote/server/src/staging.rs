//! A context's pinned memory, through which copies from and to the client go.

use std::ops::Range;
use std::sync::Arc;

use gpulane_abi::error::{Error, Result, ensure};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

/// For copies that run once. When it is full, the client's calls wait.
const SHARED_BYTES: u64 = 64 << 20;
/// The most that the copies in a context's graphs may take together.
const GRAPH_BYTES: u64 = 4 << 30;
/// Before a block's bytes: the word that its stream sets when it is done with them.
const HEAD: u64 = 64;

#[derive(Default)]
pub struct Staging(Mutex<State>);

#[derive(Default)]
struct State {
    /// All that the driver gave.
    allocations: Vec<u64>,
    shared: Option<RangeAllocator<u64>>,
    /// Blocks of graphs that are gone. Freeing pinned memory would wait for the GPU.
    spare: Vec<Range<u64>>,
    graph_bytes: u64,
}

/// Some of it, until this is dropped.
pub struct Block {
    pub staging: Arc<Staging>,
    range: Range<u64>,
    is_for_graph: bool,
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

    /// A block for one copy, unless there is no room now.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<Option<Block>> {
        if self.0.lock().shared.is_none() {
            let range = self.allocate(SHARED_BYTES)?;
            self.0.lock().shared.get_or_insert(RangeAllocator::new(range));
        }
        let size = HEAD + (len as u64).next_multiple_of(HEAD);
        let range = self.0.lock().shared.as_mut().and_then(|shared| shared.allocate_range(size).ok());
        Ok(range.map(|range| Block { staging: self.clone(), range, is_for_graph: false, len }))
    }

    /// A block that a graph may keep.
    pub fn take_for_graph(self: &Arc<Self>, len: usize) -> Result<Block> {
        let (size, mut state) = (HEAD + (len as u64).next_power_of_two().max(4096), self.0.lock());
        let range = match state.spare.iter().position(|range| range.end - range.start == size) {
            Some(index) => state.spare.swap_remove(index),
            None => {
                ensure(state.graph_bytes + size <= GRAPH_BYTES, Error::OUT_OF_MEMORY)?;
                state.graph_bytes += size;
                drop(state);
                self.allocate(size)?
            }
        };
        Ok(Block { staging: self.clone(), range, is_for_graph: true, len })
    }

    /// For a context that has no more work, and whose blocks nobody will touch again.
    pub fn free(&self) {
        let state = std::mem::take(&mut *self.0.lock());
        state.allocations.into_iter().for_each(|start| _ = call!(cuMemFreeHost(start)));
    }
}

impl Block {
    pub fn word(&self) -> u64 {
        self.range.start
    }

    pub fn address(&self) -> u64 {
        self.range.start + HEAD
    }

    pub fn flag(&self) -> &std::sync::atomic::AtomicU32 {
        // SAFETY: the block starts with an aligned word, which besides only its stream writes.
        unsafe { std::sync::atomic::AtomicU32::from_ptr(self.word() as *mut u32) }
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
        if self.is_for_graph {
            state.spare.push(self.range.clone());
        } else if let Some(shared) = &mut state.shared {
            shared.free_range(self.range.clone());
        }
    }
}
