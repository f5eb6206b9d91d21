//! What a worker knows, in one small struct for each concern. None of them calls another.

mod acceptors;
mod byte_streams;
pub mod clock;
mod counters;
mod keys;
mod op;
mod regions;
mod rights;
mod stream_order;
mod table;
mod waiters;

pub use acceptors::{Acceptors, MAX_UNACCEPTED};
pub use byte_streams::{ByteStreams, Remains, StreamKey};
pub use counters::Counters;
pub(crate) use keys::{ConnId, MessageId, OpId, unwire, wire};
pub(crate) use op::{Collected, Op, Outcome, Phase, Role, Target};
pub use regions::Regions;
pub use rights::Rights;
pub use stream_order::StreamOrder;
pub use table::Table;
pub use waiters::{AfterUnlock, Waiters};
