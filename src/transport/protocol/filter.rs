//! What a receive asks for: which tags, and from whom.

use super::WorkerId;

/// Which tags a receive takes. A plain `u64` converts to the filter for just that tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TagFilter {
    tag: u64,
    mask: u64,
}

impl TagFilter {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// The tags that equal `tag` in the bits that `mask` sets.
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask }
    }

    /// The tag and the mask.
    pub(crate) fn parts(self) -> (u64, u64) {
        (self.tag, self.mask)
    }
}

impl From<u64> for TagFilter {
    #[inline]
    fn from(tag: u64) -> Self {
        Self { tag, mask: u64::MAX }
    }
}

/// Whose messages an endpoint receives: those of its connection, and of the one that is paired with it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Source(pub(super) u64);

impl Source {
    /// One word, so that matching compares no more than it would for the worker alone. A worker's id is random, and
    /// the odd factor gives each of its pair indices another value.
    pub fn new(peer: WorkerId, pair_index: u64) -> Self {
        Self((peer.0 ^ pair_index.wrapping_mul(0x9E37_79B9_7F4A_7C15)).max(1))
    }
}

/// No connection has this source.
pub(super) const ANYONE: Source = Source(0);

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    pub tag: u64,
    pub mask: u64,
    pub from: Source,
}

impl Wanted {
    #[inline(always)]
    pub fn new(TagFilter { tag, mask }: TagFilter, from: Option<Source>) -> Self {
        Self { tag, mask, from: from.unwrap_or(ANYONE) }
    }

    #[inline(always)]
    pub fn fits(&self, tag: u64, from: Source) -> bool {
        tag & self.mask == self.tag && (self.from == from || self.from == ANYONE)
    }
}
