//! Serves allocations from managed memory, reusing freed blocks as a stream-ordered pool does.

use super::block::Block;
use super::ledger::{admit, ledger};
use super::pools::Share;
use crate::driver::{self, Context, Error, Pool, Result, Stream, get, in_context};
use crate::log::debug;

/// The stream and pool of a stream-ordered allocation.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub stream: Stream,
    /// `None` for the current pool of the stream's device.
    pub pool: Option<Pool>,
}

pub(super) fn allocate(bytes: usize, order: Option<Order>) -> Result<u64> {
    let stream = order.map(|order| order.stream);
    let context = match stream {
        Some(stream) => get(|context| driver::cuStreamGetCtx(stream, context))?,
        None => get(driver::cuCtxGetCurrent)?,
    };
    if context == 0 {
        return Err(Error::INVALID_CONTEXT);
    }
    let pool = order.map(|order| order.pool.map_or_else(|| current_pool(context), Ok)).transpose()?;
    let in_pool = |mut block: Block| {
        block.share = pool.map(|pool| Share::new(pool, bytes));
        block
    };
    let Some(block) = reuse(context, bytes, stream) else {
        return admit(bytes, || create(context, bytes).map(in_pool));
    };
    if let Some(Err(error)) = stream.map(|stream| block.make_wait(stream)) {
        ledger().settle(block, true);
        return Err(error);
    }
    Ok(ledger().add_used(in_pool(block)))
}

fn current_pool(context: Context) -> Result<Pool> {
    let device = in_context(context, || get(driver::cuCtxGetDevice))?;
    get(|pool| driver::cuDeviceGetMemPool(pool, device))
}

fn reuse(context: Context, bytes: usize, stream: Option<Stream>) -> Option<Block> {
    let mut ledger = ledger();
    let needs_no_wait =
        |block: &Block| stream.is_some_and(|stream| block.was_freed_in(stream)) || block.is_finished();
    ledger.reuse(context, bytes, needs_no_wait).or_else(|| {
        // Making one stream wait for another is the last resort, but better than stalling the host to evict.
        (stream.is_some() && ledger.is_full_with(bytes)).then(|| ledger.reuse(context, bytes, |_| true))?
    })
}

fn create(context: Context, bytes: usize) -> Result<Block> {
    const ATTACH_GLOBAL: u32 = 1;
    let attempt =
        || in_context(context, || get(|address| driver::cuMemAllocManaged(address, bytes, ATTACH_GLOBAL)));
    let address = match attempt() {
        Err(Error::OUT_OF_MEMORY) => {
            let kept = ledger().evict(0, |_| true);
            kept.into_iter().for_each(Block::release);
            attempt()
        }
        other => other,
    }?;
    debug(format_args!("allocated {bytes} managed bytes at {address:#x}"));
    Ok(Block::new(address, bytes, Some(context)))
}
