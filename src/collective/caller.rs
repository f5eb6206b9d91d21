//! Starting a collective: choosing how, connecting, and queueing it. One thread at a time does that, which orders the calls.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::combiner::Combiner;
use super::engine::Engine;
use super::graphs::Captured;
use super::holds::Holds;
use super::kernels::Kernels;
use super::links::{Links, Tags};
use super::operands::Operands;
use super::operation::InUse;
use super::pattern::Pattern;
use super::planner::Planner;
use super::queue::{Launched, Queued};
use super::run::Run;
use super::work::{Cuts, Work};
use crate::cuda::{Device, PooledEvent, Stream, StreamWait};
use crate::memory::Kept;
use crate::topology::Protocol;
use crate::transport::for_teams::deadline_after;
use crate::{Counters, Error, Result};

/// What waits for a collective that was started on a stream.
#[derive(PartialEq)]
pub enum Follower {
    Stream,
    Host,
}

pub struct Caller {
    pub planner: Planner,
    /// The team's GPU, if every rank has one.
    gpu: Option<(&'static Device, Arc<Combiner>)>,
    kernels: Option<Arc<Kernels>>,
    /// On the host and on the GPU. Calls share it, as they take turns.
    scratch: [Kept; 2],
    /// What kernels that were not captured have moved.
    moved: Counters,
    holds: Arc<Holds>,
    links: Arc<Links>,
    engine: Arc<Engine>,
}

impl Caller {
    pub fn new(planner: Planner, links: Arc<Links>, engine: Arc<Engine>) -> Self {
        let ((gpu, kernels, moved), holds) = (Default::default(), engine.queue().health.holds.clone());
        Self {
            planner,
            gpu,
            kernels,
            scratch: [Kept::nothing(), Kept::nothing()],
            moved,
            holds,
            links,
            engine,
        }
    }

    /// Loads what collectives on the GPU need, as that could not be done once a stream waits.
    pub fn prepare_gpu(&mut self) -> Result<()> {
        if self.planner.gpu.is_some() {
            let device = self.links.peers.worker.context().device()?;
            self.gpu = Some((device, Arc::new(Combiner::on(device)?)));
        }
        Ok(())
    }

    /// Every rank must have them.
    pub fn use_kernels(&mut self, kernels: Kernels) {
        (self.kernels, self.planner.has_kernels) = (Some(Arc::new(kernels)), true);
        self.engine.queue().health.kernels.clone_from(&self.kernels);
    }

    /// What would call the driver when it is dropped.
    pub fn hold_all(&self) -> impl Sized {
        (self.gpu.clone(), self.kernels.clone(), self.scratch.clone())
    }

    pub fn counters(&self) -> Counters {
        self.links.counters().plus(&self.moved)
    }

    fn check_place(&self, operands: &Operands, stream: Option<Stream>) -> Result<()> {
        let mut spans =
            [&operands.input, &operands.output].into_iter().filter(|span| span.len > 0 && !span.is_host());
        let Some((device, _)) = self.gpu else {
            let refusal =
                "some rank of the team has no GPU, so its collectives take only host memory and no stream";
            return if operands.call.on_gpu || stream.is_some() {
                Err(Error::invalid(refusal))
            } else {
                Ok(())
            };
        };
        let what = match () {
            () if spans.any(|span| span.device != Some(device) || !span.is_mapped_on(device)) => "buffers",
            () if stream.is_some_and(|stream| stream.device != device || !stream.is_primary()) => "stream",
            () => return Ok(()),
        };
        let ordinal = device.ordinal;
        Err(Error::invalid(format!(
            "a collective's {what} must be in the primary context of this rank's GPU, which is GPU {ordinal}"
        )))
    }

    /// `in_use` stands for the operands' memory.
    pub fn post(
        &mut self,
        operands: Operands,
        in_use: Arc<InUse>,
        stream: Option<Stream>,
    ) -> Result<Follower> {
        self.check_place(&operands, stream)?;
        let pattern = self.planner.choose(&operands.call, operands.shape.typical_len())?;
        self.engine.queue().admit()?;
        let capturing = stream.filter(|_| operands.call.is_captured);
        let captured = capturing.map(|stream| Captured::new(stream, in_use.clone())).transpose()?;
        let Some(kernels) = self.kernels.as_ref().filter(|_| pattern.is_kernel) else {
            return self.enqueue(operands, pattern, in_use, stream, captured);
        };
        // SAFETY: the places have been checked, and the queue keeps `in_use` until the launch has ended or its graph is gone.
        let launched = unsafe { kernels.launch(&operands, &pattern, stream) };
        let end = launched.map_err(|error| self.engine.status().err().unwrap_or(error))?;
        if captured.is_none() {
            self.count(&operands, &pattern);
        }
        let mut queue = self.engine.queue();
        let number = queue.take_number();
        queue.silent.add(number, operands.call.header([operands.shape.len; 2]));
        match captured {
            Some(captured) => queue.graphs.add(captured),
            None => queue.launched.extend(end.map(|end| Launched { number, end, in_use })),
        }
        Ok(Follower::Stream)
    }

