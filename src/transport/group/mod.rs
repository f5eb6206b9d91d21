//! Transfers in the order of a CUDA stream.

mod commit;
mod committed;

use std::time::Duration;

use bytemuck::Pod;
pub use committed::Committed;
use committed::Kept;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::batch::Batch;
use super::core::Rights;
use super::endpoint::Endpoint;
use super::key::RemoteKey;
use super::protocol::TagFilter;
use super::rma::At;
use crate::memory::{Borrows, Description, Layout, RecvBuffer, SendBuffer, Span};
use crate::{Error, Result, process};

enum Action<'a> {
    Send(u64),
    Recv(TagFilter),
    Access(RemoteKey, At, Rights),
    Batch(&'a Batch, Rights),
}

struct Item<'a> {
    endpoint: &'a Endpoint,
    action: Action<'a>,
    memory: Result<Description>,
    /// The owner of the memory, unless the group borrows it.
    kept: Kept,
}

/// Transfers that start after the work already queued on a stream, and that later work on it follows. The host waits
/// for neither, and the buffers are only borrowed, as for a kernel launch. Other memory than cudarc's is given to the
/// group, with [`send_buffer`](Self::send_buffer) and its like.
///
/// **Keep a `CudaSlice`, or other pool memory that is not gpulane's, until the group has ended.** Its copy may be
/// launched after the commit, and CUDA leaves such a launch undefined once the free is queued. A
/// [`DeviceBuffer`](crate::DeviceBuffer) may be dropped at once, as the group keeps its memory.
///
/// Put a step's sends and receives in one group. A stream waits for each group in turn, so two peers that each commit
/// a send and then a receive would wait for each other until the timeout.
///
/// On the default stream, wait for the group before copying to or from pageable memory. While such a copy waits,
/// the driver blocks every launch, the group's included.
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
    /// Each notification's endpoint, tag and bytes.
    notices: Vec<(&'a Endpoint, u64, Vec<u8>)>,
    /// The buffer of the last [`in_place`](Self::in_place).
    array: Option<Result<Span>>,
    timeout: Option<Duration>,
    borrows: Borrows<'a>,
}

impl<'a> StreamGroup<'a> {
    /// An empty group.
    pub fn new(stream: &'a CudaStream) -> Self {
        Self {
            stream,
            items: Vec::new(),
            notices: Vec::new(),
            array: None,
            timeout: None,
            borrows: Borrows::new(stream),
        }
    }

    fn add(
        mut self,
        endpoint: &'a Endpoint,
        action: Action<'a>,
        memory: Result<Description>,
        kept: Kept,
    ) -> Self {
        // The stream goes on after a failure, so no peer may be left writing the memory.
        let memory = memory.map(|memory| Description { owned: false, ..memory });
        self.items.push(Item { endpoint, action, memory, kept });
        self
    }

