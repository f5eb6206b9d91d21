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
use std::time::Instant;

use hashbrown::HashMap;
use slotmap::SlotMap;

use crate::cuda::{Engine, StreamCopy};
use crate::cuda_ipc::Exports;
use crate::memory::Staging;
use crate::transport::context_info::ContextInfo;
use crate::transport::protocol::{Matcher, WorkerId};
use crate::transport::signal::Signal;
use arrival::Message;
use copies::{Answer, Job};
use departed::Departed;
use network::Network;
use progress::Retry;
use settle::Quarantine;
use state::{Acceptors, ByteStreams, Regions, StreamOrder, Table, Waiters, clock};

pub(super) use connection::{Conn, Origin};
#[cfg(fuzzing)]
pub use model_test::feed_frames;
pub(super) use progress::{Rest, TICK};
pub(super) use settle::GRACE;
pub(super) use state::{AfterUnlock, Collected, ConnId, MessageId, Op, OpId, Outcome, Role, Target};
pub use state::{Counters, Rights};

pub(crate) struct State {
    info: Arc<ContextInfo>,
    id: WorkerId,
    signal: Arc<Signal>,
    staging: Arc<Staging>,

    ops: Table<OpId, Op>,
    conns: SlotMap<ConnId, Conn>,
    messages: Table<MessageId, Message>,
    /// The connections that have not ended.
    live: Vec<ConnId>,
    /// Those that were written to since their peer was last woken.
    uncommitted: Vec<ConnId>,
    /// Those whose peer has no credit, and has been told which receives wait.
    full: Vec<ConnId>,
    /// The frame that is being handled.
    frame: Vec<u8>,

    tags: Matcher<OpId, MessageId>,
    active: Matcher<OpId, MessageId>,
    /// Counts tagged and active messages.
    arrivals: u64,
    departed: Departed,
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
    retries: VecDeque<Retry>,
    quarantine: Vec<Quarantine>,
    /// When to stop waiting for the buffer of a failed op.
    overdue: VecDeque<(Instant, OpId)>,

    acceptors: Acceptors,
    waiters: Waiters,
    regions: Regions,
    streams: ByteStreams,
    order: StreamOrder,
    posts: u32,
    retirements: u64,
    last_tick: Instant,
    shut_down: bool,
}

impl State {
    pub fn new(info: Arc<ContextInfo>, id: WorkerId, signal: Arc<Signal>) -> Self {
        Self {
            info,
            id,
            signal,
            staging: Staging::shared(),
            ops: Table::default(),
            conns: SlotMap::with_key(),
            messages: Table::default(),
            live: Vec::new(),
            uncommitted: Vec::new(),
            full: Vec::new(),
            frame: Vec::new(),
            tags: Matcher::default(),
            active: Matcher::default(),
            arrivals: 0,
            departed: Departed::default(),
            lingering: Vec::new(),
            network: Network::default(),
            pair_counts: HashMap::new(),
            engines: Vec::new(),
            reaping: false,
            answers: Vec::new(),
            on_stream: VecDeque::new(),
            retries: VecDeque::new(),
            quarantine: Vec::new(),
            overdue: VecDeque::new(),
            acceptors: Acceptors::default(),
            waiters: Waiters::default(),
            regions: Regions::default(),
            streams: ByteStreams::default(),
            order: StreamOrder::default(),
            posts: 0,
            retirements: 0,
            last_tick: clock::now(),
            shut_down: false,
        }
    }
}
