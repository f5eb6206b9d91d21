//! gpulane inside a program that has captures, contexts, kernels, descriptors and memory of its own.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod captures;
mod contexts;
mod descriptors;
mod frees;
mod gpu_pairs;
mod mps;
mod passing_errors;
mod posting;

use gpulane::topology::Protocol;
use gpulane::{Context, Endpoint};
use support::{Kind, Side, assert_same, pattern};

/// Above every size from which a message takes another way.
const LEN: usize = 300_000;

fn main() {
    let families = [
        captures::tests,
        contexts::tests,
        descriptors::tests,
        frees::tests,
        gpu_pairs::tests,
        passing_errors::tests,
        mps::tests,
        posting::tests,
    ];
    gpulane_testkit::run(families.into_iter().flat_map(|family| family()))
}

/// An endpoint from a new worker to itself.
fn looped(context: &Context) -> Endpoint {
    let worker = context.worker().unwrap();
    worker.connect(&worker.address().unwrap()).unwrap()
}

/// Swaps checked messages, and says how the other side's came.
#[track_caller]
fn swap(side: &Side, from: Kind, to: Kind) -> Protocol {
    let (ours, theirs) = side.seeds(0);
    let sending = side.peer.send(0, side.holding(from, &pattern(LEN, ours)));
    let (buffer, message) = side.peer.recv(0, side.zeros(to, LEN)).wait().unwrap();
    assert_same(&buffer.bytes(), &pattern(LEN, theirs), (from, to));
    sending.wait().unwrap();
    message.protocol()
}
