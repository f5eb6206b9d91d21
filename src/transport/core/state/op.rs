//! The worker's record of one request.

use std::sync::Arc;
use std::task::Waker;

use cudarc::driver::CudaStream;
use slotmap::Key;

use super::keys::{ConnId, MessageId, OpId};
use crate::Error;
use crate::cuda::AtomicEntry;
use crate::memory::{Description, Layout, Lender, Span};
use crate::topology::Protocol;
use crate::transport::group_latch::LatchHold;
use crate::transport::protocol::frame::Channel;
use crate::transport::protocol::{PostedAt, Source, WorkerId};

/// Bytes of a peer's region.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Target {
    pub region: u64,
    pub at: u64,
    /// Whether the key says that the region is GPU memory.
    pub on_gpu: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Send {
        channel: Channel,
        tag: u64,
    },
    Put(Target),
    Get(Target),
    Atomic(Target),
    Fence,
    Flush,
    Close,
    /// Takes one message: a tagged one, an active message's payload, or a peer's put.
    Recv,
    Read {
        peer: WorkerId,
        pair_index: u64,
        exact: bool,
    },
    /// Waits for an active message, and leaves its payload.
    Claim,
    Accept,
    /// Keeps a region's buffer.
    Region,
    /// Does a peer's atomic, for its op with this number.
    Serve(u64),
    /// Waits until no peer has its buffer mapped.
    Unmap,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    /// In a backlog or another queue, unknown to the peer.
    Queued,
    Posted(PostedAt),
    /// Waits for an answer, or for a copy of its own.
    Waiting,
    /// The peer may read the buffer.
    Offered,
    /// Has a message, and waits for the work on a stream: the sender's or its own.
    Matched,
    Receiving,
    /// The peer may write the buffer.
    Exposed,
    /// A region that waits for accesses in flight.
    Draining,
    /// Has its result. It is done once nothing holds it.
    Ended,
    Done,
}

/// What a request that succeeded has to tell.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Outcome {
    pub len: usize,
    /// Or an atomic's result.
    pub tag: u64,
    pub peer: WorkerId,
    pub conn: ConnId,
    /// A claimed active message.
    pub message: MessageId,
    pub protocol: Protocol,
}

impl Default for Outcome {
    #[inline]
    fn default() -> Self {
        let (conn, message) = (ConnId::null(), MessageId::null());
        Self { len: 0, tag: 0, peer: WorkerId(0), conn, message, protocol: Protocol::Eager }
    }
}

/// How a request has ended.
pub(crate) enum Collected {
    Done(Outcome),
    Failed(Box<Error>),
    /// Something may still touch the buffer, so the op must be given it to keep.
    Held(Box<Error>),
}

/// What few ops have.
#[derive(Default)]
pub(crate) struct Rare {
    pub header: Vec<u8>,
    /// The bytes of the remote region.
    pub layout: Option<Layout>,
    /// The tag and bytes to send once a put is complete.
    pub notification: Option<(u64, Vec<u8>)>,
    pub atomic: Option<AtomicEntry>,
    pub latch_hold: Option<Arc<LatchHold>>,
    pub lender: Option<Arc<Lender>>,
    /// The buffer, once no request owns it.
    pub keep: Option<Box<dyn Send>>,
    /// The region that it serves.
    pub parent: OpId,
    /// What must end before it touches its memory: puts and gets of its stream group, or a copy by its region's owner.
    pub waits_for: u32,
    /// Whether the region's owner has stopped waiting for it.
    pub is_overlooked: bool,
    /// The sends of its stream group that wait for it.
    pub followers: Vec<OpId>,
    /// For a notification: its put.
    pub announces: OpId,
    /// For a dropped receive: the message that stands for its own until that has arrived whole.
    pub stand_in: MessageId,
    /// For a read: where its bytes do not follow each other in the stream, and the position from there on.
    pub seams: Vec<(usize, u64)>,
    /// For a read: whether it ends with the write that it is taking, as its deadline has passed.
    pub is_late: bool,
    /// Credit to free when it is done.
    pub cost: u32,
}

pub(crate) struct Op {
    pub span: Span,
    pub role: Role,
    pub phase: Phase,
    /// Null while it depends on no connection.
    pub conn: ConnId,
    /// The message that it is receiving.
    pub message: MessageId,
    /// What it takes to give a tagged or active message back: whose it was, and its place among the arrivals. For a
    /// read, `order` is the stream's position at its first byte.
    pub source: Option<Source>,
    pub order: u64,
    pub outcome: Outcome,
    pub error: Option<Box<Error>>,
    /// Receiving: the bytes that it takes of its message. Sending: where the last fetch ended.
    /// Flushing: the messages before it.
    pub segment: usize,
    /// The bytes that have not arrived, or that the peer has not taken.
    pub left: usize,
    /// Our own copies in flight.
    pub copies: u32,
    /// Other things that may touch the buffer: a peer, or the ops that serve a region.
    pub holds: u32,
    pub owned: bool,
    /// Whether a fence waits for it.
    pub fenced: bool,
    /// Whether it has read a peer's memory, which may have been revoked meanwhile.
    pub has_read: bool,
    /// No request waits for it.
    pub orphan: bool,
    /// Its request need not wait for the holds any longer.
    pub overdue: bool,
    pub waker: Option<Waker>,
    /// The stream on which dropping the buffer queues work.
    pub freed_on: Option<Arc<CudaStream>>,
    pub rare: Option<Box<Rare>>,
}

