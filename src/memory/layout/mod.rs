//! Which bytes of a buffer take part in a transfer: a pattern of pieces, repeated along some axes.

mod cursor;
mod parts;
mod pattern;
mod wire;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use cursor::{Cursor, pair_up};
pub(crate) use parts::{MAX_PARTS, PART};
use pattern::{Pattern, Picks};
use smallvec::SmallVec;
pub(crate) use wire::LONGEST_ENCODING;

use crate::cuda::{Axis, Grid};
use crate::{Error, Result};

type Axes = SmallVec<[Axis; 4]>;

struct Prepared {
    pattern: Pattern,
    /// The innermost first. Each has a count of 2 or more.
    axes: Axes,
    len: usize,
    extent: usize,
}

/// An ordered list of byte ranges within a buffer or a remote region.
///
/// A transfer moves the ranges' bytes in this order, so the two sides may cut them differently. A layout is checked
/// and prepared when it is made; cloning it and posting it again take constant time. Strides and repetitions stay a few
/// numbers, however many pieces they stand for.
///
/// ```
/// use gpulane::Layout;
///
/// // The first column of a 100 x 100 grid of f32.
/// let column = Layout::strided(0, 4, 100, 400)?;
/// assert_eq!(column.len(), 400);
/// let to_send = column.over(vec![0f32; 100 * 100]);
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Clone)]
pub struct Layout(Arc<Prepared>);

impl Layout {
    /// The most ranges in a list: a 64 GiB cache in pages of 64 KiB. Strides and repetitions do not count.
    pub const MAX_PIECES: usize = 1 << 20;

    /// One range of bytes.
    pub fn range(range: Range<usize>) -> Result<Self> {
        Self::pieces([range])
    }

    /// These ranges of bytes. Where those of a destination overlap, either one may win.
    pub fn pieces(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let ranges = ranges.into_iter().take(Self::MAX_PIECES + 1);
        let mut pieces = Vec::with_capacity(ranges.size_hint().0);
        for range in ranges {
            let backward = || Error::invalid(format!("the piece {range:?} ends before it starts"));
            pieces
                .push([range.start as u64, range.end.checked_sub(range.start).ok_or_else(backward)? as u64]);
        }
        Error::check_limit("pieces in a layout", pieces.len(), Self::MAX_PIECES)?;
        Self::new(Pattern::of(pieces), Axes::new())
    }

    /// `rows` ranges of `width` bytes, the first at `offset` and each `pitch` bytes after the last.
    pub fn strided(offset: usize, width: usize, rows: usize, pitch: usize) -> Result<Self> {
        Self::along(Pattern::one(offset as u64, width as u64), Axes::new(), rows, pitch)
    }

    /// This layout `count` times, each `pitch` bytes after the last. It makes a 2D layout a 3D one.
    pub fn repeated(&self, count: usize, pitch: usize) -> Result<Self> {
        Self::along(self.0.pattern.clone(), self.0.axes.clone(), count, pitch)
    }

    /// The bytes that a transfer moves.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether a transfer moves nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the smallest buffer that holds every range.
    pub fn extent(&self) -> usize {
        self.0.extent
    }

    /// `width` bytes at each of these places of a grid that starts at `offset`. No index is above `largest`.
    pub(crate) fn picked(
        offset: usize,
        width: usize,
        grid: Grid,
        indices: Arc<Vec<u32>>,
        largest: u32,
    ) -> Result<Self> {
        let picks = Some(Picks { grid, indices, largest });
        Self::new(Pattern::Even { offset: offset as u64, width: width as u64, picks }, Axes::new())
    }

    /// As [`pieces`](Self::pieces), for offsets and lengths that lie in this many [parts](PART).
    pub(crate) fn listed(pieces: Vec<[u64; 2]>, parts: usize) -> Result<Self> {
        Self::new(if parts == 1 { Pattern::of(pieces) } else { Pattern::listed(pieces) }, Axes::new())
    }

    /// Adds an axis, or lengthens the last if the new one only continues it.
    fn along(mut pattern: Pattern, mut axes: Axes, count: usize, pitch: usize) -> Result<Self> {
        let (count, stride) = (count as u64, pitch as u64);
        match (&mut pattern, axes.last_mut()) {
            _ if count == 0 => pattern = Pattern::one(0, 0),
            _ if count == 1 => {}
            (Pattern::Even { width, picks: None, .. }, None) if *width == stride => {
                *width = width.saturating_mul(count)
            }
            (_, Some(last)) if last.count.checked_mul(last.stride) == Some(stride) => {
                last.count = last.count.saturating_mul(count)
            }
            _ => axes.push(Axis { count, stride }),
        }
        Self::new(pattern, axes)
    }

    fn new(pattern: Pattern, axes: Axes) -> Result<Self> {
        let prepare = || {
            let mut len = pattern.bytes()?;
            if len == 0 {
                return Some(Prepared { pattern: Pattern::one(0, 0), axes: Axes::new(), len: 0, extent: 0 });
            }
            let mut end = pattern.extent()?;
            for Axis { count, stride } in &axes {
                (len, end) = (len.checked_mul(*count)?, stride.checked_mul(count - 1)?.checked_add(end)?);
            }
            let fits = len.max(end) <= isize::MAX as u64;
            fits.then_some(Prepared { pattern, axes, len: len as usize, extent: end as usize })
        };
        let too_large = || Error::invalid("the layout is larger than any buffer can be");
        prepare().map(|prepared| Self(Arc::new(prepared))).ok_or_else(too_large)
    }

    /// Where it starts, if it is a single range.
    pub(crate) fn as_contiguous(&self) -> Option<u64> {
        match self.0.pattern {
            Pattern::Even { offset, picks: None, .. } if self.0.axes.is_empty() => Some(offset),
            _ => None,
        }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("len", &self.len())
            .field("extent", &self.extent())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
