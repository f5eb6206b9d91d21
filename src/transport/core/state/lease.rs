//! Leases, under which a thread's own worker puts and gets on a connection of the worker that threads share.
//!
//! To that connection a lease is one long access: fences and closes wait for it, and the peer's regions stay valid while it
//! lasts. It ends as soon as none of its copies runs. It takes no new ones once an op waits in the connection's backlog, or
//! the peer has revoked anything.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;

use super::counters::Counters;
use super::keys::ConnId;
use super::op::Op;
use super::rights::Rights;
use super::role::Role;
use crate::Error;
use crate::cuda::Device;
use crate::memory::Span;
use crate::transport::lanes::RevocationEpoch;
use crate::transport::protocol::Reach;

/// What both workers see of a lease. It has its cache lines to itself.
#[repr(align(128))]
pub struct Lease {
    epoch: RevocationEpoch,
    /// The revocations that were known when it began.
    seen: u64,
    is_recalled: AtomicBool,
    /// Why its connection has ended.
    error: OnceLock<Error>,
    /// Whether the request of one of its accesses was dropped.
    has_orphan: AtomicBool,
    /// The count and the bytes of its puts, and of its gets. Only its holder writes them.
    moved: [[AtomicU64; 2]; 2],
}

impl Lease {
    pub fn new(epoch: RevocationEpoch, seen: u64) -> Self {
        let (is_recalled, error, has_orphan, moved) = Default::default();
        Self { epoch, seen, is_recalled, error, has_orphan, moved }
    }

    /// Recalls it, and has its accesses fail.
    pub fn fail(&self, error: Error) {
        self.recall();
        self.error.get_or_init(|| error);
    }

    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.error.get()
    }

    pub fn note_orphan(&self) {
        self.has_orphan.store(true, Ordering::Release);
    }

    pub fn has_orphan(&self) -> bool {
        self.has_orphan.load(Ordering::Acquire)
    }

    pub fn recall(&self) {
        self.is_recalled.store(true, Ordering::Release);
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        !self.is_recalled.load(Ordering::Acquire) && self.epoch.is_at(self.seen)
    }

    pub fn counters(&self) -> Counters {
        let [[sent, bytes_sent], [received, bytes_received]] =
            self.moved.each_ref().map(|words| words.each_ref().map(|word| word.load(Ordering::Relaxed)));
        let zero_copy_bytes = bytes_sent + bytes_received;
        Counters { sent, bytes_sent, received, bytes_received, zero_copy_bytes, ..Counters::default() }
    }
}

/// A peer's region, as one of our GPUs has it mapped.
pub struct LeasedRegion {
    pub whole: Span,
    pub ours: &'static Device,
    pub reach: Reach,
    pub rights: Rights,
}

/// A lease, at the worker that holds it.
pub struct Held {
    pub lease: Arc<Lease>,
    pub regions: HashMap<u64, LeasedRegion>,
    pub running: usize,
    /// Dropping it ends the lease, and locks the worker that gave it.
    pub _end: Box<dyn Send>,
}

/// The leases that a worker holds, by the other worker's connection.
#[derive(Default)]
pub struct Leased(HashMap<ConnId, Box<Held>>);

impl Leased {
    #[inline]
    pub fn get(&mut self, conn: ConnId) -> Option<&mut Held> {
        self.0.get_mut(&conn).map(|held| &mut **held)
    }

    /// The lease under which this op runs, if it does.
    #[inline]
    pub fn of(&self, op: &Op) -> Option<&Lease> {
        self.0.get(&op.outcome.conn).map(|held| &*held.lease)
    }

    /// Whether the connection of one has ended.
    #[inline]
    pub fn has_failed(&self) -> bool {
        !self.0.is_empty() && self.0.values().any(|held| held.lease.error().is_some())
    }

    /// There must be none for this connection.
    pub fn insert(&mut self, conn: ConnId, held: Box<Held>) {
        self.0.insert(conn, held);
    }

    /// Counts a copy that has ended, with what it has `moved`. If it was the last, the lease must be dropped unlocked.
    #[inline]
    pub fn end_copy(&mut self, conn: ConnId, moved: Option<(Role, usize)>) -> Option<Box<Held>> {
        let held = self.get(conn)?;
        if let Some((role, len)) = moved {
            for (word, more) in
                held.lease.moved[usize::from(matches!(role, Role::Get(_)))].iter().zip([1, len])
            {
                word.store(word.load(Ordering::Relaxed) + more as u64, Ordering::Relaxed);
            }
        }
        held.running -= 1;
        if held.running == 0 { self.0.remove(&conn) } else { None }
    }
}
