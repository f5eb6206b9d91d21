//! A transfer in flight.

use std::borrow::Cow;
use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

use super::config::deadline_after;
use super::core::{Collected, GRACE, OpId, Outcome, State};
use super::message::Received;
use super::runtime::{Locked, Shared};
use super::worker::Worker;
use crate::{Error, process};

/// Makes a request's output from its buffer. It gets the request's own handle of the worker, if there is one to give.
pub(super) type Finish<B, T> = fn(B, &Outcome, Cow<Worker>) -> T;

/// A receive, which gives its buffer back with what arrived.
pub type RecvRequest<B> = Request<B, (B, Received)>;

/// An operation in flight. It owns the buffer `B`, and gives `T` when it succeeds.
///
/// [`wait`](Self::wait) for it, [`test`](Self::test) it, or await it under any runtime.
///
/// Dropping or forgetting it is safe, and each call that makes one says what a drop does to it, as happens in a
/// `select!` or a timeout. A call is *cancel-safe* if dropping its request and calling again loses and repeats nothing.
/// A dropped send, put, get or atomic goes on while its worker lives. A dropped receive gives its
/// message to the next receive, unless [`test`](Self::test) has already said that it has ended.
///
/// ```
/// let worker = gpulane::Context::host()?.worker()?;
/// let nobody_sends = worker.recv(7, vec![0u8; 64]);
/// let failure = nobody_sends.wait_timeout(std::time::Duration::from_millis(1)).unwrap_err();
/// assert!(matches!(failure.error(), gpulane::Error::Timeout));
/// assert_eq!(failure.into_buffer(), Some(vec![0; 64]));
/// # Ok::<(), gpulane::Error>(())
/// ```
#[must_use = "a request tells whether the transfer succeeded, and holds its buffer"]
pub struct Request<B: Send + 'static, T = B>(Stage<B, T>);

/// With the tag in a word of its own, moves copy whole fields. Copies that straddle fresh stores stall.
#[repr(u64)]
enum Stage<B, T> {
    Running { worker: Worker, op: OpId, buffer: B, finish: Finish<B, T> },
    Ended(Result<T, Failure<B>>),
    Taken,
}

/// Waits until an op ends. If it has succeeded, it is collected.
fn succeeds(worker: &Shared, op: OpId, outcome: &mut Outcome) -> bool {
    !process::is_fork()
        && worker.wait(
            None,
            #[inline(always)]
            |state| state.collect_success(op, outcome),
            waking(op),
        ) == Some(true)
}

/// Makes one round of progress, unless `collect` has a result without.
#[inline]
fn test_once(worker: &Shared, collect: impl Fn(&mut State) -> Option<Collected>) -> Option<Collected> {
    worker.help_siblings();
    let mut state = worker.lock_to_poll();
    collect(&mut state).or_else(|| {
        state.round(State::test_round);
        collect(&mut state)
    })
}

#[inline]
fn waking(op: OpId) -> impl Fn(&mut State, &Waker, bool) {
    move |state, waker, on| state.set_waker(op, on.then_some(waker))
}

impl<B: Send + 'static, T> Unpin for Request<B, T> {}

