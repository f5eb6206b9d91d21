//! Teams and their collectives: results, choices of algorithm, ways to meet, mistakes and deaths.

mod cases;
mod choices;
mod failures;
mod meeting;
mod mistakes;
mod programs;
mod results;

use std::sync::Arc;
use std::time::Duration;

use gpulane::Team;
use gpulane::cudarc::driver::CudaStream;
use gpulane_testkit::{Channel, Launch, Peer, Test};

/// Far more than anything takes, and less than a test may.
const PATIENCE: Duration = Duration::from_secs(60);

fn main() {
    let families =
        [results::tests, choices::tests, programs::tests, meeting::tests, mistakes::tests, failures::tests];
    let bounded = |test: Test| test.timeout(4 * PATIENCE);
    gpulane_testkit::run(families.into_iter().flat_map(|family| family()).map(bounded))
}

/// A place on loopback that no other test has.
fn place() -> String {
    let [_, a, b, c] = std::process::id().to_be_bytes();
    format!("127.{}.{b}.{c}:29400", a | 128)
}

fn as_rank(launch: Launch, rank: usize, size: usize, at: &str) -> Launch {
    let timeout = std::env::var("GPULANE_TEAM_TIMEOUT").unwrap_or(format!("{PATIENCE:?}"));
    launch.envs([
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", size.to_string()),
        ("GPULANE_TEAM_ADDR", at.into()),
        ("GPULANE_TEAM_TIMEOUT", timeout),
    ])
}

/// Processes in which [`team`] works.
fn spawn(size: usize, body: fn(&mut Channel)) -> Vec<Peer> {
    (0..size).map(|rank| as_rank(Launch::new(), rank, size, &place()).spawn(body)).collect()
}

/// Every rank ends by itself, even if one fails: killing a client of MPS can fault the others.
fn run(size: usize, body: fn(&mut Channel)) {
    let statuses = Vec::from_iter(spawn(size, body).into_iter().map(Peer::wait));
    assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
}

fn team() -> Team {
    Team::from_env().unwrap()
}

fn new_stream(team: &Team) -> Arc<CudaStream> {
    team.context().cuda().unwrap().new_stream().unwrap()
}

/// A test where the ranks share a GPU, as simulated clients of MPS, and on a DGX-1.
fn everywhere(name: &str, body: fn()) -> [Test; 3] {
    [
        Test::any_gpu(format!("one_gpu::{name}"), body),
        Test::simulated(format!("mps::{name}"), "h100-1", body).env("GPULANE_SIM_MPS", "1"),
        Test::simulated(format!("dgx1::{name}"), "dgx1-v100", body),
    ]
}

macro_rules! named {
    ($family:literal: $($body:ident),* $(,)?) => {
        [$((concat!($family, "::", stringify!($body)), $body as fn())),*]
    };
}
use named;
