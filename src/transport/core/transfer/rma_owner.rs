//! Registered memory, and serving peers' puts, gets and atomics on it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::context::{Others, Transfer};
use super::eager::bytes_of;
use super::rma::{get_cost, select};
use super::{launch, receive, rendezvous_send};
use crate::cuda::AtomicEntry;
use crate::memory::{Description, Layout, Run, Span};
use crate::topology::Protocol;
use crate::transport::core::state::{
    ConnId, Job, MessageId, Op, OpId, Phase, Plan, Regions, Rights, Role, State, Step, device_of,
};
use crate::transport::protocol::frame::{
    Atomic, Attached, Channel, Eager, Finish, Get, Offer, Revoked, Status,
};
use crate::transport::protocol::{Violation, message_cost};
use crate::{Error, Refusal};

pub struct RegionOwner<'a> {
    t: Transfer<'a>,
    regions: &'a mut Regions,
}

impl<'a> RegionOwner<'a> {
    #[inline]
    pub fn of(state: &'a mut State) -> Self {
        let (t, Others { regions, .. }) = state.split();
        Self { t, regions }
    }

    /// Returns the op that keeps the buffer. `region` is what peers name it by, so it must be hard to guess.
    pub fn register(&mut self, region: u64, buffer: Description, rights: Rights) -> OpId {
        let op = self.t.requests.insert(Op::new(Role::Region, buffer));
        self.regions.insert(region, op, rights);
        op
    }

    /// Revokes the key. The region's op is done once no access is in flight.
    pub fn deregister(&mut self, region: u64) {
        let Some((op, attached)) = self.regions.remove(region) else { return };
        for (conn, mapped) in attached {
            self.t.completion().revoke(op, conn, Revoked::Region, region, mapped);
        }
        if !self.t.requests[op].has_ended() {
            self.t.requests[op].phase = Phase::Draining;
        }
        self.t.completion().try_complete(op);
    }

    /// A connection has ended, but its peer's copies may not have.
    pub fn detach(&mut self, conn: ConnId) {
        let mapped = self.regions.detach(conn);
        if let Some(epoch) = self.t.conns[conn].epoch().cloned() {
            mapped.into_iter().for_each(|op| self.t.requests.quarantine(op, epoch.clone(), epoch.close()));
        }
    }

    pub fn on_attach(&mut self, id: ConnId, region: u64) {
        let (mut head, conn) = (Attached { region, ..Attached::default() }, &mut self.t.conns[id]);
        if let Some((op, rights)) = self.regions.get(region) {
            let op = &self.t.requests[op];
            // A peer may map only a buffer that we can keep from the user for as long as it takes that peer to let go.
            let safe = op.owned && (conn.local || conn.epoch().is_some_and(|epoch| epoch.sees_exit()));
            let place = (safe && !op.span.is_host()).then(|| conn.export(&op.span, None)).flatten();
            self.regions.attach(region, id, place.is_some());
            let (place, len) = (place.unwrap_or_default(), op.span.len as u64);
            (head.rights, head.device, head.len) = (rights.0, device_of(&op.span), len);
            (head.export, head.offset) = (place.export, place.offset);
        }
        self.t.conns.send(id, head);
    }

    /// An op on some bytes of a region, if the peer may have that. [`adopt`](Self::adopt) must follow.
    fn serving(
        &self,
        role: Role,
        region: u64,
        needed: Rights,
        at: u64,
        len: usize,
        runs: Vec<Run>,
    ) -> Result<Op, Refusal> {
        let (owner, rights) = self.regions.get(region).ok_or(Refusal::UnknownKey)?;
        rights.check(needed)?;
        let layout = (!runs.is_empty())
            .then(|| Layout::from_runs(runs))
            .transpose()
            .map_err(|_| Refusal::OutOfBounds)?;
        let whole = &self.t.requests[owner];
        let span = select(whole.span.clone(), at, len, layout.as_ref())?;
        let mut op = Op::new(role, Description { owned: whole.owned, ..Description::owned(span) });
        (op.orphan, op.rare().parent) = (true, owner);
        Ok(op)
    }

    /// Adds an op that holds its region, and `cost` of the peer's credit.
    fn adopt(&mut self, mut op: Op, region: u64, cost: u32) -> OpId {
        op.rare().cost = cost;
        self.t.requests[op.rare().parent].holds += 1;
        let id = self.t.requests.insert(op);
        if self.regions.hold_back(region, id) {
            self.t.requests[id].rare().waits_for = 1;
        }
        id
    }

    /// Says whether the owner may copy `part` of a host region now. If not, accesses that arrive from now on wait until
    /// it may, so that it is not starved. Unless it is `patient`, those of other processes no longer count.
    ///
    /// A worker of this process copies under its own lock and a GPU under none, and other peers' accesses take
    /// several steps. So holding this worker's lock is not enough.
    pub fn may_copy(&mut self, region: u64, part: &Span, writes: bool, patient: bool) -> bool {
        let Some((owner, _)) = self.regions.get(region) else { return true };
        let conflicts = |op: &Op| {
            op.rare.as_ref().is_some_and(|rare| rare.parent == owner && rare.waits_for == 0)
                && (writes || op.role == Role::Recv)
                && op.span.overlaps(part)
        };
        let in_flight =
            if self.t.requests[owner].holds > 0 { self.t.requests.select(conflicts) } else { Vec::new() };
        let mut is_free = true;
        for id in in_flight {
            let op = &mut self.t.requests[id];
            let is_remote = self.t.conns.get(op.conn).is_some_and(|conn| !conn.local);
            // A peer that is stopped must not hold up every later copy too.
            op.rare().is_overlooked |= is_remote && !patient;
            is_free &= op.rare().is_overlooked;
        }
        if !is_free {
            self.regions.pause(region);
            return false;
        }
        for id in self.regions.resume(region) {
            self.t.requests.get_mut(id).into_iter().for_each(|op| op.rare().waits_for = 0);
        }
        true
    }

