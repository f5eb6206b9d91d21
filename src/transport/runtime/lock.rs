//! A worker's lock.
//!
//! Unlocking is a plain store. An ordinary mutex unlocks with an atomic instruction, which waits until the frame that
//! was just written has crossed to the peer's core. In return a contender is not woken, but polls.
//!
//! Each time that the lock changes threads, the worker's state follows it through the caches, which takes as long as ten
//! requests. So a thread that makes one call after another keeps the lock for a while. A contender takes it once it has
//! lain unused for a moment, or when its patience has run out.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

use crate::may_block;

/// Tries before a contender yields, and before it sleeps. Only a driver call holds the lock that long.
const SPINS: u32 = 200;
const YIELDS: u32 = 400;
const NAP: Duration = Duration::from_micros(50);
/// The pause between a contender's looks, each of which costs the holder a cache miss. It must be longer than any pause
/// between a holder's calls. A holder that only polls lets go at once, so it is looked at more often.
const PAUSE: Duration = Duration::from_micros(1);
const POLLER_PAUSE: Duration = Duration::from_nanos(100);
const PATIENCE: Duration = Duration::from_micros(20);

pub(crate) type Mutex<T> = lock_api::Mutex<RawLock, T>;
pub(crate) type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawLock, T>;

pub(crate) struct RawLock {
    /// It is odd while the lock is held, and rises with each locking and unlocking.
    turns: AtomicU32,
    /// The turn in which a thread that polls last had it.
    polled: AtomicU32,
    /// Threads that wait for it, and those of them whose patience has run out.
    contenders: AtomicU32,
    starving: AtomicU32,
}

impl RawLock {
    #[inline]
    fn take(&self) -> bool {
        let is_taken = self.turns.fetch_or(1, Ordering::Acquire) & 1 == 0;
        if is_taken {
            may_block::note_lock(true);
        }
        is_taken
    }

    #[inline]
    fn is_held(&self) -> bool {
        self.turns.load(Ordering::Relaxed) & 1 != 0
    }

    #[cold]
    fn contend(&self) {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        if !self.take_when_unused() {
            self.starving.fetch_add(1, Ordering::Relaxed);
            let mut tries = 0u32;
            while self.is_held() || !self.take() {
                tries = tries.saturating_add(1);
                match tries {
                    ..SPINS => std::hint::spin_loop(),
                    SPINS..YIELDS => std::thread::yield_now(),
                    _ => std::thread::sleep(NAP),
                }
            }
            self.starving.fetch_sub(1, Ordering::Relaxed);
        }
        self.contenders.fetch_sub(1, Ordering::Relaxed);
    }

    /// Takes the lock if it stays unused from one look to the next, within [`PATIENCE`].
    fn take_when_unused(&self) -> bool {
        let (start, mut seen) = (Instant::now(), self.turns.load(Ordering::Relaxed));
        let mut due = start;
        while due < start + PATIENCE {
            let was_poller = |turns: u32| turns.wrapping_sub(self.polled.load(Ordering::Relaxed)) <= 1;
            due += if was_poller(seen) { POLLER_PAUSE } else { PAUSE };
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            let now = self.turns.load(Ordering::Relaxed);
            if now & 1 == 0 && (now == seen || was_poller(now)) && self.take() {
                return true;
            }
            seen = now;
        }
        false
    }

    /// Lets a starving thread go first, and then waits as any other contender does.
    #[cold]
    fn give_way(&self) {
        for tries in 0..YIELDS {
            if self.starving.load(Ordering::Relaxed) == 0 || self.is_held() {
                break;
            }
            if tries < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        self.contend();
    }
}

// SAFETY: only the thread that made `turns` odd holds the lock, with acquire and release ordering.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self {
        turns: AtomicU32::new(0),
        polled: AtomicU32::new(0),
        contenders: AtomicU32::new(0),
        starving: AtomicU32::new(0),
    };
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        if self.starving.load(Ordering::Relaxed) != 0 {
            self.give_way();
        } else if !self.take() {
            self.contend();
        }
    }

    /// It is for threads that poll, and fails while another thread waits.
    #[inline]
    fn try_lock(&self) -> bool {
        let is_taken = self.contenders.load(Ordering::Relaxed) == 0 && !self.is_held() && self.take();
        if is_taken {
            self.polled.store(self.turns.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        is_taken
    }

    #[inline]
    unsafe fn unlock(&self) {
        may_block::note_lock(false);
        self.turns.store(self.turns.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
    }
}
