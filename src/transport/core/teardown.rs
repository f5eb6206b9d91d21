//! Ending connections: by a close, by an abort, or because the peer is lost.
//!
//! It takes four steps, and each leaves the next as a follow-up: [`end`] stops the traffic, [`fail_requests`] fails what
//! depended on it, [`finish_end`] ends its byte stream, and [`free_connection`] forgets it once nothing refers to it.

use slotmap::Key;
use zerocopy::IntoBytes;

use super::state::{Conn, ConnId, Followup, Op, Origin, Phase, Role, State};
use super::transfer::byte_stream;
use super::transfer::byte_stream::StreamReader;
use super::transfer::rma_owner::RegionOwner;
use super::{departed, leaving, peer_events};
use crate::Error;
use crate::transport::lanes::Broken;
use crate::transport::protocol::frame::{Close, Farewell, Head};

/// Ends the connection now, and the paired connection, on which the peer's own endpoint waits.
pub fn abort(state: &mut State, id: ConnId) {
    let Some(conn) = state.conns.get_mut(id) else { return };
    conn.aborted = true;
    cut(state, id);
    if let Some(paired) = state.conns.live_paired(id) {
        state.deferred.follow_up(Followup::Cut(paired));
    }
}

/// Aborts one connection of a pair, and tells the peer.
pub fn cut(state: &mut State, id: ConnId) {
    if let Some(conn) = state.conns.get_mut(id).filter(|conn| conn.ended().is_none()) {
        conn.closing = true;
        state.conns.send(id, Close { farewell: Farewell::Aborted as u8 });
        end(state, id, Error::Closed);
    }
}

pub fn on_close(state: &mut State, id: ConnId, farewell: Farewell) {
    if farewell != Farewell::Aborted {
        on_farewell(state, id, farewell);
    } else {
        state.conns[id].aborted = true;
        end_broken(state, id, Broken::Lost("it aborted the connection".into()));
    }
}

/// The peer has ended a connection properly.
fn on_farewell(state: &mut State, id: ConnId, farewell: Farewell) {
    finish_close(state, id);
    let conn = &state.conns[id];
    let ends_pair =
        conn.origin == Origin::Incoming && !conn.departure.pair.is_apart && farewell != Farewell::Apart;
    let (source, ours) = (conn.source, state.conns.live_paired(id));
    let was_closed = conn.departure.peer_closes;
    end(state, id, Error::Closed);
    match ours {
        Some(ours) if ends_pair => state.deferred.follow_up(Followup::PeerDone(ours)),
        None if ends_pair && was_closed => {
            state.inbox.departed_mut().note_closed(source, farewell == Farewell::Unused)
        }
        _ => {}
    }
}

/// Ends a connection whose link has broken, or whose peer has broken the protocol.
pub fn end_broken(state: &mut State, id: ConnId, broken: Broken) {
    let Some(peer) = state.conns.get(id).map(|conn| conn.path.peer()) else { return };
    let error = match broken {
        Broken::Lost(reason) => Error::PeerLost { peer: peer.to_string(), reason },
        Broken::Violation(reason) => Error::Protocol { peer: peer.to_string(), reason },
        Broken::Rejected(rejection) => rejection.error(peer),
    };
    end(state, id, error);
}

/// Ends a draining connection if nothing is left to do on it.
pub fn end_if_drained(state: &mut State, id: ConnId) {
    let conn = &state.conns[id];
    // A close is itself an op.
    if conn.ops > usize::from(!conn.departure.close.is_null())
        || byte_stream::is_reading(&state.streams, &state.requests, state.conns[id].stream_key())
    {
        return;
    }
    let farewell = leaving::farewell(state, id).wire();
    if state.conns[id].link.try_send(&[farewell.as_bytes()]) {
        state.conns[id].closing = true;
        finish_close(state, id);
        end(state, id, Error::Closed);
    }
}