    fn with(
        mut self,
        endpoint: &'a Endpoint,
        action: Action<'a>,
        len: usize,
        borrow: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> Self {
        let memory = self.borrows.add(len, borrow).map(Description::borrowed);
        self.add(endpoint, action, memory, Kept::default())
    }

    fn with_pieces(self, endpoint: &'a Endpoint, action: Action<'a>, layout: &Layout) -> Self {
        let array = self
            .array
            .clone()
            .unwrap_or_else(|| Err(Error::invalid("call `in_place` before adding its pieces")));
        self.add(
            endpoint,
            action,
            array.and_then(|array| Description::borrowed(array).select(layout)),
            Kept::default(),
        )
    }

    fn with_buffer<B: SendBuffer>(
        self,
        endpoint: &'a Endpoint,
        action: Action<'a>,
        mut buffer: B,
        describe: fn(&mut B) -> Result<Description>,
    ) -> Self {
        let memory = process::refuse_fork().and_then(|()| describe(&mut buffer));
        let kept = Kept::new(self.items.len(), buffer);
        self.add(endpoint, action, memory, kept)
    }

    fn with_batch(self, endpoint: &'a Endpoint, batch: &'a Batch, needed: Rights) -> Self {
        let memory = process::refuse_fork().and_then(|()| batch.describe());
        self.add(endpoint, Action::Batch(batch, needed), memory, Kept::default())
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

    /// Borrows a buffer that the group both sends from and receives into, such as a grid with its halo.
    ///
    /// Where received pieces overlap other pieces of the group, the bytes are undefined.
    ///
    /// ```no_run
    /// # let context = gpulane::Context::open(0)?;
    /// # let worker = context.worker()?;
    /// # let (left, stream) = (worker.connect(&worker.address()?)?, context.cuda()?.default_stream());
    /// let mut grid = context.alloc::<f32>(100 * 100)?;
    /// let column = |x: usize| gpulane::Layout::strided(4 * x, 4, 100, 400);
    /// let group = gpulane::StreamGroup::new(&stream).in_place(&mut grid);
    /// group.send_pieces(&left, 1, &column(1)?).recv_pieces(&left, 1, &column(0)?).commit()?.wait()?;
    /// # Ok::<(), gpulane::Error>(())
    /// ```
    pub fn in_place<T: Pod>(mut self, buffer: &'a mut impl DevicePtrMut<T>) -> Self {
        self.array = Some(self.borrows.add(buffer.num_bytes(), |stream| buffer.device_ptr_mut(stream)));
        self
    }

    /// Adds a tagged send of these pieces of the last [`in_place`](Self::in_place) buffer.
    pub fn send_pieces(self, to: &'a Endpoint, tag: u64, pieces: &Layout) -> Self {
        self.with_pieces(to, Action::Send(tag), pieces)
    }

    /// Adds a tagged receive into these pieces of it.
    pub fn recv_pieces(self, from: &'a Endpoint, tag: impl Into<TagFilter>, pieces: &Layout) -> Self {
        self.with_pieces(from, Action::Recv(tag.into()), pieces)
    }

    /// As [`send`](Self::send), from any buffer: pinned or raw memory, or a [`RegionSlice`](crate::RegionSlice).
    ///
    /// The group keeps the buffer until it has ended, and [`Committed::take_buffer`] gives it back. If the commit fails,
    /// it is dropped.
    pub fn send_buffer<B: SendBuffer>(self, to: &'a Endpoint, tag: u64, buffer: B) -> Self {
        self.with_buffer(to, Action::Send(tag), buffer, B::source_exclusive)
    }

    /// The same for a receive.
    pub fn recv_buffer<B: RecvBuffer>(
        self,
        from: &'a Endpoint,
        tag: impl Into<TagFilter>,
        buffer: B,
    ) -> Self {
        self.with_buffer(from, Action::Recv(tag.into()), buffer, B::sink)
    }

    /// The same for a put.
    pub fn put_buffer<B: SendBuffer>(
        self,
        to: &'a Endpoint,
        buffer: B,
        key: &RemoteKey,
        at: impl Into<At>,
    ) -> Self {
        self.with_buffer(to, Action::Access(*key, at.into(), Rights::WRITE), buffer, B::source_exclusive)
    }

    /// The same for a get.
    pub fn get_buffer<B: RecvBuffer>(
        self,
        from: &'a Endpoint,
        buffer: B,
        key: &RemoteKey,
        at: impl Into<At>,
    ) -> Self {
        self.with_buffer(from, Action::Access(*key, at.into(), Rights::READ), buffer, B::sink)
    }

    /// Adds the put of a batch.
    pub fn put_batch(self, to: &'a Endpoint, batch: &'a Batch) -> Self {
        self.with_batch(to, batch, Rights::WRITE)
    }

    /// Adds the get of a batch.
    pub fn get_batch(self, from: &'a Endpoint, batch: &'a Batch) -> Self {
        self.with_batch(from, batch, Rights::READ)
    }

    /// Sends a message as that of [`Endpoint::put_notify`], after the stream's earlier work and all the group's transfers.
    /// If one of those fails, it is not sent. The stream does not wait for it.
    ///
    /// All endpoints of a group that notifies must be of one worker.
    pub fn notify(mut self, to: &'a Endpoint, tag: u64, notification: &[u8]) -> Self {
        self.notices.push((to, tag, notification.to_vec()));
        self
    }

    /// How long after the commit the transfers may take, in place of the context's `stream_timeout`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

opaque_debug!(StreamGroup<'_>);
