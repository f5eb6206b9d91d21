//! Contexts, the thread's stack of them, and the errors that they remember.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};

use gpulane_abi::error::{Error, Result, describe, ensure};
use gpulane_remote_protocol::Id;
use gpulane_remote_protocol::wire::BLAS_STATUS;
use hashbrown::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};

use crate::arguments::Via;
use crate::client::{self, Device};
use crate::memory::heap::Heap;
use crate::{calls, capture, errands, handles, memory, modules, report};

/// It is never freed, so a thread that still has a destroyed one gets an error.
pub struct Context {
    pub handle: u64,
    pub device: &'static Device,
    pub is_primary: bool,
    /// The session's name for it, or 0 while it is not active. A primary context gets a new one each time it starts.
    id: AtomicU32,
    pub life: Mutex<Life>,
    /// The fault that has spoilt it.
    sticky: AtomicU32,
    /// The first failure of a queued call that no wait has reported.
    deferred: AtomicU32,
    /// Whether `cudaGetLastError` has told of it. Programs discard that answer, so the next wait tells of it too.
    is_hinted: AtomicBool,
    pub heap: Mutex<Heap>,
    pub memo: Mutex<Memo>,
}

#[derive(Default)]
pub struct Life {
    pub references: u32,
    pub flags: u32,
}

/// What is forgotten when the context ends.
#[derive(Default)]
pub struct Memo {
    /// Digests of the `checked` calls that have succeeded.
    pub passed: HashSet<u64>,
    /// The replies to `cached` calls.
    pub replies: HashMap<Vec<u8>, Vec<u8>>,
    /// A stream that is idle for as long as the link's activity stays at this count.
    pub idle: (u64, u64),
    /// The handles of the contexts whose memory it has access to.
    pub peers: HashSet<u64>,
    /// The other contexts whose streams may use its memory.
    pub visitors: Vec<&'static Context>,
}

static ALL: RwLock<Vec<&'static Context>> = RwLock::new(Vec::new());

thread_local! {
    /// Apart from the rest of the stack, as calls come after a thread's destructors have run.
    pub static CURRENT: Cell<Option<&'static Context>> = const { Cell::new(None) };
    static BELOW: RefCell<Vec<&'static Context>> = const { RefCell::new(Vec::new()) };
}

pub fn find(chosen: impl Fn(&Context) -> bool) -> Vec<&'static Context> {
    ALL.read().iter().copied().filter(|context| context.id() != 0 && chosen(context)).collect()
}

pub fn current() -> Result<&'static Context> {
    client::get()?;
    CURRENT.get().ok_or(Error::INVALID_CONTEXT)
}

/// Null is the current one.
pub fn by_handle(handle: u64) -> Result<&'static Context> {
    if handle == 0 {
        current()
    } else {
        handles::owner(handle, handles::CONTEXT).map_err(|_| Error::INVALID_CONTEXT)
    }
}

pub fn push(context: &'static Context) {
    let _ = BELOW.try_with(|below| below.borrow_mut().extend(CURRENT.get()));
    CURRENT.set(Some(context));
}

pub fn pop() -> Option<&'static Context> {
    CURRENT.replace(BELOW.try_with(|below| below.borrow_mut().pop()).ok().flatten())
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl Context {
    pub fn new(device: &'static Device, is_primary: bool) -> &'static Self {
        let (id, life, sticky, deferred, is_hinted, heap, memo) = Default::default();
        let handle = handles::fresh();
        let context = Self { handle, device, is_primary, id, life, sticky, deferred, is_hinted, heap, memo };
        let context = &*Box::leak(Box::new(context));
        handles::add(handle, handles::CONTEXT, context);
        ALL.write().push(context);
        context
    }

    pub fn id(&self) -> u32 {
        self.id.load(Acquire)
    }

    /// Has the session create it, unless it is active.
    pub fn start(&self, life: &Life) -> Result {
        static IDS: AtomicU32 = AtomicU32::new(1);
        if self.id() == 0 {
            let id = IDS.fetch_add(1, Relaxed);
            calls::create_context(
                Via(self.device.link),
                id,
                self.device.position,
                self.is_primary.into(),
                life.flags,
            )?;
            self.id.store(id, Release);
        }
        Ok(())
    }

    /// Ends it, with all that belongs to it.
    pub fn end(&'static self, _: &Life) -> Result {
        let id = self.id.swap(0, AcqRel);
        if id == 0 {
            return Ok(());
        }
        let ended = calls::destroy_context(Via(self.device.link), id);
        errands::fail(|context| context == self, Error::CONTEXT_IS_DESTROYED);
        handles::remove_all_of(self);
        modules::forget(|module| module.context == self);
        capture::forget(|stream| stream.context == self);
        memory::forget(self);
        *self.memo.lock() = Memo::default();
        [&self.sticky, &self.deferred].into_iter().for_each(|error| error.store(0, Relaxed));
        ended.map(drop)
    }

    /// Its id, if it can be used.
    pub fn check(&self) -> Result<u32> {
        let (id, sticky) = (self.id(), self.sticky.load(Relaxed));
        self.device.link.check()?;
        ensure(id != 0, Error::CONTEXT_IS_DESTROYED).and(ensure(sticky == 0, Error(sticky))).map(|()| id)
    }

    /// Remembers an error that every later call will give too, and says whether it is one.
    pub fn observe(&self, error: Error) -> bool {
        let is_sticky = matches!(error.0, 214 | 220 | 700 | 702 | 710 | 714..=719);
        if is_sticky && self.sticky.swap(error.0, Relaxed) == 0 {
            errands::fail(|context| context == self, error);
        }
        is_sticky
    }

    /// Keeps the failure of a queued call. The call that reports it is another, so this one's name is printed.
    pub fn defer(&self, call: u32, error: Error) {
        let code = match error.0.checked_sub(BLAS_STATUS) {
            None => error,
            Some(7) => Error::INVALID_VALUE,
            Some(15) => Error::NOT_SUPPORTED,
            Some(_) => Error::UNKNOWN,
        };
        if !self.observe(error) && self.deferred.compare_exchange(0, code.0, Relaxed, Relaxed).is_ok() {
            let (call, ordinal) =
                (Id::ALL.get(call as usize).map(|id| format!("{id:?}")), self.device.ordinal);
            let name = describe(error.0).map(|names| names.name.to_string_lossy().into_owned());
            let name = name.unwrap_or_else(|| format!("status {}", error.0 % BLAS_STATUS));
            report::say(format_args!(
                "an earlier {} on device {ordinal} failed with {name}",
                call.unwrap_or_default()
            ));
        }
    }

    pub fn take_deferred(&self) -> Result {
        let code = self.deferred.swap(0, Relaxed);
        ensure(code == 0, Error(code)).inspect_err(|_| self.is_hinted.store(false, Relaxed))
    }

    pub fn hint_at_deferred(&self) -> Result {
        let code = self.deferred.load(Relaxed);
        ensure(code == 0 || self.is_hinted.swap(true, Relaxed), Error(code))
    }

    /// Notes that `visitor`'s streams may use this context's memory, so that a free must wait for them.
    pub fn admit(&self, visitor: &'static Self) {
        if visitor != self {
            let visitors = &mut self.memo.lock().visitors;
            visitors.extend((!visitors.contains(&visitor)).then_some(visitor));
        }
    }
}
