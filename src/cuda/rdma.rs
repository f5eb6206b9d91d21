//! Making a network card's writes into GPU memory visible to the GPU's own kernels.
//!
//! Before Hopper a GPU may reorder such writes, so a kernel that was queued before they arrived can read old bytes.

use super::device::Device;
use super::driver::CudaError;

/// `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS`, and its bit for a flush by the host.
const FLUSH_OPTIONS: u32 = 117;
const BY_HOST: u32 = 1;
/// `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING`.
const WRITES_ORDERING: u32 = 118;
/// The GPU that owns the memory, as a level of ordering and as the scope of a flush.
const OWNER: u32 = 100;
const CURRENT_CONTEXT: u32 = 0;

impl Device {
    fn rdma_attribute(&self, attribute: u32) -> u32 {
        self.driver
            .device(self.ordinal)
            .and_then(|device| self.driver.attribute(device, attribute))
            .unwrap_or(0)
    }

    /// Whether remote writes are in order by themselves or can be flushed. If not, they must go through the host.
    pub fn takes_remote_writes(&self) -> bool {
        self.rdma_attribute(WRITES_ORDERING) >= OWNER || self.rdma_attribute(FLUSH_OPTIONS) & BY_HOST != 0
    }

    /// Returns once the remote writes that have completed are visible to every kernel of this GPU.
    pub fn flush_remote_writes(&self) -> Result<(), CudaError> {
        if self.rdma_attribute(WRITES_ORDERING) >= OWNER {
            return Ok(());
        }
        let _current = self.enter()?;
        // SAFETY: it takes no pointer.
        unsafe { self.driver.cuFlushGPUDirectRDMAWrites(CURRENT_CONTEXT, OWNER) }
    }
}
