//! The memory of one transfer, whatever buffer it came from.

use std::sync::Arc;

use super::allocation::Allocation;
use super::allocation_ref::AllocationRef;
use super::layout::{Cursor, Layout, MAX_PARTS, pair_up};
use crate::cuda::pointer::{self, Class};
use crate::cuda::{Device, PooledEvent, Via};
use crate::{Error, Result};

/// `len` bytes at `ptr`, or laid out from there.
///
/// Like a raw pointer, it is safe to make and says nothing of whether the memory is valid. Whatever reads, writes or
/// exports that memory is unsafe.
#[derive(Clone)]
pub(crate) struct Span {
    pub ptr: u64,
    pub len: usize,
    pub class: Class,
    /// `None` for host memory.
    pub device: Option<&'static Device>,
    /// `None` when the bytes are contiguous.
    pub layout: Option<Arc<Scatter>>,
    pub allocation: Option<AllocationRef>,
    /// Work on a stream that must end before the memory is touched.
    pub event: Option<Arc<PooledEvent>>,
}

/// How a span's bytes are laid out: from its `ptr`, or over several parts.
pub(crate) struct Scatter {
    pub layout: Layout,
    parts: Option<Arc<Parts>>,
}

/// Contiguous spans, at least one, that one copy can take together.
pub(crate) struct Parts {
    spans: Vec<Span>,
    bases: Arc<[u64]>,
    /// The class that is hardest to reach.
    class: Class,
    device: Option<&'static Device>,
}

impl Parts {
    /// Fails with the first span that is not where the others are: on the host, or on one GPU and in one context.
    pub fn new(spans: Vec<Span>) -> Result<Arc<Self>, usize> {
        let place =
            |span: &Span| (span.device, matches!(span.class, Class::OtherContext(_)).then_some(span.class));
        if spans.len() > MAX_PARTS {
            return Err(MAX_PARTS);
        }
        // An empty span is nowhere.
        let mut filled = spans.iter().enumerate().filter(|(_, span)| span.len > 0).peekable();
        let first = filled.peek().map(|&(_, first)| first).or(spans.first()).ok_or(0usize)?;
        let (mut class, device) = (first.class, first.device);
        for (index, span) in filled {
            if place(span) != place(first) {
                return Err(index);
            } else if matches!(span.class, Class::Pageable | Class::Legacy) {
                class = span.class;
            }
        }
        Ok(Arc::new(Self { bases: spans.iter().map(|span| span.ptr).collect(), spans, class, device }))
    }

    /// The bytes that `layout` picks from them, or else a part that it reaches outside of.
    pub fn select(self: &Arc<Self>, layout: &Layout) -> Result<Span, usize> {
        if let [only] = &self.spans[..] {
            return only.clone().select(layout).ok_or(0);
        }
        layout.check_parts(&Vec::from_iter(self.spans.iter().map(|span| span.len)))?;
        if layout.is_empty() {
            return Ok(Span::EMPTY);
        }
        let scatter = Some(Arc::new(Scatter { layout: layout.clone(), parts: Some(self.clone()) }));
        Ok(Span { class: self.class, device: self.device, layout: scatter, ..Span::host(0, layout.len()) })
    }
}

impl Span {
    #[inline]
    pub const fn host(ptr: u64, len: usize) -> Self {
        Self { ptr, len, class: Class::Pageable, device: None, layout: None, allocation: None, event: None }
    }

    pub const EMPTY: Self = Self::host(0, 0);

    /// It does not check that the bytes lie within the allocation.
    #[inline(always)]
    pub fn within(allocation: impl Into<AllocationRef>, offset: u64, len: usize) -> Self {
        let allocation = allocation.into();
        let (ptr, class, device) = (allocation.ptr + offset, allocation.class, allocation.device);
        Self { ptr, len, class, device, layout: None, allocation: Some(allocation), event: None }
    }

    /// What keeps its memory, if that is gpulane's own or a mapping.
    #[inline(always)]
    pub fn into_allocation(self) -> Option<Arc<Allocation>> {
        self.allocation.map(AllocationRef::into_arc)
    }

