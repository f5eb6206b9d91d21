//! A stream of the program's, which may belong to any context and may be capturing a graph.

use std::sync::{Arc, Weak};

use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::current::Current;
use super::device::Device;
use super::driver::{CudaError, RawContext, RawStream, code, out};
use crate::{Error, Result};

/// `CU_STREAM_NON_BLOCKING`.
pub(super) const NON_BLOCKING: u32 = 1;

/// The contexts other than primary ones whose streams gpulane has been given.
static OTHER_CONTEXTS: Mutex<Vec<Weak<CudaContext>>> = Mutex::new(Vec::new());

/// The raw handle of a stream. It does not keep the stream alive, so it is made only by unsafe functions.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stream {
    pub device: &'static Device,
    /// Part of the stream's identity, because the default streams have the same handles in every context.
    pub(super) context: RawContext,
    pub(super) raw: RawStream,
}

impl Stream {
    /// # Safety
    /// The result and its copies are used only while the stream is alive: during the call to which the user gave it, or
    /// by code that holds its owner. Afterwards they may only be compared.
    pub unsafe fn of(stream: &CudaStream) -> Result<Self, CudaError> {
        let cuda = stream.context();
        let (device, context) = (Device::get(cuda.ordinal())?, cuda.cu_ctx() as RawContext);
        if context != device.context {
            let mut others = OTHER_CONTEXTS.lock();
            others.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(cuda));
            others.push(Arc::downgrade(cuda));
        }
        Ok(Self { device, context, raw: stream.cu_stream() as RawStream })
    }

    /// Whether it is in the context that gpulane's kernels and `cuMemAlloc` memory belong to.
    pub fn is_primary(self) -> bool {
        self.context == self.device.context
    }

    /// Whether it is `CU_STREAM_PER_THREAD`, a handle that names a different stream on each thread.
    pub fn is_per_thread(self) -> bool {
        const PER_THREAD: RawStream = 2;
        self.raw == PER_THREAD
    }

    /// Whether it is the legacy default stream, or one that that waits for.
    pub fn is_blocking(self) -> Result<bool, CudaError> {
        let _current = self.enter()?;
        // SAFETY: the stream is alive, and `out` supplies the place for the result.
        let flags = out(|flags| unsafe { self.device.driver.cuStreamGetFlags(self.raw, flags) })?;
        Ok(flags & NON_BLOCKING == 0)
    }

    /// Its context, unless that is the primary one.
    pub(super) fn other_context(self) -> Option<Arc<CudaContext>> {
        let others = (!self.is_primary()).then(|| OTHER_CONTEXTS.lock().clone())?;
        others.iter().filter_map(Weak::upgrade).find(|other| other.cu_ctx() as RawContext == self.context)
    }

    /// Makes its context current until the guard drops.
    #[inline]
    pub fn enter(self) -> Result<Current, CudaError> {
        // SAFETY: the stream keeps its context alive.
        unsafe { Current::enter(self.device.driver, self.context) }
    }

    /// As [`enter`](Self::enter), but fails if using the stream now would add to a graph capture or invalidate one.
    #[inline]
    pub fn enter_outside_capture(self) -> Result<Current> {
        let current = self.enter()?;
        // SAFETY: the stream is alive, and `out` supplies the place for the result.
        match out(|status| unsafe { self.device.driver.cuStreamIsCapturing(self.raw, status) }) {
            Ok(0) => Ok(current),
            Ok(_) => Err(Error::invalid(
                "the stream is capturing a CUDA graph, and only a plan can be captured, or a collective that is queued \
                 on the stream; end the capture first",
            )),
            Err(error) if error.code() == Some(code::STREAM_CAPTURE_IMPLICIT) => Err(Error::invalid(
                "the default stream cannot be used while a blocking stream captures a CUDA graph; \
                 capture on a non-blocking stream",
            )),
            Err(error) => Err(error.into()),
        }
    }

    pub fn is_capturing(self) -> bool {
        matches!(self.enter_outside_capture(), Err(Error::InvalidArgument { .. }))
    }

    /// Queues a copy between two ranges that this stream's GPU reaches.
    ///
    /// # Safety
    /// Both ranges stay valid until the stream has passed this point.
    pub unsafe fn copy(self, dst: u64, src: u64, len: usize) -> Result<(), CudaError> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.device.driver.cuMemcpyAsync(dst, src, len, self.raw) }
    }

    /// Queues a memset.
    ///
    /// # Safety
    /// The range stays valid until the stream has passed this point.
    pub unsafe fn set(self, ptr: u64, len: usize, value: u8) -> Result<(), CudaError> {
        let _current = self.enter()?;
        // SAFETY: the caller vouches for the range.
        unsafe { self.device.driver.cuMemsetD8Async(ptr, value, len, self.raw) }
    }
}