    fn count(&mut self, operands: &Operands, pattern: &Pattern) {
        for step in &pattern.steps {
            let len = |is_partial| {
                step.len(&operands.shape, pattern.parts)
                    * if is_partial { operands.call.widening() } else { 1 }
            };
            step.to.iter().for_each(|_| self.moved.count_sent(len(step.is_partial), Protocol::ZeroCopy));
            step.from.iter().for_each(|source| {
                self.moved.count_received(len(source.is_partial), Protocol::ZeroCopy, true)
            });
        }
    }

    /// Does all that could block, for a collective that is moved by messages.
    fn prepare(
        &mut self,
        operands: Operands,
        pattern: Arc<Pattern>,
        in_use: &Arc<InUse>,
        is_on_stream: bool,
    ) -> Result<Arc<Work>> {
        let Operands { call, shape, input, output } = operands;
        let (cuts, gpu) = (Cuts::new(&call, &shape, &pattern), self.gpu.as_ref().filter(|_| call.on_gpu));
        for rank in BTreeSet::from_iter(pattern.partners()) {
            let endpoint = self.links.connect(rank).map_err(|error| self.engine.fail(error))?;
            gpu.inspect(|(device, _)| endpoint.prepare_for(device));
            if is_on_stream {
                self.holds.add_partner(rank, endpoint);
            }
        }
        let allocate = |len| match gpu {
            _ if len == 0 => Ok(Kept::nothing()),
            Some(&(device, _)) => {
                Kept::scratch(device, len, &[], self.links.peers.worker.context().arenas(Some(device)))
            }
            None => Ok(Kept::on_heap(len)),
        };
        let (shared, needed) = (&mut self.scratch[usize::from(call.on_gpu)], cuts.scratch_bytes());
        if !call.is_captured && shared.span.len < needed {
            *shared = allocate(needed.next_power_of_two())?;
        }
        // A graph's launch does not wait for its turn among the calls.
        let scratch = if call.is_captured { allocate(needed)? } else { shared.clone() };
        let combiner = gpu.map_or_else(|| Arc::new(Combiner::Host), |(_, combiner)| combiner.clone());
        // SAFETY: they are the operation's.
        let (input, output) = unsafe { (in_use.share(input), in_use.share(output)) };
        Ok(Arc::new(Work { call, shape, pattern, cuts, input, output, scratch, combiner }))
    }

    fn enqueue(
        &mut self,
        operands: Operands,
        pattern: Arc<Pattern>,
        in_use: Arc<InUse>,
        stream: Option<Stream>,
        mut captured: Option<Captured>,
    ) -> Result<Follower> {
        let mut after: smallvec::SmallVec<_> = operands.events().cloned().collect();
        let mut work = self.prepare(operands, pattern, &in_use, stream.is_some())?;
        let deadline = deadline_after(self.links.peers.worker.context().config().team_timeout);
        let mut follower = Follower::Stream;
        match (stream, &mut captured) {
            (Some(stream), Some(captured)) => {
                captured.wait_for(work.clone(), stream, &self.holds)?;
                work = Arc::new(work.without_data());
            }
            // A copy on the legacy stream that waited behind a hold would block every launch, also those that end the hold.
            (Some(stream), None) if stream.is_blocking()? => {
                after.extend(PooledEvent::if_busy(stream)?);
                follower = Follower::Host;
            }
            (Some(stream), None) => {
                StreamWait::make_room(stream)?;
                after.extend(PooledEvent::if_busy(stream)?);
                self.holds.hold_stream(stream, deadline)?;
            }
            (None, _) => {}
        }
        let mut queue = self.engine.queue();
        let number = queue.take_number();
        let mut run = Run::new(work, Tags::call(number), Some(number), deadline);
        run.after = after;
        let operation = captured.is_none().then(|| in_use.0.clone());
        queue.queued.push_back(Queued {
            run,
            holds_stream: stream.is_some() && captured.is_none() && follower == Follower::Stream,
            operation,
        });
        captured.into_iter().for_each(|captured| queue.graphs.add(captured));
        Ok(follower)
    }
}
