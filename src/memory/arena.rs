//! Serving buffers from large allocations that peers have already mapped.
//!
//! A new allocation costs its first transfer 300 µs, and on a GPU that two processes share, zeroing it costs as much again.
//! So buffers are cut from *arenas*, and freed ones are recycled in bulk: one wait for the program's kernels, as `cuMemFree`
//! would make, and then their memsets. Taking a buffer queues no work on the GPU.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use super::allocation::Allocation;
use super::shared::SharedMemory;
use crate::cuda::memory::Release;
use crate::cuda::timeline::OwnedStream;
use crate::cuda::{CudaError, Device, PooledEvent, memory, reclaim};
use crate::{Result, descriptors};

/// As `cuMemAlloc` aligns in practice.
const ALIGNMENT: usize = 512;
/// The driver's unit of GPU memory.
const SMALLEST: usize = 2 << 20;
/// Only a buffer that is larger still gets a larger one.
const LARGEST: usize = 64 << 20;
/// How many buffers like the one that it is made for a new arena has room for.
const BUFFERS_PER_ARENA: usize = 32;
/// Freed GPU buffers are recycled once there are this many, or they make a quarter of the limit.
const BUFFERS_PER_RECYCLING: usize = 256;

static ALL: Mutex<Vec<Weak<Arenas>>> = Mutex::new(Vec::new());

struct Arena {
    memory: Arc<Allocation>,
    /// What a new buffer can take. On a GPU it is zeros, once `zeroed` has passed.
    ready: RangeAllocator<usize>,
    zeroed: Option<Arc<PooledEvent>>,
    /// GPU buffers that were dropped, and that the program's kernels may still be using.
    freed: Vec<Range<usize>>,
    used: usize,
    /// Frees a byte of the GPU. Waiting for kernels needs one, also when the GPU is full.
    spare: Option<Release>,
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.spare.take().into_iter().for_each(reclaim::defer);
        self.memory.mark_retired();
    }
}

#[derive(Default)]
struct State {
    /// The oldest comes first, so that long-lived buffers gather in few.
    arenas: Vec<Arena>,
    /// The bytes that are in no buffer.
    unused: usize,
    /// How many ranges are `freed`, and their bytes.
    freed: (usize, usize),
    is_recycling: bool,
    stream: Option<Arc<OwnedStream>>,
}

/// A buffer's memory, and on a GPU the zeroing that its first use has to follow.
pub(super) type Taken = (Allocation, Option<Arc<PooledEvent>>);

/// The arenas of one GPU, or of shared host memory. They are freed with the last context and buffer that use them.
pub(crate) struct Arenas {
    device: Option<&'static Device>,
    state: Mutex<State>,
}

impl Arenas {
    pub fn of(device: Option<&'static Device>) -> Arc<Self> {
        let mut all = ALL.lock();
        all.retain(|known| known.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).find(|known| known.device == device).unwrap_or_else(|| {
            let arenas = Arc::new(Self { device, state: Mutex::default() });
            all.push(Arc::downgrade(&arenas));
            arenas
        })
    }

    /// `size` zeros on the GPU, or `None` if they should be an allocation of their own. `limit` bounds the unused bytes.
    pub(super) fn take_gpu(self: &Arc<Self>, size: usize, limit: usize) -> Option<Taken> {
        let (device, size) =
            (self.device.filter(|_| size < limit / 2)?, size.max(1).next_multiple_of(ALIGNMENT));
        self.carve(size, limit).or_else(|| {
            let Some(len) = self.next_size(size, limit) else {
                self.recycle_later(&mut self.state.lock());
                return None;
            };
            let (memory, zeroed) = self
                .new_on_gpu(device, len)
                .inspect_err(|error| tracing::debug!(%error, "cannot make an arena"))
                .ok()?;
            self.add(memory, Some(zeroed), len, size, limit)
        })
    }

    /// `size` zeros in host memory that peers can map.
    pub(super) fn take_host(self: &Arc<Self>, size: usize, limit: usize) -> Result<Allocation> {
        let size = size.max(1).next_multiple_of(ALIGNMENT);
        let is_small = size < limit / 2;
        if let Some((part, _)) = is_small.then(|| self.carve(size, limit)).flatten() {
            // SAFETY: the range is ours now, and has this size.
            unsafe { (part.ptr as *mut u8).write_bytes(0, size) };
            return Ok(part);
        }
        let len = self.next_size(size, limit).filter(|_| is_small).unwrap_or(size);
        descriptors::check(1, "allocate shared memory")?;
        let (memory, fd) = SharedMemory::create(len)?;
        let taken = self.add(Allocation::shared(memory.into(), Some(fd), ()), None, len, size, limit);
        Ok(taken.expect("a new arena holds its first buffer").0)
    }

