//! The ucx lane between hosts, keys, and who may connect.

mod access;
mod children;
mod descriptors;
mod gpu_direct;
mod hosts;
mod loading;
mod scale;
#[path = "../support/mod.rs"]
mod support;

fn main() {
    let families = [
        access::tests(),
        children::tests(),
        descriptors::tests(),
        gpu_direct::tests(),
        hosts::tests(),
        loading::tests(),
        scale::tests(),
    ];
    gpulane_testkit::run(families.into_iter().flatten())
}
