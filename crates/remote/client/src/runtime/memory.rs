//! Allocation, copies and fills.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out, OutAny};
use gpulane_remote_protocol::wire::Rows;

use super::kernels::variable;
use super::{INVALID_DIRECTION, INVALID_PITCH, primary};
use crate::driver::copy::*;
use crate::driver::memory::*;
use crate::driver::pool::*;
use crate::memory::Claim::{self, Device, Either, Host};
use crate::streams::Stream;

/// What a `cudaMemcpyKind` says of the destination and the source.
fn claims(kind: u32) -> Result<[Claim; 2]> {
    [[Host; 2], [Device, Host], [Host, Device], [Device; 2], [Either; 2]]
        .get(kind as usize)
        .copied()
        .ok_or(INVALID_DIRECTION)
}

fn copy_2d(
    sides: [(u64, usize); 2],
    width: usize,
    height: usize,
    kind: u32,
    stream: Option<Stream>,
) -> Result {
    let ([to, from], [target, source]) =
        (sides.map(|(address, pitch)| Rows { address, width, height, pitch }), claims(kind)?);
    ensure(to.is_valid() && from.is_valid(), INVALID_PITCH)?;
    copy_rows((to, target), (from, source), stream)
}

/// A copy whose destination (0) or source (1) is a variable.
fn copy_symbol(
    side: usize,
    mut addresses: [u64; 2],
    len: usize,
    offset: usize,
    kind: u32,
    stream: Option<Stream>,
) -> Result {
    let ([start, size], mut claims) = (variable(addresses[side])?, claims(kind)?);
    ensure(claims[side] != Host, INVALID_DIRECTION)?;
    ensure(offset.saturating_add(len) as u64 <= size, Error::INVALID_VALUE)?;
    (addresses[side], claims[side]) = (start + offset as u64, Device);
    copy(addresses, claims, len, stream)
}

/// The start of `cudaPointerAttributes`: the type, the device, and the address on the device and on the host.
#[repr(C)]
pub struct PointerAttributes(u32, i32, u64, u64);

/// `cudaChannelFormatDesc`.
#[repr(C)]
struct Channels([i32; 5]);

/// It cannot fail, so a program that wants a texture learns at its next call that there are none.
#[unsafe(no_mangle)]
extern "C" fn cudaCreateChannelDesc(x: i32, y: i32, z: i32, w: i32, kind: i32) -> Channels {
    Channels([x, y, z, w, kind])
}

same_as! {
    cudaFree = cuMemFree_v2[address: u64];
    cudaMemGetInfo = cuMemGetInfo_v2[free: Out<usize>, total: Out<usize>];
    cudaMallocHost = cuMemAllocHost_v2[address: Out<u64>, len: usize];
    cudaHostAlloc = cuMemHostAlloc[address: Out<u64>, len: usize, flags: u32];
    cudaFreeHost = cuMemFreeHost[address: u64];
    cudaHostRegister = cuMemHostRegister_v2[address: u64, len: usize, flags: u32];
    cudaHostUnregister = cuMemHostUnregister[address: u64];
    cudaHostGetFlags = cuMemHostGetFlags[flags: Out<u32>, address: u64];

    cudaMallocAsync[ptsz] = cuMemAllocAsync[address: Out<u64>, len: usize, stream: Stream];
    cudaMallocFromPoolAsync[ptsz] = cuMemAllocFromPoolAsync[address: Out<u64>, len: usize, pool: u64, stream: Stream];
    cudaFreeAsync[ptsz] = cuMemFreeAsync[address: u64, stream: Stream];
    cudaDeviceGetDefaultMemPool = cuDeviceGetDefaultMemPool[pool: Out<u64>, ordinal: i32];
    cudaDeviceGetMemPool = cuDeviceGetMemPool[pool: Out<u64>, ordinal: i32];
    cudaDeviceSetMemPool = cuDeviceSetMemPool[ordinal: i32, pool: u64];
    cudaMemPoolCreate = cuMemPoolCreate[pool: Out<u64>, properties: In<[i32; 8]>];
    cudaMemPoolDestroy = cuMemPoolDestroy[pool: u64];
    cudaMemPoolTrimTo = cuMemPoolTrimTo[pool: u64, limit: u64];
    cudaMemPoolGetAttribute = cuMemPoolGetAttribute[pool: u64, attribute: u32, value: OutAny];
    cudaMemPoolSetAttribute = cuMemPoolSetAttribute[pool: u64, attribute: u32, value: In<u32>];
    cudaMemPoolSetAccess = cuMemPoolSetAccess[pool: u64, descriptions: In<[i32; 3]>, count: usize];
}

