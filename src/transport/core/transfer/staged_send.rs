//! Sending in chunks: through bounce buffers on the GPU, through shared host memory, or through the link itself.
//!
//! Each way can fall back to the next, and the last always works. So a transfer never waits for another connection's
//! staging memory.

use super::context::Transfer;
use super::{bulk, launch};
use crate::memory::{Slot, Span, Staging};
use crate::transport::core::state::{
    Chunk, ConnId, CopyPlan, DEPTH, LARGEST_BULK, OpId, Part, Step, Way, device_of,
};
use crate::transport::protocol::frame::{self, ChunkDone, Fetch, Mode};
use crate::transport::protocol::{Violation, Why};

const SMALLEST_CHUNK: usize = 64 << 10;
/// From a GPU, a smaller one would take longer to start than to copy.
const SMALLEST_GPU_CHUNK: usize = 256 << 10;

/// Smaller chunks go in frames, which saves a round trip.
const SMALLEST_BULK: usize = 32 << 10;

/// Queues the bytes that a `Fetch` asks for in the connection's pipeline.
pub fn stage(t: &mut Transfer<'_>, op: OpId, fetch: Fetch, way: Way, why: Why) {
    let conn = t.requests[op].conn;
    if let Err(error) = t.conns.note_staging(conn, why, t.env.config()) {
        return t.completion().fail(op, error);
    }
    let (reader, from, fetched) = (fetch.reader, fetch.from as usize, fetch.len as usize);
    let skip = if fetch.mode == Mode::Stage as u8 { from.min(fetch.offset as usize) } else { 0 };
    let way = match t.conns[conn].link.bulk() {
        Some(_) if fetched >= SMALLEST_BULK => Way::Bulk,
        Some(_) => Way::Link,
        None => way,
    };
    t.conns[conn].pipeline.add(Part {
        op,
        reader,
        from: from - skip,
        fetched,
        range: skip..skip + fetched,
        way,
        why,
    });
}

/// Starts as many chunks as the pipeline has room for.
pub fn advance(t: &mut Transfer<'_>, conn: ConnId) {
    while let Some(part) = t.conns.get_mut(conn).and_then(|conn| conn.pipeline.next_part()) {
        if t.requests.get(part.op).is_some_and(|op| op.would_block()) {
            t.conns[conn].pipeline.put_back(part);
            t.conns[conn].link.set_needs_polling(true);
            break;
        } else if t.requests.is_running(part.op) && !fill_next(t, conn, part) {
            break;
        }
    }
    stream_chunks(t, conn);
}

/// Starts to fill the next chunk of `part`, or puts it back if too much is in flight.
fn fill_next(t: &mut Transfer<'_>, id: ConnId, mut part: Part) -> bool {
    let (span, conn, config) = (&t.requests[part.op].span, &mut t.conns[id], t.env.config());
    if part.way == Way::Bulk && conn.link.bulk().is_some_and(|link| link.reaches(span)) {
        return lend_next(t, id, part);
    }
    let (can_map, pipeline) = (conn.epoch().is_some(), &mut conn.pipeline);
    let slot = loop {
        if part.way == Way::Host && (!can_map || !pipeline.may_use_host()) {
            part.way = Way::Link;
        }
        let (device, budget) = match span.device.filter(|_| part.way.is_bounce()) {
            Some(device) => (Some(device), config.device_staging),
            None => (None, config.host_staging),
        };
        let (largest, in_flight) =
            (part.way.largest_chunk(!span.is_host()), pipeline.in_flight(device.is_some()));
        // Several chunks even for a short message, so that the two sides' copies overlap.
        let even = if part.way == Way::SharedBounce {
            largest
        } else {
            (part.fetched / DEPTH)
                .clamp(if span.is_host() { SMALLEST_CHUNK } else { SMALLEST_GPU_CHUNK }, largest)
        };
        let len = part.range.len().min(even).min(Staging::largest(device, budget).max(SMALLEST_CHUNK));
        let slot = (in_flight + len <= DEPTH * largest)
            .then(|| t.env.staging().take(device, conn.local && device.is_some(), len, budget))
            .flatten();
        match slot {
            Some(slot) => break slot,
            None if in_flight > 0
                && (device.is_some() || in_flight + len > DEPTH * largest || part.way == Way::Host) =>
            {
                pipeline.put_back(part);
                return false;
            }
            None if device.is_some() => (part.way, part.why) = (Way::Host, Why::NoRoom),
            None => break Slot::heap(len),
        }
    };
    let part = pipeline.split(part, slot.span.len, !slot.span.is_host());
    // SAFETY: the request keeps its memory valid, and the job keeps the slot.
    let plan = unsafe {
        CopyPlan::copy(&slot.span, 0, span, part.from + part.range.start, part.range.len(), span.device)
    };
    let is_download = slot.span.is_host() && !span.is_host() && part.range.len() >= SMALLEST_GPU_CHUNK;
    let (op, chunk) = (part.op, Box::new(Chunk { part, slot }));
    let job = t.requests.begin_copy(op, Step::Filled(chunk));
    launch::start(t, plan, job);
    if is_download {
        // In one launch, the first chunk would end only with the last.
        t.copies.launch(false);
    }
    true
}

