//! Copies between strided memory, whose pieces the kernel finds by itself: the CPU lists none of them.
//!
//! The kernel's unit of work is a *cell*: a piece of the side whose pieces are narrower, or a share of one if it is
//! long. A cell then meets at most two pieces of the other side.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::device::Device;
use super::driver::CudaError;
use super::kernels::{BLOCK, BYTES_PER_THREAD, Kernels};
use super::queue::{Queue, TABLE_BYTES};

/// With several bases, an offset has the number of its base from this bit on.
pub(crate) const PART_BITS: u32 = 44;
/// They take an eighth of their side's share of a launch's table.
pub(crate) const MAX_BASES: usize = 2048;
/// This many go with the kernel's parameters. The kernel has to read a longer list over PCIe.
const INLINE_BASES: usize = 128;
const MAX_AXES: usize = 4;
/// Fewer pieces are listed in less time than a launch of their own takes.
const FEWEST_PIECES: u64 = 512;
/// A block copies this much with one load for each of its threads' four words.
const LONGEST_CELL: u64 = BLOCK * BYTES_PER_THREAD;
/// It keeps the numbers of cells and blocks within 32 bits.
const MAX_CELLS: u64 = 1 << 30;
/// Enough to keep an H200's memory busy. More are slower, as each reads its indices over PCIe.
const FEW_BLOCKS: u64 = 512;
/// Their indices fill one such read. A block takes no more, so that some blocks copy while others wait for theirs.
const MANY_CELLS: u64 = 32;

/// A repetition: `count` times, `stride` bytes apart.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub(crate) struct Axis {
    pub count: u64,
    pub stride: u64,
}

/// Places that are numbered row by row. With 0 `columns` they are all in one row.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub(crate) struct Grid {
    pub columns: u64,
    pub stride: u64,
    pub pitch: u64,
}

impl Grid {
    pub fn line(stride: u64) -> Self {
        Self { stride, ..Self::default() }
    }

    #[inline]
    pub fn offset(&self, index: u32) -> u64 {
        let row = u64::from(index).checked_div(self.columns).unwrap_or(0);
        (u64::from(index) - row * self.columns) * self.stride + row * self.pitch
    }

    /// The most steps along a row and down the rows that lead to a place up to `index`, each with its size.
    pub fn steps_to(&self, index: u32) -> [(u64, u64); 2] {
        let (index, last_column) = (u64::from(index), self.columns.wrapping_sub(1));
        [(index.min(last_column), self.stride), (index.checked_div(self.columns).unwrap_or(0), self.pitch)]
    }
}

/// One side of a copy: pieces of `width` bytes, picked from a grid and repeated along the axes.
pub(crate) struct Strided<'a> {
    /// The address of the grid, or its offset if there are `bases`.
    pub start: u64,
    pub width: u64,
    pub picks: Option<(Grid, &'a [u32])>,
    pub axes: &'a [Axis],
    pub bases: &'a [u64],
    /// The bytes of its pieces that come before the copy.
    pub skip: u64,
}

pub(crate) struct StridedCopy<'a> {
    pub src: Strided<'a>,
    pub dst: Strided<'a>,
    pub len: u64,
}

/// The kernel's `Side`.
#[repr(C)]
#[derive(FromBytes)]
struct Side {
    start: u64,
    width: u64,
    skip: u64,
    has_bases: u64,
    bases: u64,
    indices: u64,
    picks: u64,
    grid: Grid,
    axes: [Axis; MAX_AXES],
    first_bases: [u64; INLINE_BASES],
}

/// The kernel's `StridedCopy`.
#[repr(C)]
struct StridedParameters {
    narrow: Side,
    wide: Side,
    len: u64,
    first_piece: u64,
    cell_bytes: u64,
    finished: u64,
    flag: u64,
    sequence: u32,
    narrow_is_src: u32,
    cells: u32,
    cells_per_piece: u32,
    cells_per_block: u32,
    team_log2: u32,
}

