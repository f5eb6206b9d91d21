//! A thread for the driver calls that wait for the whole GPU, and the watchdog of waiting streams.
//!
//! A free or a handle close waits for every stream, and blocks other threads' launches meanwhile. If a stream is
//! waiting for one of those launches, neither ever ends. So such chores run only while no stream waits, and no wait
//! closes during one. That also leaves this thread free to release an overdue stream without any driver call.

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

/// Between two looks at what postponed chores wait for, of which nothing tells: a capture's end, or a peer's unmapping.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

struct ReclaimState {
    chores: VecDeque<Chore>,
    /// Chores to queue again, each with its time, in that order.
    postponed: VecDeque<(Instant, Chore)>,
    running: usize,
    watchdog: Watchdog,
    started: bool,
}

static STATE: Mutex<ReclaimState> = Mutex::new(ReclaimState {
    chores: VecDeque::new(),
    postponed: VecDeque::new(),
    running: 0,
    watchdog: Watchdog::new(),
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

/// Runs `chore` on the reclaim thread, right after `is_ready` has said so there.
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

/// Runs `chore` on this thread, unless a stream waits.
pub(crate) fn run_or_defer(chore: impl FnOnce() + Send + 'static) {
    if !process::is_fork() {
        let mut state = STATE.lock();
        if state.watchdog.is_empty() {
            return run(&mut state, chore);
        }
    }
    defer(chore);
}

/// Whether any stream waits.
pub(crate) fn holds_a_stream() -> bool {
    !STATE.lock().watchdog.is_empty()
}

/// Waits a short while for the deferred chores, and says whether there were any.
pub(crate) fn catch_up() -> bool {
    let (mut state, deadline) = (STATE.lock(), Instant::now() + Duration::from_secs(1));
    let busy = |state: &mut ReclaimState| {
        state.watchdog.is_empty() && (state.running > 0 || !state.chores.is_empty())
    };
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

/// Releases a stream, unless the watchdog has.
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

/// If no thread can be made, the chores wait for the next try.
fn start(state: &mut ReclaimState) {
    state.started =
        state.started || std::thread::Builder::new().name("gpulane-reclaim".into()).spawn(work).is_ok();
}

fn work() {
    let mut state = STATE.lock();
    loop {
        if let Some(deadline) = state.watchdog.release_overdue() {
            CHANGED.wait_until(&mut state, deadline);
        } else if let Some(chore) = state.chores.pop_front() {
            run(&mut state, || {
                let _running = process::running();
                chore();
            });
        } else if let Some(&(due, _)) = state.postponed.front() {
            CHANGED.wait_until(&mut state, due);
            let due = state.postponed.partition_point(|&(due, _)| due <= Instant::now());
            let ReclaimState { chores, postponed, .. } = &mut *state;
            chores.extend(postponed.drain(..due).map(|(_, chore)| chore));
        } else {
            CHANGED.wait(&mut state);
        }
    }
}
