//! The table of a worker's connections, and writing frames to them.

use std::ops::{Index, IndexMut};
use std::sync::{Arc, Weak};

use hashbrown::{HashMap, HashSet};
use slotmap::SlotMap;
use zerocopy::IntoBytes;

use super::turns::Turns;
use crate::Error;
use crate::cuda::reclaim;
use crate::cuda_ipc::Exports;
use crate::topology::Protocol;
use crate::transport::core::state::connection::{Conn, Origin};
use crate::transport::core::state::keys::ConnId;
use crate::transport::protocol::frame::{Channel, Eager, Finish, Head};
use crate::transport::protocol::{WorkerId, message_cost};

/// A `Finish` or `Pushed` frame that waits for the end of its batch, ready to be copied to the link.
#[derive(Default)]
struct Answer {
    conn: ConnId,
    len: usize,
    bytes: [u8; 1 + size_of::<Finish>()],
}

#[derive(Default)]
pub struct Connections {
    pub(super) conns: SlotMap<ConnId, Conn>,
    /// Those that have not ended.
    pub(super) live: Vec<ConnId>,
    turns: Turns,
    /// Those that were written to since their peer was last woken.
    uncommitted: Vec<ConnId>,
    /// Those whose peer has no credit, and has a list of the receives that wait.
    pub(super) with_want_list: Vec<ConnId>,
    /// How many connections were made to each address.
    pub(super) pair_counts: HashMap<WorkerId, u64>,
    /// The pair indices that were given out, and whose connections are still being made.
    pub(super) dialling: HashSet<(WorkerId, u64)>,
    /// What ended connections had exported, while their peers may still have it mapped.
    pub(super) lingering: Vec<Weak<Exports>>,
    /// Set while a batch of finished copies is handled. Their answers then wait in `answers`.
    is_batching: bool,
    answers: Vec<Answer>,
}

impl Connections {
    pub fn insert(&mut self, conn: Conn) -> ConnId {
        if conn.origin == Origin::Dialled {
            self.dialling.remove(&conn.stream_key());
        }
        let id = self.conns.insert(conn);
        self.live.push(id);
        id
    }

    /// Stops all traffic on a connection. What it had exported stays allocated until the peer has unmapped it.
    pub fn end(&mut self, id: ConnId, error: Error) {
        self.live.retain(|&live| live != id);
        self.withdraw_wants(id);
        let conn = &mut self.conns[id];
        conn.end(error);
        let exports = Arc::new(std::mem::take(conn.exporter.exports()));
        if let Some(epoch) =
            conn.epoch().filter(|epoch| exports.has_gpu_memory() && epoch.is_mapped()).cloned()
        {
            self.lingering.retain(|exports| exports.strong_count() > 0);
            self.lingering.push(Arc::downgrade(&exports));
            reclaim::defer_until(move || !epoch.is_mapped(), move || drop(exports));
        }
    }

    /// Forgets a connection that has ended. The paired one, if there is one, takes over its counters.
    pub fn remove(&mut self, id: ConnId) {
        if let (Some(paired), Some(conn)) = (self.paired(id), self.conns.remove(id)) {
            let paired = &mut self.conns[paired];
            paired.counters = paired.counters.plus(&conn.all_counters());
            paired.fallback = paired.fallback.take().or(conn.fallback);
        }
    }

