//! The pieces that a layout repeats.

use std::sync::Arc;

use crate::cuda::Grid;

/// Places of a grid, by their indices.
#[derive(Clone)]
pub struct Picks {
    pub grid: Grid,
    pub indices: Arc<Vec<u32>>,
    /// No index is above it.
    pub largest: u32,
}

/// A piece of a list, with the number of bytes in the pieces before it.
#[derive(Clone, Copy)]
pub struct Entry {
    pub offset: u64,
    pub len: u64,
    before: u64,
}

#[derive(Clone)]
pub enum Pattern {
    /// One piece, or picked pieces of one width. A kernel finds these by itself.
    Even { offset: u64, width: u64, picks: Option<Picks> },
    /// Any pieces, none of them empty. The CPU lists them for each copy.
    Listed(Arc<[Entry]>),
}

impl Pattern {
    pub fn one(offset: u64, width: u64) -> Self {
        Self::Even { offset, width, picks: None }
    }

    pub fn picked(offset: u64, width: u64, grid: Grid, indices: Vec<u32>) -> Self {
        let largest = indices.iter().fold(0, |largest, &index| index.max(largest));
        Self::Even { offset, width, picks: Some(Picks { grid, indices: Arc::new(indices), largest }) }
    }

    /// The pattern of these offsets and lengths. It is even if they have one length, and lie on a grid that 32 bits index.
    pub fn of(mut pieces: Vec<[u64; 2]>) -> Self {
        pieces.retain(|&[_, len]| len > 0);
        let &[[first, width], _, ..] = &pieces[..] else {
            return pieces.first().map_or(Self::one(0, 0), |&[offset, len]| Self::one(offset, len));
        };
        let (mut low, mut high, mut steps, mut widths) = (first, first, 0, 0);
        for &[offset, len] in &pieces {
            (low, high) = (low.min(offset), high.max(offset));
            (steps, widths) = (steps | (offset ^ first), widths | (len ^ width));
        }
        let shift = steps.trailing_zeros() % u64::BITS;
        if widths != 0 || u32::try_from((high - low) >> shift).is_err() {
            return Self::listed(pieces);
        }
        let indices = pieces.iter().map(|&[offset, _]| ((offset - low) >> shift) as u32).collect();
        Self::picked(low, width, Grid::line(1 << shift), indices)
    }

    pub fn listed(pieces: Vec<[u64; 2]>) -> Self {
        let mut total = 0u64;
        let entry = |[offset, len]: [u64; 2]| {
            let before = total;
            total = total.saturating_add(len);
            Entry { offset, len, before }
        };
        Self::Listed(pieces.into_iter().filter(|&[_, len]| len > 0).map(entry).collect())
    }

    pub fn pieces(&self) -> usize {
        match self {
            Self::Even { picks, .. } => picks.as_ref().map_or(1, |picks| picks.indices.len()),
            Self::Listed(entries) => entries.len(),
        }
    }

    /// The sum of its pieces' lengths, unless that overflows.
    pub fn bytes(&self) -> Option<u64> {
        match self {
            Self::Even { width, .. } => width.checked_mul(self.pieces() as u64),
            Self::Listed(entries) => entries.last().map_or(Some(0), |last| last.before.checked_add(last.len)),
        }
    }

    /// An offset that no piece goes past, unless that overflows. It is the lowest one, except for a batch.
    pub fn extent(&self) -> Option<u64> {
        match self {
            Self::Even { offset, width, picks } => {
                let mut steps = picks.iter().flat_map(|picks| picks.grid.steps_to(picks.largest));
                steps.try_fold(offset.checked_add(*width)?, |end, (count, stride)| {
                    count.checked_mul(stride)?.checked_add(end)
                })
            }
            Self::Listed(entries) => {
                entries.iter().try_fold(0, |end, entry| Some(entry.offset.checked_add(entry.len)?.max(end)))
            }
        }
    }

    /// The offset and length of a piece.
    #[inline]
    pub fn piece(&self, index: usize) -> (u64, u64) {
        match self {
            Self::Even { offset, width, picks: None } => (*offset, *width),
            Self::Even { offset, width, picks: Some(picks) } => {
                (offset + picks.grid.offset(picks.indices[index]), *width)
            }
            Self::Listed(entries) => (entries[index].offset, entries[index].len),
        }
    }

    /// The piece that holds this one of the pattern's bytes, and how far into it that is.
    pub fn locate(&self, byte: u64) -> (usize, u64) {
        match self {
            Self::Even { width, .. } => ((byte / width) as usize, byte % width),
            Self::Listed(entries) => {
                let index = entries.partition_point(|entry| entry.before <= byte) - 1;
                (index, byte - entries[index].before)
            }
        }
    }
}
