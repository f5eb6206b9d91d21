//! The fast path of a GPU message: a posted receive pulls it whole from memory that is mapped already, on the same GPU.
//!
//! Each step leaves the records as the general path would, so whatever happens in between is handled there.

use slotmap::Key;

use super::context::Transfer;
use crate::cuda::pointer::Class;
use crate::cuda::{Piece, Via};
use crate::topology::Protocol;
use crate::transport::core::state::{
    Body, Job, MessageId, Offered, OpId, PeerMemory, Phase, Role, Step, Transition,
};
use crate::transport::protocol::Reach;
use crate::transport::protocol::frame::{Channel, Finish, Status};

/// Matches a tagged message that has just arrived, and queues its copy. If it gives `None`, it has done nothing.
#[inline(always)]
pub fn start(t: &mut Transfer<'_>, id: MessageId) -> Option<()> {
    let message = &t.inbox[id];
    let (conn, tag, len, order) = (&mut t.conns[message.conn], message.tag, message.len, message.order);
    let Body::Offered(Offered {
        device: Some(theirs), memory: PeerMemory::Placed(place), late: false, ..
    }) = message.body
    else {
        return None;
    };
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

    conn.copy_leader.take_sent();
    [Transition::Unpost, Transition::Match, Transition::Receive]
        .into_iter()
        .for_each(|step| op.advance(step));
    let (from, piece) = (message.conn, Piece { src, dst: op.span.ptr, len: len as u64 });
    (op.message, op.source, op.order, op.segment, op.has_read) = (id, Some(conn.source), order, len, true);
    (op.outcome.tag, op.outcome.peer, op.outcome.conn) = (tag, conn.peer, from);
    op.outcome.protocol = Protocol::ZeroCopy;
    if op.conn != from {
        t.completion().attach(reader, from);
    }
    t.inbox[id].reader = reader;
    t.inbox.matcher_mut(Channel::Tag).unpost(at, reader);
    let job = Job { mapping: Some(mapping), ..t.requests.begin_copy(reader, Step::Pulled) };
    // SAFETY: the request keeps its memory valid, and this job or a later one the mapping. Both hold `len` bytes.
    unsafe { t.copies.engine(ours).copy(piece, Via::Device, job) };
    Some(())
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
    [Transition::End, Transition::Complete].into_iter().for_each(|step| op.advance(step));
    (op.outcome.len, op.has_read, op.span.allocation) = (len, false, None);
    (op.conn, conn.ops) = (Key::null(), conn.ops - 1);
    conn.counters.count_received(len, Protocol::ZeroCopy, true);
    t.waiters.wake(&mut op.waker);
    let status = Status::of(Ok(Protocol::ZeroCopy)) as u8;
    t.conns.acknowledge(from, Finish { status, op: t.inbox[message].op, value: len as u64 });
    t.completion().forget(message);
    true
}
