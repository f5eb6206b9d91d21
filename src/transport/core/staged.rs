//! Answering a `Fetch`: pushing, or sending in chunks through bounce buffers, shared host memory or the link itself.
//!
//! Each way can fall back to the next, and the last always works. So a transfer never waits for another connection's
//! staging memory.

use std::collections::VecDeque;
use std::ops::Range;

use slotmap::SlotMap;
use zerocopy::IntoBytes;

use super::State;
use super::copies::{Job, Plan, Step};
use super::outgoing::device_of;
use super::state::{ConnId, OpId, PeerMemory, Phase, Retry, unwire, wire};
use crate::backoff::Backoff;
use crate::memory::{Slot, Span, Staging};
use crate::transport::protocol::frame::{self, Bulk, ChunkDone, Data, Fetch, Head, MAX_DATA, Mode};
use crate::transport::protocol::{Violation, Why};

/// Chunks of one size that a connection has in flight: enough to keep both sides' copies busy.
const DEPTH: usize = 4;
const SMALLEST_CHUNK: usize = 64 << 10;
/// Smaller chunks go in frames, which saves a round trip.
const SMALLEST_BULK: usize = 32 << 10;
pub(super) const LARGEST_BULK: usize = 2 << 20;

slotmap::new_key_type! {
    struct ChunkId;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Way {
    /// On a GPU that both sides use, each turn costs a process switch, so chunks are as large as can be.
    SharedBounce,
    Bounce,
    Host,
    Link,
    /// The link reads the chunk, or the send buffer itself.
    Bulk,
}

impl Way {
    fn largest_chunk(self, from_gpu: bool) -> usize {
        match self {
            Self::SharedBounce => 16 << 20,
            Self::Bounce => 4 << 20,
            Self::Bulk => LARGEST_BULK,
            _ if from_gpu => 2 << 20,
            // Stays in the CPU's cache between the two copies.
            _ => 256 << 10,
        }
    }

    fn is_bounce(self) -> bool {
        matches!(self, Self::SharedBounce | Self::Bounce)
    }
}

/// Bytes of a send buffer that are to be staged.
#[derive(Clone)]
struct Part {
    op: OpId,
    reader: u64,
    /// Where the fetched bytes begin in the buffer, and how many there are.
    from: usize,
    fetched: usize,
    /// Counted from there.
    range: Range<usize>,
    way: Way,
    why: Why,
}

impl Part {
    fn bulk_head(&self) -> Bulk {
        Bulk {
            why: self.why as u8,
            len: self.range.len() as u32,
            reader: self.reader,
            at: self.range.start as u64,
        }
    }
}

pub(super) struct Chunk {
    part: Part,
    slot: Slot,
}

#[derive(Default)]
pub(super) struct Pipeline {
    /// They take turns, a chunk each.
    parts: VecDeque<Part>,
    /// Chunks that the peer is reading.
    exported: SlotMap<ChunkId, Box<Chunk>>,
    /// Chunks that go through the link, and how much of the first has gone.
    streaming: VecDeque<Box<Chunk>>,
    streamed: usize,
    /// Bytes of host and of GPU memory in chunks.
    in_flight: [usize; 2],
    /// Counts chunks, as a round may fill some and send them all.
    retired: usize,
    /// When to use shared host memory again, after the peer could not map it.
    next_host_try: Backoff,
}

impl Pipeline {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.parts.is_empty() || !self.streaming.is_empty()
    }

    pub fn waiting(&self) -> [usize; 3] {
        [self.in_flight[0] + self.in_flight[1], self.streamed, self.retired]
    }

    /// Chunks that a GPU is still filling stay counted.
    pub fn clear(&mut self) {
        *self = Self { in_flight: self.in_flight, ..Self::default() };
    }

    fn retire(&mut self, chunk: &Chunk) {
        self.uncount(chunk.slot.span.len, !chunk.slot.span.is_host());
    }

    pub fn uncount(&mut self, len: usize, on_gpu: bool) {
        self.retired += 1;
        self.in_flight[usize::from(on_gpu)] -= len;
    }

    /// Takes the first `len` bytes of `part` for a chunk, and queues the rest.
    fn split(&mut self, part: Part, len: usize, on_gpu: bool) -> Part {
        let end = part.range.start + len;
        self.in_flight[usize::from(on_gpu)] += len;
        if end < part.range.end {
            self.parts.push_back(Part { range: end..part.range.end, ..part.clone() });
        }
        Part { range: part.range.start..end, ..part }
    }
}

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
        let sink = match conn.import(&memory, frame::peer_device(fetch.device), len, op.span.device) {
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
        if let Err(error) = self.note_staging(conn, why) {
            return self.fail(op, error);
        }
        let (reader, from, fetched) = (fetch.reader, fetch.from as usize, fetch.len as usize);
        let way = match self.conns[conn].link.as_mut().and_then(|link| link.bulk()) {
            Some(_) if fetched >= SMALLEST_BULK => Way::Bulk,
            Some(_) => Way::Link,
            None => way,
        };
        self.conns[conn].pipeline.parts.push_back(Part {
            op,
            reader,
            from,
            fetched,
            range: 0..fetched,
            way,
            why,
        });
    }

    pub(super) fn advance_pipeline(&mut self, conn: ConnId) {
        while let Some(part) = self.conns.get_mut(conn).and_then(|conn| conn.pipeline.parts.pop_front()) {
            if self.requests.get(part.op).is_some_and(|op| op.would_block()) {
                self.conns[conn].pipeline.parts.push_front(part);
                self.conns[conn].stalled = true;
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
        if part.way == Way::Bulk
            && conn.link.as_mut().and_then(|link| link.bulk()).is_some_and(|link| link.reaches(span))
        {
            return self.lend_next(id, part);
        }
        let pipeline = &mut conn.pipeline;
        let slot = loop {
            if part.way == Way::Host && (conn.epoch.is_none() || !pipeline.next_host_try.is_due()) {
                part.way = Way::Link;
            }
            let (device, budget) = match span.device.filter(|_| part.way.is_bounce()) {
                Some(device) => (Some(device), config.device_staging),
                None => (None, config.host_staging),
            };
            let (largest, in_flight) =
                (part.way.largest_chunk(!span.is_host()), pipeline.in_flight[usize::from(device.is_some())]);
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
                    pipeline.parts.push_front(part);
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
        if pipeline.in_flight[usize::from(on_gpu)] + len > DEPTH * LARGEST_BULK {
            pipeline.parts.push_front(part);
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
                    (wire(conn.pipeline.exported.insert(chunk)), place.export, place.offset);
                self.send(id, frame::Chunk { why, device, len, reader, chunk, at, export, offset });
            }
            None if span.is_host() => conn.pipeline.streaming.push_back(chunk),
            None => self.redo(id, &chunk, Why::MapFailed),
        }
    }

    /// Sends a chunk again, and the rest of its message, by the next way.
    fn redo(&mut self, id: ConnId, chunk: &Chunk, why: Why) {
        let pipeline = &mut self.conns[id].pipeline;
        pipeline.retire(chunk);
        pipeline.parts.push_front(chunk.part.clone());
        if chunk.slot.span.is_host() {
            pipeline.next_host_try.failed();
            pipeline
                .parts
                .iter_mut()
                .filter(|part| part.op == chunk.part.op)
                .for_each(|part| part.way = Way::Link);
            return;
        }
        for part in pipeline.parts.iter_mut().filter(|part| part.op == chunk.part.op) {
            (part.way, part.why) = (Way::Host, why);
        }
        if let Err(error) = self.note_staging(id, why) {
            self.fail(chunk.part.op, error);
        }
    }

    fn stream_chunks(&mut self, id: ConnId) {
        while let Some(conn) = self.conns.get_mut(id)
            && let Some(chunk) = conn.pipeline.streaming.pop_front()
        {
            let running = self.requests.is_running(chunk.part.op);
            let (Part { reader, why, .. }, mut at) = (chunk.part.clone(), conn.pipeline.streamed);
            let rest = &chunk.slot.bytes()[at..];
            let mut send = |data: &[u8]| {
                let head = Data { why: why as u8, reader, at: (chunk.part.range.start + at) as u64 };
                let sent = conn.try_send(&[head.wire().as_bytes(), data]);
                at += if sent { data.len() } else { 0 };
                sent
            };
            let whole = !running || rest.chunks(MAX_DATA).all(&mut send);
            conn.pipeline.streamed = if whole { 0 } else { at };
            if whole {
                conn.pipeline.retire(&chunk);
            } else {
                conn.pipeline.streaming.push_front(chunk);
            }
            self.wrote(id);
            if !whole {
                return;
            }
        }
    }

    pub(super) fn on_chunk_done(&mut self, conn: ConnId, done: ChunkDone) -> Result<(), Violation> {
        let pipeline = &mut self.conns[conn].pipeline;
        let chunk =
            pipeline.exported.remove(unwire(done.chunk)).ok_or("it freed a chunk that it was not shown")?;
        match Why::decode(done.why)? {
            Why::Natural => pipeline.retire(&chunk),
            why => self.redo(conn, &chunk, why),
        }
        Ok(())
    }
}
