//! The types and constants of nvml.h.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use gpulane_machine::BusId;

/// `nvmlReturn_t`.
#[repr(u32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Success = 0,
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
}

pub(crate) type Result<T> = std::result::Result<T, Status>;

/// A pointer to a result. It may be null.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub(crate) fn status(call: impl FnOnce() -> Result<()>) -> Status {
    call().err().unwrap_or(Status::Success)
}

pub(crate) fn put<T>(out: Out<T>, value: T) -> Result<()> {
    out.ok_or(Status::InvalidArgument)?.write(value);
    Ok(())
}

/// The body of a function with one result.
pub(crate) fn answer<T>(out: Out<T>, value: impl FnOnce() -> Result<T>) -> Status {
    status(|| put(out, value()?))
}

/// The body of a function whose result is a string.
///
/// # Safety
/// `out` is null or has room for `length` bytes.
pub(crate) unsafe fn answer_text(out: *mut u8, length: u32, text: impl FnOnce() -> Result<String>) -> Status {
    status(|| {
        let text = text()? + "\0";
        if out.is_null() {
            return Err(Status::InvalidArgument);
        }
        if text.len() > length as usize {
            return Err(Status::InsufficientSize);
        }
        // SAFETY: it fits, as just checked.
        unsafe { out.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn read_text(text: *const c_char) -> Result<String> {
    if text.is_null() {
        return Err(Status::InvalidArgument);
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// `nvmlPciInfo_t`.
#[repr(C)]
pub(crate) struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
    bus_id: [u8; 32],
}

impl PciInfo {
    pub fn new((domain, bus, device, function): BusId) -> Self {
        const NVIDIA: u32 = 0x10de;
        let rest = format!("{bus:02X}:{device:02X}.{function:X}");
        Self {
            legacy_bus_id: padded(&format!("{domain:04X}:{rest}")),
            domain,
            bus: bus.into(),
            device: device.into(),
            device_id: NVIDIA,
            subsystem_id: NVIDIA,
            bus_id: padded(&format!("{domain:08X}:{rest}")),
        }
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().filter(|_| i + 1 < N).unwrap_or(0))
}

/// `nvmlMemory_t`.
#[repr(C)]
pub(crate) struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

/// `nvmlMemory_v2_t`.
#[repr(C)]
pub(crate) struct MemoryV2 {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

/// `nvmlFieldValue_t`.
#[repr(C)]
pub(crate) struct FieldValue {
    pub field: u32,
    pub scope: u32,
    pub timestamp: i64,
    pub latency: i64,
    pub value_type: u32,
    pub status: u32,
    pub value: u64,
}
