//! Byte streams. Each write is a message, and reads take from them in order, one read at a time.

use std::collections::VecDeque;

use slotmap::Key;

use super::arrival::{Body, Message};
use super::{Conn, ConnId, MessageId, Op, OpId, Role, State};
use crate::Error;
use crate::memory::Description;
use crate::transport::protocol::frame::{Channel, Status};
use crate::transport::protocol::{Source, WorkerId};

/// The writer, and the channel of its endpoint.
pub(super) type StreamKey = (WorkerId, u64);

/// The tag of an empty message that stands for a write which failed.
const GAP: u64 = 1;

#[derive(Default)]
pub(super) struct ByteStream {
    reads: VecDeque<OpId>,
    /// In the order of their positions.
    segments: VecDeque<MessageId>,
    /// The position of the next byte to arrive.
    arrived: u64,
    /// Why no more will arrive. [`Error::Closed`] is a proper end.
    end: Option<Error>,
    /// Bytes were lost, so nothing after them may be read.
    broken: bool,
}

/// What a writer is told of a stream that was broken off for this reason.
fn refusal(reason: &Error) -> Status {
    if matches!(reason, Error::Closed) { Status::Closed } else { Status::Aborted }
}

impl Message {
    /// Where in its stream the next byte to be read lies.
    fn position(&self) -> u64 {
        self.order.wrapping_add(self.taken as u64)
    }
}

