//! Carrying out the consequences that lower layers have left as values.

use super::State;
use super::dispatch::Read;
use super::state::{Followup, Origin};
use crate::Error;

impl State {
    /// Runs follow-ups until none is left, and says whether there were any.
    #[inline(always)]
    pub(super) fn drain(&mut self) -> bool {
        let any = self.deferred.has_followups();
        if any {
            self.run_all();
        }
        any
    }

    #[inline(never)]
    fn run_all(&mut self) {
        while let Some(followup) = self.deferred.next_followup() {
            self.run_one(followup);
        }
    }

    fn run_one(&mut self, followup: Followup) {
        match followup {
            Followup::FreeConnection(conn) => self.free_connection(conn),
            Followup::BreakStream(key) => self.break_stream(key, Error::Aborted),
            Followup::EndStream(conn) => self.finish_end(conn),
            Followup::PeerDone(conn) => self.note_peer_done(conn),
            Followup::Abort(conn) => self.abort(conn),
            Followup::Lost { conn, cause, frames } => {
                if frames > 0 && self.read_frame(conn) != Read::Nothing {
                    self.deferred.follow_up(Followup::Lost { conn, cause, frames: frames - 1 });
                } else {
                    self.end_broken(conn, *cause);
                }
            }
            Followup::CopyDone(done) => self.job_done(done.0, done.1),
            Followup::FailRequests(conn) => {
                let ended = &self.conns[conn];
                if ended.origin == Origin::Dialled && !ended.closing {
                    // What the peer sent last may be on a connection of its own that we have not accepted yet.
                    self.admit_callers();
                }
                self.fail_requests(conn);
            }
            Followup::Cut(conn) => self.cut(conn),
            Followup::Fail(op, error) => self.fail(op, *error),
            Followup::Succeed(op) if self.requests.is_running(op) => self.succeed(op),
            Followup::Succeed(_) => {}
            Followup::Release(op) => self.release(op),
            Followup::TurnAway(message) => self.turn_away(message),
            Followup::Receive(op) => self.receive(op),
            Followup::Unaccept(token, conn) => self.unaccept(token, conn),
        }
    }
}
