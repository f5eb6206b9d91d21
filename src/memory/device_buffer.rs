//! GPU memory from gpulane's allocator.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};

use super::allocation::Allocation;
use super::arena::Arenas;
use super::buffer::{Description, GpuBuffer, Plain, RecvBuffer, SendBuffer, ready_to_read, ready_to_write};
use super::kind::MemoryKind;
use super::span::Span;
use crate::cuda::{PooledEvent, Stream, keeping_context, reclaim, tracked};
use crate::{Error, Result, process};

pub(super) fn bytes_for<T>(len: usize) -> Result<usize> {
    let size = len.saturating_mul(size_of::<T>());
    Error::check_limit("bytes in a buffer", size, isize::MAX as usize >> 1).map(|()| size)
}

/// The user's hold on an allocation.
pub(super) struct Owner(ManuallyDrop<Arc<Allocation>>);

impl Owner {
    pub fn new(allocation: Allocation) -> Self {
        Self(ManuallyDrop::new(Arc::new(allocation)))
    }
}

impl Deref for Owner {
    type Target = Arc<Allocation>;

    fn deref(&self) -> &Arc<Allocation> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        Allocation::retire(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// GPU memory that peers can map, so that transfers need no staging.
///
/// It works in cudarc's copies and launches as a `CudaSlice` does, and dereferences to one for reading. When it is
/// dropped, its memory is reused or freed only once no kernel and no peer can touch it.
///
/// ```no_run
/// let context = gpulane::Context::open(0)?;
/// let stream = context.cuda()?.default_stream();
/// let mut buffer = context.alloc::<f32>(3)?;
/// stream.memcpy_htod(&[1.0, 2.0, 3.0], &mut buffer)?;
/// assert_eq!(stream.clone_dtoh(&buffer)?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DeviceBuffer<T> {
    /// Never dropped as a slice, which would free the pointer. It is boxed, as every request moves the buffer.
    slice: Box<ManuallyDrop<CudaSlice<T>>>,
    offset: u64,
    /// Whether cudarc may have queued work on it since its stream was last seen idle. Asking costs up to 2 µs.
    touched: AtomicBool,
    owner: Arc<Owner>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// `limit` bounds what the `arenas` keep unused.
    pub(crate) fn zeroed(
        on: &Arc<CudaStream>,
        kind: MemoryKind,
        len: usize,
        (arenas, limit): (&Arc<Arenas>, usize),
    ) -> Result<Self> {
        // SAFETY: it is borrowed for this call, and pool memory keeps `on`.
        let (stream, size) = (unsafe { Stream::of(on) }?, bytes_for::<T>(len)?);
        let _current = stream.enter_outside_capture()?;
        let suits_arena = kind == MemoryKind::Cuda && stream.is_primary();
        let (allocation, is_busy) = Allocation::patiently(stream.device, || {
            match suits_arena.then(|| arenas.take_gpu(size, limit)).flatten() {
                Some((part, Some(zeroed))) => Ok(zeroed.precede(stream).map(|()| (part, true))?),
                Some((part, None)) => Ok((part, false)),
                // SAFETY: `on` is the stream.
                None => unsafe { Allocation::zeroed_now(stream, kind, size, on) }.map(|own| (own, true)),
            }
        })?;
        let owner = Arc::new(Owner::new(allocation));
        owner.list();
        // SAFETY: the allocation has `len` elements, and no other buffer has any of them.
        unsafe { Self::part(owner, on, 0, len, is_busy) }
    }

    /// `is_busy` says whether work on those elements may be queued on `stream`.
    ///
    /// # Safety
    /// The `len` elements from byte `offset` lie in the allocation, and no other buffer will use them.
    unsafe fn part(
        owner: Arc<Owner>,
        stream: &Arc<CudaStream>,
        offset: u64,
        len: usize,
        is_busy: bool,
    ) -> Result<Self> {
        // SAFETY: it is borrowed for this call.
        let _current = unsafe { Stream::of(stream) }?.enter()?;
        // cudarc panics below if it cannot make an event, as after a GPU fault.
        let probe = stream.context().new_event(None).map_err(crate::cuda::CudaError::from)?;
        drop(probe);
        // SAFETY: the caller vouches for the range, any bytes are a valid `T`, and the slice never frees it.
        let mut slice = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(owner.ptr + offset, len) });
        if is_busy {
            // Tells cudarc that the stream has been writing it, so that other streams wait.
            tracked(stream.context(), || drop(slice.device_ptr_mut(stream))).1?;
        }
        Ok(Self { slice: Box::new(slice), offset, touched: AtomicBool::new(is_busy), owner })
    }

    /// Cuts it into buffers of `len` elements (the last may be shorter) that share the allocation.
    ///
    /// A peer maps the allocation once, whichever of them it is sent.
    pub fn into_chunks(mut self, len: usize) -> Result<Vec<Self>> {
        if len == 0 {
            return Err(Error::invalid("a chunk needs at least one element"));
        }
        ready_to_write(&mut **self.slice)?;
        let (total, stream) = (self.slice.len(), self.slice.stream());
        let offset = |start: usize| self.offset + (start * size_of::<T>()) as u64;
        // SAFETY: the chunks lie side by side within this buffer, which they replace.
        let chunk = |start: usize| unsafe {
            Self::part(self.owner.clone(), stream, offset(start), len.min(total - start), true)
        };
        (0..total).step_by(len).map(chunk).collect()
    }
}

