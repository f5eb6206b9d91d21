//! Letting the puts and gets of several threads on one worker add up.
//!
//! A copy to or from a mapped GPU region needs nothing of its connection but the mapping. So once threads are seen to
//! share a worker, each gets a hidden worker of its own, with its own lock, requests and launches. That makes its copies
//! under a lease, which `core::state::lease` describes.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::core::{Direct, Held, Job, Lease, OpBuffer, OpId};
use super::runtime::{Locked, THREAD_SLOTS, thread_slot};
use super::worker::Worker;
use crate::memory::Description;

/// How often the posting thread has to change before the worker counts as shared.
const CHANGES: u32 = 16;
const NEVER: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct ThreadWorkers {
    /// `None` if it could not be made.
    workers: [OnceLock<Option<Worker>>; THREAD_SLOTS],
    last_slot: AtomicUsize,
    changes: AtomicU32,
}

impl ThreadWorkers {
    /// Keeps later requests on the shared worker.
    pub fn disable(&self) {
        self.changes.store(NEVER, Relaxed);
    }
}

/// Ends a lease when it is dropped. Until then it keeps the shared worker alive, as its requests would.
struct LeaseEnd(Worker, Arc<Lease>, Option<Job>);

impl Drop for LeaseEnd {
    fn drop(&mut self) {
        self.2.take().into_iter().for_each(|job| self.0.shared().lock().end_lease(&self.1, job));
    }
}

impl Worker {
    /// Notes that this thread posts, and gives its own worker if others do too.
    #[inline]
    pub(super) fn for_this_thread(&self) -> Option<&Self> {
        let (this, slot) = (self.thread_workers(), thread_slot());
        match this.changes.load(Relaxed) {
            NEVER => None,
            CHANGES.. => this.workers[slot].get_or_init(|| self.new_thread_worker(slot)).as_ref(),
            changes => {
                if this.last_slot.load(Relaxed) != slot {
                    this.last_slot.store(slot, Relaxed);
                    let _ = this.changes.compare_exchange(changes, changes + 1, Relaxed, Relaxed);
                }
                None
            }
        }
    }

    #[cold]
    fn new_thread_worker(&self, slot: usize) -> Option<Self> {
        // Without that thread, a dropped request would move only while its own worker is polled.
        let own = self.shared().info.config.progress_thread.then(|| Self::new(self.context()).ok())??;
        self.shared().add_thread_worker(slot, own.shared());
        Some(own)
    }

    /// Starts a put or get of one of our connections on a thread's `own` worker, which it leaves locked, or gives its buffer back.
    ///
    /// # Safety
    /// If it returns an op, the memory is kept as for [`OpBuffer::new`].
    #[inline(never)]
    pub(super) unsafe fn post_on<'a>(
        &self,
        own: &'a Self,
        direct: Direct,
        local: Description,
    ) -> Result<(OpId, Locked<'a>), Description> {
        if local.span.is_host() || local.span.len == 0 || local.span.event.is_some() {
            return Err(local);
        }
        let (lender, mut new) = (local.lender.clone(), None);
        // SAFETY: the caller vouches for the memory.
        let mut local = unsafe { OpBuffer::new(local) };
        let mut more = None;
        for is_last_try in [false, true] {
            let mut state = own.shared().lock();
            if lender.as_ref().is_some_and(|lender| lender.lend_to(own.shared()).is_err()) {
                break;
            }
            // A region counts only under the lease that was open when it was found.
            if let Some(((lease, region), held)) = more.take().zip(state.held_lease(direct.conn))
                && Arc::ptr_eq(&lease, &held.lease)
            {
                held.regions.insert(direct.target.region, region);
            }
            match state.post_leased(direct, local, &mut new) {
                Ok(op) => return Ok((op, state)),
                Err(unused) => local = unused,
            }
            let lease = state.held_lease(direct.conn).map(|held| held.lease.clone());
            drop(state);
            if is_last_try || lease.as_ref().is_some_and(|lease| !lease.is_open()) {
                break;
            }
            let mut state = self.shared().lock();
            let Some(region) = state.region_to_lease(direct, local.span()) else { break };
            if let Some(lease) = lease {
                more = Some((lease, region));
            } else if let Some((lease, job)) = state.begin_lease(direct.conn) {
                let (regions, _end) = (
                    [(direct.target.region, region)].into(),
                    Box::new(LeaseEnd(self.clone(), lease.clone(), Some(job))),
                );
                new = Some(Box::new(Held { lease, regions, running: 0, _end }));
            }
        }
        Err(local.into_description())
    }
}
