//! Taking a rank's steps by messages, each as soon as its data has come.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::call::Kind;
use super::data_type::ReduceOp;
use super::links::{Links, Tags, blame};
use super::pattern::Step;
use super::reduce::Elements;
use super::work::{WINDOW, Work};
use crate::cuda::PooledEvent;
use crate::memory::Kept;
use crate::{Error, RecvRequest, Request, Result};

#[derive(PartialEq)]
enum Stage {
    Receiving,
    Combining,
    Sending,
    Done,
}

/// A step, for one chunk.
struct Task {
    step: usize,
    stage: Stage,
    len: usize,
    tag: u64,
    /// What it combines, if it does, and where the result goes.
    sources: SmallVec<[Elements; 4]>,
    sink: Elements,
    /// What it sends on.
    result: Kept,
    /// Whether its result lies in a slot.
    sends_from_slot: bool,
    /// The receives that have yet to be posted.
    places: Vec<(usize, Kept)>,
    /// Each with its rank, and a receive with its length.
    receives: Vec<(usize, usize, RecvRequest<Kept>)>,
    sends: Vec<(usize, Request<Kept>)>,
    combined: Option<Arc<PooledEvent>>,
}

impl Work {
    /// `None` if the step's part has no bytes in this wave. `slot` is the step's first.
    fn task(&self, rank: usize, tags: Tags, (wave, index, slot): (usize, usize, usize)) -> Option<Task> {
        let (Self { call, shape, pattern, cuts, .. }, step) = (self, &self.pattern.steps[index]);
        let (ranges, skip) = (shape.part(step.part, pattern.parts), wave * cuts.chunk);
        let len = step.len(shape, pattern.parts).saturating_sub(skip).min(cuts.chunk);
        if len == 0 {
            return None;
        }
        let input = step.reads.then(|| self.input.part(ranges[0].start + skip, len));
        let output = step.writes.then(|| self.output.part(ranges[1].start + skip, len));
        let bytes = |is_partial| if is_partial { len * call.widening() } else { len };
        let first_slot = wave % WINDOW * cuts.slots + slot;
        let slot =
            |nth, is_partial| self.scratch.part((first_slot + nth) * cuts.slot_bytes, bytes(is_partial));
        let elements = |memory: &Kept| Elements { ptr: memory.span.ptr, is_wide: memory.span.len > len };
        let is_exchange = call.kind == Kind::AllToAll;
        let lands = step.only_receives(call.kind) || (is_exchange && !step.reads && !self.is_in_place());
        // The two ends of an all-to-all number a part differently, and have only one for each other.
        let tag = tags.data(if is_exchange { 0 } else { step.part * cuts.window } + wave % cuts.window);

        let passing = || {
            input
                .clone()
                .filter(|_| step.from.is_empty())
                .unwrap_or_else(|| slot(step.from.len(), step.is_partial))
        };
        let result = output.unwrap_or_else(passing);
        let (mut sources, mut places) = (SmallVec::<[Elements; 4]>::new(), Vec::new());
        for (nth, source) in step.from.iter().enumerate() {
            let place = if lands { result.clone() } else { slot(nth, source.is_partial) };
            sources.push(elements(&place));
            places.push((source.rank, place));
        }
        if let Some(input) = &input {
            sources.insert(step.from.partition_point(|source| source.rank < rank), elements(input));
        }
        let sink = elements(&result);
        if matches!(sources[..], [only] if only.ptr == sink.ptr) {
            sources.clear();
        }
        let result = input.filter(|_| step.from.is_empty()).unwrap_or(result);
        let (stage, receives, sends) = (Stage::Receiving, Vec::new(), Vec::new());
        Some(Task {
            step: index,
            stage,
            len,
            tag,
            sources,
            sink,
            result,
            sends_from_slot: !step.writes && !step.from.is_empty(),
            places,
            receives,
            sends,
            combined: None,
        })
    }
}

impl Task {
    fn is_combined(&self) -> Result<bool> {
        Ok(self.combined.as_ref().map_or(Ok(true), |end| end.has_passed())?)
    }

    fn needs_slots(&self) -> bool {
        match self.stage {
            Stage::Receiving | Stage::Combining => !self.sources.is_empty(),
            Stage::Sending => self.sends_from_slot,
            Stage::Done => false,
        }
    }

