//! Copies and fills. When each returns follows "API synchronization behavior" in CUDA's manual.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{Copy2d, Handle, In, Plane, memory_type, rights};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::{Region, Span};
use crate::stream::{Capture, Stream};

/// Up to this much pageable memory is staged, and the call returns before the bytes arrive.
const STAGING_BYTES: u64 = 64 << 10;

/// What the caller says an address is.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Host,
    Device,
    /// Device memory, in a call that names its context.
    Peer,
    Unified,
}
use Claim::{Device, Host, Peer, Unified};

/// Rows of `width` bytes.
#[derive(Clone, Copy)]
struct Shape {
    width: u64,
    height: u64,
}

/// One end of a copy.
struct Side {
    host: u64,
    pitch: u64,
    /// `None` for pageable memory.
    region: Option<Arc<Region>>,
}

impl Side {
    fn new(
        driver: &Driver,
        stream: &Stream,
        end: (u64, Claim, u64),
        shape: Shape,
        needed: u32,
    ) -> Result<Self> {
        let (address, claim, pitch) = end;
        ensure(shape.height == 1 || pitch >= shape.width, Error::INVALID_VALUE)?;
        let len = pitch.checked_mul(shape.height - 1).and_then(|rows| rows.checked_add(shape.width));
        let len = len.ok_or(Error::INVALID_VALUE)?;
        let allowed = |region: &Region| {
            !region.freed.load(SeqCst) && region.copy_rights(stream.context) & needed == needed
        };
        if let Some(Span { host, region }) = driver.space.span(address, len, allowed) {
            ensure(claim != Host || region.gpu().is_none(), Error::INVALID_VALUE)?;
            return Ok(Self { host, pitch, region: Some(region) });
        }
        let unknown = !driver.space.is_device_address(address) && driver.space.find(address).is_none();
        ensure(unknown && matches!(claim, Host | Unified) && address != 0, Error::INVALID_VALUE)?;
        Ok(Self { host: address, pitch, region: None })
    }

    fn gpu(&self) -> Option<usize> {
        self.region.as_ref()?.gpu()
    }

    fn is_host(&self) -> bool {
        self.region.as_ref().is_none_or(|region| region.is_host())
    }

    fn row(&self, row: u64) -> *mut u8 {
        (self.host + row * self.pitch) as *mut u8
    }

    /// # Safety
    /// Both sides were made for this shape, and a pageable one is still the caller's to lend.
    unsafe fn copy_from(&self, source: &Side, shape: Shape) {
        for row in 0..shape.height {
            // SAFETY: the rows are inside a checked region or the caller's pageable memory.
            unsafe { self.row(row).copy_from(source.row(row), shape.width as usize) };
        }
    }
}

/// Pool and VMM memory belongs to no context. Between two GPUs, a copy that names none cannot be staged, so the
/// stream's GPU must reach both ends.
fn needs_peer_call(stream: &Stream, ends: [&Side; 2]) -> bool {
    let regions = || ends.iter().filter_map(|end| end.region.as_ref());
    matches!(ends.map(Side::gpu), [Some(to), Some(from)] if to != from)
        && regions().any(|region| region.context().is_none())
        && regions().any(|region| region.kernel_rights(stream.context) == rights::NONE)
}

