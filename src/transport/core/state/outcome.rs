//! What a request collects from its op.

use std::num::NonZeroU64;

use slotmap::Key;
use zerocopy::IntoBytes;

use super::keys::{ConnId, MessageId};
use crate::Error;
use crate::memory::copy_bytes;
use crate::topology::Protocol;
use crate::transport::protocol::WorkerId;

/// What a request that succeeded has to tell.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Outcome {
    pub len: usize,
    pub tag: u64,
    /// What an atomic found, or the number of an op that has an output.
    pub value: u64,
    pub peer: WorkerId,
    pub conn: ConnId,
    /// A claimed message.
    pub message: MessageId,
    pub protocol: Protocol,
    /// An active message that was claimed as it arrived, and so has no record.
    pub small: Option<SmallMessage>,
}

/// The header and the payload of an active message whose frame fits a cache line.
///
/// It is made of whole words, and so is an `Option` of it. A move whose loads straddle fresh stores stalls the CPU.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SmallMessage {
    words: [u64; Self::CAPACITY / 8],
    /// A set bit, the header's length and the whole length, a byte each.
    sizes: NonZeroU64,
}

impl SmallMessage {
    const CAPACITY: usize = 40;

    /// `bytes` begin with the header.
    #[inline(always)]
    pub fn fits(header: usize, bytes: &[u8]) -> bool {
        header <= bytes.len() && bytes.len() <= Self::CAPACITY
    }

    /// Builds one that [`fits`](Self::fits) in its place.
    #[inline(always)]
    pub fn fill(place: &mut Option<Self>, header: usize, bytes: &[u8]) {
        let sizes = NonZeroU64::MIN | (header << 8 | bytes.len() << 16) as u64;
        let this = place.insert(Self { words: [0; Self::CAPACITY / 8], sizes });
        // SAFETY: the slice has as many bytes, and is another's.
        unsafe { copy_bytes(bytes, this.words.as_mut_bytes()[..bytes.len()].as_mut_ptr()) };
    }

    #[inline(always)]
    fn split(&self) -> (&[u8], &[u8]) {
        let [_, header, len, ..] = self.sizes.get().to_le_bytes();
        self.words.as_bytes()[..len.into()].split_at(header.into())
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        self.split().0
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.split().1
    }
}

impl Default for Outcome {
    #[inline]
    fn default() -> Self {
        let (conn, message) = (ConnId::null(), MessageId::null());
        Self {
            len: 0,
            tag: 0,
            value: 0,
            peer: WorkerId(0),
            conn,
            message,
            protocol: Protocol::Eager,
            small: None,
        }
    }
}

/// How a request has ended.
pub(crate) enum Collected {
    Done(Outcome),
    Failed(Box<Error>),
    /// Something may still touch the buffer, so the op must be given it to keep.
    Held(Box<Error>),
}
