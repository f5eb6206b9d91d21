//! Twins of the library's src/cuda/kernels.cu.
//!
//! Where the real kernel would skip work or never write its flag, the twin faults.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::{Launch, Twin};
use crate::error::{Error, Result, ensure};

pub const TWINS: &[Twin] = &[
    Twin { name: "gpulane_copy", params: &[144], run: copy },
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
    if launch.grid != [1, 1, 1] {
        // Blocks count themselves here. From any other start, the flag would come early.
        ensure(launch.atomic_u32(finished)?.load(Acquire) == 0, Error::LAUNCH_FAILED)?;
    }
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
