//! A thread for the driver calls that wait for the whole GPU, such as frees. Each piece of such work is a chore.
//!
//! A free or a handle close waits for every stream, and blocks other threads' launches meanwhile. If a user's stream is
//! waiting for one of those launches, that is a deadlock. So chores run only while no stream waits for a transfer, and
//! no stream begins to wait during a chore.
//!
//! A plan's waits are on the GPU, and may be in a graph whose launches we do not see. So it [holds chores off](hold_off),
//! except when the user waits for memory.
//!
//! The thread is therefore idle whenever a stream waits, and runs the [watchdog](super::watchdog) then.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, MappedMutexGuard, Mutex, MutexGuard};

use super::device::Device;
use super::keeping_context;
use super::stream::Stream;
use super::watchdog::{WaitingStream, Watchdog};
use crate::process;

type Chore = Box<dyn FnOnce() + Send>;

/// How often the condition of a postponed chore is polled. Nothing signals the end of a graph capture, or that a peer
/// has unmapped memory.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

struct ReclaimState {
    chores: VecDeque<Chore>,
    /// Chores whose condition was false, each with the time of its next try, earliest first.
    postponed: VecDeque<(Instant, Chore)>,
    /// Chores that are running now, on any thread.
    running: usize,
    watchdog: Watchdog,
    /// The [`HoldOff`]s that exist, and the threads that overrule them just now.
    hold_offs: usize,
    insisting: usize,
    started: bool,
}

impl ReclaimState {
    fn may_run(&self) -> bool {
        self.watchdog.is_empty() && (self.hold_offs == 0 || self.insisting > 0)
    }

    /// Queues the postponed chores whose time has come, and says whether there were any.
    fn resume_due(&mut self) -> bool {
        let due = self.postponed.partition_point(|&(due, _)| due <= Instant::now());
        self.chores.extend(self.postponed.drain(..due).map(|(_, chore)| chore));
        due > 0
    }
}

static STATE: Mutex<ReclaimState> = Mutex::new(ReclaimState {
    chores: VecDeque::new(),
    postponed: VecDeque::new(),
    running: 0,
    watchdog: Watchdog::new(),
    hold_offs: 0,
    insisting: 0,
    started: false,
});
static CHANGED: Condvar = Condvar::new();

/// Runs `chore` on the reclaim thread.
pub(crate) fn defer(chore: impl FnOnce() + Send + 'static) {
    if process::is_fork() {
        return std::mem::forget(chore);
    }
    let mut state = STATE.lock();
    state.chores.push_back(Box::new(chore));
    start(&mut state);
    CHANGED.notify_all();
}

/// Polls `is_ready` on the reclaim thread, and runs `chore` there as soon as it returns true.
pub(crate) fn defer_until(
    is_ready: impl Fn() -> bool + Send + 'static,
    chore: impl FnOnce() + Send + 'static,
) {
    fn attempt(is_ready: impl Fn() -> bool + Send + 'static, chore: impl FnOnce() + Send + 'static) {
        if is_ready() {
            return chore();
        }
        let again = Box::new(move || attempt(is_ready, chore));
        STATE.lock().postponed.push_back((Instant::now() + LOOK_AGAIN, again));
    }
    defer(move || attempt(is_ready, chore));
}

/// Runs `chore` on the reclaim thread, with the context of `stream` current, once that is not capturing a graph.
///
/// # Safety
/// `stream` stays alive until `chore` has run, as it does if `chore` owns it.
pub(crate) unsafe fn defer_past_capture(stream: Stream, chore: impl FnOnce() + Send + 'static) {
    defer_until(
        move || !stream.is_capturing(),
        move || {
            let _current = stream.enter();
            chore();
        },
    );
}

/// Runs `chore` on this thread. If a stream is waiting for a transfer, it defers it instead.
pub(crate) fn run_or_defer(chore: impl FnOnce() + Send + 'static) {
    if !process::is_fork() {
        let mut state = STATE.lock();
        if state.may_run() {
            return run(&mut state, chore);
        }
    }
    defer(chore);
}

/// Runs `call` on this thread as a chore, or gives `None` if a stream is waiting for a transfer.
pub(crate) fn try_run<T>(call: impl FnOnce() -> T) -> Option<T> {
    let (mut state, mut result) = (STATE.lock(), None);
    if state.may_run() {
        run(&mut state, || result = Some(call()));
    }
    result
}

/// Whether any user's stream is waiting for a transfer. No chore runs meanwhile.
pub(crate) fn holds_a_stream() -> bool {
    !STATE.lock().may_run()
}

