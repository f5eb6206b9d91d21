//! Asking the driver what a pointer points to.

use smallvec::SmallVec;

use super::device::Device;
use super::driver::{BY_DESCRIPTOR, CudaError, Opaque, RawContext, driver, out};

/// Values of `CUpointer_attribute`.
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const POOL: u32 = 17;

/// Which allocator a pointer came from.
///
/// The tag has a 64-bit word of its own, so that a `Span` is copied in whole fields. A load that straddles two recent
/// stores stalls the CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Class {
    Pageable,
    Pinned,
    Managed,
    /// `cuMemAlloc`.
    Legacy,
    /// `cuMemAlloc` in a context other than the primary one. Our kernels do not reach it.
    OtherContext(RawContext),
    Pool {
        pool: Opaque,
        exportable: bool,
        /// Whether its owner may queue a `cuMemFreeAsync` while a transfer uses it. From then on the driver's copy
        /// functions do not know the pointer, but kernels still reach the memory.
        async_freeable: bool,
    },
    Vmm {
        exportable: bool,
    },
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct PointerInfo {
    pub class: Class,
    pub ordinal: usize,
    pub context: RawContext,
    /// Never given out twice in a process, unlike the address.
    pub buffer_id: u64,
    /// The allocation; for VMM, the whole reserved range.
    pub base: u64,
    pub size: usize,
}

/// Reads several attributes in one call. Those narrower than 64 bits fill the low bytes of their result.
#[inline]
fn attributes<const N: usize>(names: [u32; N], ptr: u64) -> Result<[u64; N], CudaError> {
    let mut values = [0; N];
    let places = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: each attribute has a place of 8 bytes. The driver does not follow `ptr`.
    unsafe { driver()?.cuPointerGetAttributes(N as u32, names.as_ptr(), places.as_ptr(), ptr) }?;
    Ok(values)
}

#[inline]
pub(crate) fn inspect(ptr: u64) -> Result<PointerInfo, CudaError> {
    const HOST: u64 = 1;
    let names = [
        MEMORY_TYPE,
        IS_MANAGED,
        LEGACY_IPC_CAPABLE,
        ALLOWED_HANDLE_TYPES,
        POOL,
        DEVICE_ORDINAL,
        BUFFER_ID,
        RANGE_START,
        RANGE_SIZE,
        CONTEXT,
    ];
    let [memory, managed, legacy, handles, pool, ordinal, buffer_id, base, size, context] =
        attributes(names, ptr)?;
    let exportable = handles & u64::from(BY_DESCRIPTOR) != 0;
    let class = match memory {
        0 => Class::Pageable,
        _ if managed != 0 => Class::Managed,
        HOST => Class::Pinned,
        _ if pool != 0 => Class::Pool { pool: pool as Opaque, exportable, async_freeable: false },
        _ if legacy != 0 => Class::Legacy,
        _ => Class::Vmm { exportable },
    };
    Ok(PointerInfo {
        class,
        ordinal: (ordinal as i32).max(0) as usize,
        context: context as RawContext,
        buffer_id,
        base,
        size: size as usize,
    })
}

/// The id of the allocation or VMM chunk now at `ptr`, or 0.
pub(crate) fn buffer_id(ptr: u64) -> u64 {
    attributes([BUFFER_ID], ptr).map_or(0, |[id]| id)
}

/// Whether the kernels of `device` reach this memory now, and by this very pointer. Those of another GPU do only while
/// peer access is enabled, and write-combined host memory may have another address.
pub(crate) fn is_addressable(device: &Device, ptr: u64) -> bool {
    // SAFETY: `out` supplies the place for the result. The driver does not follow `ptr`.
    let ask =
        |_current| out(|seen| unsafe { device.driver.cuPointerGetAttribute(seen, DEVICE_POINTER, ptr) });
    device.enter().and_then(ask) == Ok(ptr)
}

/// An allocation, or one mapped chunk of a VMM range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Chunk {
    pub base: u64,
    pub size: usize,
    pub buffer_id: u64,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        self.base + self.size as u64
    }

    pub fn at(device: &Device, ptr: u64) -> Result<Self, CudaError> {
        let _current = device.enter()?;
        let mut size = 0;
        // SAFETY: both results have a place. The driver does not follow `ptr`.
        let base = out(|base| unsafe { device.driver.cuMemGetAddressRange_v2(base, &mut size, ptr) })?;
        Ok(Self { base, size, buffer_id: buffer_id(base) })
    }

    /// The chunks under `len` bytes from `ptr`. Fails if there is a hole.
    pub fn covering(device: &Device, ptr: u64, len: usize) -> Result<SmallVec<[Self; 1]>, CudaError> {
        let mut chunks = SmallVec::from_buf([Self::at(device, ptr)?]);
        while let Some(last) = chunks.last().filter(|last| last.size > 0 && last.end() < ptr + len as u64) {
            chunks.push(Self::at(device, last.end())?);
        }
        Ok(chunks)
    }
}