/// Each end is an address, a claim and a pitch. With no stream, it is one of the synchronous forms.
fn copy(
    driver: &'static Driver,
    [to, from]: [(u64, Claim, u64); 2],
    shape: Shape,
    stream: Option<Handle>,
) -> Result {
    let (synchronous, stream) = (stream.is_none(), driver.stream_for_work(stream.unwrap_or(0))?);
    if shape.width == 0 || shape.height == 0 {
        return Ok(());
    }
    let is_peer_call = to.1 == Peer;
    let to = Side::new(driver, &stream, to, shape, rights::READ_WRITE)?;
    let mut from = Side::new(driver, &stream, from, shape, rights::READ)?;
    ensure(is_peer_call || !needs_peer_call(&stream, [&to, &from]), Error::INVALID_VALUE)?;

    let bytes = shape.width * shape.height;
    let staged = from.region.is_none() && to.gpu().is_some() && bytes <= STAGING_BYTES;
    let mut staging = Vec::new();
    if staged {
        if synchronous {
            let _blocked = stream.context.block_in_copy(stream.is_legacy());
            stream.synchronize()?;
        }
        staging.resize(bytes as usize, 0u8);
        let packed = Side { host: staging.as_mut_ptr() as u64, pitch: shape.width, region: None };
        // SAFETY: `staging` has room for the shape, and the call has not returned yet.
        unsafe { packed.copy_from(&from, shape) };
        from = packed;
    }
    let pageable = from.region.is_none() || to.region.is_none();
    let on_gpus = to.gpu().is_some() && from.gpu().is_some();
    let wait = !staged && (pageable || (to.is_host() && from.is_host()) || (synchronous && !on_gpus));
    ensure(!wait || stream.capture() == Capture::None, Error::STREAM_CAPTURE_UNSUPPORTED)?;

    let done = stream.submit(move || {
        let _staging = &staging;
        if !from.gpu().zip(to.region.as_ref()).is_some_and(|(gpu, to)| to.loses_writes_from(driver, gpu)) {
            // SAFETY: pageable memory is either our staging, or the caller's while it waits below.
            unsafe { to.copy_from(&from, shape) };
        }
        Ok(())
    })?;
    if wait {
        let _blocked = stream.context.block_in_copy(stream.is_legacy());
        done.wait();
        stream.context.check()?;
    }
    Ok(())
}

fn linear(
    driver: &'static Driver,
    to: (u64, Claim),
    from: (u64, Claim),
    len: u64,
    stream: Option<Handle>,
) -> Result {
    copy(driver, [(to.0, to.1, len), (from.0, from.1, len)], Shape { width: len, height: 1 }, stream)
}

fn planar(driver: &'static Driver, description: Copy2d, stream: Option<Handle>) -> Result {
    let end = |plane: Plane| {
        let (base, claim) = match plane.memory_type {
            memory_type::HOST => (plane.host, Host),
            memory_type::DEVICE => (plane.device, Device),
            memory_type::UNIFIED => (plane.device, Unified),
            _ => return Err(Error::INVALID_VALUE),
        };
        Ok((base.wrapping_add(plane.y.wrapping_mul(plane.pitch)).wrapping_add(plane.x), claim, plane.pitch))
    };
    let shape = Shape { width: description.width, height: description.height };
    copy(driver, [end(description.destination)?, end(description.source)?], shape, stream)
}

/// Sets `height` rows of `count` elements.
fn fill<T: Copy + Send + Sync + 'static>(
    driver: &Driver,
    (address, pitch): (u64, u64),
    value: T,
    (count, height): (u64, u64),
    stream: Option<Handle>,
) -> Result {
    let (synchronous, stream) = (stream.is_none(), driver.stream_for_work(stream.unwrap_or(0))?);
    if count == 0 || height == 0 {
        return Ok(());
    }
    let size = size_of::<T>() as u64;
    ensure((address | pitch).is_multiple_of(size), Error::INVALID_VALUE)?;
    let shape = Shape { width: count.checked_mul(size).ok_or(Error::INVALID_VALUE)?, height };
    let to = Side::new(driver, &stream, (address, Device, pitch), shape, rights::READ_WRITE)?;
    let wait = synchronous && to.gpu().is_none();
    stream.submit(move || {
        for row in 0..height {
            // SAFETY: the row is inside a checked region, and aligned.
            unsafe { std::slice::from_raw_parts_mut(to.row(row).cast(), count as usize) }.fill(value);
        }
        Ok(())
    })?;
    if wait { stream.synchronize() } else { Ok(()) }
}

