//! The core's one source of time, which tests can take over.

use std::time::Instant;

#[cfg(test)]
thread_local! {
    /// The time of this thread's workers, if it is virtual.
    pub static VIRTUAL: std::cell::Cell<Option<Instant>> = const { std::cell::Cell::new(None) };
}

#[inline]
pub fn now() -> Instant {
    #[cfg(test)]
    if let Some(now) = VIRTUAL.get() {
        return now;
    }
    Instant::now()
}
