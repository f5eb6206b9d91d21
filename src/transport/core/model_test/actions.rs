//! What the users of a [`World`] do at random.

use std::sync::Arc;

use super::super::{BatchRegion, Op, OpBuffer, OpId, Origin, RemotePieces, Rights, Role, State, Target};
use super::ledger::CLASSES;
use super::memory::{LONGEST, Lease, Memory, pattern};
use super::node::Node;
use super::world::{Flag, Handle, Region, Request, World};
use crate::cuda::AtomicEntry;
use crate::memory::{Layout, Lender, PART};
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::Channel;
use crate::{MemoryKind, TagFilter};

/// A region has a counter, then bytes to get, and from half way room for puts.
const REGION: usize = 256 << 10;
const COUNTER: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Intent {
    Send(usize),
    Recv,
    Claim,
    /// With the number of its claim.
    Payload(usize),
    Write {
        flow: usize,
        end: usize,
    },
    Read {
        flow: usize,
    },
    Put {
        region: usize,
        at: usize,
        notification: Option<usize>,
    },
    Get {
        region: usize,
        at: usize,
        notification: Option<usize>,
    },
    Atomic {
        region: usize,
    },
    Region,
    Flush,
    Close,
}

impl Intent {
    /// Whether it waits for something that no user is bound to do.
    pub fn may_wait(self) -> bool {
        matches!(self, Self::Recv | Self::Claim | Self::Read { .. } | Self::Region)
    }
}

impl World {
    pub fn act(&mut self) {
        let (node, choice) = (self.rng.usize(..self.nodes.len()), self.rng.u32(..100));
        let handle = self.rng.choice(&self.handles).copied();
        match (choice, handle) {
            (_, None) | (0..2, _) => self.connect(node),
            (2..4, _) if !self.incoming.is_empty() => {
                let handle = self.incoming.swap_remove(self.rng.usize(..self.incoming.len()));
                self.reply_to(handle);
            }
            (4..6, _) if self.is_running(node) => self.register(node),
            (6..22, Some(handle)) => {
                self.send(handle, if choice < 18 { Channel::Tag } else { Channel::Active })
            }
            (22..34, Some(handle)) => {
                let filter = TagFilter::masked(self.rng.u64(..CLASSES), self.rng.u64(..2) * 0xFF);
                let len = self.size().max(self.size());
                self.recv(handle.node, (choice % 2 == 0).then_some(handle), filter, len);
            }
            (34..37, Some(handle)) => self.claim(handle.node, (choice % 2 == 0).then_some(handle)),
            (37..45, Some(handle)) => self.write(handle),
            (45..53, Some(handle)) => {
                let len = self.size();
                self.read(handle, len, choice % 2 == 0);
            }
            (53..68, Some(handle)) => self.access(handle),
            (68..71, Some(handle)) => {
                let role = if choice == 68 { Role::Fence } else { Role::Flush };
                self.start(handle.node, Intent::Flush, &[], |state, _| {
                    state.post(handle.conn, Op::bare(role)).ok()
                });
            }
            (71..85, Some(handle)) if self.faults => self.disturb(handle),
            (85..93, _) => self.lose_patience(),
            _ => {}
        }
    }

    fn size(&mut self) -> usize {
        match self.rng.u32(..300) {
            0..15 => 0,
            15..105 => self.rng.usize(1..100),
            105..210 => self.rng.usize(100..17_000),
            210..299 => self.rng.usize(17_000..120_000),
            // More than a connection stages at once.
            _ => self.rng.usize(2 << 20..LONGEST),
        }
    }

