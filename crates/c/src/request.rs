//! Requests. gpulane cannot keep C's memory alive, so one ends only when nothing can touch its buffer.

use std::ffi::c_void;
use std::pin::Pin;
use std::ptr::null_mut;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use gpulane::{Buffers, Pending, RawBuffer, Received, RecvBuffer, Request};

use crate::arguments::{Extensible, Output, array, required, seconds};
use crate::status::gpulane_status_t::GPULANE_ERROR_CANCELLED;
use crate::status::{Result, call, gpulane_status_t, invalid, not_ready};

/// As a timeout: no limit. Any negative number means that.
#[allow(dead_code, reason = "C names it")]
pub const GPULANE_FOREVER: f64 = -1.0;

/// An operation in flight.
pub struct gpulane_request_t(Stage);

/// What a receive or an atomic has found. Fields that do not apply are zero.
#[repr(C)]
pub struct gpulane_result_t {
    pub struct_size: usize,
    /// The message's bytes, its tag or id, and the worker that sent it.
    pub size: usize,
    pub tag: u64,
    pub sender: u64,
    /// The word before the atomic.
    pub value: u64,
    /// An active message's header. It is gpulane's, and lasts as long as the message's handle.
    pub header: *const c_void,
    pub header_size: usize,
}

// SAFETY: see its fields.
unsafe impl Extensible for gpulane_result_t {}

impl From<&Received> for gpulane_result_t {
    #[inline(always)]
    fn from(message: &Received) -> Self {
        Self { size: message.len(), tag: message.tag(), sender: message.sender().into(), ..Self::zeros() }
    }
}

/// What one of the library's requests gives.
pub(crate) trait Outcome: Send + 'static {
    #[inline(always)]
    fn result(self) -> gpulane_result_t
    where
        Self: Sized,
    {
        Extensible::zeros()
    }
}

impl Outcome for () {}
impl Outcome for RawBuffer {}
impl Outcome for Box<dyn RecvBuffer> {}

impl<B: RecvBuffer> Outcome for (B, Received) {
    #[inline(always)]
    fn result(self) -> gpulane_result_t {
        (&self.1).into()
    }
}

impl Outcome for u64 {
    fn result(self) -> gpulane_result_t {
        gpulane_result_t { value: self, ..Extensible::zeros() }
    }
}

impl Outcome for u32 {
    fn result(self) -> gpulane_result_t {
        u64::from(self).result()
    }
}

pub(crate) trait Running {
    /// Its result, if it ends within `timeout`. Nothing is called after that.
    fn settle(&mut self, timeout: Duration) -> Option<Result<gpulane_result_t>>;
    fn cancel(&mut self);
}

/// The result of a future that has ended.
#[inline(always)]
fn take<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match Pin::new(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => Some(result),
        Poll::Pending => None,
    }
}

impl<B: Send, T: Outcome> Running for Request<B, T> {
    #[inline(always)]
    fn settle(&mut self, timeout: Duration) -> Option<Result<gpulane_result_t>> {
        self.test_released(timeout).then(|| take(self))?.map(|result| Ok(result?.result()))
    }

    fn cancel(&mut self) {
        Request::cancel(self);
    }
}

/// Its buffers have no owner, so it ends only once they are released.
impl<B: Buffers> Running for Pending<B> {
    fn settle(&mut self, timeout: Duration) -> Option<Result<gpulane_result_t>> {
        let has_ended = if timeout.is_zero() { self.test() } else { self.test_for(timeout) };
        has_ended.then(|| take(self))?.map(|result| Ok(result.map(drop)?.result()))
    }

    /// The other ranks need it to go on.
    fn cancel(&mut self) {}
}

pub(crate) enum Stage {
    Running(Box<dyn Running>),
    Ended(Result<gpulane_result_t>),
}

impl Stage {
    /// Says whether it has ended.
    #[inline(always)]
    fn settle(&mut self, timeout: Duration) -> bool {
        if let Self::Running(running) = self {
            let Some(result) = running.settle(timeout) else { return false };
            *self = Self::Ended(result);
        }
        true
    }

    fn cancel(&mut self) {
        if let Self::Running(running) = self {
            running.cancel();
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self, Self::Ended(Err(_)))
    }
}

/// Where a call puts its request. Without one, it waits.
pub(crate) struct Place<'a>(Option<&'a mut *mut gpulane_request_t>);

impl Place<'_> {
    pub(crate) fn is_given(&self) -> bool {
        self.0.is_some()
    }

    #[inline(always)]
    fn put(self, stage: Stage) -> Result {
        if let Some(place) = self.0 {
            *place = Box::into_raw(Box::new(gpulane_request_t(stage)));
        }
        Ok(())
    }

    /// One that could not be posted fails the call.
    #[inline(always)]
    fn settle_or_put(self, mut running: impl Running + 'static, may_have_ended: bool) -> Result {
        let patience =
            if self.is_given() { may_have_ended.then_some(Duration::ZERO) } else { Some(Duration::MAX) };
        match patience.and_then(|patience| running.settle(patience)) {
            Some(result) => self.put(Stage::Ended(Ok(result?))),
            None => self.put(Stage::Running(Box::new(running))),
        }
    }

    #[inline(always)]
    pub(crate) fn give<B: Send, T: Outcome>(self, request: Request<B, T>) -> Result {
        let has_ended = request.has_ended();
        self.settle_or_put(request, has_ended)
    }

    pub(crate) fn give_pending(self, pending: Pending<impl Buffers + 'static>) -> Result {
        self.settle_or_put(pending, true)
    }
}

