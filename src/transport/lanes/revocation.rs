//! Taking memory back from a peer that has mapped it, without the peer's help.
//!
//! The owner increments its *epoch*, a word in shared memory, and sends a `Revoke` frame that names the buffer. The peer
//! starts no copy until it has read as many such frames as the epoch counts. It also publishes the epoch at which its oldest
//! running copy began. So the owner can tell when no copy from before a revocation still runs, even if the peer is stopped.
//! A peer that only reads publishes nothing: it checks the epoch after its copy, and fails the receive if that was revoked.
//!
//! Each side writes its own word and then reads the other's, with a fence between, so at least one sees the other.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::block::{AtomicU64, fence};
use super::ring::{Ring, Segment, Word};
use super::socket::has_exited;

/// Set in the count once everything is revoked.
const CLOSED: u64 = 1 << 63;

#[derive(Clone)]
pub(crate) struct RevocationEpoch {
    segment: Arc<Segment>,
    side: usize,
    /// A pidfd of the peer.
    process: Option<Arc<OwnedFd>>,
}

impl RevocationEpoch {
    /// Stands for a revocation, for a region that was pinned when its connection ended.
    pub const PINS: u64 = u64::MAX - 1;

    pub(super) fn new(ring: &Ring, process: Option<Arc<OwnedFd>>) -> Self {
        Self { segment: ring.segment.clone(), side: ring.side, process }
    }

    #[inline]
    fn ours(&self, word: Word) -> &AtomicU64 {
        self.segment.word(self.side, word)
    }

    #[inline]
    fn theirs(&self, word: Word) -> u64 {
        self.segment.word(1 - self.side, word).load(Ordering::Acquire)
    }

    /// Returns the revocation's number. A `Revoke` frame must follow.
    pub fn revoke(&self) -> u64 {
        let number = self.ours(Word::Revocations).fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        fence(Ordering::SeqCst);
        if number & CLOSED == 0 { number } else { u64::MAX }
    }

    /// Revokes everything, for good, and returns that revocation's number.
    pub fn close(&self) -> u64 {
        self.ours(Word::Revocations).fetch_or(CLOSED, Ordering::Release);
        fence(Ordering::SeqCst);
        u64::MAX
    }

    /// Whether the peer has made exactly this many revocations.
    #[inline]
    pub fn is_at(&self, revocations: u64) -> bool {
        self.theirs(Word::Revocations) == revocations
    }

    /// Whether the peer has revoked everything.
    pub fn is_closed(&self) -> bool {
        self.theirs(Word::Revocations) & CLOSED != 0
    }

    /// Whether the peer can no longer touch what this revocation took back.
    pub fn is_safe(&self, revocation: u64) -> bool {
        self.has_left(revocation) || self.process.as_deref().is_some_and(has_exited)
    }

    /// Whether the peer has published that no copy from before this revocation runs.
    pub fn has_left(&self, revocation: u64) -> bool {
        let access = self.theirs(Word::OldestAccess);
        if revocation == Self::PINS {
            access == 0 && self.theirs(Word::Pins) == 0
        } else {
            access == 0 || access > revocation
        }
    }

    /// Asks the peer to hurry with its pins. Unlike a frame, this reaches it after the connection has ended.
    pub fn await_pins(&self) {
        self.ours(Word::AwaitsPins).store(1, Ordering::Release);
    }

    pub fn awaits_pins(&self) -> bool {
        self.theirs(Word::AwaitsPins) != 0
    }

    pub fn set_pins(&self, count: usize) {
        self.ours(Word::Pins).store(count as u64, Ordering::Release);
    }

    /// Tells the peer that we may map its memory, until the result is dropped.
    pub fn announce_mapping(&self) -> MappingNotice {
        self.ours(Word::Mapping).store(1, Ordering::SeqCst);
        MappingNotice { segment: self.segment.clone(), side: self.side }
    }

    /// Whether the peer may still have some of our memory mapped. That outlasts the connection by a moment.
    pub fn is_mapped(&self) -> bool {
        self.theirs(Word::Mapping) != 0 && self.process.as_deref().is_some_and(|process| !has_exited(process))
    }

    /// Whether the end of the peer's process would be noticed. If not, a dead peer's copy would seem to run for ever.
    #[inline]
    pub fn sees_exit(&self) -> bool {
        self.process.is_some()
    }
}

pub(crate) struct MappingNotice {
    segment: Arc<Segment>,
    side: usize,
}

impl Drop for MappingNotice {
    fn drop(&mut self) {
        self.segment.word(self.side, Word::Mapping).store(0, Ordering::Release);
    }
}

/// Our accesses to the peer's memory.
#[derive(Default)]
pub(crate) struct AccessEpochs {
    /// `Revoke` frames that were read.
    pub seen: u64,
    /// How many accesses in flight began at each value of `seen`.
    open: VecDeque<(u64, usize)>,
}

impl AccessEpochs {
    /// Whether every revocation is known. If so, what was read until now was still the peer's to give.
    #[inline]
    pub fn is_current(&self, epoch: &RevocationEpoch) -> bool {
        // The reads of a copy must not be put off until after this one.
        fence(Ordering::Acquire);
        epoch.is_at(self.seen)
    }

    /// Begins an access, unless there are frames to read first.
    #[inline]
    pub fn begin_access(&mut self, epoch: &RevocationEpoch) -> Option<u64> {
        match self.open.back_mut() {
            Some((seen, count)) if *seen == self.seen => *count += 1,
            Some(_) => self.open.push_back((self.seen, 1)),
            None => {
                self.open.push_back((self.seen, 1));
                epoch.ours(Word::OldestAccess).store(self.seen + 1, Ordering::Release);
                fence(Ordering::SeqCst);
            }
        }
        if self.is_current(epoch) {
            return Some(self.seen);
        }
        self.end_access(epoch, self.seen);
        None
    }

    /// Runs `work` as an access, unless there are frames to read first.
    #[inline(always)]
    pub fn briefly<T>(&mut self, epoch: &RevocationEpoch, work: impl FnOnce() -> T) -> Option<T> {
        // An older access, which outlasts this one, stands for both.
        let is_only = self.open.is_empty();
        if is_only {
            epoch.ours(Word::OldestAccess).store(self.seen + 1, Ordering::Release);
            fence(Ordering::SeqCst);
        }
        let result = self.is_current(epoch).then(work);
        if is_only {
            epoch.ours(Word::OldestAccess).store(0, Ordering::Release);
        }
        result
    }

    #[inline]
    pub fn end_access(&mut self, epoch: &RevocationEpoch, access: u64) {
        let Some(index) = self.open.iter().position(|&(seen, _)| seen == access) else { return };
        self.open[index].1 -= 1;
        if self.open[index].1 == 0 {
            self.open.remove(index);
            epoch
                .ours(Word::OldestAccess)
                .store(self.open.front().map_or(0, |&(seen, _)| seen + 1), Ordering::Release);
        }
    }
}
