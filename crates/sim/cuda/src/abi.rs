//! The argument types of cuda.h.
//!
//! The pointer wrappers have no constructor: a value exists only as the argument of an exported
//! function, whose caller vouches for it as cuda.h demands. That is what makes their methods safe.

use std::ffi::{CStr, c_char};

use crate::error::{Error, Result, ensure};

/// An opaque handle: `CUcontext`, `CUstream`, `CUevent` and the like.
pub type Handle = usize;

/// A place for a result; may be null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set(&self, value: T) -> Result {
        self.set_with(|| Ok(value))
    }

    /// Makes the result only if there is a place for it.
    pub fn set_with(&self, make: impl FnOnce() -> Result<T>) -> Result {
        ensure(!self.is_null(), Error::INVALID_VALUE)?;
        let value = make()?;
        // SAFETY: not null, so the caller gave room for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// # Safety
    /// The caller initialised the place.
    pub unsafe fn get(&self) -> Result<T>
    where
        T: Copy,
    {
        In(self.0.cast_const()).get()
    }

    pub fn set_optional(&self, value: T) {
        // Null means that the caller does not want it.
        let _ = self.set(value);
    }
}

/// A place for a result whose type depends on another argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct OutAny(*mut u8);

impl OutAny {
    /// # Safety
    /// `T` is no larger than the type that cuda.h gives for this call.
    pub unsafe fn set<T>(self, value: T) -> Result {
        Out(self.0.cast()).set(value)
    }
}

/// A buffer for text, whose length is the next argument.
#[repr(transparent)]
pub struct OutText(*mut u8);

impl OutText {
    /// # Safety
    /// `capacity` is the length that the caller gave for this buffer.
    pub unsafe fn set(&self, text: &str, capacity: i32) -> Result {
        ensure(!self.0.is_null() && capacity > 0, Error::INVALID_VALUE)?;
        let len = text.len().min(capacity as usize - 1);
        // SAFETY: `len + 1` is at most `capacity`.
        unsafe {
            self.0.copy_from_nonoverlapping(text.as_ptr(), len);
            self.0.add(len).write(0);
        }
        Ok(())
    }
}

/// An argument passed by pointer; may be null.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn get(&self) -> Result<T> {
        // SAFETY: a pointer that is not null has at least one element.
        unsafe { self.at(0) }
    }

    /// # Safety
    /// The caller's array has more than `index` elements.
    pub unsafe fn at(&self, index: usize) -> Result<T> {
        ensure(!self.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: not null, and in bounds by this function's contract.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// # Safety
    /// `count` is the length that the caller gave for this array.
    pub unsafe fn to_vec(&self, count: usize) -> Result<Vec<T>> {
        // SAFETY: every index is below `count`.
        (0..count).map(|index| unsafe { self.at(index) }).collect()
    }
}

/// A C string; may be null.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn bytes(&self) -> Result<&[u8]> {
        ensure(!self.0.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: not null, so the caller gave a terminated string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn get(&self) -> Result<&str> {
        str::from_utf8(self.bytes()?).map_err(|_| Error::INVALID_VALUE)
    }
}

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
