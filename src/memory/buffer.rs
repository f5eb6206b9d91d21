//! What can be sent from and received into.

use std::any::TypeId;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, UnifiedSlice,
};

use super::allocation::Allocation;
use super::allocation_ref::AllocationRef;
use super::layout::Layout;
use super::lender::Lender;
use super::span::Span;
use crate::cuda::{PooledEvent, Stream, tracked};
use crate::{Error, Result};

/// A buffer as the transport sees it. It is public only in name: no user can make one, which seals the traits.
pub struct Description {
    pub(crate) span: Span,
    /// Whether the request can keep the memory for as long as a peer might write it.
    pub(crate) owned: bool,
    pub(crate) lender: Option<Arc<Lender>>,
    /// The stream on which dropping the buffer queues work.
    pub(crate) freed_on: Option<Arc<CudaStream>>,
}

impl Description {
    #[inline]
    pub(crate) fn owned(span: Span) -> Self {
        Self { span, owned: true, lender: None, freed_on: None }
    }

    pub(crate) fn borrowed(span: Span) -> Self {
        Self { owned: false, ..Self::owned(span) }
    }
}

/// What a buffer's type says of its elements. Like a [`Description`], no user can make one.
#[derive(Clone, Copy)]
pub struct Items {
    /// `None` if it has only bytes.
    pub(crate) type_id: Option<TypeId>,
    pub(crate) size: usize,
    /// An empty buffer has no address that would show this.
    pub(crate) on_gpu: bool,
}

impl Items {
    pub(crate) const BYTES: Self = Self { type_id: None, size: 1, on_gpu: false };

    pub(crate) fn of<T: 'static>(on_gpu: bool) -> Self {
        Self { type_id: Some(TypeId::of::<T>()), size: size_of::<T>(), on_gpu }
    }
}

/// Contiguous memory that is ready: ordinary host memory, or gpulane's own. Like a [`Description`], no user can make one.
pub struct Plain<'a> {
    pub(super) allocation: Option<&'a Arc<Allocation>>,
    /// The offset in the allocation, or else the address.
    pub(super) at: u64,
    pub(super) len: usize,
}

impl Plain<'_> {
    /// Copies `bytes` to its start, if it is ordinary host memory with room for them, and says whether it did.
    #[inline(always)]
    pub(crate) fn fill_on_host(self, bytes: &[u8]) -> bool {
        let fits = self.allocation.is_none() && bytes.len() <= self.len;
        if fits {
            // SAFETY: it borrows its buffer exclusively, and any bytes are valid there.
            unsafe { super::bytes::copy_bytes(bytes, self.at as *mut u8) };
        }
        fits
    }

    /// # Safety
    /// The span is used only while its buffer exists. Its clones have no such limit.
    #[inline(always)]
    pub(crate) unsafe fn span(self) -> Span {
        match self.allocation {
            // SAFETY: the buffer keeps its allocation.
            Some(own) => Span::within(unsafe { AllocationRef::uncounted(own) }, self.at, self.len),
            None => Span::host(self.at, self.len),
        }
    }
}

/// Memory to send from. The request owns it, and hands it back when it ends.
///
/// GPU buffers are sent after the work queued on their own stream. For borrowed memory see [`scope`](crate::scope),
/// and for another library's see [`RawBuffer`](crate::RawBuffer).
pub trait SendBuffer: Send + 'static {
    /// The memory stays where it is, and unchanged, when the value moves.
    #[doc(hidden)]
    fn source(&self) -> Result<Description>;

    /// The same, when nothing shares the value.
    #[doc(hidden)]
    #[inline]
    fn source_exclusive(&mut self) -> Result<Description> {
        self.source()
    }

    #[doc(hidden)]
    fn items(&self) -> Items {
        Items::BYTES
    }

    /// Its bytes, if it is ordinary host memory that it owns. They take a shorter path.
    #[doc(hidden)]
    #[inline(always)]
    fn plain_source(&self) -> Option<&[u8]> {
        None
    }

    /// Its memory, if it owns it and that is plain GPU memory. It takes a shorter path too.
    #[doc(hidden)]
    #[inline(always)]
    fn plain_gpu_source(&mut self) -> Option<Plain<'_>> {
        None
    }
}

/// Memory to receive into. The request owns it, and hands it back when it ends.
///
/// GPU buffers are written after the work queued on their own stream. A receive never changes a buffer's length.
pub trait RecvBuffer: SendBuffer {
    /// The memory stays where it is when the value moves, and any bytes are valid in it.
    #[doc(hidden)]
    fn sink(&mut self) -> Result<Description>;

