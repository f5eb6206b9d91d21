//! Moving on whatever waits in one connection: frames, credit, ops and chunks.

use super::state::{ConnId, State};
use super::transfer::{send, staged_send};
use super::{teardown, window};
use crate::transport::lanes::Broken;
use crate::transport::protocol::frame::AccessCredit;

/// Sends what was waiting, and says whether anything went.
pub fn service(state: &mut State, id: ConnId) -> bool {
    let conn = &mut state.conns[id];
    let before = conn.waiting();
    conn.link.set_needs_polling(false);
    if conn.link.is_full() {
        conn.link.send_overflow();
        state.conns.wrote(id);
    }
    window::service(state, id);
    let conn = &mut state.conns[id];
    if conn.access_credits.is_grant_due() && !conn.link.is_full() {
        let bytes = conn.access_credits.grant();
        state.conns.send(id, AccessCredit { bytes });
    }
    if state.conns[id].importer.is_closing() {
        state.conns.report_unmapped(id);
    }
    // The stalled sends are the older. Those that the backlog adds to them may be wanted at once.
    send::issue_stalled(&mut state.transfer(), id);
    send::issue_backlog(&mut state.transfer(), id);
    send::issue_stalled(&mut state.transfer(), id);
    if state.conns.get(id).is_some_and(|conn| conn.pipeline.has_work()) {
        staged_send::advance(&mut state.transfer(), id);
    }
    if state.conns.get(id).is_some_and(|conn| conn.draining && conn.ended().is_none()) {
        teardown::end_if_drained(state, id);
    }
    if state.conns.get(id).is_some_and(|conn| conn.link.needs_polling()) {
        check_revoked(state, id);
    }
    state.conns.get(id).is_none_or(|conn| conn.waiting() != before)
}

/// Ends the connection if the peer's watchdog has revoked all its memory, which it does without sending a frame.
pub fn check_revoked(state: &mut State, id: ConnId) {
    let Some(conn) = state.conns.get(id).filter(|conn| conn.ended().is_none()) else { return };
    if conn.epoch().is_some_and(|epoch| epoch.is_closed()) {
        state.deferred.lose(id, Broken::Lost("it has revoked all its memory".into()));
    }
}