impl<B: Send + 'static, T> Request<B, T> {
    #[inline(always)]
    pub(super) fn running(worker: &Worker, op: OpId, buffer: B, finish: Finish<B, T>) -> Self {
        Self(Stage::Running { worker: worker.clone(), op, buffer, finish })
    }

    /// Releases the lock under which it was posted. That may call wakers, and if one panics, only a request keeps the buffer
    /// for its op.
    #[inline(always)]
    pub(super) fn unlocking(self, state: Locked<'_>) -> Self {
        drop(state);
        self
    }

    #[inline(always)]
    pub(super) fn done(output: T) -> Self {
        Self(Stage::Ended(Ok(output)))
    }

    #[inline(always)]
    pub(super) fn failed(error: Error, buffer: B) -> Self {
        Self(Stage::Ended(Err(Failure { error: Box::new(error), buffer: Some(buffer) })))
    }

    /// Runs `step` if the op is still running, and says whether the request has now ended.
    #[inline]
    fn advance(&mut self, step: impl FnOnce(&Worker, OpId) -> Option<Collected>) -> bool {
        let Stage::Running { worker, op, .. } = &self.0 else { return true };
        let collected = if process::is_fork() {
            Some(Collected::Failed(Box::new(Error::Forked)))
        } else {
            step(worker, *op)
        };
        let Some(collected) = collected else { return false };
        if let Stage::Running { worker, op, buffer, finish } = std::mem::replace(&mut self.0, Stage::Taken) {
            self.0 = Stage::Ended(match collected {
                Collected::Done(outcome) => Ok(finish(buffer, &outcome, Cow::Owned(worker))),
                Collected::Failed(error) => Err(Failure { error, buffer: Some(buffer) }),
                Collected::Held(error) => {
                    worker.shared().lock().detach(op, Box::new(buffer));
                    Err(Failure { error, buffer: None })
                }
            });
        }
        true
    }

    #[inline]
    fn block(&mut self, deadline: Option<Instant>) -> bool {
        self.advance(|worker, op| worker.shared().wait(deadline, |state| state.collect(op), waking(op)))
    }

    #[inline]
    fn take(&mut self) -> Result<T, Failure<B>> {
        match std::mem::replace(&mut self.0, Stage::Taken) {
            Stage::Ended(result) => result,
            _ => Err(Failure {
                error: Box::new(Error::invalid("the request has already given its result")),
                buffer: None,
            }),
        }
    }

    #[inline(never)]
    pub(super) fn wait_in_place(&mut self) -> Result<T, Failure<B>> {
        self.block(None);
        self.take()
    }

    /// Its op, unless it is known to have ended.
    pub(super) fn op(&self) -> Option<(&Worker, OpId)> {
        if let Stage::Running { worker, op, .. } = &self.0 { Some((worker, *op)) } else { None }
    }

    /// For a request that could not be posted.
    pub(super) fn into_failure(mut self) -> Failure<B> {
        self.take().err().expect("it has failed")
    }

    /// For a request that nobody has waited for.
    pub(super) fn buffer(&self) -> &B {
        let Stage::Running { buffer, .. } = &self.0 else { unreachable!("it is running") };
        buffer
    }

    pub(super) fn buffer_mut(&mut self) -> &mut B {
        let Stage::Running { buffer, .. } = &mut self.0 else { unreachable!("it is running") };
        buffer
    }

    /// Makes some progress, and says whether the request has ended. If so, [`wait`](Self::wait) returns at once.
    #[inline]
    pub fn test(&mut self) -> bool {
        self.advance(|worker, op| test_once(worker.shared(), |state| state.collect(op)))
    }

    /// Its result, if it is known to have ended. It makes no progress, and leaves a busy worker alone.
    pub(crate) fn peek(&mut self) -> Option<Result<T, Error>> {
        let has_ended = self.advance(|worker, op| worker.shared().try_lock(false)?.collect(op));
        has_ended.then(|| Ok(self.take()?))
    }

    /// Gives it up as a deadline and its time of grace would, without waiting for it to end.
    pub(crate) fn time_out(&mut self) {
        self.advance(|worker, op| {
            let mut state = worker.shared().lock();
            state.collect(op).or_else(|| state.time_out(op).then(|| state.stop_waiting(op))?)
        });
    }

    /// As [`test`](Self::test). If it has not ended, `waker` is woken when it may have.
    pub(super) fn test_or_wake(&mut self, waker: &Waker) -> bool {
        let mut is_reclaiming = false;
        let mut await_news = |worker: &Worker, op| {
            let mut state = worker.shared().lock();
            state.collect(op).or_else(|| {
                state.set_waker(op, Some(waker));
                is_reclaiming = state.is_reclaiming(op);
                None
            })
        };
        let mut ended = self.test() || self.advance(&mut await_news);
        if is_reclaiming {
            // That copy waits for nothing, and takes no longer than one between host buffers, which blocks too.
            ended = self.test_for(GRACE);
            (!ended).then(|| waker.wake_by_ref());
        }
        ended
    }

    /// As [`test`](Self::test), but waits up to `timeout`. The request goes on if it has not ended by then.
    pub fn test_for(&mut self, timeout: Duration) -> bool {
        self.block(Some(deadline_after(timeout)))
    }

    /// For the C interface: `wait_released` with a timeout, after which the request goes on.
    #[doc(hidden)]
    pub fn test_released(&mut self, timeout: Duration) -> bool {
        self.advance(|worker, op| {
            if timeout.is_zero() {
                return test_once(worker.shared(), |state| state.collect_released(op));
            }
            worker.shared().wait(
                Some(deadline_after(timeout)),
                |state| state.collect_released(op),
                waking(op),
            )
        })
    }

    /// For the C interface: whether it is known to have ended, as one is that could not be posted. It makes no progress.
    #[doc(hidden)]
    #[inline]
    pub fn has_ended(&self) -> bool {
        !matches!(self.0, Stage::Running { .. })
    }

    /// Waits for the result. It polls for a while, then sleeps.
    #[inline(always)]
    pub fn wait(self) -> Result<T, Failure<B>> {
        self.wait_or(Self::wait_in_place)
    }

    /// As [`wait`](Self::wait), but a failure always has its buffer: it waits until no peer and no GPU can touch that. It is
    /// for memory that gpulane cannot keep. A stopped peer delays it for as long as it is stopped.
    #[inline(always)]
    pub fn wait_released(self) -> Result<T, Failure<B>> {
        self.wait_or(|this| {
            this.test_released(Duration::MAX);
            this.take()
        })
    }

    /// `has_failed` collects an op that has not succeeded.
    #[inline(always)]
    fn wait_or(self, has_failed: fn(&mut Self) -> Result<T, Failure<B>>) -> Result<T, Failure<B>> {
        // No call sees the request's address, so its fields can stay in registers, and `finish` can be inlined. If a waker
        // panics, the buffer is leaked.
        let (this, mut outcome) = (ManuallyDrop::new(self), Outcome::default());
        let has_succeeded = matches!(&this.0, Stage::Running { worker, op, .. } if succeeds(worker.shared(), *op, &mut outcome));
        // SAFETY: the request is never dropped or used again.
        match unsafe { std::ptr::read(&this.0) } {
            Stage::Running { worker, buffer, finish, .. } if has_succeeded => {
                Ok(finish(buffer, &outcome, Cow::Owned(worker)))
            }
            Stage::Running { worker, op, buffer, finish } => {
                has_failed(&mut Self(Stage::Running { worker, op, buffer, finish }))
            }
            Stage::Ended(result) => result,
            Stage::Taken => Self(Stage::Taken).take(),
        }
    }

    /// Waits for the result, and gives the transfer up with [`Error::Timeout`] after `timeout`.
    ///
    /// A send, put or atomic that timed out may still have taken effect. A `recv` or `read` leaves its data to the next
    /// one. If data is already moving into its buffer it gets up to 80 ms more. After that it fails without its buffer,
    /// or, if that is a loan, the sender's request fails too.
    pub fn wait_timeout(self, timeout: Duration) -> Result<T, Failure<B>> {
        self.wait_deadline(deadline_after(timeout))
    }

    /// As [`wait_timeout`](Self::wait_timeout), with one deadline that several requests can share.
    pub fn wait_deadline(mut self, deadline: Instant) -> Result<T, Failure<B>> {
        Self::give_up_at(std::slice::from_mut(&mut self), deadline);
        self.wait()
    }

    /// Waits for these requests, and gives up those that have not ended by `deadline`. They share one time of grace.
    pub(super) fn give_up_at(requests: &mut [Self], deadline: Instant) {
        let mut receiving = Vec::new();
        for request in requests {
            let mut is_receiving = false;
            if !request.block(Some(deadline)) {
                request.advance(|worker, op| {
                    is_receiving = worker.shared().lock().time_out(op);
                    None
                });
            }
            receiving.extend(is_receiving.then_some(request));
        }
        let mut end_of_grace = None;
        for request in receiving {
            if !request.block(Some(*end_of_grace.get_or_insert_with(|| deadline_after(GRACE)))) {
                request.advance(|worker, op| worker.shared().lock().stop_waiting(op));
            }
        }
    }

    /// Makes the request end soon with [`Error::Cancelled`], unless it has ended or is receiving a message already.
    ///
    /// A send, put or atomic that was cancelled may still have taken effect. Wait for the request to get the buffer.
    pub fn cancel(&mut self) {
        self.advance(|worker, op| {
            let mut state = worker.shared().lock();
            state.cancel(op);
            state.collect_unless_taken(op)
        });
    }
}

