//! Whether UCX can move a GPU's memory by RDMA.
//!
//! A UCX with CUDA and an RDMA device may still be unable to register that memory: it also needs nvidia-peermem or
//! dma-buf, by rules that differ between its versions. It would then copy through the host in blocking fragments. So
//! UCX is asked to register some, and to say with which devices it did.

use std::ptr::null_mut;

use zerocopy::FromZeros;

use super::context::UcpContext;
use super::info::is_rdma;
use super::sys::*;
use crate::memory::Span;

impl UcpContext {
    /// Whether an RDMA device takes the memory of the GPU that `sample` is on.
    pub fn registers(&self, sample: &Span) -> bool {
        let Some(Ok(_current)) = sample.device.map(|device| device.enter()) else { return false };
        let domains = self.domains_that_register(sample);
        let has_it = |domain: u32| domains.checked_shr(domain).is_some_and(|bits| bits & 1 != 0);
        self.resources.iter().any(|resource| is_rdma(&resource.name) && has_it(resource.domain))
    }

    /// A bit for each memory domain. Every version's packed key begins with them, as peers must read it.
    fn domains_that_register(&self, sample: &Span) -> u64 {
        let (api, mut memory, mut key, mut len) = (self.api, null_mut(), null_mut(), 0);
        let params = MemMapParams {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: sample.ptr as usize,
            length: sample.len.min(4096),
            memory_type: memory_type(sample),
            ..FromZeros::new_zeroed()
        };
        // SAFETY: the context is open, registering touches no byte, and the key has `len` bytes until it is released.
        unsafe {
            if (api.ucp_mem_map)(self.handle, &params, &mut memory) != UCS_OK {
                return 0;
            }
            let mut domains = 0;
            if (api.ucp_rkey_pack)(self.handle, memory, &mut key, &mut len) == UCS_OK {
                domains = std::slice::from_raw_parts(key, len)
                    .first_chunk()
                    .map_or(0, |bits| u64::from_ne_bytes(*bits));
                (api.ucp_rkey_buffer_release)(key);
            }
            (api.ucp_mem_unmap)(self.handle, memory);
            domains
        }
    }
}

pub(super) fn memory_type(span: &Span) -> std::ffi::c_uint {
    if span.is_host() { UCS_MEMORY_TYPE_HOST } else { UCS_MEMORY_TYPE_CUDA }
}
