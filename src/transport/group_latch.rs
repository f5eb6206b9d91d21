//! Makes a user's stream wait until a group of transfers has ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Result;
use crate::cuda::{Stream, StreamRelease, StreamWait};

/// Progress fails late transfers at their deadline. The watchdog steps in this much later, if progress is stuck.
const WATCHDOG_DELAY: Duration = Duration::from_secs(1);

/// Counts the transfers of a stream group that have not ended. The last one releases the stream.
pub(crate) struct GroupLatch {
    pub stream: Stream,
    pub deadline: Instant,
    holds: AtomicUsize,
    /// Dropping it releases the stream.
    wait: Mutex<Option<StreamWait>>,
    expired: AtomicBool,
}

impl GroupLatch {
    pub fn new(stream: Stream, deadline: Instant) -> Arc<Self> {
        let (holds, wait, expired) = Default::default();
        Arc::new(Self { stream, deadline, holds, wait, expired })
    }

    pub fn hold(self: &Arc<Self>) -> Arc<LatchHold> {
        self.holds.fetch_add(1, Ordering::SeqCst);
        Arc::new(LatchHold { latch: self.clone(), released: AtomicBool::new(false) })
    }

    /// Whether any hold is still out.
    pub fn is_held(&self) -> bool {
        self.holds.load(Ordering::SeqCst) > 0
    }

    /// Makes the stream wait for the holds that are still out, and says whether there were any.
    pub fn queue_wait(self: &Arc<Self>, on_expiry: impl FnOnce() + Send + 'static) -> Result<bool> {
        if !self.is_held() {
            return Ok(false);
        }
        let latch = self.clone();
        let expire = move || {
            latch.expired.store(true, Ordering::SeqCst);
            on_expiry();
        };
        *self.wait.lock() = Some(StreamWait::queue(self.stream, self.deadline + WATCHDOG_DELAY, expire)?);
        if !self.is_held() {
            self.wait.lock().take();
        }
        Ok(true)
    }

    /// Whether the watchdog has let the stream go on. The group's memory must not be touched after that.
    pub fn has_expired(&self) -> bool {
        self.expired.load(Ordering::SeqCst)
    }
}

/// One transfer's hold on a latch.
pub(crate) struct LatchHold {
    pub latch: Arc<GroupLatch>,
    released: AtomicBool,
}

impl LatchHold {
    /// What releases the stream, if the stream waits for this transfer alone.
    pub fn release_write(&self) -> Option<Arc<StreamRelease>> {
        let wait = self.latch.wait.lock();
        // The count is read first: if this hold is still out afterwards, it is the one that was counted.
        let alone = self.latch.holds.load(Ordering::SeqCst) == 1 && !self.released.load(Ordering::SeqCst);
        wait.as_ref().filter(|_| alone).map(StreamWait::release_write)
    }

    pub fn release(&self) {
        if !self.released.swap(true, Ordering::SeqCst) && self.latch.holds.fetch_sub(1, Ordering::SeqCst) == 1
        {
            self.latch.wait.lock().take();
        }
    }
}

impl Drop for LatchHold {
    fn drop(&mut self) {
        self.release();
    }
}
