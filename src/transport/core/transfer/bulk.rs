//! Large pieces between hosts, which UCX reads from or writes to a buffer itself.

use zerocopy::IntoBytes;

use super::context::Transfer;
use super::launch;
use crate::Error;
use crate::memory::{Slot, Span};
use crate::topology::Protocol;
use crate::transport::core::state::{BulkTransfer, ConnId, CopyPlan, Direction, OpId, Step};
use crate::transport::lanes::Broken;
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::{Bulk, Head};

fn begin(t: &mut Transfer<'_>, op: OpId, slot: Option<Slot>, direction: Direction) -> u64 {
    t.ucx.add(BulkTransfer { job: t.requests.begin_copy(op, Step::Landed { chunk: 0 }), slot, direction })
}

/// Has UCX write `len` bytes to `at` bytes into an op's buffer, directly or through host memory.
pub fn receive(t: &mut Transfer<'_>, conn: ConnId, id: OpId, at: usize, len: usize) -> Result<(), Violation> {
    const UNSUITED: Violation = "bulk data on a link that carries none";
    let (link, op) = (t.conns[conn].link.bulk().ok_or(UNSUITED)?, &mut t.requests[id]);
    let is_direct = link.reaches(&op.span) && op.span.device.is_none_or(|gpu| gpu.takes_remote_writes());
    let (into, slot) = match is_direct.then(|| op.span.clone().slice(at as u64, len)).flatten() {
        Some(direct) => (direct, None),
        None => {
            let slot = t.env.host_slot(len);
            (slot.span.clone(), Some(slot))
        }
    };
    op.left -= len;
    op.outcome.protocol = if into.is_host() { Protocol::HostStaging } else { Protocol::ZeroCopy };
    let transfer = begin(t, id, slot, Direction::In { at });
    // SAFETY: the transfer keeps the slot, or the op from being done.
    unsafe { t.conns[conn].link.bulk().ok_or(UNSUITED)?.receive(&into, transfer) };
    Ok(())
}

/// Sends `data`, which is in the op's buffer or is the slot. The pipeline counts it until it has gone.
///
/// # Safety
/// `data` lies within one of those two, and the link reaches it.
pub unsafe fn send(
    t: &mut Transfer<'_>,
    conn: ConnId,
    op: OpId,
    head: Bulk,
    data: &Span,
    slot: Option<Slot>,
) {
    let direction = Direction::Out { len: data.len, from_gpu: !data.is_host() };
    let transfer = begin(t, op, slot, direction);
    match t.conns[conn].link.bulk() {
        // SAFETY: the transfer keeps the slot, or the op from being done.
        Some(link) => unsafe { link.send(head.wire().as_bytes(), data, transfer) },
        None => on_ended(t, transfer, Some("the connection has ended".into())),
    }
}

/// UCX has ended the transfer with this name. What it has written to host memory is uploaded next.
pub fn on_ended(t: &mut Transfer<'_>, name: u64, failure: Option<String>) {
    let Some(BulkTransfer { job, slot, direction }) = t.ucx.take(name) else { return };
    let (op, conn) = (job.op(), job.conn);
    let result = match failure {
        None => Ok(0),
        Some(reason) => {
            t.deferred.lose(conn, Broken::Lost(reason));
            Err(Error::Aborted)
        }
    };
    match (direction, slot) {
        (Direction::Out { len, from_gpu }, _) => {
            t.conns.get_mut(conn).into_iter().for_each(|conn| conn.pipeline.uncount(len, from_gpu))
        }
        (Direction::In { at }, Some(slot)) if result.is_ok() && t.requests.is_running(op) => {
            // SAFETY: the request keeps its memory valid and holds the range, and the job keeps the slot.
            let plan =
                unsafe { CopyPlan::copy(&t.requests[op].span, at, &slot.span, 0, slot.span.len, None) };
            let upload = t.requests.begin_copy(op, Step::Uploaded(Box::new(slot)));
            launch::start(t, plan, upload);
        }
        (Direction::In { .. }, None) if result.is_ok() => {
            if let Some(Err(error)) = t.requests[op].span.device.map(|gpu| gpu.flush_remote_writes()) {
                t.completion().fail(op, error.into());
            }
        }
        (Direction::In { .. }, _) => {}
    }
    t.deferred.copy_done(job, result);
}
