//! How the library behaves inside a program: waiting, threads, what it reports, its allocator and its kernels.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod allocator;
mod arenas;
mod held_streams;
mod host_memory;
mod kernels;
mod long_copies;
mod many;
mod model;
mod on_stream;
mod pulls;
mod seeing;
mod shared_pool;
mod strides;
mod threads;
mod twins;
mod waiting;

fn main() {
    let families = [
        waiting::tests,
        many::tests,
        threads::tests,
        long_copies::tests,
        model::tests,
        on_stream::tests,
        pulls::tests,
        seeing::tests,
        allocator::tests,
        arenas::tests,
        shared_pool::tests,
        host_memory::tests,
        kernels::tests,
        strides::tests,
        twins::tests,
        held_streams::tests,
    ];
    gpulane_testkit::run(families.into_iter().flat_map(|family| family()))
}
