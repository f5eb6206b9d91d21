//! Puts and gets on GPU regions that can be mapped: one copy, with no help from their owner.

use super::context::Transfer;
use super::launch;
use crate::Refusal;
use crate::cuda::Device;
use crate::memory::{Parts, Span};
use crate::transport::core::state::{
    Attachment, BatchRegion, ConnId, Job, MappedRegion, OpId, Plan, RemotePieces, Rights, Role, Step, Target,
    Transition,
};
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::Attach;

/// Why no copy starts now.
enum Obstacle {
    Wait,
    /// The owner has to do it.
    Unmappable,
    /// By the region that is this part of the op's layout.
    Refused(usize, Refusal),
}

/// The GPU that would copy between this memory and a mapped region.
#[inline]
fn copier(t: &Transfer<'_>, span: &Span) -> Option<&'static Device> {
    span.device.or_else(|| {
        let pinned = span.class == crate::cuda::pointer::Class::Pinned;
        Device::get(t.env.info().gpu.filter(|_| pinned)?.cuda_ordinal()?).ok()
    })
}

/// Starts a copy to or from the mapped regions. It gives false if the op has to wait, and `None` if the owner has to do it.
#[inline]
pub fn issue(t: &mut Transfer<'_>, conn: ConnId, id: OpId, target: Target) -> Option<bool> {
    let op = &t.requests[id];
    if !target.on_gpu || op.span.len == 0 || !t.conns[conn].path.maps {
        return None;
    }
    let (ours, is_put) = (copier(t, &op.span)?, matches!(op.role, Role::Put(_)));
    let access = Access { conn, id, ours, needed: if is_put { Rights::WRITE } else { Rights::READ } };
    let remote = match op.remote_pieces().cloned() {
        None => access.whole(t, target.region, 0).and_then(|whole| {
            whole.slice(target.at, t.requests[id].span.len).ok_or(Obstacle::Refused(0, Refusal::OutOfBounds))
        }),
        Some(pieces) => access.pieces(t, target.region, &pieces),
    };
    let op = &t.requests[id];
    let remote = match remote {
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
    let (dst, src) = if is_put { (&remote, &op.span) } else { (&op.span, &remote) };
    // SAFETY: the request keeps its memory valid. The job keeps the mappings, and its `access` the regions.
    let plan = unsafe { Plan::copy(dst, 0, src, 0, op.span.len, Some(ours)) };
    t.requests[id].advance(Transition::Wait);
    let job = t.requests.begin_copy(id, Step::Direct(remote.layout));
    launch::start(t, plan, Job { access: Some(access), mapping: remote.allocation, ..job });
    Some(true)
}

/// A put or get that our GPU is to copy.
struct Access {
    conn: ConnId,
    id: OpId,
    ours: &'static Device,
    needed: Rights,
}

impl Access {
    /// What the owner has said of a region. The first time, it asks.
    #[inline(always)]
    fn attached(&self, t: &mut Transfer<'_>, region: u64) -> Result<MappedRegion, Obstacle> {
        match t.conns[self.conn].attachments.look_up(region) {
            Attachment::Mapped(region) => Ok(region),
            Attachment::Unmappable => {
                t.conns[self.conn].attachments.failed(region);
                Err(Obstacle::Unmappable)
            }
            Attachment::Awaited => Err(Obstacle::Wait),
            Attachment::NotAsked => {
                t.conns.send(self.conn, Attach { region });
                Err(Obstacle::Wait)
            }
        }
    }

    /// All of a region, as our GPU addresses it.
    #[inline(always)]
    fn whole(&self, t: &mut Transfer<'_>, region: u64, part: usize) -> Result<Span, Obstacle> {
        let mapped = self.attached(t, region)?;
        self.map(t, region, &mapped, part)
    }

    #[inline(always)]
    fn map(
        &self,
        t: &mut Transfer<'_>,
        region: u64,
        mapped: &MappedRegion,
        part: usize,
    ) -> Result<Span, Obstacle> {
        let (conn, local) = (&mut t.conns[self.conn], &t.requests[self.id].span);
        if self.ours.is_draining() {
            conn.link.set_needs_polling(true);
            return Err(Obstacle::Wait);
        }
        if !conn
            .importer
            .reach(self.ours, mapped.device)
            .is_ok_and(|reach| !reach.prefers_host(local.len, true))
        {
            return Err(Obstacle::Unmappable);
        }
        let tester = t.blocking.tester(self.conn);
        match conn.importer.import(&mapped.memory, Some(mapped.device), mapped.len, Some(self.ours), tester) {
            Ok(Some(whole)) if local.copies_with(&whole) => mapped
                .rights
                .check(self.needed)
                .map(|()| whole)
                .map_err(|refusal| Obstacle::Refused(part, refusal)),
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
    fn pieces(&self, t: &mut Transfer<'_>, region: u64, pieces: &RemotePieces) -> Result<Span, Obstacle> {
        let outside = |part| Obstacle::Refused(part, Refusal::OutOfBounds);
        match &pieces.regions {
            None => self.whole(t, region, 0)?.select(&pieces.layout).ok_or(outside(0)),
            Some(regions) => {
                let parts = Parts::new(self.all(t, regions)?).map_err(|_| Obstacle::Unmappable)?;
                parts.select(&pieces.layout).map_err(outside)
            }
        }
    }

    fn all(&self, t: &mut Transfer<'_>, regions: &[BatchRegion]) -> Result<Vec<Span>, Obstacle> {
        // One round trip asks about them all.
        let answers: Vec<_> = regions.iter().map(|region| self.attached(t, region.id)).collect();
        let mapped = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
        if mapped.iter().any(|region| region.device != mapped[0].device) {
            return Err(Obstacle::Unmappable);
        }
        let parts = regions.iter().zip(&mapped).enumerate();
        parts.map(|(part, (region, mapped))| self.map(t, region.id, mapped, part)).collect()
    }
}