    /// `earlier` are the tasks before it in its wave. It says whether there was news.
    fn advance(&mut self, work: &Work, links: &Links, earlier: &[Self]) -> Result<bool> {
        let (step, mut has_news) = (&work.pattern.steps[self.step], false);
        for (rank, place) in self.places.drain(..) {
            self.receives.push((rank, place.span.len, links.connected(rank)?.recv(self.tag, place)));
        }
        while let Some(result) = self.receives.last_mut().and_then(|(.., request)| request.peek()) {
            let (rank, capacity, _) = self.receives.pop().expect("it was the last");
            let needed = result.map_err(blame(rank))?.1.len();
            has_news = (needed == capacity).then_some(true).ok_or(Error::TooShort { needed, capacity })?;
        }
        let is_read = |other: &Self| {
            let Step { part, reads, .. } = work.pattern.steps[other.step];
            other.stage != Stage::Done && reads && part == step.part
        };
        let would_overwrite =
            || !self.sources.is_empty() && step.writes && work.is_in_place() && earlier.iter().any(is_read);
        if self.stage == Stage::Receiving && self.receives.is_empty() && !would_overwrite() {
            if !self.sources.is_empty() {
                let averages = step.finishes && work.call.op == Some(ReduceOp::Average);
                let (ends, divisor) =
                    ((&self.sources[..], self.sink), if averages { links.size() as u32 } else { 1 });
                // SAFETY: the ranges are parts of the work's memory, which is kept until every task's launch has ended.
                self.combined = unsafe { work.combiner.combine(&work.call, ends, self.len, divisor) }?;
            }
            (self.stage, has_news) = (Stage::Combining, true);
        }
        if self.stage == Stage::Combining && (step.from.is_empty() || self.is_combined()?) {
            for &rank in &step.to {
                self.sends.push((rank, links.connected(rank)?.send(self.tag, self.result.clone())));
            }
            (self.stage, has_news) = (Stage::Sending, true);
        }
        while let Some(result) = self.sends.last_mut().and_then(|(_, request)| request.peek()) {
            let (rank, _) = self.sends.pop().expect("it was the last");
            has_news = result.map(|_| true).map_err(blame(rank))?;
        }
        if self.stage == Stage::Sending && self.sends.is_empty() && self.is_combined()? {
            (self.stage, has_news) = (Stage::Done, true);
        }
        Ok(has_news)
    }
}

/// One pass over some [`Work`]. Unless it is done, [stop](Self::stop) it before dropping it.
#[derive(Default)]
pub struct Flow {
    begun: usize,
    waves: VecDeque<Vec<Task>>,
}

impl Flow {
    /// Says whether there was news. It fails with [`Error::TooShort`] if a message has the wrong length.
    pub fn advance(&mut self, work: &Work, links: &Links, tags: Tags) -> Result<bool> {
        while self.begun < work.cuts.waves
            && self.waves.len() < work.cuts.window
            && !self.waves.iter().nth_back(WINDOW - 1).is_some_and(|wave| wave.iter().any(Task::needs_slots))
        {
            let (mut wave, mut slot) = (Vec::new(), 0);
            for (index, step) in work.pattern.steps.iter().enumerate() {
                wave.extend(work.task(links.rank, tags, (self.begun, index, slot)));
                slot += step.slots(work.call.kind);
            }
            self.waves.push_back(wave);
            self.begun += 1;
        }
        let is_sending = |task: &Task| task.stage != Stage::Done && work.pattern.steps[task.step].reads;
        let (holds_receives, mut has_news) =
            (work.receives_last() && self.waves.iter().flatten().any(is_sending), false);
        for wave in &mut self.waves {
            for index in 0..wave.len() {
                let (earlier, rest) = wave.split_at_mut(index);
                if !holds_receives || rest[0].places.is_empty() {
                    has_news |= rest[0].advance(work, links, earlier)?;
                }
            }
        }
        while self.waves.front().is_some_and(|wave| wave.iter().all(|task| task.stage == Stage::Done)) {
            has_news |= self.waves.pop_front().is_some();
        }
        Ok(has_news)
    }

    pub fn is_done(&self, work: &Work) -> bool {
        self.begun == work.cuts.waves && self.waves.is_empty()
    }

    /// Cancels its requests, and says whether none of them and no launch is left. With `insists`, it does not wait for a peer.
    pub fn stop(&mut self, insists: bool) -> bool {
        fn goes_on<T>(request: &mut Request<Kept, T>, insists: bool) -> bool {
            if insists {
                request.time_out()
            } else {
                request.cancel()
            }
            request.peek().is_none()
        }
        self.waves.iter_mut().flatten().fold(true, |is_over, task| {
            task.receives.retain_mut(|(.., request)| goes_on(request, insists));
            task.sends.retain_mut(|(_, request)| goes_on(request, insists));
            let is_combined = task.combined.as_ref().is_none_or(|end| end.is_over());
            is_over && task.receives.is_empty() && task.sends.is_empty() && is_combined
        })
    }
}
