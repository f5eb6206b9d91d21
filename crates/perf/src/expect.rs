//! What the topology's estimate says of one case, and why a measurement may be far from it.

use gpulane::topology::{Estimate, Protocol};
use gpulane::{Lane, Path};

use crate::{Case, Memory, Test};

/// An estimate and a measurement agree if neither is more than this many times the other.
const AGREEMENT: f64 = 1.25;
/// Posting and matching one message of a window, on the hosts of an H100 and an H200.
const POSTING_US: f64 = 0.35;

pub struct Expectation<'a> {
    case: &'a Case,
    lane: Lane,
    protocol: Option<Protocol>,
    estimate: Estimate,
}

impl<'a> Expectation<'a> {
    /// `protocol` is the one that moved the data.
    pub fn new(case: &'a Case, path: &Path, protocol: Option<Protocol>) -> Self {
        let estimate = protocol.map_or(path.estimate(), |protocol| path.estimate_for(protocol));
        Self { case, lane: path.lane(), protocol, estimate }
    }

    /// Of one transfer alone.
    pub fn latency_us(&self) -> f64 {
        self.estimate.time(self.case.bytes()).as_secs_f64() * 1e6
    }

    fn fixed_us(&self) -> f64 {
        self.estimate.time(0).as_secs_f64() * 1e6
    }

    fn copy_us(&self) -> f64 {
        self.latency_us() - self.fixed_us()
    }

    /// From one message to the next. In a window, their fixed costs overlap.
    pub fn pace_us(&self) -> f64 {
        let (fixed, window) = (self.fixed_us(), self.case.window() as f64);
        // Half of the window is under way while the other half is posted.
        let gap = fixed * 2.0 / window + POSTING_US;
        self.copy_us() + gap.min(fixed)
    }

    /// The likeliest cause, if `measured_us` is far from [`pace_us`](Self::pace_us).
    pub fn gap(&self, measured_us: f64, beside_matmul: bool) -> Option<&'static str> {
        let (case, ratio) = (self.case, measured_us / self.pace_us());
        // What the link gave, if the fixed costs were as estimated.
        let gbps = case.bytes() as f64 / (measured_us - self.pace_us() + self.copy_us()) / 1e3;
        let range = self.estimate.bandwidth_range();
        Some(match () {
            () if (1.0 / AGREEMENT..=AGREEMENT).contains(&ratio) => return None,
            () if std::env::var_os("GPULANE_SIMULATED").is_some() => "the driver is simulated",
            () if beside_matmul => "the estimate is for an idle GPU",
            () if case.test == Test::TagCold => "the estimate leaves out the mapping of a new buffer",
            () if case.test.is_on_gpu() => "the estimate is for a transfer that the host starts",
            () if case.test == Test::Atomic => "the estimate is for a copy, not an atomic",
            () if case.compute => "the estimate leaves out the kernels, and a GPU's switch between processes",
            () if case.test.is_both_ways() => "the estimate is for one direction",
            () if case.pieces > 1 || case.test.is_batch() => "the estimate is for one piece",
            () if self.lane == Lane::Ucx => {
                "the estimate is the NIC's; UCX's transport and the far end decide too"
            }
            () if case.memory.is_host() => "the CPUs and their caches decide a copy in host memory",
            () if case.memory == Memory::CudaManaged => {
                "the estimate leaves out the migration of managed pages"
            }
            () if self.copy_us() < self.fixed_us() => "the host's CPU and driver decide at this size",
            () if (range.start().gbps()..=range.end().gbps()).contains(&gbps) => {
                "within the estimate's range, which is wide on this path"
            }
            () if self.protocol == Some(Protocol::HostStaging) => {
                "the host's CPUs and memory decide a staged copy"
            }
            () if ratio > 1.0 => {
                "slower than the estimate: the GPU or the link may be busy, or the link narrow"
            }
            () => "faster than the estimate; `gpulane topo --calibrate` measures this machine",
        })
    }
}

#[cfg(test)]
mod tests {
    use gpulane::topology::{ImportOptions, Topology};

    use super::*;

    /// Within an H100.
    fn expectation(case: &Case) -> Expectation<'_> {
        let topology =
            Topology::from_bytes(b"GPU0\nGPU0 X", &ImportOptions::new().gpu_model("H100")).unwrap();
        let gpu = topology.gpus()[0].sys_device();
        let estimate = topology.pair(gpu, gpu).unwrap().direct();
        Expectation { case, lane: Lane::CudaIpc, protocol: Some(Protocol::ZeroCopy), estimate }
    }

    #[test]
    fn times_that_an_h100_took_agree_and_twice_those_get_a_reason() {
        for (test, size, window, measured_us) in [
            (Test::TagLat, 8, 1, 9.45),
            (Test::TagLat, 4 << 20, 1, 12.1),
            (Test::TagBw, 4 << 20, 256, 3.24),
            (Test::TagBw, 16 << 20, 4, 15.6),
        ] {
            let case = Case { window: Some(window), ..Case::new(test, Memory::Cuda, size) };
            assert_eq!(expectation(&case).gap(measured_us, false), None, "{case:?}");
            assert!(expectation(&case).gap(2.0 * measured_us, false).is_some(), "{case:?}");
        }
    }
}
