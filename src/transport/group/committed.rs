//! The results of a stream group, and the buffers that it was given.

use std::any::Any;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use parking_lot::Mutex;

use crate::transport::core::OpId;
use crate::transport::message::Received;
use crate::transport::request::{Failure, RecvRequest, Request};
use crate::transport::worker::Worker;
use crate::{Error, Result};

/// The buffer that a transfer was given, if any, with the transfer's place in its group. The mutex only makes it `Sync`.
#[derive(Debug, Default)]
pub(super) struct Kept(Option<(usize, Mutex<Box<dyn Any + Send>>)>);

impl Kept {
    pub fn new(place: usize, buffer: impl Any + Send) -> Self {
        Self(Some((place, Mutex::new(Box::new(buffer)))))
    }
}

/// The transfers of a committed [`StreamGroup`](crate::StreamGroup). It is a future, and gives what its receives got, in
/// their order.
///
/// Not cancel-safe: if it is dropped the transfers go on, receives included, and a failure is only logged.
#[derive(Debug, Default)]
#[must_use = "only this tells whether the stream's later work saw valid data"]
pub struct Committed {
    /// The last first, and whether each is a receive.
    requests: Vec<(RecvRequest<Kept>, bool)>,
    received: Vec<Received>,
    buffers: Vec<(usize, Mutex<Box<dyn Any + Send>>)>,
    error: Option<Error>,
}

impl Committed {
    pub(super) fn add(&mut self, worker: &Worker, op: OpId, kept: Kept, is_recv: bool) {
        self.requests.push((Request::running(worker, op, kept, Received::with), is_recv));
    }

    /// Follows the last [`add`](Self::add).
    pub(super) fn in_order(mut self) -> Self {
        self.requests.reverse();
        self
    }

    /// Records the result of the next request, which has ended.
    fn record(&mut self, result: Result<(Kept, Received), Failure<Kept>>) {
        let is_recv = self.requests.pop().is_some_and(|(_, is_recv)| is_recv);
        let kept = match result {
            Ok((kept, received)) => {
                self.received.extend(is_recv.then_some(received));
                Some(kept)
            }
            Err(failure) => {
                self.error.get_or_insert_with(|| failure.error().clone());
                failure.into_buffer()
            }
        };
        self.buffers.extend(kept.and_then(|kept| kept.0));
    }

    fn finish(&mut self) {
        while let Some((request, _)) = self.requests.last_mut() {
            let result = request.wait_in_place();
            self.record(result);
        }
    }

    fn result(&mut self) -> Result<Vec<Received>> {
        self.error.take().map_or(Ok(std::mem::take(&mut self.received)), Err)
    }

    /// Makes some progress, and says whether every transfer has ended.
    pub fn test(&mut self) -> bool {
        self.requests.iter_mut().rev().all(|(request, _)| request.test())
    }

    /// Waits until every transfer has ended, which the group's timeout bounds. It fails with the first error.
    pub fn wait(mut self) -> Result<Vec<Received>> {
        self.finish();
        self.result()
    }

    /// Waits until every transfer has ended, and gives back the next buffer of type `B` that the group was given, in the
    /// order of its transfers. [`wait`](Self::wait) still has to tell whether they succeeded.
    ///
    /// A buffer that a peer could still touch is left out, as by [`Failure::into_buffer`].
    pub fn take_buffer<B: Any>(&mut self) -> Option<B> {
        self.finish();
        self.buffers.sort_by_key(|&(place, _)| place);
        let index = self.buffers.iter_mut().position(|(_, buffer)| buffer.get_mut().is::<B>())?;
        self.buffers.remove(index).1.into_inner().downcast().ok().map(|buffer| *buffer)
    }

    /// Cancels the transfers, as [`Request::cancel`] does, which releases the stream.
    pub fn cancel(&mut self) {
        self.requests.iter_mut().for_each(|(request, _)| request.cancel());
    }
}

impl Future for Committed {
    type Output = Result<Vec<Received>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        while let Some((request, _)) = self.requests.last_mut() {
            let result = ready!(Pin::new(request).poll(context));
            self.record(result);
        }
        Poll::Ready(self.result())
    }
}
