//! Which of two processes does the copies on a GPU that both use.
//!
//! If one does them all, the GPU need not switch between the two. The receiver of the first GPU message leads, as
//! pulling takes fewer frames than being pushed to. If both sent before they received, the lower id leads.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

const OPEN: u8 = 0;
/// We have sent, and have yet to receive.
const SENT: u8 = 1;
/// We received first. Our offers say so.
const CLAIMED: u8 = 2;
const LEADING: u8 = 3;
const FOLLOWING: u8 = 4;

/// All connections to one process share it. Whatever a peer says, only speed depends on it.
pub(crate) struct CopyLeader {
    state: AtomicU8,
    wins_ties: bool,
    has_sent: AtomicBool,
}

impl CopyLeader {
    fn new(wins_ties: bool) -> Self {
        Self { state: AtomicU8::new(OPEN), wins_ties, has_sent: AtomicBool::new(false) }
    }

    pub fn with(process: u64) -> Arc<Self> {
        static ALL: Mutex<Vec<(u64, Weak<CopyLeader>)>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|(_, copy_leader)| copy_leader.strong_count() > 0);
        all.iter()
            .filter(|(known, _)| *known == process)
            .find_map(|(_, copy_leader)| copy_leader.upgrade())
            .unwrap_or_else(|| {
                let copy_leader = Arc::new(Self::new(crate::process::id() < process));
                all.push((process, Arc::downgrade(&copy_leader)));
                copy_leader
            })
    }

    /// Overrules the order of the first messages. The peer should do the opposite.
    pub fn appoint(&self, is_ours: bool) {
        self.state.store(if is_ours { LEADING } else { FOLLOWING }, Relaxed);
    }

    /// Notes an offer of GPU memory, and says whether it should claim the lead.
    #[inline]
    pub fn on_send(&self) -> bool {
        if !self.has_sent.load(Relaxed) {
            self.has_sent.store(true, Relaxed);
        }
        let step = |state| (state == OPEN).then_some(SENT);
        self.state.fetch_update(Relaxed, Relaxed, step) == Err(CLAIMED)
    }

    /// Notes the peer's offer of GPU memory.
    #[inline]
    pub fn on_receive(&self, claimed: bool) {
        let step = |state| match state {
            OPEN if !claimed => Some(CLAIMED),
            SENT if !claimed && self.wins_ties => Some(LEADING),
            OPEN | SENT => Some(FOLLOWING),
            _ => None,
        };
        let _ = self.state.fetch_update(Relaxed, Relaxed, step);
    }

    /// Whether GPU memory has been offered to the peer since the last call.
    #[inline]
    pub fn take_sent(&self) -> bool {
        self.has_sent.load(Relaxed) && self.has_sent.swap(false, Relaxed)
    }

    #[inline]
    pub fn is_ours(&self) -> bool {
        self.state.load(Relaxed) != FOLLOWING
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_receiver_leads() {
        for wins_ties in [false, true] {
            let (sender, receiver) = (CopyLeader::new(wins_ties), CopyLeader::new(!wins_ties));
            for _ in 0..2 {
                receiver.on_receive(sender.on_send());
                sender.on_receive(receiver.on_send());
                assert!(receiver.is_ours() && !sender.is_ours());
            }
        }
    }

    #[test]
    fn when_first_offers_cross_the_id_decides() {
        let (lower, higher) = (CopyLeader::new(true), CopyLeader::new(false));
        for _ in 0..2 {
            let claims = [lower.on_send(), higher.on_send()];
            higher.on_receive(claims[0]);
            lower.on_receive(claims[1]);
            assert!(lower.is_ours() && !higher.is_ours());
        }
    }
}
