//! Contexts, and each thread's stack of them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use crate::abi::Handle;
use crate::error::{Error, Result, ensure};
use crate::handles;
use crate::queues::Queues;
use crate::stream::{Marker, Stream};

/// Never freed, since a destroyed context may stay current on any thread.
pub struct Context {
    pub handle: Handle,
    pub ordinal: i32,
    /// The GPU's index in the machine.
    pub gpu: usize,
    pub is_primary: bool,
    /// How often a primary context is retained.
    pub retained: Mutex<u32>,
    pub flags: AtomicU32,
    pub cache_config: AtomicU32,
    pub limits: Mutex<BTreeMap<u32, usize>>,
    /// The contexts whose memory this one's kernels may touch.
    pub peers: RwLock<BTreeSet<Handle>>,
    pub queues: Queues,
    active: AtomicBool,
    /// Held for writing by a call that has stopped the device.
    stopped: RwLock<()>,
    /// Held for reading by a copy whose caller waits for it.
    copying: RwLock<()>,
    sticky_error: AtomicU32,
    legacy: OnceLock<Arc<Stream>>,
    per_thread: Mutex<BTreeMap<Handle, Arc<Stream>>>,
    streams: Mutex<Vec<Weak<Stream>>>,
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl Context {
    pub fn new(ordinal: i32, gpu: usize, is_primary: bool) -> &'static Self {
        Box::leak(Box::new(Self {
            handle: handles::fresh(),
            ordinal,
            gpu,
            is_primary,
            retained: Mutex::default(),
            flags: AtomicU32::default(),
            cache_config: AtomicU32::default(),
            limits: Mutex::default(),
            peers: RwLock::default(),
            queues: Queues::default(),
            active: AtomicBool::new(!is_primary),
            stopped: RwLock::default(),
            copying: RwLock::default(),
            sticky_error: AtomicU32::default(),
            legacy: OnceLock::new(),
            per_thread: Mutex::default(),
            streams: Mutex::default(),
        }))
    }

    pub fn is_active(&self) -> bool {
        self.active.load(SeqCst)
    }

    pub fn activate(&self) {
        self.active.store(true, SeqCst);
    }

    /// Waits for its work, then forgets its peers and its error.
    pub fn deactivate(&self) {
        self.synchronize();
        self.active.store(false, SeqCst);
        self.sticky_error.store(0, SeqCst);
        self.peers.write().clear();
        self.per_thread.lock().clear();
    }

    /// Fails if the context is destroyed or has faulted.
    pub fn check(&self) -> Result {
        ensure(self.is_active(), Error::CONTEXT_IS_DESTROYED)?;
        let code = self.sticky_error.load(SeqCst);
        ensure(code == 0, Error(code))
    }

    /// Makes all further work fail. The first error stays.
    pub fn fault(&self, error: Error) {
        let _ = self.sticky_error.compare_exchange(0, error.0, SeqCst, SeqCst);
    }

    pub fn new_stream(&'static self, flags: u32, priority: i32) -> Arc<Stream> {
        let stream = Arc::new(Stream::new(self, flags, priority));
        let mut streams = self.streams.lock();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        stream
    }

    pub fn legacy_stream(&'static self) -> &'static Arc<Stream> {
        self.legacy.get_or_init(|| self.new_stream(0, 0))
    }

    pub fn per_thread_stream(&'static self) -> Arc<Stream> {
        thread_local!(static THREAD: Handle = handles::fresh());
        let thread = THREAD.with(|thread| *thread);
        self.per_thread.lock().entry(thread).or_insert_with(|| self.new_stream(0, 0)).clone()
    }

    pub fn stream_count(&self) -> usize {
        self.streams.lock().iter().filter(|stream| stream.strong_count() > 0).count()
    }

    /// The end of each of its streams that has work left.
    pub fn pending(&self) -> Vec<Marker> {
        self.streams.lock().iter().filter_map(|stream| stream.upgrade()?.pending()).collect()
    }

    pub fn synchronize(&self) {
        self.pending().iter().for_each(Marker::wait);
    }

    /// Waits as a free or a module load does: other threads cannot queue work meanwhile.
    pub fn stop_and_drain(&self) {
        let _stopped = self.stopped.write();
        self.synchronize();
    }

    pub fn wait_while_stopped(&self) {
        drop(self.stopped.read());
    }

    /// Hold it while a copy's caller waits. On the legacy stream, other threads cannot queue work meanwhile.
    pub fn block_in_copy(&self, is_legacy: bool) -> impl Sized {
        (self.copying.read_recursive(), is_legacy.then(|| self.stopped.write()))
    }

    /// Waits as making an event, a stream or memory does, until no thread is [blocked in a copy](Self::block_in_copy).
    pub fn wait_for_copies(&self) {
        drop(self.copying.write());
    }
}

/// Far deeper than programs nest. The stack is an array so that it has no destructor, and so still
/// works while a thread's other locals are being dropped.
const STACK_LIMIT: usize = 64;

thread_local! {
    static STACK: RefCell<[Option<&'static Context>; STACK_LIMIT]> = const { RefCell::new([None; STACK_LIMIT]) };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub fn current() -> Option<&'static Context> {
    STACK.with_borrow(|stack| stack[DEPTH.get().checked_sub(1)?])
}

pub fn push(context: &'static Context) -> Result {
    let depth = DEPTH.get();
    ensure(depth < STACK_LIMIT, Error::OUT_OF_MEMORY)?;
    STACK.with_borrow_mut(|stack| stack[depth] = Some(context));
    DEPTH.set(depth + 1);
    Ok(())
}

pub fn pop() -> Option<&'static Context> {
    let top = current()?;
    DEPTH.set(DEPTH.get() - 1);
    Some(top)
}
