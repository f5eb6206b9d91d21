//! Closing and dropping endpoints: from both sides at once, and when two connections form a pair.
//!
//! A send waits until its receiver takes it, and a close waits for the sends. So each side says that it is leaving, and
//! declines the offers that nobody is left to take.
//!
//! Of a pair's two connections, each is ended by the side that dialled it, after its own last frame. So when our
//! endpoint has gone we only say `Done` on the peer's connection, and a message that is already on its way still
//! arrives. After a close the peer then ends its connection. After a drop it may go on sending to our worker.

use std::time::{Duration, Instant};

use slotmap::Key;
use zerocopy::IntoBytes;

use super::op::Phase;
use super::{Conn, ConnId, Op, OpId, Origin, Role, State, clock};
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::{Channel, Close, Head, Leave, Leaving, Status};
use crate::{Error, Result};

/// How long `Worker::recv` can still take a dropped send once both sides have dropped their endpoints.
const LAST_CHANCE: Duration = Duration::from_secs(1);

pub(super) struct Departure {
    ours: Leave,
    theirs: Leave,
    /// The op of the user's `close`.
    close: OpId,
    /// Since when the user has held nothing of the connection.
    unheld_since: Option<Instant>,
    /// Whether the peer has yet to be told `Done`.
    owes_done: bool,
    /// Whether the peer has said `Done`.
    pub peer_is_done: bool,
    /// Whether the connection is closing because the peer closed its pair, and not by our user's wish.
    pub follows_peer: bool,
    /// Whether the peer has turned away a send whose request was dropped.
    pub has_lost_send: bool,
}

impl Default for Departure {
    fn default() -> Self {
        let (close, unheld_since, owes_done, peer_is_done, follows_peer, has_lost_send) = Default::default();
        Self {
            ours: Leave::Staying,
            theirs: Leave::Staying,
            close,
            unheld_since,
            owes_done,
            peer_is_done,
            follows_peer,
            has_lost_send,
        }
    }
}

/// Whether a side in this state has given up receiving, given the state of the other.
fn declines(side: Leave, other: Leave) -> bool {
    side == Leave::Closing || (side == Leave::Abandoned && other != Leave::Staying)
}

impl Conn {
    /// Whether an offer that finds no receive is declined instead of queued.
    #[inline]
    pub(super) fn declines_offers(&self) -> bool {
        declines(self.departure.ours, self.departure.theirs) && (self.closing || self.handles == 0)
    }

    /// Whether sends that wait for credit wait in vain.
    pub(super) fn peer_declines(&self) -> bool {
        declines(self.departure.theirs, self.departure.ours)
    }

    #[inline]
    pub(super) fn is_done_due(&self) -> bool {
        self.departure.owes_done && (self.closing || self.handles == 0)
    }

    /// Whether it may come to be abandoned, which only the clock tells.
    pub(super) fn awaits_last_chance(&self) -> bool {
        self.draining && !self.closing && self.departure.ours == Leave::Staying
    }

    /// Whether our own user has ended it, or asked for that.
    pub(super) fn is_closed_by_us(&self) -> bool {
        self.closing && !self.departure.follows_peer
    }
}

impl State {
    /// The connections of its pair that have not ended, itself included.
    fn live_pair(&self, id: ConnId) -> Vec<ConnId> {
        self.live.iter().copied().filter(|&other| self.conns[other].is_twin(&self.conns[id])).collect()
    }

    /// The peer's own connection to us, if it pairs with this one of ours.
    pub(super) fn incoming_twin(&self, id: ConnId) -> Option<ConnId> {
        let conn = &self.conns[id];
        let is_twin = |other: &Conn| other.origin == Origin::Incoming && other.is_twin(conn);
        self.live.iter().copied().find(|&other| conn.origin == Origin::Dialled && is_twin(&self.conns[other]))
    }

