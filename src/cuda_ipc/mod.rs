//! Exporting memory to another process of this host, and mapping what it exports.

pub(crate) mod check;
mod export;
mod import;
mod import_cache;

pub(crate) use export::{Announcement, Exports, Place};
pub(crate) use import::Imports;
pub(crate) use import_cache::Pin;

/// Descriptors in one announcement, hence VMM chunks in one buffer. Linux passes at most 253.
pub(crate) const MAX_DESCRIPTORS: usize = 240;
/// Allocations that one connection may have exported. Further ones are staged.
const MAX_EXPORTS: usize = 1 << 14;

/// How an allocation is opened. The numbers are on the wire.
pub(crate) mod method {
    pub const LEGACY: u8 = 0;
    pub const POOL: u8 = 1;
    pub const VMM: u8 = 2;
    pub const HOST: u8 = 3;

    /// How GPU memory of this class is exported to a peer, if it can be.
    pub fn of(class: crate::cuda::pointer::Class) -> u8 {
        use crate::cuda::pointer::Class;
        match class {
            Class::Pool { .. } => POOL,
            Class::Vmm { .. } => VMM,
            _ => LEGACY,
        }
    }
}

/// Marks the names of the program's own pools. One such pool may have several names, one after another.
const PASSING_NAME: u64 = 1 << 63;
