//! The worker's record of one request: an *op*.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::Waker;

use cudarc::driver::CudaStream;
use slotmap::Key;
use smallvec::SmallVec;

use super::keys::{ConnId, MessageId, OpId};
use super::op_buffer::OpBuffer;
use super::outcome::Outcome;
use super::phase::{Phase, Transition};
use super::remote_pieces::RemotePieces;
use super::role::Role;
use super::tokens::Hold;
use crate::cuda::{AtomicEntry, PooledEvent};
use crate::memory::{Description, Lender, RegionHold, Span};
use crate::transport::group_latch::LatchHold;
use crate::transport::protocol::Source;
use crate::transport::protocol::frame::MAX_HEADER;
use crate::{Error, Result};

/// The fields that few ops need. They are boxed, so that the op of a small message stays small.
#[derive(Default)]
pub(crate) struct Rare {
    pub header: Vec<u8>,
    pub remote_pieces: Option<RemotePieces>,
    /// The tag and bytes to send once its data has moved.
    pub notification: Option<(u64, Vec<u8>)>,
    pub atomic: Option<AtomicEntry>,
    pub latch_hold: Option<Arc<LatchHold>>,
    pub lender: Option<Arc<Lender>>,
    /// For an op on regions that were deregistered meanwhile: what keeps their buffers.
    pub region_holds: Vec<RegionHold>,
    /// The buffer, once no request owns it.
    pub keep: Option<Box<dyn Send>>,
    /// For a peer's put, get or atomic: a hold on the op of each of its regions.
    pub regions: SmallVec<[Hold; 1]>,
    /// For a flush or close: how many messages had been sent when it asked.
    pub messages_before: usize,
    /// What must end before it touches its memory: puts and gets of its stream group, or a copy by its region's owner.
    pub waits_for: u32,
    /// Whether the region's owner has stopped waiting for it.
    pub is_overlooked: bool,
    /// The sends and notifications of its stream group that wait for it.
    pub followers: Vec<OpId>,
    /// For a notification: its put.
    pub announces: OpId,
    /// For a dropped receive: the message that stands for its own until that has arrived whole.
    pub stand_in: MessageId,
    /// For a read: where its bytes do not follow each other in the stream, and the position from there on.
    pub seams: Vec<(usize, u64)>,
    /// For a read: whether it ends with the write that it is taking, as its deadline has passed.
    pub is_late: bool,
    /// For a tagged receive or claim: whether it takes a message of any length.
    pub is_unsized: bool,
    /// Credit to free when it is done.
    pub cost: u32,
}

pub(crate) struct Op {
    pub(in crate::transport::core) span: Span,
    pub(in crate::transport::core) role: Role,
    phase: Phase,
    /// Null while it depends on no connection.
    pub(in crate::transport::core) conn: ConnId,
    /// The message that it is receiving.
    pub(in crate::transport::core) message: MessageId,
    /// Whose tagged or active message it has taken. Giving the message back needs this and `order`.
    pub(in crate::transport::core) source: Option<Source>,
    /// That message's place among the arrivals. For a read, it is the stream's position at its first byte. For a send that
    /// has to wait, it is its place in the backlog or among the stalled sends.
    pub(in crate::transport::core) order: u64,
    pub(in crate::transport::core) outcome: Outcome,
    pub(in crate::transport::core) error: Option<Box<Error>>,
    /// For a receive or read: how many bytes it takes of its message.
    pub(in crate::transport::core) segment: usize,
    /// For a send: where the last `Fetch` ended. For a receive that both sides copy: where the sender's share ends.
    pub(in crate::transport::core) fetched_to: usize,
    /// The bytes that have not arrived, or that the peer has not taken.
    pub(in crate::transport::core) left: usize,
    /// How many `CopyToken`s and [`Hold`]s are out.
    pub(super) copies: u32,
    pub(super) holds: u32,
    /// Whether its request owns the buffer, so that the op can keep it. A loan has to go back to its scope.
    pub(in crate::transport::core) owned: bool,
    /// Whether a fence waits for it.
    pub(in crate::transport::core) fenced: bool,
    /// Whether it has read a peer's memory, which may have been revoked meanwhile.
    pub(in crate::transport::core) has_read: bool,
    /// No request waits for it, so it is freed as soon as it is done.
    pub(in crate::transport::core) orphan: bool,
    /// It has failed, and its request need not wait for the buffer any longer.
    pub(super) overdue: bool,
    pub(in crate::transport::core) waker: Option<Waker>,
    /// The stream on which dropping the buffer queues work.
    pub(in crate::transport::core) freed_on: Option<Arc<CudaStream>>,
    pub(in crate::transport::core) rare: Option<Box<Rare>>,
}

impl Op {
    #[inline]
    pub fn new(role: Role, OpBuffer(Description { span, owned, lender, freed_on }): OpBuffer) -> Self {
        let rare = lender.is_some().then(|| Box::new(Rare { lender, ..Rare::default() }));
        Self { freed_on, rare, ..Self::of(role, span, owned) }
    }

