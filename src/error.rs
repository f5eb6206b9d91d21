//! What can go wrong.

use std::io;
use std::sync::Arc;

use crate::cuda::CudaError;
use crate::devices::SpecError;
use crate::topology::TopologyError;

/// The result of a gpulane call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    /// The CUDA driver is missing, or a call to it failed.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// This machine's devices could not be listed.
    #[error(transparent)]
    Topology(#[from] TopologyError),
    /// A device number is out of range.
    #[error("there is no GPU {ordinal}: this process sees {count}")]
    #[non_exhaustive]
    NoSuchDevice { ordinal: usize, count: usize },
    /// A device map is malformed, or names a GPU that is missing or already named.
    #[error(transparent)]
    DeviceMap(#[from] SpecError),
    /// A setting has a bad value.
    #[error("{name} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    Config { name: &'static str, value: String, expected: String },
    /// An argument cannot be used.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument { reason: String },
    /// Bytes that should be an address or a remote key are not one.
    #[error("not a gpulane {what}: {reason}")]
    #[non_exhaustive]
    Malformed { what: &'static str, reason: &'static str },
    /// A format or protocol has a version that this build does not know.
    #[error("{what} has version {theirs}, but this gpulane knows version {ours}; upgrade the older side")]
    #[non_exhaustive]
    Version { what: &'static str, ours: u16, theirs: u16 },
    /// Something is larger than gpulane allows.
    #[error("{what}: {got} is above the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, got: usize, limit: usize },
    /// No lane leads to the peer.
    #[error("cannot reach {peer}: {reason}")]
    #[non_exhaustive]
    Unreachable { peer: String, reason: String },
    /// The two sides do not share a [`Key`](crate::Key).
    #[error("no shared key with {peer}: {reason}")]
    #[non_exhaustive]
    Key { peer: String, reason: &'static str },
    /// UCX is missing, or could not start or connect.
    #[error("the ucx lane cannot be used: {reason}")]
    #[non_exhaustive]
    Ucx { reason: String },
    /// The peer died, or the link to it broke.
    #[error("lost {peer}: {reason}")]
    #[non_exhaustive]
    PeerLost { peer: String, reason: String },
    /// A rank of a [`Team`](crate::Team) has died or left, or the link to it has broken.
    #[error("rank {rank} is lost: {reason}")]
    #[non_exhaustive]
    RankLost { rank: usize, reason: String },
    /// Another rank's part of a collective has failed.
    #[error("rank {rank} has failed: {reason}")]
    #[non_exhaustive]
    RankFailed { rank: usize, reason: String },
    /// Two ranks of a team have made different calls.
    #[error("the ranks disagree: rank {} called {}, but rank {} called {}", ranks[0], calls[0], ranks[1], calls[1])]
    #[non_exhaustive]
    Mismatch { ranks: [usize; 2], calls: Box<[String; 2]> },
    /// The peer sent something that the protocol forbids, so the connection was ended.
    #[error("{peer} broke the protocol: {reason}")]
    #[non_exhaustive]
    Protocol { peer: String, reason: &'static str },
    /// One side closed the connection.
    #[error("the connection is closed")]
    Closed,
    /// The deadline passed.
    #[error("the deadline passed")]
    Timeout,
    /// The request was cancelled before it moved any data.
    #[error("the request was cancelled")]
    Cancelled,
    /// The peer's side of the transfer failed or ran out of time.
    #[error("the peer gave up the transfer; its own request has the cause")]
    Aborted,
    /// The receiver dropped an active message without taking its payload.
    #[error("the peer declined the message")]
    Declined,
    /// The buffer cannot hold the message.
    #[error("the message has {needed} bytes, but the receive buffer holds {capacity}")]
    #[non_exhaustive]
    TooShort { needed: usize, capacity: usize },
    /// A put, get or atomic was not allowed.
    #[error("remote access refused: {0}")]
    Refused(Refusal),
    /// A [`Batch`](crate::Batch) or its [`BlockTable`](crate::BlockTable) is wrong at one entry, so no byte has moved.
    #[error("{side} entry {entry} of the batch: {fault}")]
    #[non_exhaustive]
    Batch { side: BatchSide, entry: usize, fault: BatchFault },
    /// Strict mode is on, and the transfer needed a slow fallback.
    #[error("strict mode forbids a staged transfer: {reason}")]
    #[non_exhaustive]
    SlowPath { reason: String },
    /// A call that was queued on a virtual device failed. `code` is the `CUresult`, if the driver refused it.
    #[error("{call} on device {device} failed: {cause}")]
    #[non_exhaustive]
    Call { device: usize, call: String, cause: String, code: Option<u32> },
    /// This process is a fork of one that had used gpulane.
    #[error("gpulane cannot be used after fork; exec first, or fork before opening a context")]
    Forked,
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io { action: String, cause: Arc<io::Error> },
}

/// Why a put, get or atomic was not allowed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Some of the bytes lie outside the region.
    #[error("it reaches outside the region")]
    OutOfBounds,
    /// The region was registered without this right.
    #[error("the region does not grant that right")]
    NoRight,
    /// The region is gone, or belongs to another worker.
    #[error("the key is revoked, or is not this peer's")]
    UnknownKey,
    /// An atomic's word is not aligned to its size.
    #[error("the word is not aligned to its size")]
    Misaligned,
    /// The regions of a batch's table are not all on one GPU, or all on the host.
    #[error("the region is not where the table's others are: on one GPU, or on the host")]
    Mixed,
}

/// One of the two tables of a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchSide {
    /// This worker's regions.
    Local,
    /// The peer's.
    Remote,
}

impl std::fmt::Display for BatchSide {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Local { "local" } else { "remote" })
    }
}

/// What is wrong with an entry of a batch. Entries count from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum BatchFault {
    /// The entry of a list of indices is out of range.
    #[error("there is no block {index} in a table of {blocks}")]
    #[non_exhaustive]
    NoSuchBlock { index: u32, blocks: usize },
    /// The entry of a list of indices is the first that the other list has no partner for.
    #[error("it has no partner, as there are {local} local and {remote} remote indices")]
    #[non_exhaustive]
    Unpaired { local: usize, remote: usize },
    /// The entries of the two lists choose blocks of different sizes.
    #[error(
        "the local block has {local_pieces} x {local_len} bytes, but the remote one {remote_pieces} x {remote_len}"
    )]
    #[non_exhaustive]
    Size { local_pieces: usize, local_len: usize, remote_pieces: usize, remote_len: usize },
    /// The entry of a table names a region that cannot be used so.
    #[error(transparent)]
    Refused(Refusal),
    /// The entry of the local table names a region that is gone.
    #[error("its region has been deregistered")]
    Deregistered,
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        Self::Cuda(error.into())
    }
}

impl Error {
    pub(crate) fn io(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Io { action: action.into(), cause: Arc::new(cause.into()) }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument { reason: reason.into() }
    }

    pub(crate) fn batch(side: BatchSide, entry: usize, fault: BatchFault) -> Self {
        Self::Batch { side, entry, fault }
    }

    pub(crate) fn check_limit(what: &'static str, got: usize, limit: usize) -> Result<()> {
        if got > limit { Err(Self::Limit { what, got, limit }) } else { Ok(()) }
    }
}
