//! What a copy is for, and what follows when it has ended.

use std::sync::Arc;

use super::connection::Chunk;
use super::keys::{ConnId, MessageId, OpId};
use super::tokens::{CopyToken, Hold};
use crate::memory::{Allocation, Scatter, Slot};
use crate::transport::protocol::frame::Fetch;

pub enum Step {
    /// Bytes of a message are in the receive buffer. They came from the sender's chunk, unless that is 0.
    Landed {
        chunk: u64,
    },
    /// The same for a whole message that `quick_pull` has read, and for those whose copies have joined its own.
    Pulled(Vec<CopyToken>),
    /// As `Landed`, from a slot of our own.
    Uploaded(#[expect(dead_code, reason = "the GPU reads it")] Box<Slot>),
    /// The same, from the buffer of a dropped receive, which the job holds.
    Reclaimed(Hold),
    /// A returned message has been copied to the heap, into this keeper's buffer.
    Saved {
        message: MessageId,
        keeper: Hold,
    },
    /// Bytes of a send are in the buffer of the peer's op with this number.
    Pushed {
        reader: u64,
        len: usize,
    },
    /// A host message, from this byte on, has been read from another process. If not, that much is staged.
    Read {
        from: usize,
    },
    /// The same for one that was written there, for this `Fetch`.
    Written(Box<Fetch>),
    /// A lease has ended, at the worker that gave it.
    LeaseEnded,
    /// A put or get under a lease. Its outcome names the other worker's connection.
    Leased,
    /// A chunk of a send is in its staging buffer.
    Filled(Box<Chunk>),
    /// A put or get on mapped regions. If there are several, their layout keeps them mapped.
    Direct(#[expect(dead_code, reason = "the GPU uses the mappings")] Option<Arc<Scatter>>),
    Atomic,
}

/// A copy for an op, which cannot be done until the copy is.
#[must_use]
pub struct Job {
    pub token: CopyToken,
    pub conn: ConnId,
    pub step: Step,
    /// From `Conn::begin_access`, if the peer must not take its memory back during the copy.
    pub access: Option<u64>,
    /// Keeps the peer's memory mapped.
    pub mapping: Option<Arc<Allocation>>,
}

impl Job {
    #[inline(always)]
    pub fn op(&self) -> OpId {
        self.token.op()
    }
}
