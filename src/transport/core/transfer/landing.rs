//! Counting the bytes that reach a receive buffer, and ending the receive after the last.
//!
//! A receive takes its message in one *segment*. A byte stream's read may take several, from several writes.

use slotmap::Key;

use super::context::Transfer;
use super::{keeper, launch};
use crate::memory::Span;
use crate::transport::core::state::{Job, OpId, Phase, Plan, Retry, Role, Step};
use crate::transport::protocol::frame::{Finish, Status};

/// Copies up to a frame's worth of bytes to `at` bytes into the segment that an op is receiving.
pub fn land(t: &mut Transfer<'_>, id: OpId, at: usize, data: &Span) {
    let op = &mut t.requests[id];
    op.left -= data.len;
    let at = op.outcome.len + at;
    if op.span.is_host() {
        // SAFETY: the request keeps its memory valid.
        unsafe { op.span.copy_from(at, data, 0, data.len) };
        return check_arrival(t, id);
    }
    let slot = t.env.host_slot(data.len);
    // SAFETY: the request keeps its memory valid. A GPU reads from the slot, which the job keeps.
    let plan = unsafe {
        slot.span.copy_from(0, data, 0, data.len);
        Plan::new(&op.span, at, &slot.span, 0, data.len, None)
    };
    let job = Job::new(id, op.conn, Step::Uploaded(Box::new(slot)));
    launch::start(t, plan, job);
}

/// Completes the segment if all of it has landed, and nothing that it read was revoked meanwhile.
#[inline]
pub fn check_arrival(t: &mut Transfer<'_>, id: OpId) {
    let Some(op) =
        t.requests.get(id).filter(|op| op.phase == Phase::Receiving && op.left == 0 && op.copies == 0)
    else {
        return;
    };
    if op.has_read && t.conns.get(op.conn).is_some_and(|conn| !conn.knows_all_revocations()) {
        return t.deferred.retry(Retry::Verify(id));
    }
    segment_done(t, id, true);
}

#[inline]
pub fn segment_done(t: &mut Transfer<'_>, id: OpId, answer: bool) {
    let op = &mut t.requests[id];
    let (message_id, len, protocol) = (std::mem::take(&mut op.message), op.segment, op.outcome.protocol);
    let message = &mut t.inbox[message_id];
    (op.phase, op.has_read, message.reader) = (Phase::Queued, false, OpId::null());
    op.outcome.len += len;
    message.taken += len;
    let has_stand_in = op.rare.as_ref().is_some_and(|rare| !rare.stand_in.is_null());
    let (role, conn, sender, whole) = (op.role, message.conn, message.op, message.taken == message.len);
    if sender != 0 {
        t.conns[conn].counters.count_received(len, protocol, whole);
        if answer {
            let finish = Finish { status: Status::of(Ok(protocol)) as u8, op: sender, value: len as u64 };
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