exports! { super::status;
    // PyTorch asks this of CPU tensors, and expects no context to start.
    fn cudaPointerGetAttributes(place: Out<PointerAttributes>, address: u64) {
        crate::client::init()?;
        place.set(match crate::memory::find(address, Either)? {
            None => PointerAttributes(0, -2, 0, address),
            Some(found) if found.is_on_host() => {
                PointerAttributes(1, found.context.device.ordinal, 0, address)
            }
            Some(found) => PointerAttributes(
                2,
                found.context.device.ordinal,
                if is_reachable(&found) { address } else { 0 },
                0,
            ),
        })
    }
}

runtime! {
    fn cudaMalloc(address: Out<u64>, len: usize) {
        if len == 0 { address.set(0) } else { cuMemAlloc_v2(address, len) }
    }

    fn cudaMallocPitch(address: Out<u64>, pitch: Out<usize>, width: usize, height: usize) {
        if width == 0 || height == 0 {
            address.set(0).and(pitch.set(0))
        } else {
            cuMemAllocPitch_v2(address, pitch, width, height, 4)
        }
    }

    fn cudaMemcpy[ptds](to: u64, from: u64, len: usize, kind: u32) {
        copy([to, from], claims(kind)?, len, None)
    }

    fn cudaMemcpyAsync[ptsz](to: u64, from: u64, len: usize, kind: u32, stream: Stream) {
        copy([to, from], claims(kind)?, len, Some(stream))
    }

    fn cudaMemcpy2D[ptds](
        to: u64,
        pitch: usize,
        from: u64,
        source_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
    ) {
        copy_2d([(to, pitch), (from, source_pitch)], width, height, kind, None)
    }

    fn cudaMemcpy2DAsync[ptsz](
        to: u64,
        pitch: usize,
        from: u64,
        source_pitch: usize,
        width: usize,
        height: usize,
        kind: u32,
        stream: Stream,
    ) {
        copy_2d([(to, pitch), (from, source_pitch)], width, height, kind, Some(stream))
    }

    fn cudaMemcpyPeer(to: u64, target: i32, from: u64, source: i32, len: usize) {
        cuMemcpyPeer(to, primary(target)?.handle, from, primary(source)?.handle, len)
    }

    fn cudaMemcpyPeerAsync(to: u64, _target: i32, from: u64, _source: i32, len: usize, stream: Stream) {
        cuMemcpyDtoDAsync_v2(to, from, len, stream)
    }

    fn cudaMemcpyToSymbol[ptds](symbol: u64, from: u64, len: usize, offset: usize, kind: u32) {
        copy_symbol(0, [symbol, from], len, offset, kind, None)
    }

    fn cudaMemcpyToSymbolAsync[ptsz](
        symbol: u64,
        from: u64,
        len: usize,
        offset: usize,
        kind: u32,
        stream: Stream,
    ) {
        copy_symbol(0, [symbol, from], len, offset, kind, Some(stream))
    }

    fn cudaMemcpyFromSymbol[ptds](to: u64, symbol: u64, len: usize, offset: usize, kind: u32) {
        copy_symbol(1, [to, symbol], len, offset, kind, None)
    }

    fn cudaMemcpyFromSymbolAsync[ptsz](
        to: u64,
        symbol: u64,
        len: usize,
        offset: usize,
        kind: u32,
        stream: Stream,
    ) {
        copy_symbol(1, [to, symbol], len, offset, kind, Some(stream))
    }

    fn cudaMemset[ptds](to: u64, value: i32, len: usize) {
        cuMemsetD8_v2(to, value as u8, len)
    }

    fn cudaMemsetAsync[ptsz](to: u64, value: i32, len: usize, stream: Stream) {
        cuMemsetD8Async(to, value as u8, len, stream)
    }

    fn cudaMemset2D[ptds](to: u64, pitch: usize, value: i32, width: usize, height: usize) {
        cuMemsetD2D8_v2(to, pitch, value as u8, width, height)
    }

    fn cudaMemset2DAsync[ptsz](
        to: u64,
        pitch: usize,
        value: i32,
        width: usize,
        height: usize,
        stream: Stream,
    ) {
        cuMemsetD2D8Async(to, pitch, value as u8, width, height, stream)
    }
}
