//! Layouts over several pieces of memory, such as the regions of a batch. Part `k` has the offsets from `k * PART` on.

use super::Layout;
use super::pattern::Pattern;
use crate::cuda::{MAX_BASES, PART_BITS};

/// More than any memory holds.
pub(crate) const PART: usize = 1 << PART_BITS;
pub(crate) const MAX_PARTS: usize = MAX_BASES;

/// The part of an offset, and the offset within that.
#[inline]
pub(super) fn split(offset: u64) -> (usize, u64) {
    ((offset >> PART_BITS) as usize, offset % PART as u64)
}

impl Layout {
    /// Checks that every piece lies within one of the parts that have these lengths, or names a part that is too short.
    ///
    /// It does not look at each of many strided or picked pieces, but wants every part to have room for them all.
    pub(crate) fn check_parts(&self, lens: &[usize]) -> Result<(), usize> {
        let holds = |part: usize, end: u64| lens.get(part).is_some_and(|&len| end <= len.min(PART) as u64);
        let (offset, width, picks) = match &self.0.pattern {
            Pattern::Even { offset, width, picks } => (offset, width, picks),
            Pattern::Listed(_) if !self.0.axes.is_empty() => return Err(0),
            Pattern::Listed(entries) => {
                return entries.iter().try_for_each(|entry| {
                    let (part, at) = split(entry.offset);
                    if holds(part, at + entry.len) { Ok(()) } else { Err(part) }
                });
            }
        };
        // These sums are at most the extent, and so cannot overflow.
        let ((mut last, start), axes) = (split(*offset), self.0.axes.iter());
        let (mut end, steps) =
            (start + width, picks.iter().flat_map(|picks| picks.grid.steps_to(picks.largest)));
        for (count, stride) in steps.chain(axes.map(|axis| (axis.count - 1, axis.stride))) {
            let (parts, bytes) = split(stride);
            (last, end) = (last + count as usize * parts, end + count * bytes);
        }
        (0..=last).find(|&part| !holds(part, end)).map_or(Ok(()), Err)
    }
}
