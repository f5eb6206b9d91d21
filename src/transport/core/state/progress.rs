//! What the progress loop carries from one round to the next.

use std::time::{Duration, Instant};

use super::clock;
use crate::memory;

/// How often a worker does its periodic work, such as looking for exported memory that was freed behind its back.
pub const TICK: Duration = Duration::from_millis(200);
/// A program that only sends still has to read its credits, so every so many sends make a round of progress.
const SENDS_PER_ROUND: u32 = 256;
/// So does posting receives for so many bytes, so that a GPU starts on the first of a long list while the rest are posted.
const BYTES_PER_ROUND: usize = 64 << 20;
/// Tests of requests that follow each other this closely are taken for a loop.
const TEST_LOOP: Duration = Duration::from_micros(20);

pub struct Progress {
    /// The frame that is being handled.
    frame: Vec<u8>,
    sends: u32,
    posted_bytes: usize,
    /// The last value of [`memory::retirements`] that was acted on.
    retirements: u64,
    last_tick: Instant,
    last_test: Option<Instant>,
    is_shut_down: bool,
}

impl Progress {
    pub fn new() -> Self {
        let (frame, sends, posted_bytes, last_test, is_shut_down) = Default::default();
        Self {
            frame,
            sends,
            posted_bytes,
            retirements: memory::retirements(),
            last_tick: clock::now(),
            last_test,
            is_shut_down,
        }
    }

    pub fn was_just_tested(&self) -> bool {
        self.last_test.is_some_and(|last| clock::now() - last < TEST_LOOP)
    }

    pub fn note_test(&mut self) {
        self.last_test = Some(clock::now());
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

    /// Counts a receive of `len` bytes, and says whether a round of progress is due.
    #[inline(always)]
    pub fn count_receive(&mut self, len: usize) -> bool {
        self.posted_bytes += len.min(BYTES_PER_ROUND / 2);
        let is_due = self.posted_bytes >= BYTES_PER_ROUND;
        if is_due {
            self.posted_bytes = 0;
        }
        is_due
    }

    /// Whether an allocation of gpulane's has been dropped since [`take_retirements`](Self::take_retirements).
    #[inline]
    pub fn has_retirements(&self) -> bool {
        memory::retirements() != self.retirements
    }

    /// The ids of those allocations, or `None` if there were too many to list.
    pub fn take_retirements(&mut self) -> Option<Vec<u64>> {
        memory::retired_since(&mut self.retirements)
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
