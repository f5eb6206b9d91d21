//! The calls that make progress, wait for an op, and give one up.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use crate::Error;
use crate::memory::{Lender, RegionHold};
use crate::transport::core::progress::{Rest, Sweep};
use crate::transport::core::state::{
    AfterUnlock, Collected, Finished, Op, OpId, Outcome, Phase, Role, State, Task, TaskResult, unwire,
};
use crate::transport::core::{cancel, connect, copy_done, followup, progress};

impl State {
    /// See [`progress::round`].
    #[inline]
    pub fn round(&mut self, return_early: bool) -> bool {
        progress::round(self, return_early, Sweep::All)
    }

    /// The same for a caller that makes one round after another. Among many connections, the idle ones take turns.
    #[inline]
    pub fn short_round(&mut self, return_early: bool) -> bool {
        progress::round(self, return_early, Sweep::Some)
    }

    /// The same for a caller that may or may not be polling in a loop.
    #[inline]
    pub fn test_round(&mut self) -> bool {
        if !self.conns.are_many() {
            return self.round(false);
        }
        let busy = if self.progress.was_just_tested() { self.short_round(false) } else { self.round(false) };
        self.progress.note_test();
        busy
    }

    /// See [`progress::rest`].
    pub fn rest(&mut self) -> Rest {
        progress::rest(self)
    }

    /// See [`cancel::cancel`].
    pub fn cancel(&mut self, id: OpId) {
        cancel::cancel(self, id);
        followup::drain(self);
    }

    /// See [`cancel::time_out`].
    pub fn time_out(&mut self, id: OpId) -> bool {
        cancel::time_out(self, id)
    }

    /// See [`cancel::stop_waiting`].
    pub fn stop_waiting(&mut self, id: OpId) -> Option<Collected> {
        cancel::stop_waiting(self, id)
    }

    /// See [`cancel::is_reclaiming`].
    pub fn is_reclaiming(&self, id: OpId) -> bool {
        cancel::is_reclaiming(self, id)
    }

    /// See [`cancel::detach`].
    pub fn detach(&mut self, id: OpId, buffer: Box<dyn Send>) {
        cancel::detach(self, id, buffer);
    }

    /// Cancels the ops of a scope or a stream group. With `spares`, it leaves the dropped receives that are still taking
    /// their data, and says whether there are any.
    pub fn recall<G>(&mut self, group: &Arc<G>, spares: bool) -> bool {
        let is_spared = |op: &Op| spares && op.orphan && op.has_taken();
        let any = self.members(group).any(|(_, op)| is_spared(op));
        for id in Vec::from_iter(self.members(group).filter(|(_, op)| !is_spared(op)).map(|(id, _)| id)) {
            cancel::give_up(self, id, Error::Cancelled);
            followup::drain(self);
        }
        any
    }

    /// The ops of a scope or a stream group.
    fn members<G>(&self, group: &Arc<G>) -> impl Iterator<Item = (OpId, &Op)> {
        let candidates = self.requests.loans_of(group).iter().copied().chain(self.order.grouped());
        candidates.filter_map(|id| Some((id, self.requests.get(id).filter(|op| op.belongs_to(group))?)))
    }

    /// See [`Borrower::wind_down`](crate::memory::Borrower::wind_down).
    pub fn wind_down(&mut self, region: &Lender, hold: &RegionHold) {
        for id in self.requests.select(|op| op.lender().is_some_and(|lender| lender.covers(region))) {
            if self.requests.get(id).is_some_and(|op| matches!(op.role, Role::Recv | Role::Read { .. })) {
                self.cancel(id);
            }
            match self.requests.get_mut(id) {
                Some(op) if op.phase() == Phase::Done => op.forget_memory(),
                Some(op) => op.rare().region_holds.push(hold.clone()),
                None => {}
            }
        }
    }

    /// See `Requests::collect`.
    #[inline]
    pub fn collect(&mut self, id: OpId) -> Option<Collected> {
        self.requests.collect(id)
    }

    /// See `Requests::has_result`.
    pub fn has_result(&self, id: OpId) -> bool {
        self.requests.has_result(id)
    }

