//! Programs of the driver API under `gpulane run`, with their GPUs behind servers.
//!
//! The driver's contract runs through a server too, and scripts/check-remote has the programs of nvcc and Python.

#[macro_use]
#[allow(dead_code)]
#[path = "../driver_contract/support.rs"]
mod support;

mod calls;
mod command;
mod failures;
mod rig;
mod servers;
mod wire;

fn main() {
    let tests = [calls::tests(), command::tests(), failures::tests(), servers::tests(), wire::tests()];
    gpulane_testkit::run(tests.into_iter().flatten().map(|test| test.env("GPULANE_KEY", rig::KEY)))
}
