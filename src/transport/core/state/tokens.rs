//! What keeps an op from being done. `Requests` makes these and takes them back, and a lost one would hang its request.

use super::keys::OpId;

/// Something other than a copy of ours that may touch an op's buffer: a peer, a message, or an access to a region.
#[must_use = "the op is not done until this is released"]
pub struct Hold(pub(super) OpId);

impl Hold {
    #[inline]
    pub fn op(&self) -> OpId {
        self.0
    }
}

/// A copy of ours that is in flight for an op.
#[must_use = "the op is not done until this copy has been ended"]
pub struct CopyToken(pub(super) OpId);

impl CopyToken {
    #[inline(always)]
    pub fn op(&self) -> OpId {
        self.0
    }
}
