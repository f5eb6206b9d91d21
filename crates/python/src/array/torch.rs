//! PyTorch's tensors, read directly. Their DLPack runs Python code for each call, and refuses one that requires a gradient.

use gpulane::DataType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::{Described, Place, Strided};
use crate::error::{Result, invalid};
use crate::stream::Framework;

struct Torch {
    tensor: Py<PyAny>,
    cuda: Py<PyAny>,
    /// What Triton calls too. The public call makes a Python object each time. A build for CPUs has none.
    raw_stream: Option<Py<PyAny>>,
    data_types: Vec<(Py<PyAny>, DataType)>,
}

/// PyTorch, once the program has imported it.
fn loaded(py: Python<'_>) -> Option<&Torch> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
    if let Some(torch) = TORCH.get(py) {
        return Some(torch);
    }
    let torch = MODULES.import(py, "sys", "modules").ok()?.get_item(intern!(py, "torch")).ok()??;
    let load = || {
        use DataType::*;
        let names =
            "float32 bfloat16 float16 float64 int64 int32 int16 int8 uint8 uint16 uint32 uint64".split(' ');
        let types = names.zip([F32, Bf16, F16, F64, I64, I32, I16, I8, U8, U16, U32, U64]);
        PyResult::Ok(Torch {
            tensor: torch.getattr("Tensor")?.unbind(),
            cuda: torch.getattr("cuda")?.unbind(),
            raw_stream: torch.getattr("_C")?.getattr_opt("_cuda_getCurrentRawStream")?.map(Bound::unbind),
            data_types: types
                .filter_map(|(name, ours)| Some((torch.getattr(name).ok()?.unbind(), ours)))
                .collect(),
        })
    };
    TORCH.get_or_try_init(py, load).ok()
}

/// The current stream of that GPU, or else of the current one if PyTorch uses CUDA at all, and the stream's GPU.
pub fn current_stream(py: Python<'_>, ordinal: Option<usize>) -> PyResult<Option<(usize, usize)>> {
    let Some(Torch { cuda, raw_stream: Some(raw_stream), .. }) = loaded(py) else { return Ok(None) };
    let ordinal = match ordinal {
        Some(ordinal) => ordinal,
        None if cuda.call_method0(py, intern!(py, "is_initialized"))?.is_truthy(py)? => {
            cuda.call_method0(py, intern!(py, "current_device"))?.extract(py)?
        }
        None => return Ok(None),
    };
    Ok(Some((raw_stream.call1(py, (ordinal,))?.extract(py)?, ordinal)))
}

pub fn describe<'py>(tensor: &Bound<'py, PyAny>) -> Result<Option<Described<'py>>> {
    let py = tensor.py();
    let Some(torch) = loaded(py).filter(|torch| tensor.is_instance(torch.tensor.bind(py)).unwrap_or(false))
    else {
        return Ok(None);
    };
    macro_rules! call {
        ($object:ident.$method:ident()) => {
            $object.call_method0(intern!(py, stringify!($method)))?.extract()?
        };
    }
    let ordinal = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        Some(call!(tensor.get_device()))
    } else {
        None
    };
    if ordinal.is_none() && !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Err(invalid(format!("the tensor is on {}, not on a CPU or CUDA", tensor.getattr("device")?)));
    } else if call!(tensor.is_conj()) || call!(tensor.is_neg()) {
        return Err(invalid(
            "the tensor's memory differs from its values; call resolve_conj() or resolve_neg()",
        ));
    }
    let (first, size) = (call!(tensor.data_ptr()), call!(tensor.element_size()));
    let items = if call!(tensor.is_contiguous()) {
        Strided::contiguous(first, tensor.getattr(intern!(py, "nbytes"))?.extract()?, size)
    } else {
        let (shape, strides): (Vec<isize>, Vec<isize>) = (call!(tensor.size()), call!(tensor.stride()));
        Strided::new(first, size, &shape, Some(&strides), size)?
    };
    // The tensor would not do as the owner, as `tensor.data = ...` gives it another storage.
    let owner = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let ((start, extent, _), base, capacity): (_, u64, u64) =
        (items.bytes()?, call!(owner.data_ptr()), call!(owner.nbytes()));
    if extent > 0 && (base == 0 || start + extent as u64 > base + capacity) {
        return Err(invalid("the tensor's storage does not hold its elements; was it freed or resized?"));
    }
    let dtype = tensor.getattr(intern!(py, "dtype"))?;
    Ok(Some(Described {
        items,
        data_type: torch.data_types.iter().find(|(theirs, _)| dtype.is(theirs)).map(|&(_, ours)| ours),
        is_writable: true,
        place: if ordinal.is_some() { Place::Cuda } else { Place::Host },
        framework: Framework::Torch(ordinal),
        owner,
    }))
}
