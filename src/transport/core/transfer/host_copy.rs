//! One copy between the host buffers of two processes: by `memcpy` if the peer's is mapped, or else by the kernel.

use super::context::Transfer;
use super::launch;
use crate::cuda_ipc::Place;
use crate::memory::cma::CrossCopy;
use crate::transport::core::state::{Job, OpId, PeerMemory, Plan, Role, Step};
use crate::transport::protocol::frame::Fetch;

/// With this many messages under way, the sender copies every second one, so that two cores share the work.
const BACKLOG: usize = 3;
/// Below this, the frame that asks the sender costs what its copy would save.
const SMALLEST_PUSH: usize = 16 << 10;

/// The address that `memory` names in the peer's process, if it is not mapped.
pub fn address(memory: &PeerMemory) -> Option<u64> {
    match *memory {
        PeerMemory::Placed(Place { export: Place::PROCESS, offset }) => Some(offset),
        _ => None,
    }
}

/// If the sender should copy this receive's message, lets it reach the buffer, and returns the place.
pub fn expose(t: &mut Transfer<'_>, id: OpId) -> Option<Place> {
    let op = &t.requests[id];
    let conn = &mut t.conns[op.conn];
    // As on a GPU, only memory that we can keep for as long as it takes is exposed to a peer's writes.
    let suits = conn.cross_memory.take_turn()
        && conn.offers.len() >= BACKLOG
        && op.segment >= SMALLEST_PUSH
        && op.role == Role::Recv
        && op.owned
        && op.rare.is_none()
        && op.span.layout.is_none()
        && conn.epoch().is_some_and(|epoch| epoch.sees_exit());
    // SAFETY: an exposed op ends by the peer's `Pushed`, or else revokes its buffer.
    suits.then(|| unsafe { conn.export_host(&op.span) })?
}

/// The kernel's copy between `len` bytes at `at` in an op's buffer and the peer's address, if that is worth a try.
pub fn plan(
    t: &mut Transfer<'_>,
    id: OpId,
    at: usize,
    theirs: u64,
    len: usize,
    writes: bool,
) -> Option<Plan> {
    let op = &t.requests[id];
    let peer = op.span.is_plain().then(|| t.conns[op.conn].cross_memory.peer())??;
    assert!(at + len <= op.span.len, "the caller has checked the frame");
    // SAFETY: the request keeps its memory valid, and it holds the range.
    Some(unsafe { Plan::across(CrossCopy { peer, ours: op.span.ptr + at as u64, theirs, len, writes }) })
}

/// Starts a [`plan`]: a read, or the write that a `Fetch` has asked for, under this access.
pub fn start(t: &mut Transfer<'_>, id: OpId, plan: Plan, push: Option<(Fetch, u64)>) {
    let (fetch, access) = push.unzip();
    let job = t.requests.begin_copy(id, Step::Across(fetch.map(Box::new)));
    launch::start(t, plan, Job { access, ..job });
}
