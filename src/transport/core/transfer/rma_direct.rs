//! Puts and gets on regions that can be mapped: one copy, with no help from their owner.

use std::task::Poll;

use super::context::Transfer;
use super::launch;
use crate::Refusal;
use crate::cuda::Device;
use crate::cuda::pointer::Class;
use crate::memory::{Parts, Span};
use crate::transport::core::state::{
    Attachment, BatchRegion, Blocking, ConnId, Connections, CopyPlan, Job, MappedRegion, OpId, RemotePieces,
    Rights, Role, Step, Target, Transition,
};
use crate::transport::path::Carrier;
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::Attach;

/// Why no copy starts now.
pub(super) enum Obstacle {
    Wait,
    /// The owner has to do it.
    Unmappable,
    /// By the region that is this part of the op's layout.
    Refused(usize, Refusal),
}

/// The GPU that would copy between this memory and a mapped GPU region.
#[inline]
fn copier(t: &Transfer<'_>, span: &Span) -> Option<&'static Device> {
    span.device.or_else(|| {
        let pinned = span.class == Class::Pinned;
        Device::get(t.env.info().gpu.filter(|_| pinned)?.cuda_ordinal()?).ok()
    })
}

/// Starts a copy to or from the mapped regions. It gives false if the op has to wait, and `None` if the owner has to do it.
#[inline]
pub fn issue(t: &mut Transfer<'_>, conn: ConnId, id: OpId, target: Target) -> Option<bool> {
    let (op, path) = (&t.requests[id], &t.conns[conn].path);
    let ours = match (op.role, target.on_gpu) {
        (Role::Atomic(_), false) if path.carrier == Carrier::Socket => {
            // The owner does this one. Mapping the region lets `rma_host` do the next.
            let (local, needed) = (&op.span, Rights::READ_WRITE);
            let _ = Access { conns: t.conns, blocking: t.blocking, conn, local, ours: None, needed }
                .whole(target.region);
            return None;
        }
        _ if op.span.len == 0 => return None,
        (Role::Put(_) | Role::Get(_), true) if path.maps => Some(copier(t, &op.span)?),
        (Role::Put(_) | Role::Get(_), false) if op.span.is_host() && path.carrier == Carrier::Socket => None,
        _ => return None,
    };
    let (is_put, local) = (matches!(op.role, Role::Put(_)), &op.span);
    let needed = if is_put { Rights::WRITE } else { Rights::READ };
    let mut access = Access { conns: t.conns, blocking: t.blocking, conn, local, ours, needed };
    let remote = match op.remote_pieces() {
        None => access.range(target, local.len),
        Some(pieces) => access.pieces(target.region, pieces),
    };
    let mut remote = match remote {
        Ok(remote) => remote,
        Err(Obstacle::Wait) => return Some(false),
        Err(Obstacle::Unmappable) => return None,
        Err(Obstacle::Refused(part, refusal)) => {
            let error = RemotePieces::refused(op.remote_pieces(), part, refusal);
            t.completion().fail(id, error);
            return Some(true);
        }
    };
    let Some(access) = t.conns[conn].begin_access() else { return Some(false) };
    let (dst, src) = if is_put { (&remote, local) } else { (local, &remote) };
    // SAFETY: the request keeps its memory valid. The job keeps the mappings, and its `access` the regions.
    let plan = unsafe { CopyPlan::copy(dst, 0, src, 0, local.len, ours) };
    t.requests[id].advance(Transition::Wait);
    let job = t.requests.begin_copy(id, Step::Direct(remote.layout.take()));
    launch::start(t, plan, Job { access: Some(access), mapping: remote.into_allocation(), ..job });
    Some(true)
}

/// A whole GPU region, if the kernels of `ours` can reach it, with the rights that its owner gives.
pub fn map_for_kernels(
    t: &mut Transfer<'_>,
    conn: ConnId,
    region: u64,
    ours: &'static Device,
) -> Poll<Option<(Span, Rights)>> {
    if !t.conns[conn].path.maps {
        return Poll::Ready(None);
    }
    // Where a pair of GPUs prefers the host, that is for long copies.
    let local = &Span { class: Class::Legacy, device: Some(ours), ..Span::host(0, 1) };
    let mut access =
        Access { conns: t.conns, blocking: t.blocking, conn, local, ours: Some(ours), needed: Rights::NONE };
    match access.attached(region).and_then(|mapped| Ok((access.map(region, &mapped, 0)?, mapped.rights))) {
        Err(Obstacle::Wait) => Poll::Pending,
        mapped => Poll::Ready(mapped.ok().filter(|(whole, _)| whole.is_mapped_on(ours))),
    }
}

/// Finds the mapping for an access that one of our GPUs is to make, or the CPU if the region is host memory.
pub(super) struct Access<'a> {
    pub conns: &'a mut Connections,
    pub blocking: &'a mut Blocking,
    pub conn: ConnId,
    pub local: &'a Span,
    pub ours: Option<&'static Device>,
    pub needed: Rights,
}

