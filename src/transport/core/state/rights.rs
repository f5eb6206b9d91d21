//! What peers may do with a region.

use crate::Refusal;

/// What peers may do with a region. Atomics need both rights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rights(pub(crate) u8);

impl Rights {
    /// Nothing: the region is only for this process's own requests.
    pub const NONE: Self = Self(0);
    /// Gets.
    pub const READ: Self = Self(1);
    /// Puts.
    pub const WRITE: Self = Self(2);
    /// Gets, puts and atomics.
    pub const READ_WRITE: Self = Self(3);

    /// Whether these include all of `other`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    #[inline]
    pub(crate) fn check(self, needed: Self) -> Result<(), Refusal> {
        if self.contains(needed) { Ok(()) } else { Err(Refusal::NoRight) }
    }
}
