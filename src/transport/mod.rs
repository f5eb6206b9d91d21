//! Contexts, workers, endpoints and requests.

mod address;
mod batch;
mod block_table;
mod bootstrap;
mod close_on_fork;
mod config;
mod context;
mod context_info;
mod core;
pub(crate) mod derive;
mod endpoint;
#[cfg(fuzzing)]
mod fuzzing;
mod group;
mod group_latch;
mod key;
mod lanes;
mod listener;
mod message;
mod metadata;
mod path;
mod plan;
mod protocol;
mod refusals;
mod region;
mod region_slice;
mod request;
mod rma;
mod runtime;
mod secret;
mod signal;
mod thread_workers;
mod unsized_recv;
mod wait_many;
mod wakeup;
mod worker;

pub use address::{Address, PeerGpu};
pub use batch::Batch;
pub use block_table::{BlockTable, Blocks, TableRegion};
pub use config::ContextBuilder;
pub use context::Context;
pub use endpoint::Endpoint;
pub use group::{Committed, StreamGroup};
pub use key::RemoteKey;
pub use lanes::Lane;
pub use lanes::ucx::UcxInfo;
pub use listener::Listener;
pub use message::{ActiveMessage, Received};
pub use metadata::Metadata;
pub use path::{Path, ProtocolRow};
pub use plan::{DeviceHandle, Plan, PlanBuilder};
pub use protocol::{TagFilter, WorkerId};
pub use region::Region;
pub use region_slice::RegionSlice;
pub use request::{Failure, RecvRequest, Request};
pub use rma::{At, Atomic, AtomicWord};
pub use runtime::progress_thread::progress_all;
pub use secret::Key;
pub use unsized_recv::Claimed;
pub use wait_many::{CompletionQueue, wait_all, wait_any};
pub use wakeup::Wakeup;
pub use worker::Worker;

pub use self::core::{Counters, PeerEvent, Rights};
#[cfg(fuzzing)]
pub use self::fuzzing::*;
