//! A collective in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use super::buffers::Buffers;
use super::operation::Operation;
use crate::transport::for_teams::deadline_after;
use crate::{Error, Failure, Result, process};

/// A collective in flight, as a [`Request`](crate::Request) is a transfer. It owns the buffers, and gives them back.
///
/// [`wait`](Self::wait) for it, [`test`](Self::test) it, or await it under any runtime.
///
/// Not cancel-safe: if it is dropped the collective goes on, as the other ranks need it to, and then drops the buffers.
#[must_use = "it tells whether the collective succeeded, and holds its buffers"]
pub struct Pending<B: Buffers> {
    operation: Result<Arc<Operation>>,
    buffers: Option<B>,
}

impl<B: Buffers> Unpin for Pending<B> {}

impl<B: Buffers> Pending<B> {
    /// If the buffers are borrowed, it must be waited for.
    pub(super) fn new(operation: Result<Arc<Operation>>, buffers: B) -> Self {
        Self { operation, buffers: Some(buffers) }
    }

    fn running(&self) -> Option<&Operation> {
        self.operation.as_deref().ok().filter(|operation| !process::is_fork() && operation.result().is_none())
    }

    fn block(&self, deadline: Option<Instant>) -> bool {
        self.running()
            .is_none_or(|operation| operation.engine.wait(deadline, || operation.result().is_some()))
    }

    fn take(&mut self) -> Result<B, Failure<B>> {
        let result =
            process::refuse_fork().and(self.operation.as_ref().map_err(Error::clone)).and_then(|operation| {
                if !operation.is_released() {
                    self.buffers.take().into_iter().for_each(|buffers| operation.keep(buffers.into_owners()));
                }
                operation.result().cloned().unwrap_or(Err(Error::Cancelled))
            });
        match (result, self.buffers.take()) {
            (Ok(()), Some(buffers)) => Ok(buffers),
            (Ok(()), None) => {
                Err(Failure::new(Error::invalid("the collective has already given its result"), None))
            }
            (Err(error), buffers) => Err(Failure::new(error, buffers)),
        }
    }

    /// Makes some progress, and says whether it has ended. If so, [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        self.running().inspect(|operation| operation.engine.progress());
        self.running().is_none()
    }

    /// As [`test`](Self::test), but waits up to `timeout`. The collective goes on if it has not ended by then.
    pub fn test_for(&mut self, timeout: Duration) -> bool {
        self.block(Some(deadline_after(timeout)))
    }

    /// Waits for the result, which the `team_timeout` bounds. After a failure the output holds anything.
    pub fn wait(mut self) -> Result<B, Failure<B>> {
        self.block(None);
        self.take()
    }
}

impl<B: Buffers> Future for Pending<B> {
    type Output = Result<B, Failure<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if let Some(operation) = self.running() {
            operation.waker.register(context.waker());
            operation.engine.hurry();
        }
        if self.running().is_none() { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<B: Buffers> Drop for Pending<B> {
    fn drop(&mut self) {
        match (&self.operation, self.buffers.take()) {
            (Ok(_), buffers) if process::is_fork() => std::mem::forget(buffers),
            (Ok(operation), Some(buffers)) => operation.keep(buffers.into_owners()),
            _ => {}
        }
    }
}

impl<B: Buffers> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("ended", &self.running().is_none()).finish_non_exhaustive()
    }
}