    /// The size for a new arena whose first buffer has `size` bytes, unless that would leave too much unused.
    fn next_size(&self, size: usize, limit: usize) -> Option<usize> {
        let state = self.state.lock();
        let held: usize = state.arenas.iter().map(|arena| arena.memory.size).sum();
        let room = (limit.saturating_sub(state.unused) + size) / SMALLEST * SMALLEST;
        let wanted = size.saturating_mul(BUFFERS_PER_ARENA).max(held).min(LARGEST).max(size);
        Some(wanted.next_multiple_of(SMALLEST).min(room)).filter(|&len| len >= size)
    }

    fn new_on_gpu(
        &self,
        device: &'static Device,
        len: usize,
    ) -> Result<(Allocation, Arc<PooledEvent>), CudaError> {
        // SAFETY: the memory is allocated here, with this size.
        let memory = unsafe { Allocation::on_gpu(device, len, memory::plain(device, len, false)?) }?;
        // SAFETY: nothing else knows of it yet.
        let zeroed = unsafe { self.zero(device, [(memory.ptr, len)].into_iter()) }?;
        Ok((memory, zeroed))
    }

    /// Queues memsets on a stream that waits for nothing else, and marks their end.
    ///
    /// # Safety
    /// The ranges lie in arenas, and nothing else uses them.
    unsafe fn zero(
        &self,
        device: &'static Device,
        mut ranges: impl Iterator<Item = (u64, usize)>,
    ) -> Result<Arc<PooledEvent>, CudaError> {
        let known = self.state.lock().stream.clone();
        let stream = known.map_or_else(|| OwnedStream::new_or_shared(device).map(Arc::new), Ok)?;
        let stream = self.state.lock().stream.get_or_insert(stream).clone();
        // SAFETY: `stream` is held, and freeing an arena waits for it.
        unsafe {
            ranges.try_for_each(|(ptr, len)| stream.get().set(ptr, len, 0))?;
            PooledEvent::record(stream.get())
        }
    }

    /// Adds an arena of `len` bytes, and takes its first buffer.
    fn add(
        self: &Arc<Self>,
        memory: Allocation,
        zeroed: Option<Arc<PooledEvent>>,
        len: usize,
        size: usize,
        limit: usize,
    ) -> Option<Taken> {
        let spare = self.device.and_then(spare_byte);
        let (ready, mut state) = (RangeAllocator::new(0..len), self.state.lock());
        state.arenas.push(Arena {
            memory: Arc::new(memory),
            ready,
            zeroed,
            freed: Vec::new(),
            used: 0,
            spare,
        });
        state.unused += len;
        let newest = state.arenas.len() - 1;
        self.carve_from(&mut state, newest, size, limit)
    }

    fn carve(self: &Arc<Self>, size: usize, limit: usize) -> Option<Taken> {
        let mut state = self.state.lock();
        (0..state.arenas.len()).find_map(|index| self.carve_from(&mut state, index, size, limit))
    }

    fn carve_from(
        self: &Arc<Self>,
        state: &mut State,
        index: usize,
        size: usize,
        limit: usize,
    ) -> Option<Taken> {
        let arena = &mut state.arenas[index];
        let range = arena.ready.allocate_range(size).ok()?;
        (arena.used, state.unused) = (arena.used + size, state.unused - size);
        arena.zeroed.take_if(|zeroed| zeroed.has_passed() == Ok(true));
        let (this, id, offset) = (self.clone(), arena.memory.id, range.start);
        let give_back = Box::new(move || this.give_back(id, range, limit));
        // SAFETY: the range lies in the arena, and is given to no other buffer until it has come back.
        Some((unsafe { Allocation::part(&arena.memory, offset, size, give_back) }, arena.zeroed.clone()))
    }

    /// It calls no driver function, as a worker may be locked.
    fn give_back(self: &Arc<Self>, id: u64, range: Range<usize>, limit: usize) {
        let (state, size) = (&mut *self.state.lock(), range.len());
        let Some(arena) = state.arenas.iter_mut().find(|arena| arena.memory.id == id) else { return };
        (arena.used, state.unused) = (arena.used - size, state.unused + size);
        if self.device.is_none() {
            arena.ready.free_range(range);
        } else {
            arena.freed.push(range);
            state.freed = (state.freed.0 + 1, state.freed.1 + size);
        }
        if arena.used == 0 {
            state.shrink_to(limit);
        }
        if state.freed.0 >= BUFFERS_PER_RECYCLING || state.freed.1 >= limit / 4 {
            self.recycle_later(state);
        }
    }

