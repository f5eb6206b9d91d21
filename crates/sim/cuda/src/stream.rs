//! Streams: queues of work that a thread of their own runs later.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::context::Context;
use crate::entry::ON_STREAM_THREAD;
use crate::error::{Error, Result};
use crate::graph::{Graph, Node};

/// `CU_STREAM_NON_BLOCKING`.
pub const NON_BLOCKING: u32 = 1;
/// A stream's thread ends after this long without work, so that idle streams cost nothing.
const THREAD_LINGER: Duration = Duration::from_secs(1);

/// Nanoseconds that every piece of work waits before it runs; a test sets it to widen races.
pub static DELAY_NS: AtomicU64 = AtomicU64::new(0);

/// An error becomes the context's sticky error.
enum Work {
    /// A graph cannot replay it.
    Once(Box<dyn FnOnce() -> Result + Send>),
    Node(Node),
}

impl Work {
    fn run(self) -> Result {
        match self {
            Self::Once(work) => work(),
            Self::Node(node) => node(),
        }
    }
}

/// `CUstreamCaptureStatus`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Capture {
    #[default]
    None = 0,
    Active = 1,
    Invalidated = 2,
}

#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    has_thread: bool,
    capture: Capture,
    /// What it is capturing into.
    graph: Option<Arc<Graph>>,
}

pub struct Stream {
    pub id: u64,
    pub context: &'static Context,
    pub flags: u32,
    pub priority: i32,
    queue: Mutex<Queue>,
    // Both counts change only under the queue's lock.
    submitted: AtomicU64,
    completed: AtomicU64,
    work_arrived: Condvar,
    work_completed: Condvar,
}

/// A point in a stream.
#[derive(Clone)]
pub struct Marker {
    pub stream: Arc<Stream>,
    position: u64,
}

impl Marker {
    pub fn is_reached(&self) -> bool {
        self.stream.completed.load(SeqCst) >= self.position
    }

    pub fn wait(&self) {
        let mut queue = self.stream.queue.lock();
        self.stream.work_completed.wait_while(&mut queue, |_| !self.is_reached());
    }
}

impl Stream {
    pub fn new(context: &'static Context, flags: u32, priority: i32) -> Self {
        Self {
            id: crate::handles::fresh() as u64,
            context,
            flags,
            priority,
            queue: Mutex::default(),
            submitted: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            work_arrived: Condvar::new(),
            work_completed: Condvar::new(),
        }
    }

    fn end(self: &Arc<Self>) -> Marker {
        Marker { stream: self.clone(), position: self.submitted.load(SeqCst) }
    }

    /// Its end, if it has work left.
    pub fn pending(self: &Arc<Self>) -> Option<Marker> {
        Some(self.end()).filter(|marker| !marker.is_reached())
    }

    pub fn is_legacy(self: &Arc<Self>) -> bool {
        Arc::ptr_eq(self, self.context.legacy_stream())
    }

    pub fn check_legacy_use(self: &Arc<Self>) -> Result {
        if self.is_legacy() { crate::capture::check_legacy_use(self.context) } else { Ok(()) }
    }

    /// The work of other streams that new work must follow: the legacy stream and the blocking
    /// streams of its context wait for each other.
    fn implicit_dependencies(self: &Arc<Self>) -> Vec<Marker> {
        if self.flags & NON_BLOCKING != 0 {
            return Vec::new();
        }
        if !self.is_legacy() {
            return self.context.legacy_stream().pending().into_iter().collect();
        }
        let mut markers = self.context.pending();
        markers
            .retain(|marker| marker.stream.flags & NON_BLOCKING == 0 && !Arc::ptr_eq(&marker.stream, self));
        markers
    }

    /// The point that all work queued so far precedes.
    pub fn mark(self: &Arc<Self>) -> Result<Marker> {
        self.check_legacy_use()?;
        self.implicit_dependencies().into_iter().try_for_each(|marker| self.follow(marker))?;
        Ok(self.end())
    }

    /// Makes later work wait for a point in another stream.
    pub fn follow(self: &Arc<Self>, marker: Marker) -> Result {
        if marker.is_reached() || Arc::ptr_eq(&marker.stream, self) {
            return Ok(());
        }
        self.push(Work::Node(Arc::new(move || {
            marker.wait();
            Ok(())
        })))
        .map(drop)
    }

