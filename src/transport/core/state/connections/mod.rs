//! A worker's connections, and what concerns several of them.

mod exports;
mod list;
mod pairs;
mod turns;
mod wants;

pub use list::Connections;
