//! Transfers that are matched and mapped once, and then started by the GPU. docs/architecture.md has the design.

mod board;
mod builder;
mod commands;
mod handle;
mod launching;
mod link;
mod live;
mod mailbox;
mod matching;
mod memory;
mod owned;
mod port;
mod program;
mod proxy;
mod rounds;
mod runs;
mod tasks;
mod uses;

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use builder::PlanBuilder;
use cudarc::driver::CudaStream;
pub use handle::DeviceHandle;
use live::Live;
use matching::{Item, Matching};
use memory::Borrowed;
use owned::Owned;
use parking_lot::RwLockReadGuard;
pub(crate) use rounds::{PERIOD, WATCHDOG};

use super::config::deadline_after;
use super::runtime::progress_thread::next_look;
use crate::cuda::Stream;
use crate::{Error, Result, Worker, process};

/// Sends, receives, puts and gets that are matched and mapped once, and then started any number of times: from the host, on
/// a stream, or by a CUDA graph. Its [windows](PlanBuilder::window) let your own kernels communicate.
///
/// Each start moves what the buffers hold at that moment. It ends when its receives and gets have landed, its puts are in
/// their regions, and its send buffers may be reused. A sender that is more than one start ahead of its receiver waits.
///
/// If a peer dies or a wait times out, the stream goes on, and **later kernels see whatever the receive buffers hold**. The
/// plan has then failed for good, and moves nothing more. So check [`status`](Self::status) before trusting their output.
///
/// It may be dropped at any time, and so may its endpoints and our own regions. Queued starts and graphs keep what they need.
///
/// ```no_run
/// use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
///
/// # let context = gpulane::Context::open(0)?;
/// # let worker = context.worker()?;
/// # let peer = worker.connect(&worker.address()?)?;
/// let grid = worker.register(context.alloc::<u8>(8192)?, gpulane::Rights::NONE)?;
/// let (edge, halo) = (grid.slice(..4096)?, grid.slice(4096..)?);
/// let swap = gpulane::Plan::builder(&worker).send(&peer, 1, edge).recv(&peer, 1, halo).build()?;
///
/// let stream = context.cuda()?.new_stream()?;
/// stream.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
/// // Launch the kernel that reads the halo and writes the edge here.
/// swap.start_on(&stream)?;
/// let step = stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?.unwrap();
/// (0..1000).try_for_each(|_| step.launch())?;
/// stream.synchronize()?;
/// swap.status()?;
/// # Ok::<(), gpulane::Error>(())
/// ```
pub struct Plan {
    /// Set by the thread that matches it.
    live: Arc<OnceLock<Result<Arc<Live>>>>,
    is_dropped: Arc<AtomicBool>,
    spin: Duration,
}

impl Plan {
    /// An empty plan for a worker that has a GPU.
    pub fn builder(worker: &Worker) -> PlanBuilder {
        PlanBuilder::new(worker)
    }

    fn begin(
        worker: Worker,
        items: Vec<Item>,
        borrowed: Arc<Borrowed>,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let (device, config) = (worker.context().device()?, &worker.shared().info.config);
        device.prepare_plans()?;
        let stream = live::stream_unless_any_waits(device);
        let plan = Self { live: Arc::default(), is_dropped: Arc::default(), spin: config.spin };
        let deadline = deadline_after(timeout.unwrap_or(config.stream_timeout));
        let matching = Matching::begin(items, device)?;
        let (live, is_dropped) = (plan.live.clone(), plan.is_dropped.clone());
        let finish = move || {
            let running = RefCell::new(process::running());
            let check = || {
                // The process's exit stops this thread here, and not in the driver.
                RwLockReadGuard::bump(&mut running.borrow_mut());
                if is_dropped.load(SeqCst) || borrowed.is_wanted_back() {
                    return Err(Error::Cancelled);
                }
                if Instant::now() < deadline { Ok(()) } else { Err(Error::Timeout) }
            };
            let matched = matching.finish(&check, || worker.shared().lock().is_time_sliced());
            let result = matched
                .and_then(|matched| Live::new(&worker, matched, borrowed, stream, timeout, is_dropped));
            drop(worker);
            live.get_or_init(|| result);
        };
        let thread = std::thread::Builder::new().name("gpulane-match".into());
        thread.spawn(finish).map_err(|cause| Error::io("start a plan's thread", cause))?;
        Ok(plan)
    }

    fn live(&self) -> Result<&Live> {
        process::refuse_fork()?;
        self.live.wait().as_deref().map_err(Clone::clone)
    }

    /// Waits until it is matched and mapped. It fails with [`Error::Timeout`] if a peer has not built the other end of a
    /// message in time, and at both ends with [`Error::TooShort`] if a message does not fit.
    pub fn ready(&self) -> Result<()> {
        self.live().map(drop)
    }

