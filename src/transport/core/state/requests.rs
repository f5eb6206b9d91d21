//! A worker's ops, and the reasons for which one that has ended cannot give its buffer back yet.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::clock;
use super::job::{Job, Step};
use super::keys::{ConnId, OpId, unwire, wire};
use super::op::Op;
use super::op_buffer::OpBuffer;
use super::outcome::{Collected, Outcome};
use super::phase::Phase;
use super::role::Role;
use super::table::Table;
use super::tokens::{CopyToken, Hold};
use crate::cuda::is_mps_client;
use crate::memory::{Description, Plain, Span};
use crate::transport::lanes::RevocationEpoch;

/// How long a failed request waits for its buffer. A killed process takes up to 76 ms to let go of an H200, and a
/// failure must be reported within 100 ms.
pub const GRACE: Duration = Duration::from_millis(80);

/// Under MPS a client's work belongs to the server, and may go on after the client has exited. A peer has only copies
/// queued, which wait for nothing, and in this time a GPU copies all its memory many times over.
const MPS_DRAIN_TIME: Duration = Duration::from_secs(5);

/// An op whose buffer was revoked from a peer that may still be copying it.
struct Quarantine {
    hold: Hold,
    epoch: RevocationEpoch,
    revocation: u64,
    /// Under MPS: when the peer was first seen to have exited.
    exited_at: Option<Instant>,
}

impl Quarantine {
    fn is_over(&mut self, on_gpu: bool) -> bool {
        let is_safe = self.epoch.is_safe(self.revocation);
        if !is_safe || !on_gpu || self.epoch.has_left(self.revocation) || !is_mps_client() {
            return is_safe;
        }
        clock::now() >= *self.exited_at.get_or_insert_with(clock::now) + MPS_DRAIN_TIME
    }
}

#[derive(Default)]
pub struct Requests {
    ops: Table<OpId, Op>,
    quarantine: Vec<Quarantine>,
    /// Failed ops that are still held, with the time at which their requests stop waiting for the buffer.
    overdue: VecDeque<(Instant, OpId)>,
    /// What some ops give besides their outcome: a new vector, or a peer event. It outlasts an op that is collected.
    outputs: HashMap<OpId, Box<dyn Any + Send>>,
    /// The ops that each scope has lent memory to, by the address of its lender. Some may be gone.
    loans: HashMap<usize, Vec<OpId>>,
}

impl Requests {
    #[inline(always)]
    pub fn insert(&mut self, op: Op) -> OpId {
        let has_lender = op.lender().is_some();
        let id = self.ops.insert_with(|| op);
        if has_lender {
            self.note_loan(id);
        }
        id
    }

    #[inline(never)]
    fn note_loan(&mut self, id: OpId) {
        let Some(scope) = self.ops[id].lender().filter(|lender| !lender.is_shared()) else { return };
        let ops = self.loans.entry(Arc::as_ptr(scope).addr()).or_default();
        if ops.len() == ops.capacity() {
            ops.retain(|&op| self.ops.get(op).is_some());
            ops.reserve(ops.len());
        }
        ops.push(id);
    }

    /// The ops that this scope has lent memory to. Some may be gone.
    pub fn loans_of<G>(&self, scope: &Arc<G>) -> &[OpId] {
        self.loans.get(&Arc::as_ptr(scope).addr()).map_or(&[], |ops| ops)
    }

    pub fn forget_loans<G>(&mut self, scope: &Arc<G>) {
        self.loans.remove(&Arc::as_ptr(scope).addr());
    }

    /// As [`insert`](Self::insert), but builds the op in its slot, which is quicker than moving it there.
    #[inline(always)]
    pub fn create(&mut self, role: Role, buffer: OpBuffer) -> OpId {
        let Description { span, owned, lender, freed_on } = buffer.0;
        let id = self.ops.insert_with(
            #[inline(always)]
            || Op::of(role, span, owned),
        );
        if lender.is_some() {
            self.ops[id].rare().lender = lender;
            self.note_loan(id);
        }
        if freed_on.is_some() {
            self.ops[id].freed_on = freed_on;
        }
        id
    }

