//! Choosing how a message from one GPU to another moves.

use super::Violation;
use super::frame::{Mode, codes};
use crate::topology::{Pair, Protocol};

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
                 use Context::alloc, or for an ordinary CudaSlice open the context with \
                 Context::builder().share_pool(true) or GPULANE_SHARE_POOL=1 before allocating it. \
                 A pool allocation of over 5 GiB is never exported"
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
    /// With the bytes from which unmappable memory is quicker through a bounce buffer than through the host: for
    /// messages that follow each other, and for one that answers ours.
    Same {
        bounce_from: [usize; 2],
    },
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
    /// How many messages of the sender wait or move, with this one. They share the cost of bouncing.
    pub messages: usize,
    /// Whether this side has sent GPU memory since it last received some.
    pub is_answer: bool,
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
        let shared = matches!(reach, Reach::Same { .. });
        if reach.prefers_host(self.len, self.can_pull || self.can_push) {
            Route::Fetch(Mode::Stage, Why::Quicker)
        } else if self.can_push && (!self.can_pull || (shared && !self.leads)) {
            Route::Fetch(Mode::Push, Why::Natural)
        } else if self.can_pull {
            Route::Pull
        } else if let Reach::Same { bounce_from } = reach
            && self.len.saturating_mul(self.messages) < bounce_from[usize::from(self.is_answer)]
        {
            Route::Fetch(Mode::Stage, self.obstacle)
        } else {
            Route::Fetch(if shared { Mode::SharedBounce } else { Mode::Bounce }, self.obstacle)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Case = Case {
        len: 8,
        messages: 1,
        is_answer: false,
        reach: Ok(&Reach::Same { bounce_from: [8 << 20, 4 << 20] }),
        can_pull: false,
        can_push: false,
        leads: true,
        obstacle: Why::NotExportable,
    };

    fn shared(len: usize, can_pull: bool, can_push: bool, leads: bool) -> Route {
        Case { len, can_pull, can_push, leads, ..ONE }.route()
    }

    #[test]
    fn on_a_shared_gpu_the_leader_copies_when_it_can() {
        assert_eq!(shared(8, true, true, true), Route::Pull);
        assert_eq!(shared(8, true, true, false), Route::Fetch(Mode::Push, Why::Natural));
        assert_eq!(shared(8, true, false, false), Route::Pull);
        assert_eq!(shared(8, false, true, true), Route::Fetch(Mode::Push, Why::Natural));
    }

    #[test]
    fn on_a_shared_gpu_unmappable_messages_bounce_only_if_together_they_pay_for_the_switches() {
        let [staged, bounced] =
            [Mode::Stage, Mode::SharedBounce].map(|mode| Route::Fetch(mode, Why::NotExportable));
        assert_eq!([8, 4 << 20, 8 << 20].map(|len| Case { len, ..ONE }.route()), [staged, staged, bounced]);
        assert_eq!(Case { len: 1 << 20, messages: 8, ..ONE }.route(), bounced);
        assert_eq!(Case { len: 4 << 20, is_answer: true, ..ONE }.route(), bounced);
    }
}
