//! All the connections of one UCX worker, and the operations in flight for them.
//!
//! Connections to one peer share an endpoint, which stays open until that peer is gone. UCX pairs the endpoints of two
//! workers in the order that each made them, so with one for each connection, closing a connection could break another.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use slotmap::{Key, KeyData, SlotMap};

use super::burst::Burst;
use super::connection::{Envelope, Item, Pass, Remote, UcxConnection};
use super::control_socket::{Contact, ControlSocket, record};
use super::sys::{Status, UCS_OK};
use super::worker::{Ep, Note, Request, Started, UcpWorker};
use crate::cuda::Device;
use crate::memory::Span;
use crate::process::unguessable;
use crate::transport::lanes::{Broken, Rejection};
use crate::transport::protocol::WorkerId;
use crate::{Result, descriptors};

/// Further frames of a connection gather into larger batches.
const MAX_BATCHES_IN_FLIGHT: usize = 4;
/// While a connection has this many unread messages UCX is not progressed, which holds the senders back.
const MAX_UNREAD: usize = 64;
/// Bounds the progress that is made in one go, to read a peer's last frames or to end operations.
const LAST_ROUNDS: usize = 4096;
const GONE: &str = "its process ended, or dropped the connection";

slotmap::new_key_type! {
    pub(super) struct UcxConnId;
}

enum Cargo {
    Batch(UcxConnId),
    /// With the caller's number for it, and the GPU that its memory is on.
    Bulk(u64, Option<&'static Device>),
    Closure,
}

impl Cargo {
    fn gpu(&self) -> Option<&'static Device> {
        if let Self::Bulk(_, gpu) = self { *gpu } else { None }
    }
}

struct Flight {
    request: Request,
    ep: Ep,
    cargo: Cargo,
    /// What UCX reads until the request ends.
    _memory: [Vec<u8>; 2],
}

pub(super) struct UcxState {
    pub ucp: UcpWorker,
    address: Vec<u8>,
    pub conns: SlotMap<UcxConnId, UcxConnection>,
    /// By the peer's UCX address.
    endpoints: HashMap<Vec<u8>, Ep>,
    /// Connections whose peers have not answered. Nothing goes to those peers meanwhile: one that saw an older connection
    /// end before it had taken the new one would give up on messages that are still to come.
    unanswered: Vec<(UcxConnId, WorkerId)>,
    flights: Vec<Flight>,
    /// Empty between two rounds.
    notes: Vec<Note>,
    /// Whether a connection may have [`MAX_UNREAD`] messages.
    is_congested: bool,
    burst: Burst,
    /// The connections whose frames a burst has held back.
    held_back: Vec<UcxConnId>,
    /// Bulk transfers that have ended, and why if they failed.
    pub landed: Vec<(u64, Option<String>)>,
}

impl UcxState {
    pub fn new(mut ucp: UcpWorker) -> Result<Self> {
        let (conns, endpoints, unanswered, flights, is_congested, burst, held_back, landed) =
            Default::default();
        let address = ucp.address()?;
        Ok(Self {
            address,
            ucp,
            conns,
            endpoints,
            unanswered,
            flights,
            notes: Vec::new(),
            is_congested,
            burst,
            held_back,
            landed,
        })
    }

    /// Sets aside the descriptors that UCX needs to reach this peer: over TCP, a socket each way on up to two devices.
    pub fn claim_for(&self, peer: WorkerId) -> Result<Option<descriptors::Claim>> {
        let is_known = self.conns.values().any(|conn| conn.peer == peer && !conn.has_ended);
        let sockets = 2 * self.ucp.context.count("tcp").min(2);
        (!is_known).then(|| descriptors::claim(sockets, "connect over UCX")).transpose()
    }

    /// A new connection, and what its peer must be told.
    pub fn add(&mut self, control: ControlSocket, peer: WorkerId) -> Result<(UcxConnId, Contact)> {
        let secret = u128::from_le_bytes(unguessable()?);
        let id = self.conns.insert(UcxConnection::new(control, peer, secret));
        self.unanswered.push((id, peer));
        let (pass, takes_gpu_memory) =
            (Pass { conn: id.data().as_ffi(), secret }, self.ucp.context.may_take_gpu_memory);
        Ok((id, Contact { pass, takes_gpu_memory, ucx_address: self.address.clone() }))
    }