impl Access<'_> {
    /// What the owner has said of a region. The first time, it asks.
    ///
    /// Most host regions cannot be mapped, so their accesses do not wait for the answer, nor ask again.
    #[inline(always)]
    pub fn attached(&mut self, region: u64) -> Result<MappedRegion, Obstacle> {
        let unknown = if self.ours.is_some() { Obstacle::Wait } else { Obstacle::Unmappable };
        match self.conns[self.conn].attachments.look_up(region) {
            Attachment::Mapped(region) => Ok(region),
            Attachment::Unmappable => {
                if self.ours.is_some() {
                    self.conns[self.conn].attachments.failed(region);
                }
                Err(Obstacle::Unmappable)
            }
            Attachment::Awaited => Err(unknown),
            Attachment::NotAsked => {
                self.conns.send(self.conn, Attach { region });
                Err(unknown)
            }
        }
    }

    /// `len` bytes of a region, as we address them.
    #[inline(always)]
    fn range(&mut self, target: Target, len: usize) -> Result<Span, Obstacle> {
        self.whole(target.region)?.slice(target.at, len).ok_or(Obstacle::Refused(0, Refusal::OutOfBounds))
    }

    #[inline(always)]
    fn whole(&mut self, region: u64) -> Result<Span, Obstacle> {
        let mapped = self.attached(region)?;
        self.map(region, &mapped, 0)
    }

    #[inline(always)]
    pub fn map(&mut self, region: u64, mapped: &MappedRegion, part: usize) -> Result<Span, Obstacle> {
        let (conn, local) = (&mut self.conns[self.conn], self.local);
        match (self.ours, mapped.device) {
            (None, None) => {}
            (Some(ours), Some(_)) if ours.is_draining() => {
                conn.link.set_needs_polling(true);
                return Err(Obstacle::Wait);
            }
            (Some(ours), Some(theirs))
                if conn
                    .importer
                    .reach(ours, theirs)
                    .is_ok_and(|reach| !reach.prefers_host(local.len, true)) => {}
            _ => return Err(Obstacle::Unmappable),
        }
        let tester = self.blocking.tester(self.conn);
        match conn.importer.import(&mapped.memory, mapped.device, mapped.len, self.ours, tester) {
            Ok(Some(whole)) if local.copies_with(&whole) && whole.is_host() == self.ours.is_none() => {
                if whole.is_host() {
                    conn.attachments.note_on_host(region, &whole, mapped.rights);
                }
                mapped
                    .rights
                    .check(self.needed)
                    .map(|()| whole)
                    .map_err(|refusal| Obstacle::Refused(part, refusal))
            }
            Ok(None) => {
                conn.link.set_needs_polling(true);
                Err(Obstacle::Wait)
            }
            Err(Why::MapFailed) => {
                conn.attachments.failed(region);
                Err(Obstacle::Unmappable)
            }
            Ok(Some(_)) | Err(_) => Err(Obstacle::Unmappable),
        }
    }

    /// These pieces of `region`, or of a batch's own regions.
    #[inline(never)]
    fn pieces(&mut self, region: u64, pieces: &RemotePieces) -> Result<Span, Obstacle> {
        let outside = |part| Obstacle::Refused(part, Refusal::OutOfBounds);
        match &pieces.regions {
            None => self.whole(region)?.select(&pieces.layout).ok_or(outside(0)),
            Some(regions) => {
                let parts = Parts::new(self.all(regions)?).map_err(|_| Obstacle::Unmappable)?;
                parts.select(&pieces.layout).map_err(outside)
            }
        }
    }

    fn all(&mut self, regions: &[BatchRegion]) -> Result<Vec<Span>, Obstacle> {
        // One round trip asks about them all.
        let answers: Vec<_> = regions.iter().map(|region| self.attached(region.id)).collect();
        let mapped = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
        if mapped.iter().any(|region| region.device != mapped[0].device) {
            return Err(Obstacle::Unmappable);
        }
        let parts = regions.iter().zip(&mapped).enumerate();
        parts.map(|(part, (region, mapped))| self.map(region.id, mapped, part)).collect()
    }
}
