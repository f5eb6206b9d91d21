//! The exported functions.

mod alloc;
mod context;
mod control;
mod copy;
mod device;
pub mod event;
pub mod graph;
mod host;
mod ipc;
mod lookup;
pub mod module;
mod pointer;
mod pool;
mod stream;
mod unsupported;
mod vmm;

use crate::entry::Entry;

static FAMILIES: &[&[&Entry]] = &[
    alloc::ENTRIES,
    context::ENTRIES,
    control::ENTRIES,
    copy::ENTRIES,
    device::ENTRIES,
    event::ENTRIES,
    graph::ENTRIES,
    host::ENTRIES,
    ipc::ENTRIES,
    lookup::ENTRIES,
    module::ENTRIES,
    pointer::ENTRIES,
    pool::ENTRIES,
    stream::ENTRIES,
    unsupported::ENTRIES,
    vmm::ENTRIES,
];

fn find(name: &str) -> Option<&'static Entry> {
    FAMILIES.iter().copied().flatten().copied().find(|entry| entry.name == name)
}
