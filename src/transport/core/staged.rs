//! Answering a `Fetch`: pushing, or sending in chunks through bounce buffers, shared host memory or the link itself.
//!
//! Each way can fall back to the next, and the last always works. So a transfer never waits for another connection's
//! staging memory.

use super::State;
use super::state::{
    Chunk, ConnId, DEPTH, Job, LARGEST_BULK, OpId, Part, PeerMemory, Phase, Plan, Retry, Step, Way, device_of,
};
use crate::memory::{Slot, Span, Staging};
use crate::transport::protocol::frame::{self, ChunkDone, Fetch, Mode};
use crate::transport::protocol::{Violation, Why};

const SMALLEST_CHUNK: usize = 64 << 10;
/// Smaller chunks go in frames, which saves a round trip.
const SMALLEST_BULK: usize = 32 << 10;

impl State {
    #[inline]
    pub(super) fn on_fetch(&mut self, conn: ConnId, fetch: Fetch) -> Result<(), Violation> {
        let (mode, why) = (Mode::decode(fetch.mode)?, Why::decode(fetch.why)?);
        let Some(id) = self.requests.named(conn, fetch.op) else { return Ok(()) };
        let op = &mut self.requests[id];
        if op.phase != Phase::Offered || !op.is_ready() {
            return Err("a fetch of something that is not on offer");
        }
        // No byte is fetched twice, which bounds the work that a peer can ask for.
        let end = fetch.from.saturating_add(fetch.len) as usize;
        if (fetch.from as usize) < op.segment || fetch.len == 0 || end > op.span.len {
            return Err("a fetch outside the offer");
        }
        op.segment = end;
        match mode {
            Mode::Push => self.push(id, fetch),
            Mode::SharedBounce => self.stage(id, fetch, Way::SharedBounce, why),
            Mode::Bounce => self.stage(id, fetch, Way::Bounce, why),
            Mode::Stage => self.stage(id, fetch, Way::Host, why),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn push(&mut self, id: OpId, fetch: Fetch) {
        let Some(op) = self.requests.running(id) else { return };
        if op.would_block() {
            return self.deferred.retry(Retry::Push(id, Box::new(fetch)));
        }
        let (conn, len) = (&mut self.conns[op.conn], fetch.len as usize);
        let memory = PeerMemory::placed(fetch.export, fetch.offset);
        let sink = match conn.importer.import(&memory, frame::peer_device(fetch.device), len, op.span.device)
        {
            Ok(sink) => sink,
            Err(why) => return self.stage(id, fetch, Way::Host, why),
        };
        let Some(access) = conn.begin_access() else {
            return self.deferred.retry(Retry::Push(id, Box::new(fetch)));
        };
        // SAFETY: the request keeps its memory valid, the job keeps the mapping, and both hold the range.
        let plan = unsafe { Plan::new(&sink, 0, &op.span, fetch.from as usize, len, op.span.device) };
        let job = Job::new(id, op.conn, Step::Pushed { reader: fetch.reader, len });
        self.run(plan, Job { access: Some(access), mapping: sink.allocation, ..job });
    }

    fn stage(&mut self, op: OpId, fetch: Fetch, way: Way, why: Why) {
        let conn = self.requests[op].conn;
        if let Err(error) = self.conns.note_staging(conn, why, self.env.config()) {
            return self.fail(op, error);
        }
        let (reader, from, fetched) = (fetch.reader, fetch.from as usize, fetch.len as usize);
        let way = match self.conns[conn].link.bulk() {
            Some(_) if fetched >= SMALLEST_BULK => Way::Bulk,
            Some(_) => Way::Link,
            None => way,
        };
        self.conns[conn].pipeline.add(Part { op, reader, from, fetched, range: 0..fetched, way, why });
    }

    pub(super) fn advance_pipeline(&mut self, conn: ConnId) {
        while let Some(part) = self.conns.get_mut(conn).and_then(|conn| conn.pipeline.next_part()) {
            if self.requests.get(part.op).is_some_and(|op| op.would_block()) {
                self.conns[conn].pipeline.put_back(part);
                self.conns[conn].link.set_needs_polling(true);
                break;
            } else if self.requests.is_running(part.op) && !self.fill_next(conn, part) {
                break;
            }
        }
        self.stream_chunks(conn);
    }

    /// Starts to fill the next chunk of `part`, or puts it back if too much is in flight.
    fn fill_next(&mut self, id: ConnId, mut part: Part) -> bool {
        let (span, conn, config) = (&self.requests[part.op].span, &mut self.conns[id], self.env.config());
        if part.way == Way::Bulk && conn.link.bulk().is_some_and(|link| link.reaches(span)) {
            return self.lend_next(id, part);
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
                (part.fetched / DEPTH).clamp(SMALLEST_CHUNK, largest)
            };
            let len = part.range.len().min(even).min(Staging::largest(device, budget).max(SMALLEST_CHUNK));
            let slot = (in_flight + len <= DEPTH * largest)
                .then(|| self.env.staging().take(device, conn.local && device.is_some(), len, budget))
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
            Plan::new(&slot.span, 0, span, part.from + part.range.start, part.range.len(), span.device)
        };
        let (op, chunk) = (part.op, Box::new(Chunk { part, slot }));
        self.run(plan, Job::new(op, id, Step::Filled(chunk)));
        true
    }

    /// Has the link read the next piece of `part` from the send buffer, or puts it back if too much is in flight.
    fn lend_next(&mut self, id: ConnId, part: Part) -> bool {
        let (span, pipeline) = (&self.requests[part.op].span, &mut self.conns[id].pipeline);
        let (len, on_gpu) = (part.range.len().min(LARGEST_BULK), !span.is_host());
        if pipeline.in_flight(on_gpu) + len > DEPTH * LARGEST_BULK {
            pipeline.put_back(part);
            return false;
        }
        let part = pipeline.split(part, len, on_gpu);
        let data = Span { ptr: span.ptr + (part.from + part.range.start) as u64, len, ..span.clone() };
        self.send_bulk(id, part.op, part.bulk_head(), &data, None);
        true
    }

    /// Passes on a chunk that has been filled.
    pub(super) fn ship(&mut self, id: ConnId, chunk: Box<Chunk>) {
        let (running, conn) = (self.requests.is_running(chunk.part.op), &mut self.conns[id]);
        if !running {
            return conn.pipeline.retire(&chunk);
        }
        if chunk.part.way == Way::Bulk {
            let Chunk { part, slot } = *chunk;
            return self.send_bulk(id, part.op, part.bulk_head(), &slot.span.clone(), Some(slot));
        }
        let span = &chunk.slot.span;
        let mappable = chunk.part.way != Way::Link && span.allocation.is_some();
        match mappable.then(|| conn.export(span, None)).flatten() {
            Some(place) => {
                let (Part { reader, why, .. }, at) = (chunk.part.clone(), chunk.part.range.start as u64);
                let (why, device, len) = (why as u8, device_of(span), span.len as u32);
                let (chunk, export, offset) =
                    (conn.pipeline.keep_exported(chunk), place.export, place.offset);
                self.conns.send(id, frame::Chunk { why, device, len, reader, chunk, at, export, offset });
            }
            None if span.is_host() => {
                conn.pipeline.add_streaming(chunk);
                self.stream_chunks(id);
            }
            None => self.redo(id, &chunk, Why::MapFailed),
        }
    }

    /// Sends a chunk again, and the rest of its message, by the next way.
    fn redo(&mut self, id: ConnId, chunk: &Chunk, why: Why) {
        self.conns[id].pipeline.fall_back(chunk, why);
        if !chunk.slot.span.is_host()
            && let Err(error) = self.conns.note_staging(id, why, self.env.config())
        {
            self.fail(chunk.part.op, error);
        }
    }

    fn stream_chunks(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get_mut(id)
            && conn.pipeline.stream(&mut conn.link, |op| self.requests.is_running(op))
        {
            self.conns.wrote(id);
        }
    }

    pub(super) fn on_chunk_done(&mut self, conn: ConnId, done: ChunkDone) -> Result<(), Violation> {
        let pipeline = &mut self.conns[conn].pipeline;
        let chunk = pipeline.take_exported(done.chunk).ok_or("it freed a chunk that it was not shown")?;
        match Why::decode(done.why)? {
            Why::Natural => pipeline.retire(&chunk),
            why => self.redo(conn, &chunk, why),
        }
        Ok(())
    }
}
