//! Telling the user of peers that connect, close or are lost. The two connections of a pair count as one.

use super::state::{ConnId, Op, OpId, Origin, PeerEvent, Role, State};
use crate::Error;

pub fn post(state: &mut State) -> OpId {
    if state.peer_events.start() {
        state.conns.live().to_vec().into_iter().for_each(|conn| connected(state, conn));
    }
    let id = state.requests.insert(Op::bare(Role::PeerEvent));
    state.peer_events.add_request(id, |op| state.requests.is_running(op));
    hand_over(state);
    id
}

/// Our own endpoint can outlast the peer's, but the pair has then ended already.
pub fn connected(state: &mut State, id: ConnId) {
    let conn = &state.conns[id];
    if !conn.departure.peer_is_done {
        state.peer_events.connected(conn.source, conn.path.peer());
        hand_over(state);
    }
}

/// A connection has ended. If that is our own endpoint's and the peer's is still open, the pair has not.
pub fn ended(state: &mut State, id: ConnId, error: &Error) {
    let conn = &state.conns[id];
    if !matches!(error, Error::Closed)
        || conn.origin != Origin::Dialled
        || state.conns.live_paired(id).is_none()
    {
        state.peer_events.ended(conn.source, conn.path.peer(), error);
        hand_over(state);
    }
}

/// Gives the event of a request that was dropped unseen to the next.
pub fn give_back(state: &mut State, id: OpId) {
    state
        .requests
        .take_output::<PeerEvent>(id)
        .into_iter()
        .for_each(|event| state.peer_events.put_back(event));
    hand_over(state);
}

fn hand_over(state: &mut State) {
    while let Some((id, event)) = state.peer_events.next_match(|op| state.requests.is_running(op)) {
        state.requests.set_output(id, event);
        state.completion().succeed(id);
    }
}
