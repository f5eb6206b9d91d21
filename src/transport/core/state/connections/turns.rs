//! Polling many connections: the few that were active last in every round, and the others in turn.

use crate::transport::core::state::keys::ConnId;

#[derive(Default)]
pub(super) struct Turns {
    /// The latest comes first.
    active: [ConnId; 8],
    /// The place among the live connections of the one whose turn was last.
    place: usize,
}

impl Turns {
    /// Up to this many connections, every round looks at all.
    pub const FEW: usize = 12;

    #[inline]
    pub fn note_active(&mut self, id: ConnId) {
        if self.active[0] != id {
            let place = self.active.iter().position(|&other| other == id).unwrap_or(self.active.len() - 1);
            self.active.copy_within(..place, 1);
            self.active[0] = id;
        }
    }

    pub fn active(&self) -> impl Iterator<Item = ConnId> + use<> {
        self.active.into_iter()
    }

    pub fn next(&mut self, live: &[ConnId]) -> Option<ConnId> {
        self.place = if self.place + 1 < live.len() { self.place + 1 } else { 0 };
        live.get(self.place).copied()
    }
}
