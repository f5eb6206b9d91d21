//! The sending side: each connection issues its ops in the order that they were posted.

use std::borrow::Cow;

use zerocopy::IntoBytes;

use super::State;
use super::state::{ConnId, Op, OpId, Phase, Role, device_of, wire};
use crate::Result;
use crate::memory::{Description, Span};
use crate::topology::Protocol;
use crate::transport::protocol::frame::{self, Channel, Eager, Flush, Head, Offer, Ready, Status, flag};
use crate::transport::protocol::{Violation, message_cost};

/// The bytes of a span that is empty or ready host memory, while its op runs.
#[inline]
fn bytes_of<'a>(span: &Span) -> Cow<'a, [u8]> {
    // SAFETY: the request keeps the memory valid and unchanged, and callers use the bytes at once.
    unsafe { span.bytes() }.map_or_else(|| Cow::Owned(gather(span)), Cow::Borrowed)
}

#[cold]
fn gather(span: &Span) -> Vec<u8> {
    let mut gathered = vec![0; span.len];
    // SAFETY: as in `bytes_of`, and the vector is as long as the span.
    unsafe { Span::host(gathered.as_mut_ptr() as u64, span.len).copy_from(0, span, 0, span.len) };
    gathered
}

impl State {
    /// Sends a tagged message from host memory that its request owns. It has an op only if it could not go at once.
    #[inline(never)]
    pub fn post_plain_send(&mut self, conn: ConnId, tag: u64, data: &[u8]) -> Option<OpId> {
        (!self.send_at_once(conn, Channel::Tag, tag, &[], Some(data)))
            .then(|| self.queue_plain_send(conn, tag, data))
    }

    #[inline(never)]
    fn queue_plain_send(&mut self, conn: ConnId, tag: u64, data: &[u8]) -> OpId {
        let id =
            self.requests.create(Role::Send { channel: Channel::Tag, tag }, Description::owned(data.into()));
        match self.conns[conn].check_open() {
            Ok(()) => _ = self.take_turn(conn, id),
            Err(error) => self.fail(id, error),
        }
        id
    }

