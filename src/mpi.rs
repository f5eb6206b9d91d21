//! Starting a job under MPI: each rank gets a well-placed GPU and every other rank's address.
//!
//! ```no_run
//! let universe = mpi::initialize().unwrap();
//! let job = gpulane::mpi::Job::new(&universe.world())?;
//! let sent = job.peer((job.rank() + 1) % job.size())?.send(7, job.context().alloc::<f32>(1024)?);
//! job.worker().recv(7, job.context().alloc::<f32>(1024)?).wait()?;
//! sent.wait()?;
//! job.team()?.barrier().wait()?;
//! # Ok::<(), gpulane::Error>(())
//! ```

use std::fmt;
use std::sync::OnceLock;

use mpi::datatype::PartitionMut;
use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::collective::{Roster, Wishes};
use crate::{Address, Context, ContextBuilder, Endpoint, Error, Result, Team, Worker};

/// One rank's view of a job. MPI is used only to make it, so it may be used from any thread, and after MPI has ended.
pub struct Job {
    team: OnceLock<Result<Team>>,
    roster: Roster,
}

impl Job {
    /// Every rank of `communicator` must call this. If it fails on one, it fails on all.
    ///
    /// Ranks of one host spread over the GPUs that they see; with none, a rank gets a host-only context. If there are
    /// several hosts and some rank has no [`Key`](crate::Key), rank 0 makes one and MPI carries it to the others.
    pub fn new(communicator: &impl Communicator) -> Result<Self> {
        Self::with_settings(communicator, Context::builder())
    }

    /// The same, with other settings than the defaults.
    pub fn with_settings(communicator: &impl Communicator, settings: ContextBuilder) -> Result<Self> {
        let (wishes, place) = (
            Wishes { settings, shares_key: true, ..Wishes::default() },
            (communicator.rank() as usize, communicator.size() as usize),
        );
        let roster = Roster::form(wishes, place, &mut |own| all_gather(communicator, own))?;
        Ok(Self { team: OnceLock::new(), roster })
    }

    /// The job's ranks as a team, for collectives. The first call waits for every rank to make it, and uses no MPI.
    pub fn team(&self) -> Result<&Team> {
        self.team.get_or_init(|| Team::open(self.roster.clone())).as_ref().map_err(Error::clone)
    }

    /// This process's rank in the communicator.
    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    /// The context of this rank's GPU.
    pub fn context(&self) -> &Context {
        self.worker().context()
    }

    /// This rank's worker.
    pub fn worker(&self) -> &Worker {
        &self.roster.world.peers.worker
    }

    /// A rank's address.
    pub fn address(&self, rank: usize) -> Result<&Address> {
        self.roster.address(rank)
    }

    /// The endpoint to a rank. The first call connects; the other rank need not call anything for that.
    pub fn peer(&self, rank: usize) -> Result<&Endpoint> {
        self.roster.peer(rank)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {}, {:?})", self.rank(), self.size(), self.context())
    }
}

fn all_gather(communicator: &impl Communicator, part: &[u8]) -> Result<Vec<Vec<u8>>> {
    let mut lengths = vec![0i32; communicator.size() as usize];
    communicator.all_gather_into(&(part.len() as i32), &mut lengths[..]);
    let total = lengths.iter().map(|&len| len as usize).sum();
    Error::check_limit("bytes in all ranks' addresses", total, i32::MAX as usize)?;
    let starts: Vec<i32> =
        lengths.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
    let mut all = vec![0u8; total];
    communicator
        .all_gather_varcount_into(part, &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
    Ok(starts
        .iter()
        .zip(&lengths)
        .map(|(&start, &len)| all[start as usize..][..len as usize].to_vec())
        .collect())
}
