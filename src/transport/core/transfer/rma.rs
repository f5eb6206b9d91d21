//! Puts, gets and atomics, at the side that begins them.
//!
//! A GPU region that can be mapped is copied to and from directly, with no help from its owner. For any other, and for
//! all atomics, the owner does the work.

use zerocopy::IntoBytes;

use super::context::Transfer;
use super::{launch, rendezvous_send};
use crate::cuda::Device;
use crate::memory::{Run, Span};
use crate::transport::core::state::{
    Attachment, ConnId, Job, MappedRegion, OpId, PeerMemory, Plan, Rights, Role, Step, Target, Transition,
    wire,
};
use crate::transport::protocol::frame::{
    self, Atomic, Attach, Attached, Channel, Get, MAX_DATA, Offer, Runs, flag,
};
use crate::transport::protocol::{Why, message_cost};
use crate::{Error, Refusal};

/// What a get takes of its owner's window: its runs, and a reply that may have to wait there.
pub fn get_cost(runs: usize, len: usize) -> u32 {
    message_cost(runs + len.min(MAX_DATA))
}

/// The bytes of a region that an access names.
#[inline]
pub fn select(region: Span, at: u64, len: usize, layout: Option<&crate::Layout>) -> Result<Span, Refusal> {
    match layout {
        Some(layout) => region.select(layout).filter(|span| span.len == len),
        None => region.slice(at, len),
    }
    .ok_or(Refusal::OutOfBounds)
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
    let issued = issue_direct(t, conn, id, target).unwrap_or_else(|| {
        let may_send = t.conns[conn].access_credits.may_send() && !t.conns[conn].link.is_full();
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

/// The GPU that would copy between this memory and a mapped region.
#[inline]
fn copier(t: &Transfer<'_>, span: &Span) -> Option<&'static Device> {
    span.device.or_else(|| {
        let pinned = span.class == crate::cuda::pointer::Class::Pinned;
        Device::get(t.env.info().gpu.filter(|_| pinned)?.cuda_ordinal()?).ok()
    })
}

/// Starts a copy to or from the mapped region. It gives false if the op has to wait, and `None` if the owner has to do it.
#[inline]
fn issue_direct(t: &mut Transfer<'_>, id: ConnId, op_id: OpId, target: Target) -> Option<bool> {
    let op = &t.requests[op_id];
    if !target.on_gpu || op.span.len == 0 || !t.conns[id].path.maps {
        return None;
    }
    let (ours, is_put, conn) = (copier(t, &op.span)?, matches!(op.role, Role::Put(_)), &mut t.conns[id]);
    let MappedRegion { memory, device: theirs, len, rights } = match conn.attachments.look_up(target.region) {
        Attachment::Mapped(region) => region,
        Attachment::Unmappable => {
            conn.attachments.failed(target.region);
            return None;
        }
        Attachment::Awaited => return Some(false),
        Attachment::NotAsked => {
            t.conns.send(id, Attach { region: target.region });
            return Some(false);
        }
    };
    if ours.is_draining() {
        conn.link.set_needs_polling(true);
        return Some(false);
    }
    conn.importer.reach(ours, theirs).ok().filter(|reach| !reach.prefers_host(op.span.len, true))?;
    let whole = match conn.importer.import(&memory, Some(theirs), len, Some(ours), t.blocking.tester(id)) {
        Err(Why::MapFailed) => {
            conn.attachments.failed(target.region);
            return None;
        }
        Ok(None) => {
            conn.link.set_needs_polling(true);
            return Some(false);
        }
        whole => whole.ok().flatten().filter(|whole| op.span.copies_with(whole))?,
    };
    let remote = match rights.check(if is_put { Rights::WRITE } else { Rights::READ }) {
        Ok(()) => select(whole, target.at, op.span.len, op.remote_layout()),
        Err(refusal) => Err(refusal),
    };
    let remote = match remote {
        Ok(remote) => remote,
        Err(refusal) => {
            t.completion().fail(op_id, Error::Refused(refusal));
            return Some(true);
        }
    };
    let Some(access) = conn.begin_access() else { return Some(false) };
    let (dst, src) = if is_put { (&remote, &op.span) } else { (&op.span, &remote) };
    // SAFETY: the request keeps its memory valid. The job keeps the mapping, and its `access` the region.
    let plan = unsafe { Plan::copy(dst, 0, src, 0, op.span.len, Some(ours)) };
    t.requests[op_id].advance(Transition::Wait);
    let job = t.requests.begin_copy(op_id, Step::Direct);
    launch::start(t, plan, Job { access: Some(access), mapping: remote.allocation, ..job });
    Some(true)
}

/// Sends the access to the region's owner, which does the work: see `rma_owner`.
fn ask_owner(t: &mut Transfer<'_>, conn: ConnId, id: OpId, Target { region, at, .. }: Target) {
    let layout = t.requests[id].remote_layout().cloned();
    let runs = layout.as_ref().map_or(&[][..], |layout| layout.runs());
    for part in runs.chunks(MAX_DATA / size_of::<Run>()) {
        t.conns.send_with(conn, Runs { count: part.len() as u32 }, part.as_bytes(), &[]);
    }
    let (op, flags) = (&mut t.requests[id], if runs.is_empty() { 0 } else { flag::RUNS });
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
            credits.spend(get_cost(size_of_val(runs), len));
            t.conns.send(conn, Get { flags, op: wire(id), region, at, len: len as u64 });
        }
        _ => {
            let head = Offer { channel: Channel::Put as u8, flags, tag: region, at, ..Offer::default() };
            rendezvous_send::offer(t, conn, id, head, size_of_val(runs));
        }
    }
}

pub fn on_attached(t: &mut Transfer<'_>, conn: ConnId, head: Attached) {
    let (conn, len, rights) = (&mut t.conns[conn], head.len as usize, Rights(head.rights));
    let mapped = match (conn.peer_memory(head.export, head.offset), frame::peer_device(head.device)) {
        (PeerMemory::None, _) | (_, None) => None,
        (memory, Some(device)) => Some(MappedRegion { memory, device, len, rights }),
    };
    conn.attachments.answer(head.region, mapped);
}
