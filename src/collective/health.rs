//! What all of a team's collectives share while they are looked after: whether the team has failed, and why.

use std::sync::Arc;
use std::time::Instant;

use super::holds::Holds;
use super::kernels::Kernels;
use super::links::Links;
use super::operation::Operation;
use super::watch::Watch;
use crate::{Error, Result};

/// What a round has finished with. Dropping it may call the user's wakers, so the queue must not be locked then.
pub struct Ended {
    memory: Option<Box<dyn Send>>,
    result: Option<(Arc<Operation>, Result<()>)>,
}

impl Drop for Ended {
    fn drop(&mut self) {
        /// It also runs if a waker of the memory's panics.
        struct Finish(Option<(Arc<Operation>, Result<()>)>);

        impl Drop for Finish {
            fn drop(&mut self) {
                self.0.take().into_iter().for_each(|(operation, result)| operation.finish(result));
            }
        }
        let _finish = Finish(self.result.take());
        self.memory = None;
    }
}

pub struct Health {
    pub watch: Watch,
    pub kernels: Option<Arc<Kernels>>,
    pub holds: Arc<Holds>,
    /// Why a collective has failed or was refused, once one has.
    pub failure: Option<Error>,
    /// Whether one that had started has failed. Its output may be the input of the next.
    pub is_tainted: bool,
    /// The number of the first call that has not ended.
    pub unfinished: u64,
    pub last_news: Instant,
    pub ended: Vec<Ended>,
    pub links: Arc<Links>,
}

impl Health {
    pub fn new(links: Arc<Links>) -> Self {
        let (watch, holds) = (Watch::new(&links), Holds::new(links.peers.worker.context().config()));
        let (kernels, failure, is_tainted, unfinished, ended) = Default::default();
        Self {
            watch,
            kernels,
            holds,
            failure,
            is_tainted,
            unfinished,
            last_news: Instant::now(),
            ended,
            links,
        }
    }

    /// Whether no collective's output may be wrong. A rank must pass none on otherwise, as the others would take it for right.
    pub fn is_sound(&self) -> bool {
        !self.is_tainted && self.kernels.as_ref().is_none_or(|kernels| kernels.plan.status().is_ok())
    }

    /// For a collective that has failed. Call it before its stream goes on.
    pub fn taint(&mut self, cause: Error) {
        self.watch.fail(&self.links, self.unfinished, cause.clone());
        if !std::mem::replace(&mut self.is_tainted, true) {
            self.kernels.iter().for_each(|kernels| kernels.plan.stop_now(cause.clone()));
        }
        self.failure.get_or_insert(cause);
    }

    /// As [`Watch::explain`].
    pub fn explain(&mut self, error: &(Error, Instant), now: Instant) -> Option<Error> {
        self.watch.explain(&self.links, error, self.unfinished, now)
    }

    /// Has `memory` dropped once the queue is unlocked, and then gives an operation its result.
    pub fn end(
        &mut self,
        memory: impl Send + 'static,
        result: Option<(Arc<Operation>, Result<()>)>,
        now: Instant,
    ) {
        self.ended.push(Ended { memory: Some(Box::new(memory)), result });
        self.last_news = now;
    }
}
