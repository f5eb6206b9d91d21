//! `cuMemAlloc`. A large block is a mapping of its own, and small ones share mappings and so seldom cost a round trip.

use std::collections::BTreeMap;
use std::ops::Range;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::GRANULE;
use range_alloc::RangeAllocator;

use super::{Allocation, Kind, pool};
use crate::arguments::{On, Via};
use crate::context::Context;
use crate::{calls, streams};

/// What the driver aligns allocations to.
pub const ALIGNMENT: u64 = 512;
const LARGEST_SMALL: u64 = GRANULE / 2;

#[derive(Default)]
pub struct Heap {
    /// The mappings that are one block each: start to end.
    large: BTreeMap<u64, u64>,
    /// The others, by start.
    small: BTreeMap<u64, RangeAllocator<u64>>,
    /// The blocks that were freed during a capture, which a wait would have spoilt. The next free gives them back.
    postponed: Vec<Allocation>,
}

/// The size of the block for `len` bytes.
pub fn block_size(len: usize) -> Result<u64> {
    let step = if len as u64 <= LARGEST_SMALL { ALIGNMENT } else { GRANULE };
    ensure(len > 0, Error::INVALID_VALUE)?;
    (len as u64).checked_next_multiple_of(step).ok_or(Error::OUT_OF_MEMORY)
}

fn map(context: &'static Context, len: u64) -> Result<Range<u64>> {
    let range = context.device.window.take(len)?;
    calls::map(On(context), range.start, len)
        .inspect_err(|_| context.device.window.give_back(range.clone()))?;
    Ok(range)
}

fn take(context: &'static Context, size: u64) -> Result<u64> {
    context.check()?;
    if size > LARGEST_SMALL {
        let range = map(context, size)?;
        context.heap.lock().large.insert(range.start, range.end);
        return Ok(range.start);
    }
    loop {
        if let Some(block) =
            context.heap.lock().small.values_mut().rev().find_map(|free| free.allocate_range(size).ok())
        {
            return Ok(block.start);
        }
        let range = map(context, GRANULE)?;
        context.heap.lock().small.insert(range.start, RangeAllocator::new(range));
    }
}

/// A block of a [`block_size`]. If there is no room, the pools first give back what they keep.
pub fn take_block(context: &'static Context, size: u64) -> Result<u64> {
    match take(context, size) {
        Err(Error::OUT_OF_MEMORY) if pool::release_all(context.device.link.index)? => take(context, size),
        other => other,
    }
}

/// For a block that no stream uses any more.
pub fn give_back(context: &'static Context, start: u64, size: u64) -> Result {
    let (mut heap, mapping) = (context.heap.lock(), start - start % GRANULE);
    let is_last = heap.small.len() == 1;
    let end = match heap.small.get_mut(&mapping) {
        Some(free) => {
            free.free_range(start..start + size);
            // One stays, so that a small allocation in a loop maps nothing.
            (free.is_empty() && !is_last).then(|| heap.small.remove(&mapping)).map(|_| mapping + GRANULE)
        }
        None => heap.large.remove(&start),
    };
    drop(heap);
    let Some(end) = end else { return Ok(()) };
    calls::unmap(Via(context.device.link), mapping).map(|_| context.device.window.give_back(mapping..end))
}

pub fn allocate(context: &'static Context, len: usize) -> Result<u64> {
    Allocation::new(take_block(context, block_size(len)?)?, len, context, Kind::Plain).add()
}

/// As in CUDA, it first waits for all work that may use the memory.
pub fn free(address: u64) -> Result {
    let allocation =
        super::starting_at(address).filter(|found| !found.is_on_host()).ok_or(Error::INVALID_VALUE)?;
    let (context, visitors) = (allocation.context, allocation.context.memo.lock().visitors.clone());
    if context.device.link.is_capturing() {
        return super::take(&allocation).map(|()| context.heap.lock().postponed.push(allocation));
    }
    visitors.into_iter().filter(|visitor| visitor.check().is_ok()).try_for_each(streams::synchronize)?;
    let mut freed = std::mem::take(&mut context.heap.lock().postponed);
    let waited = streams::synchronize(context).and_then(|()| super::take(&allocation));
    waited.inspect_err(|_| context.heap.lock().postponed.append(&mut freed))?;
    freed.into_iter().chain([allocation]).try_for_each(release)
}

fn release(allocation: Allocation) -> Result {
    match allocation.kind {
        Kind::Pooled(..) => pool::keep(allocation, None),
        _ => give_back(allocation.context, allocation.start, block_size(allocation.len)?),
    }
}

impl Heap {
    /// For a context whose mappings are gone.
    pub fn abandon(self, context: &Context) {
        let small = self.small.into_keys().map(|start| (start, start + GRANULE));
        self.large
            .into_iter()
            .chain(small)
            .for_each(|(start, end)| context.device.window.give_back(start..end));
    }
}
