//! Exporting memory to a connection's peer, and reaching what it exports.

use super::State;
use super::state::{ConnId, Op, OpId, Retry, Role, TestCopy};
use crate::cuda::Device;
use crate::memory::Description;

impl State {
    /// Has every peer close its mappings of this memory.
    pub fn post_unmap(&mut self, memory: Description) -> OpId {
        let id = self.add(Op::new(Role::Unmap, memory));
        self.unmap(id);
        id
    }

    pub(super) fn unmap(&mut self, id: OpId) {
        let Some(op) = self.requests.running(id) else { return };
        if self.conns.withdraw_under(&op.span) {
            self.deferred.retry(Retry::Unmap(id))
        } else {
            self.succeed(id)
        }
    }

    /// The test copies that a transfer of this GPU's memory on this connection would make first.
    pub fn first_test_copies(&mut self, conn: ConnId, device: &'static Device) -> Vec<TestCopy> {
        self.conns[conn]
            .importer
            .first_test_copies(device, self.env.info().machine.visible().get(device.ordinal))
    }
}
