//! Giving a lease, and putting and getting under one. `state::lease` says what a lease is.

use std::sync::Arc;

use super::context::Transfer;
use super::launch;
use super::rma_direct::Access;
use crate::memory::Span;
use crate::transport::core::state::{
    ConnId, CopyPlan, Held, Job, Lease, LeasedRegion, Op, OpBuffer, OpId, Rights, Role, Step, Target,
    Transition,
};

/// A put or get between contiguous bytes of a region and GPU memory that is ready.
#[derive(Clone, Copy)]
pub struct Direct {
    pub conn: ConnId,
    pub target: Target,
    pub needed: Rights,
}

/// Begins a lease. Its job must be ended, whatever becomes of the connection.
pub fn begin(t: &mut Transfer<'_>, id: ConnId) -> Option<(Arc<Lease>, Job)> {
    let conn = &mut t.conns[id];
    let (epoch, access) = (conn.epoch()?.clone(), conn.begin_access()?);
    let (lease, mut op) = (Arc::new(Lease::new(epoch, access)), Op::bare(Role::Lease));
    conn.leases.push(lease.clone());
    (op.orphan, op.fenced, conn.fenced) = (true, true, conn.fenced + 1);
    let op = t.requests.insert(op);
    t.completion().attach(op, id);
    Some((lease, Job { access: Some(access), ..t.requests.begin_copy(op, Step::LeaseEnded) }))
}

/// The mapping for this access, if a GPU could start its copy now.
pub fn region(
    t: &mut Transfer<'_>,
    Direct { conn, target, needed }: Direct,
    local: &Span,
) -> Option<LeasedRegion> {
    let ours = local.device.filter(|_| t.conns[conn].is_clear() && t.conns[conn].path.maps)?;
    let mut access = Access { conns: t.conns, blocking: t.blocking, conn, local, ours: Some(ours), needed };
    let mapped = access.attached(target.region).ok()?;
    let whole = access.map(target.region, &mapped, 0).ok()?;
    let reach = *t.conns[conn].importer.reach(ours, mapped.device?).ok()?;
    Some(LeasedRegion { whole, ours, reach, rights: mapped.rights })
}

/// The mapping with which this access can be made under a lease.
#[inline]
pub fn find<'a>(
    held: &'a Held,
    Direct { target, needed, .. }: Direct,
    local: &Span,
) -> Option<&'a LeasedRegion> {
    held.regions.get(&target.region).filter(|region| {
        held.lease.is_open()
            && local.device == Some(region.ours)
            && region.rights.contains(needed)
            && target.at.saturating_add(local.len as u64) <= region.whole.len as u64
            && !region.reach.prefers_host(local.len, true)
            && local.copies_with(&region.whole)
    })
}

/// Starts the copy.
///
/// # Safety
/// [`find`] has given `region` for this access, and the caller counts it as running under that lease.
#[inline]
pub unsafe fn start(t: &mut Transfer<'_>, direct: Direct, region: &LeasedRegion, local: OpBuffer) -> OpId {
    let id = t.requests.create(Role::access(direct.target, direct.needed), local);
    let (op, at, ours) = (&mut t.requests[id], direct.target.at as usize, Some(region.ours));
    op.advance(Transition::Wait);
    op.outcome.conn = direct.conn;
    // SAFETY: the request keeps its memory valid, and the lease the mapping and the region, which holds the range.
    let plan = unsafe {
        match direct.needed {
            Rights::WRITE => CopyPlan::copy(&region.whole, at, &op.span, 0, op.span.len, ours),
            _ => CopyPlan::copy(&op.span, 0, &region.whole, at, op.span.len, ours),
        }
    };
    let job = t.requests.begin_copy(id, Step::Leased);
    launch::start(t, plan, job);
    t.copies.launch_if_idle();
    id
}
