//! Closing and dropping endpoints: from both sides at once, and when two connections form a pair.
//!
//! A send waits until its receiver takes it, and a close waits for the sends. So each side says that it is leaving, and
//! turns away the offers that nobody is left to take.
//!
//! Each connection of a pair is ended by the side that dialled it. The other side takes that for the end of what its own
//! endpoint can receive. That endpoint can still send, as `Worker::recv` may take its messages, until both have left.

use std::time::Duration;

use slotmap::Key;

use super::cancel;
use super::state::{ConnId, Message, MessageId, Op, OpBuffer, OpId, Origin, Pair, Phase, Role, State, clock};
use super::transfer::byte_stream::StreamReader;
use super::transfer::{byte_stream, matching, send};
use crate::memory::RecvBuffer;
use crate::transport::protocol::frame::{Channel, Close, Farewell, Leave, Leaving, Status};
use crate::{Error, Result};

/// How long a close, or a dropped send, waits for `Worker::recv` once the peer has left too.
const LAST_CHANCE: Duration = Duration::from_secs(1);

fn change_pair(state: &mut State, id: ConnId, change: impl Fn(&mut Pair)) {
    for id in state.conns.live_pair(id) {
        change(&mut state.conns[id].departure.pair);
        decline_offers(state, id);
    }
}

/// Tells a new connection what has become of the other of its pair.
pub fn join_pair(state: &mut State, id: ConnId) {
    let conn = &state.conns[id];
    let paired = state.conns.paired(id);
    let pair = paired.map_or_else(Pair::default, |paired| state.conns[paired].departure.pair);
    // One that has gone and whose messages were all taken had nothing to do with this one.
    let is_late =
        conn.origin == Origin::Dialled && paired.is_none() && state.inbox.departed().awaits_pair(conn.source);
    state.conns[id].departure.pair = pair;
    state.inbox.departed_mut().claim(state.conns[id].source);
    if is_late {
        note_peer_done(state, id);
    }
}

/// Refuses new ops, and ends the connection once the earlier ones are done and the peer has every message.
pub fn post_close(state: &mut State, id: ConnId) -> Result<Option<OpId>> {
    let conn = &mut state.conns[id];
    match conn.check_open() {
        Err(Error::Closed) if !conn.departure.has_lost_send => return Ok(None),
        other => other?,
    }
    conn.closing = true;
    let (key, origin) = (conn.stream_key(), conn.origin);
    state.conns.send(id, Leaving { leave: Leave::Closed as u8 });
    posted_on(state, id).into_iter().for_each(|op| state.completion().fail(op, Error::Closed));
    StreamReader::of(state).close(key);
    change_pair(state, id, |pair| {
        pair.ours = if origin == Origin::Incoming { pair.ours } else { Leave::Closed }
    });
    let close = state.requests.insert(Op::bare(Role::Close));
    (state.conns[id].departure.close, state.conns[id].departure.unheld_since) = (close, None);
    Ok(Some(send::take_turn(&mut state.transfer(), id, close)))
}

/// Turns away the offers that are queued, if no receive can be posted for them any more.
fn decline_offers(state: &mut State, id: ConnId) {
    let conn = &state.conns[id];
    if conn.declines_offers() {
        let is_unwanted = |message: &Message| {
            message.queued.is_some() || (message.channel == Channel::Stream && message.reader.is_null())
        };
        let mut unwanted: Vec<_> =
            conn.offers.messages().filter(|&message| is_unwanted(&state.inbox[message])).collect();
        unwanted.sort_by_key(|&message| state.inbox[message].order);
        unwanted.into_iter().for_each(|message| turn_away(state, message));
    }
}

/// Frees the sender of an offer that no endpoint is left to take.
#[cold]
pub fn turn_away(state: &mut State, id: MessageId) {
    let Some(&Message { conn, channel, len, .. }) = state.inbox.get(id) else { return };
    let Some(conn) = state.conns.get(conn) else { return state.completion().discard(id, Status::Closed) };
    let room = (state.env.config().receive_window / 4).saturating_sub(conn.credits.held());
    if channel == Channel::Tag && !conn.closing && len <= room {
        return keep_for_the_worker(state, id, vec![0; len]);
    }
    if channel == Channel::Stream {
        let key = conn.stream_key();
        StreamReader::of(state).close(key);
    }
    state.completion().discard(id, Status::Closed);
}

