//! The kinds of memory at the two ends of a copy, which decide how it can be done.

use super::device::Device;
use super::driver::{CudaError, RawContext, RawStream};
use super::kernels::Piece;

/// What the two ends of a copy are, as seen from the engine's GPU.
#[derive(Clone, Copy, PartialEq)]
// With the tag in a word of its own, moves copy whole fields. Copies that straddle fresh stores stall.
#[repr(u64)]
pub(crate) enum Via {
    /// GPU memory that this GPU can address.
    Device,
    /// From pinned host memory.
    Upload,
    /// To pinned host memory.
    Download,
    /// One end is pageable host memory.
    Pageable,
    /// The memory of two contexts of this process. Only if it is `mapped` can this GPU address both ends.
    Peer { from: RawContext, to: RawContext, mapped: bool },
    /// This GPU can address both ends, but one is pool memory whose free may already be queued. The driver no longer
    /// knows such a pointer and its copy would crash, so only the kernel may copy it.
    KernelOnly,
    /// As `KernelOnly`, but the other end is pageable host memory, so the kernel copies through a pinned buffer.
    Relay { upload: bool },
}

impl Via {
    /// Whether the kernel can do it at the speed of GPU memory or of a peer link.
    #[inline]
    pub(super) fn is_between_gpus(self) -> bool {
        matches!(self, Self::Device | Self::Peer { mapped: true, .. })
    }

    /// Queues the driver's copy. Between GPUs that is always the peer call: pool and VMM memory belongs to no context,
    /// and a plain copy of it fails on some machines.
    ///
    /// # Safety
    /// `device` is current, and both ranges stay valid until the stream has passed this point.
    pub(super) unsafe fn copy(
        self,
        device: &Device,
        Piece { src, dst, len }: Piece,
        stream: RawStream,
    ) -> Result<(), CudaError> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self {
                Self::Peer { from, to, .. } => {
                    device.driver.cuMemcpyPeerAsync(dst, to, src, from, len as usize, stream)
                }
                _ => device.driver.cuMemcpyAsync(dst, src, len as usize, stream),
            }
        }
    }

    /// How to do the same copy when the driver's copy functions cannot be used.
    pub fn without_driver(self, upload: bool) -> Self {
        if self == Self::Pageable { Self::Relay { upload } } else { Self::KernelOnly }
    }
}
