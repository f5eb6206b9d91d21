//! A busy worker, and a peer that sends it any frames at all.

use std::sync::{Arc, LazyLock};

use super::super::{Collected, ConnId, Op, OpBuffer, OpId, Origin, Rights, Role, State, Target, cancel};
use super::node::Node;
use crate::cuda::AtomicEntry;
use crate::memory::{Description, RecvBuffer, Staging};
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::Channel;
use crate::{Context, Error, TagFilter};

/// The id of the worker's region, which the peer is taken to know.
const REGION: u64 = 1;
const SMALL: usize = 64;
/// Above the eager limit.
const LARGE: usize = 9000;
/// Around each buffer.
const FENCE: [u8; 64] = [0xA5; 64];

/// The staging pool outlasts each run, as making it takes longer than one.
static SHARED: LazyLock<(Context, Arc<Staging>)> =
    LazyLock::new(|| (Context::host().unwrap(), Staging::shared()));

struct Victim {
    node: Node,
    conn: ConnId,
    requests: Vec<OpId>,
    buffers: Vec<Vec<u8>>,
}

impl Victim {
    fn buffer(&mut self, len: usize) -> OpBuffer {
        let mut bytes = [&FENCE[..], &vec![0; len], &FENCE].concat();
        let span = bytes.sink().unwrap().span.slice(FENCE.len() as u64, len).unwrap();
        self.buffers.push(bytes);
        // SAFETY: the buffers are dropped after the worker.
        unsafe { OpBuffer::new(Description::owned(span)) }
    }

    /// Does one of the things that a user can.
    fn act(&mut self, choice: u8) {
        let buffer = self.buffer(if choice & 16 == 0 { SMALL } else { LARGE });
        let (conn, target) = (self.conn, Target { region: REGION, at: 0, on_gpu: false });
        let earlier = self.requests.get(usize::from(choice >> 4)).copied();
        let start = |state: &mut State| match choice % 16 {
            0 => state.post(conn, Op::new(Role::Send { channel: Channel::Tag, tag: 0 }, buffer)).ok(),
            1 => state.post(conn, Op::new(Role::Send { channel: Channel::Stream, tag: 0 }, buffer)).ok(),
            2 => state.post(conn, Op::new(Role::Put(target), buffer)).ok(),
            3 => state.post(conn, Op::new(Role::Get(target), buffer)).ok(),
            4 => {
                let mut op = Op::bare(Role::Atomic(target));
                op.rare().atomic =
                    Some(AtomicEntry { address: 0, value: 1, compare: 0, operation: 0, bytes: 8 });
                state.post(conn, op).ok()
            }
            5 => state.post(conn, Op::bare(Role::Flush)).ok(),
            6 => Some(state.post_recv(Op::new(Role::Recv, buffer), TagFilter::ANY, Some(conn))),
            7 => Some(state.post_recv(Op::new(Role::Recv, buffer), TagFilter::ANY, None)),
            8 => Some(state.post_recv(Op::bare(Role::Claim(Channel::Active)), TagFilter::ANY, None)),
            9 | 10 => Some(state.post_read(conn, buffer, choice % 16 == 9)),
            11 => state.post_close(conn).ok().flatten(),
            12 => {
                state.deregister(REGION);
                None
            }
            13 => {
                state.time_out(earlier?);
                None
            }
            _ => {
                cancel::give_up(state, earlier?, Error::Timeout);
                None
            }
        };
        self.requests.extend(self.node.call(start));
    }

    /// Ends the connection and every request, takes every message, and looks for what is left.
    fn finish(mut self) {
        self.node.call(|state| state.abort(self.conn));
        self.node.call(|state| state.deregister(REGION));
        while self.node.state.probe(TagFilter::ANY, None).is_some() {
            // An offer that is left would be of any size, but they all end with their connection.
            let buffer = self.buffer(32 << 10);
            let op =
                self.node.call(|state| state.post_recv(Op::new(Role::Recv, buffer), TagFilter::ANY, None));
            assert!(matches!(self.node.state.collect(op), Some(Collected::Done(_))));
        }
        while self.node.state.inbox.matcher_mut(Channel::Active).message_for(TagFilter::ANY, None).is_some() {
            self.act(8);
        }
        self.node.call(|state| {
            for op in self.requests {
                state.cancel(op);
                if let Collected::Done(outcome) = state.collect(op).expect("every request has ended") {
                    state.unclaim(outcome.message);
                }
            }
            state.drop_handle(self.conn);
        });
        assert!((0..100).any(|_| !self.node.visit()), "it never rests");
        assert_eq!(self.node.leftovers(), []);
        assert!(self.buffers.iter().all(|bytes| bytes.starts_with(&FENCE) && bytes.ends_with(&FENCE)));
    }
}

/// Plays `script` to a worker that has every kind of request in flight, and returns why the connection ended.
///
/// Its first byte chooses the link. Then a byte below 128 is the length of the frame that follows, 128 pads the next
/// frame to the size of the large buffers, and any other is a user's call.
pub fn feed_frames(script: &[u8]) -> Option<Error> {
    let (&setting, mut script) = script.split_first()?;
    let (mut node, peer) = (Node::new(&SHARED.0, 1), Node::new(&SHARED.0, 2));
    let carrier = if setting & 1 == 0 { Carrier::Socket } else { Carrier::Network };
    let (wire, [ours, mut theirs]) =
        Node::wire([&node, &peer], carrier, if setting & 2 == 0 { 1000 } else { 9 });
    let pair_index = node.state.next_pair_index(peer.address.worker());
    let conn = node.join(ours, peer.address, carrier, pair_index, Origin::Dialled);
    let mut victim = Victim { node, conn, requests: Vec::new(), buffers: Vec::new() };
    [16, 17, 2, 18, 3, 19, 4, 22, 8, 25].into_iter().for_each(|choice| victim.act(choice));
    let (buffer, state) = (victim.buffer(LARGE), &mut victim.node.state);
    let op = state.register(REGION, buffer, if setting & 4 == 0 { Rights::READ_WRITE } else { Rights::READ });
    victim.requests.push(op);

    let mut padding = 0;
    while let Some((&step, rest)) = script.split_first() {
        let (frame, rest) = rest.split_at(if step < 128 { rest.len().min(step.into()) } else { 0 });
        match step {
            ..128 => _ = theirs.send(&[frame, &vec![0; std::mem::take(&mut padding)]]),
            128 => padding = LARGE,
            choice => victim.act(choice - 129),
        }
        theirs.commit();
        wire.carry(0, usize::MAX);
        victim.node.visit();
        script = rest;
    }
    let error = victim.node.state.conn_error(conn);
    victim.finish();
    error
}
