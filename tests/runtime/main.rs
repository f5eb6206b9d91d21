//! How the library behaves inside a program: waiting, threads, what it reports, its allocator and its kernels.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod allocator;
mod held_streams;
mod kernels;
mod long_copies;
mod model;
mod on_stream;
mod seeing;
mod threads;
mod waiting;

fn main() {
    let families = [
        waiting::tests,
        threads::tests,
        long_copies::tests,
        model::tests,
        on_stream::tests,
        seeing::tests,
        allocator::tests,
        kernels::tests,
        held_streams::tests,
    ];
    gpulane_testkit::run(families.into_iter().flat_map(|family| family()))
}
