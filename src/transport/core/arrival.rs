//! Messages that have arrived, and finding the receive for each.

use slotmap::Key;

use super::State;
use super::state::{Body, ConnId, Followup, Message, MessageId, Offered, OpId, Outcome, Phase, Role};
use crate::Error;
use crate::memory::copy_bytes;
use crate::topology::Protocol;
use crate::transport::protocol::frame::{self, Channel, Finish, MAX_HEADER, Status, flag};
use crate::transport::protocol::{Violation, message_cost};

fn split_header(payload: &[u8], len: u16) -> Result<(&[u8], &[u8]), Violation> {
    let fits = usize::from(len) <= MAX_HEADER;
    payload.split_at_checked(len.into()).filter(|_| fits).ok_or("a header that is too long")
}

impl State {
    /// In the commonest case, completes a receive with the frame that was just read. Otherwise it does nothing, and
    /// says so.
    #[inline(always)]
    pub(super) fn take_at_once(&mut self, id: ConnId) -> bool {
        let Some((tag, data)) = frame::Eager::as_tagged(self.progress.frame()) else { return false };
        let conn = &mut self.conns[id];
        let Some(reader) = self.inbox.matcher(Channel::Tag).receive_for(tag, conn.source) else {
            return false;
        };
        let op = &mut self.requests[reader];
        let Phase::Posted(at) = op.phase else { return false };
        let is_ours = op.conn == id;
        if !op.is_plain_for(data.len()) || !conn.credits.pass(message_cost(data.len())) {
            return false;
        }
        // SAFETY: the request keeps its host memory valid, and it is long enough.
        unsafe { copy_bytes(data, op.span.ptr as *mut u8) };
        op.outcome = Outcome { len: data.len(), tag, peer: conn.peer, conn: id, ..op.outcome };
        (op.phase, op.span.allocation) = (Phase::Done, None);
        (op.source, op.order) = (Some(conn.source), self.inbox.next_arrival());
        conn.counters.count_received(data.len(), Protocol::Eager, true);
        if is_ours {
            (op.conn, conn.ops) = (ConnId::null(), conn.ops - 1);
        } else if !op.conn.is_null() {
            self.attach(reader, ConnId::null());
        }
        self.inbox.matcher_mut(Channel::Tag).unpost(at, reader);
        self.waiters.wake(&mut self.requests[reader].waker);
        true
    }

    #[inline(never)]
    pub(super) fn on_eager(
        &mut self,
        id: ConnId,
        head: frame::Eager,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let (channel, tag, conn) = (Channel::decode(head.channel)?, head.tag, &mut self.conns[id]);
        let ((header, data), peer) = (split_header(payload, head.header)?, (conn.peer, conn.source));
        let cost = match channel {
            Channel::Put => return Err("a put that asks for no answer"),
            Channel::Reply => 0,
            _ => conn.credits.charge(message_cost(payload.len())).map(|()| message_cost(payload.len()))?,
        };
        conn.counters.count_received(data.len(), Protocol::Eager, true);
        let (header, body, len) = (header.to_vec(), Body::Bytes(data.to_vec()), data.len());
        let message = self.inbox.insert_with(|| Message {
            cost,
            header,
            ..Message::new(id, peer, channel, tag, len, body)
        });
        self.deliver(message)
    }

    #[inline]
    pub(super) fn on_offer(
        &mut self,
        id: ConnId,
        head: &frame::Offer,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let (channel, conn) = (Channel::decode(head.channel)?, &mut self.conns[id]);
        let ((header, data), len, op) = (split_header(payload, head.header)?, head.len as usize, head.op);
        let body = match head.flags & flag::INLINE != 0 {
            true if data.len() == len => Body::Bytes(data.to_vec()),
            false if data.is_empty() && len <= isize::MAX as usize => Body::Offered(Offered {
                device: frame::peer_device(head.device),
                memory: conn.peer_memory(head.export, head.offset),
                late: head.flags & flag::LATE != 0,
                follows: head.flags & flag::FOLLOWS != 0,
                scattered: head.flags & flag::SCATTERED != 0,
            }),
            _ => return Err("an offer of the wrong length"),
        };
        if head.device != frame::HOST && !conn.local {
            conn.copy_leader.on_receive(head.flags & flag::LEADS != 0);
        }
        let runs = conn.take_runs(head.flags);
        let is_wanted = head.flags & flag::WANTED != 0;
        let cost = if channel == Channel::Reply || is_wanted {
            0
        } else {
            message_cost(payload.len() + size_of_val(&*runs))
        };
        if cost > 0 {
            conn.credits_for(head.channel).charge(cost)?;
        }
        if is_wanted && !self.judge_offer(id, channel, head) {
            return Ok(());
        }
        let conn = &mut self.conns[id];
        let (peer, header) = ((conn.peer, conn.source), header.to_vec());
        let message = self.inbox.insert_with(
            #[inline(always)]
            || Message { op, cost, header, ..Message::new(id, peer, channel, head.tag, len, body) },
        );
        if is_wanted && head.flags & flag::INLINE != 0 {
            // The verdict has completed its send, as if it had been eager.
            conn.counters.count_received(len, Protocol::Eager, true);
            self.inbox[message].op = 0;
        } else if op == 0 || conn.offers.try_insert(op, message).is_err() {
            self.inbox.remove(message);
            return Err("an offer without a name of its own");
        }
        match channel {
            Channel::Put => self.serve_put(message, head.at, runs),
            _ => self.deliver(message),
        }
    }

