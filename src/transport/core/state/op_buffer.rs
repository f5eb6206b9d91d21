//! The one promise on which the core's `unsafe` blocks rely: an op's memory is valid from its creation until it is done.

use crate::memory::{Description, Span};

/// Memory that stays valid for an op.
pub(crate) struct OpBuffer(pub(super) Description);

impl OpBuffer {
    /// # Safety
    /// The memory stays valid, and is not touched against the op's reads and writes, until the op that is made from
    /// this has been collected as done or failed. Before that, its owner may only be handed to `State::detach`.
    #[inline(always)]
    pub unsafe fn new(description: Description) -> Self {
        Self(description)
    }

    #[inline(always)]
    pub fn span(&self) -> &Span {
        &self.0.span
    }

    /// Its bytes, if it is empty, or contiguous host memory that is ready.
    #[inline(always)]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the memory is valid for as long as this exists.
        unsafe { self.0.span.bytes() }
    }
}
