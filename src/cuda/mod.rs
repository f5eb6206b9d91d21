//! The only caller of the CUDA driver: contexts, events, the copy engine and its kernels.

mod batch;
pub(crate) mod capacity;
mod current;
mod device;
mod draining;
pub(crate) mod driver;
mod engine;
mod gate;
mod health;
pub(crate) mod inventory;
pub(crate) mod janitor;
mod kernels;
mod marker;
pub(crate) mod memory;
pub(crate) mod pointer;
pub(crate) mod pool;
pub(crate) mod program;
mod queue;
mod rdma;
mod scheduling;
pub(crate) mod sharing;
mod stream;
mod stream_copy;
pub(crate) mod timeline;

pub(crate) use batch::{Pieces, Via};
pub(crate) use current::{keeping_context, tracked};
pub(crate) use device::Device;
pub use driver::CudaError;
pub(crate) use engine::Engine;
pub(crate) use gate::{Gate, Opener};
pub(crate) use kernels::{AtomicEntry, Piece};
pub(crate) use marker::Marker;
pub(crate) use queue::note_neighbour;
pub(crate) use scheduling::is_mps_client;
pub(crate) use stream::Stream;
pub(crate) use stream_copy::{Beacon, StreamCopy};
