//! The ledger of the process's GPU memory: the blocks in use, and freed blocks that are kept for reuse. Nothing that
//! waits for a GPU may run under its lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::block::Block;
use crate::driver::{Context, Error, Result, despite_captures};
use crate::log::debug;
use crate::settings::settings;

/// Freed blocks are kept up to the most that was ever in use, or up to this if it is more. A loop
/// over blocks of several sizes needs more than its peak.
const KEPT_BYTES: usize = 1 << 30;
/// A block serves requests that are up to an eighth smaller.
const SLACK_DIVISOR: usize = 8;
/// Bounds the search when many blocks of one size wait in other streams.
const MOST_CANDIDATES: usize = 64;

pub(super) struct Ledger {
    used: BTreeMap<u64, Block>,
    /// The bytes of `used`, plus every [`Charge`], plus the blocks that are being allocated or freed at this moment.
    used_bytes: usize,
    peak_bytes: usize,
    /// The freed blocks that are kept, by context, size and the order in which they were freed.
    idle: BTreeMap<IdleKey, Block>,
    idle_addresses: BTreeSet<u64>,
    idle_bytes: usize,
    frees: u64,
}

type IdleKey = (Context, usize, u64);

pub(super) fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
        used: BTreeMap::new(),
        used_bytes: 0,
        peak_bytes: 0,
        idle: BTreeMap::new(),
        idle_addresses: BTreeSet::new(),
        idle_bytes: 0,
        frees: 0,
    });
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn limit() -> usize {
    settings().memory_limit.map_or(usize::MAX, |limit| limit as usize)
}

/// Makes room for `bytes` within the limit, and records the block that `allocate` then makes.
pub(super) fn admit(bytes: usize, allocate: impl FnOnce() -> Result<Block>) -> Result<u64> {
    make_room(bytes)?;
    let block = allocate().inspect_err(|_| ledger().used_bytes -= bytes)?;
    Ok(ledger().add_used(block))
}

/// Counts `bytes` as in use, and gives back the kept blocks that no longer fit beside them.
fn make_room(bytes: usize) -> Result {
    let evicted = ledger().reserve(bytes)?;
    if !evicted.is_empty() {
        despite_captures(|| evicted.into_iter().for_each(Block::release));
    }
    Ok(())
}

/// Counts bytes against the limit until it is dropped. It is for memory that is not a [`Block`], such as
/// `cuMemCreate`'s.
pub(super) struct Charge(usize);

impl Charge {
    pub fn new(bytes: usize) -> Result<Self> {
        make_room(bytes).map(|()| Self(bytes))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        ledger().used_bytes -= self.0;
    }
}

impl Ledger {
    /// The bytes in use, after forgetting the blocks whose context has been reset or destroyed.
    pub fn bytes_in_use(&mut self) -> usize {
        self.used.retain(|_, block| {
            let exists = block.exists();
            self.used_bytes -= if exists { 0 } else { block.bytes };
            exists
        });
        self.used_bytes
    }

    pub fn bytes_managed_in(&self, context: Context) -> usize {
        let blocks = self.used.values().filter(|block| block.context == Some(context) && block.exists());
        blocks.map(|block| block.bytes).sum()
    }

    /// Whether a new block of this size fits the limit only if kept blocks are evicted.
    pub fn is_full_with(&self, bytes: usize) -> bool {
        (self.used_bytes + self.idle_bytes).saturating_add(bytes) > limit()
    }

    fn reserve(&mut self, bytes: usize) -> Result<Vec<Block>> {
        let fits = |used: usize| used.checked_add(bytes).is_some_and(|total| total <= limit());
        if !fits(self.used_bytes) && !fits(self.bytes_in_use()) {
            debug(format_args!("refused {bytes} bytes: {} of {} are in use", self.used_bytes, limit()));
            return Err(Error::OUT_OF_MEMORY);
        }
        self.used_bytes += bytes;
        Ok(self.evict(self.peak_bytes.max(KEPT_BYTES).min(limit() - self.used_bytes), |_| true))
    }

    /// Records a block whose bytes are already counted.
    pub fn add_used(&mut self, block: Block) -> u64 {
        let address = block.address;
        self.idle_addresses.remove(&address);
        self.used_bytes -= self.used.insert(address, block).map_or(0, |vanished| vanished.bytes);
        self.peak_bytes = self.peak_bytes.max(self.used_bytes);
        address
    }

    /// Removes the block at `address` for a free, or returns `None` if it is not ours. Its bytes stay counted until you
    /// pass it to [`settle`](Self::settle).
    pub fn take_used(&mut self, address: u64) -> Result<Option<Block>> {
        if self.idle_addresses.contains(&address)
            && self.idle.values().any(|b| b.address == address && b.exists())
        {
            // Freed twice. The driver, which saw neither free, would not refuse it.
            return Err(Error::INVALID_VALUE);
        }
        match self.used.remove(&address) {
            Some(vanished) if !vanished.exists() => {
                self.used_bytes -= vanished.bytes;
                Ok(None)
            }
            block => Ok(block),
        }
    }

    /// Takes back a block that the program has freed, or failed to free.
    pub fn settle(&mut self, mut block: Block, freed: bool) {
        if !freed {
            self.add_used(block);
            return;
        }
        self.used_bytes -= block.bytes;
        block.share = None;
        if let Some(context) = block.context {
            self.frees += 1;
            self.idle_bytes += block.bytes;
            self.idle_addresses.insert(block.address);
            self.idle.insert((context, block.bytes, self.frees), block);
        }
    }

    /// Takes out the smallest kept block that fits and `suits`, and counts it as in use.
    pub fn reuse(&mut self, context: Context, bytes: usize, suits: impl Fn(&Block) -> bool) -> Option<Block> {
        let sizes = (context, bytes, 0)..=(context, bytes.saturating_add(bytes / SLACK_DIVISOR), u64::MAX);
        loop {
            let mut candidates = self.idle.range(sizes.clone()).take(MOST_CANDIDATES);
            let key = *candidates.find(|(_, block)| suits(block))?.0;
            if let Some(block) = self.remove_idle(key).filter(Block::exists) {
                self.used_bytes += block.bytes;
                return Some(block);
            }
        }
    }

    /// Takes out kept blocks that `may_go`, the longest unused first, until `keep` bytes are left.
    pub fn evict(&mut self, keep: usize, may_go: impl Fn(&Block) -> bool) -> Vec<Block> {
        let mut evicted = Vec::new();
        if self.idle_bytes > keep {
            let mut keys: Vec<_> =
                self.idle.iter().filter(|(_, block)| may_go(block)).map(|(key, _)| *key).collect();
            keys.sort_unstable_by_key(|&(_, _, freed)| freed);
            evicted.extend(
                keys.into_iter().map_while(|key| (self.idle_bytes > keep).then(|| self.remove_idle(key))?),
            );
        }
        evicted
    }

    fn remove_idle(&mut self, key: IdleKey) -> Option<Block> {
        let block = self.idle.remove(&key)?;
        self.idle_addresses.remove(&block.address);
        self.idle_bytes -= block.bytes;
        Some(block)
    }
}
