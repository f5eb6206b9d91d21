//! Counting the bytes that reach a receive buffer, and ending the receive after the last.
//!
//! A receive takes its message in one *segment*. A byte stream's read may take several, from several writes.

use slotmap::Key;

use super::context::Transfer;
use super::{keeper, launch};
use crate::memory::Span;
use crate::transport::core::state::{
    Blocking, Body, CopyPlan, Env, Job, Message, OpId, Phase, Requests, Retry, Role, Step, Transition,
};
use crate::transport::protocol::frame::{Finish, Status};

/// Copies a frame's bytes to `at` bytes into the segment that an op is receiving.
pub fn land(t: &mut Transfer<'_>, id: OpId, at: usize, data: &[u8]) {
    let upload = copy_in(t.env, t.requests, t.blocking, id, at, data);
    finish(t, id, upload);
}

/// The same for the whole segment, if the op's message holds its bytes itself.
pub fn land_message(t: &mut Transfer<'_>, id: OpId) {
    let (op, inbox) = (&t.requests[id], &*t.inbox);
    let Message { body: Body::Bytes(bytes), taken, .. } = &inbox[op.message] else { return };
    let data = &bytes[*taken..][..op.segment];
    let upload = copy_in(t.env, t.requests, t.blocking, id, 0, data);
    finish(t, id, upload);
}

/// Copies `data` into the buffer if the CPU may do that now, and otherwise into a slot.
/// In that case, it returns the copy that is left to do.
#[inline]
fn copy_in(
    env: &Env,
    requests: &mut Requests,
    blocking: &Blocking,
    id: OpId,
    at: usize,
    data: &[u8],
) -> Option<(CopyPlan, Job)> {
    let (op, data) = (&mut requests[id], Span::from(data));
    let at = op.outcome.len + at;
    assert!(!op.has_ended() && at + data.len <= op.span.len, "the caller has checked the frame");
    op.left -= data.len;
    if op.span.is_host() && !(op.is_in_host_region() && blocking.regions_are_busy()) {
        // SAFETY: a running op's memory is valid, and holds the range.
        unsafe { op.span.copy_from(at, &data, 0, data.len) };
        return None;
    }
    let slot = env.host_slot(data.len);
    // SAFETY: as above. The slot is as long as the data, and the job keeps it.
    let plan = unsafe {
        slot.span.copy_from(0, &data, 0, data.len);
        CopyPlan::copy(&op.span, at, &slot.span, 0, data.len, None)
    };
    Some((plan, requests.begin_copy(id, Step::Uploaded(Box::new(slot)))))
}

#[inline]
fn finish(t: &mut Transfer<'_>, id: OpId, upload: Option<(CopyPlan, Job)>) {
    match upload {
        Some((plan, job)) => launch::start(t, plan, job),
        None => check_arrival(t, id),
    }
}

/// Completes the segment if all of it has landed, and nothing that it read was revoked meanwhile.
#[inline]
pub fn check_arrival(t: &mut Transfer<'_>, id: OpId) {
    let Some(op) =
        t.requests.get(id).filter(|op| op.phase() == Phase::Receiving && op.left == 0 && !op.is_copying())
    else {
        return;
    };
    if op.has_read && t.conns.get(op.conn).is_some_and(|conn| !conn.knows_all_revocations()) {
        return t.deferred.retry(Retry::Verify(id));
    }
    segment_done(t, id, true);
}

/// Ends the segment, and with it the receive unless that is a read. With `answer`, the sender is sent its `Finish`.
#[inline]
pub fn segment_done(t: &mut Transfer<'_>, id: OpId, answer: bool) {
    let op = &mut t.requests[id];
    let (message_id, len, protocol) = (std::mem::take(&mut op.message), op.segment, op.outcome.protocol);
    // The sender has counted what it has pushed.
    let (message, unknown) = (&mut t.inbox[message_id], len - std::mem::take(&mut op.fetched_to));
    op.advance(Transition::FinishSegment);
    (op.has_read, message.reader) = (false, OpId::null());
    op.outcome.len += len;
    message.taken += len;
    let has_stand_in = op.rare.as_ref().is_some_and(|rare| !rare.stand_in.is_null());
    let (role, conn, sender, whole) = (op.role, message.conn, message.op, message.taken == message.len);
    if sender != 0 {
        t.conns[conn].counters.count_received(len, protocol, whole);
        if answer {
            let finish = Finish { status: Status::of(Ok(protocol)) as u8, op: sender, value: unknown as u64 };
            t.conns.acknowledge(conn, finish);
        }
    }
    if whole {
        t.completion().forget(message_id);
    }
    match role {
        Role::Read { peer, pair_index, .. } => t.deferred.retry(Retry::Stream((peer, pair_index))),
        _ if has_stand_in => keeper::fill_stand_in(t, id),
        _ => t.completion().succeed(id),
    }
}
