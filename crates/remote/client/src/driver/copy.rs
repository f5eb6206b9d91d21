//! Copies and fills.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::In;
use gpulane_remote_protocol::sizes::times;
use gpulane_remote_protocol::wire::Rows;

use crate::arguments::Varying;
use crate::context::by_handle;
use crate::memory::Claim::{self, Device, Either, Host};
use crate::memory::{self, Place};
use crate::streams::{Queue, Stream};
use crate::transfer::{self, Side};
use crate::{calls, report};

/// `None` is the form without `Async`.
pub fn copy_rows(to: Side, from: Side, stream: Option<Stream>) -> Result {
    transfer::copy(to, from, stream.unwrap_or(Stream::DEFAULT).resolve()?, stream.is_none())
}

pub fn copy(
    [to, from]: [u64; 2],
    [target, source]: [Claim; 2],
    len: usize,
    stream: Option<Stream>,
) -> Result {
    copy_rows((Rows::flat(to, len), target), (Rows::flat(from, len), source), stream)
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy2d([Copy2dSide; 2], usize, usize);

#[repr(C)]
#[derive(Clone, Copy)]
struct Copy2dSide {
    x: usize,
    y: usize,
    kind: u32,
    host: u64,
    device: u64,
    array: u64,
    pitch: usize,
}

fn copy_2d(Copy2d([from, to], width, height): Copy2d, stream: Option<Stream>) -> Result {
    let side = |Copy2dSide { x, y, kind, host, device, pitch, .. }| {
        let (start, claim) = match kind {
            1 => (host, Host),
            2 => (device, Device),
            3 => return Err(report::unsupported("a CUDA array")),
            _ => ensure(kind == 4, Error::INVALID_VALUE).map(|()| (device, Either))?,
        };
        let address =
            start.checked_add(times(y, pitch).saturating_add(x) as u64).ok_or(Error::INVALID_VALUE)?;
        Ok((Rows { address, width, height, pitch }, claim))
    };
    copy_rows(side(to)?, side(from)?, stream)
}

/// Checks the rows, of elements of this size, and has `queue` fill them on a stream of their GPU.
fn fill(
    rows: Rows,
    element: usize,
    stream: Stream,
    queue: impl FnOnce(Varying<u64>, Stream) -> Result<Vec<u8>>,
) -> Result {
    let (rows, stream) = (Rows { width: times(rows.width, element), ..rows }, stream.resolve()?);
    if rows.bytes() == 0 {
        return Ok(());
    }
    ensure(
        rows.is_valid() && (rows.address as usize | rows.pitch).is_multiple_of(element),
        Error::INVALID_VALUE,
    )?;
    let Place::Device(owner) = memory::locate(rows, Device)? else {
        return Err(report::unsupported("filling pinned memory from a stream"));
    };
    let used = transfer::stream_for(stream, &[owner])?;
    queue(Varying(rows.address), used.stream)?;
    if used == stream { Ok(()) } else { used.synchronize() }
}

fn row(address: u64, width: usize) -> Rows {
    Rows { address, width, height: 1, pitch: 0 }
}

driver! {
    fn cuMemcpy[ptds](to: u64, from: u64, len: usize) {
        copy([to, from], [Either; 2], len, None)
    }
    fn cuMemcpyHtoD_v2[ptds](to: u64, from: u64, len: usize) {
        copy([to, from], [Device, Host], len, None)
    }
    fn cuMemcpyDtoH_v2[ptds](to: u64, from: u64, len: usize) {
        copy([to, from], [Host, Device], len, None)
    }
    fn cuMemcpyDtoD_v2[ptds](to: u64, from: u64, len: usize) {
        copy([to, from], [Device; 2], len, None)
    }

    fn cuMemcpyAsync[ptsz](to: u64, from: u64, len: usize, stream: Stream) {
        copy([to, from], [Either; 2], len, Some(stream))
    }

    fn cuMemcpyHtoDAsync_v2[ptsz](to: u64, from: u64, len: usize, stream: Stream) {
        copy([to, from], [Device, Host], len, Some(stream))
    }

    fn cuMemcpyDtoHAsync_v2[ptsz](to: u64, from: u64, len: usize, stream: Stream) {
        copy([to, from], [Host, Device], len, Some(stream))
    }

    fn cuMemcpyDtoDAsync_v2[ptsz](to: u64, from: u64, len: usize, stream: Stream) {
        copy([to, from], [Device; 2], len, Some(stream))
    }

    fn cuMemcpyPeerAsync[ptsz](to: u64, _target: u64, from: u64, _source: u64, len: usize, stream: Stream) {
        cuMemcpyDtoDAsync_v2(to, from, len, stream)
    }

    fn cuMemcpyPeer[ptds](to: u64, target: u64, from: u64, source: u64, len: usize) {
        // It is ordered with the work of all three contexts, even on one GPU.
        [target, source]
            .into_iter()
            .try_for_each(|context| Queue::legacy(by_handle(context)?).synchronize())?;
        cuMemcpyDtoD_v2(to, from, len).and_then(|()| Stream::DEFAULT.resolve()?.synchronize())
    }

    fn cuMemcpy2D_v2 | cuMemcpy2DUnaligned_v2[ptds](copy: In<Copy2d>) {
        copy_2d(copy.get()?, None)
    }
    fn cuMemcpy2DAsync_v2[ptsz](copy: In<Copy2d>, stream: Stream) {
        copy_2d(copy.get()?, Some(stream))
    }

    fn cuMemsetD8Async[ptsz](to: u64, value: u8, count: usize, stream: Stream) {
        fill(row(to, count), 1, stream, |to, stream| calls::cuMemsetD8Async(to, value, count, stream))
    }

    fn cuMemsetD16Async[ptsz](to: u64, value: u16, count: usize, stream: Stream) {
        fill(row(to, count), 2, stream, |to, stream| calls::cuMemsetD16Async(to, value, count, stream))
    }

    fn cuMemsetD32Async[ptsz](to: u64, value: u32, count: usize, stream: Stream) {
        fill(row(to, count), 4, stream, |to, stream| calls::cuMemsetD32Async(to, value, count, stream))
    }

    fn cuMemsetD2D8Async[ptsz](
        address: u64,
        pitch: usize,
        value: u8,
        width: usize,
        height: usize,
        stream: Stream,
    ) {
        let queue = |to, stream| calls::cuMemsetD2D8Async(to, pitch, value, width, height, stream);
        fill(Rows { address, width, height, pitch }, 1, stream, queue)
    }

    fn cuMemsetD2D32Async[ptsz](
        address: u64,
        pitch: usize,
        value: u32,
        width: usize,
        height: usize,
        stream: Stream,
    ) {
        let queue = |to, stream| calls::cuMemsetD2D32Async(to, pitch, value, width, height, stream);
        fill(Rows { address, width, height, pitch }, 4, stream, queue)
    }

    // Filling GPU memory does not wait, with `Async` or without.
    fn cuMemsetD8_v2[ptds](to: u64, value: u8, count: usize) {
        cuMemsetD8Async(to, value, count, Stream::DEFAULT)
    }
    fn cuMemsetD16_v2[ptds](to: u64, value: u16, count: usize) {
        cuMemsetD16Async(to, value, count, Stream::DEFAULT)
    }
    fn cuMemsetD32_v2[ptds](to: u64, value: u32, count: usize) {
        cuMemsetD32Async(to, value, count, Stream::DEFAULT)
    }

    fn cuMemsetD2D8_v2[ptds](to: u64, pitch: usize, value: u8, width: usize, height: usize) {
        cuMemsetD2D8Async(to, pitch, value, width, height, Stream::DEFAULT)
    }

    fn cuMemsetD2D32_v2[ptds](to: u64, pitch: usize, value: u32, width: usize, height: usize) {
        cuMemsetD2D32Async(to, pitch, value, width, height, Stream::DEFAULT)
    }
}