impl Conn {
    /// Where an op waits its turn, or waits for credit.
    fn waiting_entry(&mut self, op: OpId) -> Option<&mut OpId> {
        self.backlog.iter_mut().find(|entry| **entry == op).or_else(|| self.stalled_sends.entry(op))
    }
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
        self.streams.entry((peer, pair_index)).or_default().reads.push_back(id);
        self.advance_stream((peer, pair_index));
        self.start_copies();
        id
    }

    /// A write has failed before its turn. The reader must fail there, or it would take later bytes for these.
    pub(super) fn mark_gap(&mut self, write: OpId) {
        let conn = self.ops[write].conn;
        if self.conns[conn].waiting_entry(write).is_some() {
            let gap =
                self.add(Op { orphan: true, ..Op::bare(Role::Send { channel: Channel::Stream, tag: GAP }) });
            self.attach(gap, conn);
            self.conns[conn].waiting_entry(write).into_iter().for_each(|entry| *entry = gap);
        }
    }

    pub(super) fn extend_stream(&mut self, key: StreamKey, message: MessageId) {
        if self.messages[message].tag != 0 {
            self.withdraw(message, Error::Aborted);
        }
        let stream = self.streams.entry(key).or_default();
        if stream.broken {
            let status = stream.end.as_ref().map_or(Status::Aborted, refusal);
            return self.discard(message, status);
        }
        let segment = &mut self.messages[message];
        (segment.order, stream.arrived) = (stream.arrived, stream.arrived.wrapping_add(segment.len as u64));
        stream.segments.push_back(message);
        self.advance_stream(key);
        self.wake_watchers();
    }

    /// Returns bytes that a read had taken.
    pub(super) fn put_back(&mut self, key: StreamKey, message: MessageId) {
        let Some(stream) = self.streams.get_mut(&key).filter(|stream| !stream.broken) else {
            return self.forget(message);
        };
        let position = self.messages[message].position();
        let is_later =
            |&other: &MessageId| self.messages.get(other).is_some_and(|other| other.position() > position);
        stream
            .segments
            .insert(stream.segments.iter().position(is_later).unwrap_or(stream.segments.len()), message);
    }

    /// The write that a read takes next. One that has begun does not go back to bytes that were returned meanwhile.
    fn next_segment(&self, key: StreamKey, read: &Op) -> Option<MessageId> {
        let from = if read.outcome.len == 0 { 0 } else { read.position() };
        let suits = |id: &MessageId| self.messages.get(*id).is_some_and(|segment| segment.position() >= from);
        self.streams.get(&key)?.segments.iter().copied().find(suits)
    }

    /// Whether the read whose turn it is waits for a write to arrive.
    pub(super) fn is_starving(&self, key: StreamKey) -> bool {
        let read = self
            .streams
            .get(&key)
            .and_then(|stream| stream.reads.iter().find(|&&read| self.is_running(read)));
        read.is_some_and(|&id| {
            self.ops[id].message.is_null() && self.next_segment(key, &self.ops[id]).is_none()
        })
    }

    fn take_segment(&mut self, id: OpId, segment: MessageId) {
        let (op, position) = (&mut self.ops[id], self.messages[segment].position());
        match op.outcome.len {
            0 => op.order = position,
            filled if position != op.position() => op.rare().seams.push((filled, position)),
            _ => {}
        }
        self.bind(id, segment);
    }

    pub(super) fn advance_stream(&mut self, key: StreamKey) {
        while let Some(stream) = self.streams.get_mut(&key)
            && let Some(&id) = stream.reads.front()
        {
            let Some(op) = self.ops.get(id).filter(|op| !op.has_ended()) else {
                stream.reads.pop_front();
                continue;
            };
            if !op.message.is_null() {
                return;
            }
            while stream.segments.front().is_some_and(|&message| self.messages.get(message).is_none()) {
                stream.segments.pop_front();
            }
            let (stream, next) = (&self.streams[&key], self.next_segment(key, op));
            let next = next.map(|message| (message, &self.messages[message].body));
            let is_late = op.rare.as_ref().is_some_and(|rare| rare.is_late);
            let (exact, filled) = (matches!(op.role, Role::Read { exact: true, .. }), op.outcome.len);
            match (next, &stream.end) {
                _ if op.orphan => self.stop_read(id, Error::Cancelled),
                _ if filled == op.span.len => self.succeed(id),
                (Some((message, Body::Bytes(_))), _) if !is_late => self.take_segment(id, message),
                _ if filled > 0 && !exact => self.succeed(id),
                _ if is_late => self.stop_read(id, Error::Timeout),
                (Some((message, _)), _) => self.take_segment(id, message),
                (None, Some(Error::Closed)) if !exact && !stream.broken => self.succeed(id),
                (None, Some(error)) => {
                    let error = error.clone();
                    self.fail(id, error);
                }
                (None, None) if self.full.is_empty() => return,
                (None, None) => {
                    return self.want(Channel::Stream, 0.into(), Some(Source::new(key.0, key.1)));
                }
            }
        }
    }

    /// No more will arrive. What has can still be read.
    pub(super) fn end_stream(&mut self, key: StreamKey, error: Error) {
        self.streams.entry(key).or_default().end.get_or_insert(error);
        self.advance_stream(key);
    }

    /// Fails this read and all later ones.
    pub(super) fn break_stream(&mut self, key: StreamKey, error: Error) {
        let Some(stream) = self.streams.get_mut(&key).filter(|stream| !stream.broken) else { return };
        let error = stream.end.take().filter(|end| !matches!(end, Error::Closed)).unwrap_or(error);
        (stream.broken, stream.end) = (true, Some(error.clone()));
        let (reads, segments) = (std::mem::take(&mut stream.reads), std::mem::take(&mut stream.segments));
        reads.into_iter().for_each(|read| self.fail(read, error.clone()));
        segments.into_iter().for_each(|message| self.discard(message, refusal(&error)));
    }

    /// This side wants no more of the stream.
    pub(super) fn close_stream(&mut self, key: StreamKey) {
        self.streams.entry(key).or_default();
        self.break_stream(key, Error::Closed);
    }

    pub(super) fn forget_stream(&mut self, key: StreamKey) {
        self.break_stream(key, Error::Closed);
        self.streams.remove(&key);
    }

    /// Whether a request reads this connection's stream. Between two writes it depends on no connection.
    pub(super) fn is_reading(&self, id: ConnId) -> bool {
        let is_held = |&read: &OpId| self.ops.get(read).is_some_and(|op| !op.has_ended() && !op.orphan);
        let stream = self.streams.get(&(self.conns[id].peer, self.conns[id].pair_index));
        stream.is_some_and(|stream| stream.reads.iter().any(is_held))
    }

    pub(super) fn has_unread(&self, key: StreamKey) -> bool {
        self.streams.get(&key).is_some_and(|stream| !stream.segments.is_empty())
    }
}
