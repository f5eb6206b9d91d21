//! Checks, in builds with debug assertions, that a thread which holds a worker's lock neither waits nor copies much.

use std::cell::Cell;

thread_local! {
    static WORKERS_LOCKED: Cell<u32> = const { Cell::new(0) };
}

/// Notes that this thread has taken a worker's lock, or released one.
#[inline(always)]
pub(crate) fn note_lock(is_locked: bool) {
    if cfg!(debug_assertions) {
        WORKERS_LOCKED.set(WORKERS_LOCKED.get().wrapping_add_signed(if is_locked { 1 } else { -1 }));
    }
}

/// Call it before anything that would hold up a worker's other threads for long.
#[inline(always)]
pub(crate) fn check(what: &str) {
    debug_assert!(WORKERS_LOCKED.get() == 0, "{what} under a worker's lock");
}
