//! Giving back what a receive had taken when its request is dropped or runs out of time.
//!
//! Its sender may already have been told of success, so the data must reach the next receive. A dropped receive
//! therefore goes on, and its buffer becomes the body of a message that takes the old one's place.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use slotmap::Key;

use super::State;
use super::state::{
    Body, Collected, ConnId, Followup, Job, Message, MessageId, Op, OpId, Phase, Plan, Retry, Role, Step,
};
use crate::cuda::Via;
use crate::memory::{Span, pair_up};
use crate::transport::protocol::frame::{Channel, MAX_DATA};
use crate::transport::protocol::{Source, message_cost};
use crate::{Error, Result};

/// Copies some of a buffer's bytes, which nothing is writing, to the heap. From a GPU that blocks.
///
/// # Safety
/// The memory is valid, and holds the range.
unsafe fn copy_out(span: &Span, range: Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    let heap = Span::host(bytes.as_mut_ptr() as u64, range.len());
    // SAFETY: the caller vouches for the span, and the vector is as long as the range.
    unsafe {
        match span.device {
            None => heap.copy_from(0, span, range.start, range.len()),
            Some(device) => {
                let pieces = pair_up(span.cursor(range.start), heap.cursor(0), range.len());
                device.copy_now(pieces.map(|piece| (piece, Via::Pageable)))?
            }
        }
    }
    Ok(bytes)
}

impl Op {
    /// Whether it has got something that must not be lost with its request.
    pub(super) fn has_taken(&self) -> bool {
        self.error.is_none()
            && match self.role {
                Role::Read { .. } => self.outcome.len > 0 || !self.message.is_null(),
                Role::Accept => self.phase == Phase::Done,
                _ => self.source.is_some(),
            }
    }
}

impl State {
    /// As [`collect`](Self::collect), for a result that may go unseen. An op that has taken something stays, so that
    /// [`detach`](Self::detach) can give that back.
    pub fn collect_unless_taken(&mut self, id: OpId) -> Option<Collected> {
        if self.requests[id].has_taken() { None } else { self.collect(id) }
    }

    /// Whether a sender's data is on its way into the op's buffer, so that ending the op now would fail that sender.
    fn is_receiving(&self, op: &Op) -> bool {
        op.phase != Phase::Matched && self.inbox.get(op.message).is_some_and(|message| message.op != 0)
    }

    /// Whether a GPU is copying a returned message into the op's buffer. Each receive that is given up meanwhile starts
    /// that afresh, so a loop of short timeouts would never get the message.
    pub fn is_reclaiming(&self, id: OpId) -> bool {
        let op = &self.requests[id];
        op.phase == Phase::Receiving && self.inbox.get(op.message).is_some_and(|message| message.is_returned)
    }

    /// Ends the wait for an op that [`time_out`](Self::time_out) has spared. If it can keep its buffer it goes on, as if
    /// its request had been dropped.
    pub fn stop_waiting(&mut self, id: OpId) -> Option<Collected> {
        let op = &self.requests[id];
        if op.owned && op.has_taken() && self.is_receiving(op) {
            return Some(Collected::Held(Box::new(Error::Timeout)));
        }
        self.give_up(id, Error::Timeout);
        None
    }

    /// Fails an op unless it has been matched with a message.
    pub fn cancel(&mut self, id: OpId) {
        if self
            .requests
            .get(id)
            .is_some_and(|op| op.message.is_null() && (op.outcome.len == 0 || op.has_taken()))
        {
            self.give_up(id, Error::Cancelled);
            self.drain();
        }
    }

    /// Fails an op whose deadline has passed, unless it is receiving: then it says so.
    pub fn time_out(&mut self, id: OpId) -> bool {
        let is_spared = self.requests[id].has_taken()
            && (self.is_receiving(&self.requests[id]) || self.is_reclaiming(id));
        if is_spared {
            self.requests[id].rare().is_late = true
        } else {
            self.give_up(id, Error::Timeout)
        }
        is_spared
    }

