//! The one bounded cache of peers' memory that this process has mapped.
//!
//! The mapping that was used longest ago is closed first. Those under a peer's live region are pinned: they are never
//! evicted, and do not count against the bound.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;

use crate::memory::Allocation;

/// The exporting process, its id for the allocation, and the GPU that it is mapped for.
pub(super) type Key = (u64, u64, Option<usize>);
/// Dead once the driver has closed a mapping.
pub(super) type Receipt = Weak<dyn Send + Sync>;

#[derive(Clone)]
pub(super) struct Mapping {
    pub allocation: Arc<Allocation>,
    pub receipt: Receipt,
    pub last_use: Arc<AtomicU64>,
}

#[derive(Default)]
pub(super) struct Cache {
    /// Each with the time under which it is listed in `evictable`. It may have been used since.
    mappings: HashMap<Key, (Mapping, u64)>,
    evictable: BTreeSet<(u64, Key)>,
    /// For each pinned export: how many pins it has, and its mappings that have left `evictable`.
    pinned: HashMap<(u64, u64), (usize, Vec<Key>)>,
}

pub(super) static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
/// Counts misses, which is fine enough a clock to tell which mapping to evict.
static CLOCK: AtomicU64 = AtomicU64::new(0);

#[inline]
pub(super) fn touch(last_use: &AtomicU64) {
    let now = CLOCK.load(Ordering::Relaxed);
    // Threads that share a mapping would fight over a word that each of them wrote.
    if last_use.load(Ordering::Relaxed) != now {
        last_use.store(now, Ordering::Relaxed);
    }
}

impl Cache {
    pub fn get(&self, key: &Key) -> Option<&Mapping> {
        self.mappings.get(key).map(|(mapping, _)| mapping)
    }

    pub fn remove(&mut self, key: Key) {
        if let Some((_, listed)) = self.mappings.remove(&key) {
            self.evictable.remove(&(listed, key));
        }
    }

    /// Adds a mapping, and returns how many were evicted for it. Each is closed once the copies that use it have ended.
    pub fn insert(&mut self, key: Key, mapping: Mapping, capacity: usize) -> u64 {
        let now = CLOCK.fetch_add(1, Ordering::Relaxed) + 1;
        self.mappings.insert(key, (mapping, now));
        if self.set_aside(key) {
            return 0;
        }
        let mut evicted = 0;
        while self.evictable.len() >= capacity
            && let Some((listed, oldest)) = self.evictable.pop_first()
        {
            if self.set_aside(oldest) {
            } else if self.mappings[&oldest].0.last_use.load(Ordering::Relaxed) > listed {
                self.list(oldest);
            } else {
                self.mappings.remove(&oldest);
                evicted += 1;
            }
        }
        self.evictable.insert((now, key));
        evicted
    }

    /// If a mapping is pinned, keeps it for when that has ended, and returns true.
    fn set_aside(&mut self, key: Key) -> bool {
        let aside = self.pinned.get_mut(&(key.0, key.1)).map(|(_, aside)| aside);
        aside.map(|aside| aside.extend((!aside.contains(&key)).then_some(key))).is_some()
    }

    fn list(&mut self, key: Key) {
        if let Some((mapping, listed)) = self.mappings.get_mut(&key) {
            *listed = mapping.last_use.load(Ordering::Relaxed);
            self.evictable.insert((*listed, key));
        }
    }
}

/// Keeps the mappings of one export from being evicted. They are still closed if the peer withdraws it.
pub(crate) struct Pin((u64, u64));

impl Pin {
    pub(super) fn new(process: u64, export: u64) -> Self {
        CACHE.lock().pinned.entry((process, export)).or_default().0 += 1;
        Self((process, export))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut cache = CACHE.lock();
        if let Entry::Occupied(last) = cache.pinned.entry(self.0).and_modify(|(pins, _)| *pins -= 1)
            && last.get().0 == 0
        {
            last.remove().1.into_iter().for_each(|key| cache.list(key));
        }
    }
}
