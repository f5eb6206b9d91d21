//! The connections among ranks, which are made on first use, and the tags of what travels on a team's own.

use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::{Address, Counters, Endpoint, Error, Result, TagFilter, Worker};

/// A worker's endpoints to a list of ranks.
pub struct Peers {
    pub worker: Worker,
    ranks: Vec<(Address, OnceLock<Endpoint>)>,
    /// Two threads must not both connect to a rank: only first endpoints pair up.
    connecting: Mutex<()>,
}

impl Peers {
    pub fn new(worker: Worker, addresses: impl IntoIterator<Item = Address>) -> Self {
        let ranks = addresses.into_iter().map(|address| (address, OnceLock::new())).collect();
        Self { worker, ranks, connecting: Mutex::new(()) }
    }

    pub fn address(&self, rank: usize) -> &Address {
        &self.ranks[rank].0
    }

    /// `prepare` sees a new endpoint before any other thread does.
    pub fn connect(&self, rank: usize, prepare: impl FnOnce(&Endpoint)) -> Result<&Endpoint> {
        let (address, endpoint) = &self.ranks[rank];
        let _turn = endpoint.get().is_none().then(|| self.connecting.lock());
        match endpoint.get() {
            Some(endpoint) => Ok(endpoint),
            None => self
                .worker
                .connect(address)
                .inspect(prepare)
                .map(|connected| endpoint.get_or_init(|| connected)),
        }
    }
}

/// A team's own worker and endpoints, which no message of the user's can meet. Both ends connect before they talk.
pub struct Links {
    pub peers: Peers,
    pub rank: usize,
    /// Each rank's number in the job.
    pub members: Vec<usize>,
}

impl Links {
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// It may block, so only the user's threads call it.
    pub fn connect(&self, rank: usize) -> Result<&Endpoint> {
        let leads = self.members[self.rank] < self.members[rank];
        self.peers.connect(rank, |endpoint| endpoint.appoint_copy_leader(leads)).map_err(blame(rank))
    }

    pub fn connected(&self, rank: usize) -> Result<&Endpoint> {
        self.peers.ranks[rank].1.get().ok_or_else(|| blame(rank)(Error::Closed))
    }

    pub fn counters(&self) -> Counters {
        let endpoints = self.peers.ranks.iter().filter_map(|(_, endpoint)| endpoint.get());
        endpoints.fold(Counters::default(), |sum, endpoint| sum.plus(&endpoint.counters()))
    }
}

/// The ranks that lie a power of two after and before `rank`. Word from any rank reaches all in one hop for each pair.
pub fn overlay(rank: usize, size: usize) -> impl Iterator<Item = [usize; 2]> {
    let distances = (0..).map(|round| 1 << round).take_while(move |&distance| distance < size);
    distances.map(move |distance| [(rank + distance) % size, (rank + size - distance) % size])
}

/// Puts the failure of a request to a rank in terms of that rank.
pub fn blame(rank: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::PeerLost { reason, .. } | Error::Unreachable { reason, .. } => {
            Error::RankLost { rank, reason }
        }
        Error::Closed => Error::RankLost { rank, reason: "it has left the team".into() },
        Error::Aborted => Error::RankFailed { rank, reason: "it gave up a transfer".into() },
        other => other,
    }
}

/// The tags of one collective. Calls are numbered in their order, and so, apart from those, are the launches of graphs.
#[derive(Clone, Copy)]
pub struct Tags(u64);

impl Tags {
    const NUMBER_SHIFT: u32 = 21;
    const REPLAY: u64 = 1 << 63;
    const NOTE: u64 = 1 << 20;
    /// The first note of any call.
    pub const FIRST_NOTES: TagFilter = TagFilter::masked(Self::NOTE, Self::REPLAY | (2 * Self::NOTE - 1));

    pub fn call(number: u64) -> Self {
        Self(number << Self::NUMBER_SHIFT & !Self::REPLAY)
    }

    pub fn replay(number: u64) -> Self {
        Self(Self::call(number).0 | Self::REPLAY)
    }

    pub fn note(self, index: usize) -> u64 {
        self.0 | Self::NOTE | index as u64
    }

    pub fn data(self, index: usize) -> u64 {
        self.0 | index as u64
    }
}

/// The ids of a team's active messages.
pub mod id {
    pub const NOTICE: u64 = 1;
    pub const JOIN: u64 = 2;
    pub const ROSTER: u64 = 3;
    pub const COMMIT: u64 = 4;
    pub const LEFT_OUT: u64 = 5;
}

#[test]
fn the_tags_of_version_2_are_unchanged() {
    assert_eq!([Tags::call(3).note(2), Tags::replay(1).data(5)], [0x70_0002, 0x8000_0000_0020_0005]);
}
