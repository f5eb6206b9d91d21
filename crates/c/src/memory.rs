//! gpulane's allocators, and closing peers' mappings of other memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use gpulane::Context;
use parking_lot::Mutex;

use crate::arguments::{choose, required};
use crate::context::gpulane_context_t;
use crate::options::detect;
use crate::request::{gpulane_request_t, post};
use crate::status::{Result, call, even_at_exit, gpulane_status_t, invalid};
use crate::worker::gpulane_worker_t;

/// What gpulane_alloc gives.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum gpulane_memory_t {
    /// On the context's GPU, in arenas that peers keep mapped.
    GPULANE_MEMORY_CUDA = 0,
    GPULANE_MEMORY_HOST_PINNED = 1,
    /// Host memory that this host's other processes can map.
    GPULANE_MEMORY_HOST_SHARED = 2,
}

use gpulane_memory_t::*;

/// A buffer, and its address.
type Allocated = (u64, Box<dyn Send>);
type Allocator = fn(&Context, usize) -> Result<Allocated>;

static ALLOCATED: Mutex<BTreeMap<u64, Box<dyn Send>>> = Mutex::new(BTreeMap::new());

const ALLOCATORS: [(gpulane_memory_t, Allocator); 3] = [
    (GPULANE_MEMORY_CUDA, |context, size| {
        let mut buffer = context.alloc::<u8>(size)?;
        Ok((buffer.ready_ptr()?, Box::new(buffer)))
    }),
    (GPULANE_MEMORY_HOST_PINNED, |context, size| {
        let mut buffer = context.alloc_pinned::<u8>(size)?;
        Ok((buffer.as_mut_ptr() as u64, Box::new(buffer)))
    }),
    (GPULANE_MEMORY_HOST_SHARED, |context, size| {
        let mut buffer = context.alloc_shared::<u8>(size)?;
        Ok((buffer.as_mut_ptr() as u64, Box::new(buffer)))
    }),
];

/// Gives `size` bytes of zeros, which are yours until gpulane_free. GPU memory is zeroed on the default stream, and
/// this waits for that. No call needs such memory, but it is the quickest to send for the first time.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_alloc(
    context: Option<&gpulane_context_t>,
    kind: MaybeUninit<gpulane_memory_t>,
    size: usize,
    buffer: Option<&mut *mut c_void>,
) -> gpulane_status_t {
    call(|| {
        let buffer = required(buffer, "buffer")?;
        *buffer = std::ptr::null_mut();
        // Even an empty one has an address of its own.
        let (ptr, owner) = choose(kind, "kind", &ALLOCATORS)?(&required(context, "context")?.0, size.max(1))?;
        ALLOCATED.lock().insert(ptr, owner);
        *buffer = ptr as *mut c_void;
        Ok(())
    })
}

/// Takes back what gpulane_alloc gave. The memory is reused only after the kernels that are queued now.
#[unsafe(no_mangle)]
pub extern "C" fn gpulane_free(buffer: *mut c_void) -> gpulane_status_t {
    even_at_exit(|| {
        let owner = ALLOCATED.lock().remove(&(buffer as u64));
        if owner.is_none() && !buffer.is_null() {
            return Err(invalid(format_args!("{buffer:p} is not from gpulane_alloc, or has been freed")));
        }
        Ok(())
    })
}

/// Has the worker's peers close their mappings of the allocation around `buffer`. CUDA leaves it undefined to free
/// mapped memory, so let this end before a cudaFree of memory that the worker has used. gpulane_free needs none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpulane_unmap(
    worker: Option<&gpulane_worker_t>,
    buffer: *const c_void,
    size: usize,
    request: Option<&mut *mut gpulane_request_t>,
) -> gpulane_status_t {
    // SAFETY: the caller's promise.
    post(request, || Ok(required(worker, "worker")?.worker.unmap(unsafe { detect(buffer, size) }?)))
}
