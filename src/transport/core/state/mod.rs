//! What a worker knows, in one small struct for each concern. None of them calls another.

mod acceptors;
mod blocking;
mod byte_streams;
pub mod clock;
mod connection;
mod connections;
mod copies;
mod counters;
mod deferred;
mod departed;
mod env;
mod inbox;
mod job;
mod keys;
mod message;
mod op;
mod peer_memory;
mod phase;
mod plan;
mod progress;
mod regions;
mod requests;
mod rights;
mod stream_order;
mod table;
mod tokens;
mod ucx;
mod waiters;

use std::sync::Arc;

use crate::transport::context_info::ContextInfo;
use crate::transport::lanes::ucx::UcxStarter;
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;

pub use acceptors::{Acceptors, MAX_UNACCEPTED};
pub use byte_streams::{ByteStreams, Remains, StreamKey};
pub use counters::Counters;
pub(crate) use keys::{ConnId, MessageId, OpId, wire};
pub(crate) use op::{Collected, Op, OpBuffer, Outcome, Role, Target};
pub use regions::Regions;
pub use rights::Rights;
pub use stream_order::StreamOrder;

pub(crate) use connection::{
    Attachment, Chunk, Conn, DEPTH, LARGEST_BULK, MAX_WANTS, MappedRegion, Origin, Pair, Part, TestCopy, Way,
    device_of,
};
pub(crate) use connections::Connections;
pub(crate) use copies::Copies;
pub(crate) use deferred::{Deferred, Followup, Retry};
pub(crate) use departed::Departed;
pub(crate) use env::Env;
pub(crate) use inbox::Inbox;
pub(crate) use job::{Job, Step};
pub(crate) use message::{Body, Message, Offered};
pub(crate) use peer_memory::PeerMemory;
pub(crate) use plan::Plan;
pub(crate) use progress::{Progress, TICK};
pub(crate) use requests::{GRACE, Requests};
pub(crate) use ucx::{BulkTransfer, Direction, Ucx};
pub use waiters::{AfterUnlock, Waiters};

/// All that the worker's lock protects.
pub(crate) struct State {
    pub(super) env: Env,
    pub(super) requests: Requests,
    pub(super) conns: Connections,
    pub(super) inbox: Inbox,
    pub(super) streams: ByteStreams,
    pub(super) regions: Regions,
    pub(super) copies: Copies,
    pub(super) blocking: Blocking,
    pub(super) ucx: Ucx,
    pub(super) order: StreamOrder,
    pub(super) acceptors: Acceptors,
    pub(super) waiters: Waiters,
    pub(super) deferred: Deferred,
    pub(super) progress: Progress,
}

impl State {
    pub fn new(info: Arc<ContextInfo>, id: WorkerId, signal: Arc<Signal>) -> Self {
        Self {
            copies: Copies::new(&info.config),
            ucx: Ucx::new(UcxStarter::new(info.clone(), signal.clone())),
            env: Env::new(info, id, signal),
            progress: Progress::new(),
            requests: Requests::default(),
            conns: Connections::default(),
            inbox: Inbox::default(),
            streams: ByteStreams::default(),
            regions: Regions::default(),
            blocking: Blocking::default(),
            order: StreamOrder::default(),
            acceptors: Acceptors::default(),
            waiters: Waiters::default(),
            deferred: Deferred::default(),
        }
    }
}
pub(crate) use blocking::{Blocking, Finished, Task};
pub(crate) use phase::{Phase, Transition};
pub(crate) use tokens::Hold;