/// The whole body of a function that starts an operation.
#[inline(always)]
pub(crate) fn start(
    mut place: Option<&mut *mut gpulane_request_t>,
    body: impl FnOnce(Place) -> Result,
) -> gpulane_status_t {
    place.iter_mut().for_each(|place| **place = null_mut());
    call(|| body(Place(place)))
}

/// The same, if that has one type of request.
#[inline(always)]
pub(crate) fn post<B: Send + 'static, T: Outcome>(
    place: Option<&mut *mut gpulane_request_t>,
    body: impl FnOnce() -> Result<Request<B, T>>,
) -> gpulane_status_t {
    start(place, |place| place.give(body()?))
}

/// The result of a request that has no buffer, and that loses nothing if it is dropped.
pub(crate) fn within<T>(timeout: f64, mut request: Request<(), T>) -> Result<T> {
    if request.test_released(seconds(timeout)?) { Ok(request.wait()?) } else { Err(not_ready()) }
}

/// Frees a request that has ended, and gives its result.
///
/// # Safety
/// `*request` is null or a handle.
#[inline(always)]
unsafe fn finish(request: &mut *mut gpulane_request_t) -> Result<gpulane_result_t> {
    let request = std::mem::replace(request, null_mut());
    // SAFETY: the caller vouches for it.
    match (!request.is_null()).then(|| unsafe { Box::from_raw(request) }.0) {
        Some(Stage::Ended(result)) => result,
        _ => Ok(Extensible::zeros()),
    }
}

/// Waits for `*request`, and gives its status. Once it has ended, even in failure, this frees it and sets it to NULL,
/// and its buffer is yours again. On GPULANE_NOT_READY it goes on. A NULL `*request` has ended. `result` is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_wait(
    request: Option<&mut *mut gpulane_request_t>,
    timeout: f64,
    result: *mut gpulane_result_t,
) -> gpulane_status_t {
    // SAFETY: the caller's promise, for both.
    call(|| unsafe {
        let (request, timeout, output) =
            (required(request, "request")?, seconds(timeout)?, Output::new(result, "result")?);
        if request.as_mut().is_some_and(|request| !request.0.settle(timeout)) {
            return Err(not_ready());
        }
        let found = finish(request)?;
        if let Some(output) = output {
            output.fill(found);
        }
        Ok(())
    })
}

/// Waits as gpulane_wait does for all of them. If one fails it cancels the others, and gives that failure once all have
/// ended. On GPULANE_NOT_READY it has freed none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_wait_all(
    requests: *mut *mut gpulane_request_t,
    count: usize,
    timeout: f64,
) -> gpulane_status_t {
    /// How long a failure may go unseen behind a request that waits.
    const TURN: Duration = Duration::from_millis(50);
    call(|| {
        let deadline = Instant::now().checked_add(seconds(timeout)?);
        // SAFETY: the caller's promise.
        let mut handles = unsafe { array(requests, count, "requests", 1 << 30) }?.to_vec();
        handles.retain(|handle| !handle.is_null());
        let mut sorted = handles.clone();
        sorted.sort_unstable();
        if sorted.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(invalid("`requests` has one request twice"));
        }
        // SAFETY: they are handles, and all differ.
        let mut running = Vec::from_iter(handles.into_iter().map(|handle| unsafe { &mut (*handle).0 }));
        let mut has_failed = false;
        while !running.is_empty() {
            let now = Instant::now();
            let end_of_turn = deadline.map_or(now + TURN, |deadline| deadline.min(now + TURN));
            running.retain_mut(|stage| {
                let left = if has_failed { Duration::ZERO } else { end_of_turn - Instant::now() };
                let has_ended = stage.settle(left);
                has_failed |= stage.has_failed();
                !has_ended
            });
            if std::mem::take(&mut has_failed) {
                running.iter_mut().for_each(|stage| stage.cancel());
            } else if !running.is_empty() && Some(end_of_turn) == deadline {
                return Err(not_ready());
            }
        }
        // SAFETY: the caller's promise.
        let results =
            (0..count).map(|nth| unsafe { finish(&mut *requests.add(nth)) }.err().map(|why| (nth, why)));
        let cause = results.flatten().min_by_key(|(_, why)| why.status() == GPULANE_ERROR_CANCELLED);
        cause.map_or(Ok(()), |(nth, why)| Err(why.about(format_args!("request {nth}"))))
    })
}

/// Makes the request end soon, with GPULANE_ERROR_CANCELLED unless it is too late for that. You must still wait for it,
/// which lasts while a stopped peer could touch its buffer. A cancelled send, put or atomic may have taken effect, a
/// put even with the buffer's later bytes. Collectives are not cancelled. NULL has ended.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_cancel(request: Option<&mut gpulane_request_t>) -> gpulane_status_t {
    call(|| {
        request.into_iter().for_each(|request| request.0.cancel());
        Ok(())
    })
}
