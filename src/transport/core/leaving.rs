//! Closing and dropping endpoints: from both sides at once, and when two connections form a pair.
//!
//! A send waits until its receiver takes it, and a close waits for the sends. So each side says that it is leaving, and
//! turns away the offers that nobody is left to take.
//!
//! Each connection of a pair is ended by the side that dialled it. The other side takes that for the end of what its own
//! endpoint can receive. That endpoint can still send, as `Worker::recv` may take its messages, until both have left.

use std::time::Duration;

use slotmap::Key;
use zerocopy::IntoBytes;

use super::State;
use super::state::{Conn, ConnId, Followup, Message, MessageId, Op, OpId, Origin, Pair, Phase, Role, clock};
use crate::memory::RecvBuffer;
use crate::transport::protocol::frame::{Channel, Close, Farewell, Head, Leave, Leaving, Status};
use crate::{Error, Result};

/// How long a close, or a dropped send, waits for `Worker::recv` once the peer has left too.
const LAST_CHANCE: Duration = Duration::from_secs(1);

impl State {
    fn change_pair(&mut self, id: ConnId, change: impl Fn(&mut Pair)) {
        for id in self.conns.live_pair(id) {
            change(&mut self.conns[id].departure.pair);
            self.decline_offers(id);
        }
    }

    /// Tells a new connection what has become of the other of its pair.
    pub(super) fn join_pair(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        let paired = self.conns.paired(id);
        let pair = paired.map_or_else(Pair::default, |paired| self.conns[paired].departure.pair);
        // One that has gone and whose messages were all taken had nothing to do with this one.
        let is_late = conn.origin == Origin::Dialled
            && paired.is_none()
            && self.inbox.departed().awaits_pair(conn.source);
        self.conns[id].departure.pair = pair;
        self.inbox.departed_mut().claim(self.conns[id].source);
        if is_late {
            self.note_peer_done(id);
        }
    }

    /// Refuses new ops, and ends the connection once the earlier ones are done and the peer has every message.
    pub fn post_close(&mut self, id: ConnId) -> Result<Option<OpId>> {
        let conn = &mut self.conns[id];
        match conn.check_open() {
            Err(Error::Closed) if !conn.departure.has_lost_send => return Ok(None),
            other => other?,
        }
        conn.closing = true;
        let (key, origin) = (conn.stream_key(), conn.origin);
        self.conns.send(id, Leaving { leave: Leave::Closed as u8 });
        self.fail_all(|op| op.conn == id && matches!(op.phase, Phase::Posted(_)), &Error::Closed);
        self.close_stream(key);
        self.change_pair(id, |pair| {
            pair.ours = if origin == Origin::Incoming { pair.ours } else { Leave::Closed }
        });
        let close = self.add(Op::bare(Role::Close));
        (self.conns[id].departure.close, self.conns[id].departure.unheld_since) = (close, None);
        Ok(Some(self.take_turn(id, close)))
    }

    fn decline_offers(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        if conn.declines_offers() {
            let is_unwanted = |message: &Message| {
                message.queued.is_some() || (message.channel == Channel::Stream && message.reader.is_null())
            };
            let mut unwanted: Vec<_> =
                conn.offers.values().copied().filter(|&message| is_unwanted(&self.inbox[message])).collect();
            unwanted.sort_by_key(|&message| self.inbox[message].order);
            unwanted.into_iter().for_each(|message| self.turn_away(message));
        }
    }

    /// Frees the sender of an offer that no endpoint is left to take.
    #[cold]
    pub(super) fn turn_away(&mut self, id: MessageId) {
        let Some(&Message { conn, channel, len, .. }) = self.inbox.get(id) else { return };
        let Some(conn) = self.conns.get(conn) else { return self.discard(id, Status::Closed) };
        let room = (self.env.config().receive_window / 4).saturating_sub(conn.credits.held());
        if channel == Channel::Tag && !conn.closing && len <= room {
            return self.keep_for_the_worker(id, vec![0; len]);
        }
        if channel == Channel::Stream {
            self.close_stream(conn.stream_key());
        }
        self.discard(id, Status::Closed);
    }

    /// Fetches a message as a receive that is dropped at once does, so that `Worker::recv` can still take it.
    fn keep_for_the_worker(&mut self, message: MessageId, mut bytes: Vec<u8>) {
        let Ok(sink) = bytes.sink() else { return self.discard(message, Status::Closed) };
        let id = self.requests.create(Role::Recv, sink);
        self.give(id, message);
        if self.requests[id].phase == Phase::Matched {
            self.fail(id, Error::Closed);
        }
        self.detach(id, Box::new(bytes));
    }

