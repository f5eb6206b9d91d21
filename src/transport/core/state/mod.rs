//! What a worker knows, in one small struct for each concern. None of them calls another.

mod acceptors;
mod blocking;
mod byte_streams;
pub mod clock;
mod connection;
mod connections;
mod copies;
mod copy_plan;
mod counters;
mod deferred;
mod departed;
mod env;
mod inbox;
mod job;
mod keys;
mod lease;
mod message;
mod op;
mod op_buffer;
mod outcome;
mod peer_events;
mod peer_memory;
mod phase;
mod progress;
mod regions;
mod remote_pieces;
mod requests;
mod rights;
mod role;
mod stream_order;
mod table;
mod tokens;
mod ucx;
mod waiters;

use std::sync::Arc;

pub use acceptors::{Acceptors, MAX_UNACCEPTED};
pub use blocking::{Blocking, Finished, Task, TaskResult};
pub use byte_streams::{ByteStreams, Remains, StreamKey};
pub use connection::{
    Attachment, Chunk, Conn, DEPTH, LARGEST_BULK, Layouts, MAX_PINS, MAX_WANTS, MappedRegion, Origin, Pair,
    Part, PinNews, TestCopy, Way, device_of,
};
pub use connections::Connections;
pub use copies::Copies;
pub use copy_plan::{CopyPlan, apply_atomic};
pub use counters::Counters;
pub use deferred::{Deferred, Followup, Retry};
pub use departed::Departed;
pub use env::Env;
pub use inbox::Inbox;
pub use job::{Job, Step};
pub(crate) use keys::{ConnId, MessageId, OpId, unwire, wire};
pub use lease::{Held, Lease, Leased, LeasedRegion};
pub use message::{Body, Message, Offered};
pub(crate) use op::Op;
pub(crate) use op_buffer::OpBuffer;
pub(crate) use outcome::{Collected, Outcome, SmallMessage};
pub use peer_events::{PeerEvent, PeerEvents};
pub use peer_memory::PeerMemory;
pub use phase::{Phase, Transition};
pub use progress::{Progress, TICK};
pub use regions::Regions;
pub(crate) use remote_pieces::{BatchRegion, RemotePieces};
pub use requests::{GRACE, Requests};
pub use rights::Rights;
pub(crate) use role::{Role, Target};
pub use stream_order::StreamOrder;
pub use tokens::{CopyToken, Hold};
pub use ucx::{BulkTransfer, Direction, Ucx};
pub use waiters::{AfterUnlock, Waiters};

use crate::transport::context_info::ContextInfo;
use crate::transport::lanes::ucx::UcxStarter;
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;

/// All that the worker's lock protects.
pub(crate) struct State {
    pub(super) env: Env,
    pub(super) requests: Requests,
    pub(super) conns: Connections,
    pub(super) inbox: Inbox,
    pub(super) streams: ByteStreams,
    pub(super) regions: Regions,
    pub(super) leased: Leased,
    pub(super) copies: Copies,
    pub(super) blocking: Blocking,
    pub(super) ucx: Ucx,
    pub(super) order: StreamOrder,
    pub(super) acceptors: Acceptors,
    pub(super) peer_events: PeerEvents,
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
            leased: Leased::default(),
            blocking: Blocking::default(),
            order: StreamOrder::default(),
            acceptors: Acceptors::default(),
            peer_events: PeerEvents::default(),
            waiters: Waiters::default(),
            deferred: Deferred::default(),
        }
    }
}
