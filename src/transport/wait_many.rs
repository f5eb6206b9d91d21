//! Waiting for many requests at once.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::task::AtomicWaker;

use super::config::deadline_after;
use super::core::State;
use super::request::{Failure, Request};
use super::worker::Worker;
use crate::process;

/// A waker for a thread that progresses a worker while it waits.
#[derive(Default)]
struct Bell {
    has_rung: AtomicBool,
    sleeper: AtomicWaker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::SeqCst);
        self.sleeper.wake();
    }
}

impl Bell {
    /// Progresses `worker` until the bell rings or `has_news`, and says whether that was before the deadline.
    fn wait(&self, worker: &Worker, deadline: Instant, mut has_news: impl FnMut(&State) -> bool) -> bool {
        let has_rung = || self.has_rung.load(Ordering::SeqCst);
        let before_sleep = |state: &mut State, waker: &Waker, on: bool| {
            state.watch(waker, on);
            self.sleeper.register(waker);
            if on && has_rung() {
                waker.wake_by_ref();
            }
        };
        let check = |state: &mut State| (has_rung() || has_news(state)).then_some(());
        let in_time = worker.shared().wait(Some(deadline), check, before_sleep).is_some();
        self.has_rung.store(false, Ordering::SeqCst);
        in_time
    }
}

/// Waits until one of the requests has ended, removes it, and gives its index with its result.
///
/// It gives `None` if there are no requests, or after `timeout`, which may be [`Duration::MAX`]. The others go on either
/// way. They may be of different workers. Each call looks at them all: for thousands, use a [`CompletionQueue`].
///
/// ```
/// # use std::time::Duration;
/// # let worker = gpulane::Context::host()?.worker()?;
/// # let peer = worker.connect(&worker.address()?)?;
/// let mut receives = vec![worker.recv(1, vec![0u8]), worker.recv(2, vec![0u8])];
/// peer.send(2, vec![7u8]).wait()?;
/// let (index, result) = gpulane::wait_any(&mut receives, Duration::from_secs(10)).expect("one has a message");
/// assert_eq!((index, result?.0, receives.len()), (1, vec![7], 1));
/// # Ok::<(), gpulane::Error>(())
/// ```
pub fn wait_any<B: Send, T>(
    requests: &mut Vec<Request<B, T>>,
    timeout: Duration,
) -> Option<(usize, Result<T, Failure<B>>)> {
    let (deadline, bell) = (deadline_after(timeout), Arc::<Bell>::default());
    let index = loop {
        let Some((worker, _)) = requests.first()?.op().filter(|_| !process::is_fork()) else { break 0 };
        // This thread progresses the first request's worker. The others' ring the bell.
        let (worker, waker) = (worker.clone(), Waker::from(bell.clone()));
        let is_near = |request: &Request<B, T>| request.op().is_some_and(|(own, _)| own.id() == worker.id());
        if let Some(index) =
            requests.iter_mut().position(|request| !is_near(request) && request.test_or_wake(&waker))
        {
            break index;
        }
        let mut ended = None;
        let has_ended = |state: &State| {
            let has_result =
                |request: &Request<B, T>| request.op().is_some_and(|(_, op)| state.has_result(op));
            ended = requests.iter().position(|request| is_near(request) && has_result(request));
            ended.is_some()
        };
        let in_time = bell.wait(&worker, deadline, has_ended);
        match ended {
            Some(index) => break index,
            None if in_time => {}
            None => return None,
        }
    };
    Some((index, requests.remove(index).wait()))
}

/// Waits for all the requests, and gives their results in their order.
///
/// Those that have not ended after `timeout` are given up, as by [`Request::wait_timeout`].
pub fn wait_all<B: Send + 'static, T>(
    requests: impl IntoIterator<Item = Request<B, T>>,
    timeout: Duration,
) -> Vec<Result<T, Failure<B>>> {
    // A lazy iterator must post them all before the first is waited for.
    let mut requests = Vec::from_iter(requests);
    Request::give_up_at(&mut requests, deadline_after(timeout));
    requests.into_iter().map(Request::wait).collect()
}

/// Gives the results of any number of requests as they end. Those that have not ended cost it nothing.
///
/// It takes any future. So an `async` block can label a request, chain several, or make requests of different types into
/// one type of result. No async runtime is needed. Dropping the queue drops the requests.
///
/// ```
/// # let worker = gpulane::Context::host()?.worker()?;
/// # let peer = worker.connect(&worker.address()?)?;
/// let mut queue = gpulane::CompletionQueue::new(&worker);
/// for tag in 0..1000 {
///     let receive = worker.recv(tag, vec![0u8]);
///     queue.push(async move { (tag, receive.await) });
/// }
/// peer.send(700, vec![7u8]).wait()?;
/// let (tag, result) = queue.wait().expect("the queue is not empty");
/// assert_eq!((tag, result?.0), (700, vec![7]));
/// # Ok::<(), gpulane::Error>(())
/// ```
pub struct CompletionQueue<'a, T> {
    worker: Worker,
    pending: FuturesUnordered<BoxFuture<'a, T>>,
    bell: Arc<Bell>,
}

impl<'a, T> CompletionQueue<'a, T> {
    /// An empty queue. A thread that waits on it progresses `worker`. Other workers' requests end too, a little later.
    pub fn new(worker: &Worker) -> Self {
        Self { worker: worker.clone(), pending: FuturesUnordered::new(), bell: Arc::default() }
    }

    /// Adds a request, or any other future.
    pub fn push(&mut self, request: impl Future<Output = T> + Send + 'a) {
        self.pending.push(Box::pin(request));
    }

    /// How many have yet to give their results.
    pub fn len(&self) -> usize {
        self.pending.len()
    }

    /// Whether none has.
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Makes some progress, and gives a result if there is one.
    pub fn test(&mut self) -> Option<T> {
        self.worker.progress();
        self.poll()
    }

    /// Waits for the next result. It gives `None` if the queue is empty.
    pub fn wait(&mut self) -> Option<T> {
        self.test_for(Duration::MAX)
    }

    /// As [`wait`](Self::wait), but also gives `None` after `timeout`. The requests go on.
    pub fn test_for(&mut self, timeout: Duration) -> Option<T> {
        let (deadline, mut in_time) = (deadline_after(timeout), true);
        loop {
            let result = self.poll();
            if result.is_some() || self.is_empty() || !in_time || process::is_fork() {
                return result;
            }
            in_time = self.bell.wait(&self.worker, deadline, |_| false) && Instant::now() < deadline;
        }
    }

    /// As [`wait`](Self::wait), for async code. It is cancel-safe.
    pub async fn next(&mut self) -> Option<T> {
        self.pending.next().await
    }

    fn poll(&mut self) -> Option<T> {
        let waker = Waker::from(self.bell.clone());
        match self.pending.poll_next_unpin(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => result,
            Poll::Pending => None,
        }
    }
}

impl<T> fmt::Debug for CompletionQueue<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("len", &self.len()).finish_non_exhaustive()
    }
}
