//! From rounds to figures.

use std::time::Duration;

use anyhow::Result;
use gpulane::Counters;
use gpulane::topology::Protocol;
use serde::{Deserialize, Serialize};

use crate::clock::Clock;
use crate::expect::Expectation;
use crate::matmul::{Matmul, MatmulTimes};
use crate::{Case, Client, CollectiveFigures, Memory, Session, Test};

/// A long run is cut into rounds of about this length, between which it reports progress.
const ROUND: Duration = Duration::from_millis(500);
pub(crate) const WARM_UP: Duration = Duration::from_millis(20);
const COLD_ITERATIONS: usize = 32;

/// How a case is measured.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Effort {
    /// The timed iterations. If unset, as many as take about `time`.
    pub iterations: Option<u64>,
    /// See `iterations`.
    pub time: Duration,
    /// The side of square matrices that the client's GPU multiplies meanwhile.
    pub matmul: Option<u32>,
}

/// One case's result. This is the JSON of `gpulane perf`, whose page in the manual describes each field.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Measurement {
    pub test: Test,
    pub memory: Memory,
    pub size: usize,
    pub pieces: usize,
    pub window: usize,
    pub gpu: Option<usize>,
    pub peer_gpu: Option<usize>,
    pub lane: String,
    pub protocol: Option<String>,
    pub fallback: Option<String>,
    pub iterations: u64,
    pub latency_us: f64,
    pub latency_min_us: f64,
    pub latency_p90_us: f64,
    pub latency_p99_us: f64,
    pub latency_max_us: f64,
    pub latency_mean_us: f64,
    pub bandwidth_gbps: f64,
    pub messages_per_s: f64,
    pub estimated_latency_us: f64,
    pub estimated_bandwidth_gbps: f64,
    pub estimate_gap: Option<&'static str>,
    pub matmul: Option<MatmulTimes>,
    #[serde(flatten)]
    pub collective: Option<CollectiveFigures>,
}

impl Client {
    /// Warms up, times and checks `case`. `progress` gets the fraction that is done.
    pub fn measure(
        &mut self,
        case: &Case,
        effort: Effort,
        mut progress: impl FnMut(f64),
    ) -> Result<Measurement> {
        if case.test.is_collective() {
            return self.measure_as_team(case, effort);
        }
        // Its thread starts before this one is pinned.
        let matmul = effort.matmul.map(|side| Matmul::new(case.gpus[0], side)).transpose()?;
        let (mut session, window) = (self.start(case)?, case.window() as u64);
        let pace = warm_up(&mut session, case)?;
        let fitting =
            |time: Duration| (time.div_duration_f64(pace) as u64).max(4 * window).next_multiple_of(window);
        let iterations = effort.iterations.unwrap_or_else(|| match case.test {
            Test::TagCold => (Case::DEFAULT_FOOTPRINT / case.extent()).clamp(1, COLD_ITERATIONS) as u64,
            _ => fitting(effort.time),
        });
        session.load()?;
        let (mut clock, before) = (Clock::sampling(iterations, window), session.peer()?.counters());
        let mut timed = || {
            let (mut done, rounds) = (0, (iterations / fitting(ROUND).max(16 * window)).max(1));
            for left in (1..=rounds).rev() {
                let count = (iterations - done) / left;
                session.round(count, &mut clock)?;
                done += count;
                progress(done as f64 / iterations as f64);
            }
            Ok(())
        };
        let matmul = match matmul {
            Some(matmul) => Some(matmul.beside(timed)?),
            None => timed().map(|()| None)?,
        };

        let (peer, bytes) = (session.peer()?, case.bytes() as f64);
        let messages = if case.test.is_ping_pong() || case.test.is_both_ways() { 2.0 } else { 1.0 };
        let mean_us = clock.elapsed().as_secs_f64() * 1e6 / iterations as f64 / messages;
        let [min, median, p90, p99, max] = clock
            .percentiles([0.0, 0.5, 0.9, 0.99, 1.0])
            .map_or([mean_us; 5], |all| all.map(|us| us / messages));
        // The counters see only what a plan's kernels leave to the host.
        let protocol = match main_protocol(&before, &peer.counters()) {
            Some(_) if case.test.is_on_gpu() => Some(Protocol::HostStaging),
            None if case.test == Test::KernelLat => Some(Protocol::ZeroCopy),
            None if case.test.is_on_gpu() => Some(Protocol::DeviceBounce),
            counted => counted,
        };
        let expected = Expectation::new(case, peer.path(), protocol);
        // The figure that is shown beside the estimate.
        let shown_us = if window == 1 { median } else { mean_us };
        let [gpu, peer_gpu] = case.gpus.map(|gpu| case.memory.needs_gpu().then_some(gpu));
        let measurement = Measurement {
            test: case.test,
            memory: case.memory,
            size: case.size,
            pieces: case.pieces,
            window: case.window(),
            gpu,
            peer_gpu,
            lane: peer.path().lane().to_string(),
            protocol: protocol.map(|protocol| protocol.to_string()),
            fallback: peer.fallback(),
            iterations,
            latency_us: median,
            latency_min_us: min,
            latency_p90_us: p90,
            latency_p99_us: p99,
            latency_max_us: max,
            latency_mean_us: mean_us,
            bandwidth_gbps: bytes / mean_us / 1e3,
            messages_per_s: 1e6 / mean_us,
            estimated_latency_us: expected.latency_us(),
            estimated_bandwidth_gbps: bytes / expected.pace_us() / 1e3,
            estimate_gap: expected.gap(shown_us, matmul.is_some()),
            matmul,
            collective: None,
        };
        session.check().map(|()| measurement)
    }
}

/// Uses every buffer, so that all are mapped, and returns the time of an iteration after that.
fn warm_up(session: &mut Session, case: &Case) -> Result<Duration> {
    let mut count = case.window() as u64;
    session.run(count)?;
    loop {
        let time = session.run(count)?;
        if time >= WARM_UP || case.test == Test::TagCold {
            return Ok(time.div_f64(count as f64).max(Duration::from_nanos(1)));
        }
        count *= 2;
    }
}

/// The one that moved the most bytes.
pub(crate) fn main_protocol(before: &Counters, after: &Counters) -> Option<Protocol> {
    let moved = [
        (Protocol::Eager, after.eager_bytes - before.eager_bytes),
        (Protocol::ZeroCopy, after.zero_copy_bytes - before.zero_copy_bytes),
        (Protocol::DeviceBounce, after.bounced_bytes - before.bounced_bytes),
        (Protocol::HostStaging, after.staged_bytes - before.staged_bytes),
    ];
    moved
        .into_iter()
        .filter(|&(_, bytes)| bytes > 0)
        .max_by_key(|&(_, bytes)| bytes)
        .map(|(protocol, _)| protocol)
}
