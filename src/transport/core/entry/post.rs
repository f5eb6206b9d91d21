//! The calls that start an operation.

use std::time::Instant;

use crate::Result;
use crate::cuda::{AtomicEntry, Device};
use crate::memory::{Description, Layout, Plain, Span};
use crate::transport::core::state::{
    ConnId, Hold, MessageId, Op, OpBuffer, OpId, Outcome, Rights, Role, SmallMessage, State, Target, TestCopy,
};
use crate::transport::core::transfer::byte_stream::StreamReader;
use crate::transport::core::transfer::rma_owner::RegionOwner;
use crate::transport::core::transfer::{eager, matching, quick_pull, rma_host, send};
use crate::transport::core::{followup, polling};
use crate::transport::protocol::frame::{Channel, Status};
use crate::transport::protocol::{Source, TagFilter};

impl State {
    /// Sends an active message without making an op, or says that it cannot.
    #[inline(never)]
    pub fn send_am_at_once(&mut self, conn: ConnId, id: u64, header: &[u8], data: &[u8]) -> bool {
        self.send_at_once(conn, Channel::Active, id, header, Some(data))
    }

    /// Sends a tagged message from host memory that its request owns. It has an op only if it could not go at once.
    ///
    /// # Safety
    /// If it returns an op, the memory of `data` is kept as for [`OpBuffer::new`].
    #[inline(never)]
    pub unsafe fn post_plain_send(&mut self, conn: ConnId, tag: u64, data: &[u8]) -> Option<OpId> {
        if self.send_at_once(conn, Channel::Tag, tag, &[], Some(data)) {
            return None;
        }
        // SAFETY: the caller vouches for the memory.
        let source = unsafe { OpBuffer::new(Description::owned(data.into())) };
        let id = self.requests.create(Role::Send { channel: Channel::Tag, tag }, source);
        Some(self.post_created(conn, id))
    }

