//! Posting a receive, which takes a message that has arrived or waits for one.

use super::State;
use super::state::{ConnId, MessageId, Op, OpId, Outcome, Phase, Role};
use crate::memory::Plain;
use crate::transport::protocol::TagFilter;
use crate::transport::protocol::frame::{Channel, Status};

impl State {
    /// Posts a tagged receive, from any peer or from an endpoint's, or a claim for an active message.
    #[inline]
    pub fn post_recv(&mut self, op: Op, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        let id = self.add(op);
        self.match_recv(id, filter, endpoint)
    }

    /// The same for a tagged receive into plain memory that its request owns.
    #[inline(never)]
    pub fn post_plain_recv(&mut self, sink: Plain, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        let id = self.ops.insert_with(
            #[inline(always)]
            || Op::of(Role::Recv, sink.span(), true),
        );
        self.post_or_match(id, false, filter, endpoint)
    }

    /// The same for an op that was just added.
    #[inline(never)]
    pub fn match_recv(&mut self, id: OpId, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        self.post_or_match(id, self.ops[id].role == Role::Claim, filter, endpoint)
    }

    #[inline(always)]
    fn post_or_match(&mut self, id: OpId, claim: bool, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        let (op, conn) = (&mut self.ops[id], endpoint.map(|conn| &mut self.conns[conn]));
        let matcher = if claim { &mut self.active } else { &mut self.tags };
        let from = conn.as_ref().map(|conn| conn.source);
        if let Some(message) = matcher.message_for(filter, from) {
            self.take_queued(id, message);
            return id;
        }
        op.phase = Phase::Posted(matcher.post(filter, from, id));
        match endpoint.zip(conn) {
            Some((endpoint, conn)) if conn.is_open() => (op.conn, conn.ops) = (endpoint, conn.ops + 1),
            Some((endpoint, _)) => self.follow_successor(id, endpoint),
            None => {}
        }
        if !self.full.is_empty() && self.is_running(id) {
            self.want(if claim { Channel::Active } else { Channel::Tag }, filter, from);
        }
        id
    }

    #[inline(never)]
    fn take_queued(&mut self, reader: OpId, message: MessageId) {
        self.give(reader, message);
        self.start_copies();
    }

    #[cold]
    fn follow_successor(&mut self, reader: OpId, endpoint: ConnId) {
        match self.source_of(endpoint) {
            Ok(conn) => self.attach(reader, conn),
            Err(error) => self.fail(reader, error),
        }
    }

    pub fn probe(&self, filter: TagFilter, endpoint: Option<ConnId>) -> Option<Outcome> {
        let message = self.tags.message_for(filter, endpoint.map(|conn| self.conns[conn].source))?;
        Some(self.messages[message].outcome())
    }

    pub fn take_header(&mut self, claimed: MessageId) -> Vec<u8> {
        std::mem::take(&mut self.messages[claimed].header)
    }

    /// Receives the payload of a claimed active message. If the buffer is too short, the message is declined.
    pub fn post_payload(&mut self, op: Op, claimed: MessageId) -> OpId {
        let id = self.add(op);
        if !self.give(id, claimed) {
            self.discard(claimed, Status::Declined);
        }
        self.start_copies();
        id
    }
}