/// Lets the close succeed, unless that would hide the failure of a request that was dropped.
fn finish_close(state: &mut State, id: ConnId) {
    let Conn { ops, departure, leases, .. } = &state.conns[id];
    let is_dropped = |op: &Op| op.conn == id && op.orphan && !matches!(op.role, Role::Close | Role::Lease);
    let has_dropped =
        || state.requests.iter().any(is_dropped) || leases.iter().any(|lease| lease.has_orphan());
    let is_clean = *ops == 1 || (departure.peer_closes && !has_dropped());
    if is_clean && !departure.has_lost_send && state.requests.is_running(departure.close) {
        let close = departure.close;
        state.completion().succeed(close);
    }
}

/// The first step: stops all traffic. `error` is what the connection's ops will fail with.
pub fn end(state: &mut State, id: ConnId, error: Error) {
    let Some(conn) = state.conns.get_mut(id).filter(|conn| conn.ended().is_none()) else { return };
    tracing::debug!(peer = %conn.path.peer(), %error, "a connection ended");

    state.conns.end(id, error.clone());
    peer_events::ended(state, id, &error);
    RegionOwner::of(state).detach(id);
    state.deferred.follow_up(Followup::FailRequests(id));
}

/// The second step: fails the ops that depend on an ended connection, and withdraws the peer's offers.
pub fn fail_requests(state: &mut State, id: ConnId) {
    let Some(error) = state.conns[id].ended().cloned() else { return };
    leaving::pass_on_receives(state, id, &error);
    for op in state.completion().ops_of(id, |_| true) {
        match state.requests.get(op).map(|op| (op.phase(), op.role, op.message)) {
            Some((Phase::Queued, Role::Read { .. }, message)) if message.is_null() => {
                state.completion().attach(op, ConnId::null())
            }
            _ => state.completion().fail(op, error.clone()),
        }
    }
    let mut offers = Vec::from_iter(std::mem::take(&mut state.conns[id].offers).messages());
    offers.sort_unstable();
    for message in offers {
        state.completion().withdraw(message, error.clone());
    }
    state.deferred.follow_up(Followup::EndStream(id));
}

/// The third step: ends the connection's byte stream, unless the paired connection can still add to it.
pub fn finish_end(state: &mut State, id: ConnId) {
    let conn = &mut state.conns[id];
    let (Some(error), key, by_us, origin) =
        (conn.ended().cloned(), conn.stream_key(), conn.closing, conn.origin)
    else {
        return;
    };
    conn.is_ending = false;
    let pair_writes =
        state.conns.live_paired(id).is_some_and(|paired| state.conns[paired].origin == Origin::Incoming);
    if by_us {
        StreamReader::of(state).close(key);
    } else if !pair_writes {
        StreamReader::of(state).end(key, error);
    }
    if origin == Origin::Accepted && state.acceptors.is_unaccepted(id) {
        departed::shelve(state, id);
    }
    state.waiters.wake_watchers();
    free_connection(state, id);
}

/// Forgets a connection that has ended, once nothing refers to it.
#[cold]
pub fn free_connection(state: &mut State, id: ConnId) {
    let Some(conn) = state.conns.get(id).filter(|conn| conn.handles + conn.ops == 0 && !conn.is_ending)
    else {
        return;
    };
    let (key, source, origin, cost) = (conn.stream_key(), conn.source, conn.origin, conn.credits.held());
    let is_last = state.conns.paired(id).is_none();
    // The user may yet connect to this peer, in order to read what it wrote.
    let keeps_stream =
        origin == Origin::Incoming && state.streams.has_unread(key) && state.conns.may_yet_dial(key);
    departed::unshelve(state, id);
    state.conns.remove(id);
    state.inbox.departed_mut().count(
        source,
        cost,
        (keeps_stream && is_last).then_some(key),
        state.conns.has_source(source),
    );
    if is_last && !keeps_stream {
        StreamReader::of(state).forget(key);
    }
}
