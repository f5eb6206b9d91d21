//! Receiving tagged messages whose length is not known beforehand.

use std::borrow::Cow;

use super::core::{ConnId, MessageId, Op, Outcome, Role};
use super::endpoint::Endpoint;
use super::message::Received;
use super::protocol::TagFilter;
use super::protocol::frame::Channel;
use super::request::{RecvRequest, Request};
use super::worker::Worker;
use crate::memory::RecvBuffer;
use crate::process;

/// A tagged message that no other receive or thread can take, as after `MPI_Mprobe`. Its data has yet to be received.
///
/// Dropping it leaves the message to the next receive.
///
/// ```
/// # let worker = gpulane::Context::host()?.worker()?;
/// # let peer = worker.connect(&worker.address()?)?;
/// let sent = peer.send(7, vec![1u32; 50_000]);
/// let claimed = worker.claim(7).wait()?;
/// let space = vec![0u32; claimed.message().len() / 4];
/// assert_eq!(claimed.receive(space).wait()?.0, sent.wait()?);
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Debug)]
pub struct Claimed {
    worker: Worker,
    id: Option<MessageId>,
    message: Received,
}

impl Claimed {
    fn new((): (), outcome: &Outcome, worker: Cow<Worker>) -> Self {
        Self { worker: worker.into_owned(), id: Some(outcome.message), message: Received::of(outcome) }
    }

    /// Its length, tag and sender.
    pub fn message(&self) -> &Received {
        &self.message
    }

    /// Moves its data into `buffer`. If that is too short, or the request is dropped, the message goes to the next receive.
    pub fn receive<B: RecvBuffer>(mut self, buffer: B) -> RecvRequest<B> {
        self.worker.post_sink(buffer, Received::with, |state, sink| {
            Ok(self.id.take().map(|id| state.post_payload(Op::new(Role::Recv, sink), id)))
        })
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        if let Some(id) = self.id.filter(|_| !process::is_fork()) {
            self.worker.shared().lock().unclaim(id);
        }
    }
}

impl Worker {
    /// As [`recv`](Self::recv), into a new vector of the message's length. It is cancel-safe.
    ///
    /// If there is no memory for that, it fails with [`Error::TooShort`](crate::Error) and the message stays. To choose
    /// the memory or to bound the length, [`claim`](Self::claim) the message.
    pub fn recv_bytes(&self, tag: impl Into<TagFilter>) -> Request<(), (Vec<u8>, Received)> {
        self.recv_vec_from(tag.into(), None)
    }

    /// Waits for the message that [`recv`](Self::recv) would take, and claims it. It is cancel-safe.
    pub fn claim(&self, tag: impl Into<TagFilter>) -> Request<(), Claimed> {
        self.claim_from(tag.into(), None)
    }

    /// Claims the message that [`probe`](Self::probe) would find now, if one has arrived.
    pub fn try_claim(&self, tag: impl Into<TagFilter>) -> Option<Claimed> {
        self.try_claim_from(tag.into(), None)
    }

    fn recv_vec_from(&self, filter: TagFilter, from: Option<ConnId>) -> Request<(), (Vec<u8>, Received)> {
        let finish = |(), outcome: &Outcome, worker: Cow<Worker>| {
            (worker.shared().lock().take_output(outcome).unwrap_or_default(), Received::of(outcome))
        };
        self.post_sink((), finish, |state, _| {
            Ok(Some(state.post_recv(Op::unsized_recv(Role::Recv), filter, from)))
        })
    }

    fn claim_from(&self, filter: TagFilter, from: Option<ConnId>) -> Request<(), Claimed> {
        self.post_sink((), Claimed::new, |state, _| {
            Ok(Some(state.post_recv(Op::unsized_recv(Role::Claim(Channel::Tag)), filter, from)))
        })
    }

    fn try_claim_from(&self, filter: TagFilter, from: Option<ConnId>) -> Option<Claimed> {
        self.progress();
        process::refuse_fork().ok()?;
        let outcome = self.shared().lock().try_claim(filter, from)?;
        Some(Claimed::new((), &outcome, Cow::Borrowed(self)))
    }
}

impl Endpoint {
    /// As [`Worker::recv_bytes`], for the messages that [`recv`](Self::recv) can take.
    pub fn recv_bytes(&self, tag: impl Into<TagFilter>) -> Request<(), (Vec<u8>, Received)> {
        self.worker().recv_vec_from(tag.into(), Some(self.conn()))
    }

    /// As [`Worker::claim`], for those messages.
    pub fn claim(&self, tag: impl Into<TagFilter>) -> Request<(), Claimed> {
        self.worker().claim_from(tag.into(), Some(self.conn()))
    }

    /// As [`Worker::try_claim`], for those messages.
    pub fn try_claim(&self, tag: impl Into<TagFilter>) -> Option<Claimed> {
        self.worker().try_claim_from(tag.into(), Some(self.conn()))
    }
}
