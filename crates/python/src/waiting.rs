//! Calling the library without the GIL, and answering Ctrl-C while it waits.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use gpulane::Error;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::deferred;
use crate::error::{Result, invalid};

/// The longest wait between two looks for a signal. Each begins with the library's 2 ms of polling.
pub const SLICE: Duration = Duration::from_millis(100);

thread_local!(static IS_DETACHED: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is within [`detached`], which ends by running the deferred tasks.
pub fn will_run_deferred() -> bool {
    IS_DETACHED.get()
}

/// Any call of the library may wait for a lock or for the driver, and those in turn for another Python thread.
pub fn detached<T: Send>(py: Python<'_>, call: impl FnOnce() -> T + Send) -> T {
    IS_DETACHED.set(true);
    let result = py.detach(call);
    IS_DETACHED.set(false);
    deferred::run(py);
    result
}

pub fn seconds(seconds: f64) -> Result<Duration> {
    if seconds >= 0.0 {
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    } else {
        Err(invalid(format!("a time must be 0 or more seconds, not {seconds}")))
    }
}

/// Repeats `test_for` until it gives true, a signal's handler raises, or `timeout` seconds have passed.
pub fn wait_until(
    py: Python<'_>,
    timeout: Option<f64>,
    mut test_for: impl FnMut(Duration) -> Result<bool> + Send,
) -> Result<()> {
    let deadline = timeout.map(seconds).transpose()?.and_then(|timeout| Instant::now().checked_add(timeout));
    loop {
        let left =
            deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        if detached(py, || test_for(left.min(SLICE)))? {
            return Ok(());
        }
        py.check_signals()?;
        if left <= SLICE {
            return Err(Error::Timeout.into());
        }
    }
}

type Errand = Box<dyn FnOnce(Python<'_>) -> PyResult<()> + Send>;

/// The Python thread that waits in [`interruptible`].
pub struct Caller(Sender<Errand>);

impl Caller {
    /// Has it run `call`. If that raises, so does `interruptible`, and this gives `None`.
    pub fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(Python<'_>) -> PyResult<T> + Send + 'static,
    ) -> Option<T> {
        let (reply, replied) = mpsc::channel();
        self.0.send(Box::new(move |py| call(py).map(|value| drop(reply.send(value))))).ok()?;
        replied.recv().ok()
    }
}

/// For a call that waits for peers and cannot be made in slices. It runs on a thread of its own, which Ctrl-C leaves behind.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce(Caller) -> gpulane::Result<T> + Send + 'static,
) -> Result<T> {
    let (errands, asked) = mpsc::channel();
    let (thread, asked) = (std::thread::Builder::new().name("gpulane-call".into()), Mutex::new(asked));
    let thread =
        thread.spawn(move || (call(Caller(errands.clone())), drop(errands)).0).map_err(PyErr::from)?;
    loop {
        match detached(py, || asked.lock().recv_timeout(SLICE)) {
            Ok(errand) => errand(py)?,
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
        }
    }
}

/// A value of the library's that is dropped without the GIL, for the reason that [`detached`] gives.
pub struct Native<T: Send>(Option<T>);

impl<T: Send> From<T> for Native<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Native<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send> Drop for Native<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| detached(py, || drop(value)));
    }
}
