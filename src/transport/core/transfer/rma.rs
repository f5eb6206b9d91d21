//! Puts, gets and atomics, at the side that begins them.
//!
//! A region that can be mapped is copied to and from directly, in `rma_direct` and `rma_host`. For any other, and for
//! atomics on a GPU, the owner does the work.

use super::context::Transfer;
use super::{rendezvous_send, rma_direct};
use crate::transport::core::state::{
    ConnId, Layouts, MappedRegion, OpId, PeerMemory, Rights, Role, Target, Transition, wire,
};
use crate::transport::protocol::frame::{self, Atomic, Attached, Channel, Get, MAX_DATA, Offer, flag};
use crate::transport::protocol::message_cost;

/// What a get takes of its owner's window: its layout, and a reply that may have to wait there.
pub fn get_cost(layout_bytes: usize, len: usize) -> u32 {
    message_cost(layout_bytes + len.min(MAX_DATA))
}

/// Starts a put, get or atomic whose turn it is. It returns false if the op has to wait.
#[inline]
pub fn issue(t: &mut Transfer<'_>, conn: ConnId, id: OpId, target: Target) -> bool {
    let op = &mut t.requests[id];
    if op.span.event.is_some() {
        // It leaves the backlog until its stream has caught up, as that stream may wait for a message behind it.
        t.order.await_ready(id);
        count_for_fences(t, conn, id);
        return true;
    }
    let issued = rma_direct::issue(t, conn, id, target).unwrap_or_else(|| {
        let may_send = t.conns[conn].access_credits.may_send()
            && !t.conns[conn].link.is_full()
            && !t.must_wait_to_inline(id);
        if may_send {
            ask_owner(t, conn, id, target);
        }
        may_send
    });
    if issued && t.requests.is_running(id) {
        count_for_fences(t, conn, id);
        t.copies.launch_if_idle();
    }
    issued
}

#[inline]
fn count_for_fences(t: &mut Transfer<'_>, conn: ConnId, id: OpId) {
    if !std::mem::replace(&mut t.requests[id].fenced, true) {
        t.conns[conn].fenced += 1;
    }
}

/// Sends the access to the region's owner, which does the work: see `rma_owner`.
fn ask_owner(t: &mut Transfer<'_>, conn: ConnId, id: OpId, Target { region, at, .. }: Target) {
    let op = &mut t.requests[id];
    let sent = op.remote_pieces().map(|pieces| Layouts::send_regions(&mut t.conns[conn].link, pieces));
    let (flags, layout_bytes) = sent.map_or((0, 0), |size| (flag::REGIONS, size));
    let (credits, len) = (&mut t.conns[conn].access_credits, op.span.len);
    match (op.role, op.rare.as_ref().and_then(|rare| rare.atomic)) {
        (_, Some(entry)) => {
            op.advance(Transition::Wait);
            credits.spend(message_cost(0));
            let (operation, bytes, value, compare) =
                (entry.operation as u8, entry.bytes as u8, entry.value, entry.compare);
            t.conns.send(conn, Atomic { operation, bytes, op: wire(id), region, at, value, compare });
        }
        (Role::Get(_), _) => {
            op.advance(Transition::Wait);
            credits.spend(get_cost(layout_bytes, len));
            t.conns.send(conn, Get { flags, op: wire(id), region, at, len: len as u64 });
        }
        _ => {
            let head = Offer { channel: Channel::Put as u8, flags, tag: region, at, ..Offer::default() };
            rendezvous_send::offer(t, conn, id, head, layout_bytes);
        }
    }
}

pub fn on_attached(t: &mut Transfer<'_>, conn: ConnId, head: Attached) {
    let (conn, len, rights) = (&mut t.conns[conn], head.len as usize, Rights(head.rights));
    let mapped = match conn.peer_memory(head.export, head.offset) {
        PeerMemory::None => None,
        memory => Some(MappedRegion { memory, device: frame::peer_device(head.device), len, rights }),
    };
    let pin = match mapped {
        Some(MappedRegion { memory: PeerMemory::Placed(place), .. }) => {
            Some(conn.importer.imports().pin(place))
        }
        _ => None,
    };
    conn.attachments.answer(head.region, mapped, pin);
}
