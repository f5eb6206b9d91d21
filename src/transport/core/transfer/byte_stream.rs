//! Reading byte streams. Each write is a message, and reads take from them in order, one read at a time.

use slotmap::Key;

use super::context::{Others, Transfer};
use super::{keeper, receive};
use crate::Error;
use crate::transport::core::state::{
    Body, ByteStreams, ConnId, Inbox, MessageId, Op, OpBuffer, OpId, Remains, Requests, Retry, Role, State,
    StreamKey,
};
use crate::transport::protocol::Source;
use crate::transport::protocol::frame::{Channel, Status};

/// What a writer is told of a stream that was broken off for this reason.
fn refusal(reason: &Error) -> Status {
    if matches!(reason, Error::Closed) { Status::Closed } else { Status::Aborted }
}

pub struct StreamReader<'a> {
    t: Transfer<'a>,
    streams: &'a mut ByteStreams,
}

impl<'a> StreamReader<'a> {
    #[inline]
    pub fn of(state: &'a mut State) -> Self {
        let (t, Others { streams, .. }) = state.split();
        Self { t, streams }
    }

    pub fn post_read(&mut self, conn: ConnId, buffer: OpBuffer, exact: bool) -> OpId {
        let (peer, pair_index) = (self.t.conns[conn].peer, self.t.conns[conn].pair_index);
        let id = self.t.requests.insert(Op::new(Role::Read { peer, pair_index, exact }, buffer));
        self.t.completion().attach(id, conn);
        self.streams.add_read((peer, pair_index), id);
        self.advance((peer, pair_index));
        self.t.copies.launch_if_idle();
        id
    }

    /// Adds a write that has arrived. One with a tag marks a gap, at which reading must fail.
    pub fn append(&mut self, key: StreamKey, message: MessageId) {
        if self.t.inbox[message].tag != 0 {
            self.t.completion().withdraw(message, Error::Aborted);
        }
        match self.streams.append(key, message, self.t.inbox[message].len).map_err(refusal) {
            Ok(position) => self.t.inbox[message].order = position,
            Err(status) => return self.t.completion().discard(message, status),
        }
        self.advance(key);
        self.t.waiters.wake_watchers();
    }

    /// Returns bytes that a read had taken.
    fn put_back(&mut self, key: StreamKey, message: MessageId) {
        let position = self.t.inbox[message].position();
        let is_later = |other| self.t.inbox.get(other).is_some_and(|other| other.position() > position);
        if !self.streams.put_back(key, message, is_later) {
            self.t.completion().forget(message);
        }
    }

    fn take_segment(&mut self, id: OpId, segment: MessageId) {
        let (op, position) = (&mut self.t.requests[id], self.t.inbox[segment].position());
        match op.outcome.len {
            0 => op.order = position,
            filled if position != op.position() => op.rare().seams.push((filled, position)),
            _ => {}
        }
        receive::bind(&mut self.t, id, segment);
    }

    /// Gives the first read its next segment, or ends it, until a read has to wait.
    pub fn advance(&mut self, key: StreamKey) {
        while !self.t.deferred.is_breaking(key)
            && let Some(id) = self.streams.first_read(key, |id| self.t.requests.is_running(id))
        {
            let op = &self.t.requests[id];
            if !op.message.is_null() {
                return;
            }
            self.streams.trim(key, |message| self.t.inbox.get(message).is_none());
            let next = next_segment(self.streams, self.t.inbox, key, op)
                .map(|message| (message, &self.t.inbox[message].body));
            let is_late = op.rare.as_ref().is_some_and(|rare| rare.is_late);
            let (exact, filled) = (matches!(op.role, Role::Read { exact: true, .. }), op.outcome.len);
            match (next, self.streams.end(key)) {
                _ if op.orphan => self.stop_read(id, Error::Cancelled),
                _ if filled == op.span.len => self.t.completion().succeed(id),
                (Some((message, Body::Bytes(_))), _) if !is_late => self.take_segment(id, message),
                _ if filled > 0 && !exact => self.t.completion().succeed(id),
                _ if is_late => self.stop_read(id, Error::Timeout),
                (Some((message, _)), _) => self.take_segment(id, message),
                (None, Some((Error::Closed, false))) if !exact => self.t.completion().succeed(id),
                (None, Some((error, _))) => {
                    let error = error.clone();
                    self.t.completion().fail(id, error);
                }
                (None, None) if !self.t.conns.has_want_lists() => return,
                (None, None) => {
                    return self.t.conns.want(Channel::Stream, 0.into(), Some(Source::new(key.0, key.1)));
                }
            }
        }
        if matches!(self.streams.end(key), Some((_, false))) && !self.streams.has_unread(key) {
            self.forget_if_unconnected(key);
        }
    }

