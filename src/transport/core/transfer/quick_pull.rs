//! The fast path of a GPU message: a posted receive pulls it whole from memory that is mapped already, on the same GPU.
//!
//! Each step leaves the records as the general path would, so whatever happens in between is handled there.

use std::sync::Arc;

use slotmap::Key;
use zerocopy::IntoBytes;

use super::context::Transfer;
use crate::cuda::pointer::Class;
use crate::cuda::{Engine, LONGEST_RUN, Piece, Via};
use crate::cuda_ipc::Place;
use crate::memory::Allocation;
use crate::topology::Protocol;
use crate::transport::core::state::{
    Body, Conn, ConnId, CopyToken, Job, Message, Offered, Op, OpId, PeerMemory, Phase, Role, Step,
    Transition, Waiters, device_of, wire,
};
use crate::transport::protocol::frame::{self, Channel, Finish, Head, Offer, Status, flag};
use crate::transport::protocol::{Reach, message_cost};

const PULLED: u8 = Status::ZeroCopy as u8;

/// Offers the new op of a tagged send from plain GPU memory, if the peer knows that and nothing is in its way. Otherwise it
/// does nothing, and says so.
#[inline(always)]
pub fn offer(t: &mut Transfer<'_>, to: ConnId, id: OpId, tag: u64) -> bool {
    let (op, conn) = (&mut t.requests[id], &mut t.conns[to]);
    let may_go = conn.is_clear() && conn.has_credit() && op.span.len > 0;
    let Some(Place { export, offset }) = conn.exporter.known(&op.span).filter(|_| may_go) else {
        return false;
    };
    let (channel, flags) = (Channel::Tag as u8, if conn.copy_leader.on_send() { flag::LEADS } else { 0 });
    let (device, len) = (device_of(&op.span), op.span.len as u64);
    let head = Offer { channel, flags, header: 0, device, tag, len, op: wire(id), export, offset, at: 0 };
    if !conn.link.try_send(&[head.wire().as_bytes(), &[], &[]]) {
        return false;
    }
    op.advance(Transition::Offer);
    (op.conn, op.left) = (to, op.span.len);
    (conn.ops, conn.messages) = (conn.ops + 1, conn.messages + 1);
    conn.credits.spend(message_cost(0));
    t.conns.wrote(to);
    true
}

/// Completes a send that the peer has pulled whole, unless something has befallen it. If so it does nothing, and says so.
#[inline(always)]
pub fn on_finish(t: &mut Transfer<'_>, from: ConnId, finish: &Finish) -> bool {
    let Some(id) = t.requests.named(from, finish.op) else { return false };
    let (op, conn) = (&mut t.requests[id], &mut t.conns[from]);
    let is_plain = op.rare.is_none() && op.span.event.is_none() && !(op.is_held() | op.fenced | op.orphan);
    if !is_plain || (op.phase(), op.left as u64, finish.status) != (Phase::Offered, finish.value, PULLED) {
        return false;
    }
    (op.left, op.outcome.len, op.outcome.protocol) = (0, op.span.len, Protocol::ZeroCopy);
    conn.counters.count_sent(op.span.len, Protocol::ZeroCopy);
    complete(op, conn, t.waiters);
    true
}

/// Makes a plain op of an open connection done.
#[inline(always)]
fn complete(op: &mut Op, conn: &mut Conn, waiters: &mut Waiters) {
    op.advance(Transition::End);
    op.advance(Transition::Complete);
    (op.span.allocation, op.conn, conn.ops) = (None, Key::null(), conn.ops - 1);
    waiters.wake(&mut op.waker);
}

