//! Whole numbers from Python: one, or a list or array of them.

use std::borrow::Cow;

use bytemuck::Pod;
use gpulane::DataType;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyTuple};

use crate::array::{Place, buffer, describe};
use crate::error::{Raised, Result, invalid, wrong_type};

/// A tag, an offset or the like. Anything else is one of our exceptions.
#[derive(Clone, Copy, Default)]
pub struct Natural(pub u64);

impl FromPyObject<'_, '_> for Natural {
    type Error = Raised;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self> {
        object
            .extract()
            .map(Self)
            .map_err(|error| Raised::from(error).blame("an integer from 0 to 2**64 - 1", &object))
    }
}

pub fn is_sequence(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyRange>()
}

/// Calls `with` on the numbers of a list, or of a host array in C order. An array as wide as `T` is not copied, and a negative
/// number in it reads as a large one.
pub fn with_integers<T, R>(object: &Bound<'_, PyAny>, with: impl FnOnce(&[T]) -> Result<R>) -> Result<R>
where
    T: Pod + TryFrom<u64>,
{
    let too_large = |number: &dyn std::fmt::Display| {
        invalid(format!("{number} is out of range for an index, an offset or a size"))
    };
    if is_sequence(object) {
        let convert = |item: PyResult<Bound<'_, PyAny>>| {
            let Natural(number) = item?.extract()?;
            T::try_from(number).map_err(|_| too_large(&number))
        };
        return with(&object.try_iter()?.map(convert).collect::<Result<Vec<T>>>()?);
    }
    // NumPy's are the usual ones, and asking for the other protocols first takes longer than reading a few.
    let array = buffer::describe(object).ok().flatten().map_or_else(|| describe(object), Ok)?;
    let ((start, len, layout), size) = (array.items.bytes()?, array.items.item_size);
    if len == 0 {
        return with(&[]);
    } else if array.place != Place::Host {
        return Err(invalid("indices must be in host memory"));
    } else if layout.is_some() || !start.is_multiple_of(size as u64) {
        return with_integers(
            &object.py().import("numpy")?.call_method1("array", (object,))?.call_method0("ravel")?,
            with,
        );
    }
    // SAFETY: `array.owner` keeps these bytes until this returns.
    let bytes = unsafe { std::slice::from_raw_parts(start as *const u8, len) };
    macro_rules! converted {
        ($from:ty) => {{
            let numbers: &[$from] = bytemuck::cast_slice(bytes);
            // Unlike a check of each, these two passes run on the CPU's vector units.
            let fits = |bits: $from| u64::try_from(bits).is_ok_and(|bits| T::try_from(bits).is_ok());
            if !fits(numbers.iter().fold(0, |bits, number| bits | number)) {
                return Err(too_large(
                    numbers.iter().find(|&&number| !fits(number)).expect("one set the bit"),
                ));
            }
            Cow::Owned(
                numbers
                    .iter()
                    .map(|&number| {
                        bytemuck::pod_read_unaligned(&(number as u64).to_le_bytes()[..size_of::<T>()])
                    })
                    .collect(),
            )
        }};
    }
    use DataType::*;
    #[allow(
        clippy::useless_conversion,
        clippy::unnecessary_fallible_conversions,
        reason = "the macro is for every type"
    )]
    let numbers: Cow<[T]> = match array.data_type {
        Some(I32 | U32 | I64 | U64) if size == size_of::<T>() => Cow::Borrowed(bytemuck::cast_slice(bytes)),
        Some(I64) => converted!(i64),
        Some(U64) => converted!(u64),
        Some(I32) => converted!(i32),
        Some(U32) => converted!(u32),
        Some(I16) => converted!(i16),
        Some(U16) => converted!(u16),
        Some(I8) => converted!(i8),
        Some(U8) => converted!(u8),
        _ => return Err(wrong_type("integers", object)),
    };
    with(&numbers)
}
