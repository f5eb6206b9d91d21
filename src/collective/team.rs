//! A group of ranks, from its start to its end.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::algorithm::AlgorithmChoice;
use super::caller::Caller;
use super::data_type::ReduceOp;
use super::engine::Engine;
use super::fabric::Fabric;
use super::kernels::Workspace;
use super::links::{Links, Peers};
use super::planner::Planner;
use super::team_builder::TeamBuilder;
use super::world::{Roster, open_worker};
use super::{exchange, shrink};
use crate::{Address, Context, Counters, Endpoint, Error, RemoteKey, Result, Worker, process};

/// Ranks that do collectives together: one rank's view of them. docs/collectives.md is its manual.
///
/// Every rank must make the same calls in the same order. If they disagree, or one dies, leaves or is later than the
/// `team_timeout`, the others' calls fail with an error that says so, and so do all later ones. [`shrink`](Self::shrink) then gives
/// the survivors a new team.
///
/// Dropping it leaves the team, once what it has started has ended. Any number of threads may share it, but only its calls'
/// order tells them apart: give each thread that works by itself a team from [`split`](Self::split).
///
/// ```
/// use gpulane::{ReduceOp, Team};
///
/// // Under `gpulane launch`, torchrun, srun or mpirun. With none of them, it is a team of one.
/// let team = Team::from_env()?;
/// let mut loss = [0.25f32];
/// team.all_reduce(&mut loss, ReduceOp::Average).wait()?;
/// println!("rank {} of {}: {loss:?}", team.rank(), team.size());
/// # Ok::<(), gpulane::Error>(())
/// ```
pub struct Team {
    pub(super) caller: Mutex<Caller>,
    pub(super) engine: Arc<Engine>,
    links: Arc<Links>,
    roster: Roster,
    has_shrunk: AtomicBool,
}

impl Team {
    /// The most ranks that a team can have.
    pub const MAX_SIZE: usize = 1024;

    /// For other settings, a context of your own, or another way to meet.
    pub fn builder() -> TeamBuilder {
        TeamBuilder::default()
    }

    /// As [`TeamBuilder::from_env`], with the default settings.
    pub fn from_env() -> Result<Self> {
        Self::builder().from_env()
    }

    pub(super) fn check_size(rank: usize, size: usize) -> Result<()> {
        Error::check_limit("ranks in a team", size, Self::MAX_SIZE)?;
        if rank < size {
            Ok(())
        } else {
            Err(Error::invalid(format!("there is no rank {rank} in a team of {size}")))
        }
    }

    pub(crate) fn open(roster: Roster) -> Result<Self> {
        Self::check_size(roster.rank, roster.members.len())?;
        let team = Self::new(roster);
        team.prepare().map(|()| team)
    }

    fn new(roster: Roster) -> Self {
        let Roster { world, members, rank, worker, addresses } = roster.clone();
        let fabric = |on_gpu| Fabric::new(&world.facts, &members, on_gpu);
        let has_gpus = members.iter().all(|&member| world.facts[member].gpu.is_some());
        let planner = Planner::new(fabric(false), has_gpus.then(|| fabric(true)), rank);
        let links = Arc::new(Links { peers: Peers::new(worker, addresses), rank, members });
        let engine = Engine::start(&links);
        let caller = Mutex::new(Caller::new(planner, links.clone(), engine.clone()));
        Self { caller, engine, links, roster, has_shrunk: false.into() }
    }

