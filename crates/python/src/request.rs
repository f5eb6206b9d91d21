//! One Python class for transfers and collectives in flight.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use gpulane::{Buffers, Error, Failure, Pending};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyGenericAlias, PyType};

use crate::context::refuse_fork;
use crate::endpoint::Endpoint;
use crate::error::{Raised, Result};
use crate::messages::Received;
use crate::waiting::{SLICE, detached, wait_until};

/// What a request gives.
pub enum Output {
    Nothing,
    Received(gpulane::Received),
    Bytes(Vec<u8>, gpulane::Received),
    Endpoint(gpulane::Endpoint),
    Word(u64),
}

struct Failed {
    error: Error,
    /// Whether a peer or a GPU may still touch the array.
    is_in_use: bool,
}

impl Failed {
    fn raise(&self) -> Raised {
        let warning =
            if self.is_in_use { "; a peer may still write the array, so do not use it again" } else { "" };
        Raised::with_suffix(self.error.clone(), warning)
    }
}

type Outcome = std::result::Result<Output, Failed>;

trait Running: Send {
    fn test_for(&mut self, timeout: Duration) -> bool;
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome>;
    fn cancel(&mut self);
}

fn poll<T, B>(
    future: &mut (impl Future<Output = std::result::Result<T, Failure<B>>> + Unpin),
    waker: &Waker,
) -> Poll<std::result::Result<T, Failed>> {
    Pin::new(future).poll(&mut Context::from_waker(waker)).map_err(|failure| Failed {
        error: failure.error().clone(),
        is_in_use: failure.into_buffer().is_none(),
    })
}

impl<B: Send, T: Send> Running for (gpulane::Request<B, T>, fn(T) -> Output) {
    fn test_for(&mut self, timeout: Duration) -> bool {
        if timeout.is_zero() { self.0.test() } else { self.0.test_for(timeout) }
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        poll(&mut self.0, waker).map_ok(self.1)
    }

    fn cancel(&mut self) {
        self.0.cancel();
    }
}

impl<B: Buffers + Send> Running for Pending<B> {
    fn test_for(&mut self, timeout: Duration) -> bool {
        if timeout.is_zero() { self.test() } else { Pending::test_for(self, timeout) }
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        poll(self, waker).map_ok(|_| Output::Nothing)
    }

    /// The other ranks need it to go on.
    fn cancel(&mut self) {}
}

/// The tokens of the requests that have callbacks and may have ended.
static WOKEN: SegQueue<usize> = SegQueue::new();
/// The thread that runs the callbacks.
static WATCHER: OnceLock<std::thread::Thread> = OnceLock::new();

struct Token(usize);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        WOKEN.push(self.0);
        WATCHER.get().inspect(|watcher| watcher.unpark());
    }
}

/// Waits for the token of a request that may have ended. Only one thread calls it.
#[pyfunction]
pub fn next_woken(py: Python<'_>) -> usize {
    WATCHER.get_or_init(std::thread::current);
    // Unlike `detached`, this frees nothing. The exit may stop the thread here, which another library's destructor does not survive.
    py.detach(|| {
        loop {
            match WOKEN.pop() {
                Some(token) => return token,
                None => std::thread::park(),
            }
        }
    })
}

#[pyclass(frozen, module = "gpulane")]
pub struct Request {
    running: Mutex<Option<Box<dyn Running>>>,
    result: OnceLock<Outcome>,
    /// Set once it has a callback or is awaited.
    waker: OnceLock<Waker>,
    polling: Mutex<()>,
    /// A receive that nobody can wait for is cancelled, as the program still has the array and may use it otherwise.
    is_receive: bool,
}

impl Request {
    fn with(running: Option<Box<dyn Running>>, result: OnceLock<Outcome>) -> Self {
        Self {
            running: running.into(),
            result,
            waker: OnceLock::new(),
            polling: Mutex::new(()),
            is_receive: false,
        }
    }

