//! Carrying out the consequences that lower layers have left as values.

use super::dispatch::Read;
use super::state::{Followup, Origin, State};
use super::transfer::byte_stream::StreamReader;
use super::transfer::receive;
use super::{connect, copy_done, dispatch, leaving, teardown};
use crate::Error;

/// Runs follow-ups until none is left, and says whether there were any.
#[inline(always)]
pub fn drain(state: &mut State) -> bool {
    let any = state.deferred.has_followups();
    if any {
        run_all(state);
    }
    any
}

#[inline(never)]
fn run_all(state: &mut State) {
    while let Some(followup) = state.deferred.next_followup() {
        run_one(state, followup);
    }
}

fn run_one(state: &mut State, followup: Followup) {
    match followup {
        Followup::FreeConnection(conn) => teardown::free_connection(state, conn),
        Followup::BreakStream(key) => {
            StreamReader::of(state).break_off(key, Error::Aborted);
            StreamReader::of(state).forget_if_unconnected(key);
        }
        Followup::EndStream(conn) => teardown::finish_end(state, conn),
        Followup::PeerDone(conn) => leaving::note_peer_done(state, conn),
        Followup::Abort(conn) => teardown::abort(state, conn),
        Followup::Lost { conn, cause, frames } => {
            if frames > 0 && dispatch::read_frame(state, conn) != Read::Nothing {
                state.deferred.follow_up(Followup::Lost { conn, cause, frames: frames - 1 });
            } else {
                teardown::end_broken(state, conn, *cause);
            }
        }
        Followup::CopyDone(done) => copy_done::handle(state, done.0, done.1),
        Followup::FailRequests(conn) => {
            let ended = &state.conns[conn];
            if ended.origin == Origin::Dialled && !ended.closing {
                // What the peer sent last may be on a connection of its own that we have not accepted yet.
                connect::admit_callers(state);
            }
            teardown::fail_requests(state, conn);
        }
        Followup::Cut(conn) => teardown::cut(state, conn),
        Followup::Fail(op, error) => state.completion().fail(op, *error),
        Followup::Succeed(op) if state.requests.is_running(op) => state.completion().succeed(op),
        Followup::Succeed(_) => {}
        Followup::Release(hold) => state.completion().release(hold),
        Followup::TurnAway(message) => leaving::turn_away(state, message),
        Followup::Receive(op) => receive::start(&mut state.transfer(), op),
        Followup::Unaccept(token, conn) => connect::unaccept(state, token, conn),
    }
}
