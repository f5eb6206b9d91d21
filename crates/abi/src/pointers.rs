//! The pointer arguments of cuda.h.
//!
//! A value exists only as the argument of an exported function, whose caller vouches for it as cuda.h demands, or
//! within [`Out::collect`]. That is what makes their methods safe.

use std::ffi::{CStr, c_char};

use crate::error::{Error, Result, ensure};

/// A place for a result; may be null.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Runs `call` with a place, and gives what it put there.
    pub fn collect<R>(call: impl FnOnce(Self) -> Result<R>) -> Result<T>
    where
        T: Default,
    {
        let mut value = T::default();
        call(Self(&raw mut value)).map(|_| value)
    }

    /// Whether the caller gave none.
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Fails if there is no place.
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

    /// Does nothing if there is no place.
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
    /// Whether the caller gave none.
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Fails if it is null.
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
    /// Without the terminator.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.terminated().map(CStr::to_bytes)
    }

    /// Fails if it is null.
    pub fn terminated(&self) -> Result<&CStr> {
        ensure(!self.0.is_null(), Error::INVALID_VALUE)?;
        // SAFETY: not null, so the caller gave a terminated string.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }

    /// Fails unless it is UTF-8.
    pub fn get(&self) -> Result<&str> {
        str::from_utf8(self.bytes()?).map_err(|_| Error::INVALID_VALUE)
    }
}

/// The buffer in a launch's `extra` list, which is pairs of a key and a value, if it has one.
///
/// # Safety
/// The list is null or goes on until its key for the end, and its values point to what their keys say.
pub unsafe fn packed_arguments(extra: &In<usize>) -> Result<Option<&[u8]>> {
    const END: usize = 0;
    const BUFFER: usize = 1;
    const BUFFER_SIZE: usize = 2;
    let (mut buffer, mut size) = (0, 0);
    // SAFETY: the caller's promise.
    unsafe {
        for index in (0..).step_by(2).take_while(|_| !extra.is_null()) {
            match extra.at(index)? {
                END => break,
                BUFFER => buffer = extra.at(index + 1)?,
                BUFFER_SIZE => size = In(extra.at(index + 1)? as *const usize).get()?,
                _ => return Err(Error::INVALID_VALUE),
            }
        }
        Ok((buffer != 0).then(|| std::slice::from_raw_parts(buffer as *const u8, size)))
    }
}
