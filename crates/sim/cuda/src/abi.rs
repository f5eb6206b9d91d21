//! The argument types of cuda.h.

pub use gpulane_abi::pointers::{In, Out, OutAny, OutText, Text};

use crate::error::{Error, Result, ensure};

/// An opaque handle: `CUcontext`, `CUstream`, `CUevent` and the like.
pub type Handle = usize;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    pub const DEVICE: u32 = 1;
}

/// `CUmemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AccessDescription {
    pub location: Location,
    pub rights: u32,
}

/// `CUmemAccess_flags`.
pub mod rights {
    pub const NONE: u32 = 0;
    pub const READ: u32 = 1;
    pub const READ_WRITE: u32 = 3;
}

/// `CUmemAllocationHandleType`.
pub mod handle_type {
    pub const NONE: u32 = 0;
    pub const POSIX_FD: u32 = 1;
    pub const FABRIC: u32 = 8;
}

/// `CUmemorytype`.
pub mod memory_type {
    pub const HOST: u32 = 1;
    pub const DEVICE: u32 = 2;
    pub const UNIFIED: u32 = 4;
}

/// `CUmemAllocationProp`, which is also how `CUmemPoolProps` begins.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AllocationProperties {
    pub kind: u32,
    pub handle_types: u32,
    pub location: Location,
    pub win32: usize,
    /// Allocation flags, or a pool's largest size.
    pub extra: u64,
}

impl AllocationProperties {
    pub const PINNED: u32 = 1;

    /// Whether the memory is to be exportable by descriptor.
    pub fn exportable(&self) -> Result<bool> {
        ensure(self.kind == Self::PINNED, Error::INVALID_VALUE)?;
        // As on an H100 with no IMEX channel.
        ensure(self.handle_types & handle_type::FABRIC == 0, Error::NOT_PERMITTED)?;
        ensure(matches!(self.handle_types, handle_type::NONE | handle_type::POSIX_FD), Error::INVALID_VALUE)?;
        Ok(self.handle_types == handle_type::POSIX_FD)
    }
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Plane {
    pub x: u64,
    pub y: u64,
    pub memory_type: u32,
    pub host: u64,
    pub device: u64,
    pub array: Handle,
    pub pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Copy2d {
    pub source: Plane,
    pub destination: Plane,
    pub width: u64,
    pub height: u64,
}

/// `CUipcMemHandle`, `CUipcEventHandle` and `CUmemPoolPtrExportData`: 64 opaque bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Opaque(pub [u8; 64]);
