//! Host memory that peers can map.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;

use super::arena::Arenas;
use super::buffer::{Description, RecvBuffer, SendBuffer};
use super::device_buffer::{Owner, bytes_for};
use super::span::Span;
use crate::{Error, Result};

/// Host memory that the other processes of this host can map. It is a slice of `T`.
///
/// Made by [`Context::alloc_shared`](crate::Context::alloc_shared). Messages between two of them are one `memcpy`. As a
/// [region](crate::Worker::register), it takes those processes' puts, gets and atomics with no help from its owner.
///
/// ```
/// let context = gpulane::Context::host()?;
/// let mut counters = context.alloc_shared::<u64>(4)?;
/// counters[0] = 7;
/// let region = context.worker()?.register(counters, gpulane::Rights::READ_WRITE)?;
/// assert_eq!(region.deregister().wait()?[..], [7, 0, 0, 0]);
/// # Ok::<(), gpulane::Error>(())
/// ```
pub struct SharedBuffer<T> {
    owner: Owner,
    len: usize,
    _items: PhantomData<T>,
}

impl<T: Pod> SharedBuffer<T> {
    /// `limit` bounds what the `arenas` keep unused.
    pub(crate) fn zeroed(len: usize, (arenas, limit): (&Arc<Arenas>, usize)) -> Result<Self> {
        Error::check_limit("the alignment of a shared buffer's elements", align_of::<T>(), 256)?;
        let owner = Owner::new(arenas.take_host(bytes_for::<T>(len)?, limit)?);
        Ok(Self { owner, len, _items: PhantomData })
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation holds `len` aligned, initialised elements. A peer writes them only while a request or a
        // region owns the buffer.
        unsafe { std::slice::from_raw_parts(self.owner.ptr as *const T, self.len) }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.owner.ptr as *mut T, self.len) }
    }
}

impl<T: Pod + Send> SendBuffer for SharedBuffer<T> {
    #[inline]
    fn source(&self) -> Result<Description> {
        Ok(Description::owned(Span::within(Arc::clone(&self.owner), 0, size_of_val(&self[..]))))
    }

    fn items(&self) -> super::Items {
        super::Items::of::<T>(false)
    }
}

impl<T: Pod + Send> RecvBuffer for SharedBuffer<T> {
    #[inline]
    fn sink(&mut self) -> Result<Description> {
        self.source()
    }
}

impl<T> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
