//! Twins of the library's src/cuda/kernels.cu.
//!
//! Where the real kernel would skip work or never write its flag, the twin faults.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use bytemuck::AnyBitPattern;

use super::{Launch, Twin};
use crate::error::{Error, Result, ensure};

pub const TWINS: &[Twin] = &[
    Twin { name: "gpulane_copy", params: &[144], run: copy },
    Twin { name: "gpulane_copy_strided", params: &[size_of::<StridedCopy>()], run: copy_strided },
    Twin { name: "gpulane_atomics", params: &[8, 4, 8, 4], run: atomics },
];

/// The kernel's launch bound.
const LARGEST_BLOCK: u32 = 256;

/// Source, destination and length.
type Piece = [u64; 3];

/// The element of an array that starts at `base`.
fn element<T>(base: u64, index: u32) -> Result<u64> {
    base.checked_add(u64::from(index) * size_of::<T>() as u64).ok_or(Error::ILLEGAL_ADDRESS)
}

fn copy(launch: &Launch) -> Result {
    let bytes = launch.param_bytes(0);
    let [table, finished, flag]: [u64; 3] = bytemuck::pod_read_unaligned(&bytes[..24]);
    let [sequence, count, team_log2, release_value]: [u32; 4] = bytemuck::pod_read_unaligned(&bytes[24..40]);
    let release: u64 = bytemuck::pod_read_unaligned(&bytes[40..48]);
    let first: [Piece; 4] = bytemuck::pod_read_unaligned(&bytes[48..]);

    ensure(covers(launch, count, team_log2), Error::LAUNCH_FAILED)?;
    ensure(table != 0 || count as usize <= first.len(), Error::LAUNCH_FAILED)?;
    for index in 0..count {
        let [source, destination, len] =
            if table == 0 { first[index as usize] } else { launch.load(element::<Piece>(table, index)?)? };
        launch.copy(destination, source, len)?;
    }
    check_counter(launch, finished)?;
    if release != 0 {
        signal(launch, release, release_value)?;
    }
    signal(launch, flag, sequence)
}

/// Whether each piece gets a whole team of threads, in the dimensions that the kernel reads.
fn covers(launch: &Launch, count: u32, team_log2: u32) -> bool {
    let ([across, _, 1], [block, 1, 1]) = (launch.grid, launch.block) else { return false };
    let Some(team) = 1u32.checked_shl(team_log2) else { return false };
    let Some(threads) = across.checked_mul(block) else { return false };
    let blocks_have_pieces = (threads - block) / team < count;
    block <= LARGEST_BLOCK
        && team >= 4
        && block.is_multiple_of(team)
        && threads / team >= count
        && blocks_have_pieces
}

