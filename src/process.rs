//! The life of this process: its identity and environment, its forks and its exit.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);
static RUNNING: RwLock<()> = RwLock::new(());
static WATCHING: RwLock<()> = RwLock::new(());
static EXIT_HANDLERS: Mutex<Vec<extern "C" fn()>> = Mutex::new(Vec::new());

/// A random identity. Process ids will not do: two containers can both be pid 1.
pub(crate) fn id() -> u64 {
    static ID: OnceLock<u64> = OnceLock::new();
    *ID.get_or_init(|| {
        // SAFETY: both handlers are plain functions, and the first is async-signal-safe.
        unsafe {
            libc::pthread_atfork(None, None, Some(on_fork));
            libc::atexit(on_exit);
        }
        random()
    })
}

extern "C" fn on_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

/// Stops our threads outside the driver, which is about to be torn down.
extern "C" fn on_exit() {
    if !is_fork() {
        std::mem::forget(RUNNING.try_write_for(Duration::from_secs(1)));
    }
}

/// Has `handler` run at the exit or in [`finalize`], before our threads stop. It must do nothing if [`is_fork`].
pub(crate) fn at_exit(handler: extern "C" fn()) {
    EXIT_HANDLERS.lock().push(handler);
    // SAFETY: it is a plain function.
    unsafe { libc::atexit(handler) };
}

/// Does now what the process's exit would, for the C interface. No thread, drop or handler of ours calls the driver afterwards, as
/// the process is then treated as a fork.
#[doc(hidden)]
pub fn finalize() -> Result<()> {
    /// A thread may be in a free, which waits for the program's kernels.
    const PATIENCE: Duration = Duration::from_secs(60);
    refuse_fork()?;
    let handlers = EXIT_HANDLERS.lock().clone();
    handlers.into_iter().rev().for_each(|handler| handler());
    let stopped = RUNNING.try_write_for(PATIENCE).map(std::mem::forget);
    std::mem::forget(WATCHING.write());
    FORKED.store(true, Ordering::Relaxed);
    stopped.ok_or(Error::Timeout)
}

/// Held by a background thread while it may call CUDA or UCX. Blocks for good once the process exits.
pub(crate) fn running() -> RwLockReadGuard<'static, ()> {
    RUNNING.read()
}

/// Held by a watchdog while it touches pinned memory, which a reset of the GPU unmaps. Only [`finalize`] stops it, as a stream may
/// still need it at the exit.
pub(crate) fn watching() -> RwLockReadGuard<'static, ()> {
    WATCHING.read()
}

/// Whether [`running`] would block.
pub(crate) fn is_exiting() -> bool {
    RUNNING.try_read().is_none()
}

/// Whether all that gpulane holds belongs to a parent process. If so, none of it may be touched or freed.
#[inline]
pub(crate) fn is_fork() -> bool {
    FORKED.load(Ordering::Relaxed)
}

#[inline]
pub(crate) fn refuse_fork() -> Result<()> {
    if is_fork() { Err(Error::Forked) } else { Ok(()) }
}

/// A number that no other call, here or in another process, is likely to return. Never 0.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id()).max(1)
}

/// Bytes that nobody can guess.
pub(crate) fn unguessable<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::io("get random bytes", std::io::Error::other(cause)))?;
    Ok(bytes)
}

/// An environment variable that is set and not empty.
pub(crate) fn variable(name: &str) -> Option<std::ffi::OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// A number that no other call in this process returns. Never 0.
pub(crate) fn serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