    /// Forgets a stream that has nothing left to read, unless a connection will. A read can outlast its connections.
    pub fn forget_if_unconnected(&mut self, key: StreamKey) {
        if !self.t.deferred.is_breaking(key) && !self.t.conns.iter().any(|conn| conn.stream_key() == key) {
            self.forget(key);
        }
    }

    /// Ends a read that is not receiving, and puts the bytes that it has back into its stream.
    pub fn stop_read(&mut self, id: OpId, error: Error) {
        let Role::Read { peer, pair_index, .. } = self.t.requests[id].role else { return };
        keeper::unbind(&mut self.t, id);
        let op = &mut self.t.requests[id];
        let (mut end, mut parts) =
            (std::mem::take(&mut op.outcome.len), std::mem::take(&mut op.rare().seams));
        parts.insert(0, (0, op.order));
        for (start, position) in parts.into_iter().rev() {
            if start < end {
                let order = position.wrapping_sub(start as u64);
                let part = keeper::add_returned(
                    &mut self.t,
                    id,
                    Source::new(peer, pair_index),
                    Channel::Stream,
                    order,
                    end,
                );
                self.t.inbox[part].taken = start;
                keeper::fill(&mut self.t, part, id);
                self.put_back((peer, pair_index), part);
            }
            end = end.min(start);
        }
        self.t.deferred.retry(Retry::Stream((peer, pair_index)));
        if self.t.requests[id].orphan {
            keeper::retire(&mut self.t, id)
        } else {
            self.t.completion().fail(id, error)
        }
    }

    /// No more will arrive. What has can still be read.
    pub fn end(&mut self, key: StreamKey, error: Error) {
        self.streams.set_end(key, error);
        self.advance(key);
    }

    /// Fails this read and all later ones.
    pub fn break_off(&mut self, key: StreamKey, error: Error) {
        let Some(Remains { error, reads, segments }) = self.streams.break_off(key, error) else { return };
        reads.into_iter().for_each(|read| self.t.completion().fail(read, error.clone()));
        segments.into_iter().for_each(|message| self.t.completion().discard(message, refusal(&error)));
    }

    /// This side wants no more of the stream.
    pub fn close(&mut self, key: StreamKey) {
        self.streams.open(key);
        self.break_off(key, Error::Closed);
    }

    pub fn forget(&mut self, key: StreamKey) {
        self.break_off(key, Error::Closed);
        self.streams.remove(key);
    }
}

/// The write that a read takes next. One that has begun does not go back to bytes that were returned meanwhile.
fn next_segment(streams: &ByteStreams, inbox: &Inbox, key: StreamKey, read: &Op) -> Option<MessageId> {
    let from = if read.outcome.len == 0 { 0 } else { read.position() };
    streams.segments(key).find(|&id| inbox.get(id).is_some_and(|segment| segment.position() >= from))
}

/// Whether the read whose turn it is waits for a write to arrive.
pub fn is_starving(streams: &ByteStreams, requests: &Requests, inbox: &Inbox, key: StreamKey) -> bool {
    let read = streams.reads(key).find_map(|read| requests.running(read));
    read.is_some_and(|read| read.message.is_null() && next_segment(streams, inbox, key, read).is_none())
}

/// Whether a request that the user still holds reads this stream. Between two writes, no connection counts its op.
pub fn is_reading(streams: &ByteStreams, requests: &Requests, key: StreamKey) -> bool {
    streams.reads(key).any(|read| requests.running(read).is_some_and(|op| !op.orphan))
}