    pub fn join(
        &mut self,
        id: UcxConnId,
        Contact { pass, takes_gpu_memory, ucx_address }: Contact,
    ) -> Result<()> {
        let ep = match self.endpoints.get(&ucx_address) {
            Some(&ep) => ep,
            None => {
                self.ucp.connect(&ucx_address).inspect(|&ep| _ = self.endpoints.insert(ucx_address, ep))?
            }
        };
        let takes_gpu_memory =
            takes_gpu_memory && self.ucp.context.may_take_gpu_memory && self.ucp.has_rdma_to(ep);
        self.conns[id].remote = Some(Remote { ep, pass, takes_gpu_memory });
        self.stop_waiting(id);
        Ok(())
    }

    fn stop_waiting(&mut self, id: UcxConnId) {
        let answered = self.unanswered.extract_if(.., |(conn, _)| *conn == id).next();
        if let Some((_, peer)) = answered {
            self.conns_where(|conn| conn.peer == peer).into_iter().for_each(|conn| self.flush(conn));
        }
    }

    pub fn has_flights(&self) -> bool {
        !self.flights.is_empty() || !self.held_back.is_empty()
    }

    /// As [`flush`](Self::flush), unless the frames are part of a burst.
    pub fn flush_or_gather(&mut self, id: UcxConnId) {
        if !self.burst.holds_back() {
            self.flush(id);
            self.flush_held_back();
        } else if !self.held_back.contains(&id) {
            self.held_back.push(id);
        }
        self.burst.note_time();
    }

    fn flush_held_back(&mut self) {
        while let Some(id) = self.held_back.pop() {
            self.flush(id);
        }
    }

    pub fn flush(&mut self, id: UcxConnId) {
        while let Some(conn) = self.conns.get_mut(id)
            && conn.batches_in_flight < MAX_BATCHES_IN_FLIGHT
            && !conn.outbox.is_empty()
            && !self.unanswered.iter().any(|&(_, peer)| peer == conn.peer)
            && let Some((ep, header)) = conn.next_envelope()
            && let Some(batch) = conn.outbox.pop_front()
        {
            conn.batches_in_flight += 1;
            // SAFETY: a connection's endpoint is open, and the flight keeps both vectors.
            let started = unsafe { self.ucp.send(ep, &header, &batch.as_slice().into(), false) };
            self.track(started, ep, Cargo::Batch(id), [header, batch]);
        }
    }

    /// # Safety
    /// The contiguous `data` stays valid until `transfer` has landed.
    pub unsafe fn send_bulk(&mut self, id: UcxConnId, frame: &[u8], data: &Span, transfer: u64) {
        self.flush(id);
        let Some((ep, mut header)) = self.conns.get_mut(id).and_then(UcxConnection::next_envelope) else {
            return self.landed.push((transfer, Some(GONE.into())));
        };
        header.extend(frame);
        // SAFETY: a connection's endpoint is open, the flight keeps the header, and the caller the data.
        let started = unsafe { self.ucp.send(ep, &header, data, true) };
        self.track(started, ep, Cargo::Bulk(transfer, data.device), [header, Vec::new()]);
    }

    /// # Safety
    /// The contiguous `into` stays valid until `transfer` has landed.
    pub unsafe fn receive_bulk(&mut self, id: UcxConnId, into: &Span, transfer: u64) {
        let waiting = self.conns.get_mut(id).and_then(|conn| {
            Some((conn.remote.as_ref()?.ep, conn.parcel.take_if(|parcel| parcel.len == into.len)?))
        });
        let Some((ep, parcel)) = waiting else {
            return self.landed.push((transfer, Some("it announced data that did not come".into())));
        };
        // SAFETY: the lengths are equal, and the caller keeps the memory.
        let started = unsafe { self.ucp.fetch(parcel, into) };
        self.track(started, ep, Cargo::Bulk(transfer, into.device), Default::default());
    }

    fn track(&mut self, started: Started, ep: Ep, cargo: Cargo, _memory: [Vec<u8>; 2]) {
        match started {
            Ok(request) => self.flights.push(Flight { request, ep, cargo, _memory }),
            Err(status) => self.land(cargo, status),
        }
    }

    fn explain(&self, status: Status) -> String {
        format!("UCX reports: {}", self.ucp.api().describe(status))
    }

