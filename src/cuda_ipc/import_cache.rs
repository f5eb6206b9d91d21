//! The one bounded cache of peers' memory that this process has mapped.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use hashbrown::HashMap;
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
    pub mappings: HashMap<Key, Mapping>,
}

pub(super) static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(Mutex::default);
/// Counts misses, which is fine enough a clock to tell which mapping to evict.
static CLOCK: AtomicU64 = AtomicU64::new(0);

#[inline]
pub(super) fn touch(last_use: &AtomicU64) {
    last_use.store(CLOCK.load(Ordering::Relaxed), Ordering::Relaxed);
}

impl Cache {
    pub fn insert(&mut self, key: Key, mapping: Mapping, capacity: usize) {
        // An evicted mapping is closed once the copies that use it have ended.
        while self.mappings.len() >= capacity.max(1) {
            let oldest =
                self.mappings.iter().min_by_key(|(_, mapping)| mapping.last_use.load(Ordering::Relaxed));
            let Some(oldest) = oldest.map(|(key, _)| *key) else { break };
            self.mappings.remove(&oldest);
        }
        CLOCK.fetch_add(1, Ordering::Relaxed);
        self.mappings.insert(key, mapping);
    }
}
