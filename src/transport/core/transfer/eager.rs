//! The fast path of a small host message, which travels whole in one `Eager` frame.

use slotmap::Key;

use super::context::Transfer;
use crate::memory::copy_bytes;
use crate::topology::Protocol;
use crate::transport::core::state::{Body, ConnId, Message, OpId, Outcome, Phase, Transition};
use crate::transport::protocol::frame::{Channel, Eager, MAX_HEADER};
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
    let Some((Eager { channel, header, tag }, data)) = Eager::of(frame) else { return false };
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
    let order = t.inbox.next_arrival();
    complete(t, id, reader, (Channel::Tag, tag), data.len(), order);
    true
}

/// The active message is recorded as any other is, so that a dropped request can give it back.
#[inline(never)]
fn claim_at_once(t: &mut Transfer<'_>, id: ConnId, tag: u64, header: usize, payload: &[u8]) -> bool {
    let (conn, cost) = (&mut t.conns[id], message_cost(payload.len()));
    let Some(reader) = t.inbox.matcher(Channel::Active).receive_for(tag, conn.source) else {
        return false;
    };
    let Some((header, data)) = payload.split_at_checked(header).filter(|_| header <= MAX_HEADER) else {
        return false;
    };
    if t.requests[reader].orphan || conn.credits.is_spent() || conn.credits.charge(cost).is_err() {
        return false;
    }
    let (sender, order) = ((conn.peer, conn.source), t.inbox.next_arrival());
    let (header, body) = (header.to_vec(), Body::Bytes(data.to_vec()));
    t.requests[reader].outcome.message = t.inbox.insert_with(
        #[inline(always)]
        || Message {
            order,
            cost,
            header,
            ..Message::new(id, sender, Channel::Active, tag, data.len(), body)
        },
    );
    complete(t, id, reader, (Channel::Active, tag), data.len(), order);
    true
}

/// Makes a posted op done, with the message that has just come on this connection.
#[inline(always)]
fn complete(
    t: &mut Transfer<'_>,
    id: ConnId,
    reader: OpId,
    (channel, tag): (Channel, u64),
    len: usize,
    order: u64,
) {
    let (op, conn) = (&mut t.requests[reader], &mut t.conns[id]);
    let Phase::Posted(at) = op.phase() else { unreachable!("the matcher has it") };
    op.outcome = Outcome { len, tag, peer: conn.peer, conn: id, ..op.outcome };
    op.advance(Transition::ReceiveAtOnce);
    (op.source, op.order) = (Some(conn.source), order);
    conn.counters.count_received(len, Protocol::Eager, true);
    t.waiters.wake(&mut op.waker);
    if op.conn == id {
        (op.conn, conn.ops) = (ConnId::null(), conn.ops - 1);
    } else if !op.conn.is_null() {
        t.completion().attach(reader, ConnId::null());
    }
    t.inbox.matcher_mut(channel).unpost(at, reader);
}
