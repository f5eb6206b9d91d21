//! A worker's lock.
//!
//! Unlocking is a plain store. An ordinary mutex unlocks with an atomic instruction, which waits until the frame that
//! was just written has crossed to the peer's core. In return a contender is not woken, but polls.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

use crate::may_block;

/// Tries before a contender yields, and before it sleeps. Only a driver call holds the lock that long.
const SPINS: u32 = 200;
const YIELDS: u32 = 400;
const NAP: Duration = Duration::from_micros(50);

pub(crate) type Mutex<T> = lock_api::Mutex<RawLock, T>;
pub(crate) type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

pub(crate) struct RawLock {
    locked: AtomicBool,
    contenders: AtomicU32,
}

impl RawLock {
    #[inline]
    fn take(&self) -> bool {
        let is_taken = !self.locked.swap(true, Ordering::Acquire);
        if is_taken {
            may_block::note_lock(true);
        }
        is_taken
    }

    #[cold]
    fn contend(&self) {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let mut tries = 0u32;
        while self.locked.load(Ordering::Relaxed) || !self.take() {
            tries = tries.saturating_add(1);
            match tries {
                ..SPINS => std::hint::spin_loop(),
                SPINS..YIELDS => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
        }
        self.contenders.fetch_sub(1, Ordering::Relaxed);
    }

    #[inline]
    fn is_contended(&self) -> bool {
        self.contenders.load(Ordering::Relaxed) != 0
    }

    /// Lets those who were waiting go first, so that a thread which locks in a loop cannot starve them.
    #[cold]
    fn give_way(&self) {
        for tries in 0..YIELDS {
            if !self.is_contended() || self.locked.load(Ordering::Relaxed) {
                return;
            }
            if tries < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }
}

// SAFETY: only the thread that changed `locked` from false to true holds the lock, with acquire and release ordering.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self { locked: AtomicBool::new(false), contenders: AtomicU32::new(0) };
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        if self.is_contended() {
            self.give_way();
        }
        if !self.take() {
            self.contend();
        }
    }

    /// It is for threads that poll, and fails while another thread waits.
    #[inline]
    fn try_lock(&self) -> bool {
        !self.is_contended() && !self.locked.load(Ordering::Relaxed) && self.take()
    }

    #[inline]
    unsafe fn unlock(&self) {
        may_block::note_lock(false);
        self.locked.store(false, Ordering::Release);
    }
}