    /// The output of an op that was collected with this outcome, if it has one.
    pub fn take_output<T: Any>(&mut self, outcome: &Outcome) -> Option<T> {
        // Zero would unwire to the worker's first op.
        (outcome.value != 0).then(|| self.requests.take_output(unwire(outcome.value)))?
    }

    /// See `Requests::collect_success`.
    #[inline(always)]
    pub fn collect_success(&mut self, id: OpId, outcome: &mut Outcome) -> Option<bool> {
        self.requests.collect_success(id, outcome)
    }

    /// As [`collect`](Self::collect), for a result that may go unseen. An op that has taken something stays, so that
    /// [`detach`](Self::detach) can give that back.
    pub fn collect_unless_taken(&mut self, id: OpId) -> Option<Collected> {
        if self.requests[id].has_taken() { None } else { self.collect_released(id) }
    }

    /// As [`collect`](Self::collect), but an op that has failed has no result while something can touch its buffer.
    #[inline]
    pub fn collect_released(&mut self, id: OpId) -> Option<Collected> {
        if self.requests[id].phase() == Phase::Done { self.collect(id) } else { None }
    }

    /// Whether no op of a scope or stream group that was recalled can touch its buffer any more. If so, it is forgotten.
    pub fn end_recall<G>(&mut self, group: &Arc<G>) -> bool {
        let is_over = self.members(group).all(|(_, op)| op.phase() == Phase::Done);
        if is_over {
            self.requests.forget_loans(group);
        }
        is_over
    }

    pub fn set_waker(&mut self, id: OpId, waker: Option<&Waker>) {
        self.waiters.set_waker(&mut self.requests[id].waker, waker);
    }

    /// Has the next completion or message wake `waker`, or with `on` false no longer.
    pub fn watch(&mut self, waker: &Waker, on: bool) {
        self.waiters.watch(waker, on);
    }

    /// Whether a task, a thread or a stream waits for this worker without polling it.
    pub fn is_wanted(&self) -> bool {
        self.waiters.any() || self.order.has_waiting_stream() || self.progress.is_shut_down()
    }

    /// Whether there is work that must run without the lock.
    #[inline(always)]
    pub fn has_tasks(&self) -> bool {
        self.blocking.has_tasks()
    }

    /// The tasks that can run now. The caller runs them in order, and passes each result to
    /// [`finish_task`](Self::finish_task).
    pub fn take_tasks(&mut self) -> (Option<Task>, Vec<Task>) {
        for job in self.blocking.take_failed(|op| self.requests[op].error.is_some()) {
            copy_done::handle(self, job, Err(Error::Aborted));
            self.commit();
        }
        (self.blocking.take_short(), self.blocking.take())
    }

    pub fn finish_task(&mut self, finished: Finished) {
        match self.blocking.finish(finished) {
            TaskResult::Copied(job, result) => copy_done::handle(self, job, result),
            TaskResult::Tested(conn, subject, result) => {
                if let Some(conn) = self.conns.get_mut(conn) {
                    conn.importer.record(subject, result);
                }
            }
            TaskResult::Answered(caller) => connect::admit_answered(self, caller),
        }
        self.commit();
    }

    /// Whether the unlock has more to do than [`wake_peers`](Self::wake_peers).
    #[inline]
    pub fn needs_slow_unlock(&self) -> bool {
        self.waiters.needs_slow_unlock() | self.has_tasks() | self.deferred.has_followups()
    }

    /// Notes whether the progress thread sleeps until the next frame, and returns the earlier value.
    pub fn set_armed(&mut self, armed: bool) -> bool {
        self.waiters.set_armed(armed)
    }

    pub fn take_after_unlock(&mut self) -> AfterUnlock {
        self.waiters.take_after_unlock()
    }

    /// Finishes what the calls under this lock have left to do, and wakes the peers that were written to.
    #[inline]
    pub fn commit(&mut self) {
        followup::drain(self);
        self.wake_peers();
    }

    #[inline]
    pub fn wake_peers(&mut self) {
        self.conns.commit();
    }
}
