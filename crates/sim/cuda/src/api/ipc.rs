//! Legacy IPC handles for memory.

use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use crate::abi::{Opaque, Out};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::ledger::Purpose;
use crate::memory::{Kind, Region};

/// `CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS`.
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// Makes finding an import and changing its count one step.
static IMPORTS: Mutex<()> = Mutex::new(());

fn open(driver: &Driver, ticket: Opaque, flags: u32) -> Result<u64> {
    let context = driver.current()?;
    ensure(flags <= LAZY_ENABLE_PEER_ACCESS, Error::INVALID_VALUE)?;
    let (block, [len, ..]) = driver.ledger.redeem(ticket, Purpose::Plain)?;
    ensure((1..=block.size()).contains(&len), Error::INVALID_VALUE)?;
    ensure(!block.was_made_here(), Error::INVALID_CONTEXT)?;
    ensure(driver.device(context.ordinal)?.reaches(block.gpu()), Error::PEER_ACCESS_UNSUPPORTED)?;
    ensure(block.gpu() == context.gpu || flags == LAZY_ENABLE_PEER_ACCESS, Error::INVALID_VALUE)?;

    let _imports = IMPORTS.lock();
    let is_same = |region: &Region| match &region.kind {
        Kind::Opened { context: opener, block: open, .. } => {
            *opener == context && open.serial() == block.serial()
        }
        _ => false,
    };
    for region in driver.space.select(is_same) {
        // An import whose count has reached zero is being closed.
        if let Kind::Opened { opens, .. } = &region.kind
            && opens.load(SeqCst) > 0
        {
            opens.fetch_add(1, SeqCst);
            return Ok(region.start);
        }
    }
    Ok(driver.space.add_device(len, block.map()?, Kind::Opened { context, block, opens: 1.into() })?.start)
}

api! {
    fn cuIpcGetMemHandle(ticket: Out<Opaque>, address: u64) |driver| {
        driver.current()?;
        let region = driver.space.find(address).ok_or(Error::INVALID_VALUE)?;
        let Kind::Plain { block, .. } = &region.kind else { return Err(Error::INVALID_VALUE) };
        ticket.set(block.ticket([region.len, 0, 0])?)
    }

    fn cuIpcOpenMemHandle(address: Out<u64>, ticket: Opaque, flags: u32) |driver| {
        address.set_with(|| open(driver, ticket, flags))
    }

    fn cuIpcOpenMemHandle_v2(address: Out<u64>, ticket: Opaque, flags: u32) |driver| {
        address.set_with(|| open(driver, ticket, flags))
    }

    fn cuIpcCloseMemHandle(address: u64) |driver| {
        let (current, region) = (driver.current()?, driver.space.at(address)?);
        let Kind::Opened { context, opens, .. } = &region.kind else { return Err(Error::INVALID_VALUE) };
        ensure(*context == current, Error::INVALID_CONTEXT)?;
        let imports = IMPORTS.lock();
        let left = opens.load(SeqCst).checked_sub(1).ok_or(Error::INVALID_VALUE)?;
        opens.store(left, SeqCst);
        drop(imports);
        if left == 0 {
            context.stop_and_drain();
            driver.space.remove(&region);
        }
        context.check()
    }
}
