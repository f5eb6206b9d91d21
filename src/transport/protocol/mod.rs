//! Frames, matching, routing and credits. Nothing here does I/O, reads a clock or calls CUDA.

mod copy_leader;
mod credit;
mod filter;
pub(crate) mod frame;
mod matching;
mod queues;
mod route;
mod unexpected;

pub(crate) use copy_leader::CopyLeader;
pub(crate) use credit::{Credits, message_cost};
pub(crate) use filter::Source;
pub use filter::TagFilter;
pub(crate) use matching::{Matcher, PostedAt};
pub(crate) use route::{Case, Reach, Route, Why};
pub(crate) use unexpected::QueuedAt;

/// The version of the frames and of the handshake.
pub(crate) const VERSION: u16 = 2;

/// The rule that a peer broke.
pub(crate) type Violation = &'static str;

/// Names a worker, among all the workers of all hosts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub(crate) u64);

impl From<WorkerId> for u64 {
    #[inline]
    fn from(id: WorkerId) -> Self {
        id.0
    }
}

impl std::fmt::Display for WorkerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
