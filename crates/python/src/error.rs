//! The library's errors as Python's exceptions.

use std::fmt::Display;

use gpulane::topology::TopologyError;
use gpulane::{BatchFault, Error, Failure};
use pyo3::prelude::*;

mod classes {
    pyo3::import_exception!(gpulane._errors, CancelledError);
    pyo3::import_exception!(gpulane._errors, CudaError);
    pyo3::import_exception!(gpulane._errors, Error);
    pyo3::import_exception!(gpulane._errors, InvalidArgumentError);
    pyo3::import_exception!(gpulane._errors, PeerError);
    pyo3::import_exception!(gpulane._errors, RefusedError);
    pyo3::import_exception!(gpulane._errors, TimeoutError);
    pyo3::import_exception!(gpulane._errors, WrongTypeError);
}

/// An exception to raise. Making one needs no GIL.
pub struct Raised(PyErr);

pub type Result<T> = std::result::Result<T, Raised>;

pub fn invalid(reason: impl Display) -> Raised {
    Raised(classes::InvalidArgumentError::new_err(reason.to_string()))
}

pub fn wrong_type(expected: &str, object: &Bound<'_, PyAny>) -> Raised {
    let name = object.get_type().fully_qualified_name().map_or("object".into(), |name| name.to_string());
    Raised(classes::WrongTypeError::new_err(format!("expected {expected}, not {name}")))
}

impl Raised {
    /// Turns what another library raised for `object` into one of ours. Ctrl-C and the like pass through.
    pub fn blame(self, expected: &str, object: &Bound<'_, PyAny>) -> Self {
        let py = object.py();
        if self.0.is_instance_of::<classes::Error>(py)
            || !self.0.is_instance_of::<pyo3::exceptions::PyException>(py)
        {
            return self;
        }
        let ours = format!("{}: {}", wrong_type(expected, object).0.value(py), self.0.value(py));
        let ours = classes::WrongTypeError::new_err(ours);
        ours.set_cause(py, Some(self.0));
        Self(ours)
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::with_suffix(error, "")
    }
}

impl Raised {
    pub fn with_suffix(error: Error, suffix: &str) -> Self {
        let message = format!("{error}{suffix}");
        Self(match error {
            Error::Refused(_)
            | Error::Batch { fault: BatchFault::Refused(_) | BatchFault::Deregistered, .. } => {
                classes::RefusedError::new_err(message)
            }
            Error::InvalidArgument { .. }
            | Error::Batch { .. }
            | Error::Config { .. }
            | Error::Limit { .. }
            | Error::Malformed { .. }
            | Error::Mismatch { .. }
            | Error::NoSuchDevice { .. }
            | Error::TooShort { .. }
            | Error::Topology(_)
            | Error::Version { .. } => classes::InvalidArgumentError::new_err(message),
            Error::PeerLost { .. }
            | Error::Aborted
            | Error::Closed
            | Error::Declined
            | Error::Key { .. }
            | Error::Protocol { .. }
            | Error::RankFailed { .. }
            | Error::RankLost { .. }
            | Error::Unreachable { .. } => classes::PeerError::new_err(message),
            Error::Timeout => classes::TimeoutError::new_err(message),
            Error::Cancelled => classes::CancelledError::new_err(message),
            Error::Cuda(_) => classes::CudaError::new_err(message),
            _ => classes::Error::new_err(message),
        })
    }
}

impl<B> From<Failure<B>> for Raised {
    fn from(failure: Failure<B>) -> Self {
        Error::from(failure).into()
    }
}

impl From<TopologyError> for Raised {
    fn from(error: TopologyError) -> Self {
        Error::from(error).into()
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}
