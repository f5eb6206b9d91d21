//! Virtual memory management.

use std::os::fd::IntoRawFd;
use std::sync::Arc;

use crate::abi::{AccessDescription, AllocationProperties, Handle, In, Location, Out, handle_type};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::handles;
use crate::ledger::{Block, Purpose};
use crate::memory::{GRANULE, Kind, Physical, Rights};

fn check_size(len: u64) -> Result {
    ensure(len > 0 && len.is_multiple_of(GRANULE), Error::INVALID_VALUE)
}

fn add(driver: &Driver, block: Block, properties: AllocationProperties, imported: bool) -> Handle {
    let physical = Physical { handle: handles::fresh(), block, properties, imported, references: 1.into() };
    driver.physical.insert(physical.handle, Arc::new(physical))
}

fn physical(driver: &Driver, handle: Handle) -> Result<Arc<Physical>> {
    driver.physical.get(handle).map_err(|_| Error::INVALID_VALUE)
}

fn with_mapping<T>(
    driver: &Driver,
    address: u64,
    visit: impl FnOnce(&Arc<Physical>, &Rights) -> T,
) -> Result<T> {
    match &driver.space.find(address).ok_or(Error::INVALID_VALUE)?.kind {
        Kind::Mapped { physical, rights } => Ok(visit(physical, rights)),
        _ => Err(Error::INVALID_VALUE),
    }
}

api! {
    fn cuMemGetAllocationGranularity(
        out: Out<u64>, properties: In<AllocationProperties>, _option: u32,
    ) |driver| {
        driver.device_at(properties.get()?.location)?;
        out.set(GRANULE)
    }

    fn cuMemCreate(out: Out<Handle>, len: u64, properties: In<AllocationProperties>, flags: u64) |driver| {
        let properties = properties.get()?;
        check_size(len).and(ensure(flags == 0, Error::INVALID_VALUE)).and(properties.exportable())?;
        let block =
            driver.ledger.allocate(Purpose::Physical, driver.device_at(properties.location)?.gpu, len)?;
        out.set_with(|| Ok(add(driver, block, properties, false)))
    }

    fn cuMemRelease(handle: Handle) |driver| {
        let physical = physical(driver, handle)?;
        let mut references = physical.references.lock();
        *references = references.checked_sub(1).ok_or(Error::INVALID_VALUE)?;
        if *references == 0 {
            driver.physical.remove(handle)?;
        }
        Ok(())
    }

    fn cuMemRetainAllocationHandle(out: Out<Handle>, address: u64) |driver| {
        out.set_with(|| {
            with_mapping(driver, address, |physical, _| {
                let mut references = physical.references.lock();
                *references += 1;
                driver.physical.insert(physical.handle, physical.clone())
            })
        })
    }

    fn cuMemGetAllocationPropertiesFromHandle(out: Out<AllocationProperties>, handle: Handle) |driver| {
        out.set(physical(driver, handle)?.properties)
    }

    fn cuMemAddressReserve(address: Out<u64>, len: u64, alignment: u64, hint: u64, flags: u64) |driver| {
        check_size(len)?;
        ensure(flags == 0 && (alignment == 0 || alignment.is_power_of_two()), Error::INVALID_VALUE)?;
        address.set_with(|| driver.space.reserve(len, alignment.max(GRANULE), hint))
    }

    fn cuMemAddressFree(address: u64, len: u64) |driver| {
        driver.space.unreserve(address, len)
    }

    fn cuMemMap(address: u64, len: u64, offset: u64, handle: Handle, flags: u64) |driver| {
        let physical = physical(driver, handle)?;
        check_size(len)?;
        ensure(flags == 0 && address.is_multiple_of(GRANULE), Error::INVALID_VALUE)?;
        // The driver maps a whole allocation or nothing.
        ensure(offset == 0 && len == physical.block.size(), Error::NOT_SUPPORTED)?;
        driver.space.map(address, len, physical)
    }

    fn cuMemUnmap(address: u64, len: u64) |driver| {
        driver.space.mappings(address, len)?.iter().for_each(|region| driver.space.remove(region));
        Ok(())
    }

    fn cuMemSetAccess(address: u64, len: u64, list: In<AccessDescription>, count: usize) |driver| {
        // SAFETY: `count` is the caller's length for `list`.
        let list = unsafe { list.to_vec(count) }?;
        driver.space.mappings(address, len)?.iter().try_for_each(|region| {
            with_mapping(driver, region.start, |physical, rights| {
                rights.grant(driver, physical.block.gpu(), &list)
            })?
        })
    }

    fn cuMemGetAccess(out: Out<u64>, location: In<Location>, address: u64) |driver| {
        let gpu = driver.device_at(location.get()?)?.gpu;
        out.set(with_mapping(driver, address, |_, rights| rights.of(gpu).into())?)
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: Handle, kind: u32, flags: u64) |driver| {
        let physical = physical(driver, handle)?;
        let exportable = physical.properties.exportable()? && !physical.imported;
        ensure(exportable && kind == handle_type::POSIX_FD && flags == 0, Error::INVALID_VALUE)?;
        descriptor.set_with(|| Ok(physical.block.export()?.into_raw_fd()))
    }

    fn cuMemImportFromShareableHandle(out: Out<Handle>, descriptor: usize, kind: u32) |driver| {
        ensure(kind == handle_type::POSIX_FD, Error::INVALID_VALUE)?;
        let block = driver.ledger.import(descriptor, Purpose::Physical)?;
        let user =
            driver.devices.iter().find(|device| device.reaches(block.gpu())).ok_or(Error::INVALID_DEVICE)?;
        let location =
            Location { kind: Location::DEVICE, id: driver.ordinal_of(block.gpu()).unwrap_or(user.ordinal) };
        let properties = AllocationProperties {
            kind: AllocationProperties::PINNED,
            handle_types: kind,
            location,
            win32: 0,
            extra: 0,
        };
        out.set_with(|| Ok(add(driver, block, properties, true)))
    }
}