    /// Sends a small message without making an op, if its `data` is at hand and nothing is in its way.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        id: ConnId,
        channel: Channel,
        tag: u64,
        header: &[u8],
        data: Option<&[u8]>,
    ) -> bool {
        if self.progress.count_send() {
            self.progress();
        }
        let Some(data) = data.filter(|data| data.len() <= self.env.config().eager_limit) else {
            return false;
        };
        let conn = &self.conns[id];
        conn.backlog.is_empty()
            && !conn.closing
            && conn.has_credit()
            && self.conns.send_eager(id, channel, tag, header, data)
    }

    /// Posts an op that goes to the peer.
    #[inline]
    pub fn post(&mut self, conn: ConnId, op: Op) -> Result<OpId> {
        self.conns[conn].check_open()?;
        Ok(self.enqueue(conn, op))
    }

    /// Posts a send whose data moves only once the `earlier` puts and gets are complete, and which fails if one does.
    ///
    /// It keeps its place among messages. A fence would also hold back other threads' requests, which the work ahead
    /// of those puts may be waiting for.
    pub fn post_after(&mut self, conn: ConnId, op: Op, earlier: impl Iterator<Item = OpId>) -> Result<OpId> {
        self.conns[conn].check_open()?;
        let id = self.add(op);
        for access in earlier {
            if let Some(error) = self.requests[access].error.clone() {
                self.fail(id, *error);
                return Ok(id);
            } else if self.requests[access].phase != Phase::Done {
                self.requests[access].rare().followers.push(id);
                self.requests[id].rare().waits_for += 1;
            }
        }
        Ok(self.take_turn(conn, id))
    }

    #[inline]
    pub(super) fn enqueue(&mut self, conn: ConnId, op: Op) -> OpId {
        let id = self.add(op);
        self.take_turn(conn, id)
    }

    /// Posts a message that [`send_at_once`](Self::send_at_once) did not take.
    #[inline(never)]
    pub fn post_send(
        &mut self,
        conn: ConnId,
        role: Role,
        header: &[u8],
        source: Description,
    ) -> Result<OpId> {
        self.conns[conn].check_open()?;
        let id = self.requests.create(role, source);
        if !header.is_empty() {
            self.requests[id].rare().header = header.to_vec();
        }
        Ok(self.take_turn(conn, id))
    }

    #[inline]
    pub(super) fn take_turn(&mut self, conn: ConnId, id: OpId) -> OpId {
        self.attach(id, conn);
        if !self.conns[conn].backlog.is_empty() || !self.issue(conn, id) {
            self.conns[conn].backlog.push_back(id);
        }
        id
    }

    /// Sends the notification of a put whose bytes have landed, ahead of what waits for that put, and says whether it
    /// has gone. If not, the put ends with it, so that a full window holds its user back.
    pub(super) fn notify(&mut self, put: OpId, tag: u64, bytes: Vec<u8>) -> bool {
        let conn = self.requests[put].conn;
        if self.conns[conn].has_credit() && self.conns.send_eager(conn, Channel::Tag, tag, &[], &bytes) {
            return true;
        }
        let role = Role::Send { channel: Channel::Tag, tag };
        let mut op = Op { orphan: true, ..Op::new(role, Description::owned(bytes.as_slice().into())) };
        op.rare().keep = Some(Box::new(bytes));
        op.rare().announces = put;
        let id = self.add(op);
        self.attach(id, conn);
        let (put, conn) = (&mut self.requests[put], &mut self.conns[conn]);
        conn.stalled_sends.push(id, role);
        // Nothing that befalls the region concerns it any more.
        (put.role, put.phase) = (Role::Fence, Phase::Waiting);
        conn.fenced -= usize::from(std::mem::take(&mut put.fenced));
        false
    }

    pub(super) fn issue_backlog(&mut self, conn: ConnId) {
        while let Some(id) = self.conns.get_mut(conn).and_then(|conn| conn.backlog.pop_front()) {
            if self.requests.is_running(id) && !self.issue(conn, id) {
                return self.conns[conn].backlog.push_front(id);
            }
        }
    }

    /// Starts an op whose turn it is, or says that it has to wait.
    #[inline]
    fn issue(&mut self, conn: ConnId, id: OpId) -> bool {
        let (role, state) = (self.requests[id].role, &mut self.conns[conn]);
        match role {
            Role::Fence | Role::Flush if state.fenced > 0 => return false,
            Role::Send { .. } if !state.has_credit() => state.stalled_sends.push(id, role),
            Role::Flush if !state.stalled_sends.is_empty() => state.stalled_sends.push(id, role),
            _ => return self.issue_in_turn(conn, id),
        }
        true
    }

    /// The same for one that no fence holds back, and that has credit if it needs any.
    #[inline(always)]
    pub(super) fn issue_in_turn(&mut self, conn: ConnId, id: OpId) -> bool {
        let (op, state) = (&self.requests[id], &self.conns[conn]);
        match op.role {
            Role::Send { .. } if state.link.is_full() => return false,
            Role::Send { channel, tag } if op.fits_frame(self.env.config().eager_limit) => {
                let (data, header) = (bytes_of(&op.span), bytes_of(&op.header().into()));
                if !self.conns.send_eager(conn, channel, tag, &header, &data) {
                    return false;
                }
                self.succeed(id);
            }
            Role::Send { channel, tag } => {
                self.offer(conn, id, Offer { channel: channel as u8, tag, ..Offer::default() }, 0);
                // A flush tells that the offer has arrived, not that it was taken.
                self.conns[conn].messages += 1;
            }
            Role::Put(target) | Role::Get(target) | Role::Atomic(target) => {
                return self.issue_remote(conn, id, target);
            }
            Role::Close if state.ops > 1 => return false,
            Role::Flush | Role::Close if state.flushed != state.messages => {
                (self.requests[id].phase, self.requests[id].segment) = (Phase::Waiting, state.messages);
                self.conns.send(conn, Flush { op: wire(id) });
            }
            _ => self.flushed(conn, id),
        }
        true
    }

    fn flushed(&mut self, conn: ConnId, id: OpId) {
        if self.requests[id].role == Role::Close {
            // The end of the connection completes it.
            (self.requests[id].phase, self.conns[conn].draining) = (Phase::Waiting, true);
        } else {
            self.succeed(id);
        }
    }

    /// Completes `head` from the op, and sends it. `extra` bytes of runs went ahead of it.
    #[inline]
    pub(super) fn offer(&mut self, conn: ConnId, id: OpId, mut head: Offer, extra: usize) {
        let inline = self.requests[id].fits_frame(self.env.config().eager_limit);
        let (op, state) = (&mut self.requests[id], &mut self.conns[conn]);
        (op.phase, op.left) = (Phase::Offered, op.span.len);
        (head.header, head.device) = (op.header().len() as u16, device_of(&op.span));
        (head.len, head.op) = (op.span.len as u64, wire(id));
        let mut data = Cow::default();
        if inline {
            head.flags |= flag::INLINE;
            data = bytes_of(&op.span);
        } else {
            if !op.is_ready() {
                head.flags |= flag::LATE | if op.follows_others() { flag::FOLLOWS } else { 0 };
                self.order.await_ready(id);
            }
            if op.span.layout.is_some() {
                head.flags |= flag::SCATTERED;
            }
            if !op.span.is_host() && !state.local && state.copy_leader.on_send() {
                head.flags |= flag::LEADS;
            }
            if state.local || (op.span.layout.is_none() && !op.span.is_host()) {
                let place = state.export(&op.span, op.latch_hold()).unwrap_or_default();
                (head.export, head.offset) = (place.export, place.offset);
            }
        }
        if head.channel != Channel::Reply as u8 && head.flags & flag::WANTED == 0 {
            state.credits_for(head.channel).spend(message_cost(extra + op.header().len() + data.len()));
        }
        state.link.send(&[head.wire().as_bytes(), op.header(), &data]);
        self.conns.wrote(conn);
    }

    /// Answers a get. The peer has asked for it, so it needs no credit and does not wait its turn.
    pub(super) fn reply(&mut self, conn: ConnId, id: OpId, tag: u64) {
        self.attach(id, conn);
        let span = &self.requests[id].span;
        if self.requests[id].fits_frame(self.env.config().eager_limit) {
            let data = bytes_of(span);
            self.conns.send_with(conn, Eager { channel: Channel::Reply as u8, header: 0, tag }, &data, &[]);
            self.conns[conn].counters.count_sent(data.len(), Protocol::Eager);
            self.succeed(id);
        } else {
            self.offer(conn, id, Offer { channel: Channel::Reply as u8, tag, ..Offer::default() }, 0);
        }
    }

    /// The work that an offer followed has ended.
    pub(super) fn announce_ready(&mut self, id: OpId) {
        self.conns.send(self.requests[id].conn, Ready { op: wire(id) });
    }

    #[inline]
    pub(super) fn on_finish(&mut self, conn: ConnId, finish: frame::Finish) -> Result<(), Violation> {
        let Some(id) = self.requests.named(conn, finish.op) else { return Ok(()) };
        let (result, op) = (Status::decode(finish.status)?.result(), &mut self.requests[id]);
        match (op.phase, op.role, result) {
            (Phase::Offered | Phase::Waiting, _, Err(error)) => self.fail(id, error),
            (Phase::Offered, _, Ok(protocol)) => return self.taken(id, finish.value as usize, protocol),
            (Phase::Waiting, Role::Atomic(_), Ok(_)) => {
                op.outcome.tag = finish.value;
                self.conns[conn].counters.atomics += 1;
                self.succeed(id);
            }
            (Phase::Waiting, Role::Flush | Role::Close, Ok(_)) => {
                self.conns[conn].flushed = op.segment;
                self.flushed(conn, id);
            }
            _ => return Err("an answer to something that was not asked"),
        }
        Ok(())
    }

    /// The receiver has `len` more bytes of an offer.
    #[inline]
    pub(super) fn taken(&mut self, id: OpId, len: usize, protocol: Protocol) -> Result<(), Violation> {
        let op = &mut self.requests[id];
        op.left = op.left.checked_sub(len).ok_or("it took more than was offered")?;
        if op.left == 0 {
            self.conns[op.conn].counters.count_sent(op.span.len, protocol);
            (op.outcome.len, op.outcome.protocol) = (op.span.len, protocol);
            self.succeed(id);
        }
        Ok(())
    }
}