    /// Cancels the ops of a scope or stream group. If it `spares` the dropped ones that are receiving, it says whether
    /// there are any.
    pub fn recall<T>(&mut self, group: &Arc<T>, spares: bool) -> bool {
        let any = Cell::new(false);
        let is_doomed = |op: &Op| {
            let is_spared = spares && op.orphan && op.has_taken();
            any.set(any.get() || is_spared);
            !is_spared
        };
        for id in self.requests.select(|op| op.belongs_to(group) && is_doomed(op)) {
            self.give_up(id, Error::Cancelled);
            self.drain();
        }
        any.get()
    }

    /// Gives back what an op [has taken](Op::has_taken). It has its buffer, and no request.
    pub(super) fn give_back(&mut self, id: OpId) {
        let op = &self.requests[id];
        match op.role {
            Role::Accept => self.deferred.follow_up(Followup::Unaccept(op.outcome.tag, op.outcome.conn)),
            Role::Claim => self.requeue(op.outcome.message),
            // `advance_stream` stops it once that write is in.
            Role::Read { .. } if self.is_receiving(op) => return,
            Role::Read { .. } => return self.stop_read(id, Error::Cancelled),
            _ if op.message.is_null() || self.is_receiving(op) => return self.leave_stand_in(id),
            _ => return self.give_up(id, Error::Cancelled),
        }
        self.free(id);
    }

    /// Fails an op. If it was cancelled or has timed out, its data stays for the next receive where that is possible.
    pub fn give_up(&mut self, id: OpId, error: Error) {
        let Some(op) = self.requests.running(id) else { return };
        let is_tagged_and_here = |message: &Message| message.channel == Channel::Tag && message.op == 0;
        let has_data = op.has_taken() || self.inbox.get(op.message).is_some_and(is_tagged_and_here);
        let keeps_data =
            matches!(error, Error::Timeout | Error::Cancelled) && has_data && !self.is_receiving(op);
        match op.role {
            Role::Read { .. } if keeps_data => self.stop_read(id, error),
            _ if keeps_data && !op.message.is_null() => {
                let message = self.unbind(id);
                self.fail(id, error);
                self.requeue(message);
            }
            _ => self.fail(id, error),
        }
    }

    /// Parts a receive from a message that is still whole.
    fn unbind(&mut self, id: OpId) -> MessageId {
        let message = std::mem::take(&mut self.requests[id].message);
        self.inbox.get_mut(message).into_iter().for_each(|message| message.reader = OpId::null());
        message
    }

    fn requeue(&mut self, id: MessageId) {
        match self.inbox[id].body {
            Body::Gone(_) => self.forget(id),
            _ => self.match_message(id),
        }
    }

    /// Adds a message for the bytes of a dropped receive up to `len`. It counts against its sender's window again.
    fn add_returned(
        &mut self,
        id: OpId,
        source: Source,
        channel: Channel,
        order: u64,
        len: usize,
    ) -> MessageId {
        let outcome = self.requests[id].outcome;
        // Not all of a long one counts, or the sender could send nothing else until it has been received.
        let cost = message_cost(len.min(self.env.config().receive_window / 4));
        let message =
            Message::new(outcome.conn, (outcome.peer, source), channel, outcome.tag, len, Body::Coming);
        match self.conns.get_mut(outcome.conn) {
            Some(conn) => conn.credits.hold(cost),
            None => self.count_departed(source, cost as usize, None),
        }
        self.inbox.insert_with(|| Message { order, cost, is_returned: true, ..message })
    }

    fn leave_stand_in(&mut self, id: OpId) {
        let op = &self.requests[id];
        let (Some(source), is_done) = (op.source, op.has_ended()) else { return };
        let len = if is_done { op.outcome.len } else { op.segment };
        let stand_in = self.add_returned(id, source, Channel::Tag, op.order, len);
        self.requests[id].rare().stand_in = stand_in;
        if is_done {
            self.fill_stand_in(id);
        }
        self.match_message(stand_in);
    }

