//! The one promise on which the core's `unsafe` blocks rely: an op's memory is valid from its creation until it is done.

use crate::memory::{Description, Span};

/// Memory that stays valid for an op.
pub(crate) struct OpBuffer(pub(super) Description);

impl OpBuffer {
    /// # Safety
    /// The memory stays valid, and is not touched against the op's reads and writes, until the op that is made from
    /// this has been collected as done or failed. Before that, its owner may only be handed to `State::detach`.
    ///
    /// A region's memory may be touched meanwhile, and stays valid until `State::wind_down` lets go of it.
    #[inline(always)]
    pub unsafe fn new(description: Description) -> Self {
        Self(description)
    }

    pub fn into_description(self) -> Description {
        self.0
    }

    /// Whether the op can keep the memory for as long as a peer might write it.
    pub fn is_owned(&self) -> bool {
        self.0.owned
    }

    #[inline(always)]
    pub fn span(&self) -> &Span {
        &self.0.span
    }

    /// Its bytes, if it is empty, or contiguous host memory that is ready and that nothing else writes.
    #[inline(always)]
    pub fn bytes(&self) -> Option<&[u8]> {
        if self.0.lender.as_ref().is_some_and(|lender| lender.is_shared()) {
            return None;
        }
        // SAFETY: the memory is valid for as long as this exists.
        unsafe { self.0.span.bytes() }
    }
}
