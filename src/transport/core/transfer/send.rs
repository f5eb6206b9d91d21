//! Posting the ops that go to a peer, and issuing them in the order that they were posted.
//!
//! An op waits in its connection's backlog behind a fence or a full link, and among the stalled sends for credit.

use std::time::Instant;

use super::context::Transfer;
use super::{rendezvous_send, rma};
use crate::topology::Protocol;
use crate::transport::core::state::{
    ConnId, Op, OpBuffer, OpId, Phase, RemotePieces, Role, Transition, wire,
};
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{self, Flush, Offer, Status, flag};
use crate::{Error, Layout, Result};

/// As [`post`], for an op that has been made already, and is to report any error itself.
#[inline]
pub fn post_created(t: &mut Transfer<'_>, conn: ConnId, id: OpId) -> OpId {
    match t.conns[conn].check_open() {
        Ok(()) => _ = take_turn(t, conn, id),
        Err(error) => t.completion().fail(id, error),
    }
    id
}

/// Posts an op that goes to the peer.
#[inline]
pub fn post(t: &mut Transfer<'_>, conn: ConnId, op: Op) -> Result<OpId> {
    t.conns[conn].check_open()?;
    let id = t.add(op);
    Ok(take_turn(t, conn, id))
}

/// Posts a send whose data moves only once the `earlier` puts and gets are complete, and which fails if one does.
///
/// It keeps its place among messages. A fence would also hold back other threads' requests, which the work ahead
/// of those puts may be waiting for.
pub fn post_after(
    t: &mut Transfer<'_>,
    conn: ConnId,
    op: Op,
    earlier: impl Iterator<Item = OpId>,
) -> Result<OpId> {
    t.conns[conn].check_open()?;
    let id = t.add(op);
    Ok(if follow(t, id, earlier) { take_turn(t, conn, id) } else { id })
}

/// Posts a notification that is sent once the `earlier` ops have succeeded, unless its `deadline` passes first.
pub fn post_notice(
    t: &mut Transfer<'_>,
    conn: ConnId,
    op: Op,
    earlier: impl Iterator<Item = OpId>,
    deadline: Instant,
) -> OpId {
    let id = t.add(op);
    if let Err(error) = t.conns[conn].check_open() {
        t.completion().fail(id, error);
    } else if follow(t, id, earlier) {
        t.completion().attach(id, conn);
        t.order.add_grouped(id, deadline);
        if t.requests[id].is_ready() { t.completion().succeed(id) } else { t.order.await_ready(id) }
    }
    id
}

/// Has an op wait for the `earlier` ones. If one of those has failed already, it fails too, and this returns false.
fn follow(t: &mut Transfer<'_>, id: OpId, earlier: impl Iterator<Item = OpId>) -> bool {
    for other in earlier {
        if let Some(error) = t.requests[other].error.clone() {
            t.completion().fail(id, *error);
            return false;
        } else if t.requests[other].phase() != Phase::Done {
            t.requests[other].rare().followers.push(id);
            t.requests[id].rare().waits_for += 1;
        }
    }
    true
}

/// Posts a message that `eager::send_at_once` did not take.
#[inline(never)]
pub fn post_message(
    t: &mut Transfer<'_>,
    conn: ConnId,
    role: Role,
    header: &[u8],
    source: OpBuffer,
) -> Result<OpId> {
    t.conns[conn].check_open()?;
    let id = t.requests.create(role, source);
    if !header.is_empty() {
        t.requests[id].rare().header = header.to_vec();
    }
    Ok(take_turn(t, conn, id))
}

/// Posts a put or get. `layout` has the bytes of the remote region, if they are not contiguous.
#[inline(never)]
pub fn post_access(
    t: &mut Transfer<'_>,
    conn: ConnId,
    role: Role,
    layout: Option<Layout>,
    local: OpBuffer,
) -> Result<OpId> {
    t.conns[conn].check_open()?;
    let id = t.requests.create(role, local);
    if layout.is_some() {
        t.requests[id].rare().remote_pieces = layout.map(RemotePieces::from);
    }
    Ok(take_turn(t, conn, id))
}

/// Issues an op now, or adds it to its connection's backlog.
#[inline]
pub fn take_turn(t: &mut Transfer<'_>, conn: ConnId, id: OpId) -> OpId {
    t.completion().attach(id, conn);
    if !t.conns[conn].backlog.is_empty() || !issue(t, conn, id) {
        t.requests[id].order = t.conns[conn].backlog.push_back(id);
        t.conns[conn].recall_leases();
    }
    id
}

pub fn issue_backlog(t: &mut Transfer<'_>, conn: ConnId) {
    while let Some(id) = t.conns.get_mut(conn).and_then(|conn| conn.backlog.pop_front()) {
        if t.requests.is_running(id) && !issue(t, conn, id) {
            return t.conns[conn].backlog.push_front(id);
        }
    }
}

/// Starts an op whose turn it is, or says that it has to wait.
#[inline]
fn issue(t: &mut Transfer<'_>, conn: ConnId, id: OpId) -> bool {
    let (role, connection) = (t.requests[id].role, &mut t.conns[conn]);
    match role {
        Role::Fence | Role::Flush if connection.fenced > 0 => return false,
        Role::Send { .. } if !connection.has_credit() => {}
        Role::Flush if !connection.stalled_sends.is_empty() => {}
        _ => return issue_in_turn(t, conn, id),
    }
    t.requests[id].order = connection.stalled_sends.push(id, role);
    true
}

