//! A worker's state, and every step that a transfer takes. All of it runs under the worker's lock.
//!
//! A message is sent whole (`Eager`) or announced (`Offer`). Its receiver then chooses the route: it maps the send
//! buffer and pulls, has the sender push, or has it staged. Puts and gets that cannot map their region are messages to
//! and from its owner.

mod arrival;
mod clock;
mod connection;
mod copies;
mod counters;
mod departed;
mod dispatch;
mod ending;
mod keys;
mod leaving;
mod mapping;
#[cfg(any(test, fuzzing))]
mod model_test;
mod network;
mod on_stream;
mod op;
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
mod streams;
mod table;
mod unstaging;
mod waiters;
mod wanting;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use hashbrown::HashMap;
use slotmap::SlotMap;
use smallvec::SmallVec;

use arrival::Message;
pub(super) use connection::{Conn, Origin};
use copies::{Answer, Job};
pub use counters::Counters;
use departed::Departed;
use ending::AcceptQueue;
pub(super) use keys::{ConnId, MessageId, OpId};
use keys::{unwire, wire};
#[cfg(fuzzing)]
pub use model_test::feed_frames;
use network::Network;
pub(super) use op::{Collected, Op, Outcome, Role, Target};
use progress::Retry;
pub(super) use progress::{Rest, TICK};
use regions::RegionEntry;
pub use regions::Rights;
pub(super) use settle::GRACE;
use settle::Quarantine;
use streams::{ByteStream, StreamKey};
use table::Table;

use super::context_info::ContextInfo;
use super::lanes::UnixAcceptor;
use super::protocol::{Matcher, WorkerId};
use super::signal::Signal;
use crate::cuda::{Engine, StreamCopy};
use crate::cuda_ipc::Exports;
use crate::memory::Staging;

/// What has to be done once the lock is released, because it runs the user's code.
#[derive(Default)]
pub(super) struct AfterUnlock {
    pub wakers: SmallVec<[Waker; 2]>,
    /// Buffers of dropped requests.
    pub trash: Vec<Box<dyn Send>>,
}

pub(super) struct State {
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
    streams: HashMap<StreamKey, ByteStream>,
    regions: HashMap<u64, RegionEntry>,
    /// What ended connections had exported, while their peers may still have it mapped.
    lingering: Vec<Weak<Exports>>,
    unix_acceptor: Option<UnixAcceptor>,
    network: Network,
    /// By listener's token.
    accept_queues: HashMap<u64, AcceptQueue>,
    /// How many endpoints were opened to each address.
    pair_counts: HashMap<WorkerId, u64>,

    engines: Vec<Engine<Job>>,
    /// Set while their ended copies are handled. Answers then wait here.
    reaping: bool,
    answers: Vec<Answer>,
    /// Copies that were queued on a user's stream.
    on_stream: VecDeque<(StreamCopy, Job)>,
    /// Ops that wait for the work on a stream.
    marked: VecDeque<OpId>,
    retries: VecDeque<Retry>,
    quarantine: Vec<Quarantine>,
    /// When to stop waiting for the buffer of a failed op.
    overdue: VecDeque<(Instant, OpId)>,
    /// Ops that a stream waits for, with their deadlines.
    ordered: VecDeque<(Instant, OpId)>,
    next_deadline: Option<Instant>,
    /// Whether a stream may wait for one of them.
    stream_waits: bool,
    /// Set while a stream group is posted, when its stream is known to be alive.
    committing: bool,

    /// Woken by the next completion or message.
    watchers: Vec<Waker>,
    /// Ops that have a waker.
    awaited: usize,
    after_unlock: AfterUnlock,
    /// Whether the progress thread counts on being woken by the next frame.
    pub armed: bool,
    /// Whether releasing the lock has more to do than that.
    pub dirty: bool,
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
            streams: HashMap::new(),
            regions: HashMap::new(),
            lingering: Vec::new(),
            unix_acceptor: None,
            network: Network::default(),
            accept_queues: HashMap::new(),
            pair_counts: HashMap::new(),
            engines: Vec::new(),
            reaping: false,
            answers: Vec::new(),
            on_stream: VecDeque::new(),
            marked: VecDeque::new(),
            retries: VecDeque::new(),
            quarantine: Vec::new(),
            overdue: VecDeque::new(),
            ordered: VecDeque::new(),
            next_deadline: None,
            stream_waits: false,
            committing: false,
            watchers: Vec::new(),
            awaited: 0,
            after_unlock: AfterUnlock::default(),
            armed: false,
            dirty: false,
            posts: 0,
            retirements: 0,
            last_tick: clock::now(),
            shut_down: false,
        }
    }
}
