//! A worker's state, and every step that a transfer takes. All of it runs under the worker's lock.
//!
//! A message is sent whole (`Eager`) or announced (`Offer`). Its receiver then chooses the route: it maps the send
//! buffer and pulls, has the sender push, or has it staged. Puts and gets that cannot map their region are messages to
//! and from its owner.

mod arrival;
mod connection;
mod copies;
mod departed;
mod dispatch;
mod ending;
mod leaving;
mod mapping;
#[cfg(any(test, fuzzing))]
mod model_test;
mod network;
mod on_stream;
mod outgoing;
mod pairing;
mod posting;
mod progress;
mod receive;
mod regions;
mod remote;
mod returning;
mod settle;
mod staged;
mod stalled;
mod state;
mod streams;
mod unstaging;
mod waiters;
mod wanting;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use slotmap::SlotMap;

use crate::cuda::{Engine, StreamCopy};
use crate::cuda_ipc::Exports;
use crate::transport::context_info::ContextInfo;
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;
use copies::{Answer, Job};
use network::Network;
use state::{
    Acceptors, ByteStreams, Deferred, Env, Inbox, Progress, Regions, Requests, StreamOrder, Waiters,
};

pub(super) use connection::{Conn, Origin};
#[cfg(fuzzing)]
pub use model_test::feed_frames;
pub(super) use progress::Rest;
pub(super) use state::{AfterUnlock, Collected, ConnId, MessageId, Op, OpId, Outcome, Role, Target};
pub use state::{Counters, Rights};
pub(super) use state::{GRACE, TICK};

pub(crate) struct State {
    conns: SlotMap<ConnId, Conn>,
    /// The connections that have not ended.
    live: Vec<ConnId>,
    /// Those that were written to since their peer was last woken.
    uncommitted: Vec<ConnId>,
    /// Those whose peer has no credit, and has been told which receives wait.
    full: Vec<ConnId>,

    /// What ended connections had exported, while their peers may still have it mapped.
    lingering: Vec<Weak<Exports>>,
    network: Network,
    /// How many endpoints were opened to each address.
    pair_counts: HashMap<WorkerId, u64>,

    engines: Vec<Engine<Job>>,
    /// Set while their ended copies are handled. Answers then wait here.
    reaping: bool,
    answers: Vec<Answer>,
    /// Copies that were queued on a user's stream.
    on_stream: VecDeque<(StreamCopy, Job)>,

    env: Env,
    requests: Requests,
    inbox: Inbox,
    deferred: Deferred,
    progress: Progress,
    acceptors: Acceptors,
    waiters: Waiters,
    regions: Regions,
    streams: ByteStreams,
    order: StreamOrder,
}

impl State {
    pub fn new(info: Arc<ContextInfo>, id: WorkerId, signal: Arc<Signal>) -> Self {
        Self {
            conns: SlotMap::with_key(),
            live: Vec::new(),
            uncommitted: Vec::new(),
            full: Vec::new(),
            lingering: Vec::new(),
            network: Network::default(),
            pair_counts: HashMap::new(),
            engines: Vec::new(),
            reaping: false,
            answers: Vec::new(),
            on_stream: VecDeque::new(),
            env: Env::new(info, id, signal),
            requests: Requests::default(),
            inbox: Inbox::default(),
            deferred: Deferred::default(),
            progress: Progress::new(),
            acceptors: Acceptors::default(),
            waiters: Waiters::default(),
            regions: Regions::default(),
            streams: ByteStreams::default(),
            order: StreamOrder::default(),
        }
    }
}
