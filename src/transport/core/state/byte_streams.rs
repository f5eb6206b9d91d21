//! The byte streams that a worker reads: for each, the writes that have arrived and the reads that wait.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::keys::{MessageId, OpId};
use crate::Error;
use crate::transport::protocol::WorkerId;

/// The writing worker, and the pair index of its endpoint.
pub type StreamKey = (WorkerId, u64);

#[derive(Default)]
struct ByteStream {
    reads: VecDeque<OpId>,
    /// Each is one write, or what is left of it. They are in the order of their positions.
    segments: VecDeque<MessageId>,
    /// The position of the next byte to arrive.
    arrived: u64,
    /// Why no more will arrive. [`Error::Closed`] is a proper end.
    end: Option<Error>,
    /// Bytes were lost, so nothing after them may be read.
    broken: bool,
}

/// What was waiting in a stream when it broke.
pub struct Remains {
    pub error: Error,
    pub reads: VecDeque<OpId>,
    pub segments: VecDeque<MessageId>,
}

#[derive(Default)]
pub struct ByteStreams(HashMap<StreamKey, ByteStream>);

impl ByteStreams {
    pub fn add_read(&mut self, key: StreamKey, read: OpId) {
        self.0.entry(key).or_default().reads.push_back(read);
    }

    /// The oldest first. Some may have ended.
    pub fn reads(&self, key: StreamKey) -> impl Iterator<Item = OpId> {
        self.0.get(&key).into_iter().flat_map(|stream| &stream.reads).copied()
    }

    /// The read whose turn it is. Those before it have ended, and are forgotten.
    pub fn first_read(&mut self, key: StreamKey, is_running: impl Fn(OpId) -> bool) -> Option<OpId> {
        let reads = &mut self.0.get_mut(&key)?.reads;
        while !is_running(*reads.front()?) {
            reads.pop_front();
        }
        reads.front().copied()
    }

    /// Adds a write of `len` bytes, and returns its position. If the stream is broken, it returns why.
    pub fn append(&mut self, key: StreamKey, write: MessageId, len: usize) -> Result<u64, &Error> {
        let stream = self.0.entry(key).or_default();
        if let Some(error) = stream.end.as_ref().filter(|_| stream.broken) {
            return Err(error);
        }
        stream.segments.push_back(write);
        let end = stream.arrived.wrapping_add(len as u64);
        Ok(std::mem::replace(&mut stream.arrived, end))
    }

    /// Puts bytes that a read has given back before the first segment that `is_later`. False if nobody can read them.
    pub fn put_back(
        &mut self,
        key: StreamKey,
        bytes: MessageId,
        is_later: impl Fn(MessageId) -> bool,
    ) -> bool {
        let Some(stream) = self.0.get_mut(&key).filter(|stream| !stream.broken) else { return false };
        let place = stream.segments.iter().copied().position(is_later).unwrap_or(stream.segments.len());
        stream.segments.insert(place, bytes);
        true
    }

    /// The earliest first. Some may have been read to their end.
    pub fn segments(&self, key: StreamKey) -> impl Iterator<Item = MessageId> {
        self.0.get(&key).into_iter().flat_map(|stream| &stream.segments).copied()
    }

    /// Forgets the leading segments that have been read to their end.
    pub fn trim(&mut self, key: StreamKey, is_gone: impl Fn(MessageId) -> bool) {
        let Some(stream) = self.0.get_mut(&key) else { return };
        while stream.segments.front().is_some_and(|&segment| is_gone(segment)) {
            stream.segments.pop_front();
        }
    }

    pub fn has_unread(&self, key: StreamKey) -> bool {
        self.segments(key).next().is_some()
    }

    /// Why no more will arrive, and whether bytes were lost.
    pub fn end(&self, key: StreamKey) -> Option<(&Error, bool)> {
        self.0.get(&key).and_then(|stream| Some((stream.end.as_ref()?, stream.broken)))
    }

    /// Notes that no more will arrive, unless that was known.
    pub fn set_end(&mut self, key: StreamKey, error: Error) {
        self.0.entry(key).or_default().end.get_or_insert(error);
    }

    /// Makes sure that the stream exists, so that it remembers being broken.
    pub fn open(&mut self, key: StreamKey) {
        self.0.entry(key).or_default();
    }

    /// Lets nothing more be read. If the stream had ended with an error, that one stands in place of `error`.
    pub fn break_off(&mut self, key: StreamKey, error: Error) -> Option<Remains> {
        let stream = self.0.get_mut(&key).filter(|stream| !stream.broken)?;
        let error = stream.end.take().filter(|end| !matches!(end, Error::Closed)).unwrap_or(error);
        (stream.broken, stream.end) = (true, Some(error.clone()));
        Some(Remains {
            error,
            reads: std::mem::take(&mut stream.reads),
            segments: std::mem::take(&mut stream.segments),
        })
    }

    pub fn remove(&mut self, key: StreamKey) {
        self.0.remove(&key);
    }

    #[cfg(any(test, fuzzing))]
    pub fn keys(&self) -> impl Iterator<Item = StreamKey> {
        self.0.keys().copied()
    }
}
