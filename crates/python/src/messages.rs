//! What the receives of workers and endpoints share.

use gpulane::TagFilter;
use pyo3::prelude::*;

use crate::array::Buffer;
use crate::integers::Natural;
use crate::request::{Output, Request};

/// `None` is any tag. With a mask, only its bits are compared.
pub fn filter(tag: Option<Natural>, mask: Option<Natural>) -> TagFilter {
    tag.map_or(TagFilter::ANY, |tag| TagFilter::masked(tag.0, mask.map_or(u64::MAX, |mask| mask.0)))
}

pub fn into_array(request: gpulane::RecvRequest<Buffer>) -> Request {
    Request::giving(request, |(_, received)| Output::Received(received)).receiving()
}

pub fn into_bytes(request: gpulane::Request<(), (Vec<u8>, gpulane::Received)>) -> Request {
    Request::giving(request, |(bytes, received)| Output::Bytes(bytes, received)).receiving()
}

#[pyclass(frozen, module = "gpulane")]
pub struct Received(pub gpulane::Received);

#[pymethods]
impl Received {
    #[getter]
    fn tag(&self) -> u64 {
        self.0.tag()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    #[getter]
    fn sender(&self) -> u64 {
        self.0.sender().into()
    }

    #[getter]
    fn protocol(&self) -> String {
        self.0.protocol().to_string()
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Received tag {}, {} bytes, {}>", self.0.tag(), self.0.len(), self.0.protocol())
    }
}