/// No chore begins until it is dropped.
pub(crate) struct HoldOff(());

/// Whether there are chores that a [`HoldOff`] may be keeping from running.
pub(crate) fn is_held_off() -> bool {
    let state = STATE.lock();
    state.hold_offs > 0 && !(state.chores.is_empty() && state.postponed.is_empty())
}

/// It first waits for any chore that is running.
pub(crate) fn hold_off() -> HoldOff {
    let mut state = STATE.lock();
    state.hold_offs += 1;
    CHANGED.wait_while(&mut state, |state| state.running > 0);
    HoldOff(())
}

impl Drop for HoldOff {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        state.hold_offs -= 1;
        if !(state.chores.is_empty() && state.postponed.is_empty()) {
            CHANGED.notify_all();
        }
    }
}

/// Chores run in spite of every [`HoldOff`] until it is dropped, as the user's own free would.
pub(crate) struct Insisting(());

pub(crate) fn insist() -> Insisting {
    STATE.lock().insisting += 1;
    CHANGED.notify_all();
    Insisting(())
}

impl Drop for Insisting {
    fn drop(&mut self) {
        STATE.lock().insisting -= 1;
    }
}

/// Waits up to a second for the deferred chores to end, and returns whether there were any that could run.
///
/// Call it when an allocation or a mapping fails, as a deferred free may make room for a second try.
pub(crate) fn catch_up() -> bool {
    let (mut state, deadline) = (STATE.lock(), Instant::now() + Duration::from_secs(1));
    if state.hold_offs == 0 && state.resume_due() {
        CHANGED.notify_all();
    }
    let busy = |state: &mut ReclaimState| state.may_run() && (state.running > 0 || !state.chores.is_empty());
    let any = busy(&mut state);
    CHANGED.wait_while_until(&mut state, busy, deadline);
    any
}

/// Has the watchdog watch a wait that is about to be queued. It first waits for any chore that is running.
///
/// Returns `false`, and watches nothing, if the thread cannot be started.
#[must_use]
pub(super) fn watch(wait: WaitingStream) -> bool {
    let mut state = STATE.lock();
    CHANGED.wait_while(&mut state, |state| state.running > 0);
    start(&mut state);
    if state.started && state.watchdog.add(wait) {
        CHANGED.notify_all();
    }
    state.started
}

/// Locks the watchdog for reading. It first waits for any chore that blocks work on `device`.
pub(super) fn watchdog_for(device: &Device) -> MappedMutexGuard<'static, Watchdog> {
    let mut state = STATE.lock();
    CHANGED.wait_while(&mut state, |state| state.running > 0 && device.is_draining());
    MutexGuard::map(state, |state| &mut state.watchdog)
}

/// Releases the stream that waits on `word`, and stops watching it. The watchdog may have done both already.
pub(super) fn release(word: &'static AtomicU32, value: u32) {
    word.store(value, Ordering::Release);
    let mut state = STATE.lock();
    state.watchdog.remove(word);
    if state.watchdog.is_empty() && !(state.chores.is_empty() && state.postponed.is_empty()) {
        CHANGED.notify_all();
    }
}

fn run(state: &mut MutexGuard<'_, ReclaimState>, chore: impl FnOnce()) {
    state.running += 1;
    // A chore may run a user's `drop`. Its panic has been reported, and must not end the frees and the watchdog.
    MutexGuard::unlocked(state, || drop(catch_unwind(AssertUnwindSafe(|| keeping_context(chore)))));
    state.running -= 1;
    CHANGED.notify_all();
}

/// Starts the thread, if it is not running. If that fails, the chores stay queued and the next call tries again.
fn start(state: &mut ReclaimState) {
    state.started =
        state.started || std::thread::Builder::new().name("gpulane-reclaim".into()).spawn(work).is_ok();
}

fn work() {
    let mut state = STATE.lock();
    loop {
        if let Some(deadline) = state.watchdog.release_overdue() {
            CHANGED.wait_until(&mut state, deadline);
        } else if !state.may_run() {
            CHANGED.wait(&mut state);
        } else if let Some(chore) = state.chores.pop_front() {
            run(&mut state, || {
                let _running = process::running();
                chore();
            });
        } else if let Some(&(due, _)) = state.postponed.front() {
            CHANGED.wait_until(&mut state, due);
            state.resume_due();
        } else {
            CHANGED.wait(&mut state);
        }
    }
}
