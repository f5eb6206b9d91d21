//! The ops that wait for the work on a CUDA stream, and the ops that a stream waits for.

use std::collections::VecDeque;
use std::time::Instant;

use super::clock;
use super::keys::OpId;

#[derive(Default)]
pub struct StreamOrder {
    /// Ops that may not touch their memory yet. Progress polls their events in turn.
    unready: VecDeque<OpId>,
    /// The ops of stream groups, with their deadlines.
    grouped: VecDeque<(Instant, OpId)>,
    next_deadline: Option<Instant>,
    /// Whether a stream may be waiting for one of those.
    has_waiting_stream: bool,
    /// Set while a stream group is posted, which is the only time that its stream is known to be alive.
    is_committing: bool,
}

impl StreamOrder {
    /// Has progress poll this op until it is ready.
    pub fn await_ready(&mut self, op: OpId) {
        self.unready.push_back(op);
    }

    /// Takes the op that was polled longest ago.
    pub fn next_unready(&mut self) -> Option<OpId> {
        self.unready.pop_front()
    }

    #[inline]
    pub fn unready(&self) -> usize {
        self.unready.len()
    }

    pub fn add_grouped(&mut self, op: OpId, deadline: Instant) {
        self.grouped.push_back((deadline, op));
        self.next_deadline = Some(self.next_deadline.map_or(deadline, |next| next.min(deadline)));
    }

    /// Every op of a stream group that is not done, and some that are.
    pub fn grouped(&self) -> impl Iterator<Item = OpId> {
        self.grouped.iter().map(|&(_, op)| op)
    }

    #[inline]
    pub fn has_grouped(&self) -> bool {
        !self.grouped.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// Forgets the grouped ops that are done, and returns those whose deadline has passed.
    pub fn late(&mut self, is_done: impl Fn(OpId) -> bool) -> Vec<OpId> {
        while self.grouped.front().is_some_and(|&(_, op)| is_done(op)) {
            self.grouped.pop_front();
        }
        let (now, mut late) = (clock::now(), Vec::new());
        if self.next_deadline.is_some_and(|next| next <= now) {
            self.grouped.retain(|&(_, op)| !is_done(op));
            self.next_deadline = self.grouped.iter().map(|&(due, _)| due).filter(|&due| due > now).min();
            late.extend(self.grouped.iter().filter(|&&(due, _)| due <= now).map(|&(_, op)| op));
        }
        if self.grouped.is_empty() {
            (self.next_deadline, self.has_waiting_stream) = (None, false);
        }
        late
    }

    pub fn note_waiting_stream(&mut self) {
        self.has_waiting_stream = self.has_grouped();
    }

    pub fn has_waiting_stream(&self) -> bool {
        self.has_waiting_stream
    }

    pub fn set_committing(&mut self, is_committing: bool) {
        self.is_committing = is_committing;
    }

    #[inline]
    pub fn is_committing(&self) -> bool {
        self.is_committing
    }
}
