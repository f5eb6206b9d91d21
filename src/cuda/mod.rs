//! The only caller of the CUDA driver: contexts, events, the copy engine and its kernels.

mod batch;
pub(crate) mod capacity;
mod current;
mod device;
mod draining;
pub(crate) mod driver;
mod engine;
mod health;
pub(crate) mod inventory;
mod kernels;
pub(crate) mod memory;
pub(crate) mod pointer;
pub(crate) mod pool;
mod pooled_event;
pub(crate) mod program;
mod queue;
mod rdma;
pub(crate) mod reclaim;
mod scheduling;
pub(crate) mod sharing;
mod stream;
mod stream_copy;
mod stream_wait;
pub(crate) mod timeline;

pub(crate) use batch::{Pieces, Via};
pub(crate) use current::{keeping_context, tracked};
pub(crate) use device::Device;
pub use driver::CudaError;
pub(crate) use engine::Engine;
pub(crate) use kernels::{AtomicEntry, Piece};
pub(crate) use pooled_event::PooledEvent;
pub(crate) use queue::note_neighbour;
pub(crate) use scheduling::is_mps_client;
pub(crate) use stream::Stream;
pub(crate) use stream_copy::{CompletionFlag, StreamCopy};
pub(crate) use stream_wait::{StreamRelease, StreamWait};
