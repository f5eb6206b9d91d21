//! One collective that is moved by messages, from its turn to its end.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::agreement::Agreement;
use super::flow::Flow;
use super::health::Health;
use super::links::Tags;
use super::watch::GRACE;
use super::work::Work;
use crate::cuda::PooledEvent;
use crate::{Error, Result};

pub struct Run {
    work: Arc<Work>,
    tags: Tags,
    /// Its number among the calls. A graph's launch has none.
    pub number: Option<u64>,
    /// The work on streams that it follows.
    pub after: SmallVec<[Arc<PooledEvent>; 2]>,
    pub deadline: Instant,
    has_begun: bool,
    agreement: Agreement,
    flow: Flow,
    /// A message had the wrong length. The agreement will say why.
    misfit: Option<Error>,
    error: Option<(Error, Instant)>,
    /// The team's failure, once it is being stopped for that.
    stopping: Option<(Error, Instant)>,
}

impl Run {
    pub fn new(work: Arc<Work>, tags: Tags, number: Option<u64>, deadline: Instant) -> Self {
        let (after, has_begun, agreement, flow, misfit, error, stopping) = Default::default();
        Self { work, tags, number, after, deadline, has_begun, agreement, flow, misfit, error, stopping }
    }

    /// Gives the result once its memory may be used again.
    pub fn poll(&mut self, health: &mut Health, now: Instant) -> Option<Result<()>> {
        if self.error.is_none() && self.stopping.is_none() {
            // A round can be held up in the driver until the watchdog has let the stream go on.
            match self
                .advance(health)
                .and_then(|news| if health.holds.has_expired() { Err(Error::Timeout) } else { Ok(news) })
            {
                Ok(_) if self.agreement.is_reached && self.flow.is_done(&self.work) => return Some(Ok(())),
                Ok(false) if now >= self.deadline => self.error = Some((Error::Timeout, now)),
                Ok(false) => {}
                Ok(true) => health.last_news = now,
                Err(error) => self.error = Some((error, now)),
            }
        }
        if self.stopping.is_none() {
            let cause = match &self.error {
                Some(error) => health.explain(error, now),
                None => health.watch.cause_to_stop(self.number, now),
            };
            health.taint(self.stopping.insert((cause?, now)).0.clone());
        }
        let (cause, since) = self.stopping.as_ref()?;
        self.flow.stop(now >= *since + GRACE).then(|| Err(cause.clone()))
    }

    /// Says whether there was news.
    fn advance(&mut self, health: &Health) -> Result<bool> {
        while let Some(event) = self.after.last() {
            if !event.has_passed()? {
                return Ok(false);
            }
            self.after.pop();
        }
        let mut has_news = !self.has_begun;
        self.has_begun |= health.is_sound();
        if !self.has_begun || health.holds.has_expired() {
            return Ok(false);
        }
        if self.misfit.is_none() {
            match self.flow.advance(&self.work, &health.links, self.tags) {
                Err(misfit @ Error::TooShort { .. }) => self.misfit = Some(misfit),
                other => has_news |= other?,
            }
        }
        has_news |= self.agreement.advance(&health.links, self.tags, &self.work.call, &self.work.shape)?;
        self.misfit.clone().filter(|_| self.agreement.is_reached).map_or(Ok(has_news), Err)
    }
}
