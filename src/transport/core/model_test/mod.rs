//! Workers' states driven from one thread over mock links: by a seeded model, and by a peer that breaks the rules.

#[cfg(test)]
mod actions;
#[cfg(test)]
mod faults;
#[cfg(test)]
mod ledger;
#[cfg(test)]
mod memory;
mod node;
#[cfg(test)]
mod races;
#[cfg(test)]
mod results;
mod stranger;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod trace;
#[cfg(test)]
mod world;

#[cfg(fuzzing)]
pub use stranger::feed_frames;
