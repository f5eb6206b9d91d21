//! The host memory through which a plan's kernels and threads tell each other of progress and failure.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::rounds::WATCHDOG;
use crate::cuda::plan_abi::{BoardWords, Command, SLOTS, code};
use crate::cuda::{Device, PinnedPage};
use crate::{Error, Refusal, Result};

/// The transfers and windows of one plan. Each has a word of the page.
pub const MAX_ITEMS: usize = 1024;
const COMMANDS_AT: usize = 256;
const GONE_AT: usize = PinnedPage::BYTES - MAX_ITEMS * size_of::<u32>();
const _: () = assert!(COMMANDS_AT + SLOTS * size_of::<Command>() <= GONE_AT);
/// Above its low byte, a code that the host made has this plus the number of its cause.
const FIRST_CAUSE: u32 = 16;

pub fn overwritten() -> Error {
    Error::invalid("a kernel has overwritten the plan's state")
}

pub struct Board {
    page: PinnedPage,
    causes: Mutex<Vec<Error>>,
}

impl Board {
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        let board = Self { page: PinnedPage::take(device)?, causes: Mutex::default() };
        board.words().resume.store(1, SeqCst);
        Ok(Arc::new(board))
    }

    /// `T` consists of atomics, and lies within the page.
    fn at<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= PinnedPage::BYTES);
        // SAFETY: the page is ours, began as zeros, and is only ever used through these atomics.
        unsafe { &*((self.page.ptr() as usize + offset) as *const T) }
    }

    pub fn words(&self) -> &BoardWords {
        self.at(0)
    }

    pub fn commands(&self) -> &[Command; SLOTS] {
        self.at(COMMANDS_AT)
    }

    /// Holds a code once the peer of this item can end no more waits.
    pub fn gone(&self, item: usize) -> &AtomicU32 {
        self.at(GONE_AT + item * size_of::<u32>())
    }

    /// The code by which a kernel reports `error` back.
    pub fn code_for(&self, error: Error) -> u32 {
        let status = match error {
            Error::PeerLost { .. } | Error::Closed | Error::Aborted => code::PEER_LOST,
            Error::Timeout => code::TIMED_OUT,
            Error::Refused(Refusal::OutOfBounds) => code::OUT_OF_BOUNDS,
            Error::Refused(Refusal::NoRight) => code::NO_RIGHT,
            Error::Refused(Refusal::UnknownKey) => code::REVOKED,
            Error::Refused(Refusal::Misaligned) => code::MISALIGNED,
            _ => code::FAILED,
        };
        let mut causes = self.causes.lock();
        causes.push(error);
        (causes.len() as u32 - 1 + FIRST_CAUSE) << 8 | status
    }

    pub fn set_gone(&self, item: usize, error: Error) {
        if self.gone(item).load(SeqCst) == 0 {
            self.gone(item).store(self.code_for(error), SeqCst);
        }
    }

    /// Fails the plan, unless it has failed already, and lets a paused stream go on.
    pub fn fail(&self, error: Error) {
        if !self.has_failed() {
            self.fail_with(self.code_for(error));
        }
    }

    pub fn fail_with(&self, code: u32) {
        let _ = self.words().failed.compare_exchange(0, code, SeqCst, SeqCst);
        self.words().resume.store(1, SeqCst);
    }

    pub fn has_failed(&self) -> bool {
        self.words().failed.load(SeqCst) != 0
    }

    /// Why the plan has failed, if it has.
    pub fn result(&self) -> Result<()> {
        Err(match self.words().failed.load(SeqCst) {
            0 => return Ok(()),
            code::TIMED_OUT => Error::Timeout,
            code::OUT_OF_BOUNDS => Error::Refused(Refusal::OutOfBounds),
            code::NO_RIGHT => Error::Refused(Refusal::NoRight),
            code::MISALIGNED => Error::Refused(Refusal::Misaligned),
            code::OVERLAP => {
                Error::invalid("the plan was started while an earlier start of it was still running")
            }
            code::WRONG_VERSION => {
                Error::invalid("the kernel was built with a newer gpulane_device.cuh than this library's")
            }
            other => {
                let cause = self.causes.lock().get((other >> 8).wrapping_sub(FIRST_CAUSE) as usize).cloned();
                cause.unwrap_or_else(overwritten)
            }
        })
    }

    /// Fails the plan whenever one of its starts has been paused for `timeout`. A stream's own wait has no deadline.
    pub fn watch_pauses(self: &Arc<Self>, timeout: Duration) -> Result<()> {
        let (board, mut paused): (Weak<Self>, Option<(u64, Instant)>) = (Arc::downgrade(self), None);
        WATCHDOG.add(move || {
            let Some(board) = board.upgrade() else { return false };
            let BoardWords { resume, started, .. } = board.words();
            let (start, now) = (started.load(SeqCst), Instant::now());
            paused = (resume.load(SeqCst) == 0)
                .then(|| paused.filter(|&(seen, _)| seen == start).unwrap_or((start, now)));
            // A kernel that began before a failure may pause after it.
            if paused.is_some_and(|(_, since)| board.has_failed() || now - since > timeout) {
                board.fail_with(code::TIMED_OUT);
            }
            true
        })
    }
}
