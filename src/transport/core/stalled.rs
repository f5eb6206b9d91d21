//! Sends that wait for credit, at their sender.
//!
//! They step out of the backlog, so puts, gets and atomics go past them. And while its window is full, a receiver names
//! the receives that it has waiting (see `wanting`). The earliest send that fits one is offered without credit. Such
//! offers go one at a time, and keep their place here until the verdict, as the receive may have gone meanwhile.

use super::State;
use super::state::{ConnId, Phase, Role};
use crate::Error;
use crate::topology::Protocol;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{Offer, flag};

impl State {
    /// Sends what has credit again, and otherwise what the peer waits for.
    pub(super) fn issue_stalled(&mut self, conn: ConnId) {
        while let Some(state) = self.conns.get(conn)
            && let Some((place, id, needs_credit)) = state.stalled_sends.first()
        {
            let is_blocked = self.requests.is_running(id) && needs_credit && !state.credits.may_send();
            if is_blocked && !state.peer_declines() {
                return self.propose(conn);
            }
            if is_blocked {
                self.conns[conn].stalled_sends.remove(place);
                self.fail(id, Error::Closed);
            } else if !self.requests.is_running(id) || self.issue_in_turn(conn, id) {
                self.conns.get_mut(conn).into_iter().for_each(|conn| conn.stalled_sends.remove(place));
            } else {
                return;
            }
        }
    }

    fn propose(&mut self, conn: ConnId) {
        let limit = self.env.config().eager_limit;
        let is_inline = |id| self.requests.running(id).map(|op| op.fits_frame(limit));
        if let Some((id, mask)) = self.conns[conn].stalled_sends.propose(is_inline)
            && let Role::Send { channel, tag } = self.requests[id].role
        {
            let head =
                Offer { channel: channel as u8, flags: flag::WANTED, tag, at: mask, ..Offer::default() };
            self.offer(conn, id, head, 0);
        }
    }

    pub(super) fn on_verdict(&mut self, conn: ConnId, taken: bool) -> Result<(), Violation> {
        let state = &mut self.conns[conn];
        let (id, had_data) = state.stalled_sends.on_verdict(taken)?;
        let op = self.requests.get_mut(id).filter(|op| op.phase == Phase::Offered);
        if !taken {
            op.into_iter().for_each(|op| op.phase = Phase::Queued);
            return Ok(());
        }

        state.messages += 1;
        match op.filter(|_| had_data).map(|op| op.left) {
            Some(len) => self.taken(id, len, Protocol::Eager),
            None => Ok(()),
        }
    }
}
