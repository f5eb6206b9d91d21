//! A connection to a peer: messages, byte streams, and closing.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::core::{ConnId, Counters, Op, OpBuffer, OpId, Role, State};
use super::message::Received;
use super::path::Path;
use super::protocol::frame::{Channel, MAX_HEADER};
use super::protocol::{TagFilter, WorkerId};
use super::request::{RecvRequest, Request};
use super::worker::{Worker, give_back};
use crate::memory::{RecvBuffer, SendBuffer};
use crate::{Error, Result, process};

/// A connection from a worker to a peer's.
///
/// It is a handle: clones are the same endpoint, and any number of threads may use it at once. When the last is
/// dropped, the connection ends as soon as its requests have. If the peer dies, every request fails.
///
/// When two workers each [`connect`](Worker::connect) to the other's address, their first endpoints form a *pair*, and so
/// do their second. Each receives what the other sends, and sees it close, as the two ends of an accepted connection do.
///
/// ```
/// # let context = gpulane::Context::host()?;
/// # let (worker, other) = (context.worker()?, context.worker()?);
/// # let peer = other.connect(&worker.address()?)?;
/// let question = peer.send(1, vec![20u32, 22]);
/// let (numbers, message) = worker.recv(1, vec![0u32; 2]).wait()?;
/// let answer = worker.reply_to(&message)?.send(2, vec![numbers[0] + numbers[1]]);
/// assert_eq!(peer.recv(2, vec![0u32]).wait()?.0, [42]);
/// question.wait()?;
/// answer.wait()?;
/// peer.close().wait()?;
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Clone)]
pub struct Endpoint(Arc<Handle>);

struct Handle {
    worker: Worker,
    conn: ConnId,
    path: Arc<Path>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !process::is_fork() {
            self.worker.shared().lock().drop_handle(self.conn);
        }
    }
}

impl Endpoint {
    /// See [`State::add_handle`].
    pub(super) fn on(worker: &Worker, conn: ConnId, counted: bool) -> Option<Self> {
        let path = worker.shared().lock().add_handle(conn, counted)?;
        Some(Self(Arc::new(Handle { worker: worker.clone(), conn, path })))
    }

    #[inline]
    pub(super) fn conn(&self) -> ConnId {
        self.0.conn
    }

    /// The worker that it belongs to.
    #[inline]
    pub fn worker(&self) -> &Worker {
        &self.0.worker
    }

    /// The worker at the other end.
    pub fn peer(&self) -> WorkerId {
        self.path().peer().worker()
    }

    /// Its lane, the peer's GPUs in local terms, and estimates.
    #[inline]
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    fn read_state<T>(&self, read: impl FnOnce(&State, ConnId) -> T) -> Result<T> {
        process::refuse_fork().map(|()| read(&self.worker().shared().lock(), self.conn()))
    }

    /// What has moved between the two so far.
    pub fn counters(&self) -> Counters {
        self.read_state(State::counters).unwrap_or_default()
    }

    /// Why a transfer between GPUs last had to be staged, if one had to.
    pub fn fallback(&self) -> Option<String> {
        self.read_state(State::fallback).ok()?
    }

    /// Fails with the reason if the connection has ended, or if the peer has closed or dropped its endpoint.
    pub fn status(&self) -> Result<()> {
        self.worker().progress();
        self.read_state(State::conn_error)?.map_or(Ok(()), Err)
    }

    #[inline(never)]
    pub(super) fn post_message<B: SendBuffer>(
        &self,
        channel: Channel,
        tag: u64,
        header: &[u8],
        buffer: B,
    ) -> Request<B> {
        let conn = self.conn();
        self.worker().post_source(
            buffer,
            give_back,
            #[inline(always)]
            |state, source| start_send(state, conn, channel, tag, header, source),
        )
    }

    /// Sends a tagged message.
    ///
    /// A small host message completes once it is on its way. Any other completes when the peer has received it.
    ///
    /// Not cancel-safe: a dropped request still sends the whole message, so sending it again delivers it twice.
    #[inline(always)]
    pub fn send<B: SendBuffer>(&self, tag: u64, mut buffer: B) -> Request<B> {
        if let Some(source) = buffer.plain_gpu_source().filter(|_| !process::is_fork()) {
            let mut state = self.worker().shared().lock();
            // SAFETY: the request keeps the buffer until it has collected the op, or hands it to the op.
            let op = unsafe { state.post_plain_gpu_send(self.conn(), tag, source) };
            return Request::running(self.worker(), op, buffer, give_back).unlocking(state);
        }
        let Some(data) = buffer.plain_source().filter(|_| !process::is_fork()) else {
            return self.post_message(Channel::Tag, tag, &[], buffer);
        };
        let mut state = self.worker().shared().lock();
        // SAFETY: the request keeps the buffer until it has collected the op, or hands it to the op.
        if let Some(op) = unsafe { state.post_plain_send(self.conn(), tag, data) } {
            return Request::running(self.worker(), op, buffer, give_back).unlocking(state);
        }
        drop(state);
        Request::done(buffer)
    }

    /// As [`Worker::recv`], for messages of this connection only, or of the one that is paired with it. It fails if
    /// the peer is lost, or has closed or dropped its endpoint. It is cancel-safe.
    #[inline(always)]
    pub fn recv<B: RecvBuffer>(&self, tag: impl Into<TagFilter>, buffer: B) -> RecvRequest<B> {
        self.worker().recv_from(tag.into(), buffer, Some(self.conn()))
    }

