//! Transfers in the order of a CUDA stream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Duration;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::config::deadline_after;
use super::core::{Op, OpBuffer, OpId, Rights, Role, State};
use super::endpoint::Endpoint;
use super::group_latch::GroupLatch;
use super::key::RemoteKey;
use super::message::Received;
use super::path::Carrier;
use super::protocol::TagFilter;
use super::protocol::frame::Channel;
use super::request::Request;
use super::rma::At;
use crate::cuda::{PooledEvent, Stream, StreamWait, keeping_context, tracked};
use crate::memory::{Description, Layout, Span};
use crate::{Error, Result, process};

/// Groups that one stream may wait for. More would fill the driver's queue, and block the calls that release them.
const MAX_WAITS: usize = 64;

enum Action {
    Send(u64),
    Recv(TagFilter),
    Access(RemoteKey, At, Rights),
}

struct Item<'a> {
    endpoint: &'a Endpoint,
    action: Action,
    memory: Result<Description>,
}

/// Transfers that start after the work already queued on a stream, and that later work on it follows. The host waits
/// for neither, and the buffers are only borrowed, as for a kernel launch.
///
/// **Keep a `CudaSlice`, or other pool memory that is not gpulane's, until the group has ended.** Its copy may be
/// launched after the commit, and CUDA leaves such a launch undefined once the free is queued. A
/// [`DeviceBuffer`](crate::DeviceBuffer) may be dropped at once, as the group keeps its memory.
///
/// Put a step's sends and receives in one group. A stream waits for each group in turn, so two peers that each commit
/// a send and then a receive would wait for each other until the timeout.
///
/// If a transfer fails, the stream goes on, and **later kernels see whatever the receive buffer holds**. So check the
/// result of [`commit`](Self::commit) before trusting their output.
///
/// ```no_run
/// # let context = gpulane::Context::open(0)?;
/// # let worker = context.worker()?;
/// # let peer = worker.connect(&worker.address()?)?;
/// # let (edge, mut halo) = (context.alloc::<f32>(64)?, context.alloc::<f32>(64)?);
/// let stream = context.cuda()?.default_stream();
/// // Launch the kernel that writes `edge` here.
/// let exchange = gpulane::StreamGroup::new(&stream).send(&peer, 1, &edge).recv(&peer, 1, &mut halo).commit()?;
/// // Launch the kernel that reads `halo` here.
/// exchange.wait()?;
/// # Ok::<(), gpulane::Error>(())
/// ```
#[must_use = "nothing is sent or received until the group is committed"]
pub struct StreamGroup<'a> {
    stream: &'a CudaStream,
    items: Vec<Item<'a>>,
    timeout: Option<Duration>,
    /// Dropped after the wait is queued, which tells cudarc when the buffers are free again.
    records: Records<'a>,
}

struct Records<'a>(Vec<SyncOnDrop<'a>>, &'a CudaStream);

impl Drop for Records<'_> {
    fn drop(&mut self) {
        let cuda = self.1.context();
        if let (_, Err(error)) = keeping_context(|| tracked(cuda, || self.0.clear())) {
            tracing::warn!(%error, "cudarc cannot order other streams after a stream group");
        }
    }
}

impl<'a> StreamGroup<'a> {
    /// An empty group.
    pub fn new(stream: &'a CudaStream) -> Self {
        Self { stream, items: Vec::new(), timeout: None, records: Records(Vec::new(), stream) }
    }

