//! Host twins of kernels. The simulated driver runs no PTX: a launch runs the twin of the same name,
//! once for the whole grid, on the stream's thread.
//!
//! A program adds its own with `gpulane::sim`. To add a built-in family, write a file with a `TWINS` list like that of `test.rs` and name it in `FAMILIES`.

mod collective;
mod gpulane;
mod launch;
mod perf;
pub mod program;
mod reduce;
mod split;
mod test;
mod waiting;

pub use launch::Launch;

use crate::error::Result;

const FAMILIES: &[&[Twin]] = &[
    gpulane::TWINS,
    waiting::TWINS,
    collective::TWINS,
    reduce::TWINS,
    perf::TWINS,
    split::TWINS,
    test::TWINS,
];

pub struct Twin {
    /// The name after `.entry` in the PTX.
    pub name: &'static str,
    /// The size of each parameter in bytes. Loading the function checks them against the PTX.
    pub params: &'static [usize],
    /// An error becomes the context's sticky error.
    pub run: fn(&Launch) -> Result,
}

pub fn find(name: &str) -> Option<&'static Twin> {
    FAMILIES.iter().copied().flatten().find(|twin| twin.name == name)
}
