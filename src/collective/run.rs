//! One collective that is moved by messages, from its turn to its end.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::agreement::Agreement;
use super::flow::Flow;
use super::links::{Links, Tags};
use super::watch::{GRACE, Watch};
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
        let (after, agreement, flow, misfit, error, stopping) = Default::default();
        Self { work, tags, number, after, deadline, agreement, flow, misfit, error, stopping }
    }

    /// Gives the result once its memory may be used again. `unfinished` is the number of the first call that has not ended.
    pub fn poll(
        &mut self,
        links: &Links,
        watch: &mut Watch,
        unfinished: u64,
        now: Instant,
        has_news: &mut bool,
    ) -> Option<Result<()>> {
        if self.error.is_none() && self.stopping.is_none() {
            let check = |work: &Work| if work.expiry.has_passed() { Err(Error::Timeout) } else { Ok(()) };
            // A round can be held up in the driver for as long as the stream waits.
            match check(&self.work)
                .and_then(|()| self.advance(links))
                .and_then(|news| check(&self.work).map(|()| news))
            {
                Ok(_) if self.agreement.is_reached && self.flow.is_done(&self.work) => return Some(Ok(())),
                Ok(false) if now >= self.deadline => self.error = Some((Error::Timeout, now)),
                Ok(news) => *has_news |= news,
                Err(error) => self.error = Some((error, now)),
            }
        }
        if self.stopping.is_none() {
            let cause = match &self.error {
                Some(error) => watch.explain(links, error, unfinished, now),
                None => watch.cause_to_stop(self.number, now),
            };
            self.stopping = Some((cause?, now));
        }
        let (cause, since) = self.stopping.as_ref()?;
        self.flow.stop(now >= *since + GRACE).then(|| Err(cause.clone()))
    }

    fn advance(&mut self, links: &Links) -> Result<bool> {
        let mut has_news = false;
        while let Some(event) = self.after.last() {
            if !event.has_passed()? {
                return Ok(has_news);
            }
            has_news = self.after.pop().is_some();
        }
        if self.misfit.is_none() {
            match self.flow.advance(&self.work, links, self.tags) {
                Err(misfit @ Error::TooShort { .. }) => self.misfit = Some(misfit),
                other => has_news |= other?,
            }
        }
        has_news |= self.agreement.advance(links, self.tags, &self.work.call, &self.work.shape)?;
        self.misfit.clone().filter(|_| self.agreement.is_reached).map_or(Ok(has_news), Err)
    }
}
