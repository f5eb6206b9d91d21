//! Statuses, each thread's message, and the boundary that no panic crosses.

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpulane::{BatchFault, CudaError, Error};

use crate::process::is_exiting;

/// The version of this header. Each release that adds to it raises the number.
pub const GPULANE_API_VERSION: c_int = 1;

/// What a call gives. Later releases may add errors.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum gpulane_status_t {
    GPULANE_OK = 0,
    /// The call's own timeout has passed. That ends nothing, and the call can be made again.
    GPULANE_NOT_READY = 1,
    /// Also a bad GPULANE_* variable, and bytes that are no address or key.
    GPULANE_ERROR_INVALID_ARGUMENT = 2,
    GPULANE_ERROR_LIMIT = 3,
    /// There is no driver, or no such GPU.
    GPULANE_ERROR_NO_GPU = 4,
    GPULANE_ERROR_OUT_OF_MEMORY = 5,
    GPULANE_ERROR_CUDA = 6,
    GPULANE_ERROR_SYSTEM = 7,
    /// No lane leads to the peer, or it has another key.
    GPULANE_ERROR_UNREACHABLE = 8,
    GPULANE_ERROR_VERSION = 9,
    /// The peer or a rank has died, or the link has broken.
    GPULANE_ERROR_PEER_LOST = 10,
    GPULANE_ERROR_CLOSED = 11,
    /// The other side of the transfer or collective has failed, or has declined the message.
    GPULANE_ERROR_ABORTED = 12,
    /// A peer was later than a plan's or a team's timeout allows.
    GPULANE_ERROR_TIMEOUT = 13,
    GPULANE_ERROR_CANCELLED = 14,
    /// The buffer cannot hold the message. A tagged one stays for the next receive.
    GPULANE_ERROR_TOO_SHORT = 15,
    /// The region is gone, too short, or lacks the right.
    GPULANE_ERROR_REFUSED = 16,
    /// Two ranks have made different calls.
    GPULANE_ERROR_MISMATCH = 17,
    /// Strict mode forbids the fallback that the transfer needed.
    GPULANE_ERROR_SLOW_PATH = 18,
    /// This process is a fork of one that had used gpulane.
    GPULANE_ERROR_FORKED = 19,
    /// The process has called gpulane_finalize, or has begun to exit.
    GPULANE_ERROR_FINALIZED = 20,
    /// A bug in gpulane. Please report its message.
    GPULANE_ERROR_INTERNAL = 21,
}

use gpulane_status_t::*;

/// Why a call did not give `GPULANE_OK`. It is boxed, so that a result is no larger than a success needs.
pub(crate) struct Failure(Box<(gpulane_status_t, Cow<'static, str>)>);

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn new(status: gpulane_status_t, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new((status, message.into())))
    }

    pub(crate) fn status(&self) -> gpulane_status_t {
        self.0.0
    }

    /// Says which of a call's several things it is about.
    pub(crate) fn about(self, what: impl Display) -> Self {
        Self::new(self.status(), format!("{what}: {}", self.0.1))
    }
}

#[cold]
pub(crate) fn invalid(reason: impl Display) -> Failure {
    Failure::new(GPULANE_ERROR_INVALID_ARGUMENT, reason.to_string())
}

