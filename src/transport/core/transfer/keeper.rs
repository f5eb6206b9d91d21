//! Keeping the data of a receive that was given up, for the next receive.
//!
//! Its sender may already have been told of success, so the data must not be lost. A dropped receive therefore goes on.
//! A *stand-in* message takes the old one's place in the queue, and the receive becomes its *keeper*: an op whose only
//! job is to keep the buffer that is the message's body.

use std::ops::Range;

use slotmap::Key;

use super::context::Transfer;
use super::launch;
use crate::Result;
use crate::cuda::Via;
use crate::memory::{Span, pair_up};
use crate::transport::core::state::{
    Body, ConnId, Followup, Message, MessageId, OpId, Plan, Step, Transition,
};
use crate::transport::protocol::frame::{Channel, MAX_DATA};
use crate::transport::protocol::{Source, message_cost};

/// Copies some of a buffer's bytes, which nothing is writing, to the heap. From a GPU that blocks.
///
/// # Safety
/// The memory is valid, and holds the range.
unsafe fn copy_out(span: &Span, range: Range<usize>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    let heap = Span::host(bytes.as_mut_ptr() as u64, range.len());
    // SAFETY: the caller vouches for the span, and the vector is as long as the range.
    unsafe {
        match span.device {
            None => heap.copy_from(0, span, range.start, range.len()),
            Some(device) => {
                let pieces = pair_up(span.cursor(range.start), heap.cursor(0), range.len());
                device.copy_now(pieces.map(|piece| (piece, Via::Pageable)))?
            }
        }
    }
    Ok(bytes)
}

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

/// Parts a receive from a message that is still whole.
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
pub fn fill(t: &mut Transfer<'_>, message: MessageId, id: OpId) {
    let (Some(message), op) = (t.inbox.get_mut(message), &mut t.requests[id]) else { return };
    if op.orphan && op.owned && (!op.span.is_host() || message.len > MAX_DATA) {
        message.body = Body::Kept(t.requests.hold(id));
    } else {
        // SAFETY: the op still has its buffer, and has received these bytes.
        let bytes = unsafe { copy_out(&op.span, 0..message.len) };
        message.body = bytes.map_or_else(|error| Body::Gone(Box::new(error)), Body::Bytes);
    }
}

/// It now only keeps its buffer, for as long as messages hold it, and no connection waits for it.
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
        // Nothing has proved that copies between these two arrive.
        // SAFETY: the keeper has its buffer, which holds the message.
        let bytes = unsafe { copy_out(&kept.span, 0..message.len) };
        let hold = message.take_keeper();
        message.body = bytes.map_or_else(|error| Body::Gone(Box::new(error)), Body::Bytes);
        hold.into_iter().for_each(|hold| t.completion().release(hold));
        return t.deferred.follow_up(Followup::Receive(id));
    }
    // SAFETY: the request keeps its memory valid, and the job holds the keeper.
    let plan =
        unsafe { Plan::new(&op.span, op.outcome.len, &kept.span, message.taken, op.segment, op.span.device) };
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
