//! Requests that are cancelled, time out or are dropped. What a receive has taken by then goes to the next one.

use slotmap::Key;

use super::peer_events;
use super::state::{Collected, Followup, Lease, Message, Op, OpId, Phase, Role, State};
use super::transfer::byte_stream::StreamReader;
use super::transfer::{keeper, matching};
use crate::Error;
use crate::transport::protocol::frame::Channel;

/// Fails an op. If it was cancelled or has timed out, its data stays for the next receive where that is possible.
pub fn give_up(state: &mut State, id: OpId, error: Error) {
    let Some(op) = state.requests.running(id) else { return };
    let is_tagged_and_here = |message: &Message| message.channel == Channel::Tag && message.op == 0;
    let has_data = op.has_taken() || state.inbox.get(op.message).is_some_and(is_tagged_and_here);
    let keeps_data =
        matches!(error, Error::Timeout | Error::Cancelled) && has_data && !is_receiving(state, op);
    match op.role {
        Role::Read { .. } if keeps_data => StreamReader::of(state).stop_read(id, error),
        _ if keeps_data && !op.message.is_null() => {
            let message = keeper::unbind(&mut state.transfer(), id);
            state.completion().fail(id, error);
            matching::requeue(&mut state.transfer(), message);
        }
        _ => state.completion().fail(id, error),
    }
}

/// Whether a sender's data is on its way into the op's buffer, so that ending the op now would fail that sender.
fn is_receiving(state: &State, op: &Op) -> bool {
    op.phase() != Phase::Matched && state.inbox.get(op.message).is_some_and(|message| message.op != 0)
}

/// Whether a GPU is copying a returned message into the op's buffer. Each receive that is given up meanwhile starts
/// that afresh, so a loop of short timeouts would never get the message.
pub fn is_reclaiming(state: &State, id: OpId) -> bool {
    let op = &state.requests[id];
    op.phase() == Phase::Receiving && state.inbox.get(op.message).is_some_and(|message| message.is_returned)
}

/// Ends the wait for an op that [`time_out`] has spared. If it can keep its buffer it goes on, as if
/// its request had been dropped.
pub fn stop_waiting(state: &mut State, id: OpId) -> Option<Collected> {
    let op = &state.requests[id];
    if op.owned && op.has_taken() && is_receiving(state, op) {
        return Some(Collected::Held(Box::new(Error::Timeout)));
    }
    give_up(state, id, Error::Timeout);
    None
}

/// Fails an op unless it has been matched with a message.
pub fn cancel(state: &mut State, id: OpId) {
    if state
        .requests
        .get(id)
        .is_some_and(|op| op.message.is_null() && (op.outcome.len == 0 || op.has_taken()))
    {
        give_up(state, id, Error::Cancelled);
    }
}

/// Fails an op whose deadline has passed. It spares a receive whose data is already moving, and returns whether it did.
pub fn time_out(state: &mut State, id: OpId) -> bool {
    let is_spared = state.requests[id].has_taken()
        && (is_receiving(state, &state.requests[id]) || is_reclaiming(state, id));
    if is_spared {
        state.requests[id].rare().is_late = true
    } else {
        give_up(state, id, Error::Timeout)
    }
    is_spared
}

/// Its request is gone: the op keeps `buffer` until it is done. A receive is cancelled, and gives back what
/// it has taken.
pub fn detach(state: &mut State, id: OpId, buffer: Box<dyn Send>) {
    state.waiters.set_waker(&mut state.requests[id].waker, None);
    state.leased.of(&state.requests[id]).into_iter().for_each(Lease::note_orphan);
    let op = &mut state.requests[id];
    (op.orphan, op.rare().keep) = (true, Some(buffer));
    match op.role {
        _ if op.has_taken() => give_back(state, id),
        _ if op.phase() == Phase::Done => state.completion().free(id),
        _ if op.latch_hold().is_some() => {}
        Role::Recv | Role::Claim(_) | Role::Accept(_) | Role::PeerEvent => cancel(state, id),
        Role::Read { .. } | Role::Region => give_up(state, id, Error::Cancelled),
        _ => {}
    }
}

/// Gives back what an op [has taken](Op::has_taken). It has its buffer, and no request.
fn give_back(state: &mut State, id: OpId) {
    let op = &state.requests[id];
    match op.role {
        Role::Accept(token) => state.deferred.follow_up(Followup::Unaccept(token, op.outcome.conn)),
        Role::PeerEvent => peer_events::give_back(state, id),
        Role::Claim(_) => {
            let small = op.outcome.small.as_ref().zip(op.source);
            let claimed = small.map_or(op.outcome.message, |(small, source)| {
                state.inbox.insert_small(&op.outcome, small, source, op.order)
            });
            matching::requeue(&mut state.transfer(), claimed)
        }
        // `StreamReader::advance` stops it once the write that it is taking has arrived.
        Role::Read { .. } if is_receiving(state, op) => return,
        Role::Read { .. } => return StreamReader::of(state).stop_read(id, Error::Cancelled),
        _ if op.message.is_null() || is_receiving(state, op) => {
            return matching::leave_stand_in(&mut state.transfer(), id);
        }
        _ => return give_up(state, id, Error::Cancelled),
    }
    state.completion().free(id);
}
