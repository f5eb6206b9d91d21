//! The ways in which ranks find each other.

use std::fmt::Display;

use super::environment;
use super::meeting::Meeting;
use super::team::Team;
use super::world::{Roster, Wishes};
use crate::{Context, ContextBuilder, Error, Result, process};

/// Makes a [`Team`]. Every rank must call the same one of its ways, which waits for the others. If it fails on one, it fails on all.
///
/// Ranks on several hosts need the same [`Key`](crate::Key). For an MPI communicator, see `gpulane::mpi::Job::team`.
///
/// By default, the ranks of a host spread over the GPUs that they see, and a rank that sees none gets a host-only context.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct TeamBuilder(Wishes);

#[allow(
    clippy::wrong_self_convention,
    reason = "they make a team, as `ContextBuilder::from_cuda` makes a context"
)]
impl TeamBuilder {
    /// The settings of the context that it opens.
    pub fn settings(self, settings: ContextBuilder) -> Self {
        Self(Wishes { settings, ..self.0 })
    }

    /// Uses this context, with its GPU and settings, and opens none.
    pub fn context(self, context: &Context) -> Self {
        Self(Wishes { context: Some(context.clone()), ..self.0 })
    }

    /// Lets rank 0 make a [`Key`](crate::Key) and send it to the others through [your all-gather](Self::from_all_gather), if they are
    /// on several hosts and some rank has none. All ranks must choose alike. Whoever can overhear the all-gather learns the key.
    pub fn share_key(self, share: bool) -> Self {
        Self(Wishes { shares_key: share, ..self.0 })
    }

    /// The ranks that `gpulane launch`, torchrun, Open MPI's `mpirun` or Slurm's `srun` has started. In a process that none of
    /// them has, it is a team of one. docs/collectives.md lists the variables.
    pub fn from_env(self) -> Result<Team> {
        let job = environment::read(&|name| {
            process::variable(name).map(|value| value.to_string_lossy().into_owned())
        })?;
        Self(Wishes { local_rank: job.local_rank, ..self.0 }).meet(&job.at, job.job, job.rank, job.size)
    }

    /// Rank 0 listens at `host:port` until the others have come. They may start in any order, within the `team_timeout`.
    pub fn meet_at(self, at: impl Display, rank: usize, size: usize) -> Result<Team> {
        self.meet(&at.to_string(), 0, rank, size)
    }

    fn meet(self, at: &str, job: u64, rank: usize, size: usize) -> Result<Team> {
        Team::check_size(rank, size)?;
        let context = self.0.context.clone().map_or_else(|| self.0.settings.host(), Ok)?;
        let meeting = Meeting::open(&context, at, (job, rank, size))?;
        let wishes = Wishes { shares_key: false, ..self.0 };
        Team::open(Roster::form(wishes, (rank, size), &mut |own| meeting.all_gather(own))?)
    }

    /// Meets through an all-gather of your own, which it calls a few times. That takes this rank's bytes, and gives those of all
    /// ranks in their order. Their lengths differ. No key passes through it, unless you [allow that](Self::share_key).
    pub fn from_all_gather<E: Display>(
        self,
        rank: usize,
        size: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Team> {
        Team::check_size(rank, size)?;
        let failed = |cause: E| Error::Unreachable {
            peer: "the other ranks".into(),
            reason: format!("the all-gather failed: {cause}"),
        };
        Team::open(Roster::form(self.0, (rank, size), &mut |own| all_gather(own).map_err(failed))?)
    }
}
