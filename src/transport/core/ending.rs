//! How connections begin and end.

use std::collections::VecDeque;
use std::sync::Arc;

use slotmap::Key;

use super::op::Phase;
use super::{Conn, ConnId, Op, OpId, Origin, Role, State};
use crate::transport::lanes::{Broken, Doorway, Hello, Link};
use crate::transport::path::{Carrier, Path};
use crate::transport::protocol::WorkerId;
use crate::transport::protocol::frame::{Close, Farewell};
use crate::transport::refusals;
use crate::{Error, Result};

/// Connections that a listener holds for `accept`. Further callers are turned away.
const MAX_UNACCEPTED: usize = 4096;
/// More frames than any ring holds.
const LAST_FRAMES: usize = 1 << 17;

/// A listener's connections that wait for an `accept`, and the reverse.
#[derive(Default)]
pub(super) struct Door {
    arrived: VecDeque<ConnId>,
    waiting: VecDeque<OpId>,
}

impl State {
    /// Lets other processes of this host connect.
    pub fn open_doorway(&mut self) -> Result<()> {
        let config = &self.home.config;
        if self.doorway.is_none() && config.lanes.has_socket() {
            self.doorway = Some(Doorway::open(self.id, config.socket_dir.as_deref(), &self.signal)?);
        }
        Ok(())
    }

    /// The channel of the next endpoint to this address. Two workers' first endpoints to each other pair up, and so on.
    pub fn next_channel(&mut self, peer: WorkerId) -> u64 {
        let count = self.channels.entry(peer).or_default();
        std::mem::replace(count, *count + 1)
    }

    /// Connecting failed, so a retry is still the same endpoint.
    pub fn return_channel(&mut self, peer: WorkerId, channel: u64) {
        if let Some(count) =
            self.channels.get_mut(&peer).filter(|count| count.checked_sub(1) == Some(channel))
        {
            *count = channel;
        }
    }

    pub fn add_conn(&mut self, link: Box<dyn Link>, path: Arc<Path>, channel: u64, origin: Origin) -> ConnId {
        tracing::debug!(peer = %path.peer(), lane = %path.lane(), ?origin, "connected");
        let id = self.conns.insert(Conn::new(link, path, channel, origin, &self.home.config));
        self.live.push(id);
        self.join_pair(id);
        self.service_conn(id);
        id
    }

    /// Takes a caller's connection. If it cannot, the link is dropped, which the caller sees.
    pub fn admit(
        &mut self,
        Hello { address, channel, token }: Hello,
        link: Box<dyn Link>,
        carrier: Carrier,
    ) -> bool {
        let has_room = |door: &Door| door.arrived.len() < MAX_UNACCEPTED;
        if self.shut_down || (token != 0 && !self.doors.get(&token).is_some_and(has_room)) {
            if self.doors.contains_key(&token) {
                refusals::log(address, format_args!("{MAX_UNACCEPTED} callers already wait for `accept`"));
            }
            return false;
        }
        let path = Arc::new(Path::new(&self.home, address, carrier));
        let id = match token {
            0 => self.add_conn(link, path, channel, Origin::Incoming),
            // It pairs with nothing, not even with its other end if a worker has called its own listener.
            _ => self.add_conn(link, path, crate::process::random() | 1 << 63, Origin::Accepted),
        };
        if let Some(door) = self.doors.get_mut(&token) {
            door.arrived.push_back(id);
            self.hand_over(token);
            self.wake_watchers();
        } else if let Some(conn) = self.conns.get(id)
            && self.conns.values().any(|twin| twin.aborted && twin.closing && twin.is_twin(conn))
        {
            self.cut(id);
        }
        true
    }

    pub(super) fn admit_callers(&mut self) {
        let patience = self.home.config.connect_timeout;
        let callers = self.doorway.as_mut().map(|doorway| doorway.admit(&self.signal, patience));
        for (hello, link) in callers.into_iter().flatten() {
            self.admit(hello, link, Carrier::Socket);
        }
    }

    pub fn open_door(&mut self, token: u64) {
        self.doors.insert(token, Door::default());
    }

    pub fn close_door(&mut self, token: u64) {
        let Some(Door { arrived, waiting }) = self.doors.remove(&token) else { return };
        waiting.into_iter().for_each(|op| self.fail(op, Error::Closed));
        arrived.into_iter().for_each(|conn| self.drop_handle(conn));
    }

    pub fn post_accept(&mut self, token: u64) -> OpId {
        let id = self.add(Op::bare(Role::Accept));
        if let Some(door) = self.doors.get_mut(&token) {
            door.waiting.retain(|&op| self.ops.get(op).is_some_and(|op| !op.has_ended()));
            door.waiting.push_back(id);
        }
        self.hand_over(token);
        id
    }

    /// Puts back a connection whose `accept` was dropped unseen.
    pub(super) fn unaccept(&mut self, token: u64, conn: ConnId) {
        match self.doors.get_mut(&token) {
            Some(door) => door.arrived.push_front(conn),
            None => self.drop_handle(conn),
        }
        self.hand_over(token);
    }

