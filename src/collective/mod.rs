//! Teams of ranks, and collectives among them. docs/architecture.md has the design.

mod agreement;
mod algorithm;
mod buffers;
mod builder;
mod call;
mod caller;
mod combiner;
mod data_type;
mod engine;
mod environment;
mod exchange;
mod fabric;
mod facts;
mod flow;
mod graphs;
mod health;
mod holds;
mod kernels;
mod links;
mod meeting;
#[cfg(test)]
mod model_test;
mod operands;
mod operation;
mod operations;
mod pattern;
mod pending;
mod placement;
mod planner;
mod queue;
mod reduce;
mod run;
mod shrink;
mod team;
mod team_builder;
mod watch;
mod work;
mod world;

pub use algorithm::{Algorithm, AlgorithmChoice};
pub use buffers::{Buffers, CollectiveInput, CollectiveOutput};
pub use builder::Collective;
pub use data_type::{DataType, ReduceOp};
pub use half;
pub use pending::Pending;
pub use team::Team;
pub use team_builder::TeamBuilder;
#[cfg(feature = "mpi")]
pub(crate) use world::{Roster, Wishes};
