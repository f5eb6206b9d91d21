//! Pins, which keep a mapped region valid for as long as a plan's kernels may use it.
//!
//! An ordinary access is short, and holds back every revocation of its connection. A pin lasts, so it names its region. The
//! owner holds that until `Unpin`. If the connection ends first, it waits until the peer's count of pins is 0.

use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;

use crate::transport::core::state::tokens::Hold;

/// That one peer may hold. It is that of the allocations which one connection exports.
pub const MAX_PINS: usize = 16_384;

/// What the holder of a pin can read without the worker's lock.
#[derive(Default)]
pub struct PinNews {
    /// The owner's answer.
    pub is_granted: OnceLock<bool>,
    /// Set once the owner wants the region back.
    pub is_revoked: OnceLock<()>,
}

#[derive(Default)]
pub struct Pins {
    /// On the peer's regions, each with its region.
    pub ours: HashMap<u64, (u64, Arc<PinNews>)>,
    /// On our regions.
    pub theirs: HashMap<u64, Hold>,
}

impl Pins {
    pub fn answer(&self, pin: u64, is_granted: bool) {
        self.ours.get(&pin).into_iter().for_each(|(_, news)| _ = news.is_granted.set(is_granted));
    }

    /// Of one region, or of all.
    pub fn revoke(&self, only: Option<u64>) {
        let revoked = self.ours.values().filter(|&&(region, _)| only.is_none_or(|only| only == region));
        revoked.for_each(|(_, news)| _ = news.is_revoked.set(()));
    }
}
