//! What the allocation hooks do: pass the call on, count it against the limit, or serve it from
//! managed memory. In each, `real` makes the call that the program made.

mod block;
mod ledger;
mod managed;
pub(crate) mod notices;
pub(crate) mod physical;
pub(crate) mod pools;

use std::ffi::c_uint;
use std::mem::MaybeUninit;

use self::block::Block;
use self::ledger::ledger;
pub(crate) use self::managed::Order;
use crate::driver::{
    Error, Out, Result, Stream, cuCtxGetCurrent, cuStreamIsCapturing, despite_captures, get,
};
use crate::log::{debug, report};
use crate::settings::settings;

/// The alignment of the driver's own allocations and rows, on every GPU since Fermi.
const ALIGNMENT: usize = 512;

fn is_tracking() -> bool {
    settings().managed || settings().memory_limit.is_some()
}

fn is_capturing(stream: Option<Stream>) -> Result<bool> {
    stream.map_or(Ok(false), |stream| Ok(get(|status| cuStreamIsCapturing(stream, status))? != 0))
}

/// Allocates device memory, in stream order if there is an `order`.
pub(crate) fn allocate(
    out: Out<u64>,
    bytes: usize,
    order: Option<Order>,
    real: impl FnOnce(Out<u64>) -> Result,
) -> Result {
    if !is_tracking() || bytes == 0 || order.and_then(|order| order.pool).is_some_and(pools::is_on_host) {
        return real(out);
    }
    if is_capturing(order.map(|order| order.stream))? {
        // The call becomes a node of the graph, which allocates at each launch.
        debug(format_args!("{bytes} bytes are left to a graph: not managed, and not counted"));
        notices::graph_memory();
        return real(out);
    }
    if !settings().managed {
        return count(out, bytes, real);
    }
    let out = out.ok_or(Error::INVALID_VALUE)?;
    let bytes = bytes.checked_next_multiple_of(ALIGNMENT).ok_or(Error::OUT_OF_MEMORY)?;
    out.write(match order {
        Some(_) => despite_captures(|| managed::allocate(bytes, order))?,
        None => managed::allocate(bytes, None)?,
    });
    Ok(())
}

pub(crate) fn allocate_pitched(
    out: Out<u64>,
    pitch: Out<usize>,
    (width, height, element): (usize, usize, c_uint),
    real: impl FnOnce(Out<u64>, Out<usize>) -> Result,
) -> Result {
    let row = width.checked_next_multiple_of(ALIGNMENT);
    let bytes = row.and_then(|row| row.checked_mul(height)).filter(|_| matches!(element, 4 | 8 | 16));
    match (row.zip(bytes), pitch) {
        (Some((row, bytes)), Some(pitch)) => {
            pitch.write(row);
            allocate(out, bytes, None, |out| real(out, Some(pitch)))
        }
        // The driver has the right error for these.
        (_, pitch) => real(out, pitch),
    }
}

/// Lets the driver allocate, if that stays within the limit.
pub(crate) fn count(out: Out<u64>, bytes: usize, real: impl FnOnce(Out<u64>) -> Result) -> Result {
    if settings().memory_limit.is_none() || bytes == 0 {
        return real(out);
    }
    let out = out.ok_or(Error::INVALID_VALUE)?;
    let allocate = || {
        let mut address = MaybeUninit::new(0);
        real(Some(&mut address))?;
        // SAFETY: it was initialised above.
        Ok(Block::new(unsafe { address.assume_init() }, bytes, None))
    };
    out.write(ledger::admit(bytes, allocate)?);
    Ok(())
}

/// Frees memory, in the order of `stream` if there is one.
pub(crate) fn free(address: u64, stream: Option<Stream>, real: impl FnOnce() -> Result) -> Result {
    if !is_tracking() {
        return real();
    }
    let Some(mut block) = ledger().take_used(address)? else { return real() };
    let freed = match block.context {
        None => real(),
        Some(context) => match is_capturing(stream) {
            Ok(false) => despite_captures(|| block.mark_freed(context, stream)),
            Ok(true) => {
                // The driver refuses this for its own pools too.
                report(format_args!("a graph cannot free {address:#x}, which was allocated outside it"));
                Err(Error::INVALID_VALUE)
            }
            Err(error) => Err(error),
        },
    };
    ledger().settle(block, freed.is_ok());
    freed
}

/// Gives the blocks that are kept for reuse back to the driver, until at most `keep` bytes are left. Blocks that queued
/// work may still use stay.
pub(crate) fn trim(keep: usize) {
    despite_captures(|| {
        let finished = ledger().evict(keep, Block::is_finished);
        finished.into_iter().for_each(Block::release);
    });
}

/// Makes the driver's figures show the limit, and the memory that was made managed.
pub(crate) fn adjust_info(free: Option<&mut usize>, total: Option<&mut usize>) {
    let Some(limit) = settings().memory_limit.map(|limit| limit as usize) else {
        if let (true, Some(free), Some(total)) = (settings().managed, free, total) {
            // The driver counts only the pages that are on the card, and PyTorch asserts that what it
            // has allocated and what is free do not add up to more than the total.
            let managed = get(cuCtxGetCurrent).map_or(0, |context| ledger().bytes_managed_in(context));
            *free = total.saturating_sub(managed).min(*free);
        }
        return;
    };
    // Only managed memory can exceed the card.
    let cap =
        |driver: &mut usize, ours: usize| *driver = if settings().managed { ours } else { ours.min(*driver) };
    if let Some(free) = free {
        cap(free, limit.saturating_sub(ledger().bytes_in_use()));
    }
    if let Some(total) = total {
        cap(total, limit);
    }
}
