//! Frames, matching, routing and credits. Nothing here does I/O, reads a clock or calls CUDA.

mod copy_leader;
mod credit;
pub(crate) mod frame;
mod matching;
mod queues;
mod route;

pub(crate) use copy_leader::CopyLeader;
pub(crate) use credit::{Credits, message_cost};
pub use matching::TagFilter;
pub(crate) use matching::{Matcher, PostedAt, QueuedAt, Source};
pub(crate) use route::{Case, Reach, Route, Why};

/// The version of the frames and of the handshake.
pub(crate) const VERSION: u16 = 2;

/// The rule that a peer broke.
pub(crate) type Violation = &'static str;

/// Names a worker, among all the workers of all hosts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub(crate) u64);

impl std::fmt::Display for WorkerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