    /// As [`Worker::probe`], for the messages that [`recv`](Self::recv) can take.
    pub fn probe(&self, tag: impl Into<TagFilter>) -> Option<Received> {
        self.worker().progress();
        process::refuse_fork().ok()?;
        self.worker().shared().lock().probe(tag.into(), Some(self.conn())).as_ref().map(Received::of)
    }

    /// Sends an active message. The peer reads the header, then chooses where the payload goes; `()` is no payload.
    ///
    /// The header has at most [`ActiveMessage::MAX_HEADER`](crate::ActiveMessage::MAX_HEADER) bytes.
    ///
    /// Not cancel-safe: a dropped request still sends the whole message.
    #[inline(always)]
    pub fn send_am<B: SendBuffer>(&self, id: u64, header: &[u8], payload: B) -> Request<B> {
        if let Some(data) =
            payload.plain_source().filter(|_| header.len() <= MAX_HEADER && !process::is_fork())
            && self.worker().shared().lock().send_am_at_once(self.conn(), id, header, data)
        {
            return Request::done(payload);
        }
        match Error::check_limit("bytes in a header", header.len(), MAX_HEADER) {
            Ok(()) => self.post_message(Channel::Active, id, header, payload),
            Err(error) => Request::failed(error, payload),
        }
    }

    /// As [`Worker::recv_am`], for the messages of this connection or pair. It fails as [`recv`](Self::recv) does, and is
    /// cancel-safe.
    #[inline(always)]
    pub fn recv_am(&self, id: impl Into<TagFilter>) -> Request<(), crate::ActiveMessage> {
        self.worker().recv_am_from(id.into(), Some(self.conn()))
    }

    /// Appends to the byte stream that the peer's endpoint reads.
    ///
    /// Not cancel-safe: a dropped request still writes all its bytes, in order.
    pub fn write<B: SendBuffer>(&self, buffer: B) -> Request<B> {
        self.post_message(Channel::Stream, 0, &[], buffer)
    }

    /// Reads some of the peer's byte stream, and gives the count. It is 0 once the peer has closed its endpoint.
    ///
    /// Cancel-safe: the bytes of a dropped request go to the next read.
    pub fn read<B: RecvBuffer>(&self, buffer: B) -> Request<B, (B, usize)> {
        let finish = |buffer, outcome: &super::core::Outcome, _: Cow<Worker>| (buffer, outcome.len);
        self.worker()
            .post_sink(buffer, finish, |state, sink| Ok(Some(state.post_read(self.conn(), sink, false))))
    }

    /// Fills the buffer from the peer's byte stream. It fails with [`Error::Closed`] if that ends first.
    ///
    /// Cancel-safe: if the request is dropped, cancelled or times out, the bytes that it has taken go to the next read.
    pub fn read_exact<B: RecvBuffer>(&self, buffer: B) -> Request<B> {
        self.worker()
            .post_sink(buffer, give_back, |state, sink| Ok(Some(state.post_read(self.conn(), sink, true))))
    }

    fn post_bare(&self, start: impl FnOnce(&mut State, ConnId) -> Result<Option<OpId>>) -> Request<()> {
        self.worker().post_sink((), give_back, |state, _| start(state, self.conn()))
    }

    /// Holds back later operations on this endpoint until its earlier puts, gets and atomics are complete.
    pub fn fence(&self) {
        // A fence fails only with its connection, which the operations behind it report.
        drop(self.post_bare(|state, conn| state.post(conn, Op::bare(Role::Fence)).map(Some)));
    }

    /// A [`fence`](Self::fence) that completes once, besides, every earlier message has reached the peer's worker.
    ///
    /// Cancel-safe: a dropped request still acts as a fence.
    pub fn flush(&self) -> Request<()> {
        self.post_bare(|state, conn| state.post(conn, Op::bare(Role::Flush)).map(Some))
    }

    /// Ends the connection once every earlier send, put, get and atomic is complete and has reached the peer.
    ///
    /// Receives and reads on this endpoint that still wait fail with [`Error::Closed`], as do later operations. So do the
    /// peer's sends that still wait for a receive here, which lets both sides close at once. In a pair those can still go
    /// to [`Worker::recv`], until a second after the peer has closed too. If that befalls a send
    /// of ours whose request was dropped, the close fails with [`Error::Closed`].
    ///
    /// Cancel-safe: a dropped request goes on closing. [`Request::cancel`] and a timeout abort the connection instead.
    pub fn close(&self) -> Request<()> {
        self.post_bare(State::post_close)
    }

    /// Ends the connection now. Requests on it fail, at both sides.
    pub fn abort(&self) {
        if !process::is_fork() {
            self.worker().shared().lock().abort(self.conn());
        }
    }
}

#[inline(always)]
fn start_send(
    state: &mut State,
    conn: ConnId,
    channel: Channel,
    tag: u64,
    header: &[u8],
    source: OpBuffer,
) -> Result<Option<OpId>> {
    if channel == Channel::Stream {
        state.check_read(conn)?;
    }

    if state.send_at_once(conn, channel, tag, header, source.bytes()) {
        return Ok(None);
    }
    state.post_send(conn, Role::Send { channel, tag }, header, source).map(Some)
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint({} to {})", self.path().lane(), self.path().peer())
    }
}
