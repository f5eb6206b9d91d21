//! A worker's use of UCX: its handle, and the bulk transfers, in which UCX reads or writes a buffer itself.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use super::job::Job;
use super::keys::{unwire, wire};
use crate::memory::Slot;
use crate::transport::lanes::ucx::UcxStarter;

/// How long UCX may keep memory that has to come back, before the connection is ended to get it.
const STUCK_AFTER: Duration = Duration::from_secs(2);

slotmap::new_key_type! {
    struct BulkId;
}

/// Its op counts it as a copy, so the op is not done while UCX may touch its buffer.
pub struct BulkTransfer {
    pub job: Job,
    /// `None` if UCX has the op's own buffer.
    pub slot: Option<Slot>,
    pub direction: Direction,
}

pub enum Direction {
    Out {
        len: usize,
        from_gpu: bool,
    },
    /// To `at` bytes into the receive buffer.
    In {
        at: usize,
    },
}

pub struct Ucx {
    starter: Arc<UcxStarter>,
    /// Whether UCX is polled in every round. If not, its events raise the worker's signal.
    is_active: bool,
    /// Each with the time since which its memory has been wanted back.
    transfers: SlotMap<BulkId, (BulkTransfer, Option<Instant>)>,
}

impl Ucx {
    pub fn new(starter: Arc<UcxStarter>) -> Self {
        Self { starter, is_active: false, transfers: SlotMap::with_key() }
    }

    pub fn starter(&self) -> Arc<UcxStarter> {
        self.starter.clone()
    }

    /// Has progress poll UCX, which another thread may have given work.
    pub fn activate(&mut self) {
        self.is_active = true;
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// Has UCX's next event raise the signal. False if it has to be polled instead.
    pub fn arm(&mut self) -> bool {
        let armed = self.starter.get().is_none_or(|handle| handle.arm());
        self.is_active |= !armed;
        armed
    }

    pub fn wants_tick(&self) -> bool {
        self.starter.get().is_some_and(|handle| handle.is_closing_connections())
    }

    /// Keeps a transfer until UCX has ended it, and returns the name to give UCX.
    pub fn add(&mut self, transfer: BulkTransfer) -> u64 {
        wire(self.transfers.insert((transfer, None)))
    }

    pub fn take(&mut self, name: u64) -> Option<BulkTransfer> {
        self.transfers.remove(unwire(name)).map(|(transfer, _)| transfer)
    }

    /// Polls UCX. Returns whether anything happened, and the transfers that have ended, with the reason for a failure.
    pub fn progress(&mut self) -> (bool, Vec<(u64, Option<String>)>) {
        let mut ended = Vec::new();
        let (busy, has_work) =
            self.starter.get().map(|handle| handle.progress(&mut ended)).unwrap_or_default();
        self.is_active = has_work || busy;
        (busy || !ended.is_empty(), ended)
    }

    /// Looks at the descriptors that are `ready`, and forces the end of transfers that have long been `unwanted`.
    pub fn attend(&mut self, ready: &[RawFd], is_unwanted: impl Fn(&BulkTransfer) -> bool) {
        let Some(handle) = self.starter.get() else { return };
        self.is_active |= handle.attend(ready);
        let now = Instant::now();
        for (id, (transfer, since)) in &mut self.transfers {
            if is_unwanted(transfer) && now - *since.get_or_insert(now) > STUCK_AFTER {
                handle.abandon(wire(id), "it stalled in the middle of a transfer that was given up");
            }
        }
    }
}