    /// Asks the driver what kind of memory this is.
    pub fn detect(ptr: u64, len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::EMPTY);
        }
        if let Some(own) = Allocation::find(ptr, len) {
            return Ok(Self::within(own.clone(), ptr - own.ptr, len));
        }
        let info = pointer::inspect(ptr)?;
        let inside = ptr.checked_add(len as u64).is_some_and(|end| end <= info.base + info.size as u64);
        match info.class {
            Class::Pageable => Ok(Self::host(ptr, len)),
            // Only part of it is pinned.
            Class::Pinned if !inside => Ok(Self::host(ptr, len)),
            Class::Pinned => Ok(Self { class: Class::Pinned, ..Self::host(ptr, len) }),
            _ if !inside => Err(Error::invalid(format!(
                "{len} bytes at {ptr:#x} reach past the end of their GPU allocation of {} bytes",
                info.size
            ))),
            class => {
                let device = Device::get(info.ordinal)?;
                let is_elsewhere = class == Class::Legacy && ![0, device.context].contains(&info.context);
                let class = if is_elsewhere { Class::OtherContext(info.context) } else { class };
                Ok(Self { class, device: Some(device), ..Self::host(ptr, len) })
            }
        }
    }

    /// As [`detect`](Self::detect), for memory that must not be taken for the host's.
    pub fn detect_gpu(ptr: u64, len: usize) -> Result<Self> {
        let span = Self::detect(ptr, len)?;
        if len > 0 && span.class == Class::Pageable {
            return Err(Error::invalid(format!("the driver knows no GPU memory at {ptr:#x}; was it freed?")));
        }
        Ok(span)
    }

    /// The bytes that `layout` picks from this contiguous span, or `None` if it reaches outside.
    pub fn select(mut self, layout: &Layout) -> Option<Self> {
        if layout.extent() > self.len {
            return None;
        }
        self.len = layout.len();
        match layout.as_contiguous() {
            Some(offset) => self.ptr += offset,
            None => self.layout = Some(Arc::new(Scatter { layout: layout.clone(), parts: None })),
        }
        Some(self)
    }

    /// A range of this contiguous span, or `None` if it reaches outside.
    #[inline(always)]
    pub fn slice(mut self, offset: u64, len: usize) -> Option<Self> {
        if offset.checked_add(len as u64)? > self.len as u64 {
            return None;
        }
        (self.ptr, self.len) = (self.ptr + offset, len);
        Some(self)
    }

    /// Its parts, if it has several. It then has no address of its own, and cannot be exported.
    #[inline]
    pub fn parts(&self) -> Option<impl Iterator<Item = &Self>> {
        Some(self.layout.as_ref()?.parts.as_ref()?.spans.iter().filter(|part| part.len > 0))
    }

    #[inline]
    pub fn is_host(&self) -> bool {
        self.device.is_none()
    }

    /// Whether it is contiguous host memory that is ready.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_host() && self.layout.is_none() && self.event.is_none()
    }

    /// Its bytes, if it is plain or empty.
    ///
    /// # Safety
    /// The memory stays valid and unchanged for `'a`.
    #[inline(always)]
    pub unsafe fn bytes<'a>(&self) -> Option<&'a [u8]> {
        if self.len == 0 {
            return Some(&[]);
        }
        // SAFETY: the caller vouches for the memory.
        self.is_plain().then(|| unsafe { std::slice::from_raw_parts(self.ptr as *const u8, self.len) })
    }

    /// The same memory, which its owner may free in stream order while it is in use.
    pub fn async_freeable(mut self) -> Self {
        if let Class::Pool { async_freeable, .. } = &mut self.class {
            *async_freeable = true;
        }
        self
    }

    /// Whether only a kernel can be relied on to copy it.
    #[inline]
    pub fn is_async_freeable(&self) -> bool {
        matches!(self.class, Class::Pool { async_freeable: true, .. })
    }

    /// Whether the kernels of `device` reach this GPU memory.
    #[inline]
    pub fn is_mapped_on(&self, device: &Device) -> bool {
        match self.class {
            Class::OtherContext(_) => false,
            _ if self.device == Some(device) => true,
            _ if self.parts().is_some() => {
                self.parts().into_iter().flatten().all(|part| part.is_mapped_on(device))
            }
            // The program may enable or disable peer access at any time, so this is not remembered.
            Class::Legacy => pointer::is_addressable(device, self.ptr),
            // Peer access does not extend to pools and VMM, and granting it would change the program's.
            _ => self.allocation.as_ref().is_some_and(|own| own.grant(device)),
        }
    }

    /// The way between two spans of GPU memory, for a copy that `device` does.
    #[inline(always)]
    pub fn via(src: &Self, dst: &Self, device: &Device) -> Via {
        let context = |span: &Self| match span.class {
            Class::OtherContext(context) => context,
            _ => span.device.unwrap_or(device).context,
        };
        let (from, to) = (context(src), context(dst));
        if from == to && to == device.context {
            return Via::Device;
        }
        Via::Peer { from, to, mapped: src.is_mapped_on(device) && dst.is_mapped_on(device) }
    }

    /// Whether this span's GPU should copy between it and `other` in one step, and not through a bounce buffer.
    #[inline]
    pub fn copies_with(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (self.device, other.device) else { return true };
        // Without peer access, the driver would take `cuMemAlloc` memory through the host.
        let needs_mapping = self.is_async_freeable()
            || other.is_async_freeable()
            || (ours != theirs && other.class == Class::Legacy);
        !needs_mapping || (self.is_mapped_on(ours) && other.is_mapped_on(ours))
    }

    /// The bytes from `ptr` to the end of the last piece.
    pub fn extent(&self) -> usize {
        self.layout.as_ref().map_or(self.len, |scatter| scatter.layout.extent())
    }

    /// Whether it may share bytes with a contiguous span.
    pub fn overlaps(&self, other: &Self) -> bool {
        if let Some(mut parts) = self.parts() {
            return parts.any(|part| part.overlaps(other));
        }
        self.ptr < other.ptr + other.extent() as u64 && other.ptr < self.ptr + self.extent() as u64
    }

    pub fn cursor(&self, skip: usize) -> Cursor {
        let (layout, parts) =
            self.layout.as_deref().map(|scatter| (scatter.layout.clone(), &scatter.parts)).unzip();
        Cursor::new(self.ptr, layout, parts.and_then(|parts| Some(parts.as_ref()?.bases.clone())), skip)
    }

    /// Whether the kernels of `device` can address this host memory, pinning it if it is ours.
    pub fn is_pinned_for(&self, device: &'static Device) -> bool {
        if let Some(mut parts) = self.parts() {
            return parts.all(|part| part.is_pinned_for(device));
        }
        match &self.allocation {
            Some(own) => self.class == Class::Pinned || own.pin(device),
            None => self.class == Class::Pinned && pointer::is_addressable(device, self.ptr),
        }
    }

    /// Copies `len` bytes of host memory, from `skip` bytes into `src` to `at` bytes into this span.
    ///
    /// # Safety
    /// Both spans are valid host memory, and hold those bytes.
    #[inline(always)]
    pub unsafe fn copy_from(&self, at: usize, src: &Self, skip: usize, len: usize) {
        /// More than any frame holds.
        const LONG: usize = 32 << 10;
        if len > LONG {
            crate::may_block::check("a long copy");
        }
        // SAFETY: the caller vouches for the memory. A worker may put into its own region, so ranges can overlap.
        let copy =
            |src: u64, dst: u64, len: usize| unsafe { std::ptr::copy(src as *const u8, dst as *mut u8, len) };
        if len == 0 {
        } else if self.layout.is_none() && src.layout.is_none() {
            copy(src.ptr + skip as u64, self.ptr + at as u64, len);
        } else {
            self.each_piece(at, src, skip, len, &copy);
        }
    }

    #[inline(never)]
    fn each_piece(&self, at: usize, src: &Self, skip: usize, len: usize, copy: &impl Fn(u64, u64, usize)) {
        pair_up(src.cursor(skip), self.cursor(at), len).for_each(|p| copy(p.src, p.dst, p.len as usize));
    }
}

impl From<&[u8]> for Span {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self::host(bytes.as_ptr() as u64, bytes.len())
    }
}
