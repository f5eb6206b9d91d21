//! The stream-ordered allocator.

use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::alloc::claim;
use crate::abi::{AccessDescription, AllocationProperties, Handle, In, Location, Opaque, Out, OutAny};
use crate::abi::{handle_type, rights};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::ledger::Purpose;
use crate::memory::{Kind, Mapping, Pool, Region};
use crate::stream::{Capture, Stream, poll_until};

/// What freed memory is overwritten with, and how much of it, so that huge allocations stay sparse.
const POISON: u8 = 0xDD;
const POISON_LIMIT: u64 = 64 << 20;
/// A real pool reuses memory whose free is still queued. This one waits for it, at most this long.
const FREE_PATIENCE: Duration = Duration::from_secs(5);

/// The real driver cannot import a larger allocation, and crashes.
const LARGEST_IMPORT: u64 = 5248 << 20;

/// On a capturing stream, an allocation or a free is part of the graph.
fn check_capture(stream: &Stream) -> Result {
    // A graph's own allocations are not modelled.
    stream.graph().iter().for_each(|graph| graph.record(None));
    if stream.capture() == Capture::None { crate::capture::check_unsafe_call() } else { Ok(()) }
}

fn allocate(driver: &Driver, pool: Arc<Pool>, len: u64, stream: &Arc<Stream>) -> Result<u64> {
    ensure(!pool.imported, Error::NOT_PERMITTED)?;
    check_capture(stream)?;
    if len == 0 {
        return Ok(0);
    }
    let (lease, block) = pool.lease(driver.ledger, len).or_else(|_| {
        let start = Instant::now();
        poll_until(stream.context, || {
            pool.pending_frees.load(SeqCst) == 0 || start.elapsed() > FREE_PATIENCE
        })?;
        pool.lease(driver.ledger, len)
    })?;
    let storage = block.as_ref().map_or_else(|| Mapping::private(len), |block| block.map())?;
    let region =
        driver.space.add_device(len, storage, Kind::Pooled { pool, block, lease: Some(lease), origin: 0 })?;
    let start = region.start;
    if stream.mark()?.is_reached() {
        region.scribble_as_new();
    } else {
        // The memory is not the caller's until the stream gets here: what is written sooner is lost.
        let region = Arc::downgrade(&region);
        stream.submit(move || {
            region.upgrade().inspect(|region| region.scribble_as_new());
            Ok(())
        })?;
    }
    Ok(start)
}

/// Frees when dropped, so that the memory also comes back if the stream discards its work.
struct QueuedFree {
    driver: &'static Driver,
    region: Option<Arc<Region>>,
    pool: Option<Arc<Pool>>,
}

impl QueuedFree {
    fn new(driver: &'static Driver, region: Arc<Region>) -> Self {
        let pool = if let Kind::Pooled { pool, .. } = &region.kind { Some(pool.clone()) } else { None };
        pool.iter().for_each(|pool| _ = pool.pending_frees.fetch_add(1, SeqCst));
        Self { driver, region: Some(region), pool }
    }
}

impl Drop for QueuedFree {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            self.driver.space.remove(&region);
            // Only a queued copy or another process can still see the bytes.
            let exportable = matches!(region.kind, Kind::Pooled { block: Some(_), .. });
            if !region.is_import() && (exportable || Arc::strong_count(&region) > 1) {
                region.scribble(POISON, POISON_LIMIT);
            }
        }
        self.pool.iter().for_each(|pool| _ = pool.pending_frees.fetch_sub(1, SeqCst));
    }
}

fn pool_of(driver: &Driver, handle: Handle) -> Result<Arc<Pool>> {
    driver.pools.get(handle).map_err(|_| Error::INVALID_VALUE)
}