    /// Ends a dropped receive whose message has arrived whole.
    pub(super) fn fill_stand_in(&mut self, id: OpId) {
        let stand_in = std::mem::take(&mut self.requests[id].rare().stand_in);
        self.fill(stand_in, id);
        self.retire_keeper(id);
        if let Some(message) = self.inbox.get(stand_in) {
            self.deferred.follow_up(Followup::Receive(message.reader));
        }
    }

    /// Makes the op's buffer, or a copy of it, the body of a returned message.
    fn fill(&mut self, message: MessageId, id: OpId) {
        let (Some(message), op) = (self.inbox.get_mut(message), &mut self.requests[id]) else { return };
        if op.orphan && op.owned && (!op.span.is_host() || message.len > MAX_DATA) {
            (message.body, op.holds) = (Body::Kept(id), op.holds + 1);
        } else {
            // SAFETY: the op still has its buffer, and has received these bytes.
            let bytes = unsafe { copy_out(&op.span, 0..message.len) };
            message.body = bytes.map_or_else(|error| Body::Gone(Box::new(error)), Body::Bytes);
        }
    }

    /// It now only keeps its buffer, for as long as messages hold it, and no connection waits for it.
    fn retire_keeper(&mut self, id: OpId) {
        self.requests[id].phase = Phase::Ended;
        self.attach(id, ConnId::null());
        self.try_complete(id);
    }

    /// Ends a read that is not receiving, and puts the bytes that it has back into its stream.
    pub(super) fn stop_read(&mut self, id: OpId, error: Error) {
        let Role::Read { peer, pair_index, .. } = self.requests[id].role else { return };
        self.unbind(id);
        let op = &mut self.requests[id];
        let (mut end, mut parts) =
            (std::mem::take(&mut op.outcome.len), std::mem::take(&mut op.rare().seams));
        parts.insert(0, (0, op.order));
        for (start, position) in parts.into_iter().rev() {
            if start < end {
                let order = position.wrapping_sub(start as u64);
                let part = self.add_returned(id, Source::new(peer, pair_index), Channel::Stream, order, end);
                self.inbox[part].taken = start;
                self.fill(part, id);
                self.put_back((peer, pair_index), part);
            }
            end = end.min(start);
        }
        self.deferred.retry(Retry::Stream((peer, pair_index)));
        if self.requests[id].orphan { self.retire_keeper(id) } else { self.fail(id, error) }
    }

    /// Receives from the buffer of a dropped receive.
    pub(super) fn copy_kept(&mut self, id: OpId, keeper: OpId) {
        let (op, kept) = (&self.requests[id], &self.requests[keeper]);
        let message = &mut self.inbox[op.message];
        if op
            .span
            .device
            .zip(kept.span.device)
            .is_some_and(|(to, from)| to != from || !op.span.copies_with(&kept.span))
        {
            // Nothing has proved that copies between these two arrive.
            // SAFETY: the keeper has its buffer, which holds the message.
            let bytes = unsafe { copy_out(&kept.span, 0..message.len) };
            message.body = bytes.map_or_else(|error| Body::Gone(Box::new(error)), Body::Bytes);
            self.release(keeper);
            return self.receive(id);
        }
        // SAFETY: the request keeps its memory valid, and the job holds the keeper.
        let plan = unsafe {
            Plan::new(&op.span, op.outcome.len, &kept.span, message.taken, op.segment, op.span.device)
        };
        let protocol = kept.outcome.protocol;
        self.requests[keeper].holds += 1;
        let op = &mut self.requests[id];
        (op.phase, op.left, op.outcome.protocol) = (Phase::Receiving, 0, protocol);
        let job = Job::new(id, op.conn, Step::Reclaimed { keeper });
        self.run(plan, job);
    }

    /// Frees the buffers that returned messages hold, as no receive can follow.
    pub(super) fn forget_kept(&mut self) {
        self.inbox
            .select(|message| matches!(message.body, Body::Kept(_)))
            .into_iter()
            .for_each(|id| self.forget(id));
    }
}
