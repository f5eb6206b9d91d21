//! The log of callers that were turned away. Anyone who reaches a port can cause a line, so their number is bounded.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LINES_PER_PERIOD: u64 = 20;
const PERIOD: Duration = Duration::from_secs(60);

/// The refusals since a period began.
#[derive(Default)]
struct Tally {
    since: Option<Instant>,
    count: u64,
}

impl Tally {
    /// This refusal's number in its period, and how many were not logged in a period that has just ended.
    fn add(&mut self, now: Instant) -> (u64, u64) {
        let mut unlogged = 0;
        if self.since.is_none_or(|since| now - since >= PERIOD) {
            unlogged = self.count.saturating_sub(LINES_PER_PERIOD);
            *self = Self { since: Some(now), count: 0 };
        }
        self.count += 1;
        (self.count, unlogged)
    }
}

pub(crate) fn log(caller: impl Display, cause: impl Display) {
    static TALLY: Mutex<Tally> = Mutex::new(Tally { since: None, count: 0 });
    let (number, unlogged) = TALLY.lock().add(Instant::now());
    if unlogged > 0 {
        tracing::warn!("{unlogged} more callers were refused and not logged");
    }
    if number <= LINES_PER_PERIOD {
        tracing::warn!("{caller}: refused: {cause}");
    } else if number == LINES_PER_PERIOD + 1 {
        tracing::warn!("many callers are being refused; for up to {PERIOD:?} they are only counted");
    }
}

#[test]
fn a_new_period_logs_again_and_tells_how_many_were_left_out() {
    let (mut tally, start) = (Tally::default(), Instant::now());
    assert_eq!((0..100).map(|_| tally.add(start)).last(), Some((100, 0)));
    assert_eq!(tally.add(start + PERIOD), (1, 100 - LINES_PER_PERIOD));
    assert_eq!(tally.add(start + 3 * PERIOD), (1, 0));
}