    /// Queues work, or records it if the stream is capturing. It is dropped unrun if the context faults first.
    pub fn submit(self: &Arc<Self>, work: impl Fn() -> Result + Send + Sync + 'static) -> Result<Marker> {
        self.mark()?;
        self.push(Work::Node(Arc::new(work)))
    }

    /// The same for work that can run only once. A capture drops it, and its graph cannot be instantiated.
    pub fn submit_once(self: &Arc<Self>, work: impl FnOnce() -> Result + Send + 'static) -> Result<Marker> {
        self.mark()?;
        self.push(Work::Once(Box::new(work)))
    }

    /// What a query or a synchronisation of this stream waits for. Either ruins a capture.
    pub fn outstanding(self: &Arc<Self>) -> Result<Vec<Marker>> {
        if self.capture() != Capture::None {
            self.swap_capture(Capture::Invalidated);
            return Err(Error::STREAM_CAPTURE_UNSUPPORTED);
        }
        self.check_legacy_use()?;
        let mut markers = if self.is_legacy() { self.implicit_dependencies() } else { Vec::new() };
        markers.extend(self.pending());
        Ok(markers)
    }

    pub fn synchronize(self: &Arc<Self>) -> Result {
        self.outstanding()?.iter().for_each(Marker::wait);
        self.context.check()
    }

    pub fn capture(&self) -> Capture {
        self.queue.lock().capture
    }

    pub fn swap_capture(&self, capture: Capture) -> Capture {
        std::mem::replace(&mut self.queue.lock().capture, capture)
    }

    pub fn graph(&self) -> Option<Arc<Graph>> {
        self.queue.lock().graph.clone()
    }

    /// Begins or ends capturing, and returns the earlier status.
    pub fn capture_into(&self, graph: Option<Arc<Graph>>) -> Capture {
        let (mut queue, status) =
            (self.queue.lock(), if graph.is_some() { Capture::Active } else { Capture::None });
        queue.graph = graph;
        std::mem::replace(&mut queue.capture, status)
    }

    fn push(self: &Arc<Self>, work: Work) -> Result<Marker> {
        let mut queue = self.queue.lock();
        match queue.capture {
            Capture::None => {}
            Capture::Active => {
                let node = if let Work::Node(node) = work { Some(node) } else { None };
                queue.graph.iter().for_each(|graph| graph.record(node.clone()));
                return Ok(self.end());
            }
            Capture::Invalidated => return Err(Error::STREAM_CAPTURE_INVALIDATED),
        }
        if !queue.has_thread {
            let stream = self.clone();
            std::thread::Builder::new().name("sim-stream".into()).spawn(move || stream.run())?;
            queue.has_thread = true;
        }
        queue.work.push_back(work);
        let position = self.submitted.fetch_add(1, SeqCst) + 1;
        drop(queue);
        self.work_arrived.notify_one();
        Ok(Marker { stream: self.clone(), position })
    }

    fn run(&self) {
        ON_STREAM_THREAD.set(true);
        let mut queue = self.queue.lock();
        loop {
            self.work_arrived.wait_while_for(&mut queue, |queue| queue.work.is_empty(), THREAD_LINGER);
            let Some(work) = queue.work.pop_front() else {
                queue.has_thread = false;
                return;
            };
            drop(queue);
            std::thread::sleep(Duration::from_nanos(DELAY_NS.load(SeqCst)));
            let turn = poll_until(self.context, || self.context.queues.has_free());
            if let Err(error) = turn.and(self.context.check()).and_then(|()| work.run()) {
                self.context.fault(error);
            }
            queue = self.queue.lock();
            self.completed.fetch_add(1, SeqCst);
            self.work_completed.notify_all();
        }
    }
}

/// Waits for a condition that nothing signals, such as a word in memory, unless the context faults.
pub fn poll_until(context: &Context, mut condition: impl FnMut() -> bool) -> Result {
    // Short waits end promptly, and long ones wake about a thousand times a second.
    let mut pause = Duration::from_micros(5);
    while !condition() {
        context.check()?;
        std::thread::sleep(pause);
        pause = (pause + pause / 4).min(Duration::from_millis(1));
    }
    Ok(())
}

/// The result of a query. A caller that polls would otherwise starve the stream's thread of a core.
pub fn readiness(ready: bool) -> Result {
    if ready {
        return Ok(());
    }
    std::thread::yield_now();
    Err(Error::NOT_READY)
}
