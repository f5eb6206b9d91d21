//! Keeping the data of a receive that was given up, for the next receive.
//!
//! Its sender may already have been told of success, so the data must not be lost. A dropped receive therefore goes on.
//! A *stand-in* message takes the old one's place in the queue, and the receive becomes its *keeper*: an op whose only
//! job is to keep the buffer that is the message's body.

use slotmap::Key;

use super::context::Transfer;
use super::launch;
use crate::Error;
use crate::memory::Span;
use crate::transport::core::state::{
    Body, ConnId, CopyPlan, Followup, Hold, Message, MessageId, Op, OpId, Role, Step, Transition,
};
use crate::transport::protocol::frame::{Channel, MAX_DATA};
use crate::transport::protocol::{Source, message_cost};

/// Adds a message for the bytes of a dropped receive up to `len`. It counts against its sender's window again.
pub fn add_returned(
    t: &mut Transfer<'_>,
    id: OpId,
    source: Source,
    channel: Channel,
    order: u64,
    len: usize,
) -> MessageId {
    let outcome = t.requests[id].outcome;
    // Not all of a long one counts, or the sender could send nothing else until it has been received.
    let cost = message_cost(len.min(t.env.config().receive_window / 4));
    let message = Message::new(outcome.conn, (outcome.peer, source), channel, outcome.tag, len, Body::Coming);
    match t.conns.get_mut(outcome.conn) {
        Some(conn) => conn.credits.hold(cost),
        None => t.inbox.departed_mut().count(source, cost as usize, None, t.conns.has_source(source)),
    }
    t.inbox.insert_with(|| Message { order, cost, is_returned: true, ..message })
}

/// Separates a receive from its message, of which it has taken nothing, and returns the message.
pub fn unbind(t: &mut Transfer<'_>, id: OpId) -> MessageId {
    let message = std::mem::take(&mut t.requests[id].message);
    t.inbox.get_mut(message).into_iter().for_each(|message| message.reader = OpId::null());
    message
}

/// Ends a dropped receive whose message has arrived whole.
pub fn fill_stand_in(t: &mut Transfer<'_>, id: OpId) {
    let stand_in = std::mem::take(&mut t.requests[id].rare().stand_in);
    fill(t, stand_in, id);
    retire(t, id);
    if let Some(message) = t.inbox.get(stand_in) {
        t.deferred.follow_up(Followup::Receive(message.reader));
    }
}

/// Makes the op's buffer, or a copy of it, the body of a returned message.
pub fn fill(t: &mut Transfer<'_>, returned: MessageId, id: OpId) {
    let (Some(message), op) = (t.inbox.get_mut(returned), &t.requests[id]) else { return };
    if op.span.is_host() && message.len <= MAX_DATA && !op.has_slice() {
        let mut bytes = vec![0; message.len];
        // SAFETY: the op still has its buffer, and has received this many bytes.
        unsafe { Span::host(bytes.as_mut_ptr() as u64, message.len).copy_from(0, &op.span, 0, message.len) };
        message.body = Body::Bytes(bytes);
    } else if op.orphan && op.owned && !op.has_slice() {
        message.body = Body::Kept(t.requests.hold(id));
    } else {
        save(t, returned, id);
    }
}

/// Starts to copy a returned message from an op's buffer to a new keeper on the heap. [`saved`] follows.
fn save(t: &mut Transfer<'_>, message: MessageId, from: OpId) {
    let len = t.inbox[message].len;
    let keeper = t.requests.insert(Op::with_bytes(Role::Recv, vec![0; len]));
    t.requests[keeper].advance(Transition::Keep);
    // SAFETY: the op has received this many bytes. The job keeps it from being done, and holds the keeper.
    let plan = unsafe { CopyPlan::copy(&t.requests[keeper].span, 0, &t.requests[from].span, 0, len, None) };
    let step = Step::Saved { message, keeper: t.requests.hold(keeper) };
    let job = t.requests.begin_copy(from, step);
    launch::start(t, plan, job);
}

/// Gives a message the body that [`save`] has copied, or the `error` of that copy.
pub fn saved(t: &mut Transfer<'_>, id: MessageId, keeper: Hold, error: Option<Error>) {
    let Some(message) = t.inbox.get_mut(id) else { return t.completion().release(keeper) };
    t.deferred.follow_up(Followup::Receive(message.reader));
    match error {
        None => message.body = Body::Kept(keeper),
        Some(error) => {
            message.body = Body::Gone(Box::new(error));
            t.completion().release(keeper);
        }
    }
}

/// Makes an op a keeper. It stays for as long as messages hold it, and no connection waits for it.
pub fn retire(t: &mut Transfer<'_>, id: OpId) {
    t.requests[id].advance(Transition::Keep);
    t.completion().attach(id, ConnId::null());
    t.completion().try_complete(id);
}

/// Receives from the buffer of a dropped receive.
pub fn copy_kept(t: &mut Transfer<'_>, id: OpId, keeper: OpId) {
    let (op, kept) = (&t.requests[id], &t.requests[keeper]);
    let message = &mut t.inbox[op.message];
    if op
        .span
        .device
        .zip(kept.span.device)
        .is_some_and(|(to, from)| to != from || !op.span.copies_with(&kept.span))
    {
        // No test copy has proved that copies between these two arrive, so the message goes through the host.
        let (hold, message) = (message.take_keeper(), op.message);
        save(t, message, keeper);
        return hold.into_iter().for_each(|hold| t.completion().release(hold));
    }
    // SAFETY: the request keeps its memory valid, and the job holds the keeper.
    let plan = unsafe {
        CopyPlan::copy(&op.span, op.outcome.len, &kept.span, message.taken, op.segment, op.span.device)
    };
    let protocol = kept.outcome.protocol;
    let hold = t.requests.hold(keeper);
    let op = &mut t.requests[id];
    op.advance(Transition::Receive);
    (op.left, op.outcome.protocol) = (0, protocol);
    let job = t.requests.begin_copy(id, Step::Reclaimed(hold));
    launch::start(t, plan, job);
}

/// Frees the buffers that returned messages hold, as no receive can follow.
pub fn forget_all(t: &mut Transfer<'_>) {
    t.inbox
        .select(|message| matches!(message.body, Body::Kept(_)))
        .into_iter()
        .for_each(|id| t.completion().forget(id));
}
