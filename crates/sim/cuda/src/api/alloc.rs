//! Plain and managed memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{Handle, Location, Out};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::ledger::Purpose;
use crate::memory::{Kind, Mapping, Region};

/// What `cuMemAllocPitch` rounds a row up to.
const PITCH_ALIGNMENT: u64 = 512;

fn allocate(driver: &Driver, len: u64) -> Result<u64> {
    let context = driver.current()?;
    ensure(len > 0, Error::INVALID_VALUE)?;
    context.wait_for_copies();
    let block = driver.ledger.allocate(Purpose::Plain, context.gpu, len)?;
    let region = driver.space.add_device(len, block.map()?, Kind::Plain { context, block })?;
    region.scribble_as_new();
    Ok(region.start)
}

/// Takes on the freeing of the allocation that starts here, so that a second free fails.
pub fn claim(driver: &Driver, address: u64, accepts: fn(&Kind) -> bool) -> Result<Arc<Region>> {
    let region = driver.space.at(address)?;
    ensure(accepts(&region.kind) && !region.freed.swap(true, SeqCst), Error::INVALID_VALUE)?;
    Ok(region)
}

/// Hints about managed memory change nothing here, since all of it is in host memory.
fn check_managed(driver: &Driver, address: u64, len: u64) -> Result {
    let span = driver.space.span(address, len, |region| matches!(region.kind, Kind::Managed { .. }));
    span.map(drop).ok_or(Error::INVALID_VALUE)
}

api! {
    fn cuMemAlloc_v2(address: Out<u64>, len: u64) |driver| {
        address.set_with(|| allocate(driver, len))
    }

    fn cuMemAllocPitch_v2(
        address: Out<u64>, pitch: Out<u64>, width: u64, height: u64, element: u32,
    ) |driver| {
        ensure(matches!(element, 4 | 8 | 16), Error::INVALID_VALUE)?;
        let row = width.checked_next_multiple_of(PITCH_ALIGNMENT).ok_or(Error::OUT_OF_MEMORY)?;
        pitch.set(row)?;
        address.set_with(|| allocate(driver, row.checked_mul(height).ok_or(Error::OUT_OF_MEMORY)?))
    }

    fn cuMemAllocManaged(address: Out<u64>, len: u64, flags: u32) |driver| {
        let context = driver.current()?;
        ensure(len > 0 && matches!(flags, 1 | 2), Error::INVALID_VALUE)?;
        let storage = Mapping::private(len)?;
        let start = storage.address();
        address.set(start)?;
        driver.space.add_host(start, len, Some(storage), Kind::Managed { context })
    }

    fn cuMemFree_v2(address: u64) |driver| {
        let current = driver.current()?;
        if address == 0 {
            return Ok(());
        }
        let freeable =
            |kind: &Kind| matches!(kind, Kind::Plain { .. } | Kind::Managed { .. } | Kind::Pooled { .. });
        let region = claim(driver, address, freeable)?;
        // For memory from a pool, the caller must have waited already.
        if let Some(owner) = region.context() {
            owner.stop_and_drain();
            current.stop_and_drain();
        }
        driver.space.remove(&region);
        current.check()
    }

    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) |driver| {
        let device = driver.device(driver.current()?.ordinal)?;
        free.set_optional(driver.ledger.free_bytes(device.gpu)?);
        total.set_optional(device.description.memory_bytes);
        Ok(())
    }

    fn cuMemAdvise(address: u64, len: u64, _advice: u32, _device: i32) |driver| {
        check_managed(driver, address, len)
    }

    fn cuMemAdvise_v2(address: u64, len: u64, _advice: u32, _location: Location) |driver| {
        check_managed(driver, address, len)
    }

    fn cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz(
        address: u64, len: u64, _device: i32, stream: Handle,
    ) |driver| {
        driver.stream(stream).and_then(|_| check_managed(driver, address, len))
    }

    fn cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz(
        address: u64, len: u64, _location: Location, _flags: u32, stream: Handle,
    ) |driver| {
        driver.stream(stream).and_then(|_| check_managed(driver, address, len))
    }

    fn cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz(
        stream: Handle, address: u64, len: u64, _flags: u32,
    ) |driver| {
        driver.stream(stream).and_then(|_| check_managed(driver, address, len))
    }

    // The first ABI, with 32-bit addresses. It is still exported, and refuses today's contexts.

    fn cuMemAlloc(_address: Out<u32>, _len: u32) |_driver| {
        Err(Error::INVALID_CONTEXT)
    }

    fn cuMemFree(_address: u32) |_driver| {
        Err(Error::INVALID_CONTEXT)
    }

    fn cuMemGetInfo(_free: Out<u32>, _total: Out<u32>) |_driver| {
        Err(Error::INVALID_CONTEXT)
    }
}
