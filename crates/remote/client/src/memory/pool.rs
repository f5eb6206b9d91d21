//! Stream-ordered allocation. The driver's pools choose their own addresses, so these are the client's.
//!
//! A freed block may be used again at once on the stream that freed it, and on any once that stream has been waited for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use gpulane_abi::error::{Error, Result, ensure};
use parking_lot::Mutex;

use super::{Allocation, Kind, heap};
use crate::client::{self, Device};
use crate::context::Context;
use crate::streams::{self, Queue};

/// A pool keeps this much at a synchronisation even if its threshold is lower, as a new mapping costs a round trip.
const ALWAYS_KEPT: u64 = 64 << 20;
/// A pool that keeps this much more than its threshold waits for its streams rather than grow.
const MOST_UNSETTLED: u64 = 1 << 30;

struct Kept {
    context: &'static Context,
    /// The stream that freed it, and the [`mark`] then, unless that free is known to have run.
    freed: Option<(Queue, u64)>,
}

pub struct Pool {
    pub device: &'static Device,
    /// By `CUmemPool_attribute`.
    pub attributes: [u64; 9],
    /// By size and address.
    kept: BTreeMap<(u64, u64), Kept>,
    /// It ends with its last allocation.
    is_destroyed: bool,
}

pub const THRESHOLD: usize = 4;
pub const RESERVED: usize = 5;
pub const USED: usize = 7;

static POOLS: Mutex<BTreeMap<u64, Pool>> = Mutex::new(BTreeMap::new());
static FREES: AtomicU64 = AtomicU64::new(0);

impl Pool {
    fn new(device: &'static Device) -> Self {
        Self { device, attributes: [0, 1, 1, 1, 0, 0, 0, 0, 0], kept: BTreeMap::new(), is_destroyed: false }
    }

    /// Each count is followed by its highest value.
    fn count(&mut self, which: usize, change: i64) {
        self.attributes[which] = self.attributes[which].saturating_add_signed(change);
        self.attributes[which + 1] = self.attributes[which + 1].max(self.attributes[which]);
    }

    fn spare(&self) -> u64 {
        self.attributes[RESERVED] - self.attributes[USED]
    }

