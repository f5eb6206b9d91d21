//! One process's unified address space.
//!
//! Device addresses come from a range that the CPU cannot touch. The bytes behind them are mapped
//! elsewhere, at an address that only the driver knows.

mod arena;
mod mapping;
mod pool;
mod region;
mod space;

pub use mapping::Mapping;
pub use pool::{Lease, Pool};
pub use region::{Kind, LOSE_POOL_WRITES, Physical, Region, Rights};
pub use space::{Space, Span};

/// The largest page size of the hosts that CUDA runs on, so that file offsets suit them all.
pub const PAGE: u64 = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
/// A GPU's large page: the granularity of virtual memory management.
pub const GRANULE: u64 = 2 << 20;
