//! What carries frames between two workers.

mod block;
#[cfg(fuzzing)]
pub(super) mod fuzzing;
mod local;
#[cfg(any(test, fuzzing))]
pub(super) mod mock;
mod revocation;
mod ring;
#[cfg(test)]
mod ring_tests;
mod shm;
mod socket;
pub(crate) mod ucx;
mod unix_acceptor;

use std::fmt;
use std::os::fd::{OwnedFd, RawFd};
use std::str::FromStr;
use std::sync::Arc;

pub(crate) use local::local_pair;
pub(crate) use revocation::{AccessEpochs, RevocationEpoch};
pub(crate) use ring::RING_SIZES;
pub(crate) use unix_acceptor::{
    CONNECTION_DESCRIPTORS, Hello, Rejection, UnixAcceptor, connect_unix, connect_unix_for_ucx,
};

use super::group_latch::LatchHold;
use super::protocol::Violation;
use crate::Error;
use crate::memory::Span;

/// A way of reaching a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// `cuda_copy`: direct and peer copies between the workers of one process.
    CudaCopy,
    /// `cuda_ipc`: mapping the GPU memory of another process on this host.
    CudaIpc,
    /// `shm`: shared host memory, between the processes of one host.
    Shm,
    /// `ucx`: the network.
    Ucx,
}

const NAMES: [(Lane, &str); 4] =
    [(Lane::CudaCopy, "cuda_copy"), (Lane::CudaIpc, "cuda_ipc"), (Lane::Shm, "shm"), (Lane::Ucx, "ucx")];

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Lane {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = NAMES.iter().find(|(_, name)| *name == text).map(|&(lane, _)| lane);
        let names = || NAMES.map(|(_, name)| name).join(", ");
        known.ok_or_else(|| Error::invalid(format!("{text:?} is no lane; use one of {}", names())))
    }
}

/// A set of lanes. Addresses carry its bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lanes(pub u8);

impl Lanes {
    pub const ALL: Self = Self((1 << NAMES.len()) - 1);

    pub fn has(self, lane: Lane) -> bool {
        self.0 & 1 << lane as u8 != 0
    }

    /// Whether processes of one host may meet. cuda_ipc sends its frames as shm does.
    pub fn has_socket(self) -> bool {
        self.has(Lane::Shm) || self.has(Lane::CudaIpc)
    }
}

impl FromIterator<Lane> for Lanes {
    fn from_iter<I: IntoIterator<Item = Lane>>(lanes: I) -> Self {
        Self(lanes.into_iter().fold(0, |bits, lane| bits | 1 << lane as u8))
    }
}

/// Why a link carries no more.
#[derive(Debug)]
pub(crate) enum Broken {
    Lost(String),
    Violation(Violation),
    Rejected(Rejection),
}

impl Broken {
    fn refused(reason: String) -> Self {
        Self::Rejected(Rejection::Reason(reason))
    }
}

/// Memory that is exported to a worker of this process, which needs no mapping.
#[derive(Clone)]
pub(crate) struct Lent {
    pub span: Span,
    /// Set if a stream waits for the transfer.
    pub latch_hold: Option<Arc<LatchHold>>,
}

/// Carries frames both ways, whole and in order. No call blocks.
pub(crate) trait Link: Send {
    /// Sends the frame that `parts` make up, unless there is no room now.
    fn send(&mut self, parts: &[&[u8]]) -> bool;

    /// Wakes the peer if it sleeps. Follows one or more sends.
    fn commit(&mut self);

    /// Puts the next frame in `frame`, if there is one.
    fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Broken>;

    /// Has the next frame raise the worker's signal. False if one is already waiting.
    fn arm(&mut self) -> bool;

    /// Looks at those of its descriptors that are in `ready`. Frames that came before a break can still be read.
    fn service(&mut self, ready: &[RawFd]) -> Result<(), Broken>;

    /// Set if the two sides can map each other's memory.
    fn epoch(&self) -> Option<RevocationEpoch> {
        None
    }

    /// The id of the peer's process, if that is on this host and in our PID namespace.
    fn peer_pid(&self) -> Option<i32> {
        None
    }

    /// Passes descriptors ahead of the frame that names `id`.
    fn send_descriptors(&mut self, _id: u64, _descriptors: &[OwnedFd]) -> bool {
        false
    }

    fn take_descriptors(&mut self, _id: u64) -> Vec<OwnedFd> {
        Vec::new()
    }

    /// Within a process: passes memory ahead of the next frame that names an export.
    fn lend(&mut self, _memory: Lent) {}

    fn take_lent(&mut self) -> Option<Lent> {
        None
    }

    fn bulk(&mut self) -> Option<&mut dyn BulkLink> {
        None
    }
}

/// A link that moves large data from buffer to buffer. Its `UcxHandle` tells when each `transfer` has ended.
pub(crate) trait BulkLink {
    /// Whether it can read and write this memory itself.
    fn reaches(&self, span: &Span) -> bool;

    /// Sends a frame with data, which stays here until the peer asks for it. It may overtake frames that wait for room.
    ///
    /// # Safety
    /// It [`reaches`](Self::reaches) `data`, which stays valid until the transfer has ended.
    unsafe fn send(&mut self, frame: &[u8], data: &Span, transfer: u64);

    /// Asks for the data of the frame that was received last. Data that nobody asks for is dropped.
    ///
    /// # Safety
    /// As for `send`.
    unsafe fn receive(&mut self, into: &Span, transfer: u64);
}
