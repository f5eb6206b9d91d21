//! libcuda's functions that the table does not give as they stand, one file a family.

macro_rules! driver {
    ($($functions:tt)*) => { exports! { crate::driver::status; $($functions)* } };
}

pub mod context;
pub mod copy;
pub mod device;
pub mod graph;
pub mod launch;
pub mod lookup;
pub mod memory;
pub mod module;
pub mod pool;
pub mod stream;

/// A `CUresult`.
pub fn status(outcome: gpulane_abi::error::Result) -> u32 {
    outcome.err().map_or(0, |error| error.0)
}