/// Records and matches the offer that was just read, and queues its copy. If it gives `None`, the general path must take
/// the frame.
#[inline(always)]
pub fn start(t: &mut Transfer<'_>, from: ConnId, head: &Offer) -> Option<()> {
    let (conn, tag, len) = (&mut t.conns[from], head.tag, head.len as usize);
    let (theirs, place) =
        (frame::peer_device(head.device)?, Place { export: head.export, offset: head.offset });
    if (head.channel, head.flags & !flag::LEADS, head.header) != (Channel::Tag as u8, 0, 0)
        || head.op == 0
        || conn.local
        || conn.credits.is_spent()
    {
        return None;
    }
    conn.copy_leader.on_receive(head.flags != 0);
    let reader = t.inbox.matcher(Channel::Tag).receive_for(tag, conn.source)?;
    let op = &mut t.requests[reader];
    let (Some(ours), Phase::Posted(at), Role::Recv) = (op.span.device, op.phase(), op.role) else {
        return None;
    };
    let is_plain = op.span.layout.is_none() && op.span.event.is_none() && op.rare.is_none();
    let is_reached = matches!(
        op.span.class,
        Class::Legacy | Class::Vmm { .. } | Class::Pool { async_freeable: false, .. }
    );
    if !(is_plain
        && is_reached
        && (1..=op.span.len).contains(&len)
        && conn.copy_leader.is_ours()
        && matches!(conn.importer.reach(ours, theirs), Ok(Reach::Same { .. })))
        || op.would_block()
    {
        return None;
    }

    let engine = t.copies.engine(ours);
    // An engine's copies end in order, so of those from one mapping only the last has to keep it.
    let earlier = engine.last_token().map(|job| &mut job.mapping);
    let (src, mapping) = conn.importer.imports().reopen(place, len, ours, earlier)?;

    let (cost, order, sender) = (message_cost(0), t.inbox.next_arrival(), (conn.peer, conn.source));
    _ = conn.credits.charge(cost);
    conn.copy_leader.take_sent();
    let id = t.inbox.insert_with(
        #[inline(always)]
        || {
            let (device, memory) = (Some(theirs), PeerMemory::Placed(place));
            let body =
                Body::Offered(Offered { device, memory, late: false, follows: false, has_parts: false });
            let mut message = Message::new(from, sender, Channel::Tag, tag, len, body);
            (message.op, message.cost, message.order, message.reader) = (head.op, cost, order, reader);
            message
        },
    );
    conn.offers.append(head.op, id);
    op.advance(Transition::Unpost);
    op.advance(Transition::Match);
    op.advance(Transition::Receive);
    let dst = op.span.ptr;
    (op.message, op.source, op.order, op.segment, op.has_read) = (id, Some(conn.source), order, len, true);
    (op.outcome.tag, op.outcome.peer, op.outcome.conn) = (tag, conn.peer, from);
    op.outcome.protocol = Protocol::ZeroCopy;
    if op.conn != from {
        t.completion().attach(reader, from);
    }
    t.inbox.matcher_mut(Channel::Tag).unpost(at, reader);
    let token = t.requests.count_copy(reader);
    // SAFETY: the request keeps its memory valid, and `mapping` the peer's. Both hold `len` bytes.
    unsafe { queue(t.copies.engine(ours), Piece { src, dst, len: len as u64 }, from, token, mapping) };
    Some(())
}

/// Has a copy join the latest if that is a pull from the same mapping, or else gives it a job of its own.
///
/// # Safety
/// The destination stays valid until the token has been ended, and the source while `mapping` lives.
#[inline(always)]
unsafe fn queue(
    engine: &mut Engine<Job>,
    piece: Piece,
    conn: ConnId,
    token: CopyToken,
    mapping: Arc<Allocation>,
) {
    // `start` has taken the mapping from a job that had the same.
    let is_alike = matches!(engine.last_token(), Some(Job { step: Step::Pulled(_), mapping: None, .. }));
    // SAFETY: the job keeps the token, and it or a later one the mapping.
    unsafe {
        if is_alike
            && engine.join(piece)
            && let Some(Job { step: Step::Pulled(joined), mapping: kept, .. }) = engine.last_token()
        {
            joined.reserve(LONGEST_RUN - joined.len());
            joined.push(token);
            *kept = Some(mapping);
        } else {
            let job =
                Job { token, conn, step: Step::Pulled(Vec::new()), access: None, mapping: Some(mapping) };
            engine.copy(piece, Via::Device, job);
        }
    }
}

/// Completes a receive whose copy has succeeded, unless something has befallen it. If so it does nothing, and says so.
#[inline(always)]
pub fn finish(t: &mut Transfer<'_>, id: OpId) -> bool {
    let op = &mut t.requests[id];
    let (from, len) = (op.conn, op.segment);
    let is_plain = op.phase() == Phase::Receiving && op.rare.is_none() && !op.is_held();
    let Some(conn) =
        t.conns.get_mut(from).filter(|conn| is_plain && conn.is_open() && conn.knows_all_revocations())
    else {
        return false;
    };
    let message = std::mem::take(&mut op.message);
    (op.outcome.len, op.has_read) = (len, false);
    conn.counters.count_received(len, Protocol::ZeroCopy, true);
    complete(op, conn, t.waiters);
    let Message { op: sender, cost, .. } = t.inbox[message];
    conn.credits.free(cost);
    conn.offers.remove(sender, message);
    t.inbox.remove(message);
    t.conns.acknowledge(from, Finish { status: PULLED, op: sender, value: len as u64 });
    true
}
