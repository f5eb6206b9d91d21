//! The job from which teams are made: each rank's GPU, worker and facts.

use std::sync::Arc;

use zeroize::Zeroizing;

use super::exchange::{AllGather, gather};
use super::facts::Facts;
use super::links::Peers;
use super::placement::{self, Seat};
use super::shrink::left_out;
use crate::{Address, Context, ContextBuilder, Endpoint, Error, Key, Result, Worker, process};

/// What all the teams of a job share.
pub struct World {
    /// The user's worker, and its endpoints.
    pub peers: Peers,
    pub facts: Arc<[Facts]>,
}

/// How a rank wants its context.
#[derive(Debug, Clone, Default)]
pub struct Wishes {
    pub settings: ContextBuilder,
    /// It overrules the others.
    pub context: Option<Context>,
    /// Its number on its host, if a launcher has ordered the GPUs to suit.
    pub local_rank: Option<usize>,
    /// Whether rank 0 may send the others a new key, if there are several hosts and some rank has none.
    pub shares_key: bool,
}

/// The ranks of a team that has yet to start.
#[derive(Clone)]
pub struct Roster {
    pub world: Arc<World>,
    /// Each rank's number in the job.
    pub members: Vec<usize>,
    pub rank: usize,
    /// The team's own worker, and each rank's address of that.
    pub worker: Worker,
    pub addresses: Vec<Address>,
}

/// A new worker for a team, and its address.
pub fn open_worker(context: &Context) -> Result<(Worker, Vec<u8>)> {
    let worker = context.worker()?;
    worker.address().map(|address| (worker, address.to_bytes()))
}

fn share_key(all_gather: AllGather, rank: usize) -> Result<Key> {
    let own = if rank == 0 { Key::generate().map(|key| key.as_bytes().to_vec()) } else { Ok(Vec::new()) };
    Key::from_bytes(&Zeroizing::new(gather(all_gather, own)?)[0])
}

impl Roster {
    /// If it fails on one rank, it fails on all.
    pub fn form(wishes: Wishes, (rank, size): (usize, usize), all_gather: AllGather) -> Result<Self> {
        process::refuse_fork()?;
        let all_gather = &mut |own: &[u8]| {
            let all = all_gather(own)?;
            let wrong = || {
                Error::invalid(format!(
                    "the all-gather must give {size} entries, with this rank's own at index {rank}"
                ))
            };
            (all.len() == size && all.get(rank).is_some_and(|entry| entry == own))
                .then_some(all)
                .ok_or_else(wrong)
        };
        let Wishes { mut settings, mut context, local_rank, shares_key } = wishes;
        let host = context.clone().map_or_else(|| settings.host(), Ok);
        let seats = gather(all_gather, host.as_ref().map(Seat::of).map_err(Error::clone))?;
        let mut key = None;
        if let Some(keyless) = seats
            .iter()
            .position(|seat| !seat.has_key)
            .filter(|_| seats.iter().any(|seat| seat.host != seats[0].host))
        {
            if !shares_key {
                return Err(Error::invalid(format!(
                    "the ranks are on several hosts, and rank {keyless} has no key: set GPULANE_KEY or GPULANE_KEY_FILE"
                )));
            }
            key = Some(share_key(all_gather, rank)?);
        }
        let open = || {
            if let Some(key) = key {
                context = context.map(|context| context.with_key(key.clone()));
                settings = settings.key(key);
            }
            let ordinal = local_rank.and_then(|local_rank| local_rank.checked_rem(seats[rank].gpu_count()));
            let context = match (context, ordinal.or(placement::choose(host?.topology(), &seats, rank))) {
                (Some(context), _) => context,
                (None, Some(ordinal)) => settings.open(ordinal)?,
                (None, None) => settings.host()?,
            };
            Ok((open_worker(&context)?, open_worker(&context)?))
        };
        let opened: Result<_> = open();
        let own = opened.as_ref().map(|(user, team)| [user.1.clone(), team.1.clone()]).map_err(Error::clone);
        let (pairs, ((user, _), (worker, _))) = (gather(all_gather, own)?, opened?);
        let column = |index: usize| {
            pairs.iter().map(|pair| Address::from_bytes(&pair[index])).collect::<Result<Vec<_>>>()
        };
        let (users, addresses) = (column(0)?, column(1)?);
        let neighbours = addresses
            .iter()
            .enumerate()
            .filter(|&(other, _)| other != rank && seats[other].host == seats[rank].host);
        let facts = gather(all_gather, Facts::of(worker.context(), neighbours))?.into();
        let world = Arc::new(World { peers: Peers::new(user, users), facts });
        Ok(Self { world, members: (0..size).collect(), rank, worker, addresses })
    }

    fn member(&self, rank: usize) -> Result<usize> {
        let missing =
            || Error::invalid(format!("there is no rank {rank}: the job has {}", self.members.len()));
        self.members.get(rank).copied().ok_or_else(missing)
    }

    /// That of a rank's own worker, and not of the team's.
    pub fn address(&self, rank: usize) -> Result<&Address> {
        Ok(self.world.peers.address(self.member(rank)?))
    }

    pub fn peer(&self, rank: usize) -> Result<&Endpoint> {
        self.world.peers.connect(self.member(rank)?, |_| ())
    }

    /// That of a team of some of its ranks, given each with the address of its new worker. This rank's is `worker`.
    pub fn select(&self, chosen: &[(usize, Vec<u8>)], worker: Worker) -> Result<Self> {
        Ok(Self {
            world: self.world.clone(),
            members: chosen.iter().map(|&(rank, _)| self.member(rank)).collect::<Result<_>>()?,
            rank: chosen.iter().position(|&(rank, _)| rank == self.rank).ok_or_else(left_out)?,
            worker,
            addresses: chosen.iter().map(|(_, bytes)| Address::from_bytes(bytes)).collect::<Result<_>>()?,
        })
    }
}
