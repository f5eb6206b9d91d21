//! Large pieces between hosts, which UCX reads from or writes to a buffer itself.

use zerocopy::IntoBytes;

use super::context::Transfer;
use super::launch;
use crate::Error;
use crate::memory::{Slot, Span};
use crate::transport::core::state::{BulkTransfer, ConnId, Direction, Job, OpId, Plan, Step};
use crate::transport::lanes::Broken;
use crate::transport::protocol::frame::{Bulk, Head};

pub fn begin(t: &mut Transfer<'_>, op: OpId, conn: ConnId, slot: Option<Slot>, direction: Direction) -> u64 {
    t.requests[op].copies += 1;
    t.ucx.add(BulkTransfer { job: Job::new(op, conn, Step::Landed { chunk: 0 }), slot, direction })
}

/// Sends `data`, which is in the op's buffer or is the slot. The pipeline counts it until it has gone.
pub fn send(t: &mut Transfer<'_>, conn: ConnId, op: OpId, head: Bulk, data: &Span, slot: Option<Slot>) {
    let direction = Direction::Out { len: data.len, from_gpu: !data.is_host() };
    let transfer = begin(t, op, conn, slot, direction);
    match t.conns[conn].link.bulk() {
        // SAFETY: the transfer keeps the slot, or the op from being done.
        Some(link) => unsafe { link.send(head.wire().as_bytes(), data, transfer) },
        None => on_ended(t, transfer, Some("the connection has ended".into())),
    }
}

pub fn on_ended(t: &mut Transfer<'_>, name: u64, failure: Option<String>) {
    let Some(BulkTransfer { job, slot, direction }) = t.ucx.take(name) else { return };
    let (op, conn) = (job.op, job.conn);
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
            let plan = unsafe { Plan::new(&t.requests[op].span, at, &slot.span, 0, slot.span.len, None) };
            launch::start(t, plan, Job::new(op, conn, Step::Uploaded(Box::new(slot))));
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
