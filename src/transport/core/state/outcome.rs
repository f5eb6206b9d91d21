//! What a request collects from its op.

use slotmap::Key;

use super::keys::{ConnId, MessageId};
use crate::Error;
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
}

impl Default for Outcome {
    #[inline]
    fn default() -> Self {
        let (conn, message) = (ConnId::null(), MessageId::null());
        Self { len: 0, tag: 0, value: 0, peer: WorkerId(0), conn, message, protocol: Protocol::Eager }
    }
}

/// How a request has ended.
pub(crate) enum Collected {
    Done(Outcome),
    Failed(Box<Error>),
    /// Something may still touch the buffer, so the op must be given it to keep.
    Held(Box<Error>),
}
