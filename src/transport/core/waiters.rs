//! Those who wait for ops: handing them results, and waking them.

use std::task::Waker;

use super::op::{Outcome, Phase};
use super::{AfterUnlock, Collected, Op, OpId, Role, State};
use crate::Error;

impl State {
    #[inline]
    pub(super) fn wake(&mut self, id: OpId) {
        if self.awaited > 0 || !self.watchers.is_empty() {
            self.wake_sleepers(id);
        }
    }

    #[cold]
    fn wake_sleepers(&mut self, id: OpId) {
        if let Some(waker) = self.ops[id].waker.take() {
            self.awaited -= 1;
            self.after_unlock.wakers.push(waker);
            self.dirty = true;
        }
        self.wake_watchers();
    }

    #[inline]
    pub(super) fn wake_watchers(&mut self) {
        if !self.watchers.is_empty() {
            self.after_unlock.wakers.extend(self.watchers.drain(..));
            self.dirty = true;
        }
    }

    /// The result of a request's op, once there is one. The op is then gone, unless it is still held.
    #[inline]
    pub fn collect(&mut self, id: OpId) -> Option<Collected> {
        let op = &mut self.ops[id];
        match op.phase {
            Phase::Done => {
                let collected = op.error.take().map_or(Collected::Done(op.outcome), Collected::Failed);
                self.ops.remove(id);
                Some(collected)
            }
            _ if op.overdue => op.error.clone().map(Collected::Held),
            _ => None,
        }
    }

    /// As [`collect`](Self::collect), but leaves an op that has failed. It says whether the op succeeded.
    #[inline(always)]
    pub fn collect_success(&mut self, id: OpId, outcome: &mut Outcome) -> Option<bool> {
        let op = &self.ops[id];
        if op.phase != Phase::Done || op.error.is_some() {
            return (op.phase == Phase::Done || op.overdue).then_some(false);
        }
        *outcome = op.outcome;
        self.ops.remove_quickly(id, Op::owns_nothing);
        Some(true)
    }

    /// Its request is gone: the op keeps `buffer` until it is done. A receive is cancelled, and gives back what
    /// it has taken.
    pub fn detach(&mut self, id: OpId, buffer: Box<dyn Send>) {
        self.set_waker(id, None);
        let op = &mut self.ops[id];
        (op.orphan, op.rare().keep) = (true, Some(buffer));
        match op.role {
            _ if op.has_taken() => self.give_back(id),
            _ if op.phase == Phase::Done => self.free(id),
            _ if op.latch_hold().is_some() => {}
            Role::Recv | Role::Claim | Role::Accept => self.cancel(id),
            Role::Read { .. } | Role::Region => self.fail(id, Error::Cancelled),
            _ => {}
        }
    }

    pub fn set_waker(&mut self, id: OpId, waker: Option<&Waker>) {
        let slot = &mut self.ops[id].waker;
        if !matches!((&*slot, waker), (Some(old), Some(new)) if old.will_wake(new)) {
            self.awaited = self.awaited + usize::from(waker.is_some()) - usize::from(slot.is_some());
            self.after_unlock
                .trash
                .extend(std::mem::replace(slot, waker.cloned()).map(|old| Box::new(old) as _));
            self.dirty = true;
        }
    }

    /// Has the next completion or message wake `waker`, or with `on` false no longer.
    pub fn watch(&mut self, waker: &Waker, on: bool) {
        self.watchers.retain(|known| !known.will_wake(waker));
        self.watchers.extend(on.then(|| waker.clone()));
        self.dirty = true;
    }

    /// A stream now waits for some of the ordered ops.
    pub fn note_waiting_stream(&mut self) {
        (self.stream_waits, self.dirty) = (!self.ordered.is_empty(), true);
    }

    /// Whether a task, a thread or a stream waits for this worker without polling it.
    pub fn is_wanted(&self) -> bool {
        self.awaited > 0 || self.stream_waits || !self.watchers.is_empty() || self.shut_down
    }

    pub fn take_after_unlock(&mut self) -> AfterUnlock {
        self.dirty = false;
        std::mem::take(&mut self.after_unlock)
    }
}
