//! How far each side of a connection is in leaving it. `core::leaving` has the protocol.

use std::time::Instant;

use crate::transport::core::state::keys::OpId;
use crate::transport::protocol::frame::Leave;

/// What both connections of a pair know.
#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub ours: Leave,
    pub theirs: Leave,
    /// A side has made a reply endpoint, so the end of one connection says nothing of the other.
    pub is_apart: bool,
}

#[derive(Default)]
pub struct Departure {
    pub pair: Pair,
    /// The op of the user's `close`.
    pub close: OpId,
    /// Whether the peer has called `close` on this very connection.
    pub peer_closes: bool,
    /// Since when it has been closing, or the user has held nothing of it.
    pub unheld_since: Option<Instant>,
    /// Whether the peer's endpoint of the pair has gone.
    pub peer_is_done: bool,
    /// Whether the peer has turned away a send whose request was dropped.
    pub has_lost_send: bool,
}