    /// Takes out settled blocks, the largest first, until it reserves at most `limit` or keeps at most `spare`.
    fn shrink(&mut self, limit: u64, spare: u64, released: &mut Vec<(&'static Context, u64, u64)>) {
        while self.attributes[RESERVED] > limit && self.spare() > spare {
            let Some((&(size, start), kept)) = self.kept.iter().rfind(|(_, kept)| kept.freed.is_none())
            else {
                break;
            };
            released.push((kept.context, start, size));
            self.kept.remove(&(size, start));
            self.count(RESERVED, -(size as i64));
        }
    }
}

/// Changes every pool, and then gives back the blocks that `change` took out.
fn release(mut change: impl FnMut(u64, &mut Pool, &mut Vec<(&'static Context, u64, u64)>)) -> Result {
    let mut released = Vec::new();
    POOLS.lock().retain(|&handle, pool| {
        change(handle, pool, &mut released);
        if pool.is_destroyed {
            pool.shrink(0, 0, &mut released);
        }
        !pool.is_destroyed || pool.attributes[RESERVED] > 0
    });
    // A lost server's blocks must not fail a call to another.
    released.into_iter().for_each(|(context, start, size)| _ = heap::give_back(context, start, size));
    Ok(())
}

pub fn create(device: &'static Device) -> u64 {
    let handle = crate::handles::fresh();
    POOLS.lock().insert(handle, Pool::new(device));
    handle
}

pub fn with<T>(handle: u64, visit: impl FnOnce(&mut Pool) -> T) -> Result<T> {
    let (devices, mut pools) = (&client::get()?.devices, POOLS.lock());
    if let Some(device) = devices.iter().find(|device| device.default_pool == handle) {
        pools.entry(handle).or_insert_with(|| Pool::new(device));
    }
    pools.get_mut(&handle).filter(|pool| !pool.is_destroyed).map(visit).ok_or(Error::INVALID_VALUE)
}

pub fn destroy(handle: u64) -> Result {
    let device = with(handle, |pool| pool.device)?;
    ensure(device.default_pool != handle, Error::INVALID_VALUE)?;
    let _ = device.pool.compare_exchange(handle, device.default_pool, SeqCst, SeqCst);
    release(|other, pool, _| pool.is_destroyed |= other == handle)
}

pub fn trim(handle: u64, limit: u64) -> Result {
    with(handle, |_| ())?;
    release(|other, pool, released| pool.shrink(if other == handle { limit } else { u64::MAX }, 0, released))
}

/// Taken before a wait, it tells the frees that the wait covers from later ones.
pub fn mark() -> u64 {
    FREES.load(SeqCst)
}

/// After a wait for the `chosen` streams.
pub fn settle(mark: u64, chosen: impl Fn(Queue) -> bool) -> Result {
    if mark == 0 {
        return Ok(());
    }
    release(|_, pool, released| {
        pool.kept
            .values_mut()
            .for_each(|kept| _ = kept.freed.take_if(|(stream, at)| *at < mark && chosen(*stream)));
        pool.shrink(pool.attributes[THRESHOLD], ALWAYS_KEPT, released);
    })
}

/// Waits for the frees of the chosen pools, unless that would spoil a capture.
fn wait_for_frees(chosen: impl Fn(u64, &Pool) -> bool) -> Result {
    let mut contexts: Vec<&Context> = Vec::new();
    for (_, pool) in POOLS.lock().iter().filter(|(handle, pool)| chosen(**handle, pool)) {
        contexts.extend(pool.kept.values().filter_map(|kept| Some(kept.freed?.0.context)));
    }
    contexts.sort_by_key(|context| context.handle);
    contexts.dedup();
    contexts
        .into_iter()
        .filter(|context| !context.device.link.is_capturing())
        .try_for_each(streams::synchronize)
}

/// Gives back all that the pools of one server keep, and says whether there was any.
pub fn release_all(server: u32) -> Result<bool> {
    let is_there = |pool: &Pool| pool.device.link.index == server;
    let keeps = POOLS.lock().values().any(|pool| is_there(pool) && !pool.kept.is_empty());
    wait_for_frees(|_, pool| is_there(pool))?;
    release(|_, pool, released| pool.shrink(if is_there(pool) { 0 } else { u64::MAX }, 0, released))
        .map(|()| keeps)
}

pub fn allocate(handle: u64, len: usize, stream: Queue) -> Result<u64> {
    let (size, device) = (heap::block_size(len)?, with(handle, |pool| pool.device)?);
    let context =
        if stream.context.device.ordinal == device.ordinal { stream.context } else { device.primary() };
    context.check()?;
    let reuse = |pool: &mut Pool| {
        let is_usable = |kept: &Kept| {
            kept.context == context && kept.freed.is_none_or(|(freed_on, _)| freed_on == stream)
        };
        let (&block, _) =
            pool.kept.range((size, 0)..(size.saturating_mul(2), 0)).find(|(_, kept)| is_usable(kept))?;
        pool.kept.remove(&block);
        pool.count(USED, block.0 as i64);
        Some(block)
    };
    let mut block = with(handle, reuse)?;
    if block.is_none() {
        let is_swollen =
            |pool: &Pool| pool.spare() > pool.attributes[THRESHOLD].saturating_add(MOST_UNSETTLED);
        wait_for_frees(|other, pool| other == handle && is_swollen(pool))?;
        block = with(handle, reuse)?;
    }
    let (size, start) = match block {
        Some(block) => block,
        None => {
            let start = heap::take_block(context, size)?;
            with(handle, |pool| [RESERVED, USED].map(|which| pool.count(which, size as i64)))?;
            (size, start)
        }
    };
    Allocation::new(start, len, context, Kind::Pooled(handle, size)).add()
}

/// Takes back an allocation that is no longer listed.
pub fn keep(allocation: Allocation, freed_on: Option<Queue>) -> Result {
    let (Kind::Pooled(handle, size), mut pools) = (allocation.kind, POOLS.lock()) else { return Ok(()) };
    let (pool, mark) = (pools.get_mut(&handle).ok_or(Error::INVALID_VALUE)?, FREES.fetch_add(1, SeqCst));
    let kept = Kept { context: allocation.context, freed: freed_on.map(|stream| (stream, mark)) };
    pool.kept.insert((size, allocation.start), kept);
    pool.count(USED, -(size as i64));
    Ok(())
}

pub fn free(address: u64, stream: Queue) -> Result {
    match super::starting_at(address) {
        Some(allocation @ Allocation { kind: Kind::Pooled(..), .. }) => {
            super::take(&allocation).and_then(|()| keep(allocation, Some(stream)))
        }
        _ => stream.synchronize().and_then(|()| heap::free(address)),
    }
}

/// For a context that has ended. `lost` are its allocations.
pub fn forget(context: &Context, lost: &[Allocation]) {
    for (handle, pool) in POOLS.lock().iter_mut() {
        let size = |allocation: &Allocation| match allocation.kind {
            Kind::Pooled(owner, size) if owner == *handle => size,
            _ => 0,
        };
        let used: u64 = lost.iter().map(size).sum();
        let kept: u64 =
            pool.kept.iter().filter(|(_, kept)| kept.context == context).map(|(block, _)| block.0).sum();
        pool.kept.retain(|_, kept| kept.context != context);
        pool.kept
            .values_mut()
            .for_each(|kept| _ = kept.freed.take_if(|(stream, _)| stream.context == context));
        pool.count(USED, -(used as i64));
        pool.count(RESERVED, -((used + kept) as i64));
    }
}