/// Has the link read the next piece of `part` from the send buffer, or puts it back if too much is in flight.
fn lend_next(t: &mut Transfer<'_>, id: ConnId, part: Part) -> bool {
    let (span, pipeline) = (&t.requests[part.op].span, &mut t.conns[id].pipeline);
    let (len, on_gpu) = (part.range.len().min(LARGEST_BULK), !span.is_host());
    if pipeline.in_flight(on_gpu) + len > DEPTH * LARGEST_BULK {
        pipeline.put_back(part);
        return false;
    }
    let part = pipeline.split(part, len, on_gpu);
    let data = Span { ptr: span.ptr + (part.from + part.range.start) as u64, len, ..span.clone() };
    // SAFETY: the part lies within the op's buffer, which `fill_next` has found the link to reach.
    unsafe { bulk::send(t, id, part.op, part.bulk_head(), &data, None) };
    true
}

/// Passes on a chunk that has been filled.
pub fn ship(t: &mut Transfer<'_>, id: ConnId, chunk: Box<Chunk>) {
    let (running, conn) = (t.requests.is_running(chunk.part.op), &mut t.conns[id]);
    if !running {
        return conn.pipeline.retire(&chunk);
    }
    if chunk.part.way == Way::Bulk {
        let Chunk { part, slot } = *chunk;
        // SAFETY: the data is the slot, which is host memory.
        return unsafe { bulk::send(t, id, part.op, part.bulk_head(), &slot.span.clone(), Some(slot)) };
    }
    let span = &chunk.slot.span;
    let mappable = chunk.part.way != Way::Link && span.allocation.is_some();
    // SAFETY: the pipeline keeps the chunk until the peer's `ChunkDone`, or the connection's end revokes everything.
    match mappable.then(|| unsafe { conn.export(span, None) }).flatten() {
        Some(place) => {
            let (Part { reader, why, .. }, at) = (chunk.part.clone(), chunk.part.range.start as u64);
            let (why, device, len) = (why as u8, device_of(span), span.len as u32);
            let (chunk, export, offset) = (conn.pipeline.keep_exported(chunk), place.export, place.offset);
            t.conns.send(id, frame::Chunk { why, device, len, reader, chunk, at, export, offset });
        }
        None if span.is_host() => {
            conn.pipeline.add_streaming(chunk);
            stream_chunks(t, id);
        }
        None => fall_back(t, id, &chunk, Why::MapFailed),
    }
}

/// Sends a chunk again, and the rest of its message, by the next way.
fn fall_back(t: &mut Transfer<'_>, id: ConnId, chunk: &Chunk, why: Why) {
    t.conns[id].pipeline.fall_back(chunk, why);
    if !chunk.slot.span.is_host()
        && let Err(error) = t.conns.note_staging(id, why, t.env.config())
    {
        t.completion().fail(chunk.part.op, error);
    }
}

fn stream_chunks(t: &mut Transfer<'_>, id: ConnId) {
    if let Some(conn) = t.conns.get_mut(id)
        && conn.pipeline.stream(&mut conn.link, |op| t.requests.is_running(op))
    {
        t.conns.wrote(id);
    }
}

pub fn on_chunk_done(t: &mut Transfer<'_>, conn: ConnId, done: ChunkDone) -> Result<(), Violation> {
    let pipeline = &mut t.conns[conn].pipeline;
    let chunk = pipeline.take_exported(done.chunk).ok_or("it freed a chunk that it was not shown")?;
    match Why::decode(done.why)? {
        Why::Natural => pipeline.retire(&chunk),
        why => fall_back(t, conn, &chunk, why),
    }
    Ok(())
}