pub(crate) fn not_ready() -> Failure {
    Failure::new(GPULANE_NOT_READY, "the call's timeout has passed")
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        const CUDA_OUT_OF_MEMORY: Option<u32> = Some(2);
        let status = match &error {
            Error::Refused(_)
            | Error::Batch { fault: BatchFault::Refused(_) | BatchFault::Deregistered, .. } => {
                GPULANE_ERROR_REFUSED
            }
            Error::InvalidArgument { .. }
            | Error::Batch { .. }
            | Error::Config { .. }
            | Error::Malformed { .. } => GPULANE_ERROR_INVALID_ARGUMENT,
            Error::Limit { .. } => GPULANE_ERROR_LIMIT,
            Error::NoSuchDevice { .. } | Error::Cuda(CudaError::NoDriver) => GPULANE_ERROR_NO_GPU,
            Error::Cuda(error) if error.code() == CUDA_OUT_OF_MEMORY => GPULANE_ERROR_OUT_OF_MEMORY,
            Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::OutOfMemory => {
                GPULANE_ERROR_OUT_OF_MEMORY
            }
            Error::Cuda(_) => GPULANE_ERROR_CUDA,
            Error::Unreachable { .. } | Error::Key { .. } | Error::Ucx { .. } => GPULANE_ERROR_UNREACHABLE,
            Error::Version { .. } => GPULANE_ERROR_VERSION,
            Error::PeerLost { .. } | Error::RankLost { .. } | Error::Protocol { .. } => {
                GPULANE_ERROR_PEER_LOST
            }
            Error::Closed => GPULANE_ERROR_CLOSED,
            Error::Aborted | Error::Declined | Error::RankFailed { .. } => GPULANE_ERROR_ABORTED,
            Error::Timeout => GPULANE_ERROR_TIMEOUT,
            Error::Cancelled => GPULANE_ERROR_CANCELLED,
            Error::TooShort { .. } => GPULANE_ERROR_TOO_SHORT,
            Error::Mismatch { .. } => GPULANE_ERROR_MISMATCH,
            Error::SlowPath { .. } => GPULANE_ERROR_SLOW_PATH,
            Error::Forked => GPULANE_ERROR_FORKED,
            _ => GPULANE_ERROR_SYSTEM,
        };
        Self::new(status, error.to_string())
    }
}

impl<B> From<gpulane::Failure<B>> for Failure {
    fn from(failure: gpulane::Failure<B>) -> Self {
        Error::from(failure).into()
    }
}

impl From<gpulane::cudarc::driver::DriverError> for Failure {
    fn from(error: gpulane::cudarc::driver::DriverError) -> Self {
        Error::from(error).into()
    }
}

thread_local! {
    /// It has no destructor, so it also serves `atexit` handlers and other destructors.
    static MESSAGE: UnsafeCell<[c_char; 1024]> = const { UnsafeCell::new([0; 1024]) };
}

/// Copies as much of `text` as fits, and ends it.
pub(crate) fn copy_text(text: &str, into: &mut [c_char]) {
    let len = (0..into.len().min(text.len() + 1)).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
    into.iter_mut().zip(text[..len].bytes().chain([0])).for_each(|(place, byte)| *place = byte as c_char);
}

#[cold]
fn report(failure: Failure) -> gpulane_status_t {
    // SAFETY: it is this thread's, and no other reference to it exists during a call.
    MESSAGE.with(|message| copy_text(&failure.0.1, unsafe { &mut *message.get() }));
    failure.status()
}

/// The whole body of most functions of the header.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result) -> gpulane_status_t {
    if is_exiting() {
        return report(Failure::new(
            GPULANE_ERROR_FINALIZED,
            "gpulane's threads have stopped: the process is exiting, or has called gpulane_finalize",
        ));
    }
    even_at_exit(body)
}

/// The same for one that never waits.
#[inline(always)]
pub(crate) fn even_at_exit(body: impl FnOnce() -> Result) -> gpulane_status_t {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => GPULANE_OK,
        Ok(Err(failure)) => report(failure),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            report(Failure::new(GPULANE_ERROR_INTERNAL, format!("gpulane panicked: {}", text.unwrap_or("?"))))
        }
    }
}

/// The body of a function that destroys a handle.
pub(crate) fn destroy<T>(handle: Option<Box<T>>) -> gpulane_status_t {
    even_at_exit(|| {
        drop(handle);
        Ok(())
    })
}

/// The GPULANE_API_VERSION of the library that is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_get_version() -> c_int {
    GPULANE_API_VERSION
}

/// Why this thread's last call that did not give GPULANE_OK did not, or "". The text is gpulane's, and lasts until
/// the thread's next such call.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_last_error() -> *const c_char {
    MESSAGE.with(|message| message.get().cast())
}

#[test]
fn a_panic_becomes_a_status_with_its_text() {
    assert!(call(|| panic!("index {} is out of range", 7)) == GPULANE_ERROR_INTERNAL);
    // SAFETY: it is this thread's message.
    let message = unsafe { std::ffi::CStr::from_ptr(gpulane_last_error()) };
    assert_eq!(message, c"gpulane panicked: index 7 is out of range");
}