impl Op {
    #[inline]
    pub fn new(role: Role, Description { span, owned, lender, freed_on }: Description) -> Self {
        let rare = lender.is_some().then(|| Box::new(Rare { lender, ..Rare::default() }));
        Self { freed_on, rare, ..Self::of(role, span, owned) }
    }

    #[inline(always)]
    pub fn of(role: Role, span: Span, owned: bool) -> Self {
        Self {
            span,
            role,
            phase: Phase::Queued,
            conn: ConnId::null(),
            message: MessageId::null(),
            source: None,
            order: 0,
            outcome: Outcome::default(),
            error: None,
            segment: 0,
            left: 0,
            copies: 0,
            holds: 0,
            owned,
            fenced: false,
            has_read: false,
            orphan: false,
            overdue: false,
            waker: None,
            freed_on: None,
            rare: None,
        }
    }

    pub fn bare(role: Role) -> Self {
        Self::new(role, Description::owned(Span::EMPTY))
    }

    #[inline(never)]
    pub fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    /// Whether this posted receive is done as soon as `len` bytes are copied into it, with nothing to tell or let go.
    #[inline(always)]
    pub fn is_plain_for(&self, len: usize) -> bool {
        self.span.is_plain() && self.span.len >= len && self.rare.is_none() && !self.orphan
    }

    /// Whether dropping it would do nothing.
    #[inline(always)]
    pub fn owns_nothing(&self) -> bool {
        let Span { layout, allocation, event, ptr: _, len: _, class: _, device: _ } = &self.span;
        layout.is_none()
            & allocation.is_none()
            & event.is_none()
            & self.error.is_none()
            & self.waker.is_none()
            & self.freed_on.is_none()
            & self.rare.is_none()
    }

    /// Whether it waits for more than the work on a stream.
    #[inline]
    pub fn follows_others(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.waits_for > 0)
    }

    /// Whether its memory may be touched now.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.span.event.is_none() && !self.follows_others()
    }

    /// Whether mapping or allocating memory for it would block now, and its worker with it.
    #[inline]
    pub fn would_block(&self) -> bool {
        self.span.device.is_some_and(|device| device.is_draining())
    }

    #[inline]
    pub fn is_notification(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| !rare.announces.is_null())
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended | Phase::Done)
    }

    #[inline]
    pub fn latch_hold(&self) -> Option<&Arc<LatchHold>> {
        self.rare.as_ref()?.latch_hold.as_ref()
    }

    pub fn lender(&self) -> Option<&Arc<Lender>> {
        self.rare.as_ref()?.lender.as_ref()
    }

    #[inline]
    pub fn remote_layout(&self) -> Option<&Layout> {
        self.rare.as_ref()?.layout.as_ref()
    }

    /// Whether it belongs to this scope or stream group.
    pub fn belongs_to<T>(&self, group: &Arc<T>) -> bool {
        let group = Arc::as_ptr(group);
        self.lender().is_some_and(|lender| std::ptr::addr_eq(Arc::as_ptr(lender), group))
            || self
                .latch_hold()
                .is_some_and(|latch_hold| std::ptr::addr_eq(Arc::as_ptr(&latch_hold.latch), group))
    }

    /// Whether a send's data can travel in its first frame, now.
    #[inline]
    pub fn fits_frame(&self, eager_limit: usize) -> bool {
        let is_small = self.span.is_host() && self.span.event.is_none() && self.span.len <= eager_limit;
        (self.span.len == 0 || is_small || self.is_notification()) && !self.follows_others()
    }

    /// Whether it has got something that must not be lost with its request.
    pub fn has_taken(&self) -> bool {
        self.error.is_none()
            && match self.role {
                Role::Read { .. } => self.outcome.len > 0 || !self.message.is_null(),
                Role::Accept => self.phase == Phase::Done,
                _ => self.source.is_some(),
            }
    }

    /// Where in its stream the byte after its last lies.
    pub fn position(&self) -> u64 {
        let last_seam = self.rare.as_ref().and_then(|rare| rare.seams.last().copied());
        let (start, position) = last_seam.unwrap_or((0, self.order));
        position.wrapping_add((self.outcome.len - start) as u64)
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        self.rare.as_ref().map_or(&[], |rare| &rare.header)
    }
}
