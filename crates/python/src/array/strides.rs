//! An array's shape and strides as a layout.

use gpulane::Layout;

use crate::error::{Result, invalid};

/// Elements in C order, as a run of bytes that is repeated along axes.
pub struct Strided {
    /// The address of the first element.
    first: u64,
    pub item_size: usize,
    run: usize,
    /// Each one's count and stride in bytes, the innermost first. None has a count of 1.
    axes: Vec<(usize, isize)>,
}

impl Strided {
    pub fn contiguous(first: u64, bytes: usize, item_size: usize) -> Self {
        Self { first, item_size, run: bytes, axes: Vec::new() }
    }

    /// `strides` counts units of `unit` bytes. Without them it is contiguous.
    pub fn new(
        first: u64,
        item_size: usize,
        shape: &[isize],
        strides: Option<&[isize]>,
        unit: usize,
    ) -> Result<Self> {
        let impossible =
            || invalid(format!("no array can have the shape {shape:?} and the strides {strides:?}"));
        let times = |bytes: usize, &count: &isize| bytes.checked_mul(count.try_into().ok()?);
        let bytes = shape.iter().try_fold(item_size, times).ok_or_else(impossible)?;
        let Some(strides) = strides.filter(|_| bytes > 0) else {
            return Ok(Self::contiguous(first, bytes, item_size));
        };
        if strides.len() != shape.len() {
            return Err(impossible());
        }
        let mut this = Self::contiguous(first, item_size, item_size);
        for (&count, stride) in shape.iter().zip(strides).rev().filter(|&(&count, _)| count > 1) {
            let stride =
                stride.checked_mul(unit as isize).filter(|stride| stride.checked_mul(count).is_some());
            match stride.ok_or_else(impossible)? {
                stride if this.axes.is_empty() && stride == this.run as isize => this.run *= count as usize,
                stride => this.axes.push((count as usize, stride)),
            }
        }
        Ok(this)
    }

    pub fn is_broadcast(&self) -> bool {
        self.axes.iter().any(|&(_, stride)| stride == 0)
    }

    /// Its lowest address, the bytes from there to its end, and its layout within those unless it is contiguous.
    pub fn bytes(&self) -> Result<(u64, usize, Option<Layout>)> {
        if self.axes.is_empty() {
            return Ok((self.first, self.run, None));
        }
        // A layout's strides only go forwards, so the axes up to the last that goes backwards become a list.
        let (listed, repeated) =
            self.axes.split_at(self.axes.iter().rposition(|axis| axis.1 < 0).map_or(0, |last| last + 1));
        let pieces: usize = listed.iter().map(|&(count, _)| count).product();
        if pieces > Layout::MAX_PIECES {
            let limit = Layout::MAX_PIECES;
            return Err(invalid(format!(
                "an array with a negative stride may have {limit} pieces, and this has {pieces}"
            )));
        }
        let offset_of = |piece: usize| {
            let along = |(rest, offset): (usize, usize), &(count, stride): &(usize, isize)| {
                let steps = if stride < 0 { count - 1 - rest % count } else { rest % count };
                (rest / count, offset.saturating_add(steps * stride.unsigned_abs()))
            };
            listed.iter().fold((piece, 0), along).1
        };
        let mut layout =
            Layout::pieces((0..pieces).map(offset_of).map(|start| start..start.saturating_add(self.run)))?;
        for &(count, stride) in repeated {
            layout = layout.repeated(count, stride as usize)?;
        }
        Ok((self.first.saturating_sub(offset_of(0) as u64), layout.extent(), Some(layout)))
    }
}