    fn with(
        mut self,
        endpoint: &'a Endpoint,
        action: Action,
        len: usize,
        borrow: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> Self {
        let memory = process::refuse_fork().and_then(|()| {
            // Borrowing makes the stream wait for the buffer's events, which would spoil a capture.
            // SAFETY: the group borrows the stream.
            let _current = unsafe { Stream::of(self.stream) }?.enter_outside_capture()?;
            let ((ptr, record), ordered) = tracked(self.stream.context(), || borrow(self.stream));
            self.records.0.push(record);
            ordered?;
            Ok(Description::borrowed(Span::detect_gpu(ptr, len)?.async_freeable()))
        });
        self.items.push(Item { endpoint, action, memory });
        self
    }

    /// Adds a tagged send. It arrives after the puts and gets that were added before it for the same endpoint, and
    /// fails if one of those does.
    pub fn send<T>(self, to: &'a Endpoint, tag: u64, buffer: &'a impl DevicePtr<T>) -> Self {
        self.with(to, Action::Send(tag), buffer.num_bytes(), |stream| buffer.device_ptr(stream))
    }

    /// Adds a tagged receive.
    pub fn recv<T: Pod>(
        self,
        from: &'a Endpoint,
        tag: impl Into<TagFilter>,
        buffer: &'a mut impl DevicePtrMut<T>,
    ) -> Self {
        self.with(from, Action::Recv(tag.into()), buffer.num_bytes(), |stream| buffer.device_ptr_mut(stream))
    }

    /// Adds a put.
    pub fn put<T>(
        self,
        to: &'a Endpoint,
        buffer: &'a impl DevicePtr<T>,
        key: &RemoteKey,
        at: impl Into<At>,
    ) -> Self {
        self.with(to, Action::Access(*key, at.into(), Rights::WRITE), buffer.num_bytes(), |stream| {
            buffer.device_ptr(stream)
        })
    }

    /// Adds a get.
    pub fn get<T: Pod>(
        self,
        from: &'a Endpoint,
        buffer: &'a mut impl DevicePtrMut<T>,
        key: &RemoteKey,
        at: impl Into<At>,
    ) -> Self {
        self.with(from, Action::Access(*key, at.into(), Rights::READ), buffer.num_bytes(), |stream| {
            buffer.device_ptr_mut(stream)
        })
    }

    /// Narrows the buffer of the transfer that was added last to these pieces of it.
    pub fn pieces(mut self, layout: &Layout) -> Self {
        if let Some(item) = self.items.pop() {
            self.items.push(Item { memory: item.memory.and_then(|memory| memory.select(layout)), ..item });
        }
        self
    }

    /// How long after the commit the transfers may take, in place of the context's `stream_timeout`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Queues the group on its stream. If this fails, the stream is not held and no transfer goes on.
    ///
    /// A group cannot be captured in a CUDA graph. On a capturing stream this fails, and leaves the capture whole.
    pub fn commit(self) -> Result<Committed> {
        process::refuse_fork()?;
        // SAFETY: the latch and the event outlive this call, but queue work on the stream only while it is committing.
        let (stream, mut ops) = (unsafe { Stream::of(self.stream) }?, Vec::with_capacity(self.items.len()));
        let Some(first) = self.items.first() else { return Ok(Committed::default()) };
        let timeout = self.timeout.unwrap_or(first.endpoint.worker().shared().info.config.stream_timeout);
        let _current = stream.enter_outside_capture()?;
        // Loading a kernel waits for every stream, the held one included.
        stream.device.prepare()?;
        for Item { endpoint, action, memory } in self.items {
            let memory = memory?;
            memory.span.device.map_or(Ok(()), |device| device.prepare())?;
            ops.push((endpoint, action, memory));
        }
        while StreamWait::count(stream)? >= MAX_WAITS {
            std::thread::yield_now();
        }
        // A receive in this process finds the group's own sends.
        ops.sort_by_key(|(_, action, _)| matches!(action, Action::Recv(_)));
        let endpoints: Vec<&Endpoint> = ops.iter().map(|&(endpoint, ..)| endpoint).collect();
        // If each receive finds one of the sends, the stream orders the copies by itself and needs no event.
        let may_pair_up = endpoints.iter().all(|endpoint| endpoint.path().carrier == Carrier::Process)
            && matches!(ops[..], [(_, Action::Send(_), _), .., (_, Action::Recv(_), _)]);
        let event =
            if may_pair_up { Some(PooledEvent::deferred(stream)?) } else { PooledEvent::if_busy(stream)? };
        let latch = GroupLatch::new(stream, deadline_after(timeout));
        let (mut committed, mut epochs) = (Committed::default(), Vec::new());
        let mut accesses = Vec::new();
        let posted = ops.into_iter().try_for_each(|(endpoint, action, mut memory)| {
            let (is_recv, is_access) =
                (matches!(action, Action::Recv(_)), matches!(action, Action::Access(..)));
            let (worker, to) = (endpoint.worker(), (endpoint.worker().id(), endpoint.conn()));
            let earlier = accesses.iter().filter(|&&(place, _)| place == to).map(|&(_, op)| op);
            memory.span.event = event.clone();
            let mut state = worker.shared().lock_to_poll();
            let tests = memory.span.device.map(|device| state.first_test_copies(endpoint.conn(), device));
            if let Some(tests) = tests.filter(|tests| !tests.is_empty()) {
                // Enabling peer access may wait for every stream, so it comes before this one is made to wait.
                // If a test fails here, the transfer makes it again and reports the failure.
                drop(state);
                tests.into_iter().for_each(|test| drop(test.run()));
                state = worker.shared().lock_to_poll();
            }
            epochs.extend(state.epoch(endpoint.conn()));
            // SAFETY: the buffer is borrowed until the stream waits for the latch, and the stream goes on only when the op
            // is done, or can no longer touch it. If that wait cannot be queued, `recall` below waits for the op.
            let memory = unsafe { OpBuffer::new(memory) };
            let op = state.committing(|state| post(state, endpoint, action, memory, &latch, earlier))?;
            accesses.extend(is_access.then_some((to, op)));
            committed
                .requests
                .push((Request::running(worker, op, (), |(), outcome, _| Received(outcome)), is_recv));
            Ok(())
        });
        let posted = posted.and_then(|()| match event {
            // SAFETY: the group still borrows the stream.
            Some(event) if latch.is_held() => Ok(unsafe { event.place() }?),
            _ => Ok(()),
        });
        // If the watchdog has to release the stream, peers must no longer trust what they read of its buffers.
        match posted
            .and_then(|()| latch.queue_wait(move || epochs.iter().for_each(|epoch| _ = epoch.close())))
        {
            Ok(false) => {}
            Ok(true) => {
                endpoints.iter().for_each(|endpoint| endpoint.worker().shared().lock().note_waiting_stream())
            }
            Err(error) => {
                endpoints.iter().for_each(|endpoint| endpoint.worker().shared().recall(&latch));
                return Err(error);
            }
        }
        committed.requests.reverse();
        Ok(committed)
    }
}

fn post(
    state: &mut State,
    endpoint: &Endpoint,
    action: Action,
    memory: OpBuffer,
    latch: &Arc<GroupLatch>,
    accesses: impl Iterator<Item = OpId>,
) -> Result<OpId> {
    let is_send = matches!(action, Action::Send(_));
    let (op, filter) = match action {
        Action::Send(tag) => (Op::new(Role::Send { channel: Channel::Tag, tag }, memory), None),
        Action::Recv(filter) => (Op::new(Role::Recv, memory), Some(filter)),
        Action::Access(key, at, rights) => (endpoint.access(memory, &key, at, rights)?, None),
    };
    let op = op.with_latch_hold(latch.hold());
    match filter {
        Some(filter) => Ok(state.post_recv(op, filter, Some(endpoint.conn()))),
        None if is_send => state.post_after(endpoint.conn(), op, accesses),
        None => state.post(endpoint.conn(), op),
    }
}

/// The transfers of a committed [`StreamGroup`]. It is a future, and gives what its receives got, in their order.
///
/// Not cancel-safe: if it is dropped the transfers go on, receives included, and a failure is only logged.
#[derive(Debug, Default)]
#[must_use = "only this tells whether the stream's later work saw valid data"]
pub struct Committed {
    /// The last first, and whether each is a receive.
    requests: Vec<(Request<(), Received>, bool)>,
    received: Vec<Received>,
    error: Option<Error>,
}

impl Committed {
    /// Records the result of the next request, which has ended.
    fn record(&mut self, result: Result<Received>) {
        let is_recv = self.requests.pop().is_some_and(|(_, is_recv)| is_recv);
        match result {
            Ok(received) => self.received.extend(is_recv.then_some(received)),
            Err(error) => drop(self.error.get_or_insert(error)),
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
        while let Some((request, _)) = self.requests.last_mut() {
            let result = request.wait_in_place();
            self.record(result.map_err(Error::from));
        }
        self.result()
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
            self.record(result.map_err(Error::from));
        }
        Poll::Ready(self.result())
    }
}

opaque_debug!(StreamGroup<'_>);
