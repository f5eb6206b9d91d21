//! Puts, gets and atomics, at the side that begins them.
//!
//! A GPU region that can be mapped is copied to and from directly, with no help from its owner. For any other, and for
//! all atomics, the owner does the work.

use zerocopy::IntoBytes;

use super::State;
use super::state::{
    Attachment, ConnId, Job, MappedRegion, OpId, PeerMemory, Phase, Plan, Rights, Role, Step, Target, wire,
};
use crate::cuda::Device;
use crate::memory::{Run, Span};
use crate::transport::protocol::frame::{
    self, Atomic, Attach, Attached, Channel, Get, MAX_DATA, Offer, Runs, flag,
};
use crate::transport::protocol::{Why, message_cost};
use crate::{Error, Refusal};

/// What a get takes of its owner's window: its runs, and a reply that may have to wait there.
pub(super) fn get_cost(runs: usize, len: usize) -> u32 {
    message_cost(runs + len.min(MAX_DATA))
}

impl State {
    /// As [`issue`](Self::issue).
    #[inline]
    pub(super) fn issue_remote(&mut self, conn: ConnId, id: OpId, target: Target) -> bool {
        let op = &mut self.requests[id];
        if op.span.event.is_some() {
            // It steps out of the line: the work that it follows may wait for a message behind it.
            self.order.await_ready(id);
            self.count_for_fences(conn, id);
            return true;
        }
        let issued = self.issue_direct(conn, id, target).unwrap_or_else(|| {
            let may_send = self.conns[conn].access_credits.may_send() && !self.conns[conn].link.is_full();
            if may_send {
                self.ask_owner(conn, id, target);
            }
            may_send
        });
        if issued && self.requests.is_running(id) {
            self.count_for_fences(conn, id);
            self.copies.launch_if_idle();
        }
        issued
    }

    #[inline]
    fn count_for_fences(&mut self, conn: ConnId, id: OpId) {
        if !std::mem::replace(&mut self.requests[id].fenced, true) {
            self.conns[conn].fenced += 1;
        }
    }

    /// The GPU that would copy between this memory and a mapped region.
    #[inline]
    fn copier(&self, span: &Span) -> Option<&'static Device> {
        span.device.or_else(|| {
            let pinned = span.class == crate::cuda::pointer::Class::Pinned;
            Device::get(self.env.info().gpu.filter(|_| pinned)?.cuda_ordinal()?).ok()
        })
    }

    /// Whether the op was issued, or `None` if its owner has to do it.
    #[inline]
    fn issue_direct(&mut self, id: ConnId, op_id: OpId, target: Target) -> Option<bool> {
        let op = &self.requests[op_id];
        if !target.on_gpu || op.span.len == 0 || !self.conns[id].path.maps {
            return None;
        }
        let (ours, is_put, conn) =
            (self.copier(&op.span)?, matches!(op.role, Role::Put(_)), &mut self.conns[id]);
        let MappedRegion { memory, device: theirs, len, rights } =
            match conn.attachments.look_up(target.region) {
                Attachment::Mapped(region) => region,
                Attachment::Unmappable => {
                    conn.attachments.failed(target.region);
                    return None;
                }
                Attachment::Awaited => return Some(false),
                Attachment::NotAsked => {
                    self.conns.send(id, Attach { region: target.region });
                    return Some(false);
                }
            };
        if ours.is_draining() {
            conn.link.set_needs_polling(true);
            return Some(false);
        }
        conn.importer.reach(ours, theirs).ok().filter(|reach| !reach.prefers_host(op.span.len, true))?;
        let whole = match conn.importer.import(&memory, Some(theirs), len, Some(ours)) {
            Err(Why::MapFailed) => {
                conn.attachments.failed(target.region);
                return None;
            }
            whole => whole.ok().filter(|whole| op.span.copies_with(whole))?,
        };
        let remote = match rights.check(if is_put { Rights::WRITE } else { Rights::READ }) {
            Ok(()) => select(whole, target.at, op.span.len, op.remote_layout()),
            Err(refusal) => Err(refusal),
        };
        let remote = match remote {
            Ok(remote) => remote,
            Err(refusal) => {
                self.fail(op_id, Error::Refused(refusal));
                return Some(true);
            }
        };
        let Some(access) = conn.begin_access() else { return Some(false) };
        let (dst, src) = if is_put { (&remote, &op.span) } else { (&op.span, &remote) };
        // SAFETY: the request keeps its memory valid. The job keeps the mapping, and the pin the region.
        let plan = unsafe { Plan::new(dst, 0, src, 0, op.span.len, Some(ours)) };
        self.requests[op_id].phase = Phase::Waiting;
        self.run(
            plan,
            Job { access: Some(access), mapping: remote.allocation, ..Job::new(op_id, id, Step::Direct) },
        );
        Some(true)
    }

    fn ask_owner(&mut self, conn: ConnId, id: OpId, Target { region, at, .. }: Target) {
        let layout = self.requests[id].remote_layout().cloned();
        let runs = layout.as_ref().map_or(&[][..], |layout| layout.runs());
        for part in runs.chunks(MAX_DATA / size_of::<Run>()) {
            self.conns.send_with(conn, Runs { count: part.len() as u32 }, part.as_bytes(), &[]);
        }
        let (op, flags) = (&mut self.requests[id], if runs.is_empty() { 0 } else { flag::RUNS });
        let (credits, len) = (&mut self.conns[conn].access_credits, op.span.len);
        op.phase = Phase::Waiting;
        match (op.role, op.rare.as_ref().and_then(|rare| rare.atomic)) {
            (_, Some(entry)) => {
                credits.spend(message_cost(0));
                let (operation, bytes, value, compare) =
                    (entry.operation as u8, entry.bytes as u8, entry.value, entry.compare);
                self.conns.send(conn, Atomic { operation, bytes, op: wire(id), region, at, value, compare });
            }
            (Role::Get(_), _) => {
                credits.spend(get_cost(size_of_val(runs), len));
                self.conns.send(conn, Get { flags, op: wire(id), region, at, len: len as u64 });
            }
            _ => {
                let head = Offer { channel: Channel::Put as u8, flags, tag: region, at, ..Offer::default() };
                self.offer(conn, id, head, size_of_val(runs));
            }
        }
    }

    pub(super) fn on_attached(&mut self, conn: ConnId, head: Attached) {
        let (conn, len, rights) = (&mut self.conns[conn], head.len as usize, Rights(head.rights));
        let mapped = match (conn.peer_memory(head.export, head.offset), frame::peer_device(head.device)) {
            (PeerMemory::None, _) | (_, None) => None,
            (memory, Some(device)) => Some(MappedRegion { memory, device, len, rights }),
        };
        conn.attachments.answer(head.region, mapped);
    }
}

/// The bytes of a region that an access names.
#[inline]
pub(super) fn select(
    region: Span,
    at: u64,
    len: usize,
    layout: Option<&crate::Layout>,
) -> Result<Span, Refusal> {
    match layout {
        Some(layout) => region.select(layout).filter(|span| span.len == len),
        None => region.slice(at, len),
    }
    .ok_or(Refusal::OutOfBounds)
}
