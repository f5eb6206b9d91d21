//! The only caller of the CUDA driver: contexts, events, the copy engine and its kernels.

mod batch;
pub(crate) mod capacity;
mod device;
pub(crate) mod driver;
mod engine;
mod gate;
pub(crate) mod inventory;
pub(crate) mod janitor;
mod kernels;
mod marker;
pub(crate) mod memory;
pub(crate) mod pointer;
pub(crate) mod program;
mod queue;
pub(crate) mod sharing;
mod stream_copy;
pub(crate) mod timeline;

pub(crate) use batch::{Pieces, Via};
pub(crate) use device::{Device, Stream, keeping_context};
pub use driver::CudaError;
pub(crate) use engine::Engine;
pub(crate) use gate::{Gate, Opener};
pub(crate) use kernels::{AtomicEntry, Piece};
pub(crate) use marker::Marker;
pub(crate) use queue::note_neighbour;
pub(crate) use stream_copy::{Beacon, StreamCopy};
