//! A thread for the driver calls that wait for the whole GPU, and the watchdog of waiting streams.
//!
//! A free or a handle close waits for every stream, and blocks other threads' launches meanwhile. If a stream is
//! waiting for one of those launches, neither ever ends. So such chores run only while no gate is closed, and no gate
//! closes during one. That also leaves this thread free to open an overdue gate without any driver call.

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
pub(super) struct ClosedGate {
    pub word: &'static AtomicU32,
    pub value: u32,
    pub stream: Stream,
    pub deadline: Instant,
    /// Runs before the watchdog opens the gate. It must not call the driver or wait for a worker.
    pub on_expiry: Chore,
}

pub(super) struct Board {
    chores: VecDeque<Chore>,
    /// Chores to queue again, each with its time, in that order.
    postponed: VecDeque<(Instant, Chore)>,
    running: usize,
    pub gates: Vec<ClosedGate>,
    started: bool,
    /// When the thread will look at the gates next, if it waits with a timeout.
    next_look: Option<Instant>,
}

static BOARD: Mutex<Board> = Mutex::new(Board {
    chores: VecDeque::new(),
    postponed: VecDeque::new(),
    running: 0,
    gates: Vec::new(),
    started: false,
    next_look: None,
});
static CHANGED: Condvar = Condvar::new();

/// Runs `chore` on the janitor's thread.
pub(crate) fn defer(chore: impl FnOnce() + Send + 'static) {
    if process::is_fork() {
        return std::mem::forget(chore);
    }
    let mut board = BOARD.lock();
    board.chores.push_back(Box::new(chore));
    start(&mut board);
    CHANGED.notify_all();
}

/// Runs `chore` on the janitor's thread, right after `is_ready` has said so there.
pub(crate) fn defer_until(
    is_ready: impl Fn() -> bool + Send + 'static,
    chore: impl FnOnce() + Send + 'static,
) {
    fn attempt(is_ready: impl Fn() -> bool + Send + 'static, chore: impl FnOnce() + Send + 'static) {
        if is_ready() {
            return chore();
        }
        let again = Box::new(move || attempt(is_ready, chore));
        BOARD.lock().postponed.push_back((Instant::now() + LOOK_AGAIN, again));
    }
    defer(move || attempt(is_ready, chore));
}

/// Runs `chore` on this thread, unless a gate is closed.
pub(crate) fn run_or_defer(chore: impl FnOnce() + Send + 'static) {
    if !process::is_fork() {
        let mut board = BOARD.lock();
        if board.gates.is_empty() {
            return run(&mut board, chore);
        }
    }
    defer(chore);
}

/// Whether any gate is closed.
pub(crate) fn holds_a_stream() -> bool {
    !BOARD.lock().gates.is_empty()
}

/// Waits a short while for the deferred chores, and says whether there were any.
pub(crate) fn catch_up() -> bool {
    let (mut board, deadline) = (BOARD.lock(), Instant::now() + Duration::from_secs(1));
    let busy = |board: &mut Board| board.gates.is_empty() && (board.running > 0 || !board.chores.is_empty());
    let any = busy(&mut board);
    CHANGED.wait_while_until(&mut board, busy, deadline);
    any
}

/// The board, at a moment when a gate may be added. `None` if there is no thread to watch it.
pub(super) fn quiet_board() -> Option<MutexGuard<'static, Board>> {
    let mut board = BOARD.lock();
    CHANGED.wait_while(&mut board, |board| board.running > 0);
    start(&mut board);
    board.started.then_some(board)
}

/// The board, once no chore holds up work on this GPU.
pub(super) fn board_for(device: &Device) -> MutexGuard<'static, Board> {
    let mut board = BOARD.lock();
    CHANGED.wait_while(&mut board, |board| board.running > 0 && device.is_draining());
    board
}

impl Board {
    pub(super) fn add(&mut self, gate: ClosedGate) {
        if self.next_look.is_none_or(|look| gate.deadline < look) {
            CHANGED.notify_all();
        }
        self.gates.push(gate);
    }
}

/// Opens a gate, unless the watchdog has.
pub(super) fn open(word: &'static AtomicU32, value: u32) {
    word.store(value, Ordering::Release);
    let mut board = BOARD.lock();
    board.gates.retain(|gate| !std::ptr::eq(gate.word, word));
    if board.gates.is_empty() && !(board.chores.is_empty() && board.postponed.is_empty()) {
        CHANGED.notify_all();
    }
}

fn run(board: &mut MutexGuard<'_, Board>, chore: impl FnOnce()) {
    board.running += 1;
    // A chore may run a user's `drop`. Its panic has been reported, and must not end the frees and the watchdog.
    MutexGuard::unlocked(board, || drop(catch_unwind(AssertUnwindSafe(|| keeping_context(chore)))));
    board.running -= 1;
    CHANGED.notify_all();
}

/// If no thread can be made, the chores wait for the next try.
fn start(board: &mut Board) {
    board.started =
        board.started || std::thread::Builder::new().name("gpulane-janitor".into()).spawn(work).is_ok();
}

fn work() {
    let mut board = BOARD.lock();
    loop {
        let now = Instant::now();
        for gate in board.gates.extract_if(.., |gate| gate.deadline <= now) {
            tracing::warn!("a stream waited past its deadline while progress was stuck; releasing it");
            (gate.on_expiry)();
            gate.word.store(gate.value, Ordering::Release);
        }
        board.next_look = board.gates.iter().map(|gate| gate.deadline).min();
        if let Some(deadline) = board.next_look {
            CHANGED.wait_until(&mut board, deadline);
        } else if let Some(chore) = board.chores.pop_front() {
            run(&mut board, || {
                let _running = process::running();
                chore();
            });
        } else if let Some(&(due, _)) = board.postponed.front() {
            CHANGED.wait_until(&mut board, due);
            let due = board.postponed.partition_point(|&(due, _)| due <= Instant::now());
            let Board { chores, postponed, .. } = &mut *board;
            chores.extend(postponed.drain(..due).map(|(_, chore)| chore));
        } else {
            CHANGED.wait(&mut board);
        }
    }
}
