//! Walking through a layout's pieces, and pairing those of a source with those of a destination.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Layout;
use super::parts::split;
use super::pattern::Pattern;
use crate::cuda::{Piece, Pieces, Strided, StridedCopy};

/// A position among the bytes of a layout, or of contiguous memory.
pub(crate) struct Cursor {
    base: u64,
    layout: Option<Layout>,
    /// The address of each part, if the layout has several.
    bases: Option<Arc<[u64]>>,
    /// How many bytes lie before it.
    position: u64,
    /// The piece of the pattern, how far along each axis the pattern is, and the offset that this adds.
    index: usize,
    steps: SmallVec<[u64; 4]>,
    shift: u64,
    /// The address here, and how many contiguous bytes follow.
    at: u64,
    left: u64,
}

impl Cursor {
    pub fn new(base: u64, layout: Option<Layout>, bases: Option<Arc<[u64]>>, skip: usize) -> Self {
        let steps = SmallVec::new();
        let mut cursor = Self { base, layout, bases, position: 0, index: 0, steps, shift: 0, at: 0, left: 0 };
        cursor.seek(skip as u64);
        cursor
    }

    fn seek(&mut self, position: u64) {
        self.position = position;
        let Some(Layout(layout)) = &self.layout else {
            return (self.at, self.left) = (self.base + position, u64::MAX);
        };
        let bytes = layout.pattern.bytes().expect("the layout's length did not overflow");
        let ((index, within), mut rest) = (layout.pattern.locate(position % bytes), position / bytes);
        (self.index, self.shift) = (index, 0);
        self.steps.clear();
        for axis in &layout.axes {
            self.steps.push(rest % axis.count);
            (self.shift, rest) = (self.shift + rest % axis.count * axis.stride, rest / axis.count);
        }
        let (offset, len) = layout.pattern.piece(index);
        (self.at, self.left) = (self.address(offset) + within, len - within);
    }

    #[inline]
    fn address(&self, offset: u64) -> u64 {
        let Some(bases) = &self.bases else { return self.base + self.shift + offset };
        let (part, offset) = split(self.shift + offset);
        bases[part] + offset
    }

    /// Moves on by at most `left` bytes. From the last piece it goes to the first.
    #[inline]
    fn advance(&mut self, len: u64) {
        (self.position, self.at, self.left) = (self.position + len, self.at + len, self.left - len);
        let (0, Some(Layout(layout))) = (self.left, &self.layout) else { return };
        self.index += 1;
        if self.index == layout.pattern.pieces() {
            self.index = 0;
            for (step, axis) in self.steps.iter_mut().zip(&layout.axes) {
                if *step + 1 < axis.count {
                    (*step, self.shift) = (*step + 1, self.shift + axis.stride);
                    break;
                }
                (self.shift, *step) = (self.shift - *step * axis.stride, 0);
            }
        }
        let (offset, len) = layout.pattern.piece(self.index);
        (self.at, self.left) = (self.address(offset), len);
    }

    /// The next `len` bytes as a kernel can find them, unless the pattern is a list.
    fn strided(&self, len: u64) -> Option<Strided<'_>> {
        let Some(Layout(layout)) = &self.layout else { return Some(Strided::contiguous(self.at, len)) };
        let Pattern::Even { offset, width, picks } = &layout.pattern else { return None };
        Some(Strided {
            start: self.base + offset,
            width: *width,
            picks: picks.as_ref().map(|picks| (picks.grid, &picks.indices[..])),
            axes: &layout.axes,
            bases: self.bases.as_deref().unwrap_or_default(),
            skip: self.position,
        })
    }
}

pub(crate) struct Pairs {
    src: Cursor,
    dst: Cursor,
    left: u64,
}

/// The copies that move `len` bytes from one cursor to the other. Both have that many left.
pub(crate) fn pair_up(src: Cursor, dst: Cursor, len: usize) -> Pairs {
    Pairs { src, dst, left: len as u64 }
}

impl Iterator for Pairs {
    type Item = Piece;

    #[inline]
    fn next(&mut self) -> Option<Piece> {
        (self.left > 0).then(|| {
            let (src, dst, len) = (self.src.at, self.dst.at, self.left.min(self.src.left).min(self.dst.left));
            self.src.advance(len);
            self.dst.advance(len);
            self.left -= len;
            Piece { src, dst, len }
        })
    }
}

impl Pieces for Pairs {
    fn skim(&mut self, table: &mut Vec<Piece>, room: usize, below: u64, longest: &mut u64) -> Option<Piece> {
        for piece in self {
            if piece.len >= below || table.len() + 1 >= room {
                return Some(piece);
            }
            *longest = piece.len.max(*longest);
            table.push(piece);
        }
        None
    }

    fn as_strided(&self) -> Option<StridedCopy<'_>> {
        Some(StridedCopy {
            src: self.src.strided(self.left)?,
            dst: self.dst.strided(self.left)?,
            len: self.left,
        })
    }

    fn pass(&mut self, len: u64) {
        self.left -= len;
        [&mut self.src, &mut self.dst].into_iter().for_each(|cursor| cursor.seek(cursor.position + len));
    }

    fn has_ended(&self) -> bool {
        self.left == 0
    }
}