    fn recycle_later(self: &Arc<Self>, state: &mut State) {
        if let Some(device) = self.device.filter(|_| state.freed.0 > 0 && !state.is_recycling) {
            state.is_recycling = true;
            let this = Arc::downgrade(self);
            reclaim::defer(move || this.upgrade().into_iter().for_each(|this| this.recycle(device)));
        }
    }

    /// Makes the freed ranges ready, once the kernels that are now queued have ended.
    fn recycle(&self, device: &'static Device) {
        let freed = self.state.lock().take_freed();
        let ranges = freed.iter().flat_map(|(memory, ranges)| {
            ranges.iter().map(|range| (memory.ptr + range.start as u64, range.len()))
        });
        // SAFETY: no buffer has the ranges, and no kernel still uses them.
        let zeroed = self.wait_for_kernels(device).and_then(|()| unsafe { self.zero(device, ranges) });
        let zeroed = zeroed.inspect_err(|error| tracing::debug!(%error, "cannot recycle freed buffers"));
        let state = &mut *self.state.lock();
        state.is_recycling = false;
        for (memory, ranges) in freed {
            let Some(arena) = state.arenas.iter_mut().find(|arena| arena.memory.id == memory.id) else {
                continue;
            };
            if let Ok(zeroed) = &zeroed {
                arena.zeroed = Some(zeroed.clone());
                ranges.into_iter().for_each(|range| arena.ready.free_range(range));
            } else {
                arena.freed.extend(ranges);
            }
        }
        state.count_freed();
    }

    fn wait_for_kernels(&self, device: &'static Device) -> Result<(), CudaError> {
        memory::wait_for_kernels(device).or_else(|error| {
            let spare = self.state.lock().arenas.iter_mut().find_map(|arena| arena.spare.take());
            spare.ok_or(error)?();
            let (result, mut spare) = (memory::wait_for_kernels(device), spare_byte(device));
            if let Some(arena) = self.state.lock().arenas.iter_mut().find(|arena| arena.spare.is_none()) {
                arena.spare = spare.take();
            }
            spare.into_iter().for_each(reclaim::defer);
            result
        })
    }

    /// Frees the arenas of this place that hold no buffer, and starts to recycle what was freed in the others. It returns
    /// the bytes of the former.
    pub fn trim(device: Option<&'static Device>) -> usize {
        let this = Self::of(device);
        let mut state = this.state.lock();
        let before = state.unused;
        state.shrink_to(0);
        this.recycle_later(&mut state);
        before - state.unused
    }
}

fn spare_byte(device: &'static Device) -> Option<Release> {
    memory::plain(device, 1, false).ok().map(|(_, release)| release)
}

impl Drop for Arenas {
    fn drop(&mut self) {
        self.state.get_mut().stream.take().into_iter().for_each(|stream| reclaim::defer(|| drop(stream)));
    }
}

impl State {
    /// Frees empty arenas, the oldest first, until fewer than `limit` bytes are unused.
    fn shrink_to(&mut self, limit: usize) {
        if self.unused >= limit {
            self.arenas.retain(|arena| {
                let goes = arena.used == 0 && self.unused >= limit;
                self.unused -= if goes { arena.memory.size } else { 0 };
                !goes
            });
            self.count_freed();
        }
    }

    fn count_freed(&mut self) {
        let ranges = self.arenas.iter().flat_map(|arena| &arena.freed);
        self.freed = (ranges.clone().count(), ranges.map(Range::len).sum());
    }

    /// Takes the freed ranges of each arena, with neighbours joined.
    fn take_freed(&mut self) -> Vec<(Arc<Allocation>, Vec<Range<usize>>)> {
        self.freed = (0, 0);
        let take = |arena: &mut Arena| {
            let mut ranges = std::mem::take(&mut arena.freed);
            ranges.sort_unstable_by_key(|range| range.start);
            ranges.dedup_by(|next, last| (next.start == last.end).then(|| last.end = next.end).is_some());
            (arena.memory.clone(), ranges)
        };
        self.arenas.iter_mut().filter(|arena| !arena.freed.is_empty()).map(take).collect()
    }
}
