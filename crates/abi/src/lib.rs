//! What a library with libcuda's C interface needs. The simulated driver and the remote one share it.

pub mod error;
pub mod names;
pub mod pointers;
pub mod versions;
