//! Timing and checking a team's collectives. Every rank runs the same.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use gpulane::cudarc::driver::CudaStream;
use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags as Flags, CUstreamCaptureMode as Mode};
use gpulane::{Algorithm, Buffers, Collective, DataType, ReduceOp, Rights, Team};
use serde::Serialize;

use crate::clock::Clock;
use crate::exercise::wait;
use crate::measure::{WARM_UP, main_protocol};
use crate::memory::{Bytes, boxed_zeros};
use crate::side::{Role, Side};
use crate::{Case, Effort, Measurement, Test};

/// The collectives in one graph.
const CAPTURED: u64 = 16;
/// The inputs repeat after this many elements. It is prime, so that a part in the wrong place shows.
const PERIOD: usize = 1021;
/// The tag by which a client and a server form a team.
const MEETING: u64 = 1;

/// How each collective is started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// As a request, which is waited for
    Request,
    /// On a stream, which is then synchronised
    Stream,
    /// By a CUDA graph of 16 collectives
    Graph,
}

/// What a collective adds to a [`Measurement`].
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct CollectiveFigures {
    pub ranks: usize,
    pub start: Start,
    pub bus_bandwidth_gbps: f64,
    pub algorithm: String,
    pub is_kernel: bool,
    pub reason: String,
}

type Pair = (Box<dyn Bytes>, Box<dyn Bytes>);

/// One rank's part in measuring a case.
pub struct CollectiveCase<'a> {
    /// The ranks.
    pub team: &'a Team,
    /// Its size is that of a part.
    pub case: &'a Case,
    /// How each is started.
    pub start: Start,
    /// In place of the one that the team would choose.
    pub algorithm: Option<Algorithm>,
}

/// One side's part in measuring its case in a team of the two, in which the client is rank 0.
pub(crate) fn measure_between(side: &Side, effort: Effort) -> Result<Measurement> {
    let all_gather = |own: &[u8]| -> Result<_> {
        let sent = side.peer.send(MEETING, own.to_vec());
        let (theirs, _) = wait(side.peer.recv_bytes(MEETING))?;
        let own = wait(sent)?;
        Ok(if side.role == Role::Client { vec![own, theirs] } else { vec![theirs, own] })
    };
    let team = Team::builder().context(&side.allocator).from_all_gather(side.role as usize, 2, all_gather)?;
    CollectiveCase { team: &team, case: &side.case, start: Start::Request, algorithm: None }.measure(effort)
}

