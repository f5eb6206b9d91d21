//! The calls that open, inspect and close connections, and that end the worker.

use std::sync::Arc;

use crate::transport::core::state::{Conn, ConnId, Counters, OpId, Origin, Role, State};
use crate::transport::core::transfer::keeper;
use crate::transport::core::{connect, followup, leaving, peer_events, teardown};
use crate::transport::lanes::ucx::{Call, ControlSocket, UcxStarter};
use crate::transport::lanes::{Hello, Link, RevocationEpoch};
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::WorkerId;
use crate::transport::protocol::frame::{Close, Farewell};
use crate::{Error, Result};

impl State {
    /// See [`connect::add`].
    pub fn add_conn(
        &mut self,
        link: Box<dyn Link>,
        path: Arc<Path>,
        pair_index: u64,
        origin: Origin,
    ) -> ConnId {
        connect::add(self, link, path, pair_index, origin)
    }

    /// See [`connect::admit`].
    pub fn admit(&mut self, hello: Hello, link: Box<dyn Link>, carrier: Carrier) -> bool {
        connect::admit(self, hello, link, carrier)
    }

    pub fn ucx_starter(&self) -> Arc<UcxStarter> {
        self.ucx.starter()
    }

    /// Has progress poll UCX, after a call on it that was made without the lock.
    pub fn activate_ucx(&mut self) {
        self.ucx.activate();
    }

    pub fn answer(&mut self, control: ControlSocket, call: Call) {
        connect::answer(self, control, call);
    }

    /// Posts an `accept` on the listener with this token.
    pub fn post_accept(&mut self, token: u64) -> OpId {
        connect::post_accept(self, token)
    }

    pub fn post_peer_event(&mut self) -> OpId {
        peer_events::post(self)
    }

    pub fn close_accept_queue(&mut self, token: u64) {
        connect::close_accept_queue(self, token);
    }

    /// See [`connect::add_handle`].
    pub fn add_handle(&mut self, conn: ConnId, counted: bool) -> Option<Arc<Path>> {
        connect::add_handle(self, conn, counted)
    }

    pub fn drop_handle(&mut self, conn: ConnId) {
        connect::drop_handle(self, conn);
    }

    /// See [`leaving::post_close`].
    pub fn post_close(&mut self, conn: ConnId) -> Result<Option<OpId>> {
        leaving::post_close(self, conn)
    }

    /// See [`teardown::abort`].
    pub fn abort(&mut self, conn: ConnId) {
        teardown::abort(self, conn);
    }

    /// Lets processes of this user and host connect, on any lane.
    pub fn listen_on_unix(&mut self) -> Result<()> {
        self.acceptors.listen(self.env.id(), self.env.config(), self.env.signal())
    }

    /// The pair index of the next endpoint to this address. Two workers' first endpoints to each other pair up, and so on.
    pub fn next_pair_index(&mut self, peer: WorkerId) -> u64 {
        self.conns.next_pair_index(peer)
    }

    /// Connecting failed, so a retry is still the same endpoint.
    pub fn return_pair_index(&mut self, peer: WorkerId, pair_index: u64) {
        self.conns.return_pair_index(peer, pair_index);
    }

    pub fn open_accept_queue(&mut self, token: u64) {
        self.acceptors.open_queue(token);
    }

    pub fn counters(&self, id: ConnId) -> Counters {
        self.conns.counters(id)
    }

    pub fn fallback(&self, id: ConnId) -> Option<String> {
        self.conns.fallback(id)
    }

    /// Why the connection has ended, if it has or if the peer's endpoint has gone.
    pub fn conn_error(&self, id: ConnId) -> Option<Error> {
        let conn = &self.conns[id];
        conn.ended().cloned().or_else(|| conn.departure.peer_is_done.then_some(Error::Closed))
    }

    /// Fails if nobody is left to read what this endpoint writes.
    pub fn check_read(&self, id: ConnId) -> Result<()> {
        if self.conns[id].departure.peer_is_done { Err(Error::Closed) } else { Ok(()) }
    }

    pub fn epoch(&self, id: ConnId) -> Option<RevocationEpoch> {
        self.conns[id].epoch().cloned()
    }

    /// Whether frames or small messages still wait for room on a link, or a peer for the answer to an atomic. One of our
    /// kernels may have seen that atomic, as a signal, and our user may have finished on the strength of it.
    pub fn has_unsent(&self) -> bool {
        let is_notification =
            |id: OpId| self.requests.get(id).is_some_and(|op| op.is_notification() && !op.has_ended());
        let unsent = |conn: &Conn| conn.link.is_full() || conn.stalled_sends.ops().any(is_notification);
        self.conns.live().iter().any(|&id| unsent(&self.conns[id]))
            || self.requests.iter().any(|op| matches!(op.role, Role::Serve(_)) && !op.has_ended())
    }

    /// The user has dropped everything. What is left waits for GPUs and peers to let go of buffers.
    pub fn shut_down(&mut self) {
        self.progress.shut_down();
        self.waiters.mark_dirty();
        self.acceptors.stop_listening();

        while let Some(&id) = self.conns.live().last() {
            let writing = self
                .requests
                .iter()
                .any(|op| op.conn == id && !op.has_ended() && matches!(op.role, Role::Send { .. }));
            self.conns[id].closing = true;
            self.conns.send(
                id,
                if writing {
                    Close { farewell: Farewell::Aborted as u8 }
                } else {
                    leaving::farewell(self, id)
                },
            );
            teardown::end(self, id, Error::Closed);
            followup::drain(self);
        }
        self.completion().fail_all(|_| true, &Error::Closed);
        keeper::forget_all(&mut self.transfer());
    }

    /// Whether it can be dropped.
    pub fn is_finished(&self) -> bool {
        self.progress.is_shut_down() && !self.requests.any_in_use(|_| true) && !self.ucx.is_active()
    }
}
