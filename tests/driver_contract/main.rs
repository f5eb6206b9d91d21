//! What gpulane relies on from a CUDA driver, checked on the simulated one and on a real one.
//!
//! The tests assert only what CUDA's manual states or what was seen on hardware. `simulator` holds the
//! tests of what only the simulated driver offers.

#[macro_use]
mod support;

mod captures;
mod devices;
mod kernels;
mod memory;
mod peers;
mod sharing;
mod simulator;
mod streams;

fn main() {
    let families = [
        captures::tests(),
        devices::tests(),
        kernels::tests(),
        memory::tests(),
        peers::tests(),
        sharing::tests(),
        simulator::tests(),
        streams::tests(),
    ];
    gpulane_testkit::run(families.into_iter().flatten())
}