    /// Posts a request on a buffer that holds `content`.
    pub fn start(
        &mut self,
        node: usize,
        intent: Intent,
        content: &[u8],
        post: impl FnOnce(&mut State, OpBuffer) -> Option<OpId>,
    ) {
        // Of these, a process can map only its own virtual memory. Managed memory cannot be exported at all.
        let kinds = [MemoryKind::CudaVmm, MemoryKind::CudaVmm, MemoryKind::Cuda, MemoryKind::CudaManaged];
        let on_gpu = self.context.gpu().is_some() && !content.is_empty();
        let kind = kinds.get(self.rng.usize(..=kinds.len())).copied().filter(|_| on_gpu);
        let lease = Lease(Memory::new(&self.context, kind, content));
        self.memories.push((node, lease.0.clone()));
        self.posted += 1;
        let (number, woken) = (self.posted, Arc::new(Flag(true.into())));
        if intent == Intent::Region {
            // As `Worker::register` waits for the work on the buffer.
            lease.0.read();
        }
        let mut memory = lease.0.describe();
        if intent != Intent::Region {
            // The same bytes, as pieces or as a region's slice.
            let (cut, choice) = (self.rng.usize(..=content.len()), self.rng.u8(..8));
            match choice {
                0 => memory = memory.select(&Layout::pieces([0..cut, cut..content.len()]).unwrap()).unwrap(),
                1 => memory.lender = Some(Lender::table(Vec::new())),
                _ => {}
            }
        }
        // SAFETY: the world keeps every memory until its end.
        let buffer = unsafe { OpBuffer::new(memory) };
        let op = self.nodes[node].call(|state| post(state, buffer));
        self.requests.extend(op.map(|op| Request { number, node, op, intent, lease, woken }));
    }

    fn connect(&mut self, node: usize) {
        let peer = self.rng.usize(..self.nodes.len());
        if !self.is_running(node)
            || !self.is_running(peer)
            || (node == peer && self.carrier != Carrier::Process)
        {
            return;
        }
        let (room, carrier, wire) =
            ([1, 4, 32, usize::MAX][self.rng.usize(..4)], self.carrier, self.wires.len());
        let (made, [ours, theirs]) = Node::wire([&self.nodes[node], &self.nodes[peer]], carrier, room);
        self.wires.push((made, [node, peer]));
        self.trace_frames();
        let [from, to] = [node, peer].map(|end| self.nodes[end].address.clone());
        let pair_index = self.nodes[node].state.next_pair_index(to.worker());
        let conn = self.nodes[peer].join(theirs, from, carrier, pair_index, Origin::Incoming);
        self.incoming.push(Handle { node: peer, peer: node, conn, wire });
        let conn = self.nodes[node].join(ours, to, carrier, pair_index, Origin::Dialled);
        self.handles.push(Handle { node, peer, conn, wire });
    }

    pub fn reply_to(&mut self, handle: Handle) {
        let path = self.nodes[handle.node].call(|state| state.add_handle(handle.conn, false));
        self.handles.extend(path.map(|_| handle));
    }

    fn send(&mut self, Handle { node, peer, conn, wire }: Handle, channel: Channel) {
        let (len, class) = (self.size(), self.rng.u64(..CLASSES));
        let line =
            (node != peer).then_some((2 * wire + usize::from(node < peer), class, channel == Channel::Tag));
        let name = self.ledger.send(self.nodes[node].address.worker(), len, line);
        let (tag, header) =
            ((name as u64) << 8 | class, pattern(name, 1, usize::from(channel == Channel::Active) * 9));
        let mut at_once = false;
        self.start(node, Intent::Send(name), pattern(name, 0, len), |state, source| {
            at_once = state.send_at_once(conn, channel, tag, header, source.bytes());
            let mut op = Op::new(Role::Send { channel, tag }, source);
            op.rare().header = header.to_vec();
            (!at_once).then(|| state.post(conn, op).ok())?
        });
        self.ledger.messages[name].succeeded = at_once;
    }

    pub fn recv(&mut self, node: usize, from: Option<Handle>, filter: TagFilter, len: usize) {
        let allocates = self.rng.u8(..6) == 0;
        self.start(node, Intent::Recv, &vec![0; if allocates { 0 } else { len }], |state, sink| {
            let op = if allocates { Op::unsized_recv(Role::Recv) } else { Op::new(Role::Recv, sink) };
            Some(state.post_recv(op, filter, from.map(|from| from.conn)))
        });
    }

    pub fn claim(&mut self, node: usize, from: Option<Handle>) {
        self.start(node, Intent::Claim, &[], |state, _| {
            Some(state.post_recv(
                Op::bare(Role::Claim(Channel::Active)),
                TagFilter::ANY,
                from.map(|from| from.conn),
            ))
        });
    }

    fn flow(&mut self, writer: usize, reader: usize, handle: Handle) -> usize {
        let key = (writer, reader, self.nodes[handle.node].state.conns[handle.conn].pair_index);
        *self.flows.entry(key).or_insert_with(|| {
            self.ledger.flows.push(Default::default());
            self.ledger.flows.len() - 1
        })
    }