    fn hand_over(&mut self, token: u64) {
        while let Some(door) = self.doors.get_mut(&token)
            && let Some(&conn) = door.arrived.front()
            && let Some(id) = door.waiting.pop_front()
        {
            if let Some(op) = self.ops.get_mut(id).filter(|op| !op.has_ended()) {
                (op.outcome.conn, op.outcome.tag) = (conn, token);
                door.arrived.pop_front();
                self.succeed(id);
            }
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
        if conn.ended.is_some() {
            self.reap(id);
        } else if conn.handles == 0 {
            conn.draining |= conn.origin != Origin::Incoming && !conn.closing;
            self.service_conn(id);
        }
    }

    /// Ends the connection now, and its twin, on which the peer's own endpoint waits.
    pub fn abort(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get_mut(id) else { return };
        conn.aborted = true;
        let twin = self.live.iter().find(|&&other| other != id && self.conns[other].is_twin(&self.conns[id]));
        [Some(id), twin.copied()].into_iter().flatten().for_each(|id| self.cut(id));
    }

    fn cut(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.ended.is_none()) {
            conn.closing = true;
            self.send(id, Close { farewell: Farewell::Aborted as u8 });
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

    /// The link has broken. What the peer sent before that still counts.
    pub(super) fn lose(&mut self, id: ConnId, broken: Broken) {
        self.read_frames(id, LAST_FRAMES, false);
        self.end_broken(id, broken);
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
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.ended.is_none()) else { return };
        tracing::debug!(peer = %conn.path.peer(), %error, "a connection ended");
        // It must outlast the steps below.
        conn.handles += 1;
        conn.ended = Some(error.clone());
        conn.guard.iter().for_each(|guard| _ = guard.close());
        conn.link.take().iter_mut().for_each(|link| link.commit());
        (conn.overflow, conn.backlog, conn.stalled_sends, conn.runs, conn.attachments) = Default::default();
        conn.pipeline.clear();
        let (key, by_us, origin) = ((conn.peer, conn.channel), conn.closing, conn.origin);
        self.live.retain(|&live| live != id);
        self.withdraw_wants(id);
        self.end_mappings(id);
        self.detach_regions(id);
        if origin == Origin::Dialled && !by_us {
            // What the peer sent last may be on a connection of its own that we have not even taken yet.
            self.admit_callers();
        }
        self.pass_on_receives(id, &error);
        let mine: Vec<OpId> = self.ops.iter().filter(|(_, op)| op.conn == id).map(|(op, _)| op).collect();
        for op in mine {
            match self.ops.get(op).map(|op| (op.phase, op.role, op.message)) {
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
        let conn = &self.conns[id];
        let twin_writes = self
            .live
            .iter()
            .any(|&twin| self.conns[twin].is_twin(conn) && self.conns[twin].origin == Origin::Incoming);
        if by_us {
            self.close_stream(key);
        } else if !twin_writes {
            self.end_stream(key, error);
        }
        if origin == Origin::Accepted && self.doors.values().any(|door| door.arrived.contains(&id)) {
            self.shelve(id);
        }
        self.wake_watchers();
        self.drop_handle(id);
    }

    /// The connection whose end would mean that no more messages come from this endpoint's peer.
    #[cold]
    pub(super) fn source_of(&self, id: ConnId) -> Result<ConnId> {
        let conn = &self.conns[id];
        if conn.is_open() {
            return Ok(id);
        }
        // A close would wait for the receives that it inherited.
        let heir = self.incoming_twin(id).filter(|&twin| !conn.closing && !self.conns[twin].closing);
        heir.ok_or_else(|| conn.ended.clone().unwrap_or(Error::Closed))
    }

    /// Forgets a connection that has ended, once nothing refers to it.
    #[cold]
    pub(super) fn reap(&mut self, id: ConnId) {
        let conn = &self.conns[id];
        if conn.handles + conn.ops > 0 {
            return;
        }
        let key = (conn.peer, conn.channel);
        self.unshelve(id);
        let conn = &self.conns[id];
        // Its twin may be opened later, to read what was written.
        let awaited = conn.origin == Origin::Incoming
            && self.has_unread(key)
            && self.channels.get(&key.0).is_none_or(|&next| next <= key.1);
        let twin =
            self.conns.iter().find(|&(other, twin)| other != id && twin.is_twin(conn)).map(|(twin, _)| twin);
        let Some(Conn { counters, fallback, source, credits, .. }) = self.conns.remove(id) else { return };
        self.count_departed(source, credits.held(), (awaited && twin.is_none()).then_some(key));
        if let Some(twin) = twin {
            // An endpoint reports for its pair.
            let twin = &mut self.conns[twin];
            (twin.counters, twin.fallback) =
                (twin.counters.plus(&counters), twin.fallback.take().or(fallback));
        }
        if !awaited && twin.is_none() {
            self.forget_stream(key);
        }
    }

    /// Whether frames or small messages still wait for room on a link.
    pub fn has_unsent(&self) -> bool {
        let is_notification =
            |id: OpId| self.ops.get(id).is_some_and(|op| op.is_notification() && !op.has_ended());
        let unsent = |conn: &Conn| !conn.overflow.is_empty() || conn.stalled_sends.ops().any(is_notification);
        self.live.iter().any(|&id| unsent(&self.conns[id]))
    }

    /// The user has dropped everything. What is left waits for GPUs and peers to let go of buffers.
    pub fn shut_down(&mut self) {
        (self.shut_down, self.dirty, self.doorway) = (true, true, None);
        self.network.close_gate();
        while let Some(&id) = self.live.last() {
            let writing = self
                .ops
                .values()
                .any(|op| op.conn == id && !op.has_ended() && matches!(op.role, Role::Send { .. }));
            self.conns[id].closing = true;
            self.send(
                id,
                if writing { Close { farewell: Farewell::Aborted as u8 } } else { self.farewell(id) },
            );
            self.end(id, Error::Closed);
        }
        self.fail_all(|_| true, &Error::Closed);
        self.forget_kept();
    }

    /// Whether it can be dropped.
    pub fn is_finished(&self) -> bool {
        self.shut_down && !self.any_in_use(|_| true) && !self.network.is_active()
    }
}