    #[inline(always)]
    pub(super) fn of(role: Role, span: Span, owned: bool) -> Self {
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
            fetched_to: 0,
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

    /// An op that has no memory.
    pub fn bare(role: Role) -> Self {
        Self::of(role, Span::EMPTY, true)
    }

    /// A claim of a tagged message, or a receive that allocates its buffer once it has its message.
    pub fn unsized_recv(role: Role) -> Self {
        let mut op = Self::bare(role);
        op.rare().is_unsized = true;
        op
    }

    /// Has an op without memory follow the work on a stream.
    pub fn after(mut self, event: Option<Arc<PooledEvent>>) -> Self {
        self.span.event = event;
        self
    }

    /// An op that owns its memory, and that no request waits for.
    pub fn with_bytes(role: Role, mut bytes: Vec<u8>) -> Self {
        let mut op = Self::of(role, Span::host(bytes.as_mut_ptr() as u64, bytes.len()), true);
        op.orphan = true;
        op.rare().keep = Some(Box::new(bytes));
        op
    }

    /// For a put or get: the remote bytes, if they are not contiguous.
    pub fn with_pieces(mut self, pieces: Option<RemotePieces>) -> Self {
        if pieces.is_some() {
            self.rare().remote_pieces = pieces;
        }
        self
    }

    /// For a put or get: the message to send once its bytes have landed.
    pub fn with_notification(mut self, tag: u64, bytes: &[u8]) -> Result<Self> {
        Error::check_limit("bytes in a notification", bytes.len(), MAX_HEADER)?;
        self.rare().notification = Some((tag, bytes.to_vec()));
        Ok(self)
    }

    pub fn with_atomic(mut self, entry: AtomicEntry) -> Self {
        self.rare().atomic = Some(entry);
        self
    }

    /// Makes it one of a stream group's transfers.
    pub fn with_latch_hold(mut self, hold: Arc<LatchHold>) -> Self {
        self.rare().latch_hold = Some(hold);
        self
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The only way in which a phase changes.
    #[inline(always)]
    pub(in crate::transport::core) fn advance(&mut self, transition: Transition) {
        self.phase = self.phase.after(transition);
    }

    /// Whether a copy or a hold keeps it from being done.
    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.copies + self.holds > 0
    }

    #[inline(always)]
    pub fn is_copying(&self) -> bool {
        self.copies > 0
    }

    /// Whether its memory is a host region's, in which the CPU's copies must not race with each other.
    #[inline]
    pub fn is_in_host_region(&self) -> bool {
        self.rare.is_some() && self.span.is_host() && (self.serves_peer() || self.has_slice())
    }

    /// Whether it is a request of ours whose buffer is part of a region, or of several.
    #[inline]
    pub fn has_slice(&self) -> bool {
        self.lender().is_some_and(|lender| lender.is_shared())
    }

    /// For one that is done: its region is going, so what it has received can no longer go to another receive.
    pub(in crate::transport::core) fn forget_memory(&mut self) {
        (self.span, self.source) = (Span::EMPTY, None);
    }

    /// Whether it is a peer's put, get or atomic.
    #[inline]
    pub fn serves_peer(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| !rare.regions.is_empty())
    }

    /// Whether it is a peer's put, get or atomic on the region with this op.
    pub fn accesses(&self, region: OpId) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.regions.iter().any(|hold| hold.op() == region))
    }

    #[inline(never)]
    pub(in crate::transport::core) fn rare(&mut self) -> &mut Rare {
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

    /// Whether a free is waiting for its GPU. Mapping or allocating memory there would block until that has ended.
    #[inline]
    pub fn would_block(&self) -> bool {
        self.span.device.is_some_and(|device| device.is_draining())
    }

    pub fn is_unsized(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.is_unsized)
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
    pub fn remote_pieces(&self) -> Option<&RemotePieces> {
        self.rare.as_ref()?.remote_pieces.as_ref()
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

    /// The data of a running send, if it [fits](Self::fits_frame) in its first frame.
    #[inline]
    pub fn inline_data(&self, eager_limit: usize) -> Option<Cow<'_, [u8]>> {
        if self.has_ended() || !self.fits_frame(eager_limit) {
            return None;
        }
        // SAFETY: a running op's memory is valid, and this is host memory that is ready.
        Some(unsafe { self.span.bytes().map_or_else(|| Cow::Owned(gather(&self.span)), Cow::Borrowed) })
    }

    /// Whether it has taken a message, bytes or a connection, which must be given back if its request is dropped.
    pub fn has_taken(&self) -> bool {
        self.error.is_none()
            && match self.role {
                Role::Read { .. } => self.outcome.len.min(self.span.len) > 0 || !self.message.is_null(),
                Role::Accept(_) | Role::PeerEvent => self.phase == Phase::Done,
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

/// # Safety
/// The span is valid host memory.
#[cold]
unsafe fn gather(span: &Span) -> Vec<u8> {
    let mut gathered = vec![0; span.len];
    // SAFETY: the caller vouches for the span, and the vector is as long.
    unsafe { Span::host(gathered.as_mut_ptr() as u64, span.len).copy_from(0, span, 0, span.len) };
    gathered
}
