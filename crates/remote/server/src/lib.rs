//! The session of an unmodified CUDA program: it makes the program's calls on the real driver and the real cuBLAS.
//!
//! `serve` reads calls, `dispatch` is generated from their table, and `arguments` checks each handle, length and address
//! range in them. The other modules are the calls that are more than one call to a library.

#[macro_use]
mod libraries;

mod arguments;
mod blas;
mod cache;
mod contexts;
mod copies;
mod dispatch;
mod greeting;
mod memory;
mod modules;
mod outbox;
mod peers;
mod serve;
mod session;
mod staging;

#[cfg(fuzzing)]
pub use serve::feed_calls;
pub use serve::serve;
