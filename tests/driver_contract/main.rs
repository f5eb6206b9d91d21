//! What gpulane relies on from a CUDA driver, checked on the simulated one and on a real one.
//!
//! The tests assert only what CUDA's manual states or what was seen on hardware. `simulator` holds the
//! tests of what only the simulated driver offers, and `remote` runs the others through gpulane's own libcuda.

#[macro_use]
mod support;

mod captures;
mod devices;
mod kernels;
mod memory;
mod peers;
mod remote;
mod sharing;
mod simulator;
mod streams;

fn main() {
    let families = [
        captures::tests,
        devices::tests,
        kernels::tests,
        memory::tests,
        peers::tests,
        sharing::tests,
        streams::tests,
    ];
    let tests = || families.into_iter().flat_map(|family| family());
    gpulane_testkit::run(tests().chain(simulator::tests()).chain(tests().map(remote::through_a_server)))
}