    fn write(&mut self, handle: Handle) {
        let (name, len) = (self.flow(handle.node, handle.peer, handle), self.size());
        let flow = &mut self.ledger.flows[name];
        // Paired connections feed one stream, in no order between them.
        if *flow.wire.get_or_insert(handle.wire) != handle.wire
            || flow.posted + len > LONGEST
            || handle.node == handle.peer
        {
            return;
        }
        let (content, role) =
            (pattern(name, flow.posted, len), Role::Send { channel: Channel::Stream, tag: 0 });
        flow.posted += len;
        let intent = Intent::Write { flow: name, end: flow.posted };
        self.start(handle.node, intent, content, |state, source| {
            state.post(handle.conn, Op::new(role, source)).ok()
        });
    }

    pub fn read(&mut self, handle: Handle, len: usize, exact: bool) {
        let intent = Intent::Read { flow: self.flow(handle.peer, handle.node, handle) };
        self.start(handle.node, intent, &vec![0; len], |state, sink| {
            Some(state.post_read(handle.conn, sink, exact))
        });
    }

    fn register(&mut self, node: usize) {
        let content = [&[0; COUNTER][..], pattern(self.regions.len(), COUNTER, REGION - COUNTER)].concat();
        let (id, mut on_gpu) = (self.regions.len() as u64 + 1, false);
        self.start(node, Intent::Region, &content, |state, sink| {
            on_gpu = !sink.span().is_host();
            Some(state.register(id, sink, Rights::READ_WRITE))
        });
        let memory = self.memories.last().unwrap().1.clone();
        self.regions.push(Region { node, id, memory, on_gpu, next_put: REGION / 2, registered: true });
    }

    pub fn deregister(&mut self, index: usize) {
        let Region { node, id, registered, .. } = &mut self.regions[index];
        if std::mem::take(registered) && !self.dead.contains(node) {
            self.nodes[*node].call(|state| state.deregister(*id));
        }
    }

    fn access(&mut self, Handle { node, peer, conn, .. }: Handle) {
        let theirs: Vec<_> = (0..self.regions.len()).filter(|&at| self.regions[at].node == peer).collect();
        let Some(region) = self.rng.choice(theirs) else { return };
        let (len, Region { id, on_gpu, next_put, .. }) = (self.size() % 30_000, &mut self.regions[region]);
        let target = |at: usize| Target { region: *id, at: at as u64, on_gpu: *on_gpu };
        // A batch whose two regions are both this one.
        let (regions, cut) =
            (self.rng.bool().then_some([BatchRegion { id: *id, entry: 0 }; 2]), self.rng.usize(..=len));
        let pieces = move |at: usize| {
            let list = [[at, cut], [PART + at + cut, len - cut]].map(|piece| piece.map(|word| word as u64));
            Some(RemotePieces {
                layout: Layout::listed(list.into(), 2).unwrap(),
                regions: Some(regions?.into()),
            })
        };
        let notify = |op: Op, name: Option<usize>| match name {
            Some(name) => op.with_notification((name as u64) << 8, pattern(name, 0, 20)).unwrap(),
            None => op,
        };
        match self.rng.u8(..5) {
            choice @ 0..2 if *next_put + len <= REGION => {
                let at = std::mem::replace(next_put, *next_put + len);
                let notification =
                    (choice == 0).then(|| self.ledger.send(self.nodes[node].address.worker(), 20, None));
                let role = Role::Put(target(at));
                self.start(
                    node,
                    Intent::Put { region, at, notification },
                    pattern(at, 0, len),
                    |state, source| {
                        state
                            .post(conn, notify(Op::new(role, source).with_pieces(pieces(at)), notification))
                            .ok()
                    },
                );
            }
            choice @ 0..4 => {
                let at = self.rng.usize(COUNTER..REGION / 2 - len);
                let role = Role::Get(target(at));
                let notification =
                    (choice == 2).then(|| self.ledger.send(self.nodes[node].address.worker(), 20, None));
                self.start(node, Intent::Get { region, at, notification }, &vec![0; len], |state, sink| {
                    state.post(conn, notify(Op::new(role, sink).with_pieces(pieces(at)), notification)).ok()
                });
            }
            _ => {
                let (mut op, operation) = (Op::bare(Role::Atomic(target(0))), AtomicEntry::ADD);
                op.rare().atomic =
                    Some(AtomicEntry { address: 0, value: 1, compare: 0, operation, bytes: 8 });
                self.start(node, Intent::Atomic { region }, &[], |state, _| state.post(conn, op).ok());
            }
        }
    }
}
