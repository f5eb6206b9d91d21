//! Posting a receive, which takes a message that has arrived or waits for one.

use super::State;
use super::state::{ConnId, MessageId, Op, OpId, Outcome, Phase, Role};
use crate::memory::{Description, Plain};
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
        let id = self.requests.create_plain_recv(sink);
        self.post_or_match(id, false, filter, endpoint)
    }

    /// The same for a tagged receive into any memory.
    #[inline(always)]
    pub fn post_tagged_recv(
        &mut self,
        sink: Description,
        filter: TagFilter,
        endpoint: Option<ConnId>,
    ) -> OpId {
        let id = self.requests.create(Role::Recv, sink);
        self.match_recv(id, filter, endpoint)
    }

    /// The same for an op that was just added.
    #[inline(never)]
    fn match_recv(&mut self, id: OpId, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        self.post_or_match(id, self.requests[id].role == Role::Claim, filter, endpoint)
    }

    #[inline(always)]
    fn post_or_match(&mut self, id: OpId, claim: bool, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
        let (op, conn) = (&mut self.requests[id], endpoint.map(|conn| &mut self.conns[conn]));
        let matcher = self.inbox.matcher_mut(if claim { Channel::Active } else { Channel::Tag });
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
        if self.conns.has_want_lists() && self.requests.is_running(id) {
            self.conns.want(if claim { Channel::Active } else { Channel::Tag }, filter, from);
        }
        id
    }

    #[inline(never)]
    fn take_queued(&mut self, reader: OpId, message: MessageId) {
        self.give(reader, message);
        self.copies.launch_if_idle();
    }

    #[cold]
    fn follow_successor(&mut self, reader: OpId, endpoint: ConnId) {
        match self.conns.source_of(endpoint) {
            Ok(conn) => self.attach(reader, conn),
            Err(error) => self.fail(reader, error),
        }
    }

    pub fn probe(&self, filter: TagFilter, endpoint: Option<ConnId>) -> Option<Outcome> {
        let message = self
            .inbox
            .matcher(Channel::Tag)
            .message_for(filter, endpoint.map(|conn| self.conns[conn].source))?;
        Some(self.inbox[message].outcome())
    }

    pub fn take_header(&mut self, claimed: MessageId) -> Vec<u8> {
        std::mem::take(&mut self.inbox[claimed].header)
    }

    /// Receives the payload of a claimed active message. If the buffer is too short, the message is declined.
    pub fn post_payload(&mut self, op: Op, claimed: MessageId) -> OpId {
        let id = self.add(op);
        if !self.give(id, claimed) {
            self.discard(claimed, Status::Declined);
        }
        self.copies.launch_if_idle();
        id
    }
}
