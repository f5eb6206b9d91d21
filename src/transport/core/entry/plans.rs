//! The calls by which a plan maps and pins a peer's regions, and talks to the peer's plan.

use std::sync::Arc;
use std::task::Poll;

use crate::cuda::{Device, is_mps_client};
use crate::memory::Span;
use crate::transport::core::state::{ConnId, OpId, PinNews, Rights, Role, State};
use crate::transport::core::transfer::rma_direct;
use crate::transport::path::Carrier;
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::{Channel, Pin, Status, Unpin};
use crate::{Error, Result, process};

impl State {
    /// A peer's GPU region as the kernels of `ours` reach it, if they can. It is valid only once a pin is granted.
    pub fn map_for_kernels(
        &mut self,
        conn: ConnId,
        region: u64,
        ours: &'static Device,
    ) -> Poll<Result<Option<(Span, Rights)>>> {
        if let Err(error) = self.conns[conn].check_open() {
            return Poll::Ready(Err(error));
        }
        rma_direct::map_for_kernels(&mut self.transfer(), conn, region, ours).map(Ok)
    }

    /// Notes that a plan's data goes through the host. In strict mode that is an error, where it is a fallback.
    pub fn note_unmapped(&mut self, id: ConnId, ours: &'static Device) -> Result<()> {
        let conn = &mut self.conns[id];
        let theirs = conn.path.peer().gpu().map(|gpu| gpu.sys_device());
        let why = theirs.and_then(|theirs| conn.importer.reach(ours, theirs).err());
        self.conns.note_staging(id, why.unwrap_or(Why::NotExportable), self.env.config())
    }

    /// Asks for a pin on a region that is mapped. [`unpin`](Self::unpin) must follow, whatever the answer.
    pub fn pin(&mut self, id: ConnId, region: u64) -> (u64, Arc<PinNews>) {
        let (conn, pin, news) = (&mut self.conns[id], process::serial(), Arc::<PinNews>::default());
        conn.pins.ours.insert(pin, (region, news.clone()));
        conn.publish_pins();
        conn.ended().into_iter().for_each(|_| conn.pins.revoke(None));
        self.conns.send(id, Pin { pin, region });
        (pin, news)
    }

    pub fn unpin(&mut self, id: ConnId, pin: u64) {
        self.conns[id].pins.ours.remove(&pin);
        self.conns[id].publish_pins();
        self.conns.send(id, Unpin { pin });
    }

    /// Tells the peers that have pinned one of our regions that our user is about to wait for it.
    pub fn await_pins(&self, region: u64) {
        let Some((op, _)) = self.regions.get(region) else { return };
        let live = self.conns.live().iter().map(|&id| &self.conns[id]);
        let pinning = live.filter(|conn| conn.pins.theirs.values().any(|hold| hold.op() == op));
        pinning
            .filter_map(|conn| conn.epoch())
            .chain(self.requests.pinned_by(op))
            .for_each(|epoch| epoch.await_pins());
    }

    /// Why the connection has ended, if it has. Unlike [`conn_error`](Self::conn_error), a peer that has only dropped its
    /// endpoint does not count, since it still serves its regions.
    pub fn conn_end(&self, id: ConnId) -> Option<Error> {
        self.conns[id].ended().cloned()
    }

    /// Whether a connected process takes turns with this one on the worker's GPU.
    pub fn is_time_sliced(&self) -> bool {
        let ours = self.env.info().gpu.map(|gpu| gpu.uuid());
        let mut neighbours = self.conns.live().iter().map(|&id| &self.conns[id].path);
        !is_mps_client()
            && neighbours
                .any(|path| path.carrier == Carrier::Socket && path.peer_gpu().map(|gpu| gpu.uuid()) == ours)
    }

    /// Says which side does the copies on a GPU that both use.
    pub fn appoint_copy_leader(&self, id: ConnId, is_ours: bool) {
        self.conns[id].copy_leader.appoint(is_ours);
    }

    /// Lets messages with this tag in on the plan channel.
    pub fn open_port(&mut self, port: u64) {
        self.inbox.ports.insert(port);
    }

    /// Drops those that are waiting, and any that come later. They would take up the receive window for ever.
    pub fn close_port(&mut self, port: u64) {
        self.inbox.ports.remove(&port);
        while let Some(message) = self.inbox.matcher_mut(Channel::Plan).message_for(port.into(), None) {
            self.completion().discard(message, Status::Closed);
        }
    }

    /// Claims the next message with this tag on the plan channel.
    pub fn post_plan_claim(&mut self, conn: ConnId, tag: u64) -> OpId {
        let id = self.requests.create_bare(Role::Claim(Channel::Plan));
        self.match_recv(id, tag.into(), Some(conn))
    }
}
