//! Whether a sender without credit has been told which receives wait for it.

use std::time::{Duration, Instant};

use crate::transport::core::state::clock;

/// A window is often full for a moment. Naming the receives each time would slow a receiver that merely lags.
const FULL_FOR: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct WantList {
    full_since: Option<Instant>,
    /// How many more receives may come and go before the list is sent afresh. `None` if the sender has no valid list.
    changes_left: Option<usize>,
}

impl WantList {
    pub fn is_valid(&self) -> bool {
        self.changes_left.is_some()
    }

    /// Notes that the window is full, and says whether it has been for long enough to send a list.
    pub fn is_due(&mut self) -> bool {
        clock::now() - *self.full_since.get_or_insert_with(clock::now) >= FULL_FOR
    }

    pub fn note_room(&mut self) {
        self.full_since = None;
    }

    /// Notes that a list of this length was sent.
    pub fn begin(&mut self, len: usize) {
        self.changes_left = Some(len.max(4096));
    }

    /// Counts a change. False if the list is not valid, or has had so many that it should be withdrawn.
    pub fn count_change(&mut self) -> bool {
        self.changes_left.as_mut().filter(|left| **left > 1).map(|left| *left -= 1).is_some()
    }

    /// Says whether it was valid.
    pub fn withdraw(&mut self) -> bool {
        self.changes_left.take().is_some()
    }
}
