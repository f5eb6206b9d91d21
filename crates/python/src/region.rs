//! Registered arrays.

use std::sync::Arc;

use gpulane::{MemoryKind, RegionSlice, Rights};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::{Access, Array, Buffer};
use crate::context::ordinal_of;
use crate::error::{Result, invalid};
use crate::request::Request;
use crate::stored::RemoteKey;
use crate::stream::Framework;
use crate::waiting::{Native, detached};

/// What a batch needs to know of the array behind a region.
#[derive(Clone)]
pub struct Origin {
    pub framework: Arc<Framework>,
    pub kind: MemoryKind,
    pub ordinal: Option<usize>,
    pub is_writable: bool,
}

#[pyclass(frozen, module = "gpulane")]
pub struct Region {
    /// Locked only with the GIL, so a fork finds it free.
    region: Native<Mutex<Option<gpulane::Region<Buffer>>>>,
    pub whole: Native<RegionSlice>,
    /// Locked as `region` is.
    pub origin: Mutex<Origin>,
}

impl Region {
    pub fn new(worker: &gpulane::Worker, object: &Bound<'_, PyAny>, rights: &str) -> Result<Self> {
        let (rights, access) = match rights {
            "rw" => (Rights::READ_WRITE, Access::Write),
            "w" => (Rights::WRITE, Access::Write),
            "r" => (Rights::READ, Access::Read),
            "" => (Rights::NONE, Access::Read),
            _ => return Err(invalid(format!("the rights must be 'rw', 'r', 'w' or '', not {rights:?}"))),
        };
        let (array, framework) = Array::with_framework(object, access, None)?;
        array.require_contiguous("a region")?;
        let (region, whole) = detached(object.py(), || {
            let region = worker.register(array.buffer(ordinal_of(worker.context()))?, rights)?;
            array.whole().map(|whole| (region, (whole.kind(), whole.ordinal())))
        })?;
        let origin = Origin {
            framework: framework.into(),
            kind: whole.0,
            ordinal: whole.1,
            is_writable: array.is_writable,
        };
        Ok(Self {
            whole: region.as_slice().into(),
            region: Mutex::new(Some(region)).into(),
            origin: origin.into(),
        })
    }

    pub fn with<T>(&self, call: impl FnOnce(&gpulane::Region<Buffer>) -> T) -> Result<T> {
        self.region.lock().as_ref().map(call).ok_or_else(|| invalid("the region has been deregistered"))
    }
}

#[pymethods]
impl Region {
    #[getter]
    fn key(&self) -> RemoteKey {
        RemoteKey(self.whole.key())
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.whole.len()
    }

    #[getter]
    fn cuda_ordinal(&self) -> Option<usize> {
        self.origin.lock().ordinal
    }

    fn deregister(&self, py: Python<'_>) -> Request {
        let region = self.region.lock().take();
        // It may refer to the array.
        let _framework = std::mem::replace(&mut self.origin.lock().framework, Framework::None.into());
        detached(py, || region.map_or_else(Request::ended, |region| Request::new(region.deregister())))
    }
}
