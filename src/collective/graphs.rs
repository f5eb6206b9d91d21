//! The collectives that graphs have captured.
//!
//! One that is a kernel needs only its memory kept. Any other leaves a wait in the graph, and is moved by messages whenever
//! a launch comes to that.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::health::Health;
use super::holds::Holds;
use super::links::Tags;
use super::operation::InUse;
use super::run::Run;
use super::work::Work;
use crate::cuda::reclaim::{self, HoldOff};
use crate::cuda::{Device, GraphWait, Stream, memory};
use crate::transport::for_teams::deadline_after;
use crate::{Error, Result};

/// How long a region that is wanted back waits for its graph to go, after the last launch. The driver reports that a moment later.
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Captured {
    device: &'static Device,
    /// The graph has a clone.
    token: Arc<()>,
    /// Both are `None` once a region has been taken back.
    in_use: Option<Arc<InUse>>,
    work: Option<Arc<Work>>,
    /// A free of gpulane's would wait for a launch that is here, and block the copies that that waits for.
    wait: Option<(Arc<GraphWait>, HoldOff)>,
    wanted_since: Option<Instant>,
    /// When the GPU's kernels were seen to have ended, once that has been asked.
    drained: Option<Arc<OnceLock<Instant>>>,
}

impl Captured {
    /// Ties it to the graph that `stream` is capturing.
    pub fn new(stream: Stream, in_use: Arc<InUse>) -> Result<Self> {
        let (token, work, wait, wanted_since, drained) = Default::default();
        let captured =
            Self { device: stream.device, token, in_use: Some(in_use), work, wait, wanted_since, drained };
        stream.keep_in_graph(|| captured.token.clone()).map(|_| captured)
    }

    /// Has each launch wait here until `work` is done.
    pub fn wait_for(&mut self, work: Arc<Work>, stream: Stream, holds: &Arc<Holds>) -> Result<()> {
        (self.work, self.wait) = (Some(work), Some((holds.hold_graph(stream)?, reclaim::hold_off())));
        Ok(())
    }

    /// Whether the user waits for one of its regions, and no launch from before that is likely to be left.
    fn must_let_go(&mut self, last_launch: Instant, now: Instant) -> bool {
        let is_wanted = self.in_use.as_ref().is_some_and(|in_use| in_use.0.is_wanted_back());
        if !is_wanted || now < *self.wanted_since.get_or_insert(now) + PATIENCE {
            return false;
        } else if self.wait.is_some() {
            return now > last_launch + PATIENCE;
        }
        let drained = self.drained.get_or_insert_with(|| {
            let (drained, device, insisting) =
                (Arc::<OnceLock<_>>::default(), self.device, reclaim::insist());
            let report = drained.clone();
            reclaim::defer(move || {
                // Nothing runs on a GPU that has faulted.
                drop((memory::wait_for_kernels(device), insisting));
                report.get_or_init(Instant::now);
            });
            drained
        });
        drained.get().is_some_and(|&drained| now > drained + PATIENCE)
    }
}

pub struct Graphs {
    captured: Vec<Captured>,
    replay: Option<(Run, Arc<GraphWait>)>,
    replays: u64,
    last_replay: Instant,
}

impl Graphs {
    pub fn new() -> Self {
        Self { captured: Vec::new(), replay: None, replays: 0, last_replay: Instant::now() }
    }

    pub fn add(&mut self, captured: Captured) {
        self.captured.push(captured);
    }

    pub fn is_empty(&self) -> bool {
        self.captured.is_empty() && self.replay.is_none()
    }

    pub fn replay(&self) -> Option<&Run> {
        self.replay.as_ref().map(|(run, _)| run)
    }

    /// Whether a launch may need the host at any time.
    pub fn has_waits(&self) -> bool {
        self.captured.iter().any(|captured| captured.wait.is_some())
    }

    /// Serves the launch that is waiting.
    pub fn poll(&mut self, health: &mut Health, now: Instant) {
        for Captured { wait, work, .. } in &self.captured {
            let is_served = |wait| self.replay.as_ref().is_some_and(|(_, served)| Arc::ptr_eq(served, wait));
            let Some((wait, _)) = wait.as_ref().filter(|(wait, _)| wait.is_waiting() && !is_served(wait))
            else {
                continue;
            };
            let error = match (health.failure.clone().or_else(|| health.watch.cause_to_stop(None, now)), work)
            {
                (Some(cause), _) => cause,
                (None, None) => Error::invalid(
                    "a graph was launched after a region of its collective had been deregistered",
                ),
                (None, Some(_)) if self.replay.is_some() => {
                    Error::invalid("graphs ran two of the team's collectives at once")
                }
                (None, Some(work)) => {
                    let deadline = deadline_after(health.links.peers.worker.context().config().team_timeout);
                    self.replay = Some((
                        Run::new(work.clone(), Tags::replay(self.replays), None, deadline),
                        wait.clone(),
                    ));
                    self.replays += 1;
                    continue;
                }
            };
            health.taint(error);
            health.last_news = now;
            wait.release();
        }
        if let Some((run, wait)) = &mut self.replay {
            self.last_replay = now;
            if run.poll(health, now).is_some() {
                wait.release();
                health.end(self.replay.take(), None, now);
            }
        }
    }

    /// Lets go of the memory of graphs that are gone, and of regions that the user waits for.
    pub fn tidy(&mut self, health: &mut Health, now: Instant) {
        self.captured
            .extract_if(.., |captured| Arc::strong_count(&captured.token) == 1)
            .for_each(|gone| health.end(gone, None, now));
        for captured in &mut self.captured {
            if !captured.must_let_go(self.last_replay, now) {
                continue;
            }
            let (in_use, work) = (captured.in_use.take(), captured.work.take());
            if let (Some(kernels), Some(in_use), None) = (&health.kernels, &in_use, &work) {
                kernels.plan.end_to_release(in_use.clone());
            }
            health.end((in_use, work), None, now);
        }
    }
}
