//! Allocation, and questions about pointers.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out, OutAny};
use gpulane_remote_protocol::wire::Reader;

use crate::arguments::On;
use crate::context::{CURRENT, current};
use crate::memory::{self, Allocation, Claim, Kind, heap, pinned};
use crate::{calls, capture};

/// Whether kernels of the current context can use it.
pub fn is_reachable(allocation: &Allocation) -> bool {
    let owner = allocation.context;
    let reaches = |context: &crate::context::Context| {
        context.device.ordinal == owner.device.ordinal || context.memo.lock().peers.contains(&owner.handle)
    };
    !allocation.is_on_host() && CURRENT.get().is_none_or(reaches)
}

/// Writes one `CUpointer_attribute`. For an unknown address it writes the default.
fn pointer_attribute(place: OutAny, which: u32, address: u64, found: Option<Allocation>) -> Result {
    let wide = |get: &dyn Fn(Allocation) -> u64| {
        // SAFETY: the attributes that come here have 64 bits.
        unsafe { place.set(found.map_or(0, get)) }
    };
    let narrow = |default, get: &dyn Fn(Allocation) -> i32| {
        // SAFETY: the attributes that come here have 32 bits.
        unsafe { place.set(found.map_or(default, get)) }
    };
    match which {
        1 => wide(&|found| found.context.handle),
        2 => narrow(0, &|found| if found.is_on_host() { 1 } else { 2 }),
        3 => wide(&|found| if is_reachable(&found) { address } else { 0 }),
        4 => wide(&|found| if found.is_on_host() { address } else { 0 }),
        7 | 20 => wide(&|found| found.id),
        9 => narrow(-2, &|found| found.context.device.ordinal),
        11 | 19 => wide(&|found| found.start),
        12 | 18 => wide(&|found| found.len as u64),
        13 => narrow(0, &|_| 1),
        14 => wide(&|_| 0),
        16 => narrow(0, &|found| if is_reachable(&found) { 3 } else { 0 }),
        17 => wide(&|found| if let Kind::Pooled(pool, _) = found.kind { pool } else { 0 }),
        // Synchronous operations, managed, and fit for IPC, RDMA or decompression.
        6 | 8 | 10 | 15 | 21 => narrow(0, &|_| 0),
        _ => Err(Error::INVALID_VALUE),
    }
}

driver! {
    fn cuMemAlloc_v2(address: Out<u64>, len: usize) {
        capture::forbid().and_then(|()| address.set_with(|| heap::allocate(current()?, len)))
    }

    fn cuMemAllocPitch_v2(address: Out<u64>, pitch: Out<usize>, width: usize, height: usize, element: u32) {
        ensure(matches!(element, 4 | 8 | 16), Error::INVALID_VALUE)?;
        let row = width.checked_next_multiple_of(heap::ALIGNMENT as usize).ok_or(Error::INVALID_VALUE)?;
        pitch.set(row).and_then(|()| cuMemAlloc_v2(address, row.saturating_mul(height)))
    }

    fn cuMemFree_v2(address: u64) {
        capture::forbid().and_then(|()| if address == 0 { Ok(()) } else { heap::free(address) })
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let sizes: [usize; 2] = Reader(&calls::memory_info(On(current()?))?).take()?;
        free.set_optional(sizes[0]);
        total.set_optional(sizes[1]);
        Ok(())
    }

    fn cuMemGetAddressRange_v2(start: Out<u64>, len: Out<usize>, address: u64) {
        current()?;
        let found = memory::find(address, Claim::Device)?.ok_or(Error::NOT_FOUND)?;
        start.set_optional(found.start);
        len.set_optional(found.len);
        Ok(())
    }

    fn cuMemHostAlloc(address: Out<u64>, len: usize, flags: u32) {
        capture::forbid().and(ensure(flags <= 7, Error::INVALID_VALUE))?;
        let context = current()?;
        address.set_with(|| if len == 0 { Ok(0) } else { pinned::allocate(context, len, flags) })
    }

    fn cuMemAllocHost_v2(address: Out<u64>, len: usize) {
        cuMemHostAlloc(address, len, 0)
    }

    fn cuMemFreeHost(address: u64) {
        capture::forbid().and_then(|()| if address == 0 { Ok(()) } else { pinned::free(address) })
    }

    fn cuMemHostRegister_v2(address: u64, len: usize, flags: u32) {
        pinned::register(current()?, address, len, flags)
    }

    fn cuMemHostUnregister(address: u64) {
        capture::forbid().and_then(|()| pinned::unregister(address))
    }

    fn cuMemHostGetFlags(place: Out<u32>, address: u64) {
        match memory::find(address, Claim::Host)?.map(|found| found.kind) {
            Some(Kind::Pinned(flags) | Kind::Registered(flags)) => place.set(flags),
            _ => Err(Error::INVALID_VALUE),
        }
    }

    fn cuPointerGetAttribute(place: OutAny, which: u32, address: u64) {
        let found = memory::find(address, if which == 3 { Claim::Device } else { Claim::Either })?
            .ok_or(Error::INVALID_VALUE)?;
        let has_it = match which {
            3 => is_reachable(&found),
            4 => found.is_on_host(),
            _ => true,
        };
        ensure(has_it, Error::INVALID_VALUE)
            .and_then(|()| pointer_attribute(place, which, address, Some(found)))
    }

    fn cuPointerGetAttributes(count: u32, attributes: In<u32>, places: In<OutAny>, address: u64) {
        let found = memory::find(address, Claim::Either)?;
        // SAFETY: `count` is the length of both arrays.
        let (attributes, places) =
            unsafe { (attributes.to_vec(count as usize)?, places.to_vec(count as usize)?) };
        attributes
            .into_iter()
            .zip(places)
            .try_for_each(|(which, place)| pointer_attribute(place, which, address, found))
    }
}
