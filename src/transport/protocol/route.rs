//! Choosing how a message from one GPU to another moves.

use super::Violation;
use super::frame::{Mode, codes};
use crate::topology::{Pair, Protocol};

/// On a shared GPU, copies to and from the host switch no process, which costs 140 µs. Up to here they are quicker,
/// under MPS too.
const SHARED_STAGING_BYTES: usize = 256 << 10;

codes! {
    /// Why data is staged.
    Why { Natural, Quicker, NotExportable, Batch, NoPeerAccess, UnknownGpu, LaneOff, LostWrites, MapFailed, NoRoom, NoSocket }
}

impl Why {
    /// Whether the user could have expected better.
    #[inline]
    pub fn is_fallback(self) -> bool {
        !matches!(self, Self::Natural | Self::Quicker)
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Natural => "the data has to pass through host memory",
            Self::Quicker => "the pair's peer copies are slower than copies through the host",
            Self::NotExportable => {
                "the send buffer cannot be exported, and the receive buffer cannot be exported or is borrowed; \
                 Context::alloc gives memory that can, unless it is a pool allocation of over 5 GiB"
            }
            Self::Batch => "a batch is one copy only where the peer's regions can be mapped",
            Self::NoPeerAccess => "the two GPUs have no peer access",
            Self::UnknownGpu => "the peer's GPU is not visible here, to CUDA or to NVML",
            Self::LaneOff => "the cuda_ipc lane is not in use between these two",
            Self::LostWrites => {
                "a test copy between the two GPUs was lost; check the IOMMU and PCIe ACS settings"
            }
            Self::MapFailed => "the peer's memory could not be mapped",
            Self::NoRoom => "there is no GPU memory for bounce buffers",
            Self::NoSocket => {
                "the peer is on this host but belongs to another user or container, so the ucx lane is used; \
                 containers of one user can share a GPULANE_SOCKET_DIR"
            }
        }
    }
}

/// How one GPU reaches the memory of another.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Reach {
    Same,
    Peer(Pair),
}

impl Reach {
    #[inline]
    pub fn prefers_host(&self, len: usize, zero_copy: bool) -> bool {
        matches!(self, Self::Peer(pair) if pair.protocol(len, zero_copy) == Protocol::HostStaging)
    }
}

/// What the receiver knows when it chooses.
pub(crate) struct Case<'a> {
    pub len: usize,
    pub reach: Result<&'a Reach, Why>,
    pub can_pull: bool,
    pub can_push: bool,
    /// Whether this side does the copies when both use one GPU, so that the GPU need not switch between them.
    /// Under MPS nothing switches, but it still saves 1 µs of 11.
    pub leads: bool,
    /// What to blame if neither side can map the other's buffer.
    pub obstacle: Why,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// The receiver copies from the send buffer.
    Pull,
    /// It asks the sender to move the data, and says why if that is not in one copy.
    Fetch(Mode, Why),
}

impl Case<'_> {
    #[inline]
    pub fn route(&self) -> Route {
        let reach = match self.reach {
            Ok(reach) => reach,
            Err(why) => return Route::Fetch(Mode::Stage, why),
        };
        let shared = matches!(reach, Reach::Same);
        if reach.prefers_host(self.len, self.can_pull || self.can_push) {
            Route::Fetch(Mode::Stage, Why::Quicker)
        } else if self.can_push && (!self.can_pull || (shared && !self.leads)) {
            Route::Fetch(Mode::Push, Why::Natural)
        } else if self.can_pull {
            Route::Pull
        } else if shared && self.len <= SHARED_STAGING_BYTES {
            Route::Fetch(Mode::Stage, self.obstacle)
        } else {
            Route::Fetch(if shared { Mode::SharedBounce } else { Mode::Bounce }, self.obstacle)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(len: usize, can_pull: bool, can_push: bool, leads: bool) -> Route {
        Case { len, reach: Ok(&Reach::Same), can_pull, can_push, leads, obstacle: Why::NotExportable }.route()
    }

    #[test]
    fn on_a_shared_gpu_the_leader_copies_when_it_can() {
        assert_eq!(shared(8, true, true, true), Route::Pull);
        assert_eq!(shared(8, true, true, false), Route::Fetch(Mode::Push, Why::Natural));
        assert_eq!(shared(8, true, false, false), Route::Pull);
        assert_eq!(shared(8, false, true, true), Route::Fetch(Mode::Push, Why::Natural));
    }

    #[test]
    fn on_a_shared_gpu_only_large_unmappable_messages_bounce() {
        assert_eq!(shared(8, false, false, true), Route::Fetch(Mode::Stage, Why::NotExportable));
        assert_eq!(shared(1 << 20, false, false, true), Route::Fetch(Mode::SharedBounce, Why::NotExportable));
    }
}