    /// Whether its GPU reaches all the peers' memory, so that no data passes through the host. It first waits as
    /// [`ready`](Self::ready) does.
    pub fn is_mapped(&self) -> Result<bool> {
        Ok(self.live()?.is_mapped)
    }

    fn start_with(&self, stream: impl FnOnce(&Live, &mut Owned) -> Result<Stream>) -> Result<()> {
        let live = self.live()?;
        let mut owned = live.for_use()?;
        let stream = stream(live, &mut owned)?;
        owned.uses.start(stream, live.launches.pauses, || {
            // SAFETY: the stream has been checked, and `uses` has the plan keep its memory until this has run.
            let queued = unsafe { live.launches.queue(stream, &live.board) };
            // Some of the start may be queued, so the peers and we no longer count alike.
            queued.map_err(Error::from).inspect_err(|error| live.board.fail(error.clone()))
        })
    }

    /// Starts it once, after its earlier starts and no other work. [`wait`](Self::wait) for that.
    pub fn start(&self) -> Result<()> {
        self.start_with(|_, owned| owned.own_stream())
    }

    /// Starts it once, after the work on `stream`. Later work there follows it, and the host waits for neither.
    ///
    /// If the stream is capturing, in any mode, each launch of the graph starts it. A launch must not run beside another
    /// start of the plan, and fails it if it does. For another library's stream, see cudarc's `wrap_borrowed_stream`.
    pub fn start_on(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: it is borrowed for this call, and a recorded event no longer needs it.
        self.start_with(|live, _| unsafe { checked(live, stream) })
    }

    /// The argument by which kernels on `stream` use its windows.
    pub fn device_handle<'a>(&'a self, stream: &'a CudaStream) -> Result<DeviceHandle<'a>> {
        let live = self.live()?;
        // SAFETY: the handle borrows it.
        unsafe { DeviceHandle::new(live, checked(live, stream)?) }
    }

    /// Fails with the cause if matching, a start or a kernel's call has failed. It does not wait, and makes no CUDA call.
    pub fn status(&self) -> Result<()> {
        process::refuse_fork()?;
        self.live.get().map_or(Ok(()), |_| self.live()?.board.result())
    }

    /// Whether the starts so far have ended, and the kernels whose handles were dropped, with their puts. Launches of
    /// graphs do not count. Once they have, it fails as [`status`](Self::status) does. It is false until the plan is matched.
    pub fn test(&self) -> Result<bool> {
        self.test_for(Duration::ZERO)
    }

    /// Waits until [`test`](Self::test) would be true for the work so far. The plan's timeout bounds each start's part in that.
    pub fn wait(&self) -> Result<()> {
        self.ready()?;
        self.test_for(Duration::MAX).map(drop)
    }

    /// As [`wait`](Self::wait), but gives `false` after `timeout`, even if it is still being matched. The plan goes on.
    pub fn test_for(&self, timeout: Duration) -> Result<bool> {
        process::refuse_fork()?;
        let (since, mut events) = (Instant::now(), None);
        loop {
            if self.live.get().is_some() {
                let live = self.live()?;
                if has_ended(live, events.get_or_insert_with(|| live.owned().uses.events()))? {
                    return Ok(true);
                }
            }
            let now = Instant::now();
            let Some(left) = timeout.checked_sub(now - since) else { return Ok(false) };
            match next_look(now, now - since, self.spin) - now {
                Duration::ZERO => std::thread::yield_now(),
                pause => std::thread::sleep(pause.min(left)),
            }
        }
    }
}

fn has_ended(live: &Live, events: &[Arc<crate::cuda::PooledEvent>]) -> Result<bool> {
    for event in events {
        if !event.has_passed()? {
            return Ok(false);
        }
    }
    if live.proxy.is_idle() { live.board.result().map(|()| true) } else { Ok(false) }
}

/// # Safety
/// As for [`Stream::of`].
unsafe fn checked(live: &Live, stream: &CudaStream) -> Result<Stream> {
    // SAFETY: the caller vouches for the stream.
    let stream = unsafe { Stream::of(stream) }?;
    if stream.device == live.device && stream.is_primary() {
        return Ok(stream);
    }
    let ordinal = live.device.ordinal;
    Err(Error::invalid(format!(
        "a plan's stream must be in the primary context of its GPU, which is GPU {ordinal}"
    )))
}

impl Drop for Plan {
    fn drop(&mut self) {
        if process::is_fork() {
            return std::mem::forget(self.live.clone());
        }
        self.is_dropped.store(true, SeqCst);
        if let Some(Ok(live)) = self.live.get() {
            live.tidy_now();
        }
    }
}

opaque_debug!(Plan);
