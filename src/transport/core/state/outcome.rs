//! What a request collects from its op.

use slotmap::Key;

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
#[derive(Debug, Clone, Copy)]
pub(crate) struct SmallMessage {
    bytes: [u8; Self::CAPACITY],
    header: u8,
    len: u8,
}

impl SmallMessage {
    const CAPACITY: usize = 44;

    /// `bytes` begin with the header.
    #[inline(always)]
    pub fn fits(header: usize, bytes: &[u8]) -> bool {
        header <= bytes.len() && bytes.len() <= Self::CAPACITY
    }

    /// Builds one that [`fits`](Self::fits) in its place.
    #[inline(always)]
    pub fn fill(place: &mut Option<Self>, header: usize, bytes: &[u8]) {
        let this =
            place.insert(Self { bytes: [0; Self::CAPACITY], header: header as u8, len: bytes.len() as u8 });
        // SAFETY: the slice has as many bytes, and is another's.
        unsafe { copy_bytes(bytes, this.bytes[..bytes.len()].as_mut_ptr()) };
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.header.into()]
    }

    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.header.into()..self.len.into()]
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
