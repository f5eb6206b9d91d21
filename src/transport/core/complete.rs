//! Ending ops and messages, and deciding when a buffer may be handed back.
//!
//! An op first *ends*, with its result. It is *done*, and its request gets the buffer, once no copy and no hold is left.
//! Nothing here starts a transfer or ends a connection: such consequences go up as a [`Followup`].

use slotmap::Key;

use super::state::{
    Body, ConnId, Connections, Deferred, Followup, Hold, Inbox, Message, MessageId, Op, OpId, Phase,
    Requests, Retry, Role, State, Transition, Waiters, wire,
};
use crate::cuda::pointer::Class;
use crate::memory::{Span, drop_later};
use crate::transport::protocol::frame::{Channel, Finish, Revoke, Revoked, Status};
use crate::{Error, Refusal};

/// The tag of an empty message that stands for a write which failed.
const GAP: u64 = 1;

/// The parts of the state that ending an op may touch.
pub struct Completion<'a> {
    pub requests: &'a mut Requests,
    pub conns: &'a mut Connections,
    pub inbox: &'a mut Inbox,
    pub waiters: &'a mut Waiters,
    pub deferred: &'a mut Deferred,
}

impl State {
    #[inline(always)]
    pub(super) fn completion(&mut self) -> Completion<'_> {
        let Self { requests, conns, inbox, waiters, deferred, .. } = self;
        Completion { requests, conns, inbox, waiters, deferred }
    }
}