    /// Refuses new ops, and ends the connection once the earlier ones are done and the peer has every message.
    pub fn post_close(&mut self, id: ConnId) -> Result<Option<OpId>> {
        if self.conns[id].origin == Origin::Dialled {
            self.admit_callers();
        }
        let conn = &self.conns[id];
        match &conn.ended {
            Some(Error::Closed) => return Ok(None),
            Some(error) => return Err(error.clone()),
            None if conn.is_closed_by_us() => return Ok(None),
            None => {}
        }
        // A worker that has connected to itself may still receive what the close waits for.
        let twin = self.incoming_twin(id).filter(|_| conn.peer != self.id);
        let key = (conn.peer, conn.channel);
        [Some(id), twin].into_iter().flatten().for_each(|id| self.begin_closing(id));
        self.close_stream(key);
        let close = self.add(Op::bare(Role::Close));
        self.conns[id].departure.close = close;
        Ok(Some(self.take_turn(id, close)))
    }

    fn begin_closing(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        (conn.closing, conn.departure.ours, conn.departure.follows_peer) = (true, Leave::Closing, false);
        self.send(id, Leaving { leave: Leave::Closing as u8 });
        self.fail_all(|op| op.conn == id && matches!(op.phase, Phase::Posted(_)), &Error::Closed);
        self.decline_offers(id);
    }

    fn decline_offers(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        if conn.declines_offers() {
            let is_unwanted = |message: &super::Message| {
                message.queued.is_some() || (message.channel == Channel::Stream && message.reader.is_null())
            };
            let (key, offers) = ((conn.peer, conn.channel), conn.offers.values().copied());
            let unwanted: Vec<_> = offers.filter(|&message| is_unwanted(&self.messages[message])).collect();
            if unwanted.iter().any(|&message| self.messages[message].channel == Channel::Stream) {
                self.close_stream(key);
            }
            unwanted.into_iter().for_each(|message| self.discard(message, Status::Closed));
        }
    }

    /// The last endpoint of a connection that we dialled or accepted has been dropped.
    pub(super) fn begin_draining(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        // Over the network, `Done` on the twin could overtake this connection itself, and the messages on it.
        if conn.path.carrier == Carrier::Network
            && conn.flushed != conn.messages
            && self.incoming_twin(id).is_some()
        {
            self.enqueue(id, Op { orphan: true, ..Op::bare(Role::Flush) });
        }
        self.conns[id].draining = true;
    }

    /// The user has an endpoint for it again.
    pub(super) fn stop_draining(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        (conn.draining, conn.departure.unheld_since) = (conn.draining && conn.closing, None);
        if conn.departure.ours == Leave::Abandoned {
            conn.departure.ours = Leave::Staying;
            self.send(id, Leaving { leave: Leave::Staying as u8 });
        }
    }

    /// Tells the peers of the connections that only dropped requests have kept open for a while.
    pub(super) fn note_abandoned(&mut self) {
        for id in self.live.clone() {
            if !self.conns.get(id).is_some_and(Conn::awaits_last_chance) {
                continue;
            }
            let is_held = self.ops.values().any(|op| op.conn == id && !op.orphan);
            let since = &mut self.conns[id].departure.unheld_since;
            *since = (!is_held).then(|| since.unwrap_or_else(clock::now));
            if since.is_some_and(|since| clock::now() - since >= LAST_CHANCE) {
                self.send(id, Leaving { leave: Leave::Abandoned as u8 });
                self.mark_pair(id, Leave::Abandoned, |departure| &mut departure.ours);
            }
        }
    }

    fn mark_pair(&mut self, id: ConnId, leave: Leave, side: fn(&mut Departure) -> &mut Leave) {
        for id in self.live_pair(id) {
            let state = side(&mut self.conns[id].departure);
            if *state != Leave::Closing {
                *state = leave;
                self.decline_offers(id);
            }
        }
    }

    pub(super) fn on_leaving(&mut self, id: ConnId, leave: Leave) {
        match leave {
            Leave::Closing => {
                self.conns[id].departure.theirs = leave;
                self.decline_offers(id);
            }
            Leave::Done => self.on_done(id),
            _ => self.mark_pair(id, leave, |departure| &mut departure.theirs),
        }
    }

