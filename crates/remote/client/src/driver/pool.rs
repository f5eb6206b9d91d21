//! Pools.

use std::sync::atomic::Ordering::SeqCst;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out, OutAny};

use crate::client::device;
use crate::memory::pool::{self, RESERVED, THRESHOLD, USED};
use crate::streams::Stream;
use crate::{capture, report};

/// `CU_MEM_LOCATION_TYPE_DEVICE`.
const ON_DEVICE: i32 = 1;
const WHAT: &str = "a stream-ordered allocation or free";

/// The first three attributes are `int`s.
fn is_narrow(attribute: usize) -> Result<bool> {
    ensure((1..=USED + 1).contains(&attribute), Error::INVALID_VALUE).map(|()| attribute < THRESHOLD)
}

driver! {
    fn cuDeviceGetDefaultMemPool(place: Out<u64>, ordinal: i32) {
        place.set(device(ordinal)?.default_pool)
    }

    fn cuDeviceGetMemPool(place: Out<u64>, ordinal: i32) {
        place.set(device(ordinal)?.pool.load(SeqCst))
    }

    fn cuDeviceSetMemPool(ordinal: i32, handle: u64) {
        ensure(pool::with(handle, |pool| pool.device.ordinal)? == ordinal, Error::INVALID_VALUE)?;
        device(ordinal).map(|device| device.pool.store(handle, SeqCst))
    }

    fn cuMemPoolCreate(place: Out<u64>, properties: In<[i32; 8]>) {
        match properties.get()? {
            [1, 0, ON_DEVICE, ordinal, _, _, 0, 0] => place.set_with(|| device(ordinal).map(pool::create)),
            _ => {
                Err(report::unsupported("a pool that is exportable, managed, on the host or limited in size"))
            }
        }
    }

    fn cuMemPoolDestroy(handle: u64) {
        pool::destroy(handle)
    }

    fn cuMemPoolTrimTo(handle: u64, limit: u64) {
        pool::trim(handle, limit)
    }

    fn cuMemPoolGetAttribute(handle: u64, attribute: u32, place: OutAny) {
        let is_narrow = is_narrow(attribute as usize)?;
        let value = pool::with(handle, |pool| pool.attributes[attribute as usize])?;
        // SAFETY: the place is as wide as the attribute.
        unsafe { if is_narrow { place.set(value as i32) } else { place.set(value) } }
    }

    fn cuMemPoolSetAttribute(handle: u64, attribute: u32, value: In<u32>) {
        let attribute = attribute as usize;
        // SAFETY: the value is as wide as the attribute.
        let high = if is_narrow(attribute)? { 0 } else { unsafe { value.at(1) }? };
        let value = u64::from(high) << 32 | u64::from(value.get()?);
        // The highest values can only be reset.
        ensure(
            attribute <= THRESHOLD || (value == 0 && !matches!(attribute, RESERVED | USED)),
            Error::INVALID_VALUE,
        )?;
        pool::with(handle, |pool| {
            pool.attributes[attribute] =
                if attribute <= THRESHOLD { value } else { pool.attributes[attribute - 1] };
        })
    }

    fn cuMemPoolSetAccess(handle: u64, descriptions: In<[i32; 3]>, count: usize) {
        let owner = pool::with(handle, |pool| pool.device)?;
        // SAFETY: `count` is the array's length.
        for description in unsafe { descriptions.to_vec(count) }? {
            match description {
                [ON_DEVICE, ordinal, 3] if ordinal == owner.ordinal => {}
                [ON_DEVICE, ordinal, 3] => {
                    super::context::grant(owner, device(ordinal)?, true)?;
                    owner.primary().admit(device(ordinal)?.primary());
                }
                _ => return Err(report::unsupported("any access to a pool but a GPU's reading and writing")),
            }
        }
        Ok(())
    }

    fn cuMemAllocFromPoolAsync[ptsz](address: Out<u64>, len: usize, handle: u64, stream: Stream) {
        let stream = stream.resolve()?;
        stream.refuse_capture(WHAT).and_then(|()| capture::forbid())?;
        address.set_with(|| if len == 0 { Ok(0) } else { pool::allocate(handle, len, stream) })
    }

    fn cuMemAllocAsync[ptsz](address: Out<u64>, len: usize, stream: Stream) {
        cuMemAllocFromPoolAsync(address, len, stream.resolve()?.context.device.pool.load(SeqCst), stream)
    }

    fn cuMemFreeAsync[ptsz](address: u64, stream: Stream) {
        let stream = stream.resolve()?;
        stream
            .refuse_capture(WHAT)
            .and_then(|()| if address == 0 { Ok(()) } else { pool::free(address, stream) })
    }
}
