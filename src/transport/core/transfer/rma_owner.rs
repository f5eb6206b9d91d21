//! Registered memory, and serving peers' puts, gets and atomics on it.

use smallvec::{SmallVec, smallvec};

use super::context::{Others, Transfer};
use super::rma::get_cost;
use super::{launch, receive, rendezvous_send};
use crate::cuda::AtomicEntry;
use crate::memory::{Description, Parts, Span};
use crate::topology::Protocol;
use crate::transport::core::state::{
    ConnId, CopyPlan, Followup, Hold, MAX_PINS, Message, MessageId, Op, OpBuffer, OpId, Regions,
    RemotePieces, Retry, Rights, Role, State, Step, Transition, device_of,
};
use crate::transport::lanes::RevocationEpoch;
use crate::transport::protocol::frame::{
    Atomic, Attached, Channel, Eager, Finish, Get, Offer, Pin, Pinned, Revoked, Status, flag,
};
use crate::transport::protocol::{Violation, message_cost};
use crate::{Error, Refusal};

/// Bytes that a peer may access.
struct Access {
    /// Each region that they lie in, with its op.
    regions: SmallVec<[(u64, OpId); 1]>,
    span: Span,
}

/// Which of an access's regions refuses it, and why.
type Refused = (usize, Refusal);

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
    pub fn register(&mut self, region: u64, buffer: OpBuffer, rights: Rights) -> OpId {
        let op = self.t.requests.insert(Op::new(Role::Region, buffer));
        self.regions.insert(region, op, rights);
        op
    }

    /// Keeps a region's op from being done.
    pub fn hold(&mut self, region: u64) -> Option<Hold> {
        self.regions.get(region).map(|(op, _)| self.t.requests.hold(op))
    }

    /// Revokes the key. The region's op is done once no access is in flight.
    pub fn deregister(&mut self, region: u64) {
        let Some((op, attached)) = self.regions.remove(region) else { return };
        for (conn, mapped) in attached {
            self.t.completion().revoke(op, conn, Revoked::Region, region, mapped);
        }
        if !self.t.requests[op].has_ended() {
            self.t.requests[op].advance(Transition::Drain);
        }
        self.t.completion().try_complete(op);
    }

    /// A connection has ended, but its peer's copies may not have.
    pub fn detach(&mut self, conn: ConnId) {
        let mapped = self.regions.detach(conn);
        if let Some(epoch) = self.t.conns[conn].epoch().cloned() {
            mapped.into_iter().for_each(|op| self.t.requests.quarantine(op, epoch.clone(), epoch.close()));
            for (_, hold) in std::mem::take(&mut self.t.conns[conn].pins.theirs) {
                self.t.requests.quarantine(hold.op(), epoch.clone(), RevocationEpoch::PINS);
                self.t.deferred.follow_up(Followup::Release(hold));
            }
        }
    }

    pub fn on_pin(&mut self, conn: ConnId, Pin { pin, region }: Pin) {
        let pins = &mut self.t.conns[conn].pins.theirs;
        let op =
            self.regions.exported(region, conn).filter(|_| pins.len() < MAX_PINS && !pins.contains_key(&pin));
        pins.extend(op.map(|op| (pin, self.t.requests.hold(op))));
        self.t.conns.send(conn, Pinned { granted: op.is_some().into(), pin });
    }

    pub fn on_unpin(&mut self, conn: ConnId, pin: u64) {
        if let Some(hold) = self.t.conns[conn].pins.theirs.remove(&pin) {
            self.t.completion().release(hold);
        }
    }

    pub fn on_attach(&mut self, id: ConnId, region: u64) {
        let (mut head, conn) = (Attached { region, ..Attached::default() }, &mut self.t.conns[id]);
        if let Some((op, rights)) = self.regions.get(region) {
            let op = &self.t.requests[op];
            // A peer may map only a buffer that we can keep from the user for as long as it takes that peer to let go.
            let safe = op.owned && (conn.local || conn.epoch().is_some_and(|epoch| epoch.sees_exit()));
            // Within a process, only the owner can keep the CPU's copies from racing with each other.
            let would_race = op.span.is_host() && conn.path.peer().0.process == crate::process::id();
            // SAFETY: deregistering revokes the region from every peer that is attached to it.
            let place = (safe && !would_race).then(|| unsafe { conn.export(&op.span, None) }).flatten();
            self.regions.attach(region, id, place.is_some());
            let (place, len) = (place.unwrap_or_default(), op.span.len as u64);
            (head.rights, head.device, head.len) = (rights.0, device_of(&op.span), len);
            (head.export, head.offset) = (place.export, place.offset);
        }
        self.t.conns.send(id, head);
    }

    /// A region's op, if a peer may access it so.
    fn grant(&self, region: u64, needed: Rights) -> Result<OpId, Refusal> {
        let (owner, rights) = self.regions.get(region).ok_or(Refusal::UnknownKey)?;
        rights.check(needed).map(|()| owner)
    }

    /// The `len` bytes at `at` in a region, or else these `pieces`, if a peer may have them all.
    fn check(
        &self,
        region: u64,
        needed: Rights,
        at: u64,
        len: usize,
        pieces: Option<RemotePieces>,
    ) -> Result<Access, Refused> {
        let mut regions: SmallVec<[_; 1]> = match pieces.as_ref().and_then(|pieces| pieces.regions.as_ref()) {
            Some(batch) => batch.iter().map(|region| (region.id, OpId::default())).collect(),
            None => smallvec![(region, OpId::default())],
        };
        for (part, (region, owner)) in regions.iter_mut().enumerate() {
            *owner = self.grant(*region, needed).map_err(|refusal| (part, refusal))?;
        }
        let whole = |&(_, owner): &(u64, OpId)| self.t.requests[owner].span.clone();
        let span = match pieces {
            None => whole(&regions[0]).slice(at, len).ok_or(0),
            Some(RemotePieces { layout, .. }) if layout.len() != len => Err(0),
            Some(RemotePieces { layout, .. }) => Parts::new(regions.iter().map(whole).collect())
                .map_err(|part| (part, Refusal::Mixed))?
                .select(&layout),
        };
        Ok(Access { regions, span: span.map_err(|part| (part, Refusal::OutOfBounds))? })
    }

    /// Adds the op that serves an access. It holds its regions, and `cost` of the peer's credit.
    fn add_op(&mut self, role: Role, Access { regions, span }: Access, cost: u32) -> OpId {
        let owned = regions.iter().all(|&(_, owner)| self.t.requests[owner].owned);
        let holds = regions.iter().map(|&(_, owner)| self.t.requests.hold(owner)).collect();
        // SAFETY: the span lies within the regions, whose ops keep it valid and are held until this one is done.
        let id = self
            .t
            .requests
            .create(role, unsafe { OpBuffer::new(Description { owned, ..Description::owned(span) }) });
        let op = &mut self.t.requests[id];
        (op.orphan, op.rare().regions, op.rare().cost) = (true, holds, cost);
        op.rare().waits_for =
            regions.iter().map(|&(region, _)| u32::from(self.regions.hold_back(region, id))).sum();
        id
    }

    /// Says whether the owner may copy `part` of a host region now. If so, [`end_copy`](Self::end_copy) must follow.
    ///
    /// It may once the accesses in flight that conflict have ended. Unless it is `patient`, it does not wait for those of
    /// other processes. Accesses that arrive from the first call on are held back, so that the owner is not starved.
    pub fn begin_copy(&mut self, region: u64, part: &Span, writes: bool, patient: bool) -> bool {
        let Some((owner, _)) = self.regions.get(region) else { return true };
        self.regions.pause(region);
        let conflicts = |op: &Op| {
            // An atomic is a copy of its own, and is never held back.
            let is_active = !op.follows_others() || matches!(op.role, Role::Serve(_));
            op.accesses(owner)
                && is_active
                && (writes || !matches!(op.role, Role::Send { .. }))
                && op.span.overlaps(part)
        };
        let in_flight =
            if self.t.requests[owner].is_held() { self.t.requests.select(conflicts) } else { Vec::new() };
        // Our own requests may wait for a message for ever, so only their running copies count.
        let is_ours = |op: &Op| op.has_slice() && op.span.overlaps(part);
        let mut is_free = !self.t.blocking.in_regions().any(|id| is_ours(&self.t.requests[id]));
        for id in in_flight {
            let op = &mut self.t.requests[id];
            let is_remote = self.t.conns.get(op.conn).is_some_and(|conn| !conn.local);
            // A peer that is stopped must not hold up every later copy too.
            op.rare().is_overlooked |= is_remote && !patient;
            is_free &= op.rare().is_overlooked && !self.t.blocking.in_regions().any(|other| other == id);
        }
        if is_free {
            self.t.blocking.enter_region(owner);
        }
        is_free
    }

    /// Lets the accesses go on that [`begin_copy`](Self::begin_copy) has held back.
    pub fn end_copy(&mut self, region: u64) {
        let Some((owner, _)) = self.regions.get(region) else { return };
        self.t.blocking.leave_region(owner);
        for id in self.regions.resume(region) {
            self.t.requests.get_mut(id).into_iter().for_each(|op| op.rare().waits_for -= 1);
        }
    }

    /// Answers the peer's op with this number, and frees the `cost` of its frame.
    fn refuse(&mut self, conn: ConnId, op: u64, (part, refusal): Refused, cost: u32) {
        self.t.conns[conn].access_credits.free(cost);
        let status = Status::of(Err(&Error::Refused(refusal))) as u8;
        self.t.conns.send(conn, Finish { status, op, value: part as u64 + 1 });
    }

    /// Receives a put's message into the region that its tag names, or into these pieces.
    pub fn serve_put(
        &mut self,
        id: MessageId,
        at: u64,
        pieces: Option<RemotePieces>,
    ) -> Result<(), Violation> {
        let &Message { conn, op, tag, len, .. } = &self.t.inbox[id];
        match self.check(tag, Rights::WRITE, at, len, pieces) {
            Ok(access) => {
                let reader = self.add_op(Role::Recv, access, 0);
                receive::bind(&mut self.t, reader, id);
            }
            Err(refused) => {
                self.t.completion().forget(id);
                self.refuse(conn, op, refused, 0);
            }
        }
        Ok(())
    }

    pub fn on_get(
        &mut self,
        conn: ConnId,
        Get { flags, op: tag, region, at, len }: Get,
    ) -> Result<(), Violation> {
        let (pieces, layout_bytes) = self.t.conns[conn].layouts.take_regions(flags & flag::REGIONS != 0)?;
        let cost = get_cost(layout_bytes, len as usize);
        self.t.conns[conn].access_credits.charge(cost)?;
        match self.check(region, Rights::READ, at, len as usize, pieces) {
            Ok(access) => {
                let id = self.add_op(Role::Send { channel: Channel::Reply, tag }, access, cost);
                self.t.completion().attach(id, conn);
                self.reply(id);
            }
            Err(refused) => self.refuse(conn, tag, refused, cost),
        }
        Ok(())
    }

    /// Answers a get. The peer has asked for it, so it needs no credit and does not wait its turn.
    pub fn reply(&mut self, id: OpId) {
        let t = &mut self.t;
        let Some(&Op { role: Role::Send { channel, tag }, conn, .. }) = t.requests.running(id) else {
            return;
        };
        if t.must_wait_to_inline(id) {
            return t.deferred.retry(Retry::Reply(id));
        }
        let Some(data) = t.requests[id].inline_data(t.env.config().eager_limit) else {
            return rendezvous_send::offer(
                t,
                conn,
                id,
                Offer { channel: channel as u8, tag, ..Offer::default() },
                0,
            );
        };
        t.conns.send_with(conn, Eager { channel: channel as u8, header: 0, tag }, &data, &[]);
        t.conns[conn].counters.count_sent(data.len(), Protocol::Eager);
        t.completion().succeed(id);
    }

    pub fn on_atomic(&mut self, conn: ConnId, head: Atomic) -> Result<(), Violation> {
        let Atomic { operation, bytes, op: asker, region, at, value, compare } = head;
        if !matches!(bytes, 4 | 8) || u32::from(operation) > AtomicEntry::COMPARE_SWAP {
            return Err("an unknown atomic");
        }
        let cost = message_cost(0);
        self.t.conns[conn].access_credits.charge(cost)?;
        let access = match self.check(region, Rights::READ_WRITE, at, bytes.into(), None) {
            Ok(access) if access.span.ptr.is_multiple_of(bytes.into()) => access,
            other => {
                self.refuse(conn, asker, other.err().unwrap_or((0, Refusal::Misaligned)), cost);
                return Ok(());
            }
        };
        let Span { ptr: address, device, .. } = access.span;
        let entry = AtomicEntry { address, value, compare, operation: operation.into(), bytes: bytes.into() };
        // SAFETY: the word is aligned, and lies within the region. The plan runs at once, or its op holds the region. It
        // is dropped unless the GPU reaches the word.
        let plan = unsafe { CopyPlan::atomic(device, entry) };
        if device.is_none() && !self.t.blocking.regions_are_busy() {
            self.t.conns[conn].access_credits.free(cost);
            let value = plan.run(self.t.env.config()).expect("the CPU's atomics cannot fail");
            self.t.conns.send(conn, Finish { status: Status::Eager as u8, op: asker, value });
            return Ok(());
        }
        let is_reached = device.is_none_or(|device| access.span.is_mapped_on(device));
        let id = self.add_op(Role::Serve(asker), access, cost);
        self.t.completion().attach(id, conn);
        if is_reached {
            let job = self.t.requests.begin_copy(id, Step::Atomic);
            launch::start(&mut self.t, plan, job);
        } else {
            self.t.completion().fail(id, Error::invalid("atomics need memory of a primary CUDA context"));
        }
        Ok(())
    }
}
