//! A thread for the driver calls that wait for the whole GPU, and the watchdog of waiting streams.
//!
//! A free or a handle close waits for every stream, and blocks other threads' launches meanwhile. If a stream is
//! waiting for one of those launches, neither ever ends. So such chores run only while no stream waits, and no wait
//! closes during one. That also leaves this thread free to release an overdue stream without any driver call.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::device::Device;
use super::keeping_context;
use super::stream::Stream;
use crate::process;

type Chore = Box<dyn FnOnce() + Send>;

/// Between two looks at what postponed chores wait for, of which nothing tells: a capture's end, or a peer's unmapping.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// A stream that waits until `word` reaches `value`.
pub(super) struct WaitingStream {
    pub word: &'static AtomicU32,
    pub value: u32,
    pub stream: Stream,
    pub deadline: Instant,
    /// Runs before the watchdog releases the stream. It must not call the driver or wait for a worker.
    pub on_expiry: Chore,
}

pub(super) struct ReclaimState {
    chores: VecDeque<Chore>,
    /// Chores to queue again, each with its time, in that order.
    postponed: VecDeque<(Instant, Chore)>,
    running: usize,
    pub waits: Vec<WaitingStream>,
    started: bool,
    /// When the thread will look at the waits next, if it waits with a timeout.
    next_look: Option<Instant>,
}

static STATE: Mutex<ReclaimState> = Mutex::new(ReclaimState {
    chores: VecDeque::new(),
    postponed: VecDeque::new(),
    running: 0,
    waits: Vec::new(),
    started: false,
    next_look: None,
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

/// Runs `chore` on this thread, unless a stream waits.
pub(crate) fn run_or_defer(chore: impl FnOnce() + Send + 'static) {
    if !process::is_fork() {
        let mut state = STATE.lock();
        if state.waits.is_empty() {
            return run(&mut state, chore);
        }
    }
    defer(chore);
}

/// Whether any stream waits.
pub(crate) fn holds_a_stream() -> bool {
    !STATE.lock().waits.is_empty()
}

/// Waits a short while for the deferred chores, and says whether there were any.
pub(crate) fn catch_up() -> bool {
    let (mut state, deadline) = (STATE.lock(), Instant::now() + Duration::from_secs(1));
    let busy =
        |state: &mut ReclaimState| state.waits.is_empty() && (state.running > 0 || !state.chores.is_empty());
    let any = busy(&mut state);
    CHANGED.wait_while_until(&mut state, busy, deadline);
    any
}

/// The locked state, at a moment when a wait may be added. `None` if there is no thread to watch it.
pub(super) fn lock_between_chores() -> Option<MutexGuard<'static, ReclaimState>> {
    let mut state = STATE.lock();
    CHANGED.wait_while(&mut state, |state| state.running > 0);
    start(&mut state);
    state.started.then_some(state)
}

/// The locked state, once no chore holds up work on this GPU.
pub(super) fn lock_for(device: &Device) -> MutexGuard<'static, ReclaimState> {
    let mut state = STATE.lock();
    CHANGED.wait_while(&mut state, |state| state.running > 0 && device.is_draining());
    state
}

impl ReclaimState {
    pub(super) fn add(&mut self, wait: WaitingStream) {
        if self.next_look.is_none_or(|look| wait.deadline < look) {
            CHANGED.notify_all();
        }
        self.waits.push(wait);
    }
}

/// Releases a stream, unless the watchdog has.
pub(super) fn release(word: &'static AtomicU32, value: u32) {
    word.store(value, Ordering::Release);
    let mut state = STATE.lock();
    state.waits.retain(|wait| !std::ptr::eq(wait.word, word));
    if state.waits.is_empty() && !(state.chores.is_empty() && state.postponed.is_empty()) {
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
        let now = Instant::now();
        for wait in state.waits.extract_if(.., |wait| wait.deadline <= now) {
            tracing::warn!("a stream waited past its deadline while progress was stuck; releasing it");
            (wait.on_expiry)();
            wait.word.store(wait.value, Ordering::Release);
        }
        state.next_look = state.waits.iter().map(|wait| wait.deadline).min();
        if let Some(deadline) = state.next_look {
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
