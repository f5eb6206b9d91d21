//! Gathering the frames of a burst of sends, each of which would otherwise be a system call of 4 µs over TCP.

use std::time::{Duration, Instant};

/// So many sends in a row, with no progress between them, make a burst. Fewer, as in a halo swap, all leave at once.
const LEAD: u32 = 32;
/// How many frames of a burst leave together.
const BATCH: u32 = 32;
/// A longer pause between two sends ends a burst.
const PAUSE: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(super) struct Burst {
    sends: u32,
    last: Option<Instant>,
}

impl Burst {
    /// Counts a send, and says whether its frames may wait for more. They leave with the next progress at the latest.
    pub fn holds_back(&mut self) -> bool {
        self.sends = self.sends.wrapping_add(1);
        if self.sends > LEAD && self.last.is_some_and(|last| last.elapsed() > PAUSE) {
            self.sends = 1;
        }
        self.sends > LEAD && !self.sends.is_multiple_of(BATCH)
    }

    /// Notes that the send has returned.
    pub fn note_time(&mut self) {
        self.last = (self.sends >= LEAD).then(Instant::now);
    }

    pub fn end(&mut self) {
        self.sends = 0;
    }
}
