//! Other libraries' arrays as the library's buffers.

pub mod buffer;
mod dlpack;
pub mod interface;
mod strides;
pub mod torch;

use std::sync::Arc;

use gpulane::{After, DataType, Layout, MemoryKind, RecvBuffer};
use pyo3::prelude::*;
use rustix::mm::{MsyncFlags, msync};
pub use strides::Strided;

use crate::deferred::Owner;
use crate::error::{Result, invalid, wrong_type};
use crate::stream::{Framework, Stream, context_of};

const EXPECTED: &str = "an array (DLPack, __cuda_array_interface__ or the buffer protocol)";

pub type Buffer = Box<dyn RecvBuffer>;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// What a protocol says of an array.
pub struct Described<'py> {
    pub items: Strided,
    /// `None` if its elements cannot be reduced.
    pub data_type: Option<DataType>,
    pub is_writable: bool,
    pub place: Place,
    pub framework: Framework,
    /// What keeps the memory.
    pub owner: Bound<'py, PyAny>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    /// CUDA knows it: GPU, managed or pinned memory.
    Cuda,
    /// It is only an address.
    Unknown,
}

/// The type that NumPy's letter for a kind and a size in bytes stand for.
fn data_type(kind: u8, size: usize) -> Option<DataType> {
    use DataType::*;
    let kinds: &[DataType] = match kind {
        b'i' => &[I8, I16, I32, I64],
        b'u' => &[U8, U16, U32, U64],
        b'f' => &[F16, F32, F64],
        _ => &[],
    };
    kinds.iter().copied().find(|known| known.size() == size)
}

pub fn describe<'py>(object: &Bound<'py, PyAny>) -> Result<Described<'py>> {
    let read = || {
        if let Some(tensor) = torch::describe(object)? {
            return Ok(tensor);
        } else if let Ok(memory) = object.cast::<RawBuffer>() {
            return Ok(RawBuffer::describe(memory));
        }
        // A JAX array has every protocol, and each fails for some arrays.
        let mut failure = None;
        for protocol in [interface::with_stream, buffer::describe, dlpack::describe, interface::describe] {
            match protocol(object) {
                Ok(Some(described)) => return Ok(described),
                Ok(None) => {}
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.unwrap_or_else(|| wrong_type(EXPECTED, object)))
    };
    read().map_err(|error| error.blame(EXPECTED, object))
}

/// An array's memory, which it keeps alive. Using it needs no GIL.
pub struct Array {
    /// Its lowest address, and the bytes from there to its end.
    start: u64,
    extent: usize,
    /// `None` if it is contiguous.
    layout: Option<Layout>,
    pub item_size: usize,
    pub data_type: Option<DataType>,
    pub is_writable: bool,
    pub place: Place,
    pub stream: Option<Stream>,
    owner: Option<Arc<Owner>>,
}

impl Array {
    /// `stream` is the caller's argument of that name.
    pub fn new(object: &Bound<'_, PyAny>, access: Access, stream: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        Self::with_framework(object, access, stream).map(|(array, _)| array)
    }