/// The same for one that no fence holds back, and that has credit if it needs any.
#[inline(always)]
fn issue_in_turn(t: &mut Transfer<'_>, conn: ConnId, id: OpId) -> bool {
    if matches!(t.requests[id].role, Role::Send { .. }) && t.must_wait_to_inline(id) {
        return false;
    }
    let (op, connection) = (&t.requests[id], &t.conns[conn]);
    match op.role {
        Role::Send { .. } if connection.link.is_full() => return false,
        Role::Send { channel, tag } => match op.inline_data(t.env.config().eager_limit) {
            Some(data) if t.conns.send_eager(conn, channel, tag, op.header(), &data) => {
                t.completion().succeed(id)
            }
            Some(_) => return false,
            None => {
                rendezvous_send::offer(
                    t,
                    conn,
                    id,
                    Offer { channel: channel as u8, tag, ..Offer::default() },
                    0,
                );
                // A flush tells that the offer has arrived, not that it was taken.
                t.conns[conn].messages += 1;
            }
        },
        Role::Put(target) | Role::Get(target) | Role::Atomic(target) => {
            return rma::issue(t, conn, id, target);
        }
        Role::Close if connection.ops > 1 => return false,
        Role::Flush | Role::Close if connection.flushed != connection.messages => {
            t.requests[id].advance(Transition::Wait);
            t.requests[id].rare().messages_before = connection.messages;
            t.conns.send(conn, Flush { op: wire(id) });
        }
        _ => flushed(t, conn, id),
    }
    true
}

/// The peer has handled every message that was sent before this fence, flush or close.
fn flushed(t: &mut Transfer<'_>, conn: ConnId, id: OpId) {
    if t.requests[id].role == Role::Close {
        // The end of the connection completes it.
        t.requests[id].advance(Transition::Wait);
        t.conns[conn].draining = true;
    } else {
        t.completion().succeed(id);
    }
}

/// Sends what has credit again, and otherwise what the peer waits for.
pub fn issue_stalled(t: &mut Transfer<'_>, conn: ConnId) {
    while let Some(connection) = t.conns.get(conn)
        && let Some((place, id, needs_credit)) = connection.stalled_sends.first()
    {
        let is_blocked = t.requests.is_running(id) && needs_credit && !connection.credits.may_send();
        if is_blocked && !connection.peer_declines() {
            return propose(t, conn);
        }
        if is_blocked {
            t.conns[conn].stalled_sends.remove(place);
            t.completion().fail(id, Error::Closed);
        } else if !t.requests.is_running(id) || issue_in_turn(t, conn, id) {
            t.conns.get_mut(conn).into_iter().for_each(|conn| conn.stalled_sends.remove(place));
        } else {
            return;
        }
    }
}

/// Offers, without credit, the earliest stalled send that the peer waits for. See `core::window`.
fn propose(t: &mut Transfer<'_>, conn: ConnId) {
    if t.blocking.regions_are_busy() {
        // The send that it chooses might read a host region.
        return t.conns[conn].link.set_needs_polling(true);
    }
    let limit = t.env.config().eager_limit;
    let is_inline = |id| t.requests.running(id).map(|op| op.fits_frame(limit));
    if let Some((id, mask)) = t.conns[conn].stalled_sends.propose(is_inline)
        && let Role::Send { channel, tag } = t.requests[id].role
    {
        let head = Offer { channel: channel as u8, flags: flag::WANTED, tag, at: mask, ..Offer::default() };
        rendezvous_send::offer(t, conn, id, head, 0);
    }
}

pub fn on_verdict(t: &mut Transfer<'_>, conn: ConnId, taken: bool) -> Result<(), Violation> {
    let connection = &mut t.conns[conn];
    let (id, had_data) = connection.stalled_sends.on_verdict(taken)?;
    let op = t.requests.get_mut(id).filter(|op| op.phase() == Phase::Offered);
    if !taken {
        op.into_iter().for_each(|op| op.advance(Transition::Retract));
        return Ok(());
    }

    connection.messages += 1;
    match op.filter(|_| had_data).map(|op| op.left) {
        Some(len) => rendezvous_send::taken(t, id, len, Protocol::Eager),
        None => Ok(()),
    }
}

#[inline]
pub fn on_finish(t: &mut Transfer<'_>, conn: ConnId, finish: frame::Finish) -> Result<(), Violation> {
    let Some(id) = t.requests.named(conn, finish.op) else { return Ok(()) };
    let (result, op) = (Status::decode(finish.status)?.result(), &mut t.requests[id]);
    match (op.phase(), op.role, result) {
        (Phase::Offered | Phase::Waiting, _, Err(Error::Refused(refusal))) => {
            let error =
                RemotePieces::refused(op.remote_pieces(), (finish.value as usize).wrapping_sub(1), refusal);
            t.completion().fail(id, error)
        }
        (Phase::Offered | Phase::Waiting, _, Err(error)) => t.completion().fail(id, error),
        (Phase::Offered, _, Ok(protocol)) => {
            return rendezvous_send::taken(t, id, finish.value as usize, protocol);
        }
        (Phase::Waiting, Role::Atomic(_), Ok(_)) => {
            op.outcome.value = finish.value;
            t.conns[conn].counters.atomics += 1;
            t.completion().succeed(id);
        }
        (Phase::Waiting, Role::Flush | Role::Close, Ok(_)) => {
            t.conns[conn].flushed = op.rare().messages_before;
            flushed(t, conn, id);
        }
        _ => return Err("an answer to something that was not asked"),
    }
    Ok(())
}
