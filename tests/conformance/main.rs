//! Every operation, on every lane, with every kind of memory.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod active;
mod batches;
mod groups;
mod isolation;
mod managed;
mod matching;
mod order;
mod pieces;
mod regions;
mod rma;
mod streams;
mod tags;
mod unknown_length;

fn main() {
    let families = [
        tags::tests,
        matching::tests,
        active::tests,
        streams::tests,
        rma::tests,
        pieces::tests,
        regions::tests,
        batches::tests,
        unknown_length::tests,
        order::tests,
        groups::tests,
        isolation::tests,
        managed::tests,
    ];
    gpulane_testkit::run(families.into_iter().flat_map(|family| family()))
}
