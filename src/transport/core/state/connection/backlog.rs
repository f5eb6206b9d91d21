//! The ops of a connection that wait their turn, in the order that they were posted.

use std::collections::VecDeque;

use crate::transport::core::state::keys::OpId;

/// Each op has a *place*, by which it is found without a search. It keeps that if it is taken and put back.
#[derive(Default)]
pub struct Backlog {
    ops: VecDeque<OpId>,
    first_place: u64,
}

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    pub fn len(&self) -> usize {
        self.ops.len()
    }

    /// Returns its place.
    pub fn push_back(&mut self, op: OpId) -> u64 {
        self.ops.push_back(op);
        self.first_place.wrapping_add(self.ops.len() as u64 - 1)
    }

    pub fn push_front(&mut self, op: OpId) {
        self.ops.push_front(op);
        self.first_place = self.first_place.wrapping_sub(1);
    }

    pub fn pop_front(&mut self) -> Option<OpId> {
        self.ops.pop_front().inspect(|_| self.first_place = self.first_place.wrapping_add(1))
    }

    pub fn entry(&mut self, place: u64) -> Option<&mut OpId> {
        self.ops.get_mut(place.wrapping_sub(self.first_place) as usize)
    }
}
