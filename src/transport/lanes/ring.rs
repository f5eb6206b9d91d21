//! Two one-way rings of frames in memory that both sides map.
//!
//! Each frame takes one cache line: a word with its number and length, then the frame itself if it is short. So a small
//! message costs the reader a single cache miss. Longer frames lie in a ring of bytes. The peer can write anything
//! here at any time: every position is masked, and a frame is copied out before it is looked at.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::block::{AtomicU64, Block, fence};
use crate::transport::protocol::Violation;
use crate::transport::protocol::frame::MAX_FRAME;

/// The bytes of one direction's data ring. The least holds two of the longest frames.
pub(crate) const RING_SIZES: RangeInclusive<usize> = 64 << 10..=16 << 20;
const HEADER: usize = 4096;
const LINE: usize = 64;
const INLINE: usize = LINE - size_of::<u64>();
const DATA_PER_SLOT: usize = 256;
/// The reader tells of its progress this often, so that a writer which waits for room does not slow it.
const REPORT_SLOTS: u32 = 32;
/// How many slots ahead each side fetches. The writer is further ahead, so that they seldom fight over a line.
const WRITE_AHEAD: u32 = 7;
const READ_AHEAD: u32 = 2;

/// Each side's words in the header. They are two lines apart, as processors fetch lines in pairs.
#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The slots (high half) and bytes that this side has read.
    Consumed,
    Sleeping,
    Revocations,
    OldestAccess,
    /// Whether this side may have some of the other's memory mapped.
    Mapping,
    /// How many of the other's regions this side has pinned.
    Pins,
    /// Set for good once this side's user has waited for a region that the other had pinned.
    AwaitsPins,
}

/// The memory of both rings.
pub(super) struct Segment {
    block: Block,
    data: usize,
}

impl Segment {
    /// The whole size, for data rings of `data` bytes, a power of two.
    pub const fn size(data: usize) -> usize {
        HEADER + 2 * Self::direction(data)
    }

    const fn direction(data: usize) -> usize {
        data / DATA_PER_SLOT * LINE + data
    }

    pub fn private(data: usize) -> Arc<Self> {
        Arc::new(Self { block: Block::private(Self::size(data)), data })
    }

    pub fn shared(memory: impl Into<Block>) -> Result<Arc<Self>, Violation> {
        let block = memory.into();
        let mut sizes = (RING_SIZES.start().ilog2()..=RING_SIZES.end().ilog2()).map(|log| 1 << log);
        let data = sizes.find(|&data| Self::size(data) == block.size()).ok_or("a ring of an odd size")?;
        Ok(Arc::new(Self { block, data }))
    }

    #[inline]
    pub fn atomic(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: every caller's offset begins a line of the memory.
        unsafe { self.block.atomic(offset) }
    }

    #[inline]
    pub fn word(&self, side: usize, word: Word) -> &AtomicU64 {
        self.atomic((side * 7 + word as usize) * 2 * LINE)
    }
}

/// Where one side's frames lie in the segment: its slots, then its bytes.
#[derive(Clone, Copy)]
struct Track {
    first_slot: usize,
    /// The number of slots, less one.
    mask: u32,
    data: usize,
}

impl Track {
    fn of(writer: usize, data: usize) -> Self {
        let first_slot = HEADER + (writer & 1) * Segment::direction(data);
        Self { first_slot, mask: (data / DATA_PER_SLOT - 1) as u32, data }
    }

    #[inline(always)]
    fn slot(self, position: Position) -> usize {
        self.first_slot + (position.slot & self.mask) as usize * LINE
    }

    /// Where a frame of `len` bytes at `position` lies, and the position after it.
    #[inline(always)]
    fn locate(self, position: Position, len: usize) -> (usize, Position) {
        let mut next = position.ahead(1);
        if len <= INLINE {
            return (self.slot(position) + size_of::<u64>(), next);
        }
        let mut start = position.byte as usize & (self.data - 1);
        if start + len > self.data {
            (next.byte, start) = (next.byte.wrapping_add((self.data - start) as u32), 0);
        }
        next.byte = next.byte.wrapping_add(len.next_multiple_of(LINE) as u32);
        (self.first_slot + Segment::direction(self.data) - self.data + start, next)
    }
}

#[derive(Clone, Copy, Default)]
struct Position {
    slot: u32,
    byte: u32,
}

impl Position {
    #[inline]
    fn ahead(self, slots: u32) -> Self {
        Self { slot: self.slot.wrapping_add(slots), ..self }
    }
}

/// One side's end of both rings.
pub(super) struct Ring {
    pub segment: Arc<Segment>,
    /// 0 or 1.
    pub side: usize,
    ours: Track,
    theirs: Track,
    written: Position,
    /// How far the peer was last seen to have read.
    acknowledged: Position,
    read: Position,
    reported: u32,
}