    /// Posts a tagged message from plain GPU memory that its request owns.
    ///
    /// # Safety
    /// As for [`OpBuffer::new`].
    #[inline(never)]
    pub unsafe fn post_plain_gpu_send(&mut self, conn: ConnId, tag: u64, source: Plain) -> OpId {
        self.count_send();
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.requests.create_plain(Role::Send { channel: Channel::Tag, tag }, source) };
        if quick_pull::offer(&mut self.transfer(), conn, id, tag) { id } else { self.post_created(conn, id) }
    }

    /// Not inlined, so that a fast path has no `Transfer` to write to its stack.
    #[inline(never)]
    fn post_created(&mut self, conn: ConnId, id: OpId) -> OpId {
        send::post_created(&mut self.transfer(), conn, id)
    }

    /// Sends a small message without making an op, if its `data` is at hand and nothing is in its way.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        conn: ConnId,
        channel: Channel,
        tag: u64,
        header: &[u8],
        data: Option<&[u8]>,
    ) -> bool {
        self.count_send();
        data.is_some_and(|data| eager::send_at_once(&mut self.transfer(), conn, channel, tag, header, data))
    }

    /// Posts a message that [`send_at_once`](Self::send_at_once) did not take.
    #[inline]
    pub fn post_send(&mut self, conn: ConnId, role: Role, header: &[u8], source: OpBuffer) -> Result<OpId> {
        send::post_message(&mut self.transfer(), conn, role, header, source)
    }

    /// Posts a put or get. It has no op if it could be done at once.
    #[inline(always)]
    pub fn post_access(
        &mut self,
        conn: ConnId,
        role: Role,
        layout: Option<Layout>,
        local: OpBuffer,
    ) -> Result<Option<OpId>> {
        if let Role::Put(target) | Role::Get(target) = role
            && !target.on_gpu
            && layout.is_none()
            && local.bytes().is_some()
        {
            let needed = if role == Role::Put(target) { Rights::WRITE } else { Rights::READ };
            // SAFETY: it is host memory that is ready, and the request's alone.
            if unsafe {
                self.copy_at_once(conn, target, needed, local.span().ptr as *mut u8, local.span().len)
            } {
                return Ok(None);
            }
        }
        send::post_access(&mut self.transfer(), conn, role, layout, local).map(Some)
    }

    /// # Safety
    /// See [`rma_host::copy_at_once`].
    #[inline(never)]
    pub unsafe fn copy_at_once(
        &mut self,
        conn: ConnId,
        target: Target,
        needed: Rights,
        ours: *mut u8,
        len: usize,
    ) -> bool {
        self.count_send();
        // SAFETY: the caller vouches for the memory.
        unsafe { rma_host::copy_at_once(&mut self.conns[conn], target, needed, ours, len) }
    }

    /// See [`rma_host::atomic_at_once`].
    #[inline(never)]
    pub fn atomic_at_once(&mut self, conn: ConnId, target: Target, entry: AtomicEntry) -> Option<u64> {
        self.count_send();
        rma_host::atomic_at_once(&mut self.conns[conn], target, entry)
    }

    /// Makes a round of progress now and then, for a caller whose requests may never have to wait.
    #[inline(always)]
    fn count_send(&mut self) {
        if self.progress.count_send() {
            self.short_round(false);
        }
    }

    /// Posts any op that goes to the peer.
    #[inline]
    pub fn post(&mut self, conn: ConnId, op: Op) -> Result<OpId> {
        send::post(&mut self.transfer(), conn, op)
    }

    /// See [`send::post_after`].
    pub fn post_after(&mut self, conn: ConnId, op: Op, earlier: impl Iterator<Item = OpId>) -> Result<OpId> {
        send::post_after(&mut self.transfer(), conn, op, earlier)
    }

    /// See [`send::post_notice`].
    pub fn post_notice(
        &mut self,
        conn: ConnId,
        op: Op,
        earlier: impl Iterator<Item = OpId>,
        deadline: Instant,
    ) -> OpId {
        let id = send::post_notice(&mut self.transfer(), conn, op, earlier, deadline);
        self.note_waiting_stream();
        id
    }

    pub fn post_read(&mut self, conn: ConnId, buffer: OpBuffer, exact: bool) -> OpId {
        StreamReader::of(self).post_read(conn, buffer, exact)
    }

    /// Leaves a claimed tagged message to the next receive. An active one is declined, which its sender is told.
    pub fn unclaim(&mut self, claimed: MessageId) {
        match self.inbox.get(claimed) {
            Some(message) if message.channel == Channel::Tag => {
                matching::requeue(&mut self.transfer(), claimed)
            }
            _ => self.completion().discard(claimed, Status::Declined),
        }
    }

    /// See [`RegionOwner::register`].
    pub fn register(&mut self, region: u64, buffer: OpBuffer, rights: Rights) -> OpId {
        RegionOwner::of(self).register(region, buffer, rights)
    }

    /// Keeps a region's buffer until [`release`](Self::release).
    pub fn hold_region(&mut self, region: u64) -> Option<Hold> {
        RegionOwner::of(self).hold(region)
    }

    pub fn release(&mut self, hold: Hold) {
        self.completion().release(hold);
    }

    /// See [`RegionOwner::deregister`].
    pub fn deregister(&mut self, region: u64) {
        RegionOwner::of(self).deregister(region);
    }

    /// See [`RegionOwner::begin_copy`].
    pub fn begin_region_copy(&mut self, region: u64, part: &Span, writes: bool, patient: bool) -> bool {
        RegionOwner::of(self).begin_copy(region, part, writes, patient)
    }

    pub fn end_region_copy(&mut self, region: u64) {
        RegionOwner::of(self).end_copy(region);
    }

    /// Posts a tagged receive, from any peer or from an endpoint's, or a claim of one.
    #[inline]
    pub fn post_recv(&mut self, op: Op, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        let id = self.transfer().add(op);
        self.match_recv(id, filter, endpoint)
    }

    /// The same for a tagged receive into plain memory that its request owns.
    ///
    /// # Safety
    /// As for [`OpBuffer::new`].
    #[inline(never)]
    pub unsafe fn post_plain_recv(
        &mut self,
        sink: Plain,
        filter: TagFilter,
        endpoint: Option<ConnId>,
    ) -> OpId {
        // SAFETY: the caller vouches for the memory.
        let id = unsafe { self.requests.create_plain(Role::Recv, sink) };
        self.match_quickly(id, Channel::Tag, filter, endpoint)
    }

    /// The same for a claim of an active message.
    #[inline(never)]
    pub fn post_claim(&mut self, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        let id = self.requests.create_bare(Role::Claim(Channel::Active));
        self.match_quickly(id, Channel::Active, filter, endpoint)
    }

    #[inline(always)]
    fn match_quickly(
        &mut self,
        id: OpId,
        channel: Channel,
        filter: TagFilter,
        endpoint: Option<ConnId>,
    ) -> OpId {
        if matching::post_at_once(&mut self.transfer(), id, channel, filter, endpoint) {
            id
        } else {
            self.match_recv(id, filter, endpoint)
        }
    }

    /// Not inlined, so that a fast path has no `Transfer` to write to its stack.
    #[inline(never)]
    pub(super) fn match_recv(&mut self, id: OpId, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        matching::match_recv(&mut self.transfer(), id, filter, endpoint)
    }

    /// The same for a tagged receive into any memory.
    #[inline(always)]
    pub fn post_tagged_recv(&mut self, sink: OpBuffer, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        if self.progress.count_receive(sink.span().len) {
            self.short_round(false);
        }
        let id = self.requests.create(Role::Recv, sink);
        self.match_recv(id, filter, endpoint)
    }

    /// Receives the data of a claimed message. If the buffer is too short, the message is [unclaimed](Self::unclaim).
    pub fn post_payload(&mut self, op: Op, claimed: MessageId) -> OpId {
        let id = self.transfer().add(op);
        if !matching::give(&mut self.transfer(), id, claimed) {
            self.unclaim(claimed);
        }
        self.copies.launch_if_idle();
        id
    }

    /// Has every peer close its mappings of this memory.
    pub fn post_unmap(&mut self, memory: OpBuffer) -> OpId {
        let id = self.requests.insert(Op::new(Role::Unmap, memory));
        polling::unmap(self, id);
        id
    }

    pub fn probe(&mut self, filter: TagFilter, endpoint: Option<ConnId>) -> Option<Outcome> {
        let message = self
            .inbox
            .matcher_mut(Channel::Tag)
            .message_for(filter, endpoint.map(|conn| self.conns[conn].source))?;
        Some(Outcome { message, ..self.inbox[message].outcome() })
    }

    /// As [`probe`](Self::probe), and claims the message.
    pub fn try_claim(&mut self, filter: TagFilter, endpoint: Option<ConnId>) -> Option<Outcome> {
        self.probe(filter, endpoint).inspect(|outcome| self.inbox.unqueue(outcome.message))
    }

    /// The header of a claimed active message.
    pub fn take_header(&mut self, claimed: MessageId) -> Vec<u8> {
        std::mem::take(&mut self.inbox[claimed].header)
    }

    /// Makes a claimed message of one that came whole in its claim's outcome.
    pub fn claim_small(&mut self, claim: &Outcome, small: &SmallMessage) -> MessageId {
        self.inbox.insert_small(claim, small, Source::default(), 0)
    }

    /// Posts a stream group's op. A receive within this process may then queue its copy on the group's stream.
    pub fn committing<T>(&mut self, post: impl FnOnce(&mut Self) -> T) -> T {
        self.short_round(false);
        self.order.set_committing(true);
        let result = post(self);
        followup::drain(self);
        self.order.set_committing(false);
        result
    }

    /// The test copies that a transfer of this GPU's memory on this connection would make first.
    pub fn first_test_copies(&mut self, conn: ConnId, device: &'static Device) -> Vec<TestCopy> {
        self.conns[conn]
            .importer
            .first_test_copies(device, self.env.info().machine.visible().get(device.ordinal))
    }

    /// Notes that a stream, or a peer, now waits for the ops of a group.
    pub fn note_waiting_stream(&mut self) {
        self.order.note_waiting_stream();
        self.waiters.mark_dirty();
    }
}
