//! Flow control: a sender may only make the receiver hold as much as the receiver has granted.

use super::Violation;

/// What either side may send before it has heard from the other.
const INITIAL: i64 = 64 << 10;
/// More than the receiver's records of one message take.
const OVERHEAD: usize = 384;

/// What a message that carries `bytes` takes of the window.
#[inline]
pub(crate) fn message_cost(bytes: usize) -> u32 {
    (OVERHEAD + bytes) as u32
}

/// Both directions of one connection. The last message may overdraw, so no message is too large for the window.
pub(crate) struct Credits {
    ours: i64,
    theirs: i64,
    /// Free again, and not yet granted.
    freed: i64,
    window: i64,
}

impl Credits {
    pub fn new(window: usize) -> Self {
        let window = (window as i64).max(INITIAL);
        Self { ours: INITIAL, theirs: INITIAL, freed: window - INITIAL, window }
    }

    #[inline]
    pub fn may_send(&self) -> bool {
        self.ours > 0
    }

    #[inline]
    pub fn spend(&mut self, cost: u32) {
        self.ours -= i64::from(cost);
    }

    pub fn earn(&mut self, bytes: u32) {
        self.ours = self.ours.saturating_add(bytes.into());
    }

    /// A message has arrived.
    #[inline]
    pub fn charge(&mut self, cost: u32) -> Result<(), Violation> {
        let allowed = self.theirs > 0;
        self.theirs -= i64::from(cost);
        if allowed { Ok(()) } else { Err("more messages than it had credit for") }
    }

    /// Charges for a message and frees it, unless the peer had no credit.
    #[inline]
    pub fn pass(&mut self, cost: u32) -> bool {
        self.theirs > 0 && self.charge(cost).map(|()| self.free(cost)).is_ok()
    }

    /// A message is no longer held.
    #[inline]
    pub fn free(&mut self, cost: u32) {
        self.freed += i64::from(cost);
    }

    /// A message that had been freed is held again.
    pub fn hold(&mut self, cost: u32) {
        self.freed -= i64::from(cost);
    }

    /// The cost of the messages that are held.
    pub fn held(&self) -> usize {
        (self.window - self.theirs - self.freed) as usize
    }

    #[inline]
    pub fn is_grant_due(&self) -> bool {
        self.freed >= self.window / 4 || (self.theirs <= 0 && self.freed > 0)
    }

    /// Whether the peer has used up its credit.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.theirs <= 0
    }

    pub fn grant(&mut self) -> u32 {
        let bytes = std::mem::take(&mut self.freed);
        self.theirs += bytes;
        bytes as u32
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_receiver_holds_a_bounded_amount_and_the_sender_never_starves(
            steps in prop::collection::vec((any::<bool>(), 0..100_000usize), 1..300),
        ) {
            let (mut sender, mut receiver) = (Credits::new(0), Credits::new(200_000));
            let mut held = std::collections::VecDeque::new();
            for (send, bytes) in steps {
                if send && sender.may_send() {
                    sender.spend(message_cost(bytes));
                    prop_assert!(receiver.charge(message_cost(bytes)).is_ok());
                    held.push_back(message_cost(bytes));
                } else if let Some(cost) = held.pop_front() {
                    receiver.free(cost);
                }
                if receiver.is_grant_due() {
                    sender.earn(receiver.grant());
                }
                prop_assert!(held.iter().rev().skip(1).sum::<u32>() < 200_000);
                prop_assert!(sender.may_send() || held.iter().sum::<u32>() >= 200_000);
            }
        }
    }

    #[test]
    fn a_sender_without_credit_is_caught() {
        let mut receiver = Credits::new(0);
        assert!(receiver.charge(1 << 20).is_ok());
        assert!(receiver.charge(1).is_err());
    }
}
