//! A transfer's options, and the buffer that they make of a pointer.

use std::ffi::c_void;

use gpulane::{ActiveMessage, After, At, MemoryKind, RawBuffer, RawHostBuffer, RecvBuffer, TagFilter};

use crate::arguments::{Extensible, array, check_flags, null, read};
use crate::layout::gpulane_layout_t;
use crate::status::{Result, invalid};
use crate::stream::gpulane_stream_t;

/// An option's flag: you vouch that the buffer is ordinary host memory, which saves asking the driver.
/// It counts only with GPULANE_NO_STREAM and no layout.
pub const GPULANE_OPTION_HOST_MEMORY: u64 = 1;
/// An option's flag: once a put, get or batch has moved its bytes, the peer is sent the notification.
pub const GPULANE_OPTION_NOTIFY: u64 = 2;

/// What few transfers need.
#[repr(C)]
pub struct gpulane_options_t {
    pub struct_size: usize,
    pub flags: u64,
    /// Moves only these ranges of the buffer.
    pub layout: Option<&'static gpulane_layout_t>,
    /// The ranges of the region for a put or get, whose `offset` must then be 0.
    pub remote_layout: Option<&'static gpulane_layout_t>,
    /// The bits of the tag that a receive does not compare.
    pub ignored_tag_bits: u64,
    /// A tagged message of up to 4 KiB of host memory.
    pub notification_tag: u64,
    pub notification: *const c_void,
    pub notification_size: usize,
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_options_t {}

/// The kind of call that options are for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum For {
    Message,
    Access,
    Batch,
}

/// A pointer as a buffer. The first two kinds need no allocation, and have the library's short paths.
pub(crate) enum Buffer {
    Host(RawHostBuffer),
    Raw(RawBuffer),
    Any(Box<dyn RecvBuffer>),
}

/// Evaluates an expression for each kind of [`Buffer`].
macro_rules! with_buffer {
    ($buffer:expr, |$name:ident| $body:expr) => {
        match $buffer {
            $crate::options::Buffer::Host($name) => $body,
            $crate::options::Buffer::Raw($name) => $body,
            $crate::options::Buffer::Any($name) => $body,
        }
    };
}
pub(crate) use with_buffer;

#[inline(always)]
pub(crate) fn check_pointer(buffer: *const c_void, size: usize, name: &str) -> Result {
    if buffer.is_null() && size > 0 { Err(null(name)) } else { Ok(()) }
}

/// The owner stands for the caller, so peers may write the memory directly.
///
/// # Safety
/// The memory stays valid until its request has ended as `test_released` sees it.
#[inline]
pub(crate) unsafe fn detect(buffer: *const c_void, size: usize) -> Result<RawBuffer> {
    check_pointer(buffer, size, "buffer")?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { RawBuffer::with_owner(buffer as u64, size, ()) }?)
}

/// `raw`, after the work on `stream`.
///
/// # Safety
/// The stream is alive while the result is posted.
pub(crate) unsafe fn after(raw: RawBuffer, stream: gpulane_stream_t) -> Result<Box<dyn RecvBuffer>> {
    // SAFETY: the caller vouches for the stream.
    Ok(match unsafe { stream.borrow(raw.ordinal()) }? {
        Some(stream) => Box::new(After::new(&stream, raw)),
        None => Box::new(raw),
    })
}

/// Where a put or get goes in its region.
pub(crate) fn place(offset: usize, layout: Option<&gpulane_layout_t>) -> Result<At> {
    match layout {
        Some(_) if offset > 0 => Err(invalid("with a `remote_layout`, `offset` must be 0")),
        Some(layout) => Ok((&layout.0).into()),
        None => Ok(offset.into()),
    }
}

