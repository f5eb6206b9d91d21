//! What a plan's kernels can touch, and letting go of each part when they no longer can.
//!
//! A peer's region goes when its owner wants it back or is gone. The user's own go when the plan fails or one of them is
//! deregistered. The rest stays until the plan is dropped and its graphs are destroyed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::board::Board;
use super::memory::{Borrowed, PinnedRegion};
use super::program::Program;
use super::proxy::Proxy;
use super::tasks::User;
use super::uses::{Barrier, Uses};
use crate::cuda::reclaim::{self, Insisting};
use crate::cuda::{CudaError, Device, OwnStream, Stream, is_sticky};
use crate::memory::Kept;
use crate::{Error, Refusal, Region, Result};

/// Memory that is not the plan's own.
#[derive(Default)]
pub struct Foreign {
    pub ours: Option<Arc<Borrowed>>,
    pub theirs: Vec<(User, PinnedRegion)>,
}

impl Foreign {
    fn is_wanted_back(&self) -> bool {
        self.ours.as_ref().is_some_and(|ours| ours.is_wanted_back())
    }

    /// Whether a user, here or at a peer, may be waiting in `deregister` for some of it.
    fn is_awaited(&self) -> bool {
        let is_awaited = |(user, region): &(User, PinnedRegion)| {
            !matches!(user, User::Message(_)) && region.may_be_awaited()
        };
        self.is_wanted_back() || self.theirs.iter().any(is_awaited)
    }
}

pub struct Owned {
    pub uses: Uses,
    device: &'static Device,
    program: Program,
    /// It has nothing once the plan has been stopped.
    in_use: Foreign,
    /// What the GPU has yet to be told to keep off.
    closed: Foreign,
    /// What kernels from before that may still touch.
    retiring: Vec<(Barrier, Foreign)>,
    /// The work that was queued when a region was deregistered, which ends before the plan does.
    last_work: Option<Barrier>,
    insisting: Option<Insisting>,
    stream: Option<OwnStream>,
    _mailboxes: (Vec<Region<Kept>>, Vec<Kept>),
}

impl Owned {
    pub fn new(
        device: &'static Device,
        program: Program,
        in_use: Foreign,
        mailboxes: (Vec<Region<Kept>>, Vec<Kept>),
        stream: Option<OwnStream>,
    ) -> Self {
        let (uses, closed, retiring, last_work, insisting) = Default::default();
        Self {
            uses,
            device,
            program,
            in_use,
            closed,
            retiring,
            last_work,
            insisting,
            stream,
            _mailboxes: mailboxes,
        }
    }

    pub fn check_regions(&self) -> Result<()> {
        if self.in_use.is_wanted_back() { Err(deregistered()) } else { Ok(()) }
    }

    /// The stream for starts from the host.
    pub fn own_stream(&mut self) -> Result<Stream> {
        let own = self.stream.take().map_or_else(|| OwnStream::take(self.device), Ok)?;
        Ok(self.stream.insert(own).stream())
    }

    /// Lets go of what it can.
    pub fn release(&mut self, board: &Board, proxy: &Proxy) {
        if self.in_use.is_wanted_back() {
            let last_work = self.last_work.get_or_insert_with(|| self.uses.barrier(self.device));
            if last_work.has_passed(&self.uses) && proxy.is_idle() {
                proxy.end();
                board.fail(deregistered());
            }
        }
        // Nothing runs on a GPU that has faulted. After another error, the next call tries again.
        match self.close(board).or_else(|error| if is_sticky(&error) { Ok(()) } else { Err(error) }) {
            Ok(()) if self.closed.ours.is_none() && self.closed.theirs.is_empty() => {}
            Ok(()) => self.retiring.push((self.uses.barrier(self.device), std::mem::take(&mut self.closed))),
            Err(error) => tracing::debug!(%error, "cannot update a plan on its GPU"),
        }
        self.retiring.retain_mut(|(barrier, _)| !barrier.has_passed(&self.uses));
        // Other plans may hold a barrier's wait for the GPU off for as long as their graphs live.
        let is_awaited =
            self.in_use.is_wanted_back() || self.retiring.iter().any(|(_, memory)| memory.is_awaited());
        let insisting = || self.insisting.take().unwrap_or_else(reclaim::insist);
        self.insisting = (is_awaited && self.uses.has_tokens()).then(insisting);
    }

    /// Moves what has ended to `closed`, and has later kernels keep off that.
    fn close(&mut self, board: &Board) -> Result<(), CudaError> {
        let Self { in_use, closed, program, .. } = self;
        if board.has_failed() {
            closed.ours = closed.ours.take().or(in_use.ours.take());
            closed.theirs.append(&mut in_use.theirs);
            return if closed.ours.is_some() {
                program.stop(board.words().failed.load(SeqCst))
            } else {
                Ok(())
            };
        }
        for (user, region) in in_use.theirs.extract_if(.., |(_, region)| region.end().is_some()) {
            let error = match (user, region.end()) {
                // A mailbox goes with its plan.
                (User::Message(_), Some(Error::Refused(Refusal::UnknownKey))) | (_, None) => Error::Closed,
                (_, Some(error)) => error,
            };
            program.close(user, board.code_for(error));
            closed.theirs.push((user, region));
        }
        if closed.theirs.is_empty() { Ok(()) } else { program.upload() }
    }
}

fn deregistered() -> Error {
    Error::invalid("a region of the plan has been deregistered")
}
