//! What the library's threads need of the interpreter: freeing objects, and logging.
//!
//! The library drops buffers and warns on its own threads, and with a worker locked. Both need the GIL and can run any Python code,
//! so they are queued for a thread that has the one and holds no lock.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use parking_lot::Mutex;
use pyo3::prelude::*;

enum Task {
    Free(Py<PyAny>),
    Warn(String),
}

static TASKS: SegQueue<Task> = SegQueue::new();
static CALL: Mutex<PendingCall> = Mutex::new(PendingCall::Idle);

/// After a fork, the lock of [`CALL`] may belong to a thread that does not exist.
const PATIENCE: Duration = Duration::from_secs(1);

/// The state of our call on the interpreter's main thread, which runs the tasks if the program calls gpulane no more.
#[derive(PartialEq)]
enum PendingCall {
    Idle,
    Queued,
    Forbidden,
}

extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
    if let Some(mut call) = CALL.try_lock_for(PATIENCE).filter(|call| **call == PendingCall::Queued) {
        *call = PendingCall::Idle;
    }
    Python::try_attach(run);
    0
}

fn defer(task: Task) {
    TASKS.push(task);
    if crate::waiting::will_run_deferred() {
        return;
    }
    if let Some(mut call) = CALL.try_lock().filter(|call| **call == PendingCall::Idle) {
        // SAFETY: it needs no GIL, and the interpreter is alive, as `prepare_for_exit` waits for the lock.
        if unsafe { pyo3::ffi::Py_AddPendingCall(Some(on_main_thread), std::ptr::null_mut()) } == 0 {
            *call = PendingCall::Queued;
        }
    }
}

pub fn run(py: Python<'_>) {
    while let Some(task) = TASKS.pop() {
        match task {
            Task::Free(object) => object.drop_ref(py),
            Task::Warn(text) => {
                let logger =
                    py.import("logging").and_then(|logging| logging.call_method1("getLogger", ("gpulane",)));
                _ = logger.and_then(|logger| logger.call_method1("warning", ("gpulane: %s", text.trim())));
            }
        }
    }
}

/// From now on, no thread of ours calls the interpreter.
#[pyfunction]
pub fn prepare_for_exit() {
    if let Some(mut call) = CALL.try_lock_for(PATIENCE) {
        *call = PendingCall::Forbidden;
    }
}

/// Keeps an object alive for as long as a transfer may touch its memory. Any thread may drop it, under any lock.
pub struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub fn new(object: Bound<'_, PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.take().map(Task::Free).into_iter().for_each(defer);
    }
}

/// Each write is one of the library's warnings.
struct Warnings;

impl std::io::Write for Warnings {
    fn write(&mut self, text: &[u8]) -> std::io::Result<usize> {
        defer(Task::Warn(String::from_utf8_lossy(text).into_owned()));
        Ok(text.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Passes the library's warnings to Python's logger `gpulane`.
pub fn log_warnings() {
    let bare = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    _ = bare
        .with_max_level(tracing_subscriber::filter::LevelFilter::WARN)
        .with_writer(|| Warnings)
        .try_init();
}
