//! What programs pass to their peers as bytes: addresses, keys and metadata.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use crate::error::Result;
use crate::region::Region;
use crate::waiting::detached;
use crate::worker::Worker;

/// A class that is made from its bytes, and pickles as them.
macro_rules! stored {
    ($name:ident { $($methods:tt)* }) => {
        #[pyclass(frozen, eq, module = "gpulane")]
        #[derive(PartialEq)]
        pub struct $name(pub gpulane::$name);

        #[pymethods]
        impl $name {
            #[new]
            fn new(data: std::borrow::Cow<'_, [u8]>) -> Result<Self> {
                Ok(Self(gpulane::$name::from_bytes(&data)?))
            }

            fn __bytes__(&self) -> Vec<u8> {
                self.0.to_bytes()
            }

            fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
                (this.get_type(), (this.get().0.to_bytes(),))
            }

            $($methods)*
        }
    };
}

stored!(Address {
    #[getter]
    fn worker_id(&self) -> u64 {
        self.0.worker().into()
    }

    #[getter]
    fn host_name(&self) -> &str {
        self.0.host_name()
    }

    fn __repr__(&self) -> String {
        format!("<gpulane.Address of {}>", self.0)
    }
});

stored!(RemoteKey {
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }
});

stored!(Metadata {
    #[staticmethod]
    fn of(py: Python<'_>, worker: &Worker, regions: &Bound<'_, PyDict>) -> Result<Self> {
        let mut metadata = detached(py, || gpulane::Metadata::new(&worker.0))?;
        for (name, region) in regions {
            let (name, region): (String, _) = (name.extract()?, region.cast_into::<Region>().map_err(PyErr::from)?);
            metadata = region.get().with(|region| metadata.region(name, region))??;
        }
        Ok(Self(metadata))
    }

    #[getter]
    fn address(&self) -> Address {
        Address(self.0.address().clone())
    }

    #[getter]
    fn keys<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        pyo3::types::IntoPyDict::into_py_dict(self.0.keys().map(|(name, key)| (name, RemoteKey(key))), py)
    }
});
