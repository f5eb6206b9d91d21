//! Polling many connections: the few that were active last in every round, and the others in turn.

use super::Connections;
use crate::transport::core::state::keys::ConnId;

/// Up to this many connections, every round looks at all.
const FEW: usize = 12;
const ACTIVE: usize = 8;

#[derive(Default)]
pub(super) struct Turns {
    /// The latest comes first. Some may be null, or have ended.
    active: [ConnId; ACTIVE],
    /// The place among the live connections of the one whose turn it is.
    next: usize,
}

impl Connections {
    #[inline(always)]
    pub fn are_many(&self) -> bool {
        self.live.len() > FEW
    }

    /// Notes that a connection has read or written frames, or has work.
    #[inline(always)]
    pub fn note_active(&mut self, id: ConnId) {
        if self.are_many() && self.turns.active[0] != id {
            let active = &mut self.turns.active;
            let place = active.iter().position(|&other| other == id).unwrap_or(ACTIVE - 1);
            active.copy_within(..place, 1);
            active[0] = id;
        }
    }

    pub fn active(&self) -> [ConnId; ACTIVE] {
        self.turns.active
    }

    pub fn next_in_turn(&mut self) -> Option<ConnId> {
        if self.turns.next >= self.live.len() {
            self.turns.next = 0;
        }
        self.live.get(self.turns.next).copied()
    }

    pub fn pass_turn(&mut self) {
        self.turns.next += 1;
    }
}
