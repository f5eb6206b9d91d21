//! Memory that another library allocated.

use std::any::Any;
use std::fmt;

use super::buffer::{Description, Plain, RecvBuffer, SendBuffer};
use super::kind::MemoryKind;
use super::span::Span;
use crate::cuda::driver::driver;
use crate::{Error, Result, process};

/// Host or GPU memory named by a pointer. Its kind and its GPU are detected.
///
/// gpulane knows nothing of the streams that use it: wrap it in [`After`](crate::After) if work on it is queued.
///
/// If it is GPU memory and is [registered](crate::Worker::register), the bytes need only stay valid: kernels may use
/// them meanwhile, as they may any region's.
///
/// A peer on this host keeps GPU memory mapped after a transfer, and CUDA leaves freeing it before the peer has
/// closed that mapping undefined. [`Worker::unmap`](crate::Worker::unmap) has it closed. If the memory is freed first
/// anyway, gpulane notices within 200 ms, and never takes a new allocation at the same address for the old one.
pub struct RawBuffer {
    span: Span,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

#[inline]
fn check_range(ptr: u64, len: usize) -> Result<()> {
    #[cold]
    fn impossible(ptr: u64, len: usize) -> Error {
        Error::invalid(format!("{len} bytes at {ptr:#x} cannot be memory"))
    }
    if len > 0 && (ptr == 0 || len > isize::MAX as usize || ptr.checked_add(len as u64).is_none()) {
        return Err(impossible(ptr, len));
    }
    Ok(())
}

impl RawBuffer {
    /// `len` bytes at `ptr`. No peer is allowed to write them directly, since nothing could keep them for it.
    ///
    /// # Safety
    /// The bytes are valid, and nothing else writes them (or reads them, during a receive), from the posting of a
    /// request until that request hands this buffer back. A request that is dropped, or that fails without handing
    /// it back, may use the memory at any later time: use [`with_owner`](Self::with_owner) to allow for that.
    pub unsafe fn new(ptr: u64, len: usize) -> Result<Self> {
        process::refuse_fork()?;
        check_range(ptr, len)?;
        let span = if driver().is_ok() { Span::detect(ptr, len)? } else { Span::host(ptr, len) };
        Ok(Self { span, owner: None })
    }

    /// `len` bytes at `ptr` that `owner` keeps alive. It is dropped once no transfer can touch them.
    ///
    /// # Safety
    /// The bytes are valid until `owner` is dropped. While a request holds this buffer, nothing else writes them
    /// (or reads them, during a receive).
    pub unsafe fn with_owner(ptr: u64, len: usize, owner: impl Any + Send + Sync) -> Result<Self> {
        // SAFETY: a request keeps `owner` for as long as it uses the memory.
        Ok(Self { owner: Some(Box::new(owner)), ..unsafe { Self::new(ptr, len) }? })
    }

    /// The kind that was detected.
    pub fn kind(&self) -> MemoryKind {
        MemoryKind::of(self.span.class)
    }

    /// The CUDA ordinal of its GPU, unless it is host memory.
    pub fn ordinal(&self) -> Option<usize> {
        self.span.device.map(|device| device.ordinal)
    }

    /// The owner, if it has one of this type.
    pub fn owner<O: Any>(&self) -> Option<&O> {
        self.owner.as_ref()?.downcast_ref()
    }
}

impl SendBuffer for RawBuffer {
    #[inline]
    fn source(&self) -> Result<Description> {
        Ok(Description { owned: self.owner.is_some(), ..Description::owned(self.span.clone()) })
    }

    /// Memory of gpulane's allocator takes the short path of its buffer.
    #[inline(always)]
    fn plain_gpu_source(&mut self) -> Option<Plain<'_>> {
        let own = self.span.allocation.as_deref().filter(|_| self.owner.is_some() && !self.span.is_host())?;
        Some(Plain { allocation: Some(own), at: self.span.ptr - own.ptr, len: self.span.len })
    }
}

impl RecvBuffer for RawBuffer {
    #[inline]
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }

    #[inline(always)]
    fn plain_sink(&mut self) -> Option<Plain<'_>> {
        self.plain_gpu_source()
    }
}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawBuffer({} bytes of {} at {:#x})", self.span.len, self.kind(), self.span.ptr)
    }
}

/// For the C interface: host memory named by a pointer. Unlike a [`RawBuffer`] it asks the driver nothing, so a small message is
/// as quick as a `Vec`'s. Rust programs lend a slice instead.
#[doc(hidden)]
#[derive(Debug)]
pub struct RawHostBuffer {
    ptr: u64,
    len: usize,
}

impl RawHostBuffer {
    /// `len` bytes at `ptr`, which are taken to be pageable. A peer may write them directly.
    ///
    /// # Safety
    /// The CPU can address the bytes. They are valid, and nothing else writes them (or reads them, during a receive), until a
    /// request hands this buffer back, as one does after [`test_released`](crate::Request::test_released).
    #[inline]
    pub unsafe fn new(ptr: u64, len: usize) -> Result<Self> {
        check_range(ptr, len)?;
        Ok(Self { ptr: if len == 0 { 1 } else { ptr }, len })
    }
}

impl SendBuffer for RawHostBuffer {
    #[inline]
    fn source(&self) -> Result<Description> {
        Ok(Description::owned(Span::host(self.ptr, self.len)))
    }

    #[inline(always)]
    fn plain_source(&self) -> Option<&[u8]> {
        // SAFETY: its maker vouches for the bytes, and the pointer is not null.
        Some(unsafe { std::slice::from_raw_parts(self.ptr as *const u8, self.len) })
    }
}

impl RecvBuffer for RawHostBuffer {
    #[inline]
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }

    #[inline(always)]
    fn plain_sink(&mut self) -> Option<Plain<'_>> {
        Some(Plain { allocation: None, at: self.ptr, len: self.len })
    }
}
