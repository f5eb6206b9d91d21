//! Trying again after a failure that may pass.

/// The longest pause is 2^10 - 1 occasions, so a lasting failure costs little.
const MAX_DOUBLINGS: u32 = 10;

/// Skips more occasions after each failure: none, then 1, 3, 7 and so on.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Backoff {
    failures: u32,
    to_skip: u32,
}

impl Backoff {
    /// Counts an occasion, and says whether to try on it.
    pub fn is_due(&mut self) -> bool {
        let due = self.to_skip == 0;
        self.to_skip -= u32::from(!due);
        due
    }

    pub fn failed(&mut self) {
        self.to_skip = (1 << self.failures) - 1;
        self.failures = MAX_DOUBLINGS.min(self.failures + 1);
    }
}

#[test]
fn tries_become_rarer_and_never_stop() {
    let mut backoff = Backoff::default();
    let tries: Vec<u32> =
        (0..5000).filter(|_| backoff.is_due().then(|| backoff.failed()).is_some()).collect();
    assert_eq!(tries, [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 1023, 2047, 3071, 4095]);
}
