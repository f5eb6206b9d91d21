//! Requests. gpulane cannot keep C's memory alive, so one ends only when nothing can touch its buffer.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use gpulane::{Buffers, Pending, RawBuffer, RawHostBuffer, Received, RecvBuffer, Request};

use crate::arguments::{Extensible, Output, array, required, seconds};
use crate::status::gpulane_status_t::GPULANE_ERROR_CANCELLED;
use crate::status::{Result, call, gpulane_status_t, invalid, not_ready};

/// As a timeout: no limit. Any negative number means that.
#[allow(dead_code, reason = "C names it")]
pub const GPULANE_FOREVER: f64 = -1.0;

/// An operation in flight.
pub struct gpulane_request_t(Box<dyn Running>);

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
    /// An active message's header. It is gpulane's, may not be aligned, and is freed with the message's handle.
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
pub(crate) trait Outcome: Send + Sized + 'static {
    /// `None` if all its fields would be zero.
    #[inline(always)]
    fn result(self) -> Option<gpulane_result_t> {
        None
    }
}

impl Outcome for () {}
impl Outcome for RawBuffer {}
impl Outcome for RawHostBuffer {}
impl Outcome for Box<dyn RecvBuffer> {}

impl<B: RecvBuffer> Outcome for (B, Received) {
    #[inline(always)]
    fn result(self) -> Option<gpulane_result_t> {
        Some((&self.1).into())
    }
}

impl Outcome for u64 {
    fn result(self) -> Option<gpulane_result_t> {
        Some(gpulane_result_t { value: self, ..Extensible::zeros() })
    }
}

impl Outcome for u32 {
    fn result(self) -> Option<gpulane_result_t> {
        u64::from(self).result()
    }
}

/// A request of any type. Its box is freed before a wait, and not between a message and its reply.
trait Running {
    /// Says whether it has ended within `timeout`.
    fn settle(&mut self, timeout: Duration) -> bool;
    fn cancel(&mut self);
    /// Waits until it has ended.
    fn finish(self: Box<Self>, output: Option<Output<gpulane_result_t>>) -> Result;
}

#[inline(always)]
fn deliver(found: Option<gpulane_result_t>, output: Option<Output<gpulane_result_t>>) -> Result {
    if let Some(output) = output {
        output.fill(found.unwrap_or_else(Extensible::zeros));
    }
    Ok(())
}

impl<B: Send, T: Outcome> Running for Request<B, T> {
    fn settle(&mut self, timeout: Duration) -> bool {
        self.test_released(timeout)
    }

    fn cancel(&mut self) {
        Request::cancel(self);
    }

    fn finish(self: Box<Self>, output: Option<Output<gpulane_result_t>>) -> Result {
        let request = *{ self };
        deliver(request.wait_released()?.result(), output)
    }
}

/// Its buffers have no owner, so it ends only once they are released.
impl<B: Buffers> Running for Pending<B> {
    fn settle(&mut self, timeout: Duration) -> bool {
        if timeout.is_zero() { self.test() } else { self.test_for(timeout) }
    }

    /// The other ranks need it to go on.
    fn cancel(&mut self) {}

    fn finish(self: Box<Self>, output: Option<Output<gpulane_result_t>>) -> Result {
        self.wait()?;
        deliver(None, output)
    }
}

/// One that has ended.
impl Running for Result<Option<gpulane_result_t>> {
    fn settle(&mut self, _: Duration) -> bool {
        true
    }

    fn cancel(&mut self) {}

    fn finish(self: Box<Self>, output: Option<Output<gpulane_result_t>>) -> Result {
        deliver((*self)?, output)
    }
}

/// Where a call puts its request. Without one, it waits.
pub(crate) struct Place<'a>(Option<&'a mut *mut gpulane_request_t>);

impl Place<'_> {
    pub(crate) fn is_given(&self) -> bool {
        self.0.is_some()
    }

    #[inline(always)]
    fn put(self, running: impl Running + 'static) -> Result {
        if let Some(place) = self.0 {
            *place = Box::into_raw(Box::new(gpulane_request_t(Box::new(running))));
        }
        Ok(())
    }

    /// One that could not be posted fails the call. One that has ended, and has no result, stays null.
    #[inline(always)]
    pub(crate) fn give<B: Send, T: Outcome>(self, request: Request<B, T>) -> Result {
        if self.is_given() && !request.has_ended() {
            return self.put(request);
        }
        match request.wait_released()?.result() {
            None => Ok(()),
            found => self.put(Ok(found)),
        }
    }

    pub(crate) fn give_pending(self, mut pending: Pending<impl Buffers + 'static>) -> Result {
        if self.is_given() && !pending.test() { self.put(pending) } else { Ok(pending.wait().map(drop)?) }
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

/// Waits for a request, and frees it.
///
/// # Safety
/// `*request` is null or a handle.
#[inline(always)]
unsafe fn finish(request: &mut *mut gpulane_request_t, output: Option<Output<gpulane_result_t>>) -> Result {
    let request = std::mem::replace(request, null_mut());
    if request.is_null() {
        return deliver(None, output);
    }
    // SAFETY: the caller vouches for it.
    let running = unsafe { Box::from_raw(request) }.0;
    running.finish(output)
}

/// Puts its result in the place of a request that has ended, and says whether that is a failure that the caller has not asked for.
fn conclude(request: &mut Box<dyn Running>) -> bool {
    let mut found = gpulane_result_t { struct_size: size_of::<gpulane_result_t>(), ..Extensible::zeros() };
    // SAFETY: it has the size that it says.
    let output = unsafe { Output::new(&raw mut found, "result") }.unwrap_or(None);
    let result = std::mem::replace(request, Box::new(Ok(None))).finish(output);
    let has_failed = result.as_ref().is_err_and(|why| why.status() != GPULANE_ERROR_CANCELLED);
    *request = Box::new(result.map(|()| Some(found)));
    has_failed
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
        if timeout != Duration::MAX && request.as_mut().is_some_and(|request| !request.0.settle(timeout)) {
            return Err(not_ready());
        }
        finish(request, output)
    })
}

/// Waits as gpulane_wait does for all of them. If one fails, and was not just cancelled, it cancels the others. It gives
/// a failure only once all have ended, and on GPULANE_NOT_READY it has freed none. It gives no results.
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
            running.retain_mut(|request| {
                let has_ended =
                    request.settle(if has_failed { Duration::ZERO } else { end_of_turn - Instant::now() });
                has_failed |= has_ended && conclude(request);
                !has_ended
            });
            if std::mem::take(&mut has_failed) {
                running.iter_mut().for_each(|request| request.cancel());
            } else if !running.is_empty() && Some(end_of_turn) == deadline {
                return Err(not_ready());
            }
        }
        // SAFETY: the caller's promise.
        let results = (0..count)
            .map(|nth| unsafe { finish(&mut *requests.add(nth), None) }.err().map(|why| (nth, why)));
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
