//! A few workers in virtual time: who runs when, and how it all ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hashbrown::HashMap;

use super::super::state::clock;
use super::super::transfer::byte_stream::StreamReader;
use super::super::{ConnId, OpId};
use super::actions::Intent;
use super::ledger::Ledger;
use super::memory::{Lease, Memory};
use super::node::Node;
use super::trace::Trace;
use crate::transport::lanes::mock::Wire;
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::Channel;
use crate::{Context, TagFilter, process};

const STEPS: usize = 250;
/// Rounds of progress after which workers that still poll count as hung.
const PATIENCE: usize = 20_000;

/// An endpoint.
#[derive(Clone, Copy)]
pub(super) struct Handle {
    pub node: usize,
    pub peer: usize,
    pub conn: ConnId,
    pub wire: usize,
}

pub(super) struct Request {
    pub number: usize,
    pub node: usize,
    pub op: OpId,
    pub intent: Intent,
    pub lease: Lease,
    pub woken: Arc<Flag>,
}

#[derive(Default)]
pub(super) struct Flag(pub AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub(super) struct Region {
    pub node: usize,
    pub id: u64,
    pub memory: Arc<Memory>,
    pub on_gpu: bool,
    /// Each put has bytes of its own, from here on.
    pub next_put: usize,
    pub registered: bool,
}

pub(super) struct World {
    pub rng: Rng,
    pub context: Context,
    pub carrier: Carrier,
    /// Without faults there are still delays and full links, and no request may fail.
    pub faults: bool,
    pub nodes: Vec<Node>,
    /// Workers that were killed or dropped.
    pub dead: Vec<usize>,
    pub dropped: Vec<usize>,
    pub wires: Vec<(Arc<Wire>, [usize; 2])>,
    pub handles: Vec<Handle>,
    /// Connections with no endpoint, of which `reply_to` could make one.
    pub incoming: Vec<Handle>,
    pub regions: Vec<Region>,
    pub requests: Vec<Request>,
    /// The buffers of killed workers.
    pub remains: Vec<Lease>,
    pub posted: usize,
    pub memories: Vec<(usize, Arc<Memory>)>,
    /// By writer, reader and channel.
    pub flows: HashMap<(usize, usize, u64), usize>,
    pub ledger: Ledger,
    pub trace: Trace,
}

impl World {
    pub fn new(seed: u64, gpu: bool) -> Self {
        clock::VIRTUAL.set(Some(Instant::now()));
        let mut rng = Rng::with_seed(seed);
        let carrier = [Carrier::Socket, Carrier::Process, Carrier::Socket, Carrier::Network][rng.usize(..4)];
        let settings = Context::builder()
            .receive_window([64 << 10, 1 << 20][rng.usize(..2)])
            .eager_limit([0, 8 << 10, 16 << 10][rng.usize(..3)])
            .import_cache([1, 1024][rng.usize(..2)])
            .host_staging([0, 32 << 20][rng.usize(..2)]);
        let context = if gpu { settings.open(0) } else { settings.host() }.unwrap();
        let identity = |n: u64| match carrier {
            Carrier::Process => process::id(),
            // On either side of ours, which decides who copies.
            _ if n == 0 => process::serial(),
            _ => !process::serial(),
        };
        let nodes = (0..rng.u64(2..=3))
            .map(|n| {
                let mut node = Node::new(&context, identity(n));
                node.has_slow_tasks = seed >> n & 1 == 1;
                node
            })
            .collect();
        let (dead, dropped, wires, handles, incoming, regions, requests, memories, flows, ledger) =
            Default::default();
        let (faults, posted) = (rng.u8(..4) > 0, 0);
        Self {
            rng,
            context,
            carrier,
            faults,
            nodes,
            dead,
            dropped,
            wires,
            handles,
            incoming,
            regions,
            requests,
            remains: Vec::new(),
            posted,
            memories,
            flows,
            ledger,
            trace: Trace::new(seed),
        }
    }

    pub fn run(mut self) {
        // A worker with no share of the time is one that was stopped.
        let mut shares = Vec::new();
        for step in 0..STEPS {
            if step % 40 == 0 {
                shares = self.nodes.iter().map(|_| [0, 1, 4, 4][self.rng.usize(..4)]).collect();
            }
            self.act();
            for (node, &share) in shares.iter().enumerate() {
                if self.rng.u8(..8) < share && !self.dead.contains(&node) {
                    self.nodes[node].visit();
                }
            }
            for (wire, _) in &self.wires {
                wire.carry(self.rng.usize(..2), self.rng.usize(..4));
            }
            self.trace_frames();
            pass(Duration::from_millis(self.rng.u64(..5)));
            // A result that is not looked at can still be dropped.
            if self.rng.bool() {
                self.collect();
            }
        }
        self.take_everything();
        let stuck: Vec<_> =
            self.requests.iter().map(|request| request.intent).filter(|intent| !intent.may_wait()).collect();
        assert!(stuck.is_empty(), "{stuck:?} never ended; {}", self.ops());
        self.ledger.audit(!self.faults);
        self.let_go();
    }

    pub fn is_running(&self, node: usize) -> bool {
        !self.dead.contains(&node) && !self.dropped.contains(&node)
    }

    pub fn trace_frames(&mut self) {
        self.wires.iter().enumerate().for_each(|(number, (wire, _))| self.trace.frames(number, wire));
    }

    fn ops(&self) -> String {
        let ops =
            |node: &Node| Vec::from_iter(node.state.requests.iter().map(|op| (op.role, op.phase(), op.conn)));
        format!("the ops of each worker are {:?}", Vec::from_iter(self.nodes.iter().map(ops)))
    }

    /// Lets time pass until every worker sleeps. Only what would wake a real one wakes it.
    fn run_until_quiet(&mut self) {
        for round in 0..PATIENCE {
            let carry = |(wire, _): &(Arc<Wire>, _)| wire.carry(0, usize::MAX) | wire.carry(1, usize::MAX);
            let mut busy = self.wires.iter().fold(false, |busy, wire| busy | carry(wire));
            for node in (0..self.nodes.len()).filter(|node| !self.dead.contains(node)) {
                busy |= self.nodes[node].visit();
            }
            self.trace_frames();
            if !(busy | self.collect()) {
                return;
            }
            if self.context.gpu().is_some() && round > 100 {
                // The simulated GPU works in real time.
                std::thread::sleep(Duration::from_micros(500));
            }
            pass(Duration::from_micros(10));
        }
        panic!("the workers never rest: {}", self.ops());
    }

    /// Receives and reads all that is sent, so that no sender has a reason to wait.
    fn take_everything(&mut self) {
        while let Some(handle) = self.incoming.pop() {
            self.reply_to(handle);
        }
        // One that never fills would keep its bytes from the audit.
        self.run_until_quiet();
        while let Some(index) =
            self.requests.iter().position(|request| matches!(request.intent, Intent::Read { .. }))
        {
            self.drop_request(index);
        }
        loop {
            self.run_until_quiet();
            let posted = self.posted;
            for node in 0..self.nodes.len() {
                while self.is_running(node)
                    && let Some(message) = self.nodes[node].state.probe(TagFilter::ANY, None)
                {
                    self.recv(node, None, TagFilter::ANY, message.len);
                }
                while self.is_running(node)
                    && self.nodes[node]
                        .state
                        .inbox
                        .matcher_mut(Channel::Active)
                        .message_for(TagFilter::ANY, None)
                        .is_some()
                {
                    self.claim(node, None);
                }
            }
            for handle in self.handles.clone() {
                let state = &self.nodes[handle.node].state;
                if state
                    .streams
                    .has_unread((state.conns[handle.conn].peer, state.conns[handle.conn].pair_index))
                {
                    self.read(handle, 1 << 20, false);
                }
            }
            if posted == self.posted {
                return;
            }
        }
    }

    /// The users drop all that they have but their workers, which must then be as new.
    fn let_go(mut self) {
        self.faults = true;
        (0..self.regions.len()).for_each(|region| self.deregister(region));
        while !self.requests.is_empty() {
            self.drop_request(0);
        }
        while let Some(Handle { node, conn, .. }) = self.handles.pop() {
            self.nodes[node].call(|state| state.drop_handle(conn));
        }
        self.run_until_quiet();
        let waiting = self.ops();
        for (index, node) in self.nodes.iter_mut().enumerate().filter(|(index, _)| !self.dead.contains(index))
        {
            // What a peer wrote is kept for an endpoint that may yet be opened to it.
            let state = &node.state;
            let unread: Vec<_> = state.streams.keys().filter(|&key| state.streams.has_unread(key)).collect();
            node.call(|state| unread.into_iter().for_each(|key| StreamReader::of(state).forget(key)));
            if self.dropped.contains(&index) {
                assert!(node.state.is_finished(), "a dropped worker lingers");
            } else {
                assert_eq!(node.leftovers(), [], "worker {index}; {waiting}");
            }
        }
        let in_time = Instant::now() + Duration::from_secs(30);
        for (_, memory) in self.memories.iter().filter(|(node, _)| !self.dead.contains(node)) {
            // The reclaim thread drops GPU buffers.
            while !memory.is_handed_back() {
                assert!(self.context.gpu().is_some() && Instant::now() < in_time, "a buffer was never freed");
                std::thread::yield_now();
            }
            assert!(memory.is_untouched_since(), "a buffer was written after it was handed back");
        }
    }
}

fn pass(time: Duration) {
    clock::VIRTUAL.set(Some(clock::now() + time));
}