impl Ring {
    pub fn new(segment: Arc<Segment>, side: usize) -> Self {
        let (start, [ours, theirs]) =
            (Position::default(), [side, 1 - side].map(|writer| Track::of(writer, segment.data)));
        Self { segment, side, ours, theirs, written: start, acknowledged: start, read: start, reported: 0 }
    }

    #[inline]
    fn has_room(&self, next: Position) -> bool {
        next.slot.wrapping_sub(self.acknowledged.slot) <= self.ours.mask + 1
            && next.byte.wrapping_sub(self.acknowledged.byte) as usize <= self.ours.data
    }

    #[inline(always)]
    pub fn send(&mut self, parts: &[&[u8]]) -> bool {
        match *parts {
            [head, [], data] if head.len() + data.len() <= INLINE => {
                self.write(&[head, data], head.len() + data.len())
            }
            _ => self.send_any(parts),
        }
    }

    #[inline(never)]
    fn send_any(&mut self, parts: &[&[u8]]) -> bool {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        assert!(len <= MAX_FRAME);
        self.write(parts, len)
    }

    #[inline(always)]
    fn write(&mut self, parts: &[&[u8]], len: usize) -> bool {
        let (segment, track) = (&*self.segment, self.ours);
        let (slot, (mut to, next)) = (track.slot(self.written), track.locate(self.written, len));
        if !self.has_room(next) {
            let consumed = segment.word(1 - self.side, Word::Consumed).load(Ordering::Acquire);
            self.acknowledged = Position { slot: (consumed >> 32) as u32, byte: consumed as u32 };
            if !self.has_room(next) {
                return false;
            }
        }
        for part in parts {
            // SAFETY: `locate` found `len` bytes inside the segment, which the reader is done with.
            unsafe { segment.block.write(to, part) };
            to += part.len();
        }
        segment.atomic(slot).store(u64::from(next.slot) << 32 | len as u64, Ordering::Release);
        self.written = next;
        segment.block.prefetch(track.slot(next.ahead(WRITE_AHEAD)), true);
        true
    }

    /// Whether the peer must be woken to see what was sent. True once for each time that it armed.
    #[inline]
    pub fn take_sleeper(&self) -> bool {
        fence(Ordering::SeqCst);
        let sleeping = self.segment.word(1 - self.side, Word::Sleeping);
        sleeping.load(Ordering::Relaxed) != 0 && sleeping.swap(0, Ordering::Relaxed) != 0
    }

    #[inline]
    fn waiting(&self) -> Option<usize> {
        let word = self.segment.atomic(self.theirs.slot(self.read)).load(Ordering::Acquire);
        ((word >> 32) as u32 == self.read.slot.wrapping_add(1)).then_some(word as u32 as usize)
    }

    #[inline(always)]
    pub fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Violation> {
        match self.waiting() {
            Some(len) if len <= INLINE && frame.capacity() >= INLINE => self.take(len, frame),
            Some(len) => self.take_any(len, frame)?,
            None => {
                if self.reported != self.read.slot {
                    self.report();
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn take_any(&mut self, len: usize, frame: &mut Vec<u8>) -> Result<(), Violation> {
        if len > MAX_FRAME {
            return Err("a frame above the size limit");
        }
        frame.clear();
        frame.reserve(len.max(INLINE));
        self.take(len, frame);
        Ok(())
    }

    /// `frame` has room for `len` bytes, and for a slot's.
    #[inline(always)]
    fn take(&mut self, len: usize, frame: &mut Vec<u8>) {
        let (from, next) = self.theirs.locate(self.read, len);
        assert!(frame.capacity() >= len.max(INLINE));
        self.segment.block.prefetch(self.theirs.slot(next.ahead(READ_AHEAD)), false);
        // SAFETY: `locate` found `len` bytes inside the segment, a slot has `INLINE`, and the vector has room.
        unsafe {
            self.segment.block.read(from, frame.as_mut_ptr(), len.max(INLINE));
            frame.set_len(len);
        }
        self.read = next;
        if len > INLINE || next.slot.wrapping_sub(self.reported) >= REPORT_SLOTS {
            self.report();
        }
    }

    #[inline]
    fn report(&mut self) {
        let consumed = u64::from(self.read.slot) << 32 | u64::from(self.read.byte);
        self.segment.word(self.side, Word::Consumed).store(consumed, Ordering::Release);
        self.reported = self.read.slot;
    }

    /// Asks to be woken by the next frame. False if one is already waiting.
    pub fn arm(&self) -> bool {
        self.segment.word(self.side, Word::Sleeping).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.waiting().is_none()
    }
}
