//! Bringing receives and messages together. `protocol::matching` has the queues and the order.

use super::context::Transfer;
use super::{keeper, receive};
use crate::Error;
use crate::memory::Span;
use crate::transport::core::state::{
    Body, ConnId, Followup, Message, MessageId, OpId, Outcome, Phase, Role, Transition,
};
use crate::transport::protocol::TagFilter;
use crate::transport::protocol::frame::Channel;

/// Gives a receive or claim that was just added the earliest message that fits, or else posts it in the matcher.
#[inline(never)]
pub fn match_recv(t: &mut Transfer<'_>, id: OpId, filter: TagFilter, endpoint: Option<ConnId>) -> OpId {
    let (op, conn) = (&mut t.requests[id], endpoint.map(|conn| &mut t.conns[conn]));
    let channel = op.role.matched_in();
    let (matcher, from) = (t.inbox.matcher_mut(channel), conn.as_ref().map(|conn| conn.source));
    if let Some(message) = matcher.message_for(filter, from) {
        give(t, id, message);
        t.copies.launch_if_idle();
        return id;
    }
    op.advance(Transition::Post(matcher.post(filter, from, id)));
    match endpoint.zip(conn) {
        Some((endpoint, conn)) if conn.is_open() => (op.conn, conn.ops) = (endpoint, conn.ops + 1),
        Some((endpoint, _)) => follow_successor(t, id, endpoint),
        None => {}
    }
    if t.conns.has_want_lists() && t.requests.is_running(id) {
        t.conns.want(channel, filter, from);
    }
    id
}

/// Does what [`match_recv`] does in the commonest case: no message is queued, no peer lacks credit,
/// and its connection is open. Otherwise it does nothing, and says so.
#[inline(always)]
pub fn post_at_once(
    t: &mut Transfer<'_>,
    id: OpId,
    channel: Channel,
    filter: TagFilter,
    endpoint: Option<ConnId>,
) -> bool {
    let (op, matcher) = (&mut t.requests[id], t.inbox.matcher_mut(channel));
    if matcher.has_messages() || t.conns.has_want_lists() {
        return false;
    }
    let from = match endpoint.map(|endpoint| (endpoint, &mut t.conns[endpoint])) {
        Some((_, conn)) if !conn.is_open() => return false,
        Some((endpoint, conn)) => {
            (op.conn, conn.ops) = (endpoint, conn.ops + 1);
            Some(conn.source)
        }
        None => None,
    };
    op.advance(Transition::Post(matcher.post(filter, from, id)));
    true
}

/// Has a receive on an endpoint whose own connection has ended wait on the paired one, or fails it.
#[cold]
fn follow_successor(t: &mut Transfer<'_>, reader: OpId, endpoint: ConnId) {
    match t.conns.source_of(endpoint) {
        Ok(conn) => t.completion().attach(reader, conn),
        Err(error) => t.completion().fail(reader, error),
    }
}

/// Gives a tagged or active message to the earliest receive that takes it, or queues it.
#[inline(always)]
pub fn match_message(t: &mut Transfer<'_>, id: MessageId) {
    let &Message { conn, source, channel, tag, op, .. } = &t.inbox[id];
    while let Some(reader) = t.inbox.matcher(channel).receive_for(tag, source) {
        if let Phase::Posted(at) = t.requests[reader].phase() {
            t.requests[reader].advance(Transition::Unpost);
            t.inbox.matcher_mut(channel).unpost(at, reader);
        }
        if give(t, reader, id) {
            return;
        }
    }
    if op != 0 && t.conns[conn].declines_offers() {
        return t.deferred.follow_up(Followup::TurnAway(id));
    }
    t.inbox.queue(id);
    t.waiters.wake_watchers();
}

/// Gives a message to a receive. If that is too short it fails, and the message stays for the next.
#[inline]
pub fn give(t: &mut Transfer<'_>, reader: OpId, id: MessageId) -> bool {
    let (op, needed) = (&t.requests[reader], t.inbox[id].len);
    let (capacity, claim) = (op.span.len, matches!(op.role, Role::Claim(_)));
    if !claim && needed > capacity && !allocate(t, reader, needed) {
        t.completion().fail(reader, Error::TooShort { needed, capacity });
        return false;
    }
    let (op, message) = (&mut t.requests[reader], &mut t.inbox[id]);
    if claim {
        op.outcome = Outcome { message: id, ..message.outcome() };
    }
    // A stream group's receive goes on when it is dropped, and an active message's payload has been claimed.
    if (claim || message.channel == Channel::Tag) && op.latch_hold().is_none() {
        (op.source, op.order) = (Some(message.source), message.order);
    }
    t.inbox.unqueue(id);
    if claim {
        t.completion().succeed(reader)
    } else {
        receive::bind(t, reader, id)
    }
    true
}

/// Gives a receive a buffer of `len` bytes, if it is one that allocates and there is memory for it.
#[cold]
fn allocate(t: &mut Transfer<'_>, reader: OpId, len: usize) -> bool {
    let op = &mut t.requests[reader];
    let Some(Ok(mut bytes)) = op.is_unsized().then(|| bytemuck::try_zeroed_vec::<u8>(len)) else {
        return false;
    };
    // Its output is taken or dropped only once the op is done.
    op.span = Span::host(bytes.as_mut_ptr() as u64, len);
    t.requests.set_output(reader, bytes);
    true
}

/// Matches a message again that a receive has given back.
pub fn requeue(t: &mut Transfer<'_>, id: MessageId) {
    match t.inbox[id].body {
        Body::Gone(_) => t.completion().forget(id),
        _ => match_message(t, id),
    }
}

/// Queues a stand-in for the message of a dropped receive, at that message's place. See [`keeper`].
pub fn leave_stand_in(t: &mut Transfer<'_>, id: OpId) {
    let op = &t.requests[id];
    let (Some(source), is_done) = (op.source, op.has_ended()) else { return };
    let len = if is_done { op.outcome.len } else { op.segment };
    let stand_in = keeper::add_returned(t, id, source, Channel::Tag, op.order, len);
    t.requests[id].rare().stand_in = stand_in;
    if is_done {
        keeper::fill_stand_in(t, id);
    }
    match_message(t, stand_in);
}