    fn land(&mut self, cargo: Cargo, status: Status) {
        let failure = (status != UCS_OK).then(|| self.explain(status));
        match cargo {
            Cargo::Batch(id) => {
                if let Some(conn) = self.conns.get_mut(id) {
                    (conn.batches_in_flight, conn.claim) = (conn.batches_in_flight - 1, None);
                }
                failure.into_iter().for_each(|reason| self.end(id, Broken::Lost(reason)));
            }
            Cargo::Bulk(transfer, _) => self.landed.push((transfer, failure)),
            Cargo::Closure => {}
        }
    }

    /// Says whether anything happened.
    pub fn progress(&mut self) -> bool {
        self.burst.end();
        self.flush_held_back();
        self.is_congested =
            self.is_congested && self.conns.values().any(|conn| conn.inbox.len() >= MAX_UNREAD);
        self.is_congested || self.advance()
    }

    fn advance(&mut self) -> bool {
        let mut busy = self.ucp.progress(self.flights.iter().find_map(|flight| flight.cargo.gpu()));
        let mut notes = std::mem::take(&mut self.notes);
        self.ucp.swap_notes(&mut notes);
        for note in notes.drain(..) {
            busy = true;
            match note {
                Note::Message { envelope, body } => self.deliver(envelope, Item::Frames(body)),
                Note::Parcel { envelope, frame, parcel } => {
                    self.deliver(envelope, Item::Parcel { frame, parcel })
                }
                Note::Failed(ep, status) => self.sever(ep, &self.explain(status)),
            }
        }
        self.notes = notes;
        let mut index = 0;
        while let Some(flight) = self.flights.get(index) {
            let Some(status) = self.ucp.status(&flight.request) else {
                index += 1;
                continue;
            };
            let Flight { request, cargo, .. } = self.flights.remove(index);
            self.ucp.free(request);
            let conn = if let Cargo::Batch(conn) = cargo { conn } else { UcxConnId::null() };
            self.land(cargo, status);
            self.flush(conn);
            busy = true;
        }
        busy
    }

    /// Drops a message that does not carry the pass of an open connection.
    fn deliver(&mut self, envelope: Option<Envelope>, item: Item) {
        let addressee = envelope.and_then(|Envelope { pass, number }| {
            let id = UcxConnId::from(KeyData::from_ffi(pass.conn));
            self.conns
                .get(id)
                .filter(|conn| conn.secret == { pass.secret } && !conn.has_ended)
                .map(|_| (id, number))
        });
        let Some((id, number)) = addressee else { return self.discard(item) };
        self.conns[id].claim = None;
        match self.conns[id].file(number, item) {
            Ok(true) => self.end(id, Broken::Lost(GONE.into())),
            Ok(false) if self.conns[id].closing.is_some() => self.discard_inbox(id),
            Ok(false) => self.is_congested |= self.conns[id].inbox.len() >= MAX_UNREAD,
            Err(item) => {
                self.discard(item);
                self.end(id, Broken::Violation("a message out of sequence"));
            }
        }
    }

    fn discard(&mut self, item: Item) {
        item.into_parcel().into_iter().for_each(|parcel| self.ucp.decline(parcel));
    }

    fn discard_inbox(&mut self, id: UcxConnId) {
        std::mem::take(&mut self.conns[id].inbox).into_iter().for_each(|item| self.discard(item));
    }

