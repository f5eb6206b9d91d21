//! The kinds of op.

use super::rights::Rights;
use crate::transport::protocol::WorkerId;
use crate::transport::protocol::frame::Channel;

/// Bytes of a peer's region.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Target {
    pub region: u64,
    pub at: u64,
    /// Whether the key says that the region is GPU memory.
    pub on_gpu: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Send {
        channel: Channel,
        tag: u64,
    },
    Put(Target),
    Get(Target),
    Atomic(Target),
    /// Holds back later ops until the earlier puts, gets and atomics are done.
    Fence,
    /// A fence that also waits until the peer has handled every earlier message.
    Flush,
    Close,
    /// Takes one message: a tagged one, an active message's payload, or a peer's put.
    Recv,
    /// Takes bytes from the stream of this peer and pair. If `exact`, it ends only when its buffer is full.
    Read {
        peer: WorkerId,
        pair_index: u64,
        exact: bool,
    },
    /// Waits for an active or a tagged message, and leaves its data.
    Claim(Channel),
    /// Sends a stream group's notification, once the group's transfers have succeeded.
    Notify,
    /// Waits for the next `PeerEvent`.
    PeerEvent,
    /// Waits for a connection to the listener with this token.
    Accept(u64),
    /// Stands for the puts and gets under a `Lease`.
    Lease,
    /// Keeps a region's buffer.
    Region,
    /// Does a peer's atomic, for its op with this number.
    Serve(u64),
    /// Waits until no peer has its buffer mapped.
    Unmap,
}

impl Role {
    /// The channel in which a receive or claim waits for its message.
    #[inline(always)]
    pub fn matched_in(self) -> Channel {
        if let Self::Claim(channel) = self { channel } else { Channel::Tag }
    }

    /// A put, which needs the right to write, or else a get.
    #[inline]
    pub fn access(target: Target, needed: Rights) -> Self {
        if needed == Rights::WRITE { Self::Put(target) } else { Self::Get(target) }
    }
}
