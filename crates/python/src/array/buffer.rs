//! The buffer protocol.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::{Described, Place, Strided, data_type};
use crate::error::{Result, invalid};
use crate::stream::Framework;

/// `Py_buffer`. It joined the stable ABI in 3.11 just as 3.10 has it, so PyO3 leaves it out of a module for 3.10.
#[repr(C)]
struct View {
    buf: *mut c_void,
    obj: *mut PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

/// `PyBUF_RECORDS_RO`: with a format, a shape and strides, and no pointers to follow.
const RECORDS: c_int = 0x1c;

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

pub fn describe<'py>(object: &Bound<'py, PyAny>) -> Result<Option<Described<'py>>> {
    // SAFETY: the object is alive, and we have the GIL.
    if unsafe { PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    // While this view lives, the object cannot move its memory.
    let (owner, mut view) = (PyMemoryView::from(object)?.into_any(), MaybeUninit::<View>::uninit());
    // SAFETY: on success a memoryview fills every field, with `ndim` numbers in each list, and they hold until the release.
    unsafe {
        if PyObject_GetBuffer(owner.as_ptr(), view.as_mut_ptr(), RECORDS) != 0 {
            return Err(PyErr::fetch(object.py()).into());
        }
        let view = view.assume_init_mut();
        let list = |numbers| {
            if view.ndim == 0 { &[] } else { std::slice::from_raw_parts(numbers, view.ndim as usize) }
        };
        let items = Strided::new(
            view.buf as u64,
            view.itemsize as usize,
            list(view.shape),
            Some(list(view.strides)),
            1,
        );
        let (kind, is_writable) = (kind_of(CStr::from_ptr(view.format).to_bytes()), view.readonly == 0);
        PyBuffer_Release(view);
        let items = items?;
        let data_type = data_type(kind?, items.item_size);
        Ok(Some(Described {
            items,
            data_type,
            is_writable,
            place: Place::Host,
            framework: Framework::None,
            owner,
        }))
    }
}

/// NumPy's letter for a format of the `struct` module.
fn kind_of(format: &[u8]) -> Result<u8> {
    // Colons enclose the names of fields.
    if format.split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O')) {
        return Err(invalid("the array holds Python objects, which mean nothing in another process"));
    }
    Ok(match format {
        [letter] | [b'@' | b'=' | b'<', letter] if b"bhilqn".contains(letter) => b'i',
        [letter] | [b'@' | b'=' | b'<', letter] if b"BHILQN".contains(letter) => b'u',
        [letter] | [b'@' | b'=' | b'<', letter] if b"efd".contains(letter) => b'f',
        _ => b'V',
    })
}