    /// As [`create`](Self::create), for plain memory that its request owns.
    ///
    /// # Safety
    /// As for [`OpBuffer::new`].
    #[inline(always)]
    pub unsafe fn create_plain(&mut self, role: Role, memory: Plain) -> OpId {
        self.ops.insert_with(
            // SAFETY: the buffer exists until the op is done, and the op's span has no allocation from then on.
            #[inline(always)]
            || Op::of(role, unsafe { memory.span() }, true),
        )
    }

    /// The same for an op that has no memory.
    #[inline(always)]
    pub fn create_bare(&mut self, role: Role) -> OpId {
        self.ops.insert_with(
            #[inline(always)]
            || Op::of(role, Span::EMPTY, true),
        )
    }

    pub fn remove(&mut self, id: OpId) {
        self.ops.remove(id);
    }

    #[inline(always)]
    pub fn get(&self, id: OpId) -> Option<&Op> {
        self.ops.get(id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: OpId) -> Option<&mut Op> {
        self.ops.get_mut(id)
    }

    /// The op, unless it has ended or is gone.
    #[inline(always)]
    pub fn running(&self, id: OpId) -> Option<&Op> {
        self.ops.get(id).filter(|op| !op.has_ended())
    }

    #[inline(always)]
    pub fn is_running(&self, id: OpId) -> bool {
        self.running(id).is_some()
    }

    /// The running op that a frame from `conn` names by this number. A peer cannot name another connection's ops.
    #[inline]
    pub fn named(&self, conn: ConnId, number: u64) -> Option<OpId> {
        let id = unwire(number);
        self.running(id).filter(|op| op.conn == conn).map(|_| id)
    }

    /// It looks at every op, so it is not for the path of a message.
    pub fn select(&self, wanted: impl Fn(&Op) -> bool) -> Vec<OpId> {
        self.ops.iter().filter(|(_, op)| wanted(op)).map(|(id, _)| id).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Op> {
        self.ops.values()
    }

    /// Whether one of these ops may still touch its buffer.
    pub fn any_in_use(&self, which: impl Fn(&Op) -> bool) -> bool {
        self.iter().any(|op| op.phase() != Phase::Done && which(op))
    }

    /// The result of a request's op, once there is one. The op is then gone, unless it is still held.
    #[inline]
    pub fn collect(&mut self, id: OpId) -> Option<Collected> {
        let op = &mut self.ops[id];
        match op.phase() {
            Phase::Done => {
                let collected = op.error.take().map_or(Collected::Done(op.outcome), Collected::Failed);
                self.ops.remove(id);
                Some(collected)
            }
            _ if op.overdue => op.error.clone().map(Collected::Held),
            _ => None,
        }
    }

    /// As [`collect`](Self::collect), but leaves an op that has failed. It says whether the op succeeded.
    #[inline(always)]
    pub fn collect_success(&mut self, id: OpId, outcome: &mut Outcome) -> Option<bool> {
        let op = &self.ops[id];
        if op.phase() != Phase::Done || op.error.is_some() {
            return (op.phase() == Phase::Done || op.overdue).then_some(false);
        }
        *outcome = op.outcome;
        self.ops.remove_quickly(id, Op::owns_nothing);
        Some(true)
    }

    /// Whether [`collect`](Self::collect) would give a result.
    pub fn has_result(&self, id: OpId) -> bool {
        self.ops[id].phase() == Phase::Done || self.ops[id].overdue
    }

    /// Keeps an output for an op, whose outcome's `value` then names it.
    pub fn set_output(&mut self, id: OpId, output: impl Any + Send) {
        self.ops[id].outcome.value = wire(id);
        self.outputs.insert(id, Box::new(output));
    }

    pub fn take_output<T: Any>(&mut self, id: OpId) -> Option<T> {
        let output = (!self.outputs.is_empty()).then(|| self.outputs.remove(&id))??;
        output.downcast().ok().map(|output| *output)
    }

    /// Keeps an op from being done until [`release`](Self::release).
    pub fn hold(&mut self, id: OpId) -> Hold {
        self.ops[id].holds += 1;
        Hold(id)
    }

    /// Returns the op, which may now be ready to complete.
    pub fn release(&mut self, Hold(id): Hold) -> OpId {
        self.ops[id].holds -= 1;
        id
    }

    /// Every copy starts here, whether a GPU, the CPU or UCX does it. The op is not done until [`end_copy`](Self::end_copy).
    #[inline(always)]
    pub fn count_copy(&mut self, id: OpId) -> CopyToken {
        self.ops[id].copies += 1;
        CopyToken(id)
    }

    /// The same, with the copy's job.
    #[inline(always)]
    pub fn begin_copy(&mut self, id: OpId, step: Step) -> Job {
        Job { token: self.count_copy(id), conn: self.ops[id].conn, step, access: None, mapping: None }
    }

    #[inline(always)]
    pub fn end_copy(&mut self, CopyToken(id): CopyToken) -> &mut Op {
        let op = &mut self.ops[id];
        op.copies -= 1;
        op
    }

    /// Holds an op until the peer can no longer touch what this revocation took back.
    pub fn quarantine(&mut self, id: OpId, epoch: RevocationEpoch, revocation: u64) {
        let mut held = Quarantine { hold: self.hold(id), epoch, revocation, exited_at: None };
        if held.is_over(!self.ops[id].span.is_host()) {
            self.release(held.hold);
        } else {
            self.quarantine.push(held);
        }
    }

    /// The ended connections whose pins still hold this op.
    pub fn pinned_by(&self, id: OpId) -> impl Iterator<Item = &RevocationEpoch> {
        let is_pin =
            move |held: &&Quarantine| held.hold.op() == id && held.revocation == RevocationEpoch::PINS;
        self.quarantine.iter().filter(is_pin).map(|held| &held.epoch)
    }

    /// Ends the quarantines that are over, and returns their holds.
    pub fn end_quarantines(&mut self) -> Vec<Hold> {
        let over =
            self.quarantine.extract_if(.., |held| held.is_over(!self.ops[held.hold.op()].span.is_host()));
        over.map(|held| held.hold).collect()
    }

    pub fn quarantined(&self) -> usize {
        self.quarantine.len()
    }

    /// Gives a failed op [`GRACE`] to be done. After that, its request fails without its buffer.
    pub fn start_grace(&mut self, op: OpId) {
        self.overdue.push_back((clock::now() + GRACE, op));
    }

    /// The next op whose grace has run out. Its waiter must be woken.
    pub fn next_overdue(&mut self) -> Option<&mut Op> {
        loop {
            let &(due, id) = self.overdue.front()?;
            let is_held = self.ops.get(id).is_some_and(|op| op.phase() == Phase::Ended);
            if is_held && clock::now() < due {
                return None;
            }
            self.overdue.pop_front();
            if is_held {
                self.ops[id].overdue = true;
                return Some(&mut self.ops[id]);
            }
        }
    }

    /// Whether an op waits for a peer's epoch or for the clock, neither of which raises the worker's signal.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.quarantine.len() + self.overdue.len() > 0
    }

    #[cfg(any(test, fuzzing))]
    pub fn sizes(&self) -> [(&'static str, usize); 4] {
        [
            ("ops", self.iter().count()),
            ("quarantine", self.quarantine.len()),
            ("overdue", self.overdue.len()),
            ("outputs", self.outputs.len()),
        ]
    }
}

impl Index<OpId> for Requests {
    type Output = Op;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Op {
        &self.ops[id]
    }
}

impl IndexMut<OpId> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Op {
        &mut self.ops[id]
    }
}