    fn on_done(&mut self, id: ConnId) {
        // What the peer sent last may be on a connection of its own that we have not even taken yet.
        self.admit_callers();
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.origin == Origin::Dialled) else { return };
        if std::mem::replace(&mut conn.departure.peer_is_done, true) {
            return;
        }
        if conn.departure.theirs == Leave::Closing && !conn.closing {
            (conn.closing, conn.draining, conn.departure.follows_peer) = (true, true, true);
        }
        let key = (conn.peer, conn.channel);
        self.pass_on_receives(id, &Error::Closed);
        if self.incoming_twin(id).is_none() {
            self.end_stream(key, Error::Closed);
        }
        self.wake_watchers();
    }

    /// No more messages come on this connection. Its receives go on waiting only if some may come on its twin.
    pub(super) fn pass_on_receives(&mut self, id: ConnId, error: &Error) {
        let is_waiting = |op: &Op| op.conn == id && matches!(op.phase, Phase::Posted(_));
        let Ok(heir) = self.source_of(id) else { return self.fail_all(is_waiting, error) };
        let waiting: Vec<OpId> = self.ops.iter().filter(|(_, op)| is_waiting(op)).map(|(op, _)| op).collect();
        waiting.into_iter().for_each(|op| self.attach(op, heir));
    }

    /// A connection that we dialled has ended at our user's wish, so its twin has to say `Done`.
    pub(super) fn owe_done(&mut self, id: ConnId) {
        if let Some(twin) = self.incoming_twin(id) {
            self.conns[twin].departure.owes_done = true;
            self.send_done(twin);
        }
    }

    /// Tells a peer that has connected to our address what has become of our endpoint of that pair.
    pub(super) fn greet_twin(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get(id).filter(|conn| conn.ended.is_none() && conn.peer != self.id)
        else {
            return;
        };
        let (peer, channel) = (conn.peer, conn.channel);
        match self.live_pair(id).into_iter().find(|&ours| self.conns[ours].origin == Origin::Dialled) {
            Some(ours) if self.conns[ours].departure.ours == Leave::Closing => self.begin_closing(id),
            Some(ours) => self.conns[id].departure.ours = self.conns[ours].departure.ours,
            None => {
                let was_opened = self.channels.get(&peer).is_some_and(|&next| channel < next);
                self.conns[id].departure.owes_done = was_opened && !self.dialling.contains(&(peer, channel));
                self.send_done(id);
            }
        }
    }

    /// Sends `Done` if it is due, and all that reply endpoints have posted is out.
    pub(super) fn send_done(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        if conn.is_done_due() && conn.has_issued_all() && conn.fenced == 0 {
            conn.departure.owes_done = false;
            self.send(id, Leaving { leave: Leave::Done as u8 });
        }
    }

    /// Ends a draining connection if nothing is left to do on it.
    pub(super) fn end_if_drained(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        // A close is itself an op. What the peer offered before its own close is still ours to take.
        if conn.ops <= usize::from(!conn.departure.close.is_null())
            && !(conn.departure.follows_peer && conn.handles > 0 && !conn.offers.is_empty())
            && conn.try_send(&[Close { graceful: 1 }.wire().as_bytes()])
        {
            conn.closing = true;
            self.finish_close(id);
            self.end(id, Error::Closed);
        }
    }

    /// Lets the close succeed, unless that would hide the failure of a request that was dropped.
    pub(super) fn finish_close(&mut self, id: ConnId) {
        let Conn { ops, departure, .. } = &self.conns[id];
        let is_dropped = |op: &Op| op.conn == id && op.orphan && op.role != Role::Close;
        let is_clean =
            *ops == 1 || (departure.theirs == Leave::Closing && !self.ops.values().any(is_dropped));
        if is_clean && !departure.has_lost_send && self.is_running(departure.close) {
            self.succeed(departure.close);
        }
    }
}