impl gpulane_options_t {
    /// It refuses what the call would have to ignore, where that changes which bytes go where.
    ///
    /// # Safety
    /// As for [`read`]. The result is used only during the call.
    #[inline(always)]
    pub(crate) unsafe fn read(given: *const Self, call: For) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        let Some(options) = (unsafe { read(given, "options") })? else { return Ok(Self::zeros()) };
        let may_notify = if call == For::Message { 0 } else { GPULANE_OPTION_NOTIFY };
        check_flags(options.flags, GPULANE_OPTION_HOST_MEMORY | may_notify)?;
        if options.remote_layout.is_some() && call != For::Access {
            Err(invalid("only a put or a get takes a `remote_layout`"))
        } else if options.layout.is_some() && call == For::Batch {
            Err(invalid("a batch takes no `layout`"))
        } else if options.notification_size > 0 && options.flags & GPULANE_OPTION_NOTIFY == 0 {
            Err(invalid("a `notification` needs a put, get or batch, and the flag GPULANE_OPTION_NOTIFY"))
        } else {
            Ok(options)
        }
    }

    #[inline(always)]
    pub(crate) fn filter(&self, tag: u64) -> TagFilter {
        TagFilter::masked(tag, !self.ignored_tag_bits)
    }

    /// # Safety
    /// The notification has the size that it says.
    pub(crate) unsafe fn notification(&self) -> Result<Option<(u64, &[u8])>> {
        // SAFETY: the caller vouches for it.
        let bytes = unsafe { host_bytes(self.notification, self.notification_size, "notification") }?;
        Ok((self.flags & GPULANE_OPTION_NOTIFY != 0).then_some((self.notification_tag, bytes)))
    }

    /// # Safety
    /// As for [`detect`] and [`after`].
    #[inline(always)]
    pub(crate) unsafe fn buffer(
        &self,
        buffer: *const c_void,
        size: usize,
        stream: gpulane_stream_t,
    ) -> Result<Buffer> {
        let is_on_host = self.flags & GPULANE_OPTION_HOST_MEMORY != 0;
        // SAFETY: the caller vouches for the memory and the stream, and the flag for the memory's kind.
        unsafe {
            if is_on_host && self.layout.is_none() && stream.is_none() {
                return on_host(buffer, size);
            }
            any_buffer(buffer, size, stream, self.layout)
        }
    }
}

/// # Safety
/// As for [`detect`], and it is host memory.
#[inline(always)]
unsafe fn on_host(buffer: *const c_void, size: usize) -> Result<Buffer> {
    check_pointer(buffer, size, "buffer")?;
    // SAFETY: the caller vouches for it.
    Ok(Buffer::Host(unsafe { RawHostBuffer::new(buffer as u64, size) }?))
}

/// # Safety
/// As for [`detect`] and [`after`].
#[inline(never)]
unsafe fn any_buffer(
    buffer: *const c_void,
    size: usize,
    stream: gpulane_stream_t,
    layout: Option<&gpulane_layout_t>,
) -> Result<Buffer> {
    /// Larger buffers may be of an arena, which only a `RawBuffer` lets a peer map.
    const SMALL: usize = 4 << 10;
    // SAFETY: the caller vouches for the memory and the stream.
    unsafe {
        let (raw, stream) = (detect(buffer, size)?, if size == 0 { gpulane_stream_t::NONE } else { stream });
        if layout.is_none() && stream.is_none() {
            let is_small = size <= SMALL && raw.kind() == MemoryKind::Host;
            return if is_small { on_host(buffer, size) } else { Ok(Buffer::Raw(raw)) };
        }
        let whole = after(raw, stream)?;
        Ok(Buffer::Any(match layout {
            Some(layout) => Box::new(layout.0.over(whole)),
            None => whole,
        }))
    }
}

/// A header or a notification.
///
/// # Safety
/// As for [`array`].
#[inline]
pub(crate) unsafe fn host_bytes<'a>(bytes: *const c_void, size: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller vouches for them.
    unsafe { array(bytes.cast(), size, name, ActiveMessage::MAX_HEADER) }
}
