//! Where a peer's buffer is.

use crate::cuda_ipc::Place;
use crate::memory::Layout;
use crate::transport::lanes::Lent;

/// A peer's memory, as a frame named it.
#[derive(Clone)]
pub enum PeerMemory {
    None,
    Placed(Place),
    /// With the layout of its bytes from that place on.
    Scattered(Box<(Place, Layout)>),
    Local(Box<Lent>),
}

impl PeerMemory {
    #[inline]
    pub fn placed(export: u64, offset: u64) -> Self {
        if export == 0 { Self::None } else { Self::Placed(Place { export, offset }) }
    }
}
