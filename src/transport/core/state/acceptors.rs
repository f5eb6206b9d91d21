//! Where other processes connect to a worker, and the connections that wait for `Listener::accept`.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::Duration;

use hashbrown::HashMap;

use super::keys::{ConnId, OpId};
use crate::Result;
use crate::transport::config::Config;
use crate::transport::lanes::ucx::{Call, ControlSocket};
use crate::transport::lanes::{Hello, Lane, Link, UnixAcceptor};
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;

/// Connections that one listener holds for `accept`. Further callers are turned away.
pub const MAX_UNACCEPTED: usize = 4096;

/// One listener's connections that wait for an `accept`, and its `accept` requests that wait for a connection.
#[derive(Default)]
struct AcceptQueue {
    arrived: VecDeque<ConnId>,
    waiting: VecDeque<OpId>,
}

#[derive(Default)]
pub struct Acceptors {
    unix: Option<UnixAcceptor>,
    /// By the listener's token.
    queues: HashMap<u64, AcceptQueue>,
}

impl Acceptors {
    /// Lets processes of this user and host connect, unless the settings leave them no lane.
    pub fn listen(&mut self, worker: WorkerId, config: &Config, signal: &Signal) -> Result<()> {
        let has_shm = config.lanes.has_socket();
        if self.unix.is_none() && (has_shm || config.lanes.has(Lane::Ucx)) {
            let directory = config.socket_dir.as_deref().filter(|_| has_shm);
            self.unix = Some(UnixAcceptor::open(worker, directory, signal)?);
        }
        Ok(())
    }

    pub fn stop_listening(&mut self) {
        self.unix = None;
    }

    /// Whether a caller may be waiting, given the descriptors that are `ready`.
    pub fn is_due(&self, ready: &[RawFd]) -> bool {
        self.unix.as_ref().is_some_and(|unix| unix.is_due(ready))
    }

    pub fn wants_tick(&self) -> bool {
        self.unix.as_ref().is_some_and(UnixAcceptor::wants_tick)
    }

    /// Accepts callers, and returns those that have brought a shared-memory ring.
    pub fn take_links(&mut self, signal: &Signal, patience: Duration) -> Vec<(Hello, Box<dyn Link>)> {
        self.unix.as_mut().map(|unix| unix.admit(signal, patience)).unwrap_or_default()
    }

    /// The accepted callers that ask for the ucx lane instead.
    pub fn take_ucx_calls(&mut self) -> Vec<(ControlSocket, Call)> {
        self.unix.as_mut().map(UnixAcceptor::take_calls).unwrap_or_default()
    }

    pub fn open_queue(&mut self, token: u64) {
        self.queues.insert(token, AcceptQueue::default());
    }

    /// Returns the requests and the connections that were still waiting.
    pub fn close_queue(&mut self, token: u64) -> (VecDeque<OpId>, VecDeque<ConnId>) {
        let AcceptQueue { arrived, waiting } = self.queues.remove(&token).unwrap_or_default();
        (waiting, arrived)
    }

    /// Whether the listener can take another connection, or `None` if there is no such listener.
    pub fn has_room(&self, token: u64) -> Option<bool> {
        self.queues.get(&token).map(|queue| queue.arrived.len() < MAX_UNACCEPTED)
    }

    pub fn is_unaccepted(&self, conn: ConnId) -> bool {
        self.queues.values().any(|queue| queue.arrived.contains(&conn))
    }

    pub fn add_connection(&mut self, token: u64, conn: ConnId) {
        self.queues.get_mut(&token).into_iter().for_each(|queue| queue.arrived.push_back(conn));
    }

    /// Puts a connection first in line again. False if the listener is gone.
    pub fn return_connection(&mut self, token: u64, conn: ConnId) -> bool {
        self.queues.get_mut(&token).map(|queue| queue.arrived.push_front(conn)).is_some()
    }

    /// Queues an `accept`, and forgets those that have ended.
    pub fn add_request(&mut self, token: u64, op: OpId, is_running: impl Fn(OpId) -> bool) {
        if let Some(queue) = self.queues.get_mut(&token) {
            queue.waiting.retain(|&earlier| is_running(earlier));
            queue.waiting.push_back(op);
        }
    }

    /// Takes the oldest `accept` and the oldest connection, if both exist.
    pub fn next_match(&mut self, token: u64, is_running: impl Fn(OpId) -> bool) -> Option<(OpId, ConnId)> {
        let queue = self.queues.get_mut(&token).filter(|queue| !queue.arrived.is_empty())?;
        let op = std::iter::from_fn(|| queue.waiting.pop_front()).find(|&op| is_running(op))?;
        Some((op, queue.arrived.pop_front()?))
    }
}
