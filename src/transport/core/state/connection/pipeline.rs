//! The chunks in which a connection's staged sends are on their way.

use std::collections::VecDeque;
use std::ops::Range;

use slotmap::SlotMap;
use zerocopy::IntoBytes;

use super::link::FrameLink;
use crate::backoff::Backoff;
use crate::memory::Slot;
use crate::transport::core::state::keys::{OpId, unwire, wire};
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::{Bulk, Data, Head, MAX_DATA};

/// Chunks of one size that a connection has in flight: enough to keep both sides' copies busy.
pub const DEPTH: usize = 4;

pub const LARGEST_BULK: usize = 2 << 20;

slotmap::new_key_type! {
    struct ChunkId;
}

/// What a chunk passes through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// A bounce buffer on a GPU that both processes use. Each turn costs a switch of process, so chunks are large.
    SharedBounce,
    /// A bounce buffer on the sender's GPU.
    Bounce,
    /// Host memory that the peer maps.
    Host,
    /// `Data` frames.
    Link,
    /// UCX, which reads the chunk, or the send buffer itself.
    Bulk,
}

impl Way {
    pub fn largest_chunk(self, from_gpu: bool) -> usize {
        match self {
            Self::SharedBounce => 16 << 20,
            Self::Bounce => 4 << 20,
            Self::Bulk => LARGEST_BULK,
            _ if from_gpu => 2 << 20,
            // Stays in the CPU's cache between the two copies.
            _ => 256 << 10,
        }
    }

    pub fn is_bounce(self) -> bool {
        matches!(self, Self::SharedBounce | Self::Bounce)
    }
}

/// Bytes of a send buffer that are to be staged.
#[derive(Clone)]
pub struct Part {
    pub op: OpId,
    pub reader: u64,
    /// Where the fetched bytes begin in the buffer, and how many there are.
    pub from: usize,
    pub fetched: usize,
    /// Counted from there.
    pub range: Range<usize>,
    pub way: Way,
    pub why: Why,
}

impl Part {
    pub fn bulk_head(&self) -> Bulk {
        Bulk {
            why: self.why as u8,
            len: self.range.len() as u32,
            reader: self.reader,
            at: self.range.start as u64,
        }
    }
}

pub struct Chunk {
    pub part: Part,
    pub slot: Slot,
}

#[derive(Default)]
pub struct Pipeline {
    /// They take turns, a chunk each.
    parts: VecDeque<Part>,
    /// Chunks that the peer has been told to read.
    exported: SlotMap<ChunkId, Box<Chunk>>,
    /// Chunks that go in `Data` frames, and how much of the first has gone.
    streaming: VecDeque<Box<Chunk>>,
    streamed: usize,
    /// Bytes of host and of GPU memory in chunks.
    in_flight: [usize; 2],
    /// Counts the chunks that have gone, as a round may fill some and send them all.
    retired: usize,
    /// When to use shared host memory again, after the peer could not map it.
    next_host_try: Backoff,
}

impl Pipeline {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.parts.is_empty() || !self.streaming.is_empty()
    }

    /// Changes whenever the pipeline has moved.
    pub fn position(&self) -> [usize; 3] {
        [self.in_flight[0] + self.in_flight[1], self.streamed, self.retired]
    }

    /// Chunks that are still being filled stay counted.
    pub fn clear(&mut self) {
        *self = Self { in_flight: self.in_flight, ..Self::default() };
    }

    pub fn add(&mut self, part: Part) {
        self.parts.push_back(part);
    }

    pub fn next_part(&mut self) -> Option<Part> {
        self.parts.pop_front()
    }

    /// Keeps a part's turn.
    pub fn put_back(&mut self, part: Part) {
        self.parts.push_front(part);
    }

    pub fn in_flight(&self, on_gpu: bool) -> usize {
        self.in_flight[usize::from(on_gpu)]
    }

    /// Counts an occasion, and says whether to try shared host memory on it.
    pub fn may_use_host(&mut self) -> bool {
        self.next_host_try.is_due()
    }

    /// Takes the first `len` bytes of `part` for a chunk, counts them as in flight, and queues the rest.
    pub fn split(&mut self, part: Part, len: usize, on_gpu: bool) -> Part {
        let end = part.range.start + len;
        self.in_flight[usize::from(on_gpu)] += len;
        if end < part.range.end {
            self.parts.push_back(Part { range: end..part.range.end, ..part.clone() });
        }
        Part { range: part.range.start..end, ..part }
    }

    /// Undoes the count of [`split`](Self::split).
    pub fn uncount(&mut self, len: usize, on_gpu: bool) {
        self.retired += 1;
        self.in_flight[usize::from(on_gpu)] -= len;
    }

    pub fn retire(&mut self, chunk: &Chunk) {
        self.uncount(chunk.slot.span.len, !chunk.slot.span.is_host());
    }

    /// Keeps a chunk until the peer has read it, and returns its name on the wire.
    pub fn keep_exported(&mut self, chunk: Box<Chunk>) -> u64 {
        wire(self.exported.insert(chunk))
    }

    pub fn take_exported(&mut self, name: u64) -> Option<Box<Chunk>> {
        self.exported.remove(unwire(name))
    }

    /// Queues a chunk's bytes again, and has the rest of its message go the next slower way too.
    pub fn fall_back(&mut self, chunk: &Chunk, why: Why) {
        let was_on_host = chunk.slot.span.is_host();
        self.retire(chunk);
        self.parts.push_front(chunk.part.clone());
        if was_on_host {
            self.next_host_try.failed();
        }
        for part in self.parts.iter_mut().filter(|part| part.op == chunk.part.op) {
            (part.way, part.why) = if was_on_host { (Way::Link, part.why) } else { (Way::Host, why) };
        }
    }

    /// Queues a filled chunk of host memory for [`stream`](Self::stream).
    pub fn add_streaming(&mut self, chunk: Box<Chunk>) {
        self.streaming.push_back(chunk);
    }

    /// Sends the queued chunks in `Data` frames until the link is full, and says whether there were any.
    pub fn stream(&mut self, link: &mut FrameLink, is_running: impl Fn(OpId) -> bool) -> bool {
        let any = !self.streaming.is_empty();
        while let Some(chunk) = self.streaming.pop_front() {
            let Part { op, reader, why, ref range, .. } = chunk.part;
            // SAFETY: a job owns its chunk until that is filled, so no copy writes one that is queued here.
            let rest = if is_running(op) { unsafe { &chunk.slot.bytes()[self.streamed..] } } else { &[] };
            let is_sent = rest.chunks(MAX_DATA).all(|data| {
                let head = Data { why: why as u8, reader, at: (range.start + self.streamed) as u64 };
                let sent = link.try_send(&[head.wire().as_bytes(), data]);
                self.streamed += if sent { data.len() } else { 0 };
                sent
            });
            if !is_sent {
                self.streaming.push_front(chunk);
                break;
            }
            self.streamed = 0;
            self.retire(&chunk);
        }
        any
    }
}
