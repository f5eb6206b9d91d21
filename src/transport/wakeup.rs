//! A descriptor for event loops.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::signal::event_descriptor;
use super::worker::Worker;
use crate::{Result, process};

/// A descriptor for `epoll` or `poll` that becomes readable when a worker has news.
///
/// Call [`arm`](Self::arm), then test requests and probe for messages, then wait on the descriptor.
#[derive(Debug)]
pub struct Wakeup {
    worker: Worker,
    bell: Arc<Bell>,
    waker: Waker,
}

#[derive(Debug)]
struct Bell(OwnedFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Worker {
    /// A new descriptor to wait on.
    pub fn wakeup(&self) -> Result<Wakeup> {
        process::refuse_fork()?;
        // It hears only of the requests that this worker has itself.
        self.thread_workers().disable();
        let bell = Arc::new(Bell(event_descriptor()?));
        Ok(Wakeup { worker: self.clone(), waker: bell.clone().into(), bell })
    }
}

impl Wakeup {
    /// Clears the descriptor, until the next request ends, message arrives, or connection is accepted or lost.
    pub fn arm(&self) -> Result<()> {
        process::refuse_fork()?;
        let _ = rustix::io::read(&self.bell.0, &mut [0; 8]);
        self.worker.shared().lock().watch(&self.waker, true);
        Ok(())
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }
}

impl AsRawFd for Wakeup {
    fn as_raw_fd(&self) -> RawFd {
        self.bell.0.as_raw_fd()
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        if !process::is_fork() {
            self.worker.shared().lock().watch(&self.waker, false);
        }
    }
}
