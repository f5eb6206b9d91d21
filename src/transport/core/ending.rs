//! How connections begin and end.

use std::sync::Arc;

use slotmap::Key;

use super::State;
use super::state::{Conn, ConnId, Followup, MAX_UNACCEPTED, Op, OpId, Origin, Phase, Role};
use crate::transport::lanes::{Broken, Hello, Link};
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::WorkerId;
use crate::transport::protocol::frame::{Close, Farewell};
use crate::transport::refusals;
use crate::{Error, Result};

impl State {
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

    pub fn add_conn(
        &mut self,
        link: Box<dyn Link>,
        path: Arc<Path>,
        pair_index: u64,
        origin: Origin,
    ) -> ConnId {
        tracing::debug!(peer = %path.peer(), lane = %path.lane(), ?origin, "connected");
        let id = self.conns.insert(Conn::new(link, path, pair_index, origin, self.env.config()));

        self.join_pair(id);
        self.service_conn(id);
        id
    }

    /// Takes a caller's connection. If it cannot, the link is dropped, which the caller sees.
    pub fn admit(
        &mut self,
        Hello { address, pair_index, token }: Hello,
        link: Box<dyn Link>,
        carrier: Carrier,
    ) -> bool {
        let has_room = self.acceptors.has_room(token);
        if self.progress.is_shut_down() || (token != 0 && has_room != Some(true)) {
            if has_room.is_some() {
                refusals::log(address, format_args!("{MAX_UNACCEPTED} callers already wait for `accept`"));
            }
            return false;
        }
        let path = Arc::new(Path::new(self.env.info(), address, carrier));
        let id = match token {
            0 => self.add_conn(link, path, pair_index, Origin::Incoming),
            // It pairs with nothing, not even with its other end if a worker has called its own listener.
            _ => self.add_conn(link, path, crate::process::random() | 1 << 63, Origin::Accepted),
        };
        if token != 0 {
            self.acceptors.add_connection(token, id);
            self.hand_over(token);
            self.waiters.wake_watchers();
        } else if let Some(conn) = self.conns.get(id)
            && self.conns.iter().any(|paired| paired.aborted && paired.closing && paired.is_paired_with(conn))
        {
            self.cut(id);
        }
        true
    }

    pub(super) fn admit_callers(&mut self) {
        for (hello, link) in self.acceptors.take_links(self.env.signal(), self.env.config().connect_timeout) {
            self.admit(hello, link, Carrier::Socket);
        }
    }

    pub fn open_accept_queue(&mut self, token: u64) {
        self.acceptors.open_queue(token);
    }

    pub fn close_accept_queue(&mut self, token: u64) {
        let (waiting, arrived) = self.acceptors.close_queue(token);
        waiting.into_iter().for_each(|op| self.fail(op, Error::Closed));
        arrived.into_iter().for_each(|conn| self.drop_handle(conn));
    }

    pub fn post_accept(&mut self, token: u64) -> OpId {
        let id = self.add(Op::bare(Role::Accept));
        self.acceptors.add_request(token, id, |op| self.requests.is_running(op));
        self.hand_over(token);
        id
    }

    /// Puts back a connection whose `accept` was dropped unseen.
    pub(super) fn unaccept(&mut self, token: u64, conn: ConnId) {
        if !self.acceptors.return_connection(token, conn) {
            self.drop_handle(conn);
        }
        self.hand_over(token);
    }

    fn hand_over(&mut self, token: u64) {
        while let Some((id, conn)) = self.acceptors.next_match(token, |op| self.requests.is_running(op)) {
            (self.requests[id].outcome.conn, self.requests[id].outcome.tag) = (conn, token);
            self.succeed(id);
        }
    }

    /// The path of a connection that an endpoint is about to stand for. With `counted`, it is already among its handles.
    pub fn add_handle(&mut self, id: ConnId, counted: bool) -> Option<Arc<Path>> {
        let conn = self.conns.get_mut(id)?;
        conn.handles += usize::from(!counted);
        if counted {
            self.unshelve(id)
        } else {
            self.note_reply_endpoint(id)
        }
        Some(self.conns[id].path.clone())
    }

    pub fn drop_handle(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        conn.handles -= 1;
        if conn.ended().is_some() {
            self.deferred.follow_up(Followup::FreeConnection(id));
        } else if conn.handles == 0 {
            conn.draining |= conn.origin != Origin::Incoming && !conn.closing;
            self.service_conn(id);
        }
    }

    /// Ends the connection now, and the paired connection, on which the peer's own endpoint waits.
    pub fn abort(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get_mut(id) else { return };
        conn.aborted = true;
        self.cut(id);
        if let Some(paired) = self.conns.live_paired(id) {
            self.deferred.follow_up(Followup::Cut(paired));
        }
    }