impl CollectiveCase<'_> {
    /// The parts in the input and in the output.
    fn parts(&self) -> [usize; 2] {
        match (self.case.test, self.team.size()) {
            (Test::AllGather, ranks) => [1, ranks],
            (Test::ReduceScatter, ranks) => [ranks, 1],
            (Test::AllToAll, ranks) => [ranks; 2],
            _ => [1; 2],
        }
    }

    fn call<B: Buffers>(&self, buffers: B) -> Collective<'_, B> {
        let collective = match self.case.test {
            Test::Broadcast => self.team.broadcast(buffers, 0),
            Test::AllGather => self.team.all_gather(buffers),
            Test::ReduceScatter => self.team.reduce_scatter(buffers, ReduceOp::Sum),
            Test::AllToAll => self.team.all_to_all(buffers),
            _ => self.team.all_reduce(buffers, ReduceOp::Sum),
        };
        self.algorithm.into_iter().fold(collective.data_type(DataType::F32), Collective::algorithm)
    }

    /// Does `count` of them on new inputs, and checks the output.
    fn pass(&self, (mut input, output): Pair, count: u64, clock: &mut Clock) -> Result<Pair> {
        let (team, part) = (self.team, self.case.size / size_of::<f32>());
        // Sums of these are exact.
        let value = |rank: usize, index: usize| ((index + 37 * rank + count as usize) % PERIOD) as f32;
        let own = Vec::from_iter((0..part * self.parts()[0]).map(|index| value(team.rank(), index)));
        input.write(0, bytemuck::cast_slice(&own))?;
        team.barrier().wait()?;
        let (input, output) = match self.start {
            Start::Request => {
                let mut buffers = Some((input, output));
                Self::time(count, clock, || {
                    buffers = buffers.take().map(|pair| self.call(pair).wait()).transpose()?;
                    Ok(())
                })?;
                buffers.context("the buffers are gone")?
            }
            _ => self.on_stream(&team.context().cuda()?.new_stream()?, (input, output), count, clock)?,
        };
        let sums = Vec::from_iter(
            (0..PERIOD).map(|index| (0..team.size()).map(|rank| value(rank, index)).sum::<f32>()),
        );
        let expected = |index: usize| match self.case.test {
            Test::Broadcast => value(0, index),
            Test::AllGather => value(index / part, index % part),
            Test::ReduceScatter => sums[(team.rank() * part + index) % PERIOD],
            Test::AllToAll => value(index / part, team.rank() * part + index % part),
            _ => sums[index % PERIOD],
        };
        let mut got = vec![0f32; part * self.parts()[1]];
        output.read(0, bytemuck::cast_slice_mut(&mut got))?;
        let wrong = (0..got.len()).find(|&index| got[index] != expected(index));
        ensure!(wrong.is_none(), "rank {} has wrong data at element {}", team.rank(), wrong.unwrap_or(0));
        Ok((input, output))
    }

    fn time(count: u64, clock: &mut Clock, mut step: impl FnMut() -> Result<()>) -> Result<()> {
        clock.start();
        (0..count).try_for_each(|_| step().map(|()| clock.lap()))?;
        clock.stop();
        Ok(())
    }

    fn on_stream(
        &self,
        stream: &Arc<CudaStream>,
        (input, output): Pair,
        count: u64,
        clock: &mut Clock,
    ) -> Result<Pair> {
        let register =
            |buffer| self.team.worker().register(buffer, Rights::NONE).map_err(gpulane::Error::from);
        let (input, output) = (register(input)?, register(output)?);
        let queue = || self.call((input.as_slice(), output.as_slice())).start_on(stream);
        if self.start == Start::Graph {
            stream.begin_capture(Mode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            (0..CAPTURED).try_for_each(|_| queue())?;
            let graph = stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
            let graph = graph.context("nothing was captured")?;
            Self::time(count, clock, || Ok(graph.launch().and_then(|()| stream.synchronize())?))?;
        } else {
            Self::time(count, clock, || Ok(queue().map(|()| stream.synchronize())??))?;
        }
        self.team.status()?;
        Ok((wait(input.deregister())?, wait(output.deregister())?))
    }

    /// The greatest of every rank's figures.
    fn slowest<const N: usize>(&self, mut figures: [f64; N]) -> Result<[f64; N]> {
        Ok(*self.team.all_reduce(&mut figures, ReduceOp::Max).wait()?)
    }

    /// Warms up, times and checks it.
    pub fn measure(&self, effort: Effort) -> Result<Measurement> {
        let (&Self { team, case, start, .. }, ranks) = (self, self.team.size());
        let allocate = |parts: usize| boxed_zeros(team.context(), case.memory, parts * case.size);
        let (mut buffers, mut count) = ((allocate(self.parts()[0])?, allocate(self.parts()[1])?), 1);
        let pace = loop {
            let mut clock = Clock::total_only();
            buffers = self.pass(buffers, count, &mut clock)?;
            let [time] = self.slowest([clock.elapsed().as_secs_f64()])?;
            if count > 1 && Duration::from_secs_f64(time) >= WARM_UP / 4 {
                break time / count as f64;
            }
            count *= 8;
        };
        let each = if start == Start::Graph { CAPTURED } else { 1 };
        let steps = effort
            .iterations
            .map_or(((effort.time.as_secs_f64() / pace) as u64).max(4), |count| count.div_ceil(each));
        let (mut clock, before) = (Clock::sampling(steps, 1), team.counters());
        self.pass(buffers, steps, &mut clock)?;
        let choice = team.last_choice().context("the team has made no choice")?;
        let (moved, mean) = (team.counters(), clock.elapsed().as_secs_f64() * 1e6 / steps as f64);
        let [min, median, p90, p99, max] = clock.percentiles([0.0, 0.5, 0.9, 0.99, 1.0]).unwrap_or([mean; 5]);
        let [min, median, p90, p99, max, mean] =
            self.slowest([min, median, p90, p99, max, mean])?.map(|us| us / each as f64);

        let (bytes, estimate) =
            ((case.size * self.parts()[0].max(self.parts()[1])) as f64, choice.estimate.as_secs_f64() * 1e6);
        let share = (ranks - 1) as f64 / ranks as f64;
        let bus_factor = match case.test {
            Test::Broadcast => 1.0,
            Test::AllReduce => 2.0 * share,
            _ => share,
        };
        let protocol = if choice.is_kernel {
            Some(gpulane::topology::Protocol::ZeroCopy)
        } else {
            main_protocol(&before, &moved)
        };
        Ok(Measurement {
            test: case.test,
            memory: case.memory,
            size: case.size,
            pieces: 1,
            window: 1,
            gpu: team.context().gpu().and_then(|gpu| gpu.cuda_ordinal()).filter(|_| case.memory.needs_gpu()),
            peer_gpu: None,
            lane: team.context().path_to(team.address((team.rank() + 1) % ranks)?)?.lane().to_string(),
            protocol: protocol.map(|protocol| protocol.to_string()),
            fallback: None,
            iterations: steps * each,
            latency_us: median,
            latency_min_us: min,
            latency_p90_us: p90,
            latency_p99_us: p99,
            latency_max_us: max,
            latency_mean_us: mean,
            bandwidth_gbps: bytes / mean / 1e3,
            messages_per_s: 1e6 / mean,
            estimated_latency_us: estimate,
            estimated_bandwidth_gbps: bytes / estimate.max(1e-3) / 1e3,
            estimate_gap: None,
            matmul: None,
            collective: Some(CollectiveFigures {
                ranks,
                start,
                bus_bandwidth_gbps: bus_factor * bytes / mean / 1e3,
                algorithm: choice.algorithm.to_string(),
                is_kernel: choice.is_kernel,
                reason: choice.reason,
            }),
        })
    }
}