    /// Hanging up also tells a peer that is closing that all its frames have come.
    pub fn end(&mut self, id: UcxConnId, broken: Broken) {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| !conn.has_ended) else { return };
        (conn.has_ended, conn.broken, conn.remote, conn.claim) = (true, Some(broken), None, None);
        conn.outbox.clear();
        conn.control.hang_up();
        conn.take_parcels().into_iter().for_each(|parcel| self.ucp.decline(parcel));
        if conn.closing.is_some() {
            self.conns.remove(id);
        }
        self.stop_waiting(id);
    }

    /// Forgets a connection that never got a link.
    pub fn remove(&mut self, id: UcxConnId) {
        self.end(id, Broken::Lost(GONE.into()));
        self.conns.remove(id);
    }

    /// The connection's link is done with it. It stays until the peer has every frame, or `patience` runs out.
    pub fn close(&mut self, id: UcxConnId, patience: Duration) {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| conn.closing.is_none()) else { return };
        if conn.has_ended {
            return drop(self.conns.remove(id));
        }
        conn.closing = Some(Instant::now() + patience);
        conn.outbox.push_back(Vec::new());
        conn.parcel.take().into_iter().for_each(|parcel| self.ucp.decline(parcel));
        self.discard_inbox(id);
        self.flush(id);
    }

    /// Closes an endpoint, which ends its connections and makes UCX let go of their memory.
    fn sever(&mut self, ep: Ep, reason: &str) {
        if self.endpoints.extract_if(|_, known| *known == ep).count() == 0 {
            return;
        }
        for id in self.conns_where(|conn| conn.remote.as_ref().is_some_and(|remote| remote.ep == ep)) {
            self.end(id, Broken::Lost(reason.into()));
        }
        let gpu = self.flights.iter().filter(|flight| flight.ep == ep).find_map(|flight| flight.cargo.gpu());
        let _current = gpu.map(Device::enter);
        // SAFETY: it was listed, so it is open. No connection has it any longer.
        let started = unsafe { self.ucp.close(ep) };
        self.track(started, ep, Cargo::Closure, Default::default());
    }

    /// Ends a bulk transfer the only way there is: with all else that goes to its peer.
    pub fn abandon(&mut self, transfer: u64, reason: &str) {
        let flight =
            self.flights.iter().find(|flight| matches!(flight.cargo, Cargo::Bulk(its, _) if its == transfer));
        flight.map(|flight| flight.ep).into_iter().for_each(|ep| self.sever(ep, reason));
    }

    pub fn conns_where(&self, which: impl Fn(&UcxConnection) -> bool) -> Vec<UcxConnId> {
        self.conns.iter().filter(|(_, conn)| which(conn)).map(|(id, _)| id).collect()
    }

    /// Reads the control sockets that are `ready`, and gives up on connections that take too long to close.
    pub fn attend(&mut self, ready: impl Fn(RawFd) -> bool) {
        for id in self.conns_where(|conn| ready(conn.control.as_fd().as_raw_fd())) {
            while self.listen(id) {}
        }
        let now = Instant::now();
        for id in self.conns_where(|conn| conn.closing.is_some_and(|deadline| deadline <= now)) {
            self.end(id, Broken::Lost(GONE.into()));
        }
    }

    /// Says whether to read on.
    pub fn listen(&mut self, id: UcxConnId) -> bool {
        let Some(conn) = self.conns.get_mut(id).filter(|conn| !conn.has_ended) else { return false };
        let broken = match (conn.control.try_read_record(), &conn.remote) {
            (Ok(None), _) => return false,
            (Ok(Some((record::WELCOME, body))), None) => {
                match Contact::decode(&body).map(|remote| self.join(id, remote)) {
                    Some(Ok(())) => return true,
                    Some(Err(error)) => Broken::refused(error.to_string()),
                    None => Broken::Violation("a welcome that is cut short"),
                }
            }
            (Ok(Some((record::REFUSAL, text))), None) => Broken::Rejected(Rejection::in_words(&text)),
            (Ok(Some(_)), _) => Broken::Violation("an unexpected record on the socket"),
            (Err(cause), _) => {
                self.lose(id, cause.kind());
                return false;
            }
        };
        self.end(id, broken);
        false
    }

    /// The control socket has ended. That is the answer to a close, and otherwise means that the peer is gone.
    fn lose(&mut self, id: UcxConnId, cause: ErrorKind) {
        let hung_up = matches!(cause, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
        let reason = if hung_up { GONE } else { "its host did not answer within the keep-alive time" };
        if self.conns[id].closing.is_none() {
            (0..LAST_ROUNDS).all(|_| self.advance());
        }
        let Some(conn) = self.conns.get(id) else { return };
        // A caller that gives up before it has sent anything may well have other connections.
        let is_dead = !hung_up || (conn.closing.is_none() && conn.received > 0);
        match conn.remote.as_ref().filter(|_| is_dead) {
            Some(remote) => self.sever(remote.ep, reason),
            None => self.end(id, Broken::Lost(reason.into())),
        }
    }
}

impl Drop for UcxState {
    fn drop(&mut self) {
        self.conns_where(|_| true).into_iter().for_each(|id| self.end(id, Broken::Lost(GONE.into())));
        self.endpoints.values().copied().collect::<Vec<_>>().into_iter().for_each(|ep| self.sever(ep, GONE));
        (0..LAST_ROUNDS).all(|_| self.advance() || self.has_flights());
        for Flight { request, _memory: memory, .. } in self.flights.drain(..) {
            self.ucp.free(request);
            // UCX has not said that it is done with it.
            std::mem::forget(memory);
        }
    }
}
