//! What the progress loop carries from one round to the next.

use std::time::{Duration, Instant};

use super::clock;
use crate::memory;

/// How often a worker does its periodic work, such as looking for exported memory that was freed behind its back.
pub const TICK: Duration = Duration::from_millis(200);
/// A program that only sends still has to read its credits, so every so many sends make a round of progress.
const SENDS_PER_ROUND: u32 = 256;

pub struct Progress {
    /// The frame that is being handled.
    frame: Vec<u8>,
    sends: u32,
    /// The last value of [`memory::retirements`] that was acted on.
    retirements: u64,
    last_tick: Instant,
    is_shut_down: bool,
}

impl Progress {
    pub fn new() -> Self {
        Self { frame: Vec::new(), sends: 0, retirements: 0, last_tick: clock::now(), is_shut_down: false }
    }

    #[inline(always)]
    pub fn frame(&mut self) -> &mut Vec<u8> {
        &mut self.frame
    }

    /// Counts a send, and says whether a round of progress is due.
    #[inline(always)]
    pub fn count_send(&mut self) -> bool {
        self.sends = self.sends.wrapping_add(1);
        self.sends.is_multiple_of(SENDS_PER_ROUND)
    }

    /// Whether an allocation of gpulane's has been dropped since [`take_retirements`](Self::take_retirements).
    #[inline]
    pub fn has_retirements(&self) -> bool {
        memory::retirements() != self.retirements
    }

    pub fn take_retirements(&mut self) -> bool {
        let now = memory::retirements();
        std::mem::replace(&mut self.retirements, now) != now
    }

    /// Whether the periodic work is due. If so, it counts as done.
    pub fn take_tick(&mut self) -> bool {
        let is_due = clock::now() - self.last_tick >= TICK / 2;
        if is_due {
            self.last_tick = clock::now();
        }
        is_due
    }

    pub fn next_tick(&self) -> Instant {
        self.last_tick + TICK
    }

    pub fn shut_down(&mut self) {
        self.is_shut_down = true;
    }

    /// Whether the user has dropped every handle of the worker.
    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down
    }
}