    /// The user has made an endpoint for the sender of a message.
    pub(super) fn note_reply_endpoint(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        (conn.draining, conn.departure.unheld_since) = (conn.draining && conn.closing, None);
        if conn.origin == Origin::Incoming && !conn.departure.pair.is_apart {
            self.change_pair(id, |pair| pair.is_apart = true);
        } else if conn.origin != Origin::Incoming
            && !conn.closing
            && conn.departure.pair.ours == Leave::Abandoned
        {
            self.announce(id, Leave::Staying);
        }
    }

    /// It goes on both connections, so that it comes ahead of any answer that follows from it.
    fn announce(&mut self, id: ConnId, leave: Leave) {
        self.conns
            .live_pair(id)
            .into_iter()
            .for_each(|id| self.conns.send(id, Leaving { leave: leave as u8 }));
        self.change_pair(id, |pair| pair.ours = leave);
    }

    /// Tells the peers of the connections that only a close or dropped requests have kept open for a while.
    pub(super) fn note_abandoned(&mut self) {
        for id in self.conns.live().to_vec() {
            let Some(conn) = self.conns.get(id).filter(|conn| conn.awaits_last_chance()) else { continue };
            // A worker that has connected to itself is still there to receive.
            let is_held = (conn.peer == self.env.id() && self.conns.paired_incoming(id).is_some())
                || (!conn.closing
                    && (self.is_reading(id) || self.requests.iter().any(|op| op.conn == id && !op.orphan)));
            let since = &mut self.conns[id].departure.unheld_since;
            *since = (!is_held).then(|| since.unwrap_or_else(clock::now));
            if since.is_some_and(|since| clock::now() - since >= LAST_CHANCE) {
                self.announce(id, Leave::Abandoned);
            }
        }
    }

    pub(super) fn on_leaving(&mut self, id: ConnId, leave: Leave) {
        let conn = &mut self.conns[id];
        conn.departure.peer_closes |= leave == Leave::Closed;
        // On a connection that we dialled, only a reply endpoint may be closing.
        if leave != Leave::Closed || conn.origin != Origin::Dialled {
            self.change_pair(id, |pair| pair.theirs = leave);
        }
    }

    /// The frame that ends a connection on which nothing is left to do.
    pub(super) fn farewell(&self, id: ConnId) -> Close {
        let conn = &self.conns[id];
        let farewell = match conn.departure.pair.is_apart {
            true => Farewell::Apart,
            false if conn.counters == Default::default() => Farewell::Unused,
            false => Farewell::Done,
        };
        Close { farewell: farewell as u8 }
    }

    /// The peer has ended a connection properly.
    pub(super) fn on_farewell(&mut self, id: ConnId, farewell: Farewell) {
        self.finish_close(id);
        let conn = &self.conns[id];
        let ends_pair =
            conn.origin == Origin::Incoming && !conn.departure.pair.is_apart && farewell != Farewell::Apart;
        let (source, ours) = (conn.source, self.conns.live_paired(id));
        let was_closed = conn.departure.peer_closes;
        self.end(id, Error::Closed);
        match ours {
            Some(ours) if ends_pair => self.deferred.follow_up(Followup::PeerDone(ours)),
            None if ends_pair && was_closed => {
                self.inbox.departed_mut().note_closed(source, farewell == Farewell::Unused)
            }
            _ => {}
        }
    }

    pub(super) fn note_peer_done(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get_mut(id) else { return };
        conn.departure.peer_is_done = true;
        let key = conn.stream_key();
        self.pass_on_receives(id, &Error::Closed);
        self.end_stream(key, Error::Closed);
        self.waiters.wake_watchers();
    }

    /// No more messages come on this connection. Its receives go on waiting only if some may come on the paired connection.
    pub(super) fn pass_on_receives(&mut self, id: ConnId, error: &Error) {
        let is_waiting = |op: &Op| op.conn == id && matches!(op.phase, Phase::Posted(_));
        let Ok(successor) = self.conns.source_of(id) else { return self.fail_all(is_waiting, error) };
        self.requests.select(is_waiting).into_iter().for_each(|op| self.attach(op, successor));
    }

    /// Ends a draining connection if nothing is left to do on it.
    pub(super) fn end_if_drained(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        // A close is itself an op.
        if conn.ops > usize::from(!conn.departure.close.is_null()) || self.is_reading(id) {
            return;
        }
        let farewell = self.farewell(id).wire();
        if self.conns[id].link.try_send(&[farewell.as_bytes()]) {
            self.conns[id].closing = true;
            self.finish_close(id);
            self.end(id, Error::Closed);
        }
    }

    /// Lets the close succeed, unless that would hide the failure of a request that was dropped.
    fn finish_close(&mut self, id: ConnId) {
        let Conn { ops, departure, .. } = &self.conns[id];
        let is_dropped = |op: &Op| op.conn == id && op.orphan && op.role != Role::Close;
        let is_clean = *ops == 1 || (departure.peer_closes && !self.requests.iter().any(is_dropped));
        if is_clean && !departure.has_lost_send && self.requests.is_running(departure.close) {
            self.succeed(departure.close);
        }
    }
}
