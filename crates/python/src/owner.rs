//! Keeping a Python object alive for as long as a transfer may touch its memory.

use std::time::Duration;

use crossbeam_queue::SegQueue;
use parking_lot::Mutex;
use pyo3::prelude::*;

static RELEASED: SegQueue<Py<PyAny>> = SegQueue::new();
static CALL: Mutex<PendingCall> = Mutex::new(PendingCall::Idle);

/// The state of our call on the interpreter's main thread, which frees objects if the program calls gpulane no more.
#[derive(PartialEq)]
enum PendingCall {
    Idle,
    Queued,
    Forbidden,
}

/// A reference that any thread may drop, under any lock.
///
/// The library drops buffers on its own threads, and with a worker locked. Freeing an object needs the GIL and can run
/// any Python code, so that is left to [`release`].
pub struct Owner(Option<Py<PyAny>>);

impl Owner {
    pub fn new(object: Bound<'_, PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        extern "C" fn on_main_thread(_: *mut std::ffi::c_void) -> std::ffi::c_int {
            if let Some(mut call) =
                CALL.try_lock_for(Duration::from_secs(1)).filter(|call| **call == PendingCall::Queued)
            {
                *call = PendingCall::Idle;
            }
            Python::try_attach(release);
            0
        }
        self.0.take().into_iter().for_each(|object| RELEASED.push(object));
        if crate::waiting::will_release() {
            return;
        }
        if let Some(mut call) = CALL.try_lock().filter(|call| **call == PendingCall::Idle) {
            // SAFETY: it needs no GIL, and the interpreter is alive, as `prepare_for_exit` waits for the lock.
            if unsafe { pyo3::ffi::Py_AddPendingCall(Some(on_main_thread), std::ptr::null_mut()) } == 0 {
                *call = PendingCall::Queued;
            }
        }
    }
}

/// Frees the objects that transfers have let go of.
pub fn release(py: Python<'_>) {
    while let Some(object) = RELEASED.pop() {
        object.drop_ref(py);
    }
}

/// From now on, no thread of ours calls the interpreter.
#[pyfunction]
pub fn prepare_for_exit() {
    // After a fork the lock may belong to a thread that does not exist.
    if let Some(mut call) = CALL.try_lock_for(Duration::from_secs(1)) {
        *call = PendingCall::Forbidden;
    }
}