    pub(super) fn cut(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.ended().is_none()) {
            conn.closing = true;
            self.conns.send(id, Close { farewell: Farewell::Aborted as u8 });
            self.end(id, Error::Closed);
        }
    }

    pub(super) fn on_close(&mut self, id: ConnId, farewell: Farewell) {
        if farewell != Farewell::Aborted {
            self.on_farewell(id, farewell);
        } else {
            self.conns[id].aborted = true;
            self.end_broken(id, Broken::Lost("it aborted the connection".into()));
        }
    }

    pub(super) fn end_broken(&mut self, id: ConnId, broken: Broken) {
        let Some(peer) = self.conns.get(id).map(|conn| conn.path.peer()) else { return };
        let error = match broken {
            Broken::Lost(reason) => Error::PeerLost { peer: peer.to_string(), reason },
            Broken::Violation(reason) => Error::Protocol { peer: peer.to_string(), reason },
            Broken::Rejected(rejection) => rejection.error(peer),
        };
        self.end(id, error);
    }

    pub(super) fn end(&mut self, id: ConnId, error: Error) {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.ended().is_none()) else { return };
        tracing::debug!(peer = %conn.path.peer(), %error, "a connection ended");

        self.conns.end(id, error);
        self.detach_regions(id);
        self.deferred.follow_up(Followup::FailRequests(id));
    }

    /// The second step of [`end`](Self::end).
    pub(super) fn fail_requests(&mut self, id: ConnId) {
        let Some(error) = self.conns[id].ended().cloned() else { return };
        self.pass_on_receives(id, &error);
        for op in self.requests.select(|op| op.conn == id) {
            match self.requests.get(op).map(|op| (op.phase, op.role, op.message)) {
                Some((Phase::Queued, Role::Read { .. }, message)) if message.is_null() => {
                    self.attach(op, ConnId::null())
                }
                _ => self.fail(op, error.clone()),
            }
        }
        let mut offers = Vec::from_iter(std::mem::take(&mut self.conns[id].offers).into_values());
        offers.sort_unstable();
        for message in offers {
            self.withdraw(message, error.clone());
        }
        self.deferred.follow_up(Followup::EndStream(id));
    }

    /// The last step of [`end`](Self::end).
    pub(super) fn finish_end(&mut self, id: ConnId) {
        let conn = &mut self.conns[id];
        let (Some(error), key, by_us, origin) =
            (conn.ended().cloned(), conn.stream_key(), conn.closing, conn.origin)
        else {
            return;
        };
        conn.is_ending = false;
        let pair_writes =
            self.conns.live_paired(id).is_some_and(|paired| self.conns[paired].origin == Origin::Incoming);
        if by_us {
            self.close_stream(key);
        } else if !pair_writes {
            self.end_stream(key, error);
        }
        if origin == Origin::Accepted && self.acceptors.is_unaccepted(id) {
            self.shelve(id);
        }
        self.waiters.wake_watchers();
        self.free_connection(id);
    }

    /// Forgets a connection that has ended, once nothing refers to it.
    #[cold]
    pub(super) fn free_connection(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get(id).filter(|conn| conn.handles + conn.ops == 0 && !conn.is_ending)
        else {
            return;
        };
        let (key, source, origin, cost) = (conn.stream_key(), conn.source, conn.origin, conn.credits.held());
        let is_last = self.conns.paired(id).is_none();
        // The user may yet connect to this peer, in order to read what it wrote.
        let keeps_stream =
            origin == Origin::Incoming && self.streams.has_unread(key) && self.conns.may_yet_dial(key);
        self.unshelve(id);
        self.conns.remove(id);
        self.count_departed(source, cost, (keeps_stream && is_last).then_some(key));
        if is_last && !keeps_stream {
            self.forget_stream(key);
        }
    }

    /// Whether frames or small messages still wait for room on a link.
    pub fn has_unsent(&self) -> bool {
        let is_notification =
            |id: OpId| self.requests.get(id).is_some_and(|op| op.is_notification() && !op.has_ended());
        let unsent = |conn: &Conn| conn.link.is_full() || conn.stalled_sends.ops().any(is_notification);
        self.conns.live().iter().any(|&id| unsent(&self.conns[id]))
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
                if writing { Close { farewell: Farewell::Aborted as u8 } } else { self.farewell(id) },
            );
            self.end(id, Error::Closed);
            self.drain();
        }
        self.fail_all(|_| true, &Error::Closed);
        self.forget_kept();
    }

    /// Whether it can be dropped.
    pub fn is_finished(&self) -> bool {
        self.progress.is_shut_down() && !self.requests.any_in_use(|_| true) && !self.ucx.is_active()
    }
}
