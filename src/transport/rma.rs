//! An endpoint's puts, gets and atomics.

use std::borrow::Cow;

use super::core::{Direct, Op, OpBuffer, Outcome, Rights, Role, State, Target};
use super::endpoint::Endpoint;
use super::key::RemoteKey;
use super::request::Request;
use super::worker::{Worker, give_back};
use crate::cuda::AtomicEntry;
use crate::memory::{Description, Layout, RecvBuffer, SendBuffer};
use crate::{Error, Refusal, Result, process};

/// Which bytes of a region: a `usize` converts to those from that offset on, and a [`&Layout`](Layout) to its pieces.
#[derive(Debug, Clone)]
pub struct At {
    pub(super) offset: usize,
    pub(super) layout: Option<Layout>,
}

impl From<usize> for At {
    #[inline]
    fn from(offset: usize) -> Self {
        Self { offset, layout: None }
    }
}

impl From<&Layout> for At {
    fn from(layout: &Layout) -> Self {
        Self { offset: 0, layout: Some(layout.clone()) }
    }
}

/// An atomic operation on a `u32` or a `u64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Adds, and wraps on overflow.
    Add(W),
    /// Bitwise and.
    And(W),
    /// Bitwise or.
    Or(W),
    /// Bitwise exclusive or.
    Xor(W),
    /// Stores the value.
    Swap(W),
    /// Stores `new` if the word holds `expected`.
    CompareSwap {
        /// What the word must hold.
        expected: W,
        /// What to store.
        new: W,
    },
}

mod sealed {
    pub trait Word: Copy + Into<u64> {
        fn truncate(value: u64) -> Self;
    }
}

/// `u32` or `u64`.
pub trait AtomicWord: sealed::Word {}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl AtomicWord for $word {}

        impl sealed::Word for $word {
            fn truncate(value: u64) -> Self {
                value as Self
            }
        }
    )*};
}

words!(u32, u64);

impl<W: AtomicWord> Atomic<W> {
    fn entry(self) -> AtomicEntry {
        let (operation, value, compare) = match self {
            Self::Add(value) => (AtomicEntry::ADD, value, value),
            Self::And(value) => (AtomicEntry::AND, value, value),
            Self::Or(value) => (AtomicEntry::OR, value, value),
            Self::Xor(value) => (AtomicEntry::XOR, value, value),
            Self::Swap(value) => (AtomicEntry::SWAP, value, value),
            Self::CompareSwap { expected, new } => (AtomicEntry::COMPARE_SWAP, new, expected),
        };
        AtomicEntry {
            address: 0,
            value: value.into(),
            compare: compare.into(),
            operation,
            bytes: size_of::<W>() as u32,
        }
    }
}

impl Endpoint {
    /// Checks what the key tells. The owner, or the mapping that it grants, decides in the end.
    #[inline]
    pub(super) fn check_key(&self, key: &RemoteKey, needed: Rights) -> Result<(), Refusal> {
        if key.worker == self.peer() { key.rights.check(needed) } else { Err(Refusal::UnknownKey) }
    }

    #[inline]
    fn target(&self, key: &RemoteKey, needed: Rights, offset: usize, extent: usize) -> Result<Target> {
        self.check_key(key, needed).map_err(Error::Refused)?;
        if offset.saturating_add(extent) > key.len {
            return Err(Error::Refused(Refusal::OutOfBounds));
        }
        Ok(Target { region: key.region, at: offset as u64, on_gpu: key.on_gpu })
    }

    /// Checks a put, which needs the right to write, or a get.
    #[inline]
    pub(super) fn role(
        &self,
        len: usize,
        key: &RemoteKey,
        At { offset, layout }: &At,
        needed: Rights,
    ) -> Result<Role> {
        if let Some(layout) = layout.as_ref().filter(|layout| layout.len() != len) {
            return Err(Error::invalid(format!(
                "the remote layout has {} bytes, but the buffer has {len}",
                layout.len()
            )));
        }
        let target = self.target(key, needed, *offset, layout.as_ref().map_or(len, Layout::extent))?;
        Ok(Role::access(target, needed))
    }

    /// The op of a put or get, for a caller that has more to add to it.
    pub(super) fn access(&self, local: OpBuffer, key: &RemoteKey, at: At, needed: Rights) -> Result<Op> {
        Ok(Op::new(self.role(local.span().len, key, &at, needed)?, local)
            .with_pieces(at.layout.map(Into::into)))
    }

    /// Does a small put or get on a mapped host region now, or says that it cannot.
    ///
    /// # Safety
    /// The `len` bytes at `ours` are host memory that nothing else touches, and for a get may be written.
    #[inline(always)]
    unsafe fn copy_at_once(
        &self,
        key: &RemoteKey,
        at: &At,
        needed: Rights,
        ours: *mut u8,
        len: usize,
    ) -> bool {
        let is_possible =
            !key.on_gpu && at.layout.is_none() && !process::is_fork() && self.check_key(key, needed).is_ok();
        let target = Target { region: key.region, at: at.offset as u64, on_gpu: false };
        // SAFETY: the caller vouches for the memory.
        is_possible
            && unsafe { self.worker().shared().lock().copy_at_once(self.conn(), target, needed, ours, len) }
    }

