//! Having peers unmap our memory, and telling them when we have unmapped theirs.

use std::sync::Weak;

use super::Connections;
use crate::cuda_ipc::Exports;
use crate::memory::Span;
use crate::transport::core::state::keys::ConnId;
use crate::transport::protocol::frame::{Release, Released};

impl Connections {
    /// Tells the peer which of its allocations we have unmapped.
    pub fn report_unmapped(&mut self, id: ConnId) {
        for export in self[id].importer.imports().take_closed() {
            self.send(id, Released { export });
        }
    }

    /// Asks every peer to unmap the allocations that were freed. It looks at every export.
    pub fn withdraw_freed(&mut self) {
        self.withdraw(Exports::withdraw_freed);
    }

    /// The same for these allocations of gpulane's own.
    pub fn withdraw_retired(&mut self, ids: &[u64]) {
        self.withdraw(|exports| exports.withdraw_retired(ids));
    }

    /// Asks every peer to unmap this memory, and says whether any still has it mapped.
    pub fn withdraw_under(&mut self, span: &Span) -> bool {
        self.withdraw(|exports| exports.withdraw_under(span));
        self.lingering.iter().filter_map(Weak::upgrade).any(|exports| exports.covers(span))
            || self.live.iter().any(|&id| self.conns[id].exporter.exports().covers(span))
    }

    fn withdraw(&mut self, pick: impl Fn(&mut Exports) -> Vec<u64>) {
        for index in 0..self.live.len() {
            let id = self.live[index];
            pick(self[id].exporter.exports())
                .into_iter()
                .for_each(|export| self.send(id, Release { export }));
        }
    }
}
