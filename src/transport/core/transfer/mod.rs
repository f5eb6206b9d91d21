//! The steps of each kind of transfer.
//!
//! A send goes from [`send`] to [`eager`] if it is small and on the host, and otherwise to [`rendezvous_send`]. At the
//! receiver, [`matching`] finds its receive, [`receive`] and [`rendezvous_recv`] choose the route, [`launch`] starts the
//! copy, and [`landing`] ends the receive. [`quick_pull`] is a short cut through those for the commonest GPU message.

pub mod bulk;
pub mod byte_stream;
mod context;
pub mod eager;
mod host_copy;
pub mod keeper;
pub mod landing;
pub mod launch;
pub mod leasing;
pub mod matching;
pub mod on_stream;
pub mod quick_pull;
pub mod receive;
pub mod rendezvous_recv;
pub mod rendezvous_send;
pub mod rma;
pub mod rma_direct;
pub mod rma_host;
pub mod rma_owner;
pub mod send;
pub mod staged_recv;
pub mod staged_send;

pub use context::Others;
