//! One copy between the host buffers of two processes: by `memcpy` if the peer's is mapped, or else by the kernel.
//!
//! One core is the limit of either, so the two sides share the work. Of a lone message the sender copies about the first
//! half while the receiver copies the rest. With many messages they take turns.

use std::ops::Range;
use std::sync::Arc;

use super::context::Transfer;
use super::launch;
use crate::cuda_ipc::Place;
use crate::memory::Allocation;
use crate::memory::cma::CrossCopy;
use crate::transport::core::state::{CopyPlan, Job, OpId, PeerMemory, Role, Step};

/// This many messages under way are many.
const BACKLOG: usize = 3;
/// Below this, the frames that ask the sender cost what its copy would save.
const SMALLEST_SHARE: usize = 16 << 10;
/// Copies up to this size go to `Blocking`'s queue of short ones.
const SHORT: usize = 256 << 10;
/// What the receiver copies of a lone message while those frames travel.
const HEAD_START: usize = 12 << 10;
const CACHE_LINE: usize = 64;

/// How many bytes from the start of this receive's message the sender should copy, and where it reaches the buffer.
pub fn senders_share(t: &mut Transfer<'_>, id: OpId) -> Option<(usize, Place)> {
    let op = &t.requests[id];
    let conn = &mut t.conns[op.conn];
    let is_its_turn = conn.cross_memory.take_turn();
    // As on a GPU, only memory that we can keep for as long as it takes is exposed to a peer's writes.
    let can_expose = op.role == Role::Recv
        && op.owned
        && op.rare.is_none()
        && op.span.layout.is_none()
        && conn.epoch().is_some_and(|epoch| epoch.sees_exit());
    let len = match conn.offers.len() {
        _ if !can_expose || op.segment < SMALLEST_SHARE => return None,
        BACKLOG.. if is_its_turn => op.segment,
        1 if op.segment >= 2 * SMALLEST_SHARE + HEAD_START && conn.cross_memory.may_halve(op.segment) => {
            (op.segment - HEAD_START) / 2 / CACHE_LINE * CACHE_LINE
        }
        _ => return None,
    };
    // SAFETY: an exposed op ends by the peer's `Pushed`, or else revokes its buffer.
    Some((len, unsafe { conn.export_host(&op.span) }?))
}

/// A copy between an op's buffer and the peer's, with what keeps that mapped.
pub struct HostCopy {
    plan: CopyPlan,
    len: usize,
    mapping: Option<Arc<Allocation>>,
}

/// The copy between the bytes from `at` on in an op's buffer and `theirs` of the peer's memory, if that can be reached.
pub fn plan(
    t: &mut Transfer<'_>,
    id: OpId,
    at: usize,
    (memory, theirs): (&PeerMemory, Range<usize>),
    writes: bool,
) -> Option<HostCopy> {
    let (op, len) = (&t.requests[id], theirs.len());
    let conn = &mut t.conns[op.conn];
    assert!(op.span.is_host() && at + len <= op.span.len, "the caller has checked the frame");
    if let PeerMemory::Placed(Place { export: Place::PROCESS, offset }) = *memory {
        let peer = op.span.is_plain().then(|| conn.cross_memory.peer())??;
        let (ours, theirs) = (op.span.ptr + at as u64, offset.wrapping_add(theirs.start as u64));
        // SAFETY: the request keeps its memory valid, and it holds the range.
        let plan = unsafe { CopyPlan::across(CrossCopy { peer, ours, theirs, len, writes }) };
        return Some(HostCopy { plan, len, mapping: None });
    }
    let mapped = conn.importer.import(memory, None, theirs.end, None, t.blocking.tester(op.conn)).ok()??;
    // SAFETY: as above, and the job keeps the mapping, which holds the other range.
    let plan = unsafe {
        match writes {
            true => CopyPlan::copy(&mapped, theirs.start, &op.span, at, len, None),
            false => CopyPlan::copy(&op.span, at, &mapped, theirs.start, len, None),
        }
    };
    Some(HostCopy { plan, len, mapping: mapped.into_allocation() })
}

pub fn start(
    t: &mut Transfer<'_>,
    id: OpId,
    HostCopy { plan, len, mapping }: HostCopy,
    step: Step,
    access: Option<u64>,
) {
    let job = Job { access, mapping, ..t.requests.begin_copy(id, step) };
    if len <= SHORT && t.requests[id].rare.is_none() {
        t.blocking.add_short(plan, job)
    } else {
        launch::start(t, plan, job)
    }
}
