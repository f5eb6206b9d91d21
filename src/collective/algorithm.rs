//! The ways of doing a collective, and the report of a choice among them.

use std::fmt;
use std::time::Duration;

use super::data_type::coded;

coded! {
    /// The way that a collective's data takes among the ranks.
    pub enum Algorithm {
        /// Each rank sends straight to every rank that needs its data.
        OneShot = "one-shot",
        /// Each rank reduces a part of an all-reduce, and sends the result to all.
        TwoShot = "two-shot",
        /// The GPUs of one host pass the data round a ring of their fastest links.
        Ring = "ring",
        /// The data goes along a tree: over each host's links first, and then between hosts.
        Tree = "tree",
        /// One process does the copies and reductions for all the ranks of a time-sliced GPU.
        Leader = "leader",
        /// A tree within each host, and a ring between the hosts.
        Hierarchical = "hierarchical",
    }
}

/// Reads the name that it displays as.
impl std::str::FromStr for Algorithm {
    type Err = crate::Error;

    fn from_str(name: &str) -> crate::Result<Self> {
        let names = Vec::from_iter(Self::ALL.iter().map(Self::to_string));
        let unknown =
            || crate::Error::invalid(format!("{name:?} is none of the algorithms: {}", names.join(", ")));
        names.iter().position(|known| known == name).map(|index| Self::ALL[index]).ok_or_else(unknown)
    }
}

/// The algorithm of a collective, and why it was chosen. It displays as one sentence.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AlgorithmChoice {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// Whether the collective is one kernel, in which no CPU takes part. If not, the hosts move it by messages.
    pub is_kernel: bool,
    /// What the topology map expects it to take, once all ranks have come.
    pub estimate: Duration,
    /// What joins the ranks, and what the other algorithms would take.
    pub reason: String,
}

impl fmt::Display for AlgorithmChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = if self.is_kernel { "in one kernel" } else { "by messages" };
        write!(f, "{} {how}, about {:.1?}: {}", self.algorithm, self.estimate, self.reason)
    }
}