    #[inline(always)]
    pub fn get(&self, id: ConnId) -> Option<&Conn> {
        self.conns.get(id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: ConnId) -> Option<&mut Conn> {
        self.conns.get_mut(id)
    }

    /// All of them, ended or not.
    pub fn iter(&self) -> impl Iterator<Item = &Conn> {
        self.conns.values()
    }

    /// Those that have not ended, the oldest first.
    #[inline(always)]
    pub fn live(&self) -> &[ConnId] {
        &self.live
    }

    pub fn for_each_live(&mut self, mut visit: impl FnMut(&mut Conn)) {
        self.live.iter().for_each(|&id| visit(&mut self.conns[id]));
    }

    #[cfg(any(test, fuzzing))]
    pub fn sizes(&self) -> [(&'static str, usize); 3] {
        [("conns", self.conns.len()), ("live", self.live.len()), ("want lists", self.with_want_list.len())]
    }
}

/// Polling, if there are many.
impl Connections {
    #[inline(always)]
    pub fn are_many(&self) -> bool {
        self.live.len() > Turns::FEW
    }

    /// Notes that a connection has read or written frames, or has work.
    #[inline(always)]
    pub fn note_active(&mut self, id: ConnId) {
        if self.are_many() {
            self.turns.note_active(id);
        }
    }

    /// Some may be null, or have ended.
    pub fn active(&self) -> impl Iterator<Item = ConnId> + use<> {
        self.turns.active()
    }

    pub fn next_in_turn(&mut self) -> Option<ConnId> {
        self.turns.next(&self.live)
    }
}

/// Frames.
impl Connections {
    #[inline]
    pub fn send(&mut self, conn: ConnId, head: impl Head) {
        self.send_with(conn, head, &[], &[]);
    }

    #[inline]
    pub fn send_with(&mut self, id: ConnId, head: impl Head, first: &[u8], second: &[u8]) {
        self.send_parts(id, &[head.wire().as_bytes(), first, second]);
    }

    #[inline(always)]
    fn send_parts(&mut self, id: ConnId, parts: &[&[u8]]) {
        if let Some(conn) = self.conns.get_mut(id) {
            conn.link.send(parts);
            self.wrote(id);
        }
    }

    /// Sends a whole message in one frame and counts it, unless the link is full. The caller has checked for credit.
    #[inline(always)]
    pub fn send_eager(&mut self, id: ConnId, channel: Channel, tag: u64, header: &[u8], data: &[u8]) -> bool {
        let (conn, head) =
            (&mut self.conns[id], Eager { channel: channel as u8, header: header.len() as u16, tag });
        let sent = conn.link.try_send(&[head.wire().as_bytes(), header, data]);
        if sent {
            conn.credits.spend(message_cost(header.len() + data.len()));
            conn.counters.count_sent(data.len(), Protocol::Eager);
            conn.messages += 1;
            self.wrote(id);
        }
        sent
    }

    /// Notes that frames were written. [`commit`](Self::commit) then wakes the peer once for all of them.
    #[inline]
    pub fn wrote(&mut self, id: ConnId) {
        if self.conns[id].link.mark_written() {
            self.uncommitted.push(id);
        }
    }

    /// Wakes the peers that sleep and have been written to.
    #[inline]
    pub fn commit(&mut self) {
        if !self.uncommitted.is_empty() {
            self.wake_peers();
        }
    }

    #[inline(never)]
    fn wake_peers(&mut self) {
        while let Some(id) = self.uncommitted.pop() {
            self.conns.get_mut(id).into_iter().for_each(|conn| conn.link.commit());
            self.note_active(id);
        }
    }

    /// Tells the peer that its data has moved, now or at the end of the batch.
    #[inline(always)]
    pub fn acknowledge(&mut self, conn: ConnId, head: impl Head) {
        if !self.is_batching {
            return self.send(conn, head);
        }
        let (index, frame) = (self.answers.len(), head.wire());
        self.answers.push(Answer { conn, len: size_of_val(&frame), ..Answer::default() });
        self.answers[index].bytes[..size_of_val(&frame)].copy_from_slice(frame.as_bytes());
    }

    /// Holds back acknowledgements until [`end_batch`](Self::end_batch), which sends them in one burst. Otherwise the
    /// atomic instructions between two of them would each wait for the last frame to reach the peer's core.
    #[inline]
    pub fn begin_batch(&mut self) {
        self.is_batching = true;
    }

    #[inline]
    pub fn end_batch(&mut self) {
        self.is_batching = false;
        let mut answers = std::mem::take(&mut self.answers);
        answers
            .iter()
            .for_each(|answer| self.send_parts(answer.conn, &[&answer.bytes[..answer.len], &[], &[]]));
        answers.clear();
        self.answers = answers;
    }
}

impl Index<ConnId> for Connections {
    type Output = Conn;

    #[inline(always)]
    fn index(&self, id: ConnId) -> &Conn {
        &self.conns[id]
    }
}

impl IndexMut<ConnId> for Connections {
    #[inline(always)]
    fn index_mut(&mut self, id: ConnId) -> &mut Conn {
        &mut self.conns[id]
    }
}