/// Blocks count themselves in this word. From any start but 0, the flag would come early.
fn check_counter(launch: &Launch, finished: u64) -> Result {
    ensure(launch.grid == [1, 1, 1] || launch.atomic_u32(finished)?.load(Acquire) == 0, Error::LAUNCH_FAILED)
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Side {
    start: u64,
    width: u64,
    skip: u64,
    has_bases: u64,
    bases: u64,
    indices: u64,
    picks: u64,
    columns: u64,
    stride: u64,
    pitch: u64,
    axes: [[u64; 2]; 4],
    first_bases: [u64; 128],
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct StridedCopy {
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

impl Side {
    fn address_of(&self, launch: &Launch, mut piece: u64) -> Result<u64> {
        let mut offset = self.start;
        if self.indices != 0 {
            let index = u64::from(launch.load::<u32>(self.indices.wrapping_add(piece % self.picks * 4))?);
            let row = index.checked_div(self.columns).unwrap_or(0);
            offset += (index - row * self.columns) * self.stride + row * self.pitch;
            piece /= self.picks;
        }
        for [count, stride] in self.axes {
            if piece != 0 {
                (offset, piece) = (offset + piece % count * stride, piece / count);
            }
        }
        ensure(piece == 0, Error::LAUNCH_FAILED)?;
        let base = match (self.has_bases, self.bases) {
            (0, _) => return Ok(offset),
            (_, 0) => *self.first_bases.get((offset >> 44) as usize).ok_or(Error::ILLEGAL_ADDRESS)?,
            (_, bases) => launch.load(bases + (offset >> 44) * 8)?,
        };
        Ok(base + offset % (1 << 44))
    }
}

fn copy_strided(launch: &Launch) -> Result {
    let copy @ StridedCopy { narrow, wide, cells, cells_per_piece, cells_per_block, .. } = launch.param(0);
    let is_covered =
        launch.grid == [cells.div_ceil(cells_per_block), 1, 1] && launch.block == [LARGEST_BLOCK, 1, 1];
    let fits = cells_per_block <= LARGEST_BLOCK && copy.team_log2 <= LARGEST_BLOCK.ilog2();
    ensure(is_covered && fits && narrow.width <= wide.width, Error::LAUNCH_FAILED)?;
    let mut copied = 0;
    for cell in 0..cells {
        let piece = copy.first_piece + u64::from(cell / cells_per_piece);
        let start = piece * narrow.width;
        let from = start + u64::from(cell % cells_per_piece) * copy.cell_bytes;
        let end = (from + copy.cell_bytes).min(start + narrow.width).min(narrow.skip + copy.len);
        let mut from = from.max(narrow.skip);
        while from < end {
            let position = from - narrow.skip + wide.skip;
            let (within, here) = (position % wide.width, narrow.address_of(launch, piece)? + (from - start));
            let (there, len) = (
                wide.address_of(launch, position / wide.width)? + within,
                (end - from).min(wide.width - within),
            );
            if copy.narrow_is_src != 0 {
                launch.copy(there, here, len)
            } else {
                launch.copy(here, there, len)
            }?;
            (from, copied) = (from + len, copied + len);
        }
    }
    ensure(copied == copy.len, Error::LAUNCH_FAILED)?;
    check_counter(launch, copy.finished)?;
    signal(launch, copy.flag, copy.sequence)
}

/// Applies an operation of the kernel's list to a word of either width, and gives the earlier value.
macro_rules! apply {
    ($word:expr, $operation:expr, $value:expr, $compare:expr) => {{
        let word = $word;
        match $operation {
            0 => word.fetch_add($value, SeqCst),
            1 => word.fetch_and($value, SeqCst),
            2 => word.fetch_or($value, SeqCst),
            3 => word.fetch_xor($value, SeqCst),
            4 => word.swap($value, SeqCst),
            5 => word.compare_exchange($compare, $value, SeqCst, SeqCst).unwrap_or_else(|found| found),
            _ => return Err(Error::LAUNCH_FAILED),
        }
    }};
}

fn atomics(launch: &Launch) -> Result {
    // Each further thread would apply the list again.
    ensure(launch.threads() == 1, Error::LAUNCH_FAILED)?;
    for index in 0..launch.param(1) {
        let entry = element::<[u64; 4]>(launch.param(0), index)?;
        let [address, value, compare, rest]: [u64; 4] = launch.load(entry)?;
        let [operation, bytes]: [u32; 2] = bytemuck::cast(rest);
        let earlier: u64 = match bytes {
            4 => apply!(launch.atomic_u32(address)?, operation, value as u32, compare as u32).into(),
            8 => apply!(launch.atomic_u64(address)?, operation, value, compare),
            _ => return Err(Error::LAUNCH_FAILED),
        };
        launch.store(entry + 8, earlier)?;
    }
    signal(launch, launch.param(2), launch.param(3))
}

/// Comes last: whoever sees the sequence number sees all that the kernel wrote.
fn signal(launch: &Launch, flag: u64, sequence: u32) -> Result {
    launch.atomic_u32(flag)?.store(sequence, Release);
    Ok(())
}
