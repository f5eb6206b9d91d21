//! The list of users' streams that wait for a transfer, and releasing those that wait past their deadline.
//!
//! A worker normally releases a stream itself, when the transfer ends or times out. The watchdog is for a worker that
//! makes no progress. It has no thread or lock of its own: [`reclaim`](super::reclaim) keeps it under its lock and runs
//! it on its thread, because a free must not begin while a stream waits.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::stream::Stream;

/// A stream that waits until `word` reaches `value`.
pub(super) struct WaitingStream {
    pub word: &'static AtomicU32,
    pub value: u32,
    pub stream: Stream,
    pub deadline: Instant,
    /// Runs before the watchdog releases the stream. It must not call the driver or wait for a worker.
    pub on_expiry: Box<dyn FnOnce() + Send>,
}

pub(super) struct Watchdog {
    waits: Vec<WaitingStream>,
    /// The time that [`release_overdue`](Self::release_overdue) last returned, until which the thread sleeps.
    next_look: Option<Instant>,
}

impl Watchdog {
    pub const fn new() -> Self {
        Self { waits: Vec::new(), next_look: None }
    }

    /// Whether no stream waits.
    pub fn is_empty(&self) -> bool {
        self.waits.is_empty()
    }

    /// The stream of each wait. A stream that has several waits comes several times.
    pub fn streams(&self) -> impl Iterator<Item = Stream> {
        self.waits.iter().map(|wait| wait.stream)
    }

    /// Adds a wait, and returns whether the thread must be woken, as it would otherwise sleep past the deadline.
    #[must_use]
    pub fn add(&mut self, wait: WaitingStream) -> bool {
        let is_earliest = self.next_look.is_none_or(|look| wait.deadline < look);
        self.waits.push(wait);
        is_earliest
    }

    /// Forgets the wait on `word`, if it has not expired.
    pub fn remove(&mut self, word: &AtomicU32) {
        self.waits.retain(|wait| !std::ptr::eq(wait.word, word));
    }

    /// Releases the streams whose deadline has passed, and returns the earliest deadline that is left.
    pub fn release_overdue(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for wait in self.waits.extract_if(.., |wait| wait.deadline <= now) {
            tracing::warn!(
                "a stream waited past its deadline while progress was stuck; releasing it. \
                 A free, a module load or a copy on the default stream may have blocked the driver"
            );
            (wait.on_expiry)();
            wait.word.store(wait.value, Ordering::Release);
        }
        self.next_look = self.waits.iter().map(|wait| wait.deadline).min();
        self.next_look
    }
}
