//! The measurements behind `gpulane perf` and gpulane's benchmarks. They use only gpulane's public API.
//!
//! A [`Client`] sends a [`Case`] to a peer that [`serve`]s. Each side then makes its half of an exercise, and the
//! client asks for rounds of it. A collective has no rounds: every rank measures a [`CollectiveCase`], be
//! the ranks those two sides or a launcher's.

mod case;
mod client;
mod clock;
mod collective;
mod data;
mod exercise;
mod expect;
mod kernels;
mod matmul;
mod measure;
mod memory;
mod peer;
mod server;
mod side;

pub use case::{Case, Memory, Test};
pub use client::{Client, Session};
pub use collective::{CollectiveCase, CollectiveFigures, Start};
pub use exercise::Window;
pub use kernels::load_kernel;
pub use measure::{Effort, Measurement};
pub use peer::{control_worker, serve_parent};
pub use server::serve;