    /// Its memory, if it owns it and that is plain. It takes a shorter path.
    #[doc(hidden)]
    #[inline(always)]
    fn plain_sink(&mut self) -> Option<Plain<'_>> {
        None
    }
}

/// A buffer that cudarc can view.
pub trait GpuBuffer: RecvBuffer {
    /// The type of its elements.
    type Item;
    #[doc(hidden)]
    fn whole_view(&self) -> CudaView<'_, Self::Item>;
    #[doc(hidden)]
    fn whole_view_mut(&mut self) -> CudaViewMut<'_, Self::Item>;
}

#[inline]
pub(crate) fn host_span<T>(items: *const T, count: usize) -> Span {
    Span::host(items as u64, count * size_of::<T>())
}

macro_rules! host_sources {
    ($($buffer:ty),*) => {$(
        impl<T: Pod + Send + Sync> SendBuffer for $buffer {
            #[inline]
            fn source(&self) -> Result<Description> {
                Ok(Description::owned(host_span(self.as_ptr(), self.len())))
            }

            fn items(&self) -> Items {
                Items::of::<T>(false)
            }

            #[inline(always)]
            fn plain_source(&self) -> Option<&[u8]> {
                bytemuck::try_cast_slice(self).ok()
            }
        }
    )*};
}

// There is no `Box<[T]>`: moving a box asserts that nothing else points into it.
host_sources!(Vec<T>, Arc<[T]>, &'static [T]);

impl<T: Pod + Send + Sync> RecvBuffer for Vec<T> {
    #[inline]
    fn sink(&mut self) -> Result<Description> {
        Ok(Description::owned(host_span(self.as_mut_ptr(), self.len())))
    }

    #[inline(always)]
    fn plain_sink(&mut self) -> Option<Plain<'_>> {
        Some(Plain { allocation: None, at: self.as_mut_ptr() as u64, len: size_of_val(&self[..]) })
    }
}

impl SendBuffer for () {
    #[inline]
    fn source(&self) -> Result<Description> {
        Ok(Description::owned(Span::EMPTY))
    }

    #[inline(always)]
    fn plain_source(&self) -> Option<&[u8]> {
        Some(&[])
    }
}

impl RecvBuffer for () {
    #[inline]
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }
}

impl<B: SendBuffer + Sync> SendBuffer for Arc<B> {
    #[inline]
    fn source(&self) -> Result<Description> {
        B::source(self)
    }

    fn items(&self) -> Items {
        B::items(self)
    }
}

/// For choosing the kind of buffer at run time.
impl<B: SendBuffer + ?Sized> SendBuffer for Box<B> {
    #[inline]
    fn source(&self) -> Result<Description> {
        B::source(self)
    }

    #[inline]
    fn source_exclusive(&mut self) -> Result<Description> {
        B::source_exclusive(self)
    }

    fn items(&self) -> Items {
        B::items(self)
    }
}

impl<B: RecvBuffer + ?Sized> RecvBuffer for Box<B> {
    #[inline]
    fn sink(&mut self) -> Result<Description> {
        B::sink(self)
    }
}

/// Makes a slice's own stream follow its writers on other streams, and marks what is then queued there.
pub(crate) fn ready_to_read<T>(slice: &impl DevicePtr<T>) -> Result<(u64, Option<Arc<PooledEvent>>)> {
    // SAFETY: the slice holds its stream during this call, and a recorded event no longer needs it.
    let stream = unsafe { Stream::of(slice.stream()) }?;
    let current = stream.enter_outside_capture()?;
    let ((ptr, record), ordered) = tracked(slice.stream().context(), || slice.device_ptr(slice.stream()));
    // The transfer ends before the slice comes back, so there is nothing for later users to wait for.
    std::mem::forget(record);
    ordered?;
    Ok((ptr, PooledEvent::if_busy_within(stream, &current)?))
}

/// As [`ready_to_read`], following its readers too.
pub(crate) fn ready_to_write<T>(slice: &mut impl DevicePtrMut<T>) -> Result<(u64, Option<Arc<PooledEvent>>)> {
    let own = slice.stream().clone();
    // SAFETY: as in `ready_to_read`.
    let stream = unsafe { Stream::of(&own) }?;
    let current = stream.enter_outside_capture()?;
    let ((ptr, record), ordered) = tracked(own.context(), || slice.device_ptr_mut(&own));
    std::mem::forget(record);
    ordered?;
    Ok((ptr, PooledEvent::if_busy_within(stream, &current)?))
}

