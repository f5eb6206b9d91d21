//! What has an address, receives messages and makes progress.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::address::Address;
use super::bootstrap::{self, TcpAcceptor};
use super::config::deadline_after;
use super::context::Context;
use super::core::{ConnId, OpBuffer, OpId, Outcome, PeerEvent, State};
use super::endpoint::Endpoint;
use super::lanes::Lane;
use super::lanes::ucx::ControlSocket;
use super::message::{ActiveMessage, Received};
use super::protocol::{TagFilter, WorkerId};
use super::region_slice::RegionsByAddress;
use super::request::{Finish, RecvRequest, Request};
use super::runtime::{Shared, progress_thread};
use super::thread_workers::ThreadWorkers;
use crate::memory::{Description, RecvBuffer, SendBuffer};
use crate::{Error, Result, process};

/// How long dropping a worker waits for a peer to make room for its last answers.
const LINGER: Duration = Duration::from_millis(200);

/// An address that peers connect to, with its queues of receives and of unexpected messages.
///
/// It is a handle: clones are the same worker, and any number of threads may use it at once. It lives until its last
/// endpoint, listener, region and request is dropped too, and its connections then end.
///
/// ```
/// let worker = gpulane::Context::host()?.worker()?;
/// let endpoint = worker.connect(&worker.address()?)?;
/// endpoint.send(7, vec![1u32, 2, 3]).wait()?;
/// let (numbers, message) = worker.recv(7, vec![0u32; 3]).wait()?;
/// assert_eq!((numbers, message.len()), (vec![1, 2, 3], 12));
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Clone)]
pub struct Worker(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    context: Context,
    /// Where peers with the key connect from any host, and the address that says so.
    tcp: Mutex<Option<(TcpAcceptor, Address)>>,
    regions: RegionsByAddress,
    thread_workers: ThreadWorkers,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if process::is_fork() {
            return std::mem::forget(self.context.clone());
        }
        if self.shared.lock().has_unsent() {
            self.shared.wait(
                Some(deadline_after(LINGER)),
                |state| (!state.has_unsent()).then_some(()),
                State::watch,
            );
        }
        *self.tcp.get_mut() = None;
        self.shared.lock().shut_down();
        self.shared.signal.kick();
    }
}

/// The [`Finish`] of a request that just gives its buffer back.
#[inline]
pub(super) fn give_back<B>(buffer: B, _: &Outcome, _: Cow<Worker>) -> B {
    buffer
}

