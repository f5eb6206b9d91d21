//! A collective that has yet to be started, and the ways to start it.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::algorithm::Algorithm;
use super::buffers::{Buffers, Timing};
use super::call::Call;
use super::caller::Follower;
use super::data_type::DataType;
use super::operands::{Counts, Operands};
use super::operation::{InUse, Operation};
use super::pending::Pending;
use super::team::Team;
use crate::cuda::Stream;
use crate::memory::Borrows;
use crate::{Error, Failure, Result, process};

/// One of a [`Team`]'s operations, to [`wait`](Self::wait) for, [`start`](Self::start) as a request, or
/// [start on a stream](Self::start_on) or in a graph.
///
/// If it fails for a reason of this rank's own arguments, it has not started: the team is whole, and the call can be made again.
#[must_use = "nothing happens until it is started or waited for"]
pub struct Collective<'a, B> {
    pub(super) team: &'a Team,
    pub(super) call: Call,
    pub(super) buffers: B,
    pub(super) counts: Option<Counts>,
}

impl<B: Buffers> Collective<'_, B> {
    /// Names the type of the elements, in place of the buffer's own. A reduction needs this for a buffer that has only bytes,
    /// such as a [`RegionSlice`](crate::RegionSlice) or a [`RawBuffer`](crate::RawBuffer).
    pub fn data_type(mut self, data_type: DataType) -> Self {
        self.call.data_type = Some(data_type);
        self
    }

    /// Uses this algorithm, and not the one with the best estimate. All ranks must name the same.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.call.algorithm = Some(algorithm);
        self
    }

    /// Whether, on GPU memory of any size, it is one kernel rather than [moved by messages](crate::AlgorithmChoice). Only then does
    /// [`start_on`](Self::start_on) need no more of the CPU, so it tells whether to prefer that to [`start`](Self::start).
    pub fn is_kernel(&self) -> bool {
        !process::is_fork() && self.team.caller.lock().planner.is_kernel(&self.call)
    }

    fn post(&mut self, on: Option<&CudaStream>) -> Result<(Arc<Operation>, Follower)> {
        process::refuse_fork()?;
        let (team, mut call) = (self.team, self.call);
        // SAFETY: it is borrowed for this call, and a recorded event no longer needs it.
        let stream = on.map(|stream| unsafe { Stream::of(stream) }).transpose()?;
        (call.on_gpu, call.is_captured) = (stream.is_some(), stream.is_some_and(Stream::is_capturing));
        let mut timing = match on {
            Some(_) if call.is_captured => Timing::Graph,
            Some(stream) => Timing::Stream(Borrows::new(stream)),
            None => Timing::Request,
        };
        let (mut input, mut output) = self.buffers.sides(&mut timing)?;
        // As after a launch, the owner of raw memory may free it on the stream at once.
        for side in input.iter_mut().chain([&mut output]).filter(|_| matches!(timing, Timing::Stream(_))) {
            side.memory.span = side.memory.span.clone().async_freeable();
        }
        let sides = [input.as_ref(), Some(&output)];
        for memory in sides.iter().flatten().map(|side| &side.memory).filter(|_| call.is_captured) {
            if memory.span.event.is_some() || memory.lender.as_ref().is_some_and(|lender| !lender.is_shared())
            {
                return Err(Error::invalid(
                    "a graph cannot keep a loan, or follow a buffer's own stream; capture a slice of a region",
                ));
            }
        }
        let operands =
            Operands::new(call, (team.rank(), team.size()), (input.as_ref(), &output), self.counts.as_ref())?;
        let in_use = InUse::new(&team.engine, sides, stream.is_none())?;
        let operation = in_use.0.clone();
        team.caller.lock().post(operands, in_use, stream).map(|follower| (operation, follower))
    }

    /// Does it, and gives the buffers back. They may be borrowed. A GPU buffer is used after the work that is queued on it.
    pub fn wait(mut self) -> Result<B> {
        /// Another task's waker may panic during the wait, and the buffers may be borrowed.
        struct Unwinding(Option<Arc<Operation>>);

        impl Drop for Unwinding {
            fn drop(&mut self) {
                self.0.iter().for_each(|operation| {
                    operation.recall("a thread panicked while it waited for a collective")
                });
            }
        }
        let (operation, _) = self.post(None)?;
        let mut unwinding = Unwinding(Some(operation.clone()));
        let result = Pending::new(Ok(operation), self.buffers).wait();
        unwinding.0 = None;
        Ok(result?)
    }

    /// Starts it after the work on `stream`. Later work there follows it, and the host waits for neither.
    ///
    /// The exception is a collective that is [moved by messages](crate::AlgorithmChoice) on the default stream, or on any stream that is not
    /// non-blocking. The call then returns when it has ended, as a later copy to the host on such a stream could stop it.
    ///
    /// If it fails the stream goes on, and **later kernels see whatever the output holds**. So check [`Team::status`] before
    /// trusting their results.
    ///
    /// cudarc's buffers are borrowed, as for a kernel launch. Keep a `CudaSlice` until the stream has passed this point, for the
    /// reason that [`StreamGroup`](crate::StreamGroup) gives. A buffer that is given by value is dropped when it is over.
    ///
    /// If the stream is capturing, each launch of the graph does it. All ranks must then capture it, on slices of regions or
    /// on buffers that the graph can keep. A launch must not run beside another of the team's collectives on the GPU. Let its
    /// launches end, and destroy it, before deregistering its regions, or the team fails.
    pub fn start_on(mut self, stream: &CudaStream) -> Result<()> {
        let (operation, follower) = self.post(Some(stream))?;
        operation.keep(self.buffers.into_owners());
        if follower == Follower::Host {
            return Ok(Pending::new(Ok(operation), ()).wait()?);
        }
        operation.engine.set_going();
        Ok(())
    }
}

impl<B: Buffers + 'static> Collective<'_, B> {
    /// Starts it as a request, which owns the buffers. A GPU buffer is used after the work that is queued on it.
    pub fn start(mut self) -> Pending<B> {
        let pending = Pending::new(self.post(None).map(|(operation, _)| operation), self.buffers);
        if !process::is_fork() {
            self.team.engine.set_going();
        }
        pending
    }
}

impl<B: Buffers + 'static> IntoFuture for Collective<'_, B> {
    type Output = Result<B, Failure<B>>;
    type IntoFuture = Pending<B>;

    fn into_future(self) -> Pending<B> {
        self.start()
    }
}

impl<B> std::fmt::Debug for Collective<'_, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Collective({})", self.call.kind)
    }
}
