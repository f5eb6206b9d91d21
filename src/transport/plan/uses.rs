//! Knowing when none of a plan's kernels can be running.
//!
//! Work on a stream is followed by an event. A graph, or a handle that the user still has, can launch at any time: each
//! holds a token. While there are tokens, only waiting for the whole GPU shows that earlier kernels have ended.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use crate::Result;
use crate::cuda::reclaim::{self, HoldOff};
use crate::cuda::{Device, PooledEvent, Stream, is_sticky, memory};

/// Starts that may be queued if they pause. More would fill the driver's queue, and block the calls that release them.
const MAX_PAUSED: usize = 64;

/// Its clones count those who may launch without a call of ours.
pub type Token = Arc<()>;

fn is_out(token: &Token) -> bool {
    Arc::strong_count(token) > 1
}

#[derive(Default)]
pub struct Uses {
    /// They follow each other.
    starts: VecDeque<Arc<PooledEvent>>,
    /// Those of the user's own kernels.
    kernels: Vec<Arc<PooledEvent>>,
    graphs: Token,
    handles: Token,
    /// For kernels that no event follows.
    strays: Token,
    hold_off: Option<HoldOff>,
}

impl Uses {
    pub fn handle_token(&self) -> Token {
        self.handles.clone()
    }

    /// Gives a token to the graph that `stream` is capturing, and says whether there is one.
    pub fn join_capture(&self, stream: Stream) -> Result<bool> {
        stream.keep_in_graph(|| self.graphs.clone())
    }

    pub fn has_tokens(&self) -> bool {
        [&self.graphs, &self.handles, &self.strays].into_iter().any(is_out)
    }

    /// Puts gpulane's frees off until [`relax`](Self::relax) finds no reason to.
    pub fn hold_off(&mut self) {
        self.hold_off.get_or_insert_with(reclaim::hold_off);
    }

    /// Queued work and a handle are reasons, and if `graphs_count`, so is a graph.
    pub fn relax(&mut self, graphs_count: bool) {
        let is_busy = || is_out(&self.handles) || (graphs_count && is_out(&self.graphs)) || !self.is_idle();
        if self.hold_off.is_some() && !is_busy() {
            self.hold_off = None;
        }
    }

    fn is_idle(&self) -> bool {
        self.events().iter().all(|event| event.is_over())
    }

    /// Has `queue` put a start on `stream`, behind the earlier ones.
    pub fn start(&mut self, stream: Stream, pauses: bool, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.join_capture(stream)? {
            return queue();
        }
        while self.starts.len() >= if pauses { MAX_PAUSED } else { 2 } {
            match self.starts.front().is_some_and(|oldest| pauses && !oldest.is_over()) {
                true => std::thread::yield_now(),
                false => drop(self.starts.pop_front()),
            }
        }
        let event = PooledEvent::deferred(stream)?;
        // A launch on a busy stream may block until another thread's start has run, so it must not have the turn.
        let is_busy = self.starts.back().is_some_and(|last| last.stream == stream && !last.is_over());
        let _turn = (!is_busy).then(|| stream.device.turn_to_pick_a_queue());
        self.starts.back().map_or(Ok(()), |last| last.precede(stream))?;
        let queued = queue();
        // SAFETY: the stream is alive during this call.
        unsafe { event.place() }.inspect_err(|_| self.follow_everything(stream.device))?;
        self.starts.push_back(event);
        queued
    }

    /// Notes that the user's kernels on `stream`, up to now, may use the plan. Unless `any_ran`, all of them went
    /// to graphs.
    pub fn follow_kernels(&mut self, stream: Stream, any_ran: bool) {
        match self.join_capture(stream) {
            Ok(true) if !any_ran => {}
            Ok(false) => match PooledEvent::record(stream) {
                Ok(event) => {
                    let is_covered = |old: &PooledEvent| old.stream == stream && !stream.is_per_thread();
                    self.kernels.retain(|old| !is_covered(old) && !old.is_over());
                    self.kernels.push(event);
                    self.hold_off();
                }
                Err(_) => self.follow_everything(stream.device),
            },
            _ => self.follow_everything(stream.device),
        }
    }

    /// For kernels that no event can follow: keeps a token until all that is on the GPU now has ended.
    fn follow_everything(&self, device: &'static Device) {
        let token = self.strays.clone();
        reclaim::defer(move || {
            if !drain(device) {
                std::mem::forget(token);
            }
        });
    }

    /// The end of the latest start that was not captured.
    pub fn last_start(&self) -> Option<Arc<PooledEvent>> {
        self.starts.back().cloned()
    }

    /// The ends of the work that is queued on streams.
    pub fn events(&self) -> Vec<Arc<PooledEvent>> {
        self.last_start().into_iter().chain(self.kernels.iter().cloned()).collect()
    }

    /// Whether no kernel runs, or can be launched without a call of ours.
    pub fn are_over(&self) -> bool {
        !self.has_tokens() && self.is_idle()
    }

    /// Marks the kernels that have been launched until now.
    pub fn barrier(&self, device: &'static Device) -> Barrier {
        if !self.has_tokens() {
            return Barrier::Events(self.events());
        }
        let drained = Arc::<OnceLock<()>>::default();
        let report = Arc::downgrade(&drained);
        reclaim::defer(move || {
            if let Some(report) = report.upgrade().filter(|_| drain(device)) {
                report.get_or_init(|| ());
            }
        });
        Barrier::Drain(drained)
    }
}

/// Waits for every kernel, and says whether that has succeeded. Nothing runs on a GPU that has faulted.
fn drain(device: &'static Device) -> bool {
    memory::wait_for_kernels(device).map_or_else(|error| is_sticky(&error), |()| true)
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