    /// Posts a put or get: on this thread's own worker if threads share ours and that is possible.
    ///
    /// # Safety
    /// As for [`Worker::post`].
    #[inline(never)]
    unsafe fn post_access<B: Send + 'static>(
        &self,
        mut buffer: B,
        describe: impl FnOnce(&mut B) -> Result<Description>,
        key: &RemoteKey,
        at: At,
        needed: Rights,
    ) -> Request<B> {
        let mut local = match process::refuse_fork().and_then(|()| describe(&mut buffer)) {
            Ok(local) => local,
            Err(error) => return Request::failed(error, buffer),
        };
        if key.on_gpu
            && at.layout.is_none()
            && let Some(own) = self.worker().for_this_thread()
            && let Ok(target) = self.target(key, needed, at.offset, local.span.len)
        {
            // SAFETY: the request below keeps the buffer until it has collected the op, or hands it to the op.
            match unsafe { self.worker().post_on(own, Direct { conn: self.conn(), target, needed }, local) } {
                Ok((op, state)) => return Request::running(own, op, buffer, give_back).unlocking(state),
                Err(unused) => local = unused,
            }
        }
        let start = |state: &mut State, local: OpBuffer| {
            let role = self.role(local.span().len, key, &at, needed)?;
            state.post_access(self.conn(), role, at.layout, local)
        };
        // SAFETY: the caller vouches for the description.
        unsafe { self.worker().post(buffer, |_| Ok(local), give_back, start) }
    }

    /// Writes `buffer` into the peer's region. When the request completes, the bytes are there.
    ///
    /// Puts, gets and atomics take effect in any order, unless a [`fence`](Self::fence) is between them.
    ///
    /// Not cancel-safe: a dropped request still writes.
    #[inline(always)]
    pub fn put<B: SendBuffer>(&self, buffer: B, key: &RemoteKey, at: impl Into<At>) -> Request<B> {
        let at = at.into();
        if let Some(data) = buffer.plain_source()
            // SAFETY: the buffer is ours, and a put only reads it.
            && unsafe { self.copy_at_once(key, &at, Rights::WRITE, data.as_ptr().cast_mut(), data.len()) }
        {
            return Request::done(buffer);
        }
        // SAFETY: a `SendBuffer` describes memory that it keeps.
        unsafe { self.post_access(buffer, B::source_exclusive, key, at, Rights::WRITE) }
    }

    /// A [`put`](Self::put), and once its bytes are in the region, a message with this `tag` and these bytes.
    ///
    /// The peer takes it with [`recv`](Worker::recv). If the put fails, no message is sent. The request ends once
    /// the message has left, which a full receive window delays.
    ///
    /// Not cancel-safe: a dropped request still writes and notifies.
    pub fn put_notify<B: SendBuffer>(
        &self,
        buffer: B,
        key: &RemoteKey,
        at: impl Into<At>,
        tag: u64,
        notification: &[u8],
    ) -> Request<B> {
        let at = at.into();
        self.worker().post_source(buffer, give_back, |state, source| {
            let op = self.access(source, key, at, Rights::WRITE)?.with_notification(tag, notification)?;
            state.post(self.conn(), op).map(Some)
        })
    }

    /// Fills `buffer` from the peer's region.
    ///
    /// Cancel-safe: it changes nothing at the peer.
    #[inline]
    pub fn get<B: RecvBuffer>(&self, buffer: B, key: &RemoteKey, at: impl Into<At>) -> Request<B> {
        // SAFETY: a `RecvBuffer` describes memory that it keeps.
        unsafe { self.post_access(buffer, B::sink, key, at.into(), Rights::READ) }
    }

    /// A [`get`](Self::get), and once its bytes are in `buffer`, a message as that of [`put_notify`](Self::put_notify).
    /// The peer may then change those bytes of its region.
    ///
    /// Not cancel-safe: a dropped request still notifies.
    pub fn get_notify<B: RecvBuffer>(
        &self,
        buffer: B,
        key: &RemoteKey,
        at: impl Into<At>,
        tag: u64,
        notification: &[u8],
    ) -> Request<B> {
        let at = at.into();
        self.worker().post_sink(buffer, give_back, |state, sink| {
            let op = self.access(sink, key, at, Rights::READ)?.with_notification(tag, notification)?;
            state.post(self.conn(), op).map(Some)
        })
    }

    /// Applies `operation` to the word `offset` bytes into the peer's region, and gives the word's earlier value.
    ///
    /// A CPU does it for host memory, and the owner's GPU for GPU memory. So it is atomic with every other peer's,
    /// whatever their lanes, and with the atomics of the owner's own kernels.
    ///
    /// Not cancel-safe: a dropped request still takes effect, and the earlier value is lost.
    #[inline]
    pub fn atomic<W: AtomicWord>(
        &self,
        key: &RemoteKey,
        offset: usize,
        operation: Atomic<W>,
    ) -> Request<(), W> {
        if !key.on_gpu
            && !process::is_fork()
            && let Ok(target) = self.target(key, Rights::READ_WRITE, offset, size_of::<W>())
            && let Some(value) =
                self.worker().shared().lock().atomic_at_once(self.conn(), target, operation.entry())
        {
            return Request::done(W::truncate(value));
        }
        let finish = |(), outcome: &Outcome, _: Cow<Worker>| W::truncate(outcome.value);
        self.worker().post_sink((), finish, |state, _| {
            let target = self.target(key, Rights::READ_WRITE, offset, size_of::<W>())?;
            let op = Op::bare(Role::Atomic(target)).with_atomic(operation.entry());
            state.post(self.conn(), op).map(Some)
        })
    }
}
