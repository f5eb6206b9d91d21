//! Endpoints: messages, puts, gets and batches to one peer.

use gpulane::{Atomic, Counters};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::array::{Access, Array, Buffer};
use crate::batch::Batch;
use crate::context::ordinal_of;
use crate::error::{Result, invalid};
use crate::integers::Natural;
use crate::messages::{self, Received, filter};
use crate::request::{Output, Request};
use crate::stored::RemoteKey;
use crate::topology::Path;
use crate::waiting::{Native, detached};

/// A tag and its bytes.
pub type Notification<'a> = Option<(Natural, std::borrow::Cow<'a, [u8]>)>;

pub fn counters_as_dict(py: Python<'_>, counters: Counters) -> PyResult<Bound<'_, PyDict>> {
    macro_rules! fields {
        ($($field:ident)*) => { [$((stringify!($field), counters.$field)),*] };
    }
    fields!(
        sent received bytes_sent bytes_received eager_bytes zero_copy_bytes bounced_bytes staged_bytes atomics failures
        mappings_opened mappings_evicted
    )
    .into_py_dict(py)
}

#[pyclass(frozen, module = "gpulane")]
pub struct Endpoint(pub Native<gpulane::Endpoint>);

impl Endpoint {
    pub fn new(endpoint: gpulane::Endpoint) -> Self {
        Self(endpoint.into())
    }

    fn gpu(&self) -> Option<usize> {
        ordinal_of(self.0.worker().context())
    }

    fn post(
        &self,
        (array, access): (&Bound<'_, PyAny>, Access),
        stream: Option<&Bound<'_, PyAny>>,
        post: impl FnOnce(Buffer) -> Request + Send,
    ) -> Result<Request> {
        let (py, array) = (array.py(), Array::new(array, access, stream)?);
        detached(py, move || array.buffer(self.gpu()).map(post))
    }
}

#[pymethods]
impl Endpoint {
    #[pyo3(signature = (tag, array, *, stream=None))]
    fn send(
        &self,
        tag: Natural,
        array: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        self.post((array, Access::Read), stream, |buffer| Request::new(self.0.send(tag.0, buffer)))
    }

    #[pyo3(signature = (tag, array, *, mask=None, stream=None))]
    fn recv(
        &self,
        tag: Option<Natural>,
        array: &Bound<'_, PyAny>,
        mask: Option<Natural>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        self.post((array, Access::Write), stream, |buffer| {
            messages::into_array(self.0.recv(filter(tag, mask), buffer))
        })
    }

    #[pyo3(signature = (tag, *, mask=None))]
    fn recv_bytes(&self, py: Python<'_>, tag: Option<Natural>, mask: Option<Natural>) -> Request {
        detached(py, || messages::into_bytes(self.0.recv_bytes(filter(tag, mask))))
    }

    #[pyo3(signature = (tag, *, mask=None))]
    fn probe(&self, py: Python<'_>, tag: Option<Natural>, mask: Option<Natural>) -> Option<Received> {
        detached(py, || self.0.probe(filter(tag, mask))).map(Received)
    }

    #[pyo3(signature = (array, key, offset=Natural(0), *, notify=None, stream=None))]
    fn put(
        &self,
        array: &Bound<'_, PyAny>,
        key: &RemoteKey,
        offset: Natural,
        notify: Notification<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        self.post((array, Access::Read), stream, |buffer| {
            Request::new(match notify {
                Some((tag, bytes)) => self.0.put_notify(buffer, &key.0, offset.0 as usize, tag.0, &bytes),
                None => self.0.put(buffer, &key.0, offset.0 as usize),
            })
        })
    }

    #[pyo3(signature = (array, key, offset=Natural(0), *, notify=None, stream=None))]
    fn get(
        &self,
        array: &Bound<'_, PyAny>,
        key: &RemoteKey,
        offset: Natural,
        notify: Notification<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        self.post((array, Access::Write), stream, |buffer| {
            Request::new(match notify {
                Some((tag, bytes)) => self.0.get_notify(buffer, &key.0, offset.0 as usize, tag.0, &bytes),
                None => self.0.get(buffer, &key.0, offset.0 as usize),
            })
        })
    }

    #[pyo3(signature = (key, offset, op, value, *, expected=None))]
    fn atomic(
        &self,
        py: Python<'_>,
        key: &RemoteKey,
        offset: Natural,
        op: &str,
        value: Natural,
        expected: Option<Natural>,
    ) -> Result<Request> {
        let op = match (op, expected) {
            ("add", None) => Atomic::Add(value.0),
            ("and", None) => Atomic::And(value.0),
            ("or", None) => Atomic::Or(value.0),
            ("xor", None) => Atomic::Xor(value.0),
            ("swap", None) => Atomic::Swap(value.0),
            ("compare_swap", Some(expected)) => Atomic::CompareSwap { expected: expected.0, new: value.0 },
            _ => {
                return Err(invalid(
                    "an atomic is add, and, or, xor, swap or compare_swap. The last needs `expected`, and no other takes it",
                ));
            }
        };
        Ok(detached(py, || Request::giving(self.0.atomic(&key.0, offset.0 as usize, op), Output::Word)))
    }

    #[pyo3(signature = (batch, *, notify=None, stream=None))]
    fn put_batch(
        &self,
        py: Python<'_>,
        batch: &Batch,
        notify: Notification<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        batch.post(py, (Access::Read, self.gpu()), notify, stream, |batch| self.0.put_batch(batch))
    }

    #[pyo3(signature = (batch, *, notify=None, stream=None))]
    fn get_batch(
        &self,
        py: Python<'_>,
        batch: &Batch,
        notify: Notification<'_>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        batch.post(py, (Access::Write, self.gpu()), notify, stream, |batch| self.0.get_batch(batch))
    }

    fn fence(&self, py: Python<'_>) {
        detached(py, || self.0.fence());
    }

    fn flush(&self, py: Python<'_>) -> Request {
        detached(py, || Request::new(self.0.flush()))
    }

    fn close(&self, py: Python<'_>) -> Request {
        detached(py, || Request::new(self.0.close()))
    }

    fn abort(&self, py: Python<'_>) {
        detached(py, || self.0.abort());
    }

    fn status(&self, py: Python<'_>) -> Result<()> {
        Ok(detached(py, || self.0.status())?)
    }

    #[getter]
    fn path(&self) -> Path {
        Path(self.0.path().clone())
    }

    #[getter]
    fn fallback(&self, py: Python<'_>) -> Option<String> {
        detached(py, || self.0.fallback())
    }

    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        counters_as_dict(py, detached(py, || self.0.counters()))
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Endpoint to {}>", self.0.path().peer())
    }
}
