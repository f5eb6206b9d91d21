//! Telling threads apart, by a small number that is reused once a thread has ended.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// More threads than this share slots. Launches on one GPU stop adding up before that.
pub(crate) const THREAD_SLOTS: usize = 8;

/// How many threads have each slot.
static USERS: [AtomicUsize; THREAD_SLOTS] = [const { AtomicUsize::new(0) }; THREAD_SLOTS];

struct Slot(usize);

impl Slot {
    fn least_used() -> Self {
        loop {
            let users = USERS.iter().map(|users| users.load(Relaxed)).zip(0..);
            let (count, slot) = users.min().unwrap_or_default();
            if USERS[slot].compare_exchange(count, count + 1, Relaxed, Relaxed).is_ok() {
                return Self(slot);
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        USERS[self.0].fetch_sub(1, Relaxed);
    }
}

#[inline]
pub(crate) fn thread_slot() -> usize {
    thread_local!(static SLOT: Slot = Slot::least_used());
    SLOT.try_with(|slot| slot.0).unwrap_or(0)
}
