//! Those who wait for ops: handing them results, and waking them.

use std::sync::Arc;
use std::task::Waker;

use super::State;
use super::state::{AfterUnlock, Collected, OpId, Outcome, Phase, Role};
use crate::Error;

impl State {
    /// See [`Requests::collect`].
    #[inline]
    pub fn collect(&mut self, id: OpId) -> Option<Collected> {
        self.requests.collect(id)
    }

    /// See [`Requests::collect_success`].
    #[inline(always)]
    pub fn collect_success(&mut self, id: OpId, outcome: &mut Outcome) -> Option<bool> {
        self.requests.collect_success(id, outcome)
    }

    /// Whether an op of this scope or stream group may still touch its buffer.
    pub fn is_in_use<G>(&self, group: &Arc<G>) -> bool {
        self.requests.any_in_use(|op| op.belongs_to(group))
    }

    /// Its request is gone: the op keeps `buffer` until it is done. A receive is cancelled, and gives back what
    /// it has taken.
    pub fn detach(&mut self, id: OpId, buffer: Box<dyn Send>) {
        self.set_waker(id, None);
        let op = &mut self.requests[id];
        (op.orphan, op.rare().keep) = (true, Some(buffer));
        match op.role {
            _ if op.has_taken() => self.give_back(id),
            _ if op.phase == Phase::Done => self.free(id),
            _ if op.latch_hold().is_some() => {}
            Role::Recv | Role::Claim | Role::Accept => self.cancel(id),
            Role::Read { .. } | Role::Region => self.give_up(id, Error::Cancelled),
            _ => {}
        }
    }

    pub fn set_waker(&mut self, id: OpId, waker: Option<&Waker>) {
        self.waiters.set_waker(&mut self.requests[id].waker, waker);
    }

    /// Has the next completion or message wake `waker`, or with `on` false no longer.
    pub fn watch(&mut self, waker: &Waker, on: bool) {
        self.waiters.watch(waker, on);
    }

    /// A stream now waits for some of the ordered ops.
    pub fn note_waiting_stream(&mut self) {
        self.order.note_waiting_stream();
        self.waiters.mark_dirty();
    }

    /// Whether a task, a thread or a stream waits for this worker without polling it.
    pub fn is_wanted(&self) -> bool {
        self.waiters.any() || self.order.has_waiting_stream() || self.progress.is_shut_down()
    }

    /// Whether the unlock has more to do than release the lock.
    #[inline]
    pub fn needs_slow_unlock(&self) -> bool {
        self.waiters.needs_slow_unlock()
    }

    /// Notes whether the progress thread sleeps until the next frame, and returns the earlier value.
    pub fn set_armed(&mut self, armed: bool) -> bool {
        self.waiters.set_armed(armed)
    }

    pub fn take_after_unlock(&mut self) -> AfterUnlock {
        self.waiters.take_after_unlock()
    }
}
