//! The collectives that graphs have captured.
//!
//! One that is a kernel needs only its memory kept. Any other leaves a wait in the graph, and is moved by messages whenever
//! a launch comes to that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::kernels::Kernels;
use super::links::{Links, Tags};
use super::operation::InUse;
use super::run::Run;
use super::watch::Watch;
use super::work::Work;
use crate::cuda::reclaim::{self, HoldOff};
use crate::cuda::{GraphWait, Stream};
use crate::transport::for_teams::WATCHDOG;
use crate::{Error, Result};

/// How long a region that is wanted back waits for its graph to go. The driver reports that a moment after it is destroyed.
const PATIENCE: Duration = Duration::from_millis(100);
/// A stream whose collective is this far past its deadline is let go by a watchdog, as the progress thread is held up.
pub const OVERTIME: Duration = Duration::from_secs(1);

pub struct Captured {
    /// The graph has a clone.
    token: Arc<()>,
    /// Both are `None` once a region has been taken back.
    in_use: Option<Arc<InUse>>,
    work: Option<Arc<Work>>,
    wait: Option<Arc<GraphWait>>,
    /// A free of gpulane's would wait for a launch that waits, and block the copies that that waits for.
    hold_off: Option<HoldOff>,
    wanted_since: Option<Instant>,
}

impl Captured {
    /// Ties it to the graph that `stream` is capturing.
    pub fn new(stream: Stream, in_use: Arc<InUse>) -> Result<Self> {
        let captured =
            Self { token: Arc::default(), in_use: Some(in_use), work: None, wait: None, hold_off: None, wanted_since: None };
        stream.keep_in_graph(|| captured.token.clone()).map(|_| captured)
    }

    /// Has each launch wait here until `work` is done.
    pub fn wait_for(&mut self, work: Arc<Work>, stream: Stream, timeout: Duration) -> Result<()> {
        let wait = Arc::new(GraphWait::new(stream.device)?);
        let (watched, mut since) = (Arc::downgrade(&wait), None::<(u32, Instant)>);
        let expiry = work.expiry.clone();
        WATCHDOG.add(move || {
            let Some(wait) = watched.upgrade() else { return false };
            let (launch, now) = (wait.releases(), Instant::now());
            since =
                wait.is_waiting().then(|| since.filter(|&(seen, _)| seen == launch).unwrap_or((launch, now)));
            if since.is_some_and(|(_, since)| now - since > timeout + OVERTIME) {
                expiry.pass();
                wait.release();
            }
            true
        })?;
        wait.capture(stream)?;
        (self.work, self.wait, self.hold_off) = (Some(work), Some(wait), Some(reclaim::hold_off()));
        Ok(())
    }
}

#[derive(Default)]
pub struct Graphs {
    captured: Vec<Captured>,
    replay: Option<(Run, Arc<GraphWait>)>,
    replays: u64,
}

impl Graphs {
    pub fn add(&mut self, captured: Captured) {
        self.captured.push(captured);
    }

    pub fn is_empty(&self) -> bool {
        self.captured.is_empty() && self.replay.is_none()
    }

    pub fn is_replaying(&self) -> bool {
        self.replay.is_some()
    }

    /// Whether a launch may need the host at any time.
    pub fn has_waits(&self) -> bool {
        self.captured.iter().any(|captured| captured.wait.is_some())
    }

    /// Serves the launch that is waiting, and says whether there was news. It sets `failure` before a failed launch goes on.
    pub fn poll(
        &mut self,
        links: &Links,
        watch: &mut Watch,
        unfinished: u64,
        (now, timeout): (Instant, Duration),
        failure: &mut Option<Error>,
    ) -> bool {
        let mut has_news = false;
        for Captured { wait, work, .. } in &self.captured {
            let is_served = |wait| self.replay.as_ref().is_some_and(|(_, served)| Arc::ptr_eq(served, wait));
            let has_expired = work.as_ref().is_some_and(|work| work.expiry.has_passed());
            let Some(wait) =
                wait.as_ref().filter(|wait| !is_served(wait) && (wait.is_waiting() || has_expired))
            else {
                continue;
            };
            let error = match (failure.clone().or_else(|| watch.cause_to_stop(None, now)), work) {
                (Some(cause), _) => cause,
                (None, _) if has_expired => Error::Timeout,
                (None, None) => Error::invalid(
                    "a graph was launched after a region of its collective had been deregistered",
                ),
                (None, Some(_)) if self.replay.is_some() => {
                    Error::invalid("graphs ran two of the team's collectives at once")
                }
                (None, Some(work)) => {
                    let run = Run::new(work.clone(), Tags::replay(self.replays), None, now + timeout);
                    (self.replay, self.replays, has_news) =
                        (Some((run, wait.clone())), self.replays + 1, true);
                    continue;
                }
            };
            watch.fail(links, unfinished, failure.get_or_insert(error).clone());
            has_news |= wait.is_waiting();
            wait.release();
        }
        if let Some((run, wait)) = &mut self.replay
            && let Some(result) = run.poll(links, watch, unfinished, now, &mut has_news)
        {
            *failure = failure.take().or(result.err());
            wait.release();
            (self.replay, has_news) = (None, true);
        }
        has_news
    }

    /// Lets go of the memory of graphs that are gone, and of regions that the user waits for.
    pub fn tidy(&mut self, kernels: Option<&Kernels>, now: Instant) {
        self.captured.retain(|captured| Arc::strong_count(&captured.token) > 1);
        for captured in &mut self.captured {
            let is_wanted = captured.in_use.as_ref().is_some_and(|in_use| in_use.0.is_wanted_back());
            if is_wanted && now - *captured.wanted_since.get_or_insert(now) > PATIENCE {
                let (in_use, is_kernel) = (captured.in_use.take(), captured.work.take().is_none());
                kernels
                    .filter(|_| is_kernel)
                    .zip(in_use)
                    .into_iter()
                    .for_each(|(kernels, in_use)| kernels.plan.end_to_release(in_use));
            }
        }
    }
}