    /// Sets up the GPU's part. It ends with a collective, so that no rank leaves before all have connected.
    fn prepare(&self) -> Result<()> {
        let mut caller = self.caller.lock();
        caller.prepare_gpu().map_err(|error| self.engine.fail(error))?;
        let fabric = caller.planner.gpu.as_ref().filter(|fabric| fabric.suits_kernels());
        let workspace = fabric.map(|fabric| Workspace::new(&self.links, fabric));
        drop(caller);
        if let Some(workspace) = workspace {
            let keys =
                self.gather_value(Ok(workspace.as_ref().map_or(Vec::new(), |own| own.key().to_bytes())))?;
            let kernels = workspace.and_then(|workspace| {
                let keys: Result<Vec<_>> = keys.iter().map(|key| RemoteKey::from_bytes(key)).collect();
                workspace
                    .map(&self.links, &keys.map_err(|_| Error::invalid("another rank has no workspace"))?)
            });
            let all_have_them =
                self.all_reduce(vec![u8::from(kernels.is_ok())], ReduceOp::Min).wait()? == [1];
            match kernels {
                Ok(kernels) if all_have_them => self.caller.lock().use_kernels(kernels),
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(%error, "the team's collectives on the GPU will be moved by messages")
                }
            }
        } else {
            self.barrier().wait()?;
        }
        self.caller.lock().planner.forget_choice();
        Ok(())
    }

    fn gather_value<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        let mut all_gather = |own: &[u8]| {
            // What follows a value is ignored.
            let longest = self.all_reduce(vec![own.len()], ReduceOp::Max).wait()?[0];
            let mut all = vec![0u8; longest * self.size()];
            all[longest * self.rank()..][..own.len()].copy_from_slice(own);
            Ok(self.all_gather(all).wait()?.chunks(longest).map(<[u8]>::to_vec).collect())
        };
        exchange::gather(&mut all_gather, own)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.roster.members.len()
    }

    /// Each rank's number in the job's first team, from which this one may have been split or shrunk.
    pub fn job_ranks(&self) -> &[usize] {
        &self.roster.members
    }

    /// The context of this rank's GPU. It is host-only if the rank sees none.
    pub fn context(&self) -> &Context {
        self.worker().context()
    }

    /// This rank's worker, for your own messages, regions and plans. All teams of a job share it, and no collective uses it.
    pub fn worker(&self) -> &Worker {
        &self.roster.world.peers.worker
    }

    /// The address of a rank's [`worker`](Self::worker).
    pub fn address(&self, rank: usize) -> Result<&Address> {
        self.roster.address(rank)
    }

    /// The endpoint to a rank's [`worker`](Self::worker). The first call connects; the other rank need not call anything for that.
    pub fn peer(&self, rank: usize) -> Result<&Endpoint> {
        self.roster.peer(rank)
    }

    /// Fails with the cause if one of this rank's collectives has failed. It does not wait for those that are under way.
    ///
    /// Call it after synchronising a stream that had collectives, before trusting the results.
    pub fn status(&self) -> Result<()> {
        process::refuse_fork().and_then(|()| self.engine.status())
    }

    /// The algorithm of the latest collective that this rank has started, and why it was chosen.
    pub fn last_choice(&self) -> Option<AlgorithmChoice> {
        process::refuse_fork().ok().and_then(|()| self.caller.lock().planner.last_choice())
    }

    /// What its collectives have moved to and from this rank. A kernel's bytes are zero copy, and count unless it is in a graph.
    pub fn counters(&self) -> Counters {
        process::refuse_fork().map(|()| self.caller.lock().counters()).unwrap_or_default()
    }

    /// A new team of the ranks that give the same `color`, in the order of their `key`s and then of their ranks here.
    ///
    /// It is a collective: every rank must call it. The teams are independent afterwards, and one fails only for its own ranks.
    pub fn split(&self, color: u64, key: i64) -> Result<Self> {
        let opened = open_worker(self.context());
        let all = self.gather_value(
            opened.as_ref().map(|(_, address)| (color, key, address.clone())).map_err(Error::clone),
        )?;
        let mut chosen = Vec::from_iter(all.into_iter().enumerate().filter(|(_, wish)| wish.0 == color));
        chosen.sort_by_key(|(_, wish)| wish.1);
        Self::open(
            self.roster
                .select(&Vec::from_iter(chosen.into_iter().map(|(rank, wish)| (rank, wish.2))), opened?.0)?,
        )
    }

    /// A new team of the ranks that are alive and call this within the `team_timeout`, in their present order. All of them get
    /// the same ranks, even if more die meanwhile: the new team has then failed already, and can be shrunk in turn.
    ///
    /// It ends this team, if that has not failed. A collective that failed here may have succeeded at other ranks, so have the
    /// new team agree on where to go on from.
    pub fn shrink(&self) -> Result<Self> {
        let (worker, address) = open_worker(self.context())?;
        if self.has_shrunk.swap(true, SeqCst) {
            return Err(Error::invalid("the team has been shrunk already; shrink the one that that gave"));
        }
        self.engine
            .fail(Error::RankFailed { rank: self.rank(), reason: "it has begun to shrink the team".into() });
        let team = Self::new(self.roster.select(&shrink::agree(&self.links, address)?, worker)?);
        // If that fails so has the team, and all survivors must get it to shrink it again.
        team.prepare().unwrap_or_else(|error| drop(team.engine.fail(error)));
        Ok(team)
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if process::is_fork() {
            return std::mem::forget((self.engine.clone(), self.caller.get_mut().hold_all()));
        }
        self.engine.close();
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Team(rank {} of {}, {:?})", self.rank(), self.size(), self.context())
    }
}