    pub fn giving<B: Send, T: Send + 'static>(
        request: gpulane::Request<B, T>,
        output: fn(T) -> Output,
    ) -> Self {
        Self::with(Some(Box::new((request, output))), OnceLock::new())
    }

    pub fn new<B: Send>(request: gpulane::Request<B>) -> Self {
        Self::giving(request, |_| Output::Nothing)
    }

    pub fn collective<B: Buffers + Send + 'static>(pending: Pending<B>) -> Self {
        Self::with(Some(Box::new(pending)), OnceLock::new())
    }

    pub fn ended() -> Self {
        Self::with(None, Ok(Output::Nothing).into())
    }

    pub fn receiving(mut self) -> Self {
        self.is_receive = true;
        self
    }

    /// A message that a receive has begun to take goes to the next one.
    fn give_up(&self, running: Option<Box<dyn Running>>) {
        if let Some(mut running) = running.filter(|_| self.is_receive) {
            running.cancel();
            self.result.get_or_init(|| Err(Failed { error: Error::Cancelled, is_in_use: false }));
        }
    }

    fn collect(&self, running: &mut Option<Box<dyn Running>>, waker: &Waker) {
        if let Some(Poll::Ready(result)) = running.as_mut().map(|running| running.poll(waker)) {
            self.result.get_or_init(|| result);
            *running = None;
        }
    }

    /// Runs `step`, which says whether it has ended, unless another thread is at it for longer than `patience`.
    fn advance(
        &self,
        patience: Duration,
        step: impl FnOnce(&mut (dyn Running + 'static)) -> bool,
    ) -> Result<bool> {
        let Some(mut running) = self.running.try_lock_for(patience) else {
            return refuse_fork().map(|()| false);
        };
        if running.as_deref_mut().is_some_and(step) {
            self.collect(&mut running, Waker::noop());
        }
        parking_lot::MutexGuard::unlock_fair(running);
        // A wait replaces the callbacks' waker with its own.
        self.waker.get().inspect(|waker| waker.wake_by_ref());
        Ok(true)
    }

    fn test_for(&self, timeout: Duration) -> Result<bool> {
        self.advance(timeout, |running| running.test_for(timeout))?;
        Ok(self.result.get().is_some())
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> Result<bool> {
        Ok(self.result.get().is_some() || detached(py, || self.test_for(Duration::ZERO))?)
    }

    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Py<PyAny>> {
        if self.result.get().is_none() {
            wait_until(py, timeout, |slice| self.test_for(slice))?;
        }
        Ok(match self.result.get().expect("it has ended").as_ref().map_err(Failed::raise)? {
            Output::Nothing => Ok(py.None()),
            Output::Received(received) => Received(*received).into_py_any(py),
            Output::Bytes(bytes, received) => (PyBytes::new(py, bytes), Received(*received)).into_py_any(py),
            Output::Endpoint(endpoint) => Endpoint::new(endpoint.clone()).into_py_any(py),
            Output::Word(word) => word.into_py_any(py),
        }?)
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        wait_until(py, None, |_| self.advance(SLICE, |running| (running.cancel(), false).1))
    }

    /// As `test`. If it has not ended, [`next_woken`] gives `token` when it may have.
    fn _test_or_wake(&self, py: Python<'_>, token: usize) -> Result<bool> {
        refuse_fork()?;
        let waker = self.waker.get_or_init(|| Arc::new(Token(token)).into());
        detached(py, || {
            let _only_poller = self.polling.lock();
            // Any other holder of this lock wakes us afterwards.
            self.running.try_lock().map(|mut running| self.collect(&mut running, waker))
        });
        Ok(self.result.get().is_some())
    }

    /// Does what dropping it would.
    fn _abandon(&self, py: Python<'_>) -> Result<()> {
        if self.is_receive {
            wait_until(py, None, |_| {
                Ok(self.running.try_lock_for(SLICE).map(|mut running| self.give_up(running.take())).is_some())
            })?;
            self.waker.get().inspect(|waker| waker.wake_by_ref());
        }
        Ok(())
    }

    fn add_done_callback(this: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        this.py().import("gpulane._callbacks")?.call_method1("add", (this, callback)).map(drop)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("gpulane._callbacks")?.call_method1("result_of", (this,))?.call_method0("__await__")
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class, item)
    }

    fn __repr__(&self) -> String {
        match self.result.get() {
            None => "<gpulane.Request running>".into(),
            Some(Ok(_)) => "<gpulane.Request done>".into(),
            Some(Err(Failed { error, .. })) => format!("<gpulane.Request failed: {error}>"),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(running) = self.running.get_mut().take() {
            Python::try_attach(|py| detached(py, || self.give_up(Some(running))));
        }
    }
}
