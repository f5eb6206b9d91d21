//! Knowing when none of a plan's kernels can be running.
//!
//! Work on a stream is followed by an event. A graph, or a handle that the user still has, can launch at any time: each
//! holds a token. While there are tokens, only waiting for the whole GPU shows that earlier kernels have ended.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::cuda::reclaim::{self, HoldOff};
use crate::cuda::{Device, PooledEvent, Stream, memory};

/// Starts that may be queued if they pause. More would fill the driver's queue, and block the calls that release them.
const MAX_PAUSED: usize = 64;

pub type Token = Arc<()>;

#[derive(Default)]
pub struct Uses {
    /// They follow each other.
    starts: VecDeque<Arc<PooledEvent>>,
    /// Those of the user's own kernels.
    kernels: Vec<Arc<PooledEvent>>,
    token: Token,
    /// Kept while the plan could be waiting for a launch of this process, which a free would block.
    pub hold_off: Option<HoldOff>,
}

impl Uses {
    pub fn token(&self) -> Token {
        self.token.clone()
    }

    fn has_tokens(&self) -> bool {
        Arc::strong_count(&self.token) > 1
    }

    /// Has `queue` put a start on `stream`, behind the earlier ones.
    pub fn start(&mut self, stream: Stream, pauses: bool, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        if stream.keep_in_graph(|| self.token())? {
            return queue();
        }
        while self.starts.len() >= if pauses { MAX_PAUSED } else { 2 } {
            match self.starts.front().is_some_and(|oldest| pauses && !oldest.is_over()) {
                true => std::thread::yield_now(),
                false => drop(self.starts.pop_front()),
            }
        }
        let event = PooledEvent::deferred(stream)?;
        self.starts.back().map_or(Ok(()), |last| last.precede(stream))?;
        let queued = queue();
        // SAFETY: the stream is alive during this call.
        unsafe { event.place() }.inspect_err(|_| std::mem::forget(self.token()))?;
        self.starts.push_back(event);
        queued
    }

    /// Notes that the user's kernels on `stream`, up to now, may use the plan. If that fails, its memory is never freed.
    pub fn follow_kernels(&mut self, stream: Stream) {
        let mut follow = || {
            if !stream.keep_in_graph(|| self.token())? {
                let event = PooledEvent::record(stream)?;
                let is_covered = |old: &PooledEvent| old.stream == stream && !stream.is_per_thread();
                self.kernels.retain(|old| !is_covered(old) && !old.is_over());
                self.kernels.push(event);
            }
            Ok(())
        };
        let is_lost = |error: &crate::Error| matches!(error, crate::Error::Cuda(error) if !crate::cuda::is_sticky(error));
        if follow().is_err_and(|error| is_lost(&error)) {
            std::mem::forget(self.token());
        }
    }

    /// The ends of the work that is queued on streams.
    pub fn events(&self) -> Vec<Arc<PooledEvent>> {
        self.starts.back().into_iter().chain(&self.kernels).cloned().collect()
    }

    /// Whether no kernel runs, or can be launched without a call of ours.
    pub fn are_over(&self) -> bool {
        !self.has_tokens() && self.events().iter().all(|event| event.is_over())
    }

    /// Marks the kernels that have been launched until now.
    pub fn barrier(&self, device: &'static Device) -> Barrier {
        if !self.has_tokens() {
            return Barrier::Events(self.events());
        }
        let drained = Arc::<OnceLock<()>>::default();
        let report = Arc::downgrade(&drained);
        reclaim::defer(move || {
            if let Some(report) = report.upgrade()
                && memory::wait_for_kernels(device)
                    .map_or_else(|error| crate::cuda::is_sticky(&error), |()| true)
            {
                report.get_or_init(|| ());
            }
        });
        Barrier::Drain(drained)
    }
}

pub enum Barrier {
    Events(Vec<Arc<PooledEvent>>),
    Drain(Arc<OnceLock<()>>),
}

impl Barrier {
    pub fn has_passed(&mut self, uses: &Uses) -> bool {
        if matches!(self, Self::Drain(drained) if drained.get().is_none()) && !uses.has_tokens() {
            *self = Self::Events(uses.events());
        }
        match self {
            Self::Events(events) => events.iter().all(|event| event.is_over()),
            Self::Drain(drained) => drained.get().is_some(),
        }
    }
}
