//! What a receiver learns of a message.

use std::borrow::Cow;

use super::core::{ConnId, MessageId, Op, Outcome, Role, SmallMessage};
use super::endpoint::Endpoint;
use super::protocol::WorkerId;
use super::protocol::frame::MAX_HEADER;
use super::request::{RecvRequest, Request};
use super::worker::Worker;
use crate::memory::RecvBuffer;
use crate::topology::Protocol;
use crate::{Result, process};

/// A message that was received or probed.
#[derive(Debug, Clone, Copy)]
pub struct Received(pub(super) Facts);

/// The part of an [`Outcome`] that a receive tells.
#[derive(Debug, Clone, Copy)]
pub(super) struct Facts {
    len: usize,
    tag: u64,
    peer: WorkerId,
    pub(super) conn: ConnId,
    protocol: Protocol,
}

impl Received {
    #[inline(always)]
    pub(super) fn of(&Outcome { len, tag, peer, conn, protocol, .. }: &Outcome) -> Self {
        Self(Facts { len, tag, peer, conn, protocol })
    }

    #[inline]
    pub(super) fn with<B>(buffer: B, outcome: &Outcome, _: Cow<Worker>) -> (B, Self) {
        (buffer, Self::of(outcome))
    }

    /// Its size in bytes. The rest of the buffer is unchanged.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its tag, or an active message's id.
    pub fn tag(&self) -> u64 {
        self.0.tag
    }

    /// The worker that sent it. [`Worker::reply_to`] gives an endpoint to it.
    pub fn sender(&self) -> WorkerId {
        self.0.peer
    }

    /// How its data moved. It means nothing for a probed message.
    pub fn protocol(&self) -> Protocol {
        self.0.protocol
    }
}

/// An active message whose header has arrived. The receiver now chooses where the payload goes.
///
/// Dropping it declines the payload. A sender that was still waiting then gets [`Error::Declined`](crate::Error).
///
/// ```
/// # let context = gpulane::Context::host()?;
/// # let (worker, other) = (context.worker()?, context.worker()?);
/// # let peer = other.connect(&worker.address()?)?;
/// let sent = peer.send_am(3, b"layer 12", vec![1u8; 100_000]);
/// let message = worker.recv_am(3).wait()?;
/// assert_eq!(message.header(), b"layer 12");
/// let space = vec![0u8; message.payload_len()];
/// let (payload, _) = message.receive(space).wait()?;
/// assert_eq!(payload, sent.wait()?);
/// # Ok::<(), gpulane::Error>(())
/// ```
#[derive(Debug)]
pub struct ActiveMessage {
    worker: Worker,
    // These are whole words, which a `Received` is not. Moves that straddle fresh stores stall.
    len: usize,
    id: u64,
    peer: WorkerId,
    conn: ConnId,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Small(SmallMessage),
    /// The header, and the worker's record until the payload is being received.
    Claimed(Vec<u8>, Option<MessageId>),
}

impl ActiveMessage {
    /// The size of the longest header, and of the longest notification of a put.
    pub const MAX_HEADER: usize = MAX_HEADER;

    #[inline(always)]
    pub(super) fn claim((): (), outcome: &Outcome, worker: Cow<Worker>) -> Self {
        let body = match outcome.small {
            Some(small) => Body::Small(small),
            None => Body::Claimed(worker.take_header(outcome.message), Some(outcome.message)),
        };
        let Outcome { len, tag: id, peer, conn, .. } = *outcome;
        Self { worker: worker.into_owned(), len, id, peer, conn, body }
    }

    #[inline(always)]
    fn outcome(&self) -> Outcome {
        Outcome { len: self.len, tag: self.id, peer: self.peer, conn: self.conn, ..Outcome::default() }
    }

    /// The id that it was sent with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The header.
    pub fn header(&self) -> &[u8] {
        match &self.body {
            Body::Small(small) => small.header(),
            Body::Claimed(header, _) => header,
        }
    }

    /// The size of the payload in bytes.
    pub fn payload_len(&self) -> usize {
        self.len
    }

    /// The worker that sent it.
    pub fn sender(&self) -> WorkerId {
        self.peer
    }

    /// An endpoint to the sender, as [`Worker::reply_to`] gives.
    pub fn reply_endpoint(&self) -> Result<Endpoint> {
        self.worker.reply_to(&Received::of(&self.outcome()))
    }

    /// Moves the payload into `buffer`. If that is too short, the message is declined.
    ///
    /// Not cancel-safe: this uses up the message, so its payload goes with a dropped request. Poll it by `&mut` instead.
    #[inline(always)]
    pub fn receive<B: RecvBuffer>(self, mut buffer: B) -> RecvRequest<B> {
        if let Body::Small(small) = &self.body
            && buffer
                .plain_sink()
                .is_some_and(|sink| !process::is_fork() && sink.fill_on_host(small.payload()))
        {
            return Request::done((buffer, Received::of(&self.outcome())));
        }
        self.post_receive(buffer)
    }

    #[inline(never)]
    fn post_receive<B: RecvBuffer>(mut self, buffer: B) -> RecvRequest<B> {
        let claim = self.outcome();
        self.worker.post_sink(buffer, Received::with, |state, sink| {
            let message = match &mut self.body {
                Body::Small(small) => Some(state.claim_small(&claim, small)),
                Body::Claimed(_, message) => message.take(),
            };
            Ok(message.map(|message| state.post_payload(Op::new(Role::Recv, sink), message)))
        })
    }
}

impl Worker {
    #[inline(never)]
    fn take_header(&self, claimed: MessageId) -> Vec<u8> {
        self.shared().lock().take_header(claimed)
    }
}

impl Drop for ActiveMessage {
    #[inline(always)]
    fn drop(&mut self) {
        if let Body::Claimed(_, Some(message)) = self.body
            && !process::is_fork()
        {
            self.worker.shared().lock().unclaim(message);
        }
    }
}
