//! A team's collectives that have not ended, and one round of looking after them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::agreement::SilentCalls;
use super::graphs::Graphs;
use super::health::Health;
use super::links::Links;
use super::operation::{InUse, Operation};
use super::run::Run;
use crate::cuda::PooledEvent;
use crate::transport::for_teams::PERIOD;
use crate::{Error, Result};

/// A call that is a kernel.
pub struct Launched {
    pub number: u64,
    pub end: Arc<PooledEvent>,
    pub in_use: Arc<InUse>,
}

/// A call that is moved by messages. They take turns.
pub struct Queued {
    pub run: Run,
    /// `None` if it only checks that the ranks have captured the same.
    pub operation: Option<Arc<Operation>>,
    pub holds_stream: bool,
}

pub struct Queue {
    /// The number of the next call.
    pub next: u64,
    pub launched: VecDeque<Launched>,
    pub queued: VecDeque<Queued>,
    pub graphs: Graphs,
    pub silent: SilentCalls,
    /// An error of a kernel's or of a call's, until it has been explained.
    pub error: Option<(Error, Instant)>,
    pub next_check: Instant,
    pub health: Health,
}

impl Queue {
    pub fn new(links: Arc<Links>) -> Self {
        let (next, launched, queued, silent, error) = Default::default();
        Self {
            next,
            launched,
            queued,
            graphs: Graphs::new(),
            silent,
            error,
            next_check: Instant::now(),
            health: Health::new(links),
        }
    }

    /// The number of the first call that has not ended.
    pub fn unfinished(&self) -> u64 {
        let firsts = [
            self.launched.front().map(|first| first.number),
            self.queued.front().and_then(|first| first.run.number),
        ];
        firsts.into_iter().flatten().min().unwrap_or(self.next)
    }

    pub fn is_empty(&self) -> bool {
        self.launched.is_empty() && self.queued.is_empty() && self.graphs.is_empty()
    }

    /// Whether something waits for this host to move it.
    pub fn needs_host(&self) -> bool {
        !self.queued.is_empty() || self.graphs.has_waits() || self.error.is_some()
    }

    /// Fails with the reason if the next call cannot succeed.
    pub fn admit(&mut self) -> Result<()> {
        let Health { failure, watch, .. } = &mut self.health;
        *failure = failure.take().or_else(|| watch.cause_to_refuse(self.next));
        failure.clone().map_or(Ok(()), Err)
    }

    /// The number of a call that has been started.
    pub fn take_number(&mut self) -> u64 {
        (self.next, self.health.last_news) = (self.next + 1, Instant::now());
        self.next - 1
    }

    pub fn poll(&mut self, now: Instant) {
        let runs = [self.queued.front().map(|first| &first.run), self.graphs.replay()];
        let (is_moving, is_due) = (runs.iter().any(Option::is_some), now >= self.next_check);
        if runs.iter().flatten().all(|run| now < run.deadline) {
            self.health.holds.beat();
        }
        let has_helped = (is_moving || is_due) && self.health.links.peers.worker.help();
        if has_helped && is_moving {
            self.health.last_news = now;
        }
        self.health.unfinished = self.unfinished();
        if self.health.holds.has_expired() {
            self.health.taint(Error::Timeout);
        }
        if is_due {
            self.check(now);
        }
        self.poll_kernels(now);
        while let Some(first) = self.queued.front_mut()
            && let Some(result) = first.run.poll(&mut self.health, now)
        {
            let Queued { run, operation, holds_stream } = self.queued.pop_front().expect("it was the first");
            if holds_stream {
                self.health.holds.release_stream();
            }
            self.health.end(run, operation.map(|operation| (operation, result)), now);
            self.health.unfinished = self.unfinished();
        }
        self.graphs.poll(&mut self.health, now);
    }

    /// What need not be looked at often.
    fn check(&mut self, now: Instant) {
        let Health { watch, links, unfinished, kernels, .. } = &mut self.health;
        self.next_check = now + PERIOD;
        watch.listen(links, *unfinished);
        if let Err(mismatch) = self.silent.check(links) {
            watch.fail(links, *unfinished, mismatch);
        }
        let cause = watch.cause_to_stop(self.launched.front().map(|first| first.number), now);
        if let Some((kernels, cause)) = kernels.as_ref().zip(cause) {
            kernels.plan.give_up_waiting(&cause);
        }
        self.graphs.tidy(&mut self.health, now);
    }

    fn poll_kernels(&mut self, now: Instant) {
        let (health, ended) =
            (&mut self.health, self.launched.partition_point(|launched| launched.end.is_over()));
        let fault = ended.checked_sub(1).map_or(Ok(true), |last| self.launched[last].end.has_passed());
        let status = |_| health.kernels.as_ref().map_or(Ok(()), |kernels| kernels.status(&health.links));
        let result = fault.map_err(Error::from).and_then(status);
        if !health.is_tainted && self.error.is_none() {
            self.error = result.clone().err().map(|error| (error, now));
        }
        if let Some(error) = &self.error {
            let Some(cause) = health.explain(error, now) else { return };
            self.error = None;
            health.taint(cause);
        }
        let result = result.map_err(|error| health.failure.clone().unwrap_or(error));
        for Launched { in_use, .. } in self.launched.drain(..ended) {
            let operation = in_use.0.clone();
            health.end(in_use, Some((operation, result.clone())), now);
        }
        self.health.unfinished = self.unfinished();
    }
}
