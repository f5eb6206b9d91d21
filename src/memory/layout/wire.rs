//! A layout as it travels to a peer: a head, the axes, and then the indices or the listed pieces.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::pattern::Pattern;
use super::{Axes, Layout};
use crate::cuda::{Axis, Grid};

/// No layout has more, as each axis at least doubles its length.
const MAX_AXES: usize = 63;
pub(crate) const LONGEST_ENCODING: usize =
    size_of::<Head>() + MAX_AXES * size_of::<Axis>() + Layout::MAX_PIECES * size_of::<[u64; 2]>();

/// A `width` of 0 marks a list. Otherwise there is one piece, unless indices follow.
#[repr(C)]
#[derive(Default, FromBytes, IntoBytes, Immutable)]
struct Head {
    offset: u64,
    width: u64,
    grid: Grid,
    axes: u64,
}

/// The items that `bytes` consists of, if they are few enough.
fn items<T: FromBytes, C: FromIterator<T>>(bytes: &[u8], most: usize) -> Option<C> {
    let read = |item| T::read_from_bytes(item).ok();
    (bytes.len() <= most * size_of::<T>()).then(|| bytes.chunks(size_of::<T>()).map(read).collect())?
}

impl Layout {
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let mut head = Head { axes: self.0.axes.len() as u64, ..Head::default() };
        if let Pattern::Even { offset, width, picks } = &self.0.pattern {
            (head.offset, head.width) = (*offset, *width);
            head.grid = picks.as_ref().map(|picks| picks.grid).unwrap_or_default();
        }
        bytes.extend_from_slice(head.as_bytes());
        bytes.extend_from_slice(self.0.axes.as_bytes());
        match &self.0.pattern {
            Pattern::Even { picks: None, .. } => {}
            Pattern::Even { picks: Some(picks), .. } => bytes.extend_from_slice(picks.indices.as_bytes()),
            Pattern::Listed(entries) => {
                entries.iter().for_each(|entry| bytes.extend_from_slice([entry.offset, entry.len].as_bytes()))
            }
        }
    }

    /// Reads what a peer has encoded, and checks it as if it were made here.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (Head { offset, width, grid, axes }, rest) = Head::read_from_prefix(bytes).ok()?;
        let (axes, rest) = rest.split_at_checked((axes as usize).checked_mul(size_of::<Axis>())?)?;
        let axes = items(axes, MAX_AXES).filter(|axes: &Axes| axes.iter().all(|axis| axis.count > 1))?;
        let pattern = match (width, rest) {
            (0, _) => Pattern::listed(items(rest, Self::MAX_PIECES)?),
            (_, []) => Pattern::one(offset, width),
            _ => Pattern::picked(offset, width, grid, items(rest, Self::MAX_PIECES)?),
        };
        Self::new(pattern, axes).ok()
    }
}