impl Worker {
    pub(super) fn new(context: &Context) -> Result<Self> {
        process::refuse_fork()?;
        let shared = Arc::new(Shared::new(context.info.clone())?);
        progress_thread::adopt(&shared)?;
        Ok(Self(Arc::new(Handle {
            shared,
            context: context.clone(),
            tcp: Mutex::default(),
            regions: RegionsByAddress::default(),
            thread_workers: ThreadWorkers::default(),
        })))
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    pub(super) fn regions(&self) -> &RegionsByAddress {
        &self.0.regions
    }

    #[inline]
    pub(super) fn thread_workers(&self) -> &ThreadWorkers {
        &self.0.thread_workers
    }

    /// Makes a request that reads `buffer`. `start` returns its op, or `None` if it has succeeded without one.
    #[inline(always)]
    pub(super) fn post_source<B: SendBuffer, T>(
        &self,
        buffer: B,
        finish: Finish<B, T>,
        start: impl FnOnce(&mut State, OpBuffer) -> Result<Option<OpId>>,
    ) -> Request<B, T> {
        // SAFETY: a `SendBuffer` describes memory that it keeps.
        unsafe { self.post(buffer, B::source_exclusive, finish, start) }
    }

    /// The same for one that writes `buffer`.
    #[inline(always)]
    pub(super) fn post_sink<B: RecvBuffer, T>(
        &self,
        buffer: B,
        finish: Finish<B, T>,
        start: impl FnOnce(&mut State, OpBuffer) -> Result<Option<OpId>>,
    ) -> Request<B, T> {
        // SAFETY: a `RecvBuffer` describes memory that it keeps.
        unsafe { self.post(buffer, B::sink, finish, start) }
    }

    /// # Safety
    /// `describe` gives memory that stays valid for as long as `buffer` exists, wherever that is moved, or for as
    /// long as its lender lends it.
    #[inline(always)]
    pub(super) unsafe fn post<B: Send + 'static, T>(
        &self,
        mut buffer: B,
        describe: impl FnOnce(&mut B) -> Result<Description>,
        finish: Finish<B, T>,
        start: impl FnOnce(&mut State, OpBuffer) -> Result<Option<OpId>>,
    ) -> Request<B, T> {
        let description = match process::refuse_fork().and_then(|()| describe(&mut buffer)) {
            Ok(description) => description,
            Err(error) => return Request::failed(error, buffer),
        };
        let mut state = self.shared().lock();
        let started = match description.lender.as_ref().map(|lender| lender.lend_to(self.shared())) {
            Some(Err(error)) => Err(error),
            // SAFETY: the request below keeps the buffer until it has collected the op, or hands it to the op.
            _ => start(&mut state, unsafe { OpBuffer::new(description) }),
        };
        if let Ok(Some(op)) = started {
            return Request::running(self, op, buffer, finish).unlocking(state);
        }
        drop(state);
        match started {
            Ok(_) => Request::done(finish(buffer, &Outcome::default(), Cow::Borrowed(self))),
            Err(error) => Request::failed(error, buffer),
        }
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// Its identity, which peers see as a message's sender.
    pub fn id(&self) -> WorkerId {
        self.shared().address.worker()
    }

    /// What peers connect to. From the first call on, the worker takes connections from processes of the same user.
    /// With a [key](crate::ContextBuilder::key) it also opens a TCP port, for peers on any host that hold the key.
    pub fn address(&self) -> Result<Address> {
        process::refuse_fork()?;
        let (shared, mut tcp) = (self.shared(), self.0.tcp.lock());
        shared.lock().listen_on_unix()?;
        if tcp.is_none() && shared.info.config.key.is_some() && shared.info.config.lanes.has(Lane::Ucx) {
            *tcp = Some(TcpAcceptor::on_every_interface(shared)?);
        }
        drop(tcp);
        Ok(self.known_address())
    }

    /// Its address, with a TCP port only if [`address`](Self::address) has opened one.
    fn known_address(&self) -> Address {
        self.0.tcp.lock().as_ref().map_or(&self.shared().address, |(_, address)| address).clone()
    }

    /// An endpoint to the worker with this address, which need not call anything for it.
    ///
    /// On one host it does not wait for the peer, except for up to a second if that may refuse for lack of file
    /// descriptors. A later refusal fails the endpoint's requests. Between hosts it waits, for at most the
    /// `connect_timeout`, until both have proved their [`Key`](crate::Key), and as long again for the peer's answer.
    ///
    /// Two workers may each connect to the other: their first endpoints then share a byte stream each way, as do their
    /// second, and so on.
    pub fn connect(&self, peer: &Address) -> Result<Endpoint> {
        self.dial(peer, 0, None)
    }

    /// See [`bootstrap::connect`].
    pub(super) fn dial(
        &self,
        peer: &Address,
        token: u64,
        control: Option<ControlSocket>,
    ) -> Result<Endpoint> {
        process::refuse_fork()?;
        let conn = bootstrap::connect(self.shared(), self.known_address(), peer, token, control)?;
        Endpoint::on(self, conn, true).ok_or(Error::Closed)
    }

    /// Receives the next message with a matching tag, from any peer.
    ///
    /// Messages of one endpoint match in the order that they were sent, and receives in the order that they were
    /// posted. If the buffer is too short, this fails with [`Error::TooShort`] and the message stays for the next.
    ///
    /// Cancel-safe: if the request is dropped, a message that it has begun or finished taking goes to the next receive,
    /// ahead of later messages.
    #[inline]
    pub fn recv<B: RecvBuffer>(&self, tag: impl Into<TagFilter>, buffer: B) -> RecvRequest<B> {
        self.recv_from(tag.into(), buffer, None)
    }

    #[inline(always)]
    pub(super) fn recv_from<B: RecvBuffer>(
        &self,
        filter: TagFilter,
        mut buffer: B,
        from: Option<ConnId>,
    ) -> RecvRequest<B> {
        if let Some(sink) = buffer.plain_sink() {
            if process::is_fork() {
                return Request::failed(Error::Forked, buffer);
            }
            let mut state = self.shared().lock();
            // SAFETY: the request keeps the buffer until it has collected the op, or hands it to the op.
            let op = unsafe { state.post_plain_recv(sink, filter, from) };
            return Request::running(self, op, buffer, Received::with).unlocking(state);
        }
        self.recv_any(filter, buffer, from)
    }

    #[inline(never)]
    fn recv_any<B: RecvBuffer>(&self, filter: TagFilter, buffer: B, from: Option<ConnId>) -> RecvRequest<B> {
        self.post_sink(
            buffer,
            Received::with,
            #[inline(always)]
            |state, sink| Ok(Some(state.post_tagged_recv(sink, filter, from))),
        )
    }

    /// The message that [`recv`](Self::recv) would take now, if one has arrived.
    pub fn probe(&self, tag: impl Into<TagFilter>) -> Option<Received> {
        self.progress();
        process::refuse_fork().ok()?;
        self.shared().lock().probe(tag.into(), None).as_ref().map(Received::of)
    }

    /// Waits for the header of the next active message with a matching id, from any peer.
    ///
    /// Cancel-safe: the message of a dropped request goes to the next `recv_am`, ahead of later messages.
    #[inline(always)]
    pub fn recv_am(&self, id: impl Into<TagFilter>) -> Request<(), ActiveMessage> {
        self.recv_am_from(id.into(), None)
    }

    #[inline(always)]
    pub(super) fn recv_am_from(&self, filter: TagFilter, from: Option<ConnId>) -> Request<(), ActiveMessage> {
        if process::is_fork() {
            return Request::failed(Error::Forked, ());
        }
        let op = self.shared().lock().post_claim(filter, from);
        Request::running(self, op, (), ActiveMessage::claim)
    }

    /// Waits until a peer connects, closes or is lost.
    ///
    /// Events are kept from the first call on, which reports the peers that are connected by then as new. Each goes to one
    /// request. A [pair](Endpoint) counts as one connection, and a peer with several has events for each.
    ///
    /// Cancel-safe: the event of a dropped request goes to the next.
    pub fn peer_event(&self) -> Request<(), PeerEvent> {
        let finish = |(), outcome: &Outcome, worker: Cow<Self>| {
            worker.shared().lock().take_output(outcome).expect("an op that has succeeded has its event")
        };
        self.post_sink((), finish, |state, _| Ok(Some(state.post_peer_event())))
    }

    /// An endpoint on the connection over which this worker got `message`.
    pub fn reply_to(&self, message: &Received) -> Result<Endpoint> {
        process::refuse_fork()?;
        Endpoint::on(self, message.0.conn, false)
            .filter(|endpoint| endpoint.peer() == message.sender())
            .ok_or(Error::Closed)
    }

    /// Does what can be done without waiting, and says whether there was anything.
    #[inline]
    pub fn progress(&self) -> bool {
        !process::is_fork() && self.shared().help_siblings() | self.shared().lock_to_poll().progress()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({}, {:?})", self.id(), self.context())
    }
}
