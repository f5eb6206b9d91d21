//! `__cuda_array_interface__`.

use pyo3::intern;
use pyo3::prelude::*;

use super::{Described, Place, Strided, data_type};
use crate::error::{Result, invalid};
use crate::stream::Framework;

fn interface_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))
}

fn optional<'py>(interface: &Bound<'py, PyAny>, key: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    interface
        .call_method1(intern!(interface.py(), "get"), (key,))
        .map(|value| Some(value).filter(|value| !value.is_none()))
}

/// The stream that the array's work is on now. CuPy gives its current one.
pub fn stream(object: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    let Some(interface) = interface_of(object)? else { return Ok(None) };
    optional(&interface, "stream")?.map(|stream| stream.extract()).transpose()
}

/// Only version 3 says what to wait for. For an older one, DLPack is safer if the array has that too.
pub fn with_stream<'py>(object: &Bound<'py, PyAny>) -> Result<Option<Described<'py>>> {
    match interface_of(object)? {
        Some(interface) if interface.contains("stream")? => {
            read(object, &interface, Framework::Interface(object.clone().unbind())).map(Some)
        }
        _ => Ok(None),
    }
}

pub fn describe<'py>(object: &Bound<'py, PyAny>) -> Result<Option<Described<'py>>> {
    interface_of(object)?.map(|interface| read(object, &interface, Framework::DefaultStream)).transpose()
}

fn read<'py>(
    object: &Bound<'py, PyAny>,
    interface: &Bound<'py, PyAny>,
    framework: Framework,
) -> Result<Described<'py>> {
    let (ptr, is_read_only): (u64, Bound<'_, PyAny>) = interface.get_item("data")?.extract()?;
    let name: String = interface.get_item("typestr")?.extract()?;
    let size = name.get(2..).and_then(|size| size.parse().ok()).filter(|_| !name.contains(['O', 'U']));
    let size = size.ok_or_else(|| invalid(format!("the array's type {name:?} is not one of plain bytes")))?;
    if optional(interface, "mask")?.is_some() {
        return Err(invalid("the array has a mask, which a transfer would lose"));
    }
    let shape: Vec<isize> = interface.get_item("shape")?.extract()?;
    let strides: Option<Vec<isize>> =
        optional(interface, "strides")?.map(|strides| strides.extract()).transpose()?;
    Ok(Described {
        items: Strided::new(ptr, size, &shape, strides.as_deref(), 1)?,
        data_type: data_type(name.as_bytes()[1], size).filter(|_| !name.starts_with('>')),
        is_writable: !is_read_only.is_truthy()?,
        place: Place::Cuda,
        framework,
        owner: object.clone(),
    })
}
