//! libcuda, libcudart, cuBLAS, cuBLASLt and NVML, for GPUs that are behind `gpulane serve`.
//!
//! This one library has the functions of all five. `gpulane run` preloads it as libcuda, with an empty library for each
//! of the others' names and versions, so that the loader looks for none of the real ones.
//!
//! `driver`, `runtime`, `blas` and `nvml` hold the exported functions, and `calls` those that are generated from the
//! protocol's table. The other modules are what the client keeps so that it seldom has to wait for a server.

#![allow(non_snake_case, clippy::too_many_arguments)]

#[macro_use]
mod export;

mod arguments;
mod blas;
mod calls;
mod capture;
mod client;
mod context;
mod driver;
mod errands;
mod handles;
mod link;
mod memory;
mod modules;
mod nvml;
mod outgoing;
mod report;
mod runtime;
mod streams;
mod transfer;
mod unsupported;
