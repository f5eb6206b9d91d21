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
mod followup;
mod leaving;
mod mapping;
#[cfg(any(test, fuzzing))]
mod model_test;
mod network;
mod on_stream;
mod outgoing;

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

use std::sync::Arc;

use crate::transport::context_info::ContextInfo;
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;
use state::{
    Acceptors, ByteStreams, Connections, Copies, Deferred, Env, Inbox, Progress, Regions, Requests,
    StreamOrder, Ucx, Waiters,
};

#[cfg(fuzzing)]
pub use model_test::feed_frames;
pub(super) use progress::Rest;
pub(super) use state::Origin;
pub(super) use state::{AfterUnlock, Collected, ConnId, MessageId, Op, OpId, Outcome, Role, Target};
pub use state::{Counters, Rights};
pub(super) use state::{GRACE, TICK};

pub(crate) struct State {
    env: Env,
    copies: Copies,
    requests: Requests,
    inbox: Inbox,
    deferred: Deferred,
    progress: Progress,
    conns: Connections,
    ucx: Ucx,
    acceptors: Acceptors,
    waiters: Waiters,
    regions: Regions,
    streams: ByteStreams,
    order: StreamOrder,
}

impl State {
    pub fn new(info: Arc<ContextInfo>, id: WorkerId, signal: Arc<Signal>) -> Self {
        Self {
            copies: Copies::new(&info.config),
            env: Env::new(info, id, signal),
            requests: Requests::default(),
            inbox: Inbox::default(),
            deferred: Deferred::default(),
            progress: Progress::new(),
            conns: Connections::default(),
            ucx: Ucx::default(),
            acceptors: Acceptors::default(),
            waiters: Waiters::default(),
            regions: Regions::default(),
            streams: ByteStreams::default(),
            order: StreamOrder::default(),
        }
    }
}
