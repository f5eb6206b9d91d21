//! How ops end, and when their buffers may be handed back.

use slotmap::Key;

use super::State;
use super::state::{ConnId, Followup, Op, OpId, Phase, Retry, Role, wire};
use crate::cuda::pointer::Class;
use crate::memory::{Span, drop_later};
use crate::transport::protocol::frame::{Channel, Finish, Revoke, Revoked, Status};
use crate::{Error, Refusal};

impl State {
    #[inline]
    pub(super) fn add(&mut self, op: Op) -> OpId {
        let deadline = op.latch_hold().map(|latch_hold| latch_hold.latch.deadline);
        let id = self.requests.insert(op);
        if let Some(deadline) = deadline {
            self.order.add_grouped(id, deadline);
        }
        id
    }

    /// Makes an op depend on this connection, or on none.
    #[inline(always)]
    pub(super) fn attach(&mut self, op: OpId, to: ConnId) {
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

    #[inline]
    pub(super) fn succeed(&mut self, id: OpId) {
        let op = &mut self.requests[id];
        op.phase = Phase::Ended;
        let notification = op.rare.as_mut().and_then(|rare| rare.notification.take());
        if notification.is_none_or(|(tag, bytes)| self.notify(id, tag, bytes)) {
            self.try_complete(id);
        }
    }

    /// Ends an op now, whatever it is doing, and tells the peer.
    pub fn fail(&mut self, id: OpId, error: Error) {
        if !self.requests.is_running(id) {
            return;
        }
        let op = &mut self.requests[id];
        let (phase, role, conn, message) = (op.phase, op.role, op.conn, op.message);
        let (status, has_data) = (Status::of(Err(&error)), op.outcome.len > 0 || !message.is_null());
        tracing::debug!(?role, %error, "a request failed");
        (op.phase, op.error) = (Phase::Ended, Some(Box::new(error)));

        match phase {
            Phase::Posted(at) if role == Role::Claim => {
                self.inbox.matcher_mut(Channel::Active).unpost(at, id)
            }
            Phase::Posted(at) => self.inbox.matcher_mut(Channel::Tag).unpost(at, id),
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
                for access in
                    self.requests.select(|op| op.rare.as_ref().is_some_and(|rare| rare.parent == id))
                {
                    self.deferred.fail(access, Error::Refused(Refusal::UnknownKey));
                }
            }
            Role::Serve(op) => self.conns.send(conn, Finish { status: status as u8, op, value: 0 }),
            Role::Close => self.deferred.follow_up(Followup::Abort(conn)),
            _ => {}
        }
        if let Some(conn) = self.conns.get_mut(conn) {
            conn.counters.failures += 1;
            let is_lost =
                self.requests[id].orphan && status == Status::Closed && matches!(role, Role::Send { .. });
            if is_lost
                && self.requests[id].rare().parent.is_null()
                && !std::mem::replace(&mut conn.departure.has_lost_send, true)
                && !conn.aborted
            {
                tracing::warn!(peer = %conn.path.peer(), "a dropped send was lost: the connection closed before a receive took it");
            }
        }
        let op = &self.requests[id];
        if op.copies + op.holds > 0 {
            self.requests.start_grace(id);
        }
        self.try_complete(id);
    }

    pub fn fail_all(&mut self, doomed: impl Fn(&Op) -> bool, error: &Error) {
        self.requests.select(doomed).into_iter().for_each(|id| self.fail(id, error.clone()));
    }

    /// Takes memory back from the peer. If it `may_be_in_use`, the op is held until the peer cannot touch it.
    pub(super) fn revoke(&mut self, op: OpId, conn: ConnId, what: Revoked, id: u64, may_be_in_use: bool) {
        if let Some(epoch) = self.conns[conn].epoch().cloned() {
            let revocation = epoch.revoke();
            if may_be_in_use {
                self.requests.quarantine(op, epoch, revocation);
            }
        }
        self.conns.send(conn, Revoke { what: what as u8, id });
    }

    /// Drops one hold.
    pub(super) fn release(&mut self, id: OpId) {
        self.requests[id].holds -= 1;
        self.try_complete(id);
    }

    /// Makes an op done, if it has ended and nothing holds it.
    #[inline]
    pub(super) fn try_complete(&mut self, id: OpId) {
        let Some(op) = self.requests.get_mut(id) else { return };
        if !matches!(op.phase, Phase::Ended | Phase::Draining) || op.copies + op.holds > 0 {
            return;
        }
        op.phase = Phase::Done;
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
        let (parent, followers, error) = (rare.parent, std::mem::take(&mut rare.followers), op.error.clone());
        match &error {
            _ if rare.announces.is_null() => {}
            None => self.deferred.follow_up(Followup::Succeed(rare.announces)),
            Some(error) => self.deferred.fail(rare.announces, (**error).clone()),
        }
        for follower in followers {
            match &error {
                Some(error) => self.deferred.fail(follower, (**error).clone()),
                None => self.requests.get_mut(follower).into_iter().for_each(|op| op.rare().waits_for -= 1),
            }
        }
        if !parent.is_null() {
            self.deferred.follow_up(Followup::Release(parent));
        }
    }

    #[inline(never)]
    pub(super) fn free(&mut self, id: OpId) {
        let Some(op) = self.requests.get_mut(id) else { return };
        let (span, rare) = (std::mem::replace(&mut op.span, Span::EMPTY), op.rare.as_mut());
        let kept = rare.and_then(|rare| Some((rare.keep.take()?, op.freed_on.take())));
        self.requests.remove(id);
        match kept {
            Some((buffer, None)) if span.class == Class::Pageable && span.event.is_none() => {
                self.waiters.drop_after_unlock(buffer)
            }
            Some((buffer, freed_on)) => drop_later(buffer, span, freed_on),
            None => {}
        }
    }

    /// Lets go of what peers can no longer touch, and of requests that have waited long enough for that.
    pub(super) fn check_holds(&mut self) {
        for op in self.requests.end_quarantines() {
            self.release(op);
        }
        while let Some(op) = self.requests.next_overdue() {
            self.waiters.wake(&mut op.waker);
        }
    }

    /// Fails the ops for which a stream has waited too long.
    pub(super) fn check_deadlines(&mut self) {
        let had_waiting_stream = self.order.has_waiting_stream();
        for id in self.order.late(|id| self.requests.get(id).is_none_or(|op| op.phase == Phase::Done)) {
            self.give_up(id, Error::Timeout);
        }
        if had_waiting_stream != self.order.has_waiting_stream() {
            self.waiters.mark_dirty();
        }
    }
}