impl Strided<'_> {
    pub fn contiguous(start: u64, len: u64) -> Self {
        Self { start, width: len.max(1), picks: None, axes: &[], bases: &[], skip: 0 }
    }

    /// Writes its bases and indices to the half of a table at `table`. If there is no room for all the indices that
    /// `len` bytes need, it lowers `len`.
    ///
    /// # Safety
    /// Nothing else uses that half.
    unsafe fn write(&self, table: u64, len: &mut u64) -> Side {
        let Self { start, width, skip, .. } = *self;
        let has_bases = (!self.bases.is_empty()).into();
        let mut side = Side { start, width, skip, has_bases, picks: 1, ..Side::new_zeroed() };
        side.axes[..self.axes.len()].copy_from_slice(self.axes);
        assert!(self.bases.len() <= MAX_BASES, "no span has more parts");
        let mut used = 0;
        match side.first_bases.get_mut(..self.bases.len()) {
            Some(inline) => inline.copy_from_slice(self.bases),
            None => {
                // SAFETY: the bases take less than the half.
                unsafe {
                    (table as *mut u64).copy_from_nonoverlapping(self.bases.as_ptr(), self.bases.len())
                };
                (side.bases, used) = (table, size_of_val(self.bases));
            }
        }
        let Some((grid, indices)) = self.picks else { return side };
        let (to, room) = (table + used as u64, TABLE_BYTES / 2 - used);
        let (first, room) = ((skip / width) as usize % indices.len(), room / size_of::<u32>());
        let needed = (skip % width + *len).div_ceil(width) as usize;
        let window = match indices.len() - first {
            rest if needed > rest && indices.len() <= room => 0..indices.len(),
            rest => {
                let count = needed.min(rest).min(room);
                *len = (count as u64 * width - skip % width).min(*len);
                first..first + count
            }
        };
        // The kernel reads only the indices of the window.
        side.indices = to.wrapping_sub((window.start * size_of::<u32>()) as u64);
        // SAFETY: the window fits in the rest of the half.
        unsafe { (to as *mut u32).copy_from_nonoverlapping(indices[window.clone()].as_ptr(), window.len()) };
        Side { picks: indices.len() as u64, grid, ..side }
    }
}

impl StridedCopy<'_> {
    /// Whether it is worth a launch of its own. Pieces of `below` bytes or more are better left to the driver.
    pub(super) fn suits_kernel(&self, below: u64) -> bool {
        let width = self.src.width.min(self.dst.width);
        width < below.min(MAX_CELLS)
            && self.len / width >= FEWEST_PIECES
            && self.src.axes.len().max(self.dst.axes.len()) <= MAX_AXES
    }

    /// Launches it, or as much of it as one table has the indices for, and returns how many bytes that is.
    ///
    /// # Safety
    /// `device` is current, and reaches every piece until the launch has ended. No launch uses the queue's next table.
    pub(super) unsafe fn launch(&self, device: &Device, queue: &mut Queue) -> Result<u64, CudaError> {
        let narrow_is_src = self.src.width <= self.dst.width;
        let (narrow, wide) = if narrow_is_src { (&self.src, &self.dst) } else { (&self.dst, &self.src) };
        let cells_per_piece = narrow.width.div_ceil(LONGEST_CELL);
        let cell_bytes = narrow.width.div_ceil(cells_per_piece).next_multiple_of(16);
        let mut len = self.len.min(MAX_CELLS / cells_per_piece * narrow.width);
        let (kernels, table, signal) = (Kernels::of(device)?, queue.table(device)?, queue.signal());
        // SAFETY: the caller vouches for the table.
        let (narrow, wide) =
            unsafe { (narrow.write(table, &mut len), wide.write(table + TABLE_BYTES as u64 / 2, &mut len)) };
        let cells = (narrow.skip % narrow.width + len).div_ceil(narrow.width) * cells_per_piece;
        let (team, cells_per_block) = shape(cells, cell_bytes);
        let parameters = StridedParameters {
            first_piece: narrow.skip / narrow.width,
            narrow,
            wide,
            len,
            cell_bytes,
            finished: signal.counter,
            flag: signal.flag,
            sequence: signal.sequence,
            narrow_is_src: narrow_is_src.into(),
            cells: cells as u32,
            cells_per_piece: cells_per_piece as u32,
            cells_per_block: cells_per_block as u32,
            team_log2: team.ilog2(),
        };
        // SAFETY: the caller vouches for the pieces, and the table is never freed.
        unsafe {
            kernels.copy_strided(device, parameters, cells.div_ceil(cells_per_block) as u32, signal.stream)
        }?;
        Ok(len)
    }
}

/// Chooses how many threads copy a cell together, and how many cells a block takes.
fn shape(cells: u64, cell_bytes: u64) -> (u64, u64) {
    let team = cell_bytes.div_ceil(BYTES_PER_THREAD).next_power_of_two();
    (team, cells.div_ceil(FEW_BLOCKS).min(MANY_CELLS).next_multiple_of(BLOCK / team))
}
