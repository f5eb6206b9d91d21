//! `gpulane run`, the preload library and leases.

mod cuda;
mod fixtures;
mod leases;
mod loader;
mod managed;
mod mig;
mod notices;
mod numbers;
mod physical;
mod renumbering;

fn main() {
    let choosing = [renumbering::tests(), numbers::tests(), mig::tests(), leases::tests()];
    let preloading = [loader::tests(), managed::tests(), physical::tests(), notices::tests()];
    gpulane_testkit::run(choosing.into_iter().chain(preloading).flatten())
}
