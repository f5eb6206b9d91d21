//! Workers and listeners.

use pyo3::prelude::*;

use crate::array::{Access, Array};
use crate::context::{Context, ordinal_of};
use crate::endpoint::Endpoint;
use crate::error::{Result, wrong_type};
use crate::integers::Natural;
use crate::messages::{self, Received, filter};
use crate::region::Region;
use crate::request::{Output, Request};
use crate::stored::Address;
use crate::waiting::{Native, detached, interruptible};

#[pyclass(frozen, module = "gpulane")]
pub struct Worker(pub Native<gpulane::Worker>);

#[pymethods]
impl Worker {
    #[getter]
    fn context(&self) -> Context {
        Context(self.0.context().clone().into())
    }

    #[getter]
    fn address(&self, py: Python<'_>) -> Result<Address> {
        Ok(Address(detached(py, || self.0.address())?))
    }

    fn connect(&self, peer: &Bound<'_, PyAny>) -> Result<Endpoint> {
        let (py, worker) = (peer.py(), self.0.clone());
        let endpoint = if let Ok(address) = peer.cast::<Address>() {
            let address = address.get().0.clone();
            interruptible(py, move |_| worker.connect(&address))
        } else {
            let at: String = peer.extract().map_err(|_| wrong_type("an Address or 'host:port'", peer))?;
            interruptible(py, move |_| worker.connect_to(at))
        };
        endpoint.map(Endpoint::new)
    }

    fn listen(&self, py: Python<'_>, at: &str) -> Result<Listener> {
        Ok(Listener(detached(py, || self.0.listen(at))?.into()))
    }

    fn reply_to(&self, py: Python<'_>, message: &Received) -> Result<Endpoint> {
        Ok(Endpoint::new(detached(py, || self.0.reply_to(&message.0))?))
    }

    #[pyo3(signature = (tag, array, *, mask=None, stream=None))]
    fn recv(
        &self,
        tag: Option<Natural>,
        array: &Bound<'_, PyAny>,
        mask: Option<Natural>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<Request> {
        let (py, array, gpu) =
            (array.py(), Array::new(array, Access::Write, stream)?, ordinal_of(self.0.context()));
        detached(py, move || Ok(messages::into_array(self.0.recv(filter(tag, mask), array.buffer(gpu)?))))
    }

    #[pyo3(signature = (tag, *, mask=None))]
    fn recv_bytes(&self, py: Python<'_>, tag: Option<Natural>, mask: Option<Natural>) -> Request {
        detached(py, || messages::into_bytes(self.0.recv_bytes(filter(tag, mask))))
    }

    #[pyo3(signature = (tag, *, mask=None))]
    fn probe(&self, py: Python<'_>, tag: Option<Natural>, mask: Option<Natural>) -> Option<Received> {
        detached(py, || self.0.probe(filter(tag, mask))).map(Received)
    }

    #[pyo3(signature = (array, rights="rw"))]
    fn register(&self, array: &Bound<'_, PyAny>, rights: &str) -> Result<Region> {
        Region::new(&self.0, array, rights)
    }

    fn unmap(&self, array: &Bound<'_, PyAny>) -> Result<Request> {
        let (py, array) = (array.py(), Array::new(array, Access::Read, None)?);
        detached(py, move || Ok(Request::new(self.0.unmap(array.whole()?))))
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct Listener(Native<gpulane::Listener>);

#[pymethods]
impl Listener {
    #[getter]
    fn port(&self) -> u16 {
        self.0.local_addr().port()
    }

    fn accept(&self, py: Python<'_>) -> Request {
        detached(py, || Request::giving(self.0.accept(), Output::Endpoint).receiving())
    }
}
