//! Listing what a plan is to do, and checking that.

use std::sync::Arc;
use std::time::Duration;

use super::Plan;
use super::board::MAX_ITEMS;
use super::matching::{Action, Item};
use super::memory::Borrowed;
use crate::memory::{Description, Kept, RecvBuffer, RegionHold, SendBuffer, Span};
use crate::{At, Endpoint, Error, RemoteKey, Result, Rights, Worker, process};

/// A message's mailbox takes three times its length.
const LONGEST_MESSAGE: usize = 1 << 30;
/// The kernel counts the words of a chunk in 32 bits.
const LONGEST_ACCESS: usize = 64 << 30;

/// The transfers and windows of a [`Plan`].
///
/// Each buffer is a [`RegionSlice`](crate::RegionSlice) on the worker's GPU, or a [`Layout`](crate::Layout) over one. The
/// region needs no rights, and may be any memory that the GPU's kernels reach. All endpoints must be of the plan's worker.
#[must_use = "nothing is matched until the plan is built"]
pub struct PlanBuilder {
    worker: Worker,
    borrowed: Arc<Borrowed>,
    items: Result<Vec<Item>>,
    timeout: Option<Duration>,
}

impl PlanBuilder {
    pub(super) fn new(worker: &Worker) -> Self {
        let items = process::refuse_fork().map(|()| Vec::new());
        Self { worker: worker.clone(), borrowed: Arc::default(), items, timeout: None }
    }

    fn borrow(&self, Description { span, lender, .. }: Description, longest: usize) -> Result<Kept> {
        let device = self.worker.context().device()?;
        Error::check_limit("bytes in a plan's transfer", span.len, longest)?;
        if span.len > 0 {
            let lender = lender.filter(|lender| lender.is_shared()).ok_or_else(|| {
                Error::invalid("a plan's buffer must be a slice of a region; see Worker::register")
            })?;
            if span.device != Some(device) || !span.is_mapped_on(device) {
                return Err(Error::invalid(format!(
                    "a plan's buffer must be memory of its worker's GPU, which is GPU {}, in the primary context",
                    device.ordinal
                )));
            } else if span.event.is_some() {
                return Err(Error::invalid(
                    "a plan follows the stream that it is started on; leave out `After`",
                ));
            }
            lender.lend_to(&self.borrowed)?;
        }
        let span = if span.len > 0 { span } else { Span::EMPTY };
        // SAFETY: the lender gives `borrowed` the region's buffer to keep, and that is GPU memory.
        Ok(unsafe { Kept::new(span, false, self.borrowed.clone()) })
    }

    fn add(mut self, endpoint: &Endpoint, action: impl FnOnce(&Self) -> Result<Action>) -> Self {
        let Ok(count) = self.items.as_ref().map(Vec::len) else { return self };
        let item = || {
            Error::check_limit("transfers and windows in a plan", count + 1, MAX_ITEMS)?;
            if endpoint.worker().id() != self.worker.id() {
                return Err(Error::invalid("a plan's endpoints must all be of its worker"));
            }
            Ok(Item { endpoint: endpoint.clone(), action: action(&self)? })
        };
        match item() {
            Ok(item) => self.items.iter_mut().next().expect("it was just checked").push(item),
            Err(error) => self.items = Err(error),
        }
        self
    }

    fn access(
        self,
        peer: &Endpoint,
        memory: Result<Description>,
        key: &RemoteKey,
        at: At,
        needed: Rights,
    ) -> Self {
        self.add(peer, |plan| {
            let local = plan.borrow(memory?, LONGEST_ACCESS)?;
            peer.role(local.span.len, key, &at, needed)?;
            Ok(Action::Access { local, key: *key, at, needed })
        })
    }

    /// Adds a send. It is matched once, with a receive of the same tag in a plan of the peer's, and never with an ordinary
    /// one. Equal tags match in the order in which they were added and built. `()` is an empty message.
    ///
    /// It arrives after the plan's puts and gets to the same peer.
    pub fn send(self, to: &Endpoint, tag: u64, buffer: impl SendBuffer) -> Self {
        self.add(to, |plan| Ok(Action::Send { tag, local: plan.borrow(buffer.source()?, LONGEST_MESSAGE)? }))
    }

    /// Adds a receive. The message may be shorter than the buffer, and then leaves the rest as it is.
    pub fn recv(self, from: &Endpoint, tag: u64, mut buffer: impl RecvBuffer) -> Self {
        self.add(from, |plan| Ok(Action::Recv { tag, local: plan.borrow(buffer.sink()?, usize::MAX)? }))
    }

    /// Adds a put. The peer needs no plan for it, and nothing keeps it from overwriting what the peer has yet to read.
    pub fn put(self, to: &Endpoint, buffer: impl SendBuffer, key: &RemoteKey, at: impl Into<At>) -> Self {
        self.access(to, buffer.source(), key, at.into(), Rights::WRITE)
    }

    /// Adds a get.
    pub fn get(
        self,
        from: &Endpoint,
        mut buffer: impl RecvBuffer,
        key: &RemoteKey,
        at: impl Into<At>,
    ) -> Self {
        self.access(from, buffer.sink(), key, at.into(), Rights::READ)
    }

    /// Lets kernels reach a peer's region through the plan's [`DeviceHandle`](crate::DeviceHandle). Windows are numbered
    /// from 0, in the order of these calls.
    pub fn window(self, peer: &Endpoint, key: &RemoteKey) -> Self {
        self.add(peer, |_| {
            peer.check_key(key, Rights::NONE).map_err(Error::Refused)?;
            Ok(Action::Window { key: *key })
        })
    }

    /// Has the plan keep `memory` for as long as its kernels can run.
    pub(crate) fn keeping(self, memory: RegionHold) -> Self {
        self.borrowed.keep(memory, false);
        self
    }

    /// How long matching may take, and each wait of a start or a kernel, in place of the context's `stream_timeout`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Begins to match and map the plan, and does not wait for the peers. So one thread can build both ends, and peers can
    /// build their plans in any order. [`Plan::ready`] waits, and so does the first start.
    pub fn build(self) -> Result<Plan> {
        process::refuse_fork()?;
        Plan::begin(self.worker, self.items?, self.borrowed, self.timeout)
    }
}

opaque_debug!(PlanBuilder);
