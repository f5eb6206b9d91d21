//! Moves data between GPUs: inside a process, between processes and between hosts.
//!
//! Open a [`Context`] for a GPU, make a [`Worker`], connect it to a peer's, and send. gpulane takes the best lane that
//! joins the two, and every operation works with every [kind of memory](MemoryKind).
//!
//! ```no_run
//! let context = gpulane::Context::open(0)?;
//! let stream = context.cuda()?.default_stream();
//! let peer = context.worker()?.connect_to("localhost:13337")?;
//! let numbers = stream.clone_htod(&[1.0f32, 2.0, 3.0])?;
//! let numbers = peer.send(7, numbers).wait()?;
//! let (numbers, _) = peer.recv(8, numbers).wait()?;
//! println!("{:?}", stream.clone_dtoh(&numbers)?);
//! # Ok::<(), gpulane::Error>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | connect | [`Worker::connect`], [`Worker::listen`], [`Worker::connect_to`] |
//! | send and receive | [`Endpoint::send`], [`Endpoint::send_am`], [`Endpoint::write`], [`Request`] |
//! | reach a peer's memory | [`Worker::register`], [`Endpoint::put`], [`Endpoint::get`], [`Endpoint::atomic`] |
//! | move blocks of a cache while it is in use | [`RegionSlice`], [`BlockTable`], [`Batch`], [`Metadata`] |
//! | wait for many things | [`wait_any`], [`CompletionQueue`], [`Worker::peer_event`] |
//! | use views, pieces or another library's memory | [`scope`], [`Layout`], [`RawBuffer`] |
//! | follow a CUDA stream | [`StreamGroup`] |
//! | repeat transfers, capture them in a graph, or make them from a kernel | [`Plan`], [`DeviceHandle`] |
//! | start ranks, and reduce, broadcast or gather among them | [`Team`], [`Collective`] |
//! | know the way and its cost | [`Path`], [`topology`] |
//! | test your kernels without a GPU | [`sim`] |
//!
//! Contexts, workers, endpoints, listeners, addresses and keys are `Send` and `Sync`. A request or a region is
//! `Send`, and is `Sync` if its buffer is.

/// `Debug` for types whose fields would tell a user nothing.
macro_rules! opaque_debug {
    ($($type:ty),*) => {$(
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(stringify!($type))
            }
        }
    )*};
}

mod backoff;
mod collective;
mod cuda;
mod cuda_ipc;
mod descriptors;
pub mod devices;
mod error;
mod may_block;
mod memory;
#[cfg(feature = "mpi")]
pub mod mpi;
mod process;
pub mod sim;
pub mod topology;
mod transport;

pub use collective::*;
pub use cuda::CudaError;
pub use cudarc;
pub use error::{BatchFault, BatchSide, Error, Refusal, Result};
#[doc(hidden)]
pub use memory::RawHostBuffer;
pub use memory::{
    After, DeviceBuffer, GpuBuffer, Layout, Loan, LoanMut, MemoryKind, PinnedBuffer, RawBuffer, RecvBuffer,
    Scattered, Scope, SendBuffer, SharedBuffer, scope,
};
#[doc(hidden)]
pub use process::finalize;
pub use transport::*;

/// The text of `gpulane_device.cuh`, for kernels that NVRTC compiles. Put it before your source, or give it as a header.
pub const DEVICE_HEADER: &str = include_str!("../include/gpulane_device.cuh");
