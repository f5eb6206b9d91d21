//! A worker's state, and every step that a transfer takes. It runs under the worker's lock, except for `state::Task`.
//!
//! Calls go down, and consequences go up as values: see `state::Followup`. The modules are listed from the top layer to
//! the bottom one, and `tests/layers.rs` keeps each from importing one above it.

mod entry;

mod progress;

mod polling;

mod followup;

mod dispatch;

mod connect;

mod service;

mod teardown;

mod arrival;
mod copy_done;
mod departed;
mod leaving;

mod cancel;
mod window;

mod peer_events;

mod transfer;

mod complete;

mod state;

#[cfg(any(test, fuzzing))]
mod model_test;

#[cfg(fuzzing)]
pub use model_test::feed_frames;
pub(super) use progress::Rest;
pub(super) use state::{
    AfterUnlock, BatchRegion, Collected, ConnId, GRACE, Held, Hold, Job, Lease, MessageId, Op, OpBuffer,
    OpId, Origin, Outcome, PinNews, RemotePieces, Role, SmallMessage, State, TICK, Target,
};
pub use state::{Counters, PeerEvent, Rights};
pub(super) use transfer::leasing::Direct;
