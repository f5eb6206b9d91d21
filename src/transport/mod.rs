//! Contexts, workers, endpoints and requests.

mod address;
mod close_on_fork;
mod config;
mod connect;
mod context;
mod context_info;
mod core;
pub(crate) mod derive;
mod endpoint;
#[cfg(fuzzing)]
mod fuzzing;
mod group;
mod group_latch;
mod handshake;
mod key;
mod lanes;
mod listener;
mod lock;
mod message;
mod path;
mod progress_thread;
mod protocol;
mod refusals;
mod region;
mod request;
mod rma;
mod secret;
mod shared;
mod signal;
mod tcp_acceptor;
mod wakeup;
mod worker;

pub use address::{Address, PeerGpu};
pub use config::ContextBuilder;
pub use context::Context;
pub use endpoint::Endpoint;
pub use group::{Committed, StreamGroup};
pub use key::RemoteKey;
pub use lanes::Lane;
pub use lanes::ucx::UcxInfo;
pub use listener::Listener;
pub use message::{ActiveMessage, Received};
pub use path::{Path, ProtocolRow};
pub use progress_thread::progress_all;
pub use protocol::{TagFilter, WorkerId};
pub use region::Region;
pub use request::{Failure, RecvRequest, Request};
pub use rma::{At, Atomic, AtomicWord};
pub use secret::Key;
pub use wakeup::Wakeup;
pub use worker::Worker;

pub use self::core::{Counters, Rights};
#[cfg(fuzzing)]
pub use self::fuzzing::*;
