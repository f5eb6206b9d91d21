//! Plans: their starts from the host, on streams and in graphs, kernels' own calls, and what happens when those fail.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod calls;
mod failures;
mod graphs;
mod kernels;
mod kills;
mod mistakes;
mod resident;
mod starts;

use std::time::Duration;

use gpulane::cudarc::driver::CudaGraph;
use gpulane::{Endpoint, Plan, PlanBuilder, RegionSlice, Rights};
use gpulane_testkit::Test;
use kernels::{Gpu, Memory};
use support::{Body, Side, Way, on_ways};

/// Far more than anything takes, and less than a test may.
const PATIENCE: Duration = Duration::from_secs(20);

fn main() {
    let families = [
        starts::tests,
        graphs::tests,
        calls::tests,
        failures::tests,
        mistakes::tests,
        kills::tests,
        resident::tests,
    ];
    gpulane_testkit::run(families.into_iter().flat_map(|family| family()))
}

/// Tests on every way, and between two simulated clients of MPS.
fn everywhere(family: &str, bodies: &[(&'static str, Body)]) -> Vec<Test> {
    let mps = on_ways(&[Way { machine: Some("h100-1"), ..Way::IPC }], &format!("mps::{family}"), bodies);
    // Each stream that waits takes a hardware queue, and MPS gives a process only two unless it asks.
    let with_queues = |test: Test| test.env("CUDA_DEVICE_MAX_CONNECTIONS", "8");
    let (near, far) = Way::all().into_iter().partition::<Vec<_>, _>(|way| way.same_process);
    on_ways(&near, family, bodies)
        .into_iter()
        .map(with_queues)
        .chain(on_ways(&far, family, bodies))
        .chain(mps.into_iter().map(|test| test.env("GPULANE_SIM_MPS", "1")))
        .collect()
}

/// How often to repeat something: `GPULANE_TEST_REPLAYS`, or else `default`.
fn replays(default: u64) -> u64 {
    std::env::var("GPULANE_TEST_REPLAYS").map_or(default, |text| text.parse().unwrap())
}

fn plan(peer: &Endpoint) -> PlanBuilder {
    Plan::builder(peer.worker()).timeout(PATIENCE)
}

/// A halo swap whose kernel checks each step's data.
struct Swap {
    plan: Plan,
    edge: RegionSlice,
    halo: RegionSlice,
    seeds: (u64, u64),
    region: Memory,
}

impl Swap {
    fn new(gpu: &Gpu, builder: PlanBuilder, peer: &Endpoint, len: usize, seeds: (u64, u64)) -> Self {
        let region = gpu.region(2 * len, Rights::NONE);
        let (edge, halo) = (region.slice(..len).unwrap(), region.slice(len..).unwrap());
        let plan = builder.send(peer, 1, edge.clone()).recv(peer, 1, halo.clone()).build().unwrap();
        plan.ready().unwrap();
        Self { plan, edge, halo, seeds, region }
    }

    /// Both sides have made theirs when it returns.
    fn between(side: &Side, len: usize) -> (Gpu, Self) {
        let gpu = Gpu::new(&side.worker);
        side.barrier();
        let swap = Self::new(&gpu, plan(&side.peer), &side.peer, len, side.seeds(0));
        side.barrier();
        (gpu, swap)
    }

    fn step(&self, gpu: &Gpu) {
        gpu.advance(&self.edge, &self.halo, self.seeds);
        self.plan.start_on(&gpu.stream).unwrap();
    }

    fn graph(&self, gpu: &Gpu, steps: u64) -> CudaGraph {
        gpu.capture(|| (0..steps).for_each(|_| self.step(gpu)))
    }

    /// Checks the last halo too, and that there have been this many steps.
    #[track_caller]
    fn check(&self, gpu: &Gpu, steps: u64) {
        gpu.advance(&self.edge, &self.halo, self.seeds);
        let counts = gpu.counts();
        self.plan.status().unwrap();
        assert_eq!(counts, [steps + 1, 0]);
    }
}