impl Completion<'_> {
    /// Makes an op depend on this connection, or on none.
    #[inline(always)]
    pub fn attach(&mut self, op: OpId, to: ConnId) {
        let from = std::mem::replace(&mut self.requests[op].conn, to);
        if from != to {
            if let Some(conn) = self.conns.get_mut(to) {
                conn.ops += 1;
            }
            if let Some(conn) = self.conns.get_mut(from) {
                conn.ops -= 1;
                if conn.ended().is_some() {
                    self.deferred.follow_up(Followup::FreeConnection(from));
                }
            }
        }
    }

    /// Those of a connection's ops that are `wanted`. If it has any op, this looks at all the worker's.
    pub fn ops_of(&self, conn: ConnId, wanted: impl Fn(&Op) -> bool) -> Vec<OpId> {
        if self.conns[conn].ops == 0 {
            return Vec::new();
        }
        self.requests.select(|op| op.conn == conn && wanted(op))
    }

    /// Ends an op with success. A put or get with a notification sends that first.
    #[inline]
    pub fn succeed(&mut self, id: OpId) {
        let notification = self.requests[id].rare.as_mut().and_then(|rare| rare.notification.take());
        if notification.is_none_or(|(tag, bytes)| self.notify(id, tag, bytes)) {
            self.requests[id].advance(Transition::End);
            self.try_complete(id);
        }
    }

    /// Sends the notification of a put whose bytes have landed, ahead of what waits for that put, and says whether it
    /// has gone. If not, the put ends with it, so that a full window holds its user back.
    fn notify(&mut self, put: OpId, tag: u64, bytes: Vec<u8>) -> bool {
        let conn = self.requests[put].conn;
        if self.conns[conn].has_credit() && self.conns.send_eager(conn, Channel::Tag, tag, &[], &bytes) {
            return true;
        }
        let role = Role::Send { channel: Channel::Tag, tag };
        let mut op = Op::with_bytes(role, bytes);
        op.rare().announces = put;
        let id = self.requests.insert(op);
        self.attach(id, conn);
        let (put, conn) = (&mut self.requests[put], &mut self.conns[conn]);
        conn.stalled_sends.push(id, role);
        // The put has landed, so revoking the region must no longer fail it, and fences need not wait for it.
        put.role = Role::Fence;
        put.advance(Transition::Wait);
        conn.fenced -= usize::from(std::mem::take(&mut put.fenced));
        false
    }

    /// Ends an op now, whatever it is doing, and tells the peer.
    pub fn fail(&mut self, id: OpId, error: Error) {
        if !self.requests.is_running(id) {
            return;
        }
        let op = &mut self.requests[id];
        let (phase, role, conn, message) = (op.phase(), op.role, op.conn, op.message);
        let (status, has_data) = (Status::of(Err(&error)), op.outcome.len > 0 || !message.is_null());
        tracing::debug!(?role, %error, "a request failed");
        op.advance(Transition::End);
        op.error = Some(Box::new(error));

        match phase {
            Phase::Posted(at) => self.inbox.matcher_mut(role.matched_in()).unpost(at, id),
            // A reader in another process finds out after its copy. One in this process must not read freed memory.
            Phase::Offered => self.revoke(id, conn, Revoked::Offer, wire(id), self.conns[conn].local),
            Phase::Exposed => self.revoke(id, conn, Revoked::Sink, self.inbox[message].op, true),
            _ => {}
        }
        if matches!(role, Role::Send { channel: Channel::Stream, .. })
            && status != Status::Closed
            && (phase == Phase::Queued || self.conns[conn].stalled_sends.is_proposed(id))
        {
            self.mark_gap(id);
        }
        self.requests[id].message = Key::null();
        self.discard(message, status);
        if let Some(stand_in) = self.requests[id].rare.as_mut().map(|rare| std::mem::take(&mut rare.stand_in))
        {
            let cause = self.conns.get(conn).and_then(|conn| conn.ended().cloned());
            self.withdraw(stand_in, cause.unwrap_or(Error::Aborted));
        }
        match role {
            Role::Read { peer, pair_index, .. } if has_data => {
                self.deferred.follow_up(Followup::BreakStream((peer, pair_index)))
            }
            Role::Read { peer, pair_index, .. } => self.deferred.retry(Retry::Stream((peer, pair_index))),
            Role::Region => {
                for access in self.requests.select(|op| op.accesses(id)) {
                    self.deferred.fail(access, Error::Refused(Refusal::UnknownKey));
                }
            }
            Role::Serve(op) => self.conns.send(conn, Finish { status: status as u8, op, value: 0 }),
            Role::Close => self.deferred.follow_up(Followup::Abort(conn)),
            // A put or get that waits for its notification to leave.
            Role::Fence if phase == Phase::Waiting => {
                for notification in
                    self.requests.select(|op| op.rare.as_ref().is_some_and(|rare| rare.announces == id))
                {
                    self.deferred.fail(notification, Error::Cancelled);
                }
            }
            _ => {}
        }
        if let Some(conn) = self.conns.get_mut(conn) {
            conn.counters.failures += 1;
            let is_lost =
                self.requests[id].orphan && status == Status::Closed && matches!(role, Role::Send { .. });
            if is_lost
                && !self.requests[id].serves_peer()
                && !std::mem::replace(&mut conn.departure.has_lost_send, true)
                && !conn.aborted
            {
                tracing::warn!(peer = %conn.path.peer(), "a dropped send was lost: the connection closed before a receive took it");
            }
        }
        if self.requests[id].is_held() {
            self.requests.start_grace(id);
        }
        self.try_complete(id);
    }

    pub fn fail_all(&mut self, doomed: impl Fn(&Op) -> bool, error: &Error) {
        self.requests.select(doomed).into_iter().for_each(|id| self.fail(id, error.clone()));
    }

    /// A write has failed before its turn. The reader must fail there, or it would take later bytes for these.
    fn mark_gap(&mut self, write: OpId) {
        let Op { conn, order: place, .. } = self.requests[write];
        if self.conns[conn].waiting_entry(write, place).is_some() {
            let gap = self
                .requests
                .insert(Op::with_bytes(Role::Send { channel: Channel::Stream, tag: GAP }, Vec::new()));
            self.attach(gap, conn);
            self.conns[conn].waiting_entry(write, place).into_iter().for_each(|entry| *entry = gap);
        }
    }

    /// Takes memory back from the peer. If it `may_be_in_use`, the op is held until the peer cannot touch it.
    pub fn revoke(&mut self, op: OpId, conn: ConnId, what: Revoked, id: u64, may_be_in_use: bool) {
        if let Some(epoch) = self.conns[conn].epoch().cloned() {
            let revocation = epoch.revoke();
            if may_be_in_use {
                self.requests.quarantine(op, epoch, revocation);
            }
        }
        self.conns.send(conn, Revoke { what: what as u8, id });
    }

    pub fn release(&mut self, hold: Hold) {
        let id = self.requests.release(hold);
        self.try_complete(id);
    }

    /// Makes an op done, if it has ended and nothing holds it.
    #[inline]
    pub fn try_complete(&mut self, id: OpId) {
        let Some(op) = self.requests.get_mut(id) else { return };
        if !matches!(op.phase(), Phase::Ended | Phase::Draining) || op.is_held() {
            return;
        }
        op.advance(Transition::Complete);
        op.span.allocation = None;
        if !op.orphan && op.error.is_none() {
            op.span.event = None;
        }
        let (conn, orphan) = (op.conn, op.orphan);
        if op.fenced {
            self.conns[conn].fenced -= 1;
        }
        if op.rare.is_some() {
            self.complete_rare(id);
        }
        if !conn.is_null() {
            self.attach(id, ConnId::null());
        }
        self.waiters.wake(&mut self.requests[id].waker);
        if orphan {
            self.free(id);
        }
    }

    /// Lets go of what few ops have: a stream that waits, credit, dependent ops and regions.
    #[cold]
    fn complete_rare(&mut self, id: OpId) {
        let op = &mut self.requests[id];
        let Some(rare) = &mut op.rare else { return };
        if let Some(latch_hold) = rare.latch_hold.take() {
            if let Some(error) = &op.error {
                tracing::warn!(%error, "a transfer in stream order failed; its stream goes on");
            }
            latch_hold.release();
        }
        if let Some(conn) = self.conns.get_mut(op.conn) {
            conn.access_credits.free(rare.cost);
        }
        let (regions, followers, error) =
            (std::mem::take(&mut rare.regions), std::mem::take(&mut rare.followers), op.error.clone());
        match &error {
            _ if rare.announces.is_null() => {}
            None => self.deferred.follow_up(Followup::Succeed(rare.announces)),
            Some(error) => self.deferred.fail(rare.announces, (**error).clone()),
        }
        if !rare.region_holds.is_empty() {
            self.waiters.drop_after_unlock(Box::new(std::mem::take(&mut rare.region_holds)));
            op.forget_memory();
        }
        if error.is_some() {
            self.drop_output(id);
        }
        for follower in followers {
            match &error {
                Some(error) => self.deferred.fail(follower, (**error).clone()),
                None => self.requests.get_mut(follower).into_iter().for_each(|op| op.rare().waits_for -= 1),
            }
        }
        for region in regions {
            // A region that is still registered cannot complete.
            if self.requests[region.op()].phase() == Phase::Queued {
                self.requests.release(region);
            } else {
                self.deferred.follow_up(Followup::Release(region));
            }
        }
    }

    fn drop_output(&mut self, id: OpId) {
        self.requests
            .take_output::<Vec<u8>>(id)
            .into_iter()
            .for_each(|bytes| self.waiters.drop_after_unlock(Box::new(bytes)));
    }

    /// Forgets an op that is done and has no request. Its buffer is dropped later, without the lock.
    #[inline(never)]
    pub fn free(&mut self, id: OpId) {
        let Some(op) = self.requests.get_mut(id) else { return };
        let (span, rare) = (std::mem::replace(&mut op.span, Span::EMPTY), op.rare.as_mut());
        let kept = rare.and_then(|rare| Some((rare.keep.take()?, op.freed_on.take())));
        self.requests.remove(id);
        self.drop_output(id);
        match kept {
            Some((buffer, None)) if span.class == Class::Pageable && span.event.is_none() => {
                self.waiters.drop_after_unlock(buffer)
            }
            Some((buffer, freed_on)) => drop_later(buffer, span, freed_on),
            None => {}
        }
    }

    /// Forgets a message, if there is one, and tells its sender why.
    pub fn discard(&mut self, id: MessageId, status: Status) {
        let Some(&Message { conn, op, .. }) = self.inbox.get(id) else { return };
        self.forget(id);
        if op != 0 {
            self.conns.send(conn, Finish { status: status as u8, op, value: 0 });
        }
    }

    /// Removes a message without telling its sender, and frees its share of the receive window.
    #[inline]
    pub fn forget(&mut self, id: MessageId) {
        let Some(message) = self.inbox.get_mut(id) else { return };
        let (keeper, &mut Message { conn, source, channel, op, cost, .. }) = (message.take_keeper(), message);
        self.inbox.remove(id);

        let conn = self.conns.get_mut(conn);
        if conn.as_ref().is_none_or(|conn| conn.is_shelved) {
            self.inbox.departed_mut().free(source, cost);
        }
        if let Some(conn) = conn {
            conn.credits_for(channel as u8).free(cost);
            if op != 0 {
                conn.offers.remove(op, id);
            }
        }
        if let Some(keeper) = keeper {
            self.release(keeper);
        }
    }

    /// The sender has taken a message back, or is gone.
    pub fn withdraw(&mut self, id: MessageId, error: Error) {
        let Some(message) = self.inbox.get_mut(id) else { return };
        if !message.reader.is_null() {
            self.deferred.fail(message.reader, error);
        } else if message.queued.is_some() {
            self.forget(id);
        } else {
            if let Some(conn) = self.conns.get_mut(message.conn) {
                conn.offers.remove(message.op, id);
            }
            (message.op, message.body) = (0, Body::Gone(Box::new(error)));
        }
    }
}