    fn refuse(&mut self, conn: ConnId, op: u64, refusal: Refusal, cost: u32) {
        self.t.conns[conn].access_credits.free(cost);
        self.t
            .conns
            .send(conn, Finish { status: Status::of(Err(&Error::Refused(refusal))) as u8, op, value: 0 });
    }

    pub fn serve_put(&mut self, id: MessageId, at: u64, runs: Vec<Run>) -> Result<(), Violation> {
        let message = &self.t.inbox[id];
        match self.serving(Role::Recv, message.tag, Rights::WRITE, at, message.len, runs) {
            Ok(op) => {
                let reader = self.adopt(op, message.tag, 0);
                receive::bind(&mut self.t, reader, id);
            }
            Err(refusal) => self.t.completion().discard(id, Status::of(Err(&Error::Refused(refusal)))),
        }
        Ok(())
    }

    pub fn on_get(
        &mut self,
        conn: ConnId,
        Get { flags, op: tag, region, at, len }: Get,
    ) -> Result<(), Violation> {
        let (runs, len) = (self.t.conns[conn].take_runs(flags), len as usize);
        let cost = get_cost(size_of_val(&*runs), len);
        self.t.conns[conn].access_credits.charge(cost)?;
        match self.serving(Role::Send { channel: Channel::Reply, tag }, region, Rights::READ, at, len, runs) {
            Ok(op) => {
                let id = self.adopt(op, region, cost);
                self.reply(conn, id, tag);
            }
            Err(refusal) => self.refuse(conn, tag, refusal, cost),
        }
        Ok(())
    }

    /// Answers a get. The peer has asked for it, so it needs no credit and does not wait its turn.
    fn reply(&mut self, conn: ConnId, id: OpId, tag: u64) {
        self.t.completion().attach(id, conn);
        let span = &self.t.requests[id].span;
        if self.t.requests[id].fits_frame(self.t.env.config().eager_limit) {
            let data = bytes_of(span);
            self.t.conns.send_with(conn, Eager { channel: Channel::Reply as u8, header: 0, tag }, &data, &[]);
            self.t.conns[conn].counters.count_sent(data.len(), Protocol::Eager);
            self.t.completion().succeed(id);
        } else {
            rendezvous_send::offer(
                &mut self.t,
                conn,
                id,
                Offer { channel: Channel::Reply as u8, tag, ..Offer::default() },
                0,
            );
        }
    }

    pub fn on_atomic(&mut self, conn: ConnId, head: Atomic) -> Result<(), Violation> {
        let Atomic { operation, bytes, op: asker, region, at, value, compare } = head;
        if !matches!(bytes, 4 | 8) || u32::from(operation) > AtomicEntry::COMPARE_SWAP {
            return Err("an unknown atomic");
        }
        let cost = message_cost(0);
        self.t.conns[conn].access_credits.charge(cost)?;
        let aligned =
            |op: Op| if op.span.ptr.is_multiple_of(bytes.into()) { Ok(op) } else { Err(Refusal::Misaligned) };
        match self
            .serving(Role::Serve(asker), region, Rights::READ_WRITE, at, bytes.into(), Vec::new())
            .and_then(aligned)
        {
            Ok(op) => {
                let Span { ptr: address, device, .. } = op.span;
                let entry =
                    AtomicEntry { address, value, compare, operation: operation.into(), bytes: bytes.into() };
                let Some(device) = device else {
                    self.t.conns[conn].access_credits.free(cost);
                    // SAFETY: the word is aligned host memory of a region.
                    let value = unsafe { apply(entry) };
                    self.t.conns.send(conn, Finish { status: Status::Eager as u8, op: asker, value });
                    return Ok(());
                };
                let (is_reached, id) = (op.span.is_mapped_on(device), self.adopt(op, region, cost));
                self.t.completion().attach(id, conn);
                if !is_reached {
                    self.t
                        .completion()
                        .fail(id, Error::invalid("atomics need memory of a primary CUDA context"));
                    return Ok(());
                }
                launch::start(&mut self.t, Plan::Atomic(device, entry), Job::new(id, conn, Step::Atomic));
            }
            Err(refusal) => self.refuse(conn, asker, refusal, cost),
        }
        Ok(())
    }
}

/// Does on the CPU what the atomics kernel does.
///
/// # Safety
/// The word is valid and aligned.
unsafe fn apply(AtomicEntry { address, value, compare, operation, bytes }: AtomicEntry) -> u64 {
    macro_rules! on {
        ($atomic:ty) => {{
            // SAFETY: the caller vouches for the word.
            let word = unsafe { <$atomic>::from_ptr(address as *mut _) };
            let (value, order) = (value as _, Ordering::SeqCst);
            match operation {
                AtomicEntry::ADD => word.fetch_add(value, order),
                AtomicEntry::AND => word.fetch_and(value, order),
                AtomicEntry::OR => word.fetch_or(value, order),
                AtomicEntry::XOR => word.fetch_xor(value, order),
                AtomicEntry::SWAP => word.swap(value, order),
                _ => word.compare_exchange(compare as _, value, order, order).unwrap_or_else(|found| found),
            }
        }};
    }
    if bytes == 4 { on!(AtomicU32).into() } else { on!(AtomicU64) }
}
