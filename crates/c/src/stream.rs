//! The program's streams, as cudarc's.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use gpulane::Context;
use gpulane::cudarc::driver::{CudaContext, CudaStream, sys};
use gpulane::topology::Gpu;
use parking_lot::RwLock;

use crate::status::{Result, invalid};

/// The header defines it as a pointer.
///
/// cbindgen:no-export
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct gpulane_stream_t(usize);

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. Like null, they name a stream of whichever context is current.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

pub(crate) fn gpu_of(context: &Context) -> Option<usize> {
    context.gpu().and_then(Gpu::cuda_ordinal)
}

/// By CUDA ordinal. They are held until the process ends, as the library holds them.
static PRIMARY: RwLock<BTreeMap<usize, Arc<CudaContext>>> = RwLock::new(BTreeMap::new());

pub(crate) fn primary_context(gpu: usize) -> Result<Arc<CudaContext>> {
    if let Some(known) = PRIMARY.read().get(&gpu) {
        return Ok(known.clone());
    }
    // If another thread is quicker, ours goes with this, which keeps the thread's current context.
    let context = Context::open(gpu)?;
    let cuda = context.cuda()?.clone();
    Ok(PRIMARY.write().entry(gpu).or_insert(cuda).clone())
}

/// # Safety
/// `context` is alive.
unsafe fn as_primary(context: sys::CUcontext) -> Result<Arc<CudaContext>> {
    if let Some(known) = PRIMARY.read().values().find(|known| known.cu_ctx() == context) {
        return Ok(known.clone());
    }
    let mut gpu = 0;
    // SAFETY: the caller vouches for the context, and each result has a place.
    unsafe {
        sys::cuCtxPushCurrent_v2(context).result()?;
        let asked = sys::cuCtxGetDevice(&mut gpu).result();
        sys::cuCtxPopCurrent_v2(&mut null_mut()).result().and(asked)?;
    }
    Some(primary_context(gpu as usize)?).filter(|primary| primary.cu_ctx() == context).ok_or_else(|| {
        invalid(
            "the stream is not of a GPU's primary context, which the runtime API uses; \
             synchronise it yourself, and give GPULANE_NO_STREAM",
        )
    })
}

impl gpulane_stream_t {
    pub(crate) const NONE: Self = Self(usize::MAX);

    #[inline(always)]
    pub(crate) fn is_none(self) -> bool {
        self == Self::NONE
    }

    fn is_default(self) -> bool {
        self.0 <= PER_THREAD
    }

    /// A default stream is that of `gpu`, or else of the thread's current GPU. With neither, there is none.
    ///
    /// # Safety
    /// The stream outlives the result.
    pub(crate) unsafe fn borrow(self, gpu: Option<usize>) -> Result<Option<Arc<CudaStream>>> {
        if self.is_none() {
            return Ok(None);
        }
        // cudarc would panic without a driver. A program that has no GPU may well pass null.
        static HAS_GPU: LazyLock<gpulane::Result<()>> = LazyLock::new(|| Context::open(0).map(drop));
        match &*HAS_GPU {
            Err(_) if self.is_default() && gpu.is_none() => return Ok(None),
            Err(error) if PRIMARY.read().is_empty() => return Err(error.clone().into()),
            _ => {}
        }
        let (handle, mut context) = (if self.0 == LEGACY { 0 } else { self.0 } as sys::CUstream, null_mut());
        // SAFETY: the caller vouches for the stream, which keeps its context alive.
        unsafe {
            if self.is_default() {
                sys::cuCtxGetCurrent(&mut context).result()?;
            } else {
                sys::cuStreamGetCtx(handle, &mut context).result()?;
            }
            let found = (!context.is_null()).then(|| as_primary(context)).transpose()?;
            let named = gpu.filter(|_| self.is_default()).map(primary_context).transpose()?;
            Ok(named.or(found).map(|cuda| cuda.wrap_borrowed_stream(handle)))
        }
    }
}
