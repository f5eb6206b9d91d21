//! Questions about a pointer.

use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{In, Out, OutAny, handle_type, memory_type, rights};
use crate::context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::{Kind, Region};

/// `CUpointer_attribute`.
mod attribute {
    pub const CONTEXT: u32 = 1;
    pub const MEMORY_TYPE: u32 = 2;
    pub const DEVICE_POINTER: u32 = 3;
    pub const HOST_POINTER: u32 = 4;
    pub const SYNC_MEMOPS: u32 = 6;
    pub const BUFFER_ID: u32 = 7;
    pub const IS_MANAGED: u32 = 8;
    pub const DEVICE_ORDINAL: u32 = 9;
    pub const IS_LEGACY_IPC_CAPABLE: u32 = 10;
    pub const RANGE_START: u32 = 11;
    pub const RANGE_SIZE: u32 = 12;
    pub const MAPPED: u32 = 13;
    pub const ALLOWED_HANDLE_TYPES: u32 = 14;
    pub const IS_RDMA_CAPABLE: u32 = 15;
    pub const ACCESS_FLAGS: u32 = 16;
    pub const POOL: u32 = 17;
    pub const MAPPING_SIZE: u32 = 18;
    pub const MAPPING_START: u32 = 19;
    pub const BLOCK_ID: u32 = 20;
}
use attribute::*;

/// `CU_DEVICE_INVALID`, the ordinal of a pointer that the driver does not know.
const NO_DEVICE: i32 = -2;

/// The value, or `None` where this memory has none.
fn value_of(driver: &Driver, region: &Region, address: u64, which: u32) -> Option<u64> {
    // For a mapping, the range is the whole reservation.
    let range = || driver.space.reservation(address).unwrap_or((region.start, region.len));
    let owner = region.context();
    Some(match which {
        CONTEXT => owner.map_or(0, |context| context.handle as u64),
        MEMORY_TYPE => if region.is_host() { memory_type::HOST } else { memory_type::DEVICE }.into(),
        DEVICE_POINTER => address,
        HOST_POINTER => region.gpu().is_none().then_some(address)?,
        SYNC_MEMOPS => region.sync_memops.load(Relaxed).into(),
        BUFFER_ID | BLOCK_ID => region.buffer_id,
        IS_MANAGED => matches!(region.kind, Kind::Managed { .. }).into(),
        DEVICE_ORDINAL => {
            let home = region.gpu().and_then(|gpu| driver.ordinal_of(gpu));
            home.or(owner.map(|context| context.ordinal)).unwrap_or(0) as u64
        }
        IS_LEGACY_IPC_CAPABLE => matches!(region.kind, Kind::Plain { .. }).into(),
        RANGE_START => range().0,
        RANGE_SIZE => range().1,
        MAPPED => 1,
        ALLOWED_HANDLE_TYPES => match &region.kind {
            Kind::Mapped { physical, .. } => physical.properties.handle_types.into(),
            Kind::Pooled { block: Some(_), .. } => handle_type::POSIX_FD.into(),
            _ => handle_type::NONE.into(),
        },
        ACCESS_FLAGS => {
            context::current().map_or(rights::NONE, |context| region.kernel_rights(context)).into()
        }
        POOL => match &region.kind {
            Kind::Pooled { pool, .. } => pool.handle as u64,
            _ => 0,
        },
        MAPPING_SIZE => region.len,
        MAPPING_START => region.start,
        _ => 0,
    })
}

fn store(out: OutAny, which: u32, value: u64) -> Result {
    // SAFETY: each width is that of the attribute's type.
    unsafe {
        match which {
            MEMORY_TYPE | SYNC_MEMOPS | IS_MANAGED | DEVICE_ORDINAL | ACCESS_FLAGS => out.set(value as u32),
            // Documented only as booleans, so callers pass a `bool` or a zeroed int.
            IS_LEGACY_IPC_CAPABLE | MAPPED | IS_RDMA_CAPABLE => out.set(value as u8),
            CONTEXT | DEVICE_POINTER | HOST_POINTER | BUFFER_ID | RANGE_START | RANGE_SIZE => out.set(value),
            ALLOWED_HANDLE_TYPES | POOL | MAPPING_SIZE | MAPPING_START | BLOCK_ID => out.set(value),
            _ => Err(Error::INVALID_VALUE),
        }
    }
}

api! {
    fn cuPointerGetAttribute(out: OutAny, which: u32, address: u64) |driver| {
        let region = driver.space.find_unfreed(address).ok_or(Error::INVALID_VALUE)?;
        if which == DEVICE_POINTER {
            ensure(region.kernel_rights(driver.current()?) != rights::NONE, Error::INVALID_VALUE)?;
        }
        store(out, which, value_of(driver, &region, address, which).ok_or(Error::INVALID_VALUE)?)
    }

    fn cuPointerGetAttributes(count: u32, which: In<u32>, outs: In<OutAny>, address: u64) |driver| {
        let region = driver.space.find_unfreed(address);
        (0..count as usize).try_for_each(|index| {
            // SAFETY: `count` is the caller's length for both arrays.
            let (which, out) = unsafe { (which.at(index)?, outs.at(index)?) };
            let default = if which == DEVICE_ORDINAL { NO_DEVICE as u64 } else { 0 };
            let value = region.as_ref().and_then(|region| value_of(driver, region, address, which));
            store(out, which, value.unwrap_or(default))
        })
    }

    fn cuPointerSetAttribute(value: In<u8>, which: u32, address: u64) |driver| {
        ensure(which == SYNC_MEMOPS, Error::INVALID_VALUE)?;
        let region = driver.space.find_unfreed(address).ok_or(Error::INVALID_VALUE)?;
        ensure(!matches!(region.kind, Kind::Mapped { .. }), Error::NOT_SUPPORTED)?;
        region.sync_memops.store(value.get()? != 0, Relaxed);
        Ok(())
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, len: Out<u64>, address: u64) |driver| {
        driver.current()?;
        let region = driver.space.find_unfreed(address).ok_or(Error::NOT_FOUND)?;
        start.set_optional(region.start);
        len.set_optional(region.len);
        Ok(())
    }
}