    #[inline]
    fn deliver(&mut self, id: MessageId) -> Result<(), Violation> {
        let &Message { conn, peer, channel, tag, len, .. } = &self.inbox[id];
        match channel {
            Channel::Stream if self.inbox[id].op != 0 && self.conns[conn].declines_offers() => {
                self.deferred.follow_up(Followup::TurnAway(id))
            }
            Channel::Stream => self.extend_stream((peer, self.conns[conn].pair_index), id),
            Channel::Reply => match self.requests.named(conn, tag).map(|op| (op, &self.requests[op])) {
                Some((op, get))
                    if matches!(get.role, Role::Get(_)) && get.phase == Phase::Waiting && get.copies == 0 =>
                {
                    if get.span.len != len {
                        self.forget(id);
                        return Err("a reply of the wrong length");
                    }
                    self.bind(op, id);
                }
                _ => self.discard(id, Status::Aborted),
            },
            _ => {
                self.inbox[id].order = self.inbox.next_arrival();
                self.match_message(id);
            }
        }
        Ok(())
    }

    /// Gives a tagged or active message to the earliest receive that takes it, or queues it.
    #[inline(always)]
    pub(super) fn match_message(&mut self, id: MessageId) {
        let &Message { conn, source, channel, tag, op, .. } = &self.inbox[id];
        while let Some(reader) = self.inbox.matcher(channel).receive_for(tag, source) {
            if let Phase::Posted(at) = std::mem::replace(&mut self.requests[reader].phase, Phase::Queued) {
                self.inbox.matcher_mut(channel).unpost(at, reader);
            }
            if self.give(reader, id) {
                return;
            }
        }
        if op != 0 && self.conns[conn].declines_offers() {
            return self.deferred.follow_up(Followup::TurnAway(id));
        }
        self.inbox.queue(id);
        self.waiters.wake_watchers();
    }

    /// Gives a message to a receive. If that is too short it fails, and the message stays for the next.
    #[inline]
    pub(super) fn give(&mut self, reader: OpId, id: MessageId) -> bool {
        let (op, message) = (&mut self.requests[reader], &mut self.inbox[id]);
        let (needed, capacity, claim) = (message.len, op.span.len, op.role == Role::Claim);
        if !claim && needed > capacity {
            self.fail(reader, Error::TooShort { needed, capacity });
            return false;
        }
        if claim {
            op.outcome = Outcome { message: id, ..message.outcome() };
        }
        // A stream group's receive goes on when it is dropped, and an active message's payload has been claimed.
        if (claim || message.channel == Channel::Tag) && op.latch_hold().is_none() {
            (op.source, op.order) = (Some(message.source), message.order);
        }
        self.inbox.unqueue(id);
        if claim {
            self.succeed(reader)
        } else {
            self.bind(reader, id)
        }
        true
    }

    /// Forgets a message, if there is one, and tells its sender why.
    pub fn discard(&mut self, id: MessageId, status: Status) {
        let Some(&Message { conn, op, .. }) = self.inbox.get(id) else { return };
        self.forget(id);
        if op != 0 {
            self.conns.send(conn, Finish { status: status as u8, op, value: 0 });
        }
    }

    #[inline]
    pub(super) fn forget(&mut self, id: MessageId) {
        let Some(&Message { conn, source, channel, op, cost, ref body, .. }) = self.inbox.get(id) else {
            return;
        };
        let keeper = if let Body::Kept(keeper) = *body { Some(keeper) } else { None };
        self.inbox.remove(id);

        let conn = self.conns.get_mut(conn);
        if conn.as_ref().is_none_or(|conn| conn.is_shelved) {
            self.inbox.departed_mut().free(source, cost);
        }
        if let Some(conn) = conn {
            conn.credits_for(channel as u8).free(cost);
            if op != 0 {
                conn.offers.remove(&op);
            }
        }
        if let Some(keeper) = keeper {
            self.release(keeper);
        }
    }

    /// The sender has taken a message back, or is gone.
    pub(super) fn withdraw(&mut self, id: MessageId, error: Error) {
        let Some(message) = self.inbox.get_mut(id) else { return };
        if !message.reader.is_null() {
            self.deferred.fail(message.reader, error);
        } else if message.queued.is_some() {
            self.forget(id);
        } else {
            if let Some(conn) = self.conns.get_mut(message.conn) {
                conn.offers.remove(&message.op);
            }
            (message.op, message.body) = (0, Body::Gone(Box::new(error)));
        }
    }

    pub(super) fn on_ready(&mut self, conn: ConnId, op: u64) {
        let Some(message) = self.conns[conn].offers.get(&op).map(|&id| &mut self.inbox[id]) else {
            return;
        };
        if let Body::Offered(offered) = &mut message.body
            && std::mem::take(&mut offered.late)
        {
            let reader = message.reader;
            self.receive(reader);
        }
    }
}
