//! The work that waits for something of which no frame tells: a CUDA event, a peer's epoch, or the clock.

use std::sync::Arc;

use super::state::{OpId, Phase, Retry, Role, State};
use super::transfer::byte_stream::StreamReader;
use super::transfer::rma_owner::RegionOwner;
use super::transfer::{landing, receive, rendezvous_recv, rendezvous_send, staged_recv};
use super::{cancel, copy_done, departed, followup, service, teardown};
use crate::Error;
use crate::transport::lanes::Broken;

/// A round stops querying events once this many have not passed. Each query costs 0.2 µs.
const EVENTS_PER_ROUND: usize = 16;

#[inline]
pub fn has_work(state: &State) -> bool {
    needs_polling(state)
        || state.order.has_grouped()
        || state.leased.has_failed()
        || state.progress.has_retirements()
        || state.inbox.departed().is_over_bound(state.env.config().receive_window)
}

/// Whether the worker must not sleep, as nothing would wake it.
#[inline]
pub fn needs_polling(state: &State) -> bool {
    state.deferred.retries() + state.order.unready() > 0
        || state.copies.has_on_stream()
        || state.requests.needs_polling()
}

/// Polls each thing that is waited for once, and says whether any has moved on.
#[inline(never)]
pub fn poll(state: &mut State) -> bool {
    let mut busy = check_events(state) | reap_stream_copies(state);
    // An op that ends here may be what a fence, a close or a grant of credit waits for.
    let waiting =
        |state: &State| (state.deferred.retries(), state.requests.quarantined(), state.order.next_deadline());
    let before = waiting(state);
    for _ in 0..state.deferred.retries() {
        busy |= followup::drain(state);
        let op = match state.deferred.next_retry() {
            Some(Retry::Receive(op)) => {
                receive::start(&mut state.transfer(), op);
                op
            }
            Some(Retry::Rest(op, from)) => {
                rendezvous_recv::stage_rest(&mut state.transfer(), op, from);
                op
            }
            Some(Retry::Verify(op)) => {
                landing::check_arrival(&mut state.transfer(), op);
                op
            }
            Some(Retry::Unmap(op)) => {
                unmap(state, op);
                op
            }
            Some(Retry::Push(op, fetch)) => {
                rendezvous_send::push(&mut state.transfer(), op, fetch.0, fetch.1);
                op
            }
            Some(Retry::Reply(op)) => {
                RegionOwner::of(state).reply(op);
                op
            }
            Some(Retry::Chunk(conn, chunk)) => {
                if let Err(violation) = staged_recv::on_chunk(&mut state.transfer(), conn, chunk.0, chunk.1) {
                    teardown::end_broken(state, conn, Broken::Violation(violation));
                }
                continue;
            }
            Some(Retry::Stream(key)) => {
                StreamReader::of(state).advance(key);
                busy = true;
                continue;
            }
            None => break,
        };
        if let Some(op) = state.requests.get(op) {
            service::check_revoked(state, op.conn);
        }
    }
    busy |= followup::drain(state);
    if state.leased.has_failed() {
        for id in state.requests.select(|op| !op.has_ended()) {
            copy_done::fail_with_its_lease(state, id);
        }
    }
    if state.requests.needs_polling() {
        check_holds(state);
    }
    if state.order.has_grouped() {
        check_deadlines(state);
    }
    if state.inbox.departed().is_over_bound(state.env.config().receive_window) {
        departed::evict(state);
    }
    if state.progress.has_retirements() {
        match state.progress.take_retirements() {
            Some(ids) => state.conns.withdraw_retired(&ids),
            None => state.conns.withdraw_freed(),
        }
    }
    busy || waiting(state) != before
}

/// Moves on the ops whose streams have caught up with them.
fn check_events(state: &mut State) -> bool {
    let (mut any, mut misses) = (false, 0);
    for _ in 0..state.order.unready() {
        let Some(id) = state.order.next_unready() else { break };
        let Some(op) = state.requests.get_mut(id).filter(|op| !op.has_ended()) else { continue };
        let has_passed = op.span.event.as_ref().map_or(Ok(true), |event| event.has_passed());
        match has_passed.map(|passed| passed && !op.follows_others()) {
            Ok(true) => {
                (op.span.event, any) = (None, true);
                match (op.phase(), op.role, op.conn) {
                    (Phase::Offered, ..) => rendezvous_send::announce_ready(&mut state.transfer(), id),
                    (Phase::Queued, Role::Put(_) | Role::Get(_), conn) => {
                        state.conns[conn].backlog.push_front(id)
                    }
                    (_, Role::Notify, _) => state.completion().succeed(id),
                    _ => receive::start(&mut state.transfer(), id),
                }
            }
            Ok(false) => {
                state.order.await_ready(id);
                misses += 1;
                if misses == EVENTS_PER_ROUND {
                    break;
                }
            }
            Err(error) => {
                state.completion().fail(id, error.into());
                any = true;
            }
        }
    }
    any
}

/// Handles the copies on users' streams that have ended, and says whether there were any.
fn reap_stream_copies(state: &mut State) -> bool {
    let mut any = false;
    while let Some((job, result)) = state.copies.next_ended_on_stream() {
        any = true;
        copy_done::handle(state, job, result.map_err(Error::from));
        followup::drain(state);
    }
    any
}

/// Lets go of what peers can no longer touch, and of requests that have waited long enough for that.
fn check_holds(state: &mut State) {
    for hold in state.requests.end_quarantines() {
        state.completion().release(hold);
    }
    while let Some(op) = state.requests.next_overdue() {
        state.waiters.wake(&mut op.waker);
    }
}

/// Fails the ops for which a stream has waited too long.
fn check_deadlines(state: &mut State) {
    let had_waiting_stream = state.order.has_waiting_stream();
    for id in state.order.late(|id| state.requests.get(id).is_none_or(|op| op.phase() == Phase::Done)) {
        cancel::give_up(state, id, Error::Timeout);
        followup::drain(state);
    }
    if had_waiting_stream != state.order.has_waiting_stream() {
        state.waiters.mark_dirty();
    }
}

/// Asks peers to unmap the op's memory. The op succeeds once all have, and is retried until then.
pub fn unmap(state: &mut State, id: OpId) {
    let Some(op) = state.requests.running(id) else { return };
    // Dropping a part of an arena frees nothing, and its neighbours need the mapping.
    let is_part = op.span.allocation.as_ref().is_some_and(|own| !Arc::ptr_eq(own, own.whole()));
    if !is_part && state.conns.withdraw_under(&op.span) {
        state.deferred.retry(Retry::Unmap(id))
    } else {
        state.completion().succeed(id)
    }
}