pub(crate) fn gpu_span((ptr, event): (u64, Option<Arc<PooledEvent>>), len: usize) -> Result<Span> {
    Ok(Span { event, ..Span::detect_gpu(ptr, len)? })
}

fn describe_slice<T>(
    ready: (u64, Option<Arc<PooledEvent>>),
    slice: &impl DeviceSlice<T>,
) -> Result<Description> {
    let span = gpu_span(ready, slice.num_bytes())?;
    Ok(Description { freed_on: Some(slice.stream().clone()), ..Description::owned(span) })
}

macro_rules! cudarc_buffers {
    ($($buffer:ident),*) => {$(
        impl<T: 'static> SendBuffer for $buffer<T> {
            fn source(&self) -> Result<Description> {
                describe_slice(ready_to_read(self)?, self)
            }

            fn items(&self) -> Items {
                Items::of::<T>(true)
            }
        }

        impl<T: Pod> RecvBuffer for $buffer<T> {
            fn sink(&mut self) -> Result<Description> {
                describe_slice(ready_to_write(self)?, self)
            }
        }
    )*};
}

cudarc_buffers!(CudaSlice, UnifiedSlice);

impl<T: Pod> GpuBuffer for CudaSlice<T> {
    type Item = T;

    fn whole_view(&self) -> CudaView<'_, T> {
        self.as_view()
    }

    fn whole_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.as_view_mut()
    }
}

/// Some of a buffer's bytes, made by [`Layout::over`].
#[derive(Debug)]
pub struct Scattered<B> {
    buffer: B,
    layout: Layout,
}

impl Layout {
    /// These ranges of `buffer`, to send from or receive into.
    pub fn over<B>(&self, buffer: B) -> Scattered<B> {
        Scattered { buffer, layout: self.clone() }
    }
}

impl<B> Scattered<B> {
    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl Description {
    pub(crate) fn select(self, layout: &Layout) -> Result<Self> {
        if self.span.layout.is_some() {
            return Err(Error::invalid("a layout cannot be laid over another"));
        }
        let (needed, len) = (layout.extent(), self.span.len);
        let outside =
            || Error::invalid(format!("the layout reaches byte {needed} of a buffer of {len} bytes"));
        Ok(Self { span: self.span.select(layout).ok_or_else(outside)?, ..self })
    }

    pub(crate) fn after(mut self, stream: &CudaStream) -> Result<Self> {
        // SAFETY: it is borrowed for this call, and a recorded event no longer needs it.
        let stream = unsafe { Stream::of(stream) }?;
        let current = stream.enter_outside_capture()?;
        if let Some(earlier) = &self.span.event {
            earlier.precede(stream)?;
        }
        self.span.event = PooledEvent::if_busy_within(stream, &current)?;
        Ok(self)
    }
}

impl<B: SendBuffer> SendBuffer for Scattered<B> {
    fn source(&self) -> Result<Description> {
        self.buffer.source()?.select(&self.layout)
    }

    fn source_exclusive(&mut self) -> Result<Description> {
        self.buffer.source_exclusive()?.select(&self.layout)
    }
}

impl<B: RecvBuffer> RecvBuffer for Scattered<B> {
    fn sink(&mut self) -> Result<Description> {
        self.buffer.sink()?.select(&self.layout)
    }
}

/// A buffer whose transfer follows the work that is queued on a stream when it is posted.
///
/// cudarc's slices and [`DeviceBuffer`](crate::DeviceBuffer)s follow their own stream without this. It is for pinned
/// and raw memory, for a [`RegionSlice`](crate::RegionSlice), and for a slice used on another stream with cudarc's event tracking off.
#[derive(Debug)]
pub struct After<B> {
    buffer: B,
    stream: Arc<CudaStream>,
}

impl<B> After<B> {
    /// `buffer`, to be touched only after the work on `stream`.
    pub fn new(stream: &Arc<CudaStream>, buffer: B) -> Self {
        Self { buffer, stream: stream.clone() }
    }

    /// The buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

impl<B: SendBuffer> SendBuffer for After<B> {
    fn source(&self) -> Result<Description> {
        self.buffer.source()?.after(&self.stream)
    }

    fn items(&self) -> Items {
        self.buffer.items()
    }
}

impl<B: RecvBuffer> RecvBuffer for After<B> {
    fn sink(&mut self) -> Result<Description> {
        self.buffer.sink()?.after(&self.stream)
    }
}
