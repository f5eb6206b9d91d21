//! Receiving the chunks of a staged message.

use super::context::Transfer;
use super::{bulk, landing, launch};
use crate::topology::Protocol;
use crate::transport::core::state::{
    ConnId, CopyPlan, Job, LARGEST_BULK, OpId, PeerMemory, Phase, Retry, Step, Transition,
};
use crate::transport::protocol::frame::{self, Bulk, ChunkDone, Data};
use crate::transport::protocol::{Violation, Why};

/// The receive that `len` staged bytes at `at` are for, unless it has ended.
fn staged_reader(
    t: &mut Transfer<'_>,
    conn: ConnId,
    reader: u64,
    at: u64,
    len: usize,
    why: Why,
) -> Result<Option<OpId>, Violation> {
    let Some(id) = t.requests.named(conn, reader) else { return Ok(None) };
    let op = &mut t.requests[id];
    let receiving = matches!(op.phase(), Phase::Receiving | Phase::Exposed);
    if !(receiving && (1..=op.left).contains(&len) && at <= (op.segment - len) as u64) {
        return Err("data that was not asked for");
    }
    // A sender that cannot push stages instead.
    if op.phase() == Phase::Exposed {
        op.fetched_to = 0;
    }
    op.advance(Transition::Receive);
    if let Err(error) = t.conns.note_staging(conn, why, t.env.config()) {
        t.completion().fail(id, error);
        return Ok(None);
    }
    Ok(Some(id))
}

pub fn on_data(t: &mut Transfer<'_>, conn: ConnId, head: Data, data: &[u8]) -> Result<(), Violation> {
    if let Some(id) = staged_reader(t, conn, head.reader, head.at, data.len(), Why::decode(head.why)?)? {
        t.requests[id].outcome.protocol = Protocol::HostStaging;
        landing::land(t, id, head.at as usize, data);
    }
    Ok(())
}

/// Copies a chunk from the sender's staging buffer at `memory`, or tells the sender why that cannot be done.
pub fn on_chunk(
    t: &mut Transfer<'_>,
    conn: ConnId,
    head: frame::Chunk,
    memory: PeerMemory,
) -> Result<(), Violation> {
    let (len, chunk) = (head.len as usize, head.chunk);
    let Some(id) = staged_reader(t, conn, head.reader, head.at, len, Why::decode(head.why)?)? else {
        t.conns.send(conn, ChunkDone { why: Why::Natural as u8, chunk });
        return Ok(());
    };
    let (op, theirs) = (&mut t.requests[id], frame::peer_device(head.device));
    match t.conns[conn].importer.import(&memory, theirs, len, op.span.device, t.blocking.tester(conn)) {
        Ok(None) => t.deferred.retry(Retry::Chunk(conn, Box::new((head, memory)))),
        Ok(Some(slot)) if op.span.copies_with(&slot) => {
            (op.left, op.has_read) = (op.left - len, true);
            if slot.is_host() {
                op.outcome.protocol = Protocol::HostStaging;
            }
            // SAFETY: the request keeps its memory valid, the job keeps the mapping, and both hold the range.
            let plan = unsafe {
                CopyPlan::copy(&op.span, op.outcome.len + head.at as usize, &slot, 0, len, op.span.device)
            };
            let job = t.requests.begin_copy(id, Step::Landed { chunk });
            launch::start(t, plan, Job { mapping: slot.into_allocation(), ..job });
        }
        other => {
            let why = other.err().filter(|why| why.is_fallback()).unwrap_or(Why::MapFailed);
            t.conns.send(conn, ChunkDone { why: why as u8, chunk });
        }
    }
    Ok(())
}

pub fn on_bulk(t: &mut Transfer<'_>, conn: ConnId, head: Bulk) -> Result<(), Violation> {
    let len = head.len as usize;
    if len > LARGEST_BULK {
        return Err("an oversized piece of bulk data");
    }
    let Some(id) = staged_reader(t, conn, head.reader, head.at, len, Why::decode(head.why)?)? else {
        return Ok(());
    };
    let at = t.requests[id].outcome.len + head.at as usize;
    bulk::receive(t, conn, id, at, len)
}
