//! Which CUDA stream a transfer follows.

use std::sync::{Arc, OnceLock};

use gpulane::cudarc::driver::{CudaStream, result, sys};
use gpulane::{Context, MemoryKind};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBool;

use crate::array::{interface, torch};
use crate::error::{Raised, Result, invalid, wrong_type};

/// `CU_STREAM_LEGACY`, which is how DLPack and the array interface name the default stream.
pub const LEGACY: usize = 1;

/// Who knows the current stream for an array.
pub enum Framework {
    None,
    /// With the tensor's GPU, if it is on one.
    Torch(Option<usize>),
    /// An array whose `__cuda_array_interface__` names it.
    Interface(Py<PyAny>),
    /// The array's own work is ordered before the default stream.
    DefaultStream,
}

/// A stream's handle, for the length of one call.
#[derive(Clone, Copy)]
pub struct Stream {
    handle: usize,
    /// Its GPU, if it is PyTorch's current stream. That need not be the array's.
    ordinal: Option<usize>,
    /// Whether the caller named it. Pageable memory follows only such a stream, as copies to it are synchronous.
    is_named: bool,
}

impl Framework {
    /// The stream that the argument `stream=` means: `None` is the current one, and `False` none.
    pub fn stream(&self, py: Python<'_>, named: Option<&Bound<'_, PyAny>>) -> Result<Option<Stream>> {
        let current = |handle, ordinal| Stream { handle, ordinal, is_named: false };
        Ok(match (named, self) {
            (Some(named), _) if named.is(&*PyBool::new(py, false)) => None,
            (Some(named), _) => Some(Stream { handle: handle_of(named)?, ordinal: None, is_named: true }),
            (None, Self::None) => None,
            (None, &Self::Torch(ordinal)) => {
                torch::current_stream(py, ordinal)?.map(|(handle, ordinal)| current(handle, Some(ordinal)))
            }
            (None, Self::Interface(array)) => {
                interface::stream(array.bind(py))?.map(|handle| current(handle, None))
            }
            (None, Self::DefaultStream) => Some(current(LEGACY, None)),
        })
    }
}

/// A bare number is refused, as the driver would follow a wrong one.
fn handle_of(stream: &Bound<'_, PyAny>) -> Result<usize> {
    let (py, expected) = (stream.py(), "a stream of PyTorch or CuPy, or an object with __cuda_stream__");
    let read = || -> PyResult<Option<usize>> {
        for name in [intern!(py, "cuda_stream"), intern!(py, "ptr")] {
            // CuPy's memory has a `ptr` too.
            if let Some(handle) =
                stream.getattr_opt(name)?.filter(|_| stream.hasattr("synchronize").unwrap_or(false))
            {
                return handle.extract().map(Some);
            }
        }
        let Some(protocol) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? else { return Ok(None) };
        protocol.call0()?.extract::<(u32, usize)>().map(|(_, handle)| Some(handle))
    };
    read()
        .map_err(|error| Raised::from(error).blame(expected, stream))?
        .ok_or_else(|| wrong_type(expected, stream))
}

/// A context of this GPU with the default settings, for its CUDA context. It is never closed, as frameworks' are not.
pub fn context_of(ordinal: usize) -> Result<&'static Context> {
    static ALL: OnceLock<Vec<Context>> = OnceLock::new();
    if ALL.get().is_none() {
        _ = ALL.set(Context::builder().share_pool(false).open_all()?);
    }
    ALL.get().and_then(|all| all.get(ordinal)).ok_or_else(|| invalid(format!("there is no GPU {ordinal}")))
}

impl Stream {
    /// Whether it is PyTorch's current one. Its allocator gives a freed tensor's memory only to later work there.
    pub fn orders_frees(self) -> bool {
        self.ordinal.is_some()
    }

    /// cudarc's form of it, if memory of this `kind` follows it. `ordinal` is the memory's GPU, or else the worker's.
    pub fn for_memory(self, kind: MemoryKind, ordinal: Option<usize>) -> Result<Option<Arc<CudaStream>>> {
        (self.is_named || kind != MemoryKind::Host).then(|| self.on(ordinal)).transpose()
    }

    pub fn on(self, ordinal: Option<usize>) -> Result<Arc<CudaStream>> {
        let unknown = || invalid("neither the array nor the context has a GPU, so the stream's is unknown");
        let cuda = context_of(self.ordinal.or(ordinal).ok_or_else(unknown)?)?.cuda()?;
        let handle = if self.handle == LEGACY { 0 } else { self.handle };
        // SAFETY: a framework has given it, and keeps it during this call. The library only records an event on it.
        Ok(unsafe { cuda.wrap_borrowed_stream(handle as sys::CUstream) })
    }
}

pub fn is_capturing(stream: &CudaStream) -> bool {
    // SAFETY: the stream is alive. cudarc's own method would change the thread's current GPU.
    let status = || unsafe { result::stream::is_capturing(stream.cu_stream()) };
    !stream.cu_stream().is_null() && status().is_ok_and(|status| status as u32 != 0)
}
