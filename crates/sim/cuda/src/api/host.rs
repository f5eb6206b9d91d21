//! Pinned and registered host memory.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::mm::{MsyncFlags, msync};

use super::alloc::claim;
use crate::abi::Out;
use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::{Kind, Mapping, Region};

/// How much this process may pin; a test lowers it.
pub static PINNED_LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);
/// `CU_MEMHOSTALLOC_DEVICEMAP`, which unified addressing implies.
const DEVICE_MAP: u32 = 2;

fn page_size() -> u64 {
    // SAFETY: sysconf takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

pub fn pinned_bytes(driver: &Driver) -> u64 {
    driver.space.select(Region::is_host).iter().map(|region| region.len).sum()
}

fn check_limit(driver: &Driver, len: u64) -> Result {
    let limit = PINNED_LIMIT.load(SeqCst);
    ensure(limit == u64::MAX || pinned_bytes(driver).saturating_add(len) <= limit, Error::OUT_OF_MEMORY)
}

fn allocate(driver: &Driver, address: Out<u64>, len: u64, flags: u32) -> Result {
    let context = driver.current()?;
    ensure(flags < 8, Error::INVALID_VALUE)?;
    if len == 0 {
        return address.set(0);
    }
    context.wait_for_copies();
    check_limit(driver, len)?;
    let storage = Mapping::private(len)?;
    let start = storage.address();
    address.set(start)?;
    driver.space.add_host(start, len, Some(storage), Kind::Pinned { context, flags })
}

fn release(driver: &Driver, address: u64, accepts: fn(&Kind) -> bool, unknown: Error) -> Result {
    let context = driver.current()?;
    let region = claim(driver, address, accepts).map_err(|_| unknown)?;
    driver.contexts.all().into_iter().for_each(Context::stop_and_drain);
    driver.space.remove(&region);
    context.check()
}

api! {
    fn cuMemHostAlloc(address: Out<u64>, len: u64, flags: u32) |driver| {
        allocate(driver, address, len, flags)
    }

    fn cuMemAllocHost_v2(address: Out<u64>, len: u64) |driver| {
        allocate(driver, address, len, 0)
    }

    fn cuMemFreeHost(address: u64) |driver| {
        if address == 0 {
            return Ok(());
        }
        release(driver, address, |kind| matches!(kind, Kind::Pinned { .. }), Error::INVALID_VALUE)
    }

    fn cuMemHostRegister_v2(address: u64, len: u64, flags: u32) |driver| {
        let context = driver.current()?;
        context.wait_for_copies();
        let end = address.checked_add(len).ok_or(Error::INVALID_VALUE)?;
        ensure(len > 0 && flags < 16 && !driver.space.is_device_address(address), Error::INVALID_VALUE)?;
        let page = address - address % page_size();
        // SAFETY: an asynchronous msync changes nothing; it fails if part of the range is not mapped.
        unsafe { msync(page as *mut _, (end - page) as usize, MsyncFlags::ASYNC) }
            .map_err(|_| Error::INVALID_VALUE)?;
        check_limit(driver, len)?;
        driver.space.add_host(address, len, None, Kind::Registered { context, flags })
    }

    fn cuMemHostUnregister(address: u64) |driver| {
        release(
            driver,
            address,
            |kind| matches!(kind, Kind::Registered { .. }),
            Error::HOST_MEMORY_NOT_REGISTERED,
        )
    }

    fn cuMemHostGetDevicePointer_v2(device: Out<u64>, host: u64, flags: u32) |driver| {
        driver.current()?;
        let span = driver.space.span(host, 1, Region::is_host).filter(|_| flags == 0).ok_or(Error::INVALID_VALUE)?;
        // The other address of write-combined memory is not modelled: it only differs.
        device.set(host | u64::from(span.region.is_write_combined()) << 62)
    }

    fn cuMemHostGetFlags(out: Out<u32>, host: u64) |driver| {
        driver.current()?;
        match driver.space.find(host).ok_or(Error::INVALID_VALUE)?.kind {
            Kind::Pinned { flags, .. } | Kind::Registered { flags, .. } => out.set(flags | DEVICE_MAP),
            _ => Err(Error::INVALID_VALUE),
        }
    }
}