api! {
    fn cuMemcpy | cuMemcpy_ptds(to: u64, from: u64, len: u64) |driver| {
        linear(driver, (to, Unified), (from, Unified), len, None)
    }

    fn cuMemcpyAsync | cuMemcpyAsync_ptsz(to: u64, from: u64, len: u64, stream: Handle) |driver| {
        linear(driver, (to, Unified), (from, Unified), len, Some(stream))
    }

    fn cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds(to: u64, from: u64, len: u64) |driver| {
        linear(driver, (to, Device), (from, Host), len, None)
    }

    fn cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz(
        to: u64, from: u64, len: u64, stream: Handle,
    ) |driver| {
        linear(driver, (to, Device), (from, Host), len, Some(stream))
    }

    fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: u64, from: u64, len: u64) |driver| {
        linear(driver, (to, Host), (from, Device), len, None)
    }

    fn cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz(
        to: u64, from: u64, len: u64, stream: Handle,
    ) |driver| {
        linear(driver, (to, Host), (from, Device), len, Some(stream))
    }

    fn cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds(to: u64, from: u64, len: u64) |driver| {
        linear(driver, (to, Device), (from, Device), len, None)
    }

    fn cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz(
        to: u64, from: u64, len: u64, stream: Handle,
    ) |driver| {
        linear(driver, (to, Device), (from, Device), len, Some(stream))
    }

    fn cuMemcpyPeer | cuMemcpyPeer_ptds(
        to: u64, to_context: Handle, from: u64, from_context: Handle, len: u64,
    ) |driver| {
        driver.context(to_context).and(driver.context(from_context))?;
        linear(driver, (to, Peer), (from, Peer), len, None)
    }

    fn cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz(
        to: u64, to_context: Handle, from: u64, from_context: Handle, len: u64, stream: Handle,
    ) |driver| {
        driver.context(to_context).and(driver.context(from_context))?;
        linear(driver, (to, Peer), (from, Peer), len, Some(stream))
    }

    fn cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds(description: In<Copy2d>) |driver| {
        planar(driver, description.get()?, None)
    }

    fn cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds(description: In<Copy2d>) |driver| {
        planar(driver, description.get()?, None)
    }

    fn cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz(description: In<Copy2d>, stream: Handle) |driver| {
        planar(driver, description.get()?, Some(stream))
    }

    fn cuMemsetD8_v2 | cuMemsetD8_v2_ptds(to: u64, value: u8, count: u64) |driver| {
        fill(driver, (to, 0), value, (count, 1), None)
    }

    fn cuMemsetD16_v2 | cuMemsetD16_v2_ptds(to: u64, value: u16, count: u64) |driver| {
        fill(driver, (to, 0), value, (count, 1), None)
    }

    fn cuMemsetD32_v2 | cuMemsetD32_v2_ptds(to: u64, value: u32, count: u64) |driver| {
        fill(driver, (to, 0), value, (count, 1), None)
    }

    fn cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds(
        to: u64, pitch: u64, value: u8, width: u64, height: u64,
    ) |driver| {
        fill(driver, (to, pitch), value, (width, height), None)
    }

    fn cuMemsetD8Async | cuMemsetD8Async_ptsz(to: u64, value: u8, count: u64, stream: Handle) |driver| {
        fill(driver, (to, 0), value, (count, 1), Some(stream))
    }

    fn cuMemsetD16Async | cuMemsetD16Async_ptsz(to: u64, value: u16, count: u64, stream: Handle) |driver| {
        fill(driver, (to, 0), value, (count, 1), Some(stream))
    }

    fn cuMemsetD32Async | cuMemsetD32Async_ptsz(to: u64, value: u32, count: u64, stream: Handle) |driver| {
        fill(driver, (to, 0), value, (count, 1), Some(stream))
    }

    fn cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz(
        to: u64, pitch: u64, value: u8, width: u64, height: u64, stream: Handle,
    ) |driver| {
        fill(driver, (to, pitch), value, (width, height), Some(stream))
    }
}