/// Fetches a message as a receive that is dropped at once does, so that `Worker::recv` can still take it.
fn keep_for_the_worker(state: &mut State, message: MessageId, mut bytes: Vec<u8>) {
    let Ok(sink) = bytes.sink() else { return state.completion().discard(message, Status::Closed) };
    // SAFETY: `detach` below gives the op the vector, before any other call can free the op.
    let id = state.requests.create(Role::Recv, unsafe { OpBuffer::new(sink) });
    matching::give(&mut state.transfer(), id, message);
    if state.requests[id].phase() == Phase::Matched {
        state.completion().fail(id, Error::Closed);
    }
    cancel::detach(state, id, Box::new(bytes));
}

/// The user has made an endpoint for the sender of a message.
pub fn note_reply_endpoint(state: &mut State, id: ConnId) {
    let conn = &mut state.conns[id];
    (conn.draining, conn.departure.unheld_since) = (conn.draining && conn.closing, None);
    if conn.origin == Origin::Incoming && !conn.departure.pair.is_apart {
        change_pair(state, id, |pair| pair.is_apart = true);
    } else if conn.origin != Origin::Incoming && !conn.closing && conn.departure.pair.ours == Leave::Abandoned
    {
        announce(state, id, Leave::Staying);
    }
}

/// Tells the peer what has become of our endpoint. The frame goes on both connections of the pair, so that it arrives
/// before any answer that it causes on either.
fn announce(state: &mut State, id: ConnId, leave: Leave) {
    state.conns.live_pair(id).into_iter().for_each(|id| state.conns.send(id, Leaving { leave: leave as u8 }));
    change_pair(state, id, |pair| pair.ours = leave);
}

/// Tells the peers of the connections that only a close or dropped requests have kept open for a while.
pub fn note_abandoned(state: &mut State) {
    for id in state.conns.live().to_vec() {
        let Some(conn) = state.conns.get(id).filter(|conn| conn.awaits_last_chance()) else { continue };
        // A worker that has connected to itself is still there to receive.
        let is_held = (conn.peer == state.env.id() && state.conns.paired_incoming(id).is_some())
            || (!conn.closing
                && (byte_stream::is_reading(&state.streams, &state.requests, state.conns[id].stream_key())
                    || state.requests.iter().any(|op| op.conn == id && !op.orphan)));
        let since = &mut state.conns[id].departure.unheld_since;
        *since = (!is_held).then(|| since.unwrap_or_else(clock::now));
        if since.is_some_and(|since| clock::now() - since >= LAST_CHANCE) {
            announce(state, id, Leave::Abandoned);
        }
    }
}

pub fn on_leaving(state: &mut State, id: ConnId, leave: Leave) {
    let conn = &mut state.conns[id];
    conn.departure.peer_closes |= leave == Leave::Closed;
    // On a connection that we dialled, only a reply endpoint may be closing.
    if leave != Leave::Closed || conn.origin != Origin::Dialled {
        change_pair(state, id, |pair| pair.theirs = leave);
    }
}

/// The frame that ends a connection on which nothing is left to do.
pub fn farewell(state: &State, id: ConnId) -> Close {
    let conn = &state.conns[id];
    let farewell = match conn.departure.pair.is_apart {
        true => Farewell::Apart,
        false if conn.counters == Default::default() => Farewell::Unused,
        false => Farewell::Done,
    };
    Close { farewell: farewell as u8 }
}

/// The peer's endpoint of this pair has gone, so nothing more arrives for ours.
pub fn note_peer_done(state: &mut State, id: ConnId) {
    let Some(conn) = state.conns.get_mut(id) else { return };
    conn.departure.peer_is_done = true;
    let key = conn.stream_key();
    pass_on_receives(state, id, &Error::Closed);
    StreamReader::of(state).end(key, Error::Closed);
    state.waiters.wake_watchers();
}

/// No more messages come on this connection. Its receives go on waiting only if some may come on the paired connection.
pub fn pass_on_receives(state: &mut State, id: ConnId, error: &Error) {
    let successor = state.conns.source_of(id);
    for op in posted_on(state, id) {
        match successor {
            Ok(successor) => state.completion().attach(op, successor),
            Err(_) => state.completion().fail(op, error.clone()),
        }
    }
}

fn posted_on(state: &mut State, id: ConnId) -> Vec<OpId> {
    state.completion().ops_of(id, |op| matches!(op.phase(), Phase::Posted(_)))
}
