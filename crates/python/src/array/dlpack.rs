//! DLPack. The capsule is kept unconsumed, so its own destructor gives the memory back.

use std::ffi::c_void;

use gpulane::DataType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::{Described, Place, Strided, data_type};
use crate::error::{Result, invalid};
use crate::stream::{Framework, LEGACY};

/// `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Tensor {
    data: u64,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const isize,
    strides: *const isize,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*const c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// Flags: read-only, and a copy, whose changes would be lost.
const NOT_WRITABLE: u64 = 1 | 2;

/// Values of `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

pub fn describe<'py>(object: &Bound<'py, PyAny>) -> Result<Option<Described<'py>>> {
    let py = object.py();
    let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else { return Ok(None) };
    let (place, framework) =
        match object.call_method0(intern!(py, "__dlpack_device__"))?.extract::<(i32, i32)>()?.0 {
            CPU | CUDA_HOST => (Place::Host, Framework::None),
            CUDA | CUDA_MANAGED => (Place::Cuda, Framework::DefaultStream),
            other => {
                return Err(invalid(format!(
                    "the array is on a device of DLPack type {other}, not on a CPU or CUDA"
                )));
            }
        };
    let options = PyDict::new(py);
    options.set_item("stream", (place == Place::Cuda).then_some(LEGACY))?;
    options.set_item("max_version", (1, 0))?;
    let owner = match export.call((), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            options.del_item("max_version").and_then(|()| export.call((), Some(&options)))
        }
        exported => exported,
    }?;
    let capsule = owner.cast::<PyCapsule>().map_err(PyErr::from)?;
    // SAFETY: a capsule's name says what it points to, and `owner` keeps that. Every version begins with its number.
    let (tensor, flags) = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() != 1 => {
                return Err(invalid("the array's DLPack is not of version 1"));
            }
            Ok(pointer) => {
                (&pointer.cast::<Versioned>().as_ref().tensor, pointer.cast::<Versioned>().as_ref().flags)
            }
            Err(_) => (capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref(), 0),
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if !bits.is_multiple_of(8) {
        return Err(invalid(format!("the array's elements have {bits} bits, which are no whole bytes")));
    }
    let list = |numbers: *const isize| {
        // SAFETY: each list has `ndim` numbers, or is null.
        (!numbers.is_null()).then(|| unsafe { std::slice::from_raw_parts(numbers, tensor.ndim as usize) })
    };
    let (size, first) = (bits / 8, tensor.data.wrapping_add(tensor.byte_offset));
    let items = Strided::new(first, size, list(tensor.shape).unwrap_or(&[]), list(tensor.strides), size)?;
    let data_type = match (tensor.code, tensor.lanes) {
        (code @ 0..=2, 1) => data_type(b"iuf"[usize::from(code)], size),
        (4, 1) => Some(DataType::Bf16),
        _ => None,
    };
    // JAX's arrays are immutable, but its capsules do not say so.
    let is_writable = flags & NOT_WRITABLE == 0 && !object.get_type().module()?.to_cow()?.starts_with("jax");
    Ok(Some(Described { items, data_type, is_writable, place, framework, owner }))
}
