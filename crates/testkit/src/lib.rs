//! The harness of gpulane's tests: one process per test, on the machine that the test asks for.
//!
//! Give the test target `harness = false` in `Cargo.toml`, and a `main`:
//!
//! ```no_run
//! use gpulane_testkit::{Launch, Test, skip};
//!
//! fn main() {
//!     let mut tests = vec![
//!         Test::simulated("a_peer_sees_its_own_gpus", "dgx1-v100", a_peer_sees_its_own_gpus),
//!         Test::real_gpu("a_kernel_runs", || skip("this node has no such kernel")),
//!         Test::no_driver("opening_fails", || assert!(!gpulane_testkit::is_simulated())),
//!     ];
//!     for size in [1, 4096] {
//!         tests.push(Test::any_gpu(format!("copies_{size}"), move || assert!(size > 0)).env("KEY", "value"));
//!     }
//!     gpulane_testkit::run(tests)
//! }
//!
//! fn a_peer_sees_its_own_gpus() {
//!     // The closure runs in another process, so it captures nothing: send it what it needs.
//!     let mut peer = Launch::new().env("CUDA_VISIBLE_DEVICES", "3,2").spawn(|parent| {
//!         let size: usize = parent.recv();
//!         parent.send_bytes(&vec![7; size]);
//!         parent.barrier();
//!     });
//!     peer.send(&16);
//!     assert_eq!(peer.recv_bytes(), [7; 16]);
//!     peer.barrier();
//!     peer.join();
//! }
//! ```
//!
//! Tests run on the simulated driver unless `GPULANE_TEST_DRIVER=real`. A test that does not suit the
//! driver, or that calls [`skip`], is reported as ignored. Output is shown on failure or with `--nocapture`.

mod channel;
mod network;
mod peer;
mod programs;
mod runner;
mod server;
pub mod sim_control;
mod test;
mod turn;

pub use channel::Channel;
pub use gpulane_machine as machine;
pub use gpulane_simulate::Simulation;
pub use network::{Network, need_ucx};
pub use peer::{Launch, Peer};
pub use programs::program;
pub use runner::{run, scratch, skip};
pub use server::Server;
pub use test::{IntoMachine, Test};

/// Whether this process is on the simulated driver.
pub fn is_simulated() -> bool {
    std::env::var_os(gpulane_simulate::SIMULATED_VARIABLE).is_some()
}