impl<B: Send + 'static, T> Future for Request<B, T> {
    type Output = Result<T, Failure<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        if self.test_or_wake(context.waker()) { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<B: Send + 'static, T> Drop for Request<B, T> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended() {
            self.abandon();
        }
    }
}

impl<B: Send + 'static, T> Request<B, T> {
    fn abandon(&mut self) {
        let Stage::Running { worker, op, buffer, .. } = std::mem::replace(&mut self.0, Stage::Taken) else {
            return;
        };
        if process::is_fork() {
            return std::mem::forget(buffer);
        }
        let mut state = worker.shared().lock();
        match state.collect_unless_taken(op) {
            None => state.detach(op, Box::new(buffer)),
            Some(_) => drop(state),
        }
    }
}

impl<B: Send + 'static, T> fmt::Debug for Request<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("ended", &self.has_ended()).finish_non_exhaustive()
    }
}

/// Why a request failed, and its buffer. `?` turns it into an [`Error`].
pub struct Failure<B> {
    error: Box<Error>,
    buffer: Option<B>,
}

impl<B> Failure<B> {
    pub(crate) fn new(error: Error, buffer: Option<B>) -> Self {
        Self { error: Box::new(error), buffer }
    }

    /// The cause.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer, unless a peer or a GPU could still touch it. gpulane then keeps it, and frees it when that is over.
    ///
    /// A receive buffer may hold part of a message.
    pub fn into_buffer(self) -> Option<B> {
        self.buffer
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        *failure.error
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("error", &self.error)
            .field("has_buffer", &self.buffer.is_some())
            .finish()
    }
}

impl<B> std::error::Error for Failure<B> {}