impl<T> DeviceBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.slice.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.slice.is_empty()
    }

    /// Which allocator it came from.
    pub fn kind(&self) -> MemoryKind {
        MemoryKind::of(self.owner.class)
    }

    /// A mutable cudarc view of all of it.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.touch_mut().as_view_mut()
    }

    /// A mutable cudarc view of some elements, or `None` if they are out of range.
    pub fn try_slice_mut(&mut self, range: impl RangeBounds<usize>) -> Option<CudaViewMut<'_, T>> {
        self.touch_mut().try_slice_mut(range)
    }

    /// Its address, for code that does not use cudarc. It first waits for the work that is queued on the buffer, such as its
    /// zeroing. gpulane knows nothing of what that code then queues: see [`After`](crate::After).
    pub fn ready_ptr(&mut self) -> Result<u64> {
        process::refuse_fork()?;
        self.mark()?.map_or(Ok(()), |event| event.wait())?;
        Ok(self.span().ptr)
    }

    fn touch_mut(&mut self) -> &mut CudaSlice<T> {
        *self.touched.get_mut() = true;
        &mut self.slice
    }

    /// Marks the work that is queued on it, if there is any.
    #[inline(never)]
    fn mark(&mut self) -> Result<Option<Arc<PooledEvent>>> {
        let event = ready_to_write(&mut **self.slice)?.1;
        *self.touched.get_mut() = event.is_some();
        Ok(event)
    }

    #[inline(always)]
    fn span(&self) -> Span {
        Span::within(Arc::<Allocation>::clone(&self.owner), self.offset, self.slice.num_bytes())
    }
}

impl<T> Deref for DeviceBuffer<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        self.touched.store(true, Ordering::Relaxed);
        &self.slice
    }
}

impl<T: 'static> SendBuffer for DeviceBuffer<T> {
    #[inline]
    fn source(&self) -> Result<Description> {
        let mut span = self.span();
        // The mark stays: whoever shares the buffer may still hold a reference to the slice.
        if self.touched.load(Ordering::Relaxed) {
            span.event = ready_to_read(&**self.slice)?.1;
        }
        Ok(Description::owned(span))
    }

    #[inline(always)]
    fn source_exclusive(&mut self) -> Result<Description> {
        let event = if *self.touched.get_mut() { self.mark()? } else { None };
        let mut span = self.span();
        span.event = event;
        Ok(Description::owned(span))
    }

    fn items(&self) -> super::Items {
        super::Items::of::<T>(true)
    }

    #[inline(always)]
    fn plain_gpu_source(&mut self) -> Option<Plain<'_>> {
        let is_ready = !*self.touched.get_mut();
        is_ready.then(|| Plain {
            allocation: Some(&self.owner),
            at: self.offset,
            len: self.slice.num_bytes(),
        })
    }
}

impl<T: Pod> RecvBuffer for DeviceBuffer<T> {
    #[inline(always)]
    fn sink(&mut self) -> Result<Description> {
        self.source_exclusive()
    }

    #[inline(always)]
    fn plain_sink(&mut self) -> Option<Plain<'_>> {
        self.plain_gpu_source()
    }
}

impl<T: Pod> GpuBuffer for DeviceBuffer<T> {
    type Item = T;

    fn whole_view(&self) -> CudaView<'_, T> {
        self.as_view()
    }

    fn whole_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.as_view_mut()
    }
}

impl<T> DeviceSlice<T> for DeviceBuffer<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for DeviceBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.deref().device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for DeviceBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.touch_mut().device_ptr_mut(stream)
    }
}

// SAFETY: it pushes the slice, whose implementation is cudarc's own.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b DeviceBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b DeviceBuffer<T>) -> &mut Self {
        self.arg(buffer.deref())
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut DeviceBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut DeviceBuffer<T>) -> &mut Self {
        self.arg(buffer.touch_mut())
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        if process::is_fork() {
            return;
        }
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let (on, owner) = (slice.stream().clone(), self.owner.clone());
        // SAFETY: every closure below that uses it holds `on`.
        let Ok(stream) = (unsafe { Stream::of(&on) }) else {
            keeping_context(|| slice.leak());
            return;
        };
        let let_go = move || {
            // This makes its stream follow the work of other streams, which a stream-ordered free relies on.
            let _ = tracked(on.context(), || slice.leak());
            // A free waits for the primary context alone, and one in stream order may be made on another thread.
            if (!stream.is_primary() || stream.is_per_thread())
                && let Ok(Some(event)) = PooledEvent::if_busy(stream)
            {
                reclaim::defer_until(move || event.is_over(), move || drop((owner, on)));
            }
        };
        if !stream.is_capturing() {
            return keeping_context(let_go);
        }
        let let_go: Box<dyn FnOnce() + Send + '_> = Box::new(let_go);
        // SAFETY: a slice holds no `T`, so it may outlive whatever `T` borrows.
        let let_go: Box<dyn FnOnce() + Send> = unsafe { std::mem::transmute(let_go) };
        // SAFETY: `let_go` holds `on`, which is the stream.
        unsafe { reclaim::defer_past_capture(stream, let_go) };
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("len", &self.len())
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}
