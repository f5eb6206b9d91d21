//! What an unmodified CUDA program and its sessions say to each other.
//!
//! The program's process has gpulane's libcuda, so it can load neither the gpulane library nor UCX, which would both
//! take that for a driver. A helper process, the [`agent`], therefore asks the servers for sessions. The program then
//! opens two TCP connections to each, with [`proof`] of the sessions' key:
//!
//! - On the first it sends the calls of the [table](with_calls), and gets [`Notice`](wire::Notice)s.
//! - On the second it answers the notices that hold up a stream. A call that waits for that stream cannot delay them.

pub mod agent;
pub mod image;
pub mod proof;
pub mod sizes;
mod table;
pub mod wire;

pub use table::{Id, kind};

/// Peers of different versions refuse each other. It is raised for any change to the table or the frames.
pub const VERSION: u32 = 1;

#[cfg(test)]
mod tests;
