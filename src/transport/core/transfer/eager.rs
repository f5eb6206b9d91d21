//! The fast path of a small host message, which travels whole in one `Eager` frame.

use slotmap::Key;

use super::context::Transfer;
use crate::memory::copy_bytes;
use crate::topology::Protocol;
use crate::transport::core::state::{ConnId, OpId, Phase, SmallMessage, Transition};
use crate::transport::protocol::frame::{Channel, Eager, Head};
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

/// In the commonest cases, completes a receive or a claim with the frame that was just read. Otherwise it does nothing,
/// and says so.
#[inline(always)]
pub fn receive_at_once(t: &mut Transfer<'_>, id: ConnId, frame: &[u8]) -> bool {
    let Some((&Eager { channel, header, tag }, data)) = Eager::of(frame) else { return false };
    if channel != Channel::Tag as u8 || header != 0 {
        return channel == Channel::Active as u8 && claim_at_once(t, id, tag, header.into(), data);
    }
    let conn = &mut t.conns[id];
    let Some(reader) = t.inbox.matcher(Channel::Tag).receive_for(tag, conn.source) else {
        return false;
    };
    let op = &mut t.requests[reader];
    if !op.is_plain_for(data.len()) || !conn.credits.pass(message_cost(data.len())) {
        return false;
    }
    // SAFETY: the request keeps its host memory valid, and it is long enough.
    unsafe { copy_bytes(data, op.span.ptr as *mut u8) };
    op.span.allocation = None;
    complete(t, id, reader, (Channel::Tag, tag), data.len());
    true
}

/// A small active message goes to its request whole.
#[inline(always)]
fn claim_at_once(t: &mut Transfer<'_>, id: ConnId, tag: u64, header: usize, bytes: &[u8]) -> bool {
    let conn = &mut t.conns[id];
    let Some(reader) = t.inbox.matcher(Channel::Active).receive_for(tag, conn.source) else {
        return false;
    };
    let op = &mut t.requests[reader];
    if op.orphan || !SmallMessage::fits(header, bytes) || !conn.credits.pass(message_cost(bytes.len())) {
        return false;
    }
    SmallMessage::fill(&mut op.outcome.small, header, bytes);
    complete(t, id, reader, (Channel::Active, tag), bytes.len() - header);
    true
}

/// Makes a posted op done, with the message that has just come on this connection.
#[inline(always)]
fn complete(t: &mut Transfer<'_>, id: ConnId, reader: OpId, (channel, tag): (Channel, u64), len: usize) {
    let (op, conn) = (&mut t.requests[reader], &mut t.conns[id]);
    let Phase::Posted(at) = op.phase() else { unreachable!("the matcher has it") };
    (op.outcome.len, op.outcome.tag, op.outcome.peer, op.outcome.conn) = (len, tag, conn.peer, id);
    op.advance(Transition::ReceiveAtOnce);
    (op.source, op.order) = (Some(conn.source), t.inbox.next_arrival());
    conn.counters.count_received(len, Protocol::Eager, true);
    t.waiters.wake(&mut op.waker);
    if op.conn == id {
        (op.conn, conn.ops) = (ConnId::null(), conn.ops - 1);
    } else if !op.conn.is_null() {
        t.completion().attach(reader, ConnId::null());
    }
    t.inbox.matcher_mut(channel).unpost(at, reader);
}
