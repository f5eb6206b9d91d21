//! Transfers between every pair of GPUs.

use std::time::{Duration, Instant};

use anyhow::Result;
use gpulane_perf::{Case, Measurement, Memory, Test};
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;

use super::trial::Trials;
use crate::output::columns;

const TIMED: Duration = Duration::from_millis(50);
/// How long a plan or a team waits for its other end.
const PATIENCE: Duration = Duration::from_secs(20);
/// A feature that has timed out on this many pairs is tried on no more. On every pair of eight GPUs, it would take hours.
const MOST_TIMEOUTS: usize = 3;
/// The limit of a plan's message.
const LONGEST_SWAP: usize = 1 << 30;

/// What is tried by itself, so that the failure of one does not hide the others.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Feature {
    Transfers,
    Batches,
    Plans,
    Kernels,
    Collectives,
}

impl Feature {
    const ALL: [Self; 5] = [Self::Transfers, Self::Batches, Self::Plans, Self::Kernels, Self::Collectives];

    /// Each with how long it is timed. The tables show the first, and for transfers also the second.
    fn cases(self, gpus: [usize; 2], size: usize) -> Vec<(Case, Duration)> {
        let case = |test, size| Case { gpus, timeout: Some(PATIENCE), ..Case::new(test, Memory::Cuda, size) };
        let scattered = |test| Case { pieces: 64, ..case(test, 1001) };
        let (timed, checked) = (|case| (case, TIMED), |case| (case, Duration::ZERO));
        match self {
            // After latency and bandwidth come the copy kernel writing to the peer and reading from it, atomics, and
            // the bounce buffers of memory that cannot be exported.
            Self::Transfers => vec![
                timed(case(Test::TagLat, 8)),
                timed(Case { window: Some(4), ..case(Test::TagBw, size) }),
                checked(scattered(Test::Put)),
                checked(scattered(Test::Get)),
                checked(case(Test::Atomic, 8)),
                checked(Case { memory: Memory::CudaAsync, ..case(Test::TagLat, size) }),
            ],
            // From 512 pieces, the kernel finds the blocks by itself.
            Self::Batches => {
                let batch = |test| Case { pieces: 256, ..case(test, 1024) };
                vec![timed(batch(Test::GetBatch)), checked(batch(Test::PutBatch))]
            }
            // The kernel in each step changes the data, so that the last step cannot pass with an earlier one's.
            Self::Plans => vec![
                timed(Case { compute: true, ..case(Test::GraphSwap, 64 << 10) }),
                checked(case(Test::GraphSwap, size.min(LONGEST_SWAP))),
            ],
            Self::Kernels => vec![timed(case(Test::KernelLat, 16)), checked(case(Test::KernelLat, 64 << 10))],
            Self::Collectives => {
                vec![
                    timed(case(Test::AllReduce, 8)),
                    checked(case(Test::AllReduce, size.next_multiple_of(4))),
                ]
            }
        }
    }

    /// Whether its two ends are kernels that wait for each other. Two of those in one process on one GPU depend on the
    /// driver's choice of hardware queues, which says nothing of the machine.
    fn waits_on_gpu(self) -> bool {
        matches!(self, Self::Plans | Self::Kernels)
    }
}

/// All that was tried from one GPU to another.
#[derive(Serialize)]
pub struct Transfer {
    processes: usize,
    from: usize,
    to: usize,
    /// The cases that passed.
    results: Vec<Measurement>,
    failed: Vec<Feature>,
    pub error: Option<String>,
}

/// Gives each pair's outcome to `found`, and `false` if it ends at a hang.
pub fn all(gpus: usize, size: usize, mut found: impl FnMut(Transfer)) -> bool {
    let bar = ProgressBar::new((2 * gpus * gpus) as u64).with_finish(ProgressFinish::AndClear);
    [1, 2].into_iter().all(|processes| {
        let (mut trials, mut timed_out) = (Trials::new(processes == 1), Vec::new());
        (0..gpus).flat_map(|from| (0..gpus).map(move |to| [from, to])).all(|pair| {
            found(Transfer::try_all(&mut trials, &mut timed_out, processes, pair, size));
            bar.inc(1);
            !trials.has_hung()
        })
    })
}

pub fn check_size(size: usize) -> Result<()> {
    Feature::ALL.iter().flat_map(|feature| feature.cases([0, 0], size)).try_for_each(|(case, _)| case.check())
}

