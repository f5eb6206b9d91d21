//! A simulated CUDA driver: the C interface of libcuda on a described machine.
//!
//! `api` holds the exported functions, one file a family. The other modules are the model behind them.
//! docs/simulator.md says what is modelled and what is not.

#[macro_use]
mod entry;

mod abi;
mod api;
mod capture;
mod context;
mod driver;
mod graph;
mod handles;
mod kernels;
mod ledger;
mod memory;
mod ptx;
mod queues;
mod stream;
mod visible;

use gpulane_abi::error;
