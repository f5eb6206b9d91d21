//! The fast path of a small host message, which travels whole in one `Eager` frame.

use slotmap::Key;

use super::context::Transfer;
use crate::memory::copy_bytes;
use crate::topology::Protocol;
use crate::transport::core::state::{ConnId, Outcome, Phase, Transition};
use crate::transport::protocol::frame::{self, Channel};
use crate::transport::protocol::message_cost;

/// Sends a small message without making an op, if its `data` is at hand and nothing is in its way.
#[inline(always)]
pub fn send_at_once(
    t: &mut Transfer<'_>,
    id: ConnId,
    channel: Channel,
    tag: u64,
    header: &[u8],
    data: &[u8],
) -> bool {
    let conn = &t.conns[id];
    data.len() <= t.env.config().eager_limit
        && conn.backlog.is_empty()
        && !conn.closing
        && conn.has_credit()
        && t.conns.send_eager(id, channel, tag, header, data)
}

/// In the commonest case, completes a receive with the frame that was just read. Otherwise it does nothing, and
/// says so.
#[inline(always)]
pub fn receive_at_once(t: &mut Transfer<'_>, id: ConnId, frame: &[u8]) -> bool {
    let Some((tag, data)) = frame::Eager::as_tagged(frame) else { return false };
    let conn = &mut t.conns[id];
    let Some(reader) = t.inbox.matcher(Channel::Tag).receive_for(tag, conn.source) else {
        return false;
    };
    let op = &mut t.requests[reader];
    let Phase::Posted(at) = op.phase() else { return false };
    let is_ours = op.conn == id;
    if !op.is_plain_for(data.len()) || !conn.credits.pass(message_cost(data.len())) {
        return false;
    }
    // SAFETY: the request keeps its host memory valid, and it is long enough.
    unsafe { copy_bytes(data, op.span.ptr as *mut u8) };
    op.outcome = Outcome { len: data.len(), tag, peer: conn.peer, conn: id, ..op.outcome };
    op.advance(Transition::ReceiveAtOnce);
    op.span.allocation = None;
    (op.source, op.order) = (Some(conn.source), t.inbox.next_arrival());
    conn.counters.count_received(data.len(), Protocol::Eager, true);
    t.waiters.wake(&mut op.waker);
    if is_ours {
        (op.conn, conn.ops) = (ConnId::null(), conn.ops - 1);
    } else if !op.conn.is_null() {
        t.completion().attach(reader, ConnId::null());
    }
    t.inbox.matcher_mut(Channel::Tag).unpost(at, reader);
    true
}