    pub fn with_framework(
        object: &Bound<'_, PyAny>,
        access: Access,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> Result<(Self, Framework)> {
        let Described { items, data_type, is_writable, place, framework, owner } = describe(object)?;
        if access == Access::Write && !is_writable {
            return Err(invalid("the array is read-only, so it cannot be a destination"));
        } else if access == Access::Write && items.is_broadcast() {
            return Err(invalid(
                "the array is broadcast: its elements share memory, so it cannot be a destination",
            ));
        }
        let ((start, extent, layout), item_size) = (items.bytes()?, items.item_size);
        let stream = framework.stream(object.py(), stream).map_err(|error| error.blame(EXPECTED, object))?;
        let owner = Some(Arc::new(Owner::new(owner)));
        Ok((
            Self { start, extent, layout, item_size, data_type, is_writable, place, stream, owner },
            framework,
        ))
    }

    pub fn require_contiguous(&self, what: &str) -> Result<()> {
        let strided = || invalid(format!("{what} must be contiguous in C order, and this array is strided"));
        self.layout.as_ref().map_or(Ok(()), |_| Err(strided()))
    }

    /// For a kernel that is queued on its stream during this call. Holding a tensor until that has run would keep its memory
    /// from the work that the program queues meanwhile. The caller keeps what this gives until the launch.
    pub fn lend_to_a_kernel(&mut self) -> impl Sized + use<> {
        self.owner.take_if(|_| self.stream.is_some_and(Stream::orders_frees))
    }

    /// All the bytes from its first to its last, gaps included.
    pub fn whole(&self) -> Result<gpulane::RawBuffer> {
        // SAFETY: the owner keeps the memory, or else the order of its stream does. As with any array library, the program orders its own uses of it.
        let raw = unsafe { gpulane::RawBuffer::with_owner(self.start, self.extent, self.owner.clone()) }?;
        if self.extent == 0 || raw.kind() != MemoryKind::Host {
            return Ok(raw);
        }
        let (start, skipped) = (self.start, self.start as usize % rustix::param::page_size());
        let is_mapped = || {
            // SAFETY: with this flag it changes nothing, and only fails if a page is not mapped.
            unsafe { msync((start as usize - skipped) as _, self.extent + skipped, MsyncFlags::ASYNC) }
                .is_ok()
        };
        match self.place {
            Place::Cuda => Err(invalid(format!("CUDA knows no memory at {start:#x}; was the array freed?"))),
            Place::Unknown if !is_mapped() => {
                Err(invalid(format!("this process has no memory of {} bytes at {start:#x}", self.extent)))
            }
            _ => Ok(raw),
        }
    }

    /// Its elements, within a buffer of its [whole](Self::whole) memory.
    pub fn select(&self, whole: impl RecvBuffer) -> Buffer {
        match &self.layout {
            Some(layout) => Box::new(layout.over(whole)),
            None => Box::new(whole),
        }
    }

    /// Its elements, after the work on its stream. `gpu` is the worker's.
    pub fn buffer(&self, gpu: Option<usize>) -> Result<Buffer> {
        let whole = self.whole()?;
        let stream = self.stream.filter(|_| self.extent > 0);
        Ok(
            match stream
                .map(|stream| stream.for_memory(whole.kind(), whole.ordinal().or(gpu)))
                .transpose()?
                .flatten()
            {
                Some(stream) => self.select(After::new(&stream, whole)),
                None => self.select(whole),
            },
        )
    }

    /// As [`buffer`](Self::buffer). A collective's ranks must agree on the place, which no address tells of an empty array.
    pub fn operand(&self, gpu: Option<usize>) -> Result<Buffer> {
        match gpu.filter(|_| self.extent == 0 && self.place == Place::Cuda) {
            Some(ordinal) => Ok(Box::new(context_of(ordinal)?.alloc::<u8>(0)?)),
            None => self.buffer(gpu),
        }
    }
}

#[pyclass(frozen, module = "gpulane")]
pub struct RawBuffer {
    #[pyo3(get)]
    ptr: u64,
    #[pyo3(get)]
    nbytes: usize,
    _owner: Option<Py<PyAny>>,
}

impl RawBuffer {
    fn describe<'py>(this: &Bound<'py, Self>) -> Described<'py> {
        Described {
            items: Strided::contiguous(this.get().ptr, this.get().nbytes, 1),
            data_type: None,
            is_writable: true,
            place: Place::Unknown,
            framework: Framework::None,
            owner: this.clone().into_any(),
        }
    }
}

#[pymethods]
impl RawBuffer {
    #[new]
    fn new(ptr: u64, nbytes: usize, owner: Option<Py<PyAny>>) -> Self {
        Self { ptr, nbytes, _owner: owner }
    }
}
