//! A team's collectives that have not ended, and one round of looking after them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::agreement::SilentCalls;
use super::graphs::Graphs;
use super::kernels::Kernels;
use super::links::Links;
use super::operation::{InUse, Operation};
use super::run::Run;
use super::watch::Watch;
use crate::cuda::{PooledEvent, StreamWait};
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
    pub operation: Arc<Operation>,
    pub stream: Option<StreamWait>,
}

pub struct Queue {
    /// The number of the next call.
    pub next: u64,
    pub launched: VecDeque<Launched>,
    pub queued: VecDeque<Queued>,
    pub graphs: Graphs,
    pub silent: SilentCalls,
    pub watch: Watch,
    pub kernels: Option<Arc<Kernels>>,
    /// An error of a kernel's or of a call's, until it has been explained.
    pub error: Option<(Error, Instant)>,
    /// Why a collective has failed, once one has.
    pub failure: Option<Error>,
    pub last_news: Instant,
    pub next_check: Instant,
    timeout: Duration,
    pub links: Arc<Links>,
}

impl Queue {
    pub fn new(links: Arc<Links>) -> Self {
        let (next, launched, queued, graphs, silent, kernels, error, failure) = Default::default();
        let (watch, timeout) = (Watch::new(&links), links.peers.worker.context().config().team_timeout);
        let (last_news, next_check) = (Instant::now(), Instant::now());
        Self {
            next,
            launched,
            queued,
            graphs,
            silent,
            watch,
            kernels,
            error,
            failure,
            last_news,
            next_check,
            timeout,
            links,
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
        self.failure = self.failure.take().or_else(|| self.watch.cause_to_refuse(self.next));
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn poll(&mut self, now: Instant) {
        let (is_moving, is_due) =
            (!self.queued.is_empty() || self.graphs.is_replaying(), now >= self.next_check);
        let has_helped = (is_moving || is_due) && self.links.peers.worker.help();
        let mut has_news = has_helped && is_moving;
        if is_due {
            self.check(now);
        }
        has_news |= self.poll_kernels(now);
        let mut unfinished = self.unfinished();
        while let Some(first) = self.queued.front_mut()
            && let Some(result) = first.run.poll(&self.links, &mut self.watch, unfinished, now, &mut has_news)
        {
            self.failure = self.failure.take().or(result.clone().err());
            let Queued { run, operation, stream } = self.queued.pop_front().expect("it was the first");
            drop((run, stream));
            operation.finish(result);
            (unfinished, has_news) = (self.unfinished(), true);
        }
        has_news |= self.graphs.poll(
            &self.links,
            &mut self.watch,
            unfinished,
            (now, self.timeout),
            &mut self.failure,
        );
        if has_news {
            self.last_news = now;
        }
    }

    /// What need not be looked at often.
    pub fn check(&mut self, now: Instant) {
        let unfinished = self.unfinished();
        self.next_check = now + PERIOD;
        self.watch.listen(&self.links, unfinished);
        if let Err(mismatch) = self.silent.check(&self.links) {
            self.watch.fail(&self.links, unfinished, mismatch);
        }
        self.graphs.tidy(self.kernels.as_deref(), now);
        let cause = self.watch.cause_to_stop(self.launched.front().map(|first| first.number), now);
        if let Some((kernels, cause)) = self.kernels.as_ref().zip(cause) {
            kernels.plan.give_up_waiting(&cause);
        }
    }

    fn poll_kernels(&mut self, now: Instant) -> bool {
        let ended = self.launched.partition_point(|launched| launched.end.is_over());
        let fault = ended.checked_sub(1).map_or(Ok(true), |last| self.launched[last].end.has_passed());
        let status = || self.kernels.as_ref().map_or(Ok(()), |kernels| kernels.status(&self.links));
        let result = fault.map_err(Error::from).and_then(|_| status());
        if self.failure.is_none() && self.error.is_none() {
            self.error = result.clone().err().map(|error| (error, now));
        }
        let unfinished = self.unfinished();
        if let Some(error) = &self.error {
            let Some(cause) = self.watch.explain(&self.links, error, unfinished, now) else { return false };
            (self.error, self.failure) = (None, self.failure.take().or(Some(cause)));
        }
        let result = result.map_err(|error| self.failure.clone().unwrap_or(error));
        for Launched { in_use, .. } in self.launched.drain(..ended) {
            let operation = in_use.0.clone();
            drop(in_use);
            operation.finish(result.clone());
        }
        ended > 0
    }
}