api! {
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(address: Out<u64>, len: u64, stream: Handle) |driver| {
        let stream = driver.stream(stream)?;
        let pool = driver.device(stream.context.ordinal)?.current_pool.lock().clone();
        address.set_with(|| allocate(driver, pool, len, &stream))
    }

    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        address: Out<u64>, len: u64, pool: Handle, stream: Handle,
    ) |driver| {
        address.set_with(|| allocate(driver, pool_of(driver, pool)?, len, &driver.stream(stream)?))
    }

    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: u64, stream: Handle) |driver| {
        let stream = driver.stream(stream)?;
        check_capture(&stream)?;
        if address == 0 {
            return Ok(());
        }
        let region = claim(driver, address, |kind| matches!(kind, Kind::Pooled { .. } | Kind::Plain { .. }))?;
        let idle = stream.mark()?.is_reached();
        let free = QueuedFree::new(driver, region);
        if !idle {
            stream.submit_once(move || {
                drop(free);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(pool: Out<Handle>, device: i32) |driver| {
        pool.set(driver.device(device)?.default_pool.handle)
    }

    fn cuDeviceGetMemPool(pool: Out<Handle>, device: i32) |driver| {
        pool.set(driver.device(device)?.current_pool.lock().handle)
    }

    fn cuDeviceSetMemPool(device: i32, pool: Handle) |driver| {
        let (device, pool) = (driver.device(device)?, pool_of(driver, pool)?);
        ensure(pool.gpu == device.gpu && !pool.imported, Error::INVALID_VALUE)?;
        *device.current_pool.lock() = pool;
        Ok(())
    }

    fn cuMemPoolCreate(out: Out<Handle>, properties: In<AllocationProperties>) |driver| {
        let properties = properties.get()?;
        let gpu = driver.device_at(properties.location)?.gpu;
        let identity = properties.exportable()?.then(|| driver.ledger.allocate(Purpose::Pool, gpu, 0));
        let pool = Pool::local(gpu, identity.transpose()?);
        out.set_with(|| Ok(driver.pools.insert(pool.handle, pool)))
    }

    fn cuMemPoolDestroy(handle: Handle) |driver| {
        ensure(
            driver.devices.iter().all(|device| device.default_pool.handle != handle),
            Error::INVALID_VALUE,
        )?;
        let pool = pool_of(driver, handle)?;
        if !pool.imported && pool.pending_frees.load(SeqCst) > 0 {
            eprintln!("simulated CUDA driver: destroying a pool whose free is still queued can crash the real one");
            std::process::abort();
        }
        driver.pools.remove(handle).map_err(|_| Error::INVALID_VALUE)?;
        for device in &driver.devices {
            let mut current = device.current_pool.lock();
            if current.handle == handle {
                *current = device.default_pool.clone();
            }
        }
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: Handle, keep: u64) |driver| {
        pool_of(driver, pool).map(|pool| pool.usage.lock().trim(keep))
    }

    fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: In<u32>) |driver| {
        let pool = pool_of(driver, pool)?;
        let mut usage = pool.usage.lock();
        // `CUmemPool_attribute`: three policies, the release threshold, and two high-water marks.
        match attribute {
            1..=3 => usage.reuse_disabled[attribute as usize - 1] = value.get()? == 0,
            // SAFETY: this attribute's value has 64 bits.
            4 => usage.release_threshold = bytemuck::cast(unsafe { [value.at(0)?, value.at(1)?] }),
            6 => usage.reserved_high = usage.reserved(),
            8 => usage.used_high = usage.used,
            _ => return Err(Error::INVALID_VALUE),
        }
        Ok(())
    }

    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: OutAny) |driver| {
        let pool = pool_of(driver, pool)?;
        let usage = pool.usage.lock();
        // SAFETY: the policies are ints, and the other attributes have 64 bits.
        unsafe {
            match attribute {
                1..=3 => value.set(i32::from(!usage.reuse_disabled[attribute as usize - 1])),
                4 => value.set(usage.release_threshold),
                5 => value.set(usage.reserved()),
                6 => value.set(usage.reserved_high),
                7 => value.set(usage.used),
                8 => value.set(usage.used_high),
                _ => Err(Error::INVALID_VALUE),
            }
        }
    }

    fn cuMemPoolSetAccess(pool: Handle, list: In<AccessDescription>, count: usize) |driver| {
        // SAFETY: `count` is the caller's length for `list`.
        let (pool, list) = (pool_of(driver, pool)?, unsafe { list.to_vec(count) }?);
        for entry in &list {
            let at_home = driver.device_at(entry.location)?.gpu == pool.gpu;
            ensure(!at_home || entry.rights == rights::READ_WRITE, Error::INVALID_DEVICE)?;
        }
        pool.rights.grant(driver, pool.gpu, &list)
    }

    fn cuMemPoolGetAccess(rights: Out<u32>, pool: Handle, location: In<Location>) |driver| {
        rights.set(pool_of(driver, pool)?.rights.of(driver.device_at(location.get()?)?.gpu))
    }

    fn cuMemPoolExportToShareableHandle(descriptor: Out<i32>, pool: Handle, kind: u32, flags: u64) |driver| {
        let pool = pool_of(driver, pool)?;
        ensure(kind == handle_type::POSIX_FD && flags == 0 && !pool.imported, Error::INVALID_VALUE)?;
        descriptor
            .set_with(|| Ok(pool.identity.as_ref().ok_or(Error::INVALID_VALUE)?.export()?.into_raw_fd()))
    }

    fn cuMemPoolImportFromShareableHandle(
        out: Out<Handle>, descriptor: usize, kind: u32, flags: u64,
    ) |driver| {
        ensure(kind == handle_type::POSIX_FD && flags == 0, Error::INVALID_VALUE)?;
        let pool = Pool::imported(driver.ledger.import(descriptor, Purpose::Pool)?);
        ensure(driver.devices.iter().any(|device| device.reaches(pool.gpu)), Error::INVALID_DEVICE)?;
        out.set_with(|| Ok(driver.pools.insert(pool.handle, pool)))
    }

    fn cuMemPoolExportPointer(ticket: Out<Opaque>, address: u64) |driver| {
        let region = driver.space.find_unfreed(address).ok_or(Error::INVALID_VALUE)?;
        let Kind::Pooled { pool, block: Some(block), lease: Some(_), .. } = &region.kind else {
            return Err(Error::INVALID_VALUE);
        };
        ticket.set(block.ticket([region.len, pool.identity.as_ref().map_or(0, |pool| pool.serial()), region.start])?)
    }

    fn cuMemPoolImportPointer(address: Out<u64>, pool: Handle, ticket: In<Opaque>) |driver| {
        let pool = pool_of(driver, pool)?;
        let (block, [len, serial, origin]) = driver.ledger.redeem(ticket.get()?, Purpose::Pooled)?;
        let same_pool = pool.identity.as_ref().is_some_and(|identity| identity.serial() == serial);
        ensure(pool.imported && same_pool && (1..=block.size()).contains(&len), Error::INVALID_VALUE)?;
        if len > LARGEST_IMPORT {
            eprintln!("simulated CUDA driver: importing a pool allocation of {len} bytes crashes the real one");
            std::process::abort();
        }
        // A second import gives the first one's pointer, and is not counted.
        let earlier = driver.space.select(|region| match &region.kind {
            Kind::Pooled { pool: other, block: Some(known), lease: None, .. } => {
                other.handle == pool.handle && known.serial() == block.serial()
            }
            _ => false,
        });
        if let Some(region) = earlier.first() {
            return address.set(region.start);
        }
        // The real driver gives a pointer into the import of the freed allocation, with that one's end and lifetime.
        let around = driver.space.select(|region| match region.kind {
            Kind::Pooled { pool: ref other, lease: None, origin: start, .. } => {
                other.handle == pool.handle
                    && (start..start + region.len).contains(&origin)
                    && (start, region.len) != (origin, len)
            }
            _ => false,
        });
        ensure(around.is_empty(), Error::INVALID_VALUE)?;
        let (storage, kind) = (block.map()?, Kind::Pooled { pool, block: Some(block), lease: None, origin });
        address.set_with(|| Ok(driver.space.add_device(len, storage, kind)?.start))
    }
}
