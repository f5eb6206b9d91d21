//! One round of progress, and deciding when a worker can sleep.

use std::time::Instant;

use super::State;
use super::dispatch::Read;
use super::state::{ConnId, Phase, Retry, Role};
use crate::transport::lanes::Broken;
use crate::transport::protocol::frame::AccessCredit;

/// Frames from one peer in one round. A waiter gets to post its next receives before the rest are read.
const FRAMES_PER_ROUND: usize = 32;
/// Streams that are asked in one round. Each question costs 0.2 µs.
const EVENTS_PER_ROUND: usize = 16;

/// What a worker with nothing to do needs.
pub(crate) enum Rest {
    /// It waits for something that raises no signal, such as a GPU.
    Poll,
    /// Its signal will tell of any news. It also wants a look at this time.
    Sleep(Option<Instant>),
}

impl State {
    /// Does what can be done without waiting, and says whether there was anything.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.round(false)
    }

    /// As [`progress`](Self::progress). With `hasty`, a round whose first news is a small message that completes a
    /// receive ends there, as its waiter may have a reply to send. The next round must not be hasty.
    pub fn round(&mut self, hasty: bool) -> bool {
        if self.env.signal().is_raised() {
            self.attend();
            self.drain();
        }
        let mut busy = self.reap_copies();
        if self.ucx.is_active() {
            busy |= self.progress_network();
        }
        let (mut index, mut more) = (0, false);
        while let Some(&conn) = self.conns.live().get(index) {
            let Some(frames) = self.read_frames(conn, hasty && !busy) else { return true };
            (busy, more) = (busy || frames > 0, more || frames == FRAMES_PER_ROUND);
            if self.conns.get(conn).is_some_and(|conn| conn.has_work()) {
                busy |= self.service_conn(conn) | self.drain();
            }
            index += usize::from(self.conns.live().get(index) == Some(&conn));
        }
        if self.has_rare_work() {
            busy |= self.do_rare_work() | self.drain();
        }
        busy |= self.copies.launch(more);
        self.commit();
        busy
    }

    /// Handles some of a connection's frames, and returns how many. With `return_early` it gives `None` if the first
    /// completes a receive.
    #[inline(never)]
    fn read_frames(&mut self, conn: ConnId, return_early: bool) -> Option<usize> {
        for count in 0..FRAMES_PER_ROUND {
            let read = self.read_frame(conn);
            if read == Read::Nothing {
                return Some(count);
            }
            self.drain();
            if read == Read::CompletedReceive && return_early && count == 0 {
                return None;
            }
        }
        Some(FRAMES_PER_ROUND)
    }

    /// Sends what was waiting, and says whether anything went.
    pub(super) fn service_conn(&mut self, id: ConnId) -> bool {
        let conn = &mut self.conns[id];
        let before = conn.waiting();
        conn.link.set_needs_polling(false);
        if conn.link.is_full() {
            conn.link.send_overflow();
            self.conns.wrote(id);
        }
        self.service_window(id);
        let conn = &mut self.conns[id];
        if conn.access_credits.is_grant_due() && !conn.link.is_full() {
            let bytes = conn.access_credits.grant();
            self.conns.send(id, AccessCredit { bytes });
        }
        if self.conns[id].importer.is_closing() {
            self.conns.report_unmapped(id);
        }
        // The stalled sends are the older. Those that the backlog adds to them may be wanted at once.
        self.issue_stalled(id);
        self.issue_backlog(id);
        self.issue_stalled(id);
        if self.conns.get(id).is_some_and(|conn| conn.pipeline.has_work()) {
            self.advance_pipeline(id);
        }
        if self.conns.get(id).is_some_and(|conn| conn.draining && conn.ended().is_none()) {
            self.end_if_drained(id);
        }
        if self.conns.get(id).is_some_and(|conn| conn.link.needs_polling()) {
            self.check_revoked(id);
        }
        self.conns.get(id).is_none_or(|conn| conn.waiting() != before)
    }

    /// A peer's watchdog revokes everything without sending a frame.
    fn check_revoked(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get(id).filter(|conn| conn.ended().is_none()) else { return };
        if conn.epoch().is_some_and(|epoch| epoch.is_closed()) {
            self.deferred.lose(id, Broken::Lost("it has revoked all its memory".into()));
        }
    }

    #[inline]
    fn has_rare_work(&self) -> bool {
        self.has_polling_work()
            || self.order.has_grouped()
            || self.progress.has_retirements()
            || self.has_too_much_departed()
    }

    #[inline]
    fn has_polling_work(&self) -> bool {
        self.deferred.retries() + self.order.unready() > 0
            || self.copies.has_on_stream()
            || self.requests.needs_polling()
    }

    #[inline(never)]
    fn do_rare_work(&mut self) -> bool {
        let mut busy = self.check_events() | self.reap_stream_copies();
        // An op that ends here may be what a fence, a close or a grant of credit waits for.
        let waiting = |state: &Self| {
            (state.deferred.retries(), state.requests.quarantined(), state.order.next_deadline())
        };
        let before = waiting(self);
        for _ in 0..self.deferred.retries() {
            busy |= self.drain();
            let op = match self.deferred.next_retry() {
                Some(Retry::Receive(op)) => {
                    self.receive(op);
                    op
                }
                Some(Retry::Verify(op)) => {
                    self.check_arrival(op);
                    op
                }
                Some(Retry::Unmap(op)) => {
                    self.unmap(op);
                    op
                }
                Some(Retry::Push(op, fetch)) => {
                    self.push(op, *fetch);
                    op
                }
                Some(Retry::Stream(key)) => {
                    self.advance_stream(key);
                    busy = true;
                    continue;
                }
                None => break,
            };
            if let Some(op) = self.requests.get(op) {
                self.check_revoked(op.conn);
            }
        }
        busy |= self.drain();
        if self.requests.needs_polling() {
            self.check_holds();
        }
        if self.order.has_grouped() {
            self.check_deadlines();
        }
        if self.has_too_much_departed() {
            self.drop_oldest_departed();
        }
        if self.progress.take_retirements() {
            self.conns.withdraw_freed(true);
        }
        busy || waiting(self) != before
    }

    /// Moves on the ops whose streams have caught up with them.
    fn check_events(&mut self) -> bool {
        let (mut any, mut misses) = (false, 0);
        for _ in 0..self.order.unready() {
            let Some(id) = self.order.next_unready() else { break };
            let Some(op) = self.requests.get_mut(id).filter(|op| !op.has_ended()) else { continue };
            let has_passed = op.span.event.as_ref().map_or(Ok(true), |event| event.has_passed());
            match has_passed.map(|passed| passed && !op.follows_others()) {
                Ok(true) => {
                    (op.span.event, any) = (None, true);
                    match (op.phase, op.role, op.conn) {
                        (Phase::Offered, ..) => self.announce_ready(id),
                        (Phase::Queued, Role::Put(_) | Role::Get(_), conn) => {
                            self.conns[conn].backlog.push_front(id)
                        }
                        _ => self.receive(id),
                    }
                }
                Ok(false) => {
                    self.order.await_ready(id);
                    misses += 1;
                    if misses == EVENTS_PER_ROUND {
                        break;
                    }
                }
                Err(error) => {
                    self.fail(id, error.into());
                    any = true;
                }
            }
        }
        any
    }

    /// Looks at the descriptors that are ready, and does the periodic chores.
    #[cold]
    fn attend(&mut self) {
        let ready = self.env.signal().lower();
        if self.acceptors.is_due(&ready) {
            self.admit_callers();
        }
        self.attend_network(&ready);
        for id in self.conns.live().to_vec() {
            let link = self.conns.get_mut(id).and_then(|conn| conn.link.get());
            if let Some(Err(broken)) = link.map(|link| link.service(&ready)) {
                self.deferred.lose(id, broken);
                self.drain();
            }
        }
        if self.progress.take_tick() {
            self.conns.withdraw_freed(false);
            self.note_abandoned();
            self.conns.for_each_live(|conn| conn.stalled_sends.log_if_stuck(conn.path.peer()));
        }
    }

    /// Prepares to sleep after a round that found nothing to do.
    pub fn rest(&mut self) -> Rest {
        let mut quiet = self.copies.check_idle() && !self.has_polling_work();
        let mut wants_tick = self.acceptors.wants_tick();
        quiet &= self.ucx.arm();
        wants_tick |= self.ucx.wants_tick();
        self.conns.for_each_live(|conn| {
            quiet &= conn.link.get().is_none_or(|link| link.arm())
                && !conn.link.needs_polling()
                && !conn.importer.is_closing();
            wants_tick |= !conn.exporter.exports().is_empty()
                || conn.awaits_last_chance()
                || conn.stalled_sends.awaits_log();
        });
        if !quiet {
            return Rest::Poll;
        }
        Rest::Sleep(
            [wants_tick.then(|| self.progress.next_tick()), self.order.next_deadline()]
                .into_iter()
                .flatten()
                .min(),
        )
    }

    /// Posts a stream group's op. A receive within this process may then queue its copy on the group's stream.
    pub fn committing<T>(&mut self, post: impl FnOnce(&mut Self) -> T) -> T {
        self.progress();
        self.order.set_committing(true);
        let result = post(self);
        self.drain();
        self.order.set_committing(false);
        result
    }
}
