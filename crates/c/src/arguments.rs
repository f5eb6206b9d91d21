//! Checking what C passes.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use crate::status::gpulane_status_t::GPULANE_ERROR_LIMIT;
use crate::status::{Failure, Result, invalid};

#[inline(always)]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(move || null(name))
}

/// Messages are made out of line, or every call would first store what they are made of.
#[cold]
#[inline(never)]
pub(crate) fn null(name: &str) -> Failure {
    invalid(format_args!("`{name}` is NULL"))
}

#[cold]
#[inline(never)]
fn wrong_size(name: &str, size: usize) -> Failure {
    invalid(format_args!("the struct_size of `{name}` is {size}; set it to sizeof the struct"))
}

/// Sets `*place` to a new handle, or to null if there is a failure.
#[inline]
pub(crate) fn create<T>(place: Option<&mut *mut T>, name: &str, make: impl FnOnce() -> Result<T>) -> Result {
    let place = required(place, name)?;
    *place = std::ptr::null_mut();
    *place = Box::into_raw(Box::new(make()?));
    Ok(())
}

pub(crate) fn natural(number: c_int, name: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid(format_args!("`{name}` is {number}, but cannot be negative")))
}

#[inline]
pub(crate) fn seconds(timeout: f64) -> Result<Duration> {
    if timeout.is_nan() {
        return Err(invalid("a timeout is not a number"));
    } else if timeout < 0.0 {
        return Ok(Duration::MAX);
    }
    Ok(Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX))
}

/// As [`seconds`], for a setting in which 0 is the default.
pub(crate) fn setting(timeout: f64) -> Result<Option<Duration>> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    (timeout != 0.0).then(|| Ok(seconds(timeout)?.clamp(Duration::from_millis(1), YEAR))).transpose()
}

/// What a value of a C enum stands for. `all` has a row for each of its constants.
pub(crate) fn choose<E: Copy, T: Copy>(value: MaybeUninit<E>, name: &str, all: &[(E, T)]) -> Result<T> {
    const { assert!(size_of::<E>() == size_of::<c_int>()) };
    // SAFETY: it has the size of an `int`, which C has given a value.
    let number = |value: MaybeUninit<E>| unsafe { value.as_ptr().cast::<c_int>().read() };
    let known = all.iter().find(|(known, _)| number(MaybeUninit::new(*known)) == number(value));
    known.map(|row| row.1).ok_or_else(|| {
        let kind = std::any::type_name::<E>().rsplit(':').next().unwrap_or_default();
        invalid(format_args!("`{name}` is {}, which is no {kind}", number(value)))
    })
}

#[inline]
pub(crate) fn check_flags(flags: u64, known: u64) -> Result {
    match flags & !known {
        0 => Ok(()),
        others => Err(invalid(format_args!("the flags {others:#x} are unknown, or not for this call"))),
    }
}

pub(crate) fn check_count(count: usize, name: &str, limit: usize) -> Result {
    if count > limit {
        return Err(Failure::new(
            GPULANE_ERROR_LIMIT,
            format!("`{name}`: {count} is above the limit of {limit}"),
        ));
    }
    Ok(())
}

/// # Safety
/// Unless it is null, `items` leads to `count` items that last for `'a`.
#[inline]
pub(crate) unsafe fn array<'a, T>(
    items: *const T,
    count: usize,
    name: &str,
    limit: usize,
) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    check_count(count, name, limit)?;
    let items = required(NonNull::new(items.cast_mut()), name)?;
    if !items.is_aligned() {
        return Err(invalid(format_args!("`{name}` is not aligned")));
    }
    // SAFETY: the caller vouches for them.
    Ok(unsafe { std::slice::from_raw_parts(items.as_ptr(), count) })
}

/// # Safety
/// Unless it is null, `text` is a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller vouches for it.
    let text = unsafe { CStr::from_ptr(required(NonNull::new(text.cast_mut()), name)?.as_ptr()) };
    // Fortran pads its strings with blanks.
    Ok(text.to_str().map_err(|_| invalid(format_args!("`{name}` is not UTF-8")))?.trim())
}

/// A struct that starts with its `struct_size`, so that later releases can add fields to its end.
///
/// # Safety
/// It does start so, it ends with no padding, and zeros are valid for every field.
pub(crate) unsafe trait Extensible: Sized {
    /// Its size in the first release that had it. Write the number here before adding a field.
    const FIRST_SIZE: usize = size_of::<Self>();

    #[inline(always)]
    fn zeros() -> Self {
        // SAFETY: the trait's condition.
        unsafe { std::mem::zeroed() }
    }
}

/// # Safety
/// It leads to a `usize`.
#[inline(always)]
pub(crate) unsafe fn struct_size<T: Extensible>(given: NonNull<T>, name: &str) -> Result<usize> {
    /// Far above any real size, so that it catches one that was never set.
    const LARGEST: usize = 4096;
    // SAFETY: the caller vouches for it.
    let size = unsafe { given.cast::<usize>().read_unaligned() };
    if size < T::FIRST_SIZE || size > LARGEST || !size.is_multiple_of(align_of::<T>()) {
        return Err(wrong_size(name, size));
    }
    Ok(size)
}

/// Reads a struct of any release. Fields that the caller's lacks are zero, and those that ours lacks must be.
///
/// # Safety
/// Unless it is null, `given` leads to as many bytes as its first field says.
#[inline(always)]
pub(crate) unsafe fn read<T: Extensible>(given: *const T, name: &str) -> Result<Option<T>> {
    let Some(given) = NonNull::new(given.cast_mut()) else { return Ok(None) };
    // SAFETY: the caller vouches for that many bytes.
    unsafe {
        match struct_size(given, name)? {
            size if size == size_of::<T>() => Ok(Some(given.read_unaligned())),
            size => read_other(given.cast(), size, name).map(Some),
        }
    }
}

/// # Safety
/// There are `size` bytes.
#[cold]
#[inline(never)]
unsafe fn read_other<T: Extensible>(bytes: NonNull<u8>, size: usize, name: &str) -> Result<T> {
    let mut value = T::zeros();
    // SAFETY: the caller vouches for them, and zeros are valid for the rest.
    unsafe {
        if (size_of::<T>()..size).any(|at| bytes.add(at).read() != 0) {
            return Err(invalid(format_args!("`{name}` sets fields of a later release of gpulane")));
        }
        bytes.as_ptr().copy_to((&raw mut value).cast(), size.min(size_of::<T>()));
    }
    Ok(value)
}

/// A struct of the caller's to fill. Its size has been checked, so filling it cannot fail and lose a result.
pub(crate) struct Output<T>(NonNull<T>, usize);

impl<T: Extensible> Output<T> {
    /// # Safety
    /// Unless it is null, `given` leads to as many bytes as its first field says, for as long as this exists.
    #[inline(always)]
    pub(crate) unsafe fn new(given: *mut T, name: &str) -> Result<Option<Self>> {
        // SAFETY: the caller vouches for it.
        NonNull::new(given).map(|given| Ok(Self(given, unsafe { struct_size(given, name) }?))).transpose()
    }

    /// # Safety
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn required(given: *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        required(unsafe { Self::new(given, name) }?, name)
    }

    /// It leaves the size, and the fields of a later release, as they are.
    #[inline(always)]
    pub(crate) fn fill(self, value: T) {
        let Self(place, size) = self;
        // SAFETY: the place has `size` bytes, and its first field is that size.
        unsafe {
            place.cast::<u8>().as_ptr().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
            place.cast::<usize>().write_unaligned(size);
        }
    }
}
