//! Byte streams. Each write is a message, and reads take from them in order, one read at a time.

use slotmap::Key;

use super::State;
use super::state::{Body, ConnId, MessageId, Op, OpId, Remains, Role, StreamKey};
use crate::Error;
use crate::memory::Description;
use crate::transport::protocol::Source;
use crate::transport::protocol::frame::{Channel, Status};

/// The tag of an empty message that stands for a write which failed.
const GAP: u64 = 1;

/// What a writer is told of a stream that was broken off for this reason.
fn refusal(reason: &Error) -> Status {
    if matches!(reason, Error::Closed) { Status::Closed } else { Status::Aborted }
}

impl Op {
    /// Where in its stream the byte after its last lies.
    fn position(&self) -> u64 {
        let last_seam = self.rare.as_ref().and_then(|rare| rare.seams.last().copied());
        let (start, position) = last_seam.unwrap_or((0, self.order));
        position.wrapping_add((self.outcome.len - start) as u64)
    }
}

impl State {
    pub fn post_read(&mut self, conn: ConnId, buffer: Description, exact: bool) -> OpId {
        let (peer, pair_index) = (self.conns[conn].peer, self.conns[conn].pair_index);
        let id = self.add(Op::new(Role::Read { peer, pair_index, exact }, buffer));
        self.attach(id, conn);
        self.streams.add_read((peer, pair_index), id);
        self.advance_stream((peer, pair_index));
        self.copies.launch_if_idle();
        id
    }

    /// A write has failed before its turn. The reader must fail there, or it would take later bytes for these.
    pub(super) fn mark_gap(&mut self, write: OpId) {
        let conn = self.requests[write].conn;
        if self.conns[conn].waiting_entry(write).is_some() {
            let gap =
                self.add(Op { orphan: true, ..Op::bare(Role::Send { channel: Channel::Stream, tag: GAP }) });
            self.attach(gap, conn);
            self.conns[conn].waiting_entry(write).into_iter().for_each(|entry| *entry = gap);
        }
    }

    pub(super) fn extend_stream(&mut self, key: StreamKey, message: MessageId) {
        if self.inbox[message].tag != 0 {
            self.withdraw(message, Error::Aborted);
        }
        match self.streams.append(key, message, self.inbox[message].len).map_err(refusal) {
            Ok(position) => self.inbox[message].order = position,
            Err(status) => return self.discard(message, status),
        }
        self.advance_stream(key);
        self.waiters.wake_watchers();
    }

    /// Returns bytes that a read had taken.
    pub(super) fn put_back(&mut self, key: StreamKey, message: MessageId) {
        let position = self.inbox[message].position();
        let is_later = |other| self.inbox.get(other).is_some_and(|other| other.position() > position);
        if !self.streams.put_back(key, message, is_later) {
            self.forget(message);
        }
    }

    /// The write that a read takes next. One that has begun does not go back to bytes that were returned meanwhile.
    fn next_segment(&self, key: StreamKey, read: &Op) -> Option<MessageId> {
        let from = if read.outcome.len == 0 { 0 } else { read.position() };
        let suits = |id: &MessageId| self.inbox.get(*id).is_some_and(|segment| segment.position() >= from);
        self.streams.segments(key).find(suits)
    }

    /// Whether the read whose turn it is waits for a write to arrive.
    pub(super) fn is_starving(&self, key: StreamKey) -> bool {
        let read = self.streams.reads(key).find(|&read| self.requests.is_running(read));
        read.is_some_and(|id| {
            self.requests[id].message.is_null() && self.next_segment(key, &self.requests[id]).is_none()
        })
    }

    fn take_segment(&mut self, id: OpId, segment: MessageId) {
        let (op, position) = (&mut self.requests[id], self.inbox[segment].position());
        match op.outcome.len {
            0 => op.order = position,
            filled if position != op.position() => op.rare().seams.push((filled, position)),
            _ => {}
        }
        self.bind(id, segment);
    }

    pub(super) fn advance_stream(&mut self, key: StreamKey) {
        while !self.deferred.is_breaking(key)
            && let Some(id) = self.streams.first_read(key, |id| self.requests.is_running(id))
        {
            let op = &self.requests[id];
            if !op.message.is_null() {
                return;
            }
            self.streams.trim(key, |message| self.inbox.get(message).is_none());
            let next = self.next_segment(key, op).map(|message| (message, &self.inbox[message].body));
            let is_late = op.rare.as_ref().is_some_and(|rare| rare.is_late);
            let (exact, filled) = (matches!(op.role, Role::Read { exact: true, .. }), op.outcome.len);
            match (next, self.streams.end(key)) {
                _ if op.orphan => self.stop_read(id, Error::Cancelled),
                _ if filled == op.span.len => self.succeed(id),
                (Some((message, Body::Bytes(_))), _) if !is_late => self.take_segment(id, message),
                _ if filled > 0 && !exact => self.succeed(id),
                _ if is_late => self.stop_read(id, Error::Timeout),
                (Some((message, _)), _) => self.take_segment(id, message),
                (None, Some((Error::Closed, false))) if !exact => self.succeed(id),
                (None, Some((error, _))) => {
                    let error = error.clone();
                    self.fail(id, error);
                }
                (None, None) if !self.conns.has_want_lists() => return,
                (None, None) => {
                    return self.conns.want(Channel::Stream, 0.into(), Some(Source::new(key.0, key.1)));
                }
            }
        }
    }

    /// No more will arrive. What has can still be read.
    pub(super) fn end_stream(&mut self, key: StreamKey, error: Error) {
        self.streams.set_end(key, error);
        self.advance_stream(key);
    }

    /// Fails this read and all later ones.
    pub(super) fn break_stream(&mut self, key: StreamKey, error: Error) {
        let Some(Remains { error, reads, segments }) = self.streams.break_off(key, error) else { return };
        reads.into_iter().for_each(|read| self.fail(read, error.clone()));
        segments.into_iter().for_each(|message| self.discard(message, refusal(&error)));
    }

    /// This side wants no more of the stream.
    pub(super) fn close_stream(&mut self, key: StreamKey) {
        self.streams.open(key);
        self.break_stream(key, Error::Closed);
    }

    pub(super) fn forget_stream(&mut self, key: StreamKey) {
        self.break_stream(key, Error::Closed);
        self.streams.remove(key);
    }

    /// Whether a request reads this connection's stream. Between two writes it depends on no connection.
    pub(super) fn is_reading(&self, id: ConnId) -> bool {
        let is_held = |read| self.requests.get(read).is_some_and(|op| !op.has_ended() && !op.orphan);
        self.streams.reads(self.conns[id].stream_key()).any(is_held)
    }
}
