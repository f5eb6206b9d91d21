//! What a worker knows, in one small struct for each concern. None of them calls another.

mod acceptors;
mod byte_streams;
pub mod clock;
mod counters;
mod deferred;
mod departed;
mod env;
mod inbox;
mod keys;
mod message;
mod op;
mod peer_memory;
mod progress;
mod regions;
mod requests;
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

pub(crate) use deferred::{Deferred, Retry};
pub(crate) use departed::Departed;
pub(crate) use env::Env;
pub(crate) use inbox::Inbox;
pub(crate) use message::{Body, Message, Offered};
pub(crate) use peer_memory::PeerMemory;
pub(crate) use progress::{Progress, TICK};
pub(crate) use requests::{GRACE, Requests};
pub use waiters::{AfterUnlock, Waiters};
