//! What every exported function does before its own work: counting, injected failures, and the
//! checks for `cuInit`, `fork` and host functions.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::error::{Error, Result, ensure};

/// One exported function, with its per-thread-stream variant if it has one.
pub struct Entry {
    pub name: &'static str,
    pub address: fn() -> usize,
    pub per_thread_address: &'static [fn() -> usize],
    pub probe: Probe,
}

/// Counts the calls of one function and fails chosen ones.
pub struct Probe {
    calls: AtomicU64,
    fail_from: AtomicU64,
    fail_until: AtomicU64,
    code: AtomicU32,
}

impl Probe {
    pub const fn new() -> Self {
        let (calls, code) = (AtomicU64::new(0), AtomicU32::new(0));
        Self { calls, fail_from: AtomicU64::new(0), fail_until: AtomicU64::new(0), code }
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// Lets `skip` calls pass, then fails `count` of them.
    pub fn fail(&self, skip: u64, count: u64, code: u32) {
        let from = self.calls().saturating_add(skip);
        self.fail_until.store(0, Relaxed);
        self.code.store(code, Relaxed);
        self.fail_from.store(from, Relaxed);
        self.fail_until.store(from.saturating_add(count), Relaxed);
    }

    fn pass(&self) -> Result {
        let call = self.calls.fetch_add(1, Relaxed);
        let failing = self.fail_from.load(Relaxed)..self.fail_until.load(Relaxed);
        ensure(!failing.contains(&call), Error(self.code.load(Relaxed)))
    }
}

thread_local! {
    static PER_THREAD_DEFAULT: Cell<bool> = const { Cell::new(false) };
    /// Set on the threads that run streams, where only a host function can call us.
    pub static ON_STREAM_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether the call in progress came through a `_ptsz` or `_ptds` name.
pub fn per_thread_default() -> bool {
    PER_THREAD_DEFAULT.get()
}

pub fn with_per_thread_default(call: impl FnOnce() -> u32) -> u32 {
    PER_THREAD_DEFAULT.set(true);
    let code = call();
    PER_THREAD_DEFAULT.set(false);
    code
}

pub fn enter(entry: &Entry, body: impl FnOnce() -> Result) -> u32 {
    let allowed = entry.probe.pass().and(ensure(!ON_STREAM_THREAD.get(), Error::NOT_PERMITTED));
    let allowed = allowed.and_then(|()| crate::capture::check_call(entry.name));
    allowed.and_then(|()| body()).map_or_else(|error| error.0, |()| 0)
}

/// Exports functions and lists them in `ENTRIES`.
///
/// `fn name | variant(arguments) |driver| { body }`: the optional variant treats the null stream as
/// the per-thread stream. Naming `|driver|` makes the call fail before `cuInit` and after `fork`.
macro_rules! api {
    ($(
        fn $name:ident $(| $variant:ident)? ($($arg:ident: $type:ty),* $(,)?) $(|$driver:ident|)? $body:block
    )*) => {
        pub static ENTRIES: &[&$crate::entry::Entry] = &[$(&$name::ENTRY),*];
        $(
            #[allow(non_snake_case)]
            mod $name {
                pub static ENTRY: $crate::entry::Entry = $crate::entry::Entry {
                    name: stringify!($name),
                    address: || super::$name as *const () as usize,
                    per_thread_address: &[$(|| super::$variant as *const () as usize)?],
                    probe: $crate::entry::Probe::new(),
                };
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> u32 {
                $crate::entry::enter(&$name::ENTRY, || {
                    $(let $driver = $crate::driver::get()?;)?
                    $body
                })
            }

            api!(@variant $name [$($variant)?] $($arg: $type),*);
        )*
    };
    (@variant $name:ident [] $($arg:ident: $type:ty),*) => {};
    (@variant $name:ident [$variant:ident] $($arg:ident: $type:ty),*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $variant($($arg: $type),*) -> u32 {
            // SAFETY: both names have the same contract.
            $crate::entry::with_per_thread_default(|| unsafe { $name($($arg),*) })
        }
    };
}