pub fn table(transfers: &[Transfer]) -> String {
    let heads =
        ["processes", "GPUs", "data", "lane", "protocol", "us", "estimate", "GB/s", "estimate", "note"];
    let mut lines = vec![heads.map(String::from).to_vec()];
    lines.extend(transfers.iter().map(|transfer| {
        let mut cells = transfer.first_cells();
        cells.push(if transfer.error.is_some() { "FAILED" } else { "ok" }.into());
        if let Some((small, large)) = transfer.result(Test::TagLat).zip(transfer.result(Test::TagBw)) {
            cells.extend([large.lane.clone(), large.protocol.clone().unwrap_or_default()]);
            let latency = [small.latency_us, small.estimated_latency_us];
            let bandwidth = [large.bandwidth_gbps, large.estimated_bandwidth_gbps];
            cells.extend(latency.iter().chain(&bandwidth).map(|figure| format!("{figure:.1}")));
        }
        cells.resize(heads.len() - 1, "-".into());
        cells.push(transfer.error.clone().unwrap_or_else(|| transfer.note()));
        cells
    }));
    let failed = transfers.iter().filter(|transfer| transfer.error.is_some()).count();
    let staged = transfers.iter().filter(|transfer| transfer.fallback().is_some()).count();
    let verified = transfers.len() - failed;
    format!(
        "\n{}\n\n{}\n\n{verified} verified, {failed} failed; {staged} fell back to staging.",
        columns(&lines),
        feature_table(transfers)
    )
}

fn feature_table(transfers: &[Transfer]) -> String {
    let heads = ["processes", "GPUs", "batch us", "plan us", "kernel us", "all-reduce us"];
    let shown = [
        (Feature::Batches, Test::GetBatch),
        (Feature::Plans, Test::GraphSwap),
        (Feature::Kernels, Test::KernelLat),
        (Feature::Collectives, Test::AllReduce),
    ];
    let mut lines = vec![heads.map(String::from).to_vec()];
    lines.extend(transfers.iter().map(|transfer| {
        let cells = shown.map(|(feature, test)| match transfer.result(test) {
            _ if transfer.failed.contains(&feature) => "FAILED".into(),
            Some(result) => format!("{:.1}", result.latency_us),
            None => "-".into(),
        });
        [transfer.first_cells(), cells.into()].concat()
    }));
    columns(&lines)
}

impl Transfer {
    fn try_all(
        trials: &mut Trials,
        timed_out: &mut Vec<Feature>,
        processes: usize,
        [from, to]: [usize; 2],
        size: usize,
    ) -> Self {
        let (mut results, mut failed, mut errors) = (Vec::new(), Vec::new(), Vec::new());
        for feature in Feature::ALL {
            let is_hopeless =
                timed_out.iter().filter(|&&earlier| earlier == feature).count() >= MOST_TIMEOUTS;
            if trials.has_hung() || is_hopeless || (feature.waits_on_gpu() && processes == 1 && from == to) {
                continue;
            }
            let start = Instant::now();
            let run = |(case, time): &(Case, _)| trials.run(case, *time).map(|result| results.push(result));
            if let Err(error) = feature.cases([from, to], size).iter().try_for_each(run) {
                failed.push(feature);
                timed_out.extend((start.elapsed() >= PATIENCE).then_some(feature));
                errors.push(format!("{error:#}"));
            }
        }
        Self { processes, from, to, results, failed, error: (!errors.is_empty()).then(|| errors.join("; ")) }
    }

    fn first_cells(&self) -> Vec<String> {
        vec![self.processes.to_string(), format!("{} to {}", self.from, self.to)]
    }

    /// The first case of that test.
    fn result(&self, test: Test) -> Option<&Measurement> {
        self.results.iter().find(|result| result.test == test)
    }

    /// Why it was staged, and why a figure is far from its estimate.
    fn note(&self) -> String {
        let gap = |test| self.result(test)?.estimate_gap;
        let gaps = match [gap(Test::TagLat), gap(Test::TagBw)] {
            [Some(small), Some(large)] if small == large => [Some(small.into()), None],
            [small, large] => {
                [small.map(|why| format!("us: {why}")), large.map(|why| format!("GB/s: {why}"))]
            }
        };
        self.fallback()
            .map(String::from)
            .into_iter()
            .chain(gaps.into_iter().flatten())
            .collect::<Vec<_>>()
            .join("; ")
    }

    /// Of the bandwidth case, whose memory can be exported.
    fn fallback(&self) -> Option<&str> {
        self.result(Test::TagBw)?.fallback.as_deref()
    }
}
