//! Pinned host memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use super::allocation::Allocation;
use super::buffer::{Description, RecvBuffer, SendBuffer};
use super::device_buffer::{Owner, bytes_for};
use super::span::Span;
use crate::cuda::pointer::Class;
use crate::cuda::{Device, Stream, memory};
use crate::{Error, Result};

/// Host memory that GPUs copy to and from directly. It is a slice of `T`, and reads as quickly as a `Vec`.
///
/// Made by [`Context::alloc_pinned`](crate::Context::alloc_pinned).
///
/// **Give cudarc's copies the buffer itself, not a slice of it.** With `&mut buffer`, a copy has ended when the call
/// returns, as with a `Vec`. cudarc takes a plain slice such as `&mut buffer[..]` for pageable memory and does not wait,
/// so the GPU goes on reading or writing it after the borrow has ended. Only cudarc can close that hole. If you pass a
/// slice, synchronise the stream before the buffer is next used or sent.
///
/// ```no_run
/// let context = gpulane::Context::open(0)?;
/// let (on_gpu, mut pinned) = (context.alloc::<f32>(64)?, context.alloc_pinned::<f32>(64)?);
/// context.cuda()?.default_stream().memcpy_dtoh(&on_gpu, &mut pinned)?;
/// assert_eq!(pinned[63], 0.0);
/// # Ok::<(), gpulane::Error>(())
/// ```
pub struct PinnedBuffer<T> {
    owner: Owner,
    len: usize,
    _items: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    pub(crate) fn zeroed(device: &'static Device, len: usize) -> Result<Self> {
        let size = bytes_for::<T>(len)?;
        // The driver aligns to 256 bytes at least.
        Error::check_limit("the alignment of a pinned buffer's elements", align_of::<T>(), 256)?;
        let memory = memory::pinned(device, size.max(1))?;
        // SAFETY: it is pinned memory of at least this size.
        let allocation = unsafe { Allocation::mapped(None, Class::Pinned, size, memory) };
        // SAFETY: the memory was just allocated with this size.
        unsafe { (allocation.ptr as *mut u8).write_bytes(0, size) };
        Ok(Self { owner: Owner::new(allocation), len, _items: PhantomData })
    }
}

impl<T> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation holds `len` aligned, initialised elements, and is ours.
        unsafe { std::slice::from_raw_parts(self.owner.ptr as *const T, self.len) }
    }
}

impl<T> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.owner.ptr as *mut T, self.len) }
    }
}

/// A copy that is captured does not run, and waiting for it would spoil the capture.
fn end_of_copy(stream: &CudaStream) -> SyncOnDrop<'_> {
    // SAFETY: the stream is borrowed.
    SyncOnDrop::Sync((!unsafe { Stream::of(stream) }.is_ok_and(Stream::is_capturing)).then_some(stream))
}

impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(&'a self, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        (self, end_of_copy(stream))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (self, end_of_copy(stream))
    }
}

impl<T: Pod + Send> SendBuffer for PinnedBuffer<T> {
    fn source(&self) -> Result<Description> {
        Ok(Description::owned(Span::within(Arc::clone(&self.owner), 0, self.owner.size)))
    }

    fn items(&self) -> super::Items {
        super::Items::of::<T>(false)
    }
}

impl<T: Pod + Send> RecvBuffer for PinnedBuffer<T> {
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
