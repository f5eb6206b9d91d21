//! The process's bounce buffers, for memory that a peer cannot map.

use std::ops::Range;
use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use super::allocation::Allocation;
use super::shared::SharedMemory;
use super::span::Span;
use crate::cuda::Device;

/// A pool grows by segments of this size, which is also the largest slot.
const DEVICE_SEGMENT: usize = 16 << 20;
/// Smaller, because each peer that copies from it to a GPU pins it.
const HOST_SEGMENT: usize = 4 << 20;
/// Keeps the kernel's accesses whole, and slots off each other's cache lines.
const ALIGNMENT: usize = 256;

struct Segment {
    allocation: Arc<Allocation>,
    for_peer_gpu: bool,
    free: Mutex<RangeAllocator<usize>>,
}

#[derive(Default)]
struct Pool {
    segments: Vec<Arc<Segment>>,
    /// Those that another thread has allocated, perhaps after the one that needed them had given up.
    new: Arc<Mutex<Vec<Arc<Segment>>>>,
}

/// One pool for each GPU and one for the host, shared by all workers and freed after the last.
#[derive(Default)]
pub(crate) struct Staging {
    /// By CUDA ordinal; `None` is the host.
    pools: Mutex<HashMap<Option<usize>, Pool>>,
}

impl Staging {
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Staging>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let staging = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&staging);
        staging
    }

    /// The largest slot that a pool with this budget gives.
    pub fn largest(device: Option<&Device>, budget: usize) -> usize {
        let segment = if device.is_some() { DEVICE_SEGMENT } else { HOST_SEGMENT };
        segment.min(budget) / ALIGNMENT * ALIGNMENT
    }

    /// `len` bytes that peers can map, or `None` if the pool is full and cannot grow within `budget`.
    ///
    /// With `for_peer_gpu` it is for another GPU of this process, which need not have peer access enabled.
    pub fn take(
        &self,
        device: Option<&'static Device>,
        for_peer_gpu: bool,
        len: usize,
        budget: usize,
    ) -> Option<Slot> {
        let (size, segment_size) = (len.max(1).next_multiple_of(ALIGNMENT), Self::largest(device, budget));
        let carve = |segment: &Arc<Segment>| {
            let suits = segment.for_peer_gpu || !for_peer_gpu;
            let range = suits.then(|| segment.free.lock().allocate_range(size).ok())??;
            let span = Span::within(segment.allocation.clone(), range.start as u64, len);
            Some(Slot { span, backing: Backing::Pool(segment.clone(), range) })
        };
        let mut pools = self.pools.lock();
        let Pool { segments, new } = pools.entry(device.map(|device| device.ordinal)).or_default();
        if let Some(slot) = segments.iter().find_map(carve) {
            return Some(slot);
        }
        let held: usize = segments.iter().map(|segment| segment.allocation.size).sum();
        let is_blocked = device.is_some_and(Device::is_blocked);
        if size <= segment_size && held + segment_size <= budget && !is_blocked && new.lock().is_empty() {
            let new = new.clone();
            let grow = move || match allocate(device, for_peer_gpu, segment_size) {
                Ok(allocation) => {
                    let free = Mutex::new(RangeAllocator::new(0..segment_size));
                    new.lock().push(Arc::new(Segment {
                        allocation: Arc::new(allocation),
                        for_peer_gpu,
                        free,
                    }));
                }
                Err(error) => tracing::debug!(%error, "the staging pool cannot grow"),
            };
            match device {
                Some(device) => _ = device.unless_blocked(grow),
                None => grow(),
            }
        }
        let known = segments.len();
        segments.append(&mut new.lock());
        segments[known..].iter().find_map(carve)
    }

    /// `len` bytes of host memory: from the pool, which GPUs copy quickly, or else from the heap.
    pub fn take_host(&self, len: usize, budget: usize) -> Slot {
        self.take(None, false, len, budget).unwrap_or_else(|| Slot::heap(len))
    }
}

fn allocate(device: Option<&'static Device>, for_peer_gpu: bool, size: usize) -> crate::Result<Allocation> {
    match device {
        Some(device) if for_peer_gpu => Ok(Allocation::grantable(device, size)?),
        Some(device) => Ok(Allocation::exportable(device, size)?),
        None => {
            SharedMemory::create(size).map(|(memory, fd)| Allocation::shared(memory.into(), Some(fd), ()))
        }
    }
}

enum Backing {
    Pool(Arc<Segment>, Range<usize>),
    Heap(#[expect(dead_code, reason = "it owns the memory")] Vec<u8>),
}

/// A bounce buffer. Dropping it gives it back.
pub(crate) struct Slot {
    pub span: Span,
    backing: Backing,
}

impl Slot {
    pub fn heap(len: usize) -> Self {
        let mut bytes = vec![0; len];
        Self { span: Span::host(bytes.as_mut_ptr() as u64, len), backing: Backing::Heap(bytes) }
    }

    /// The contents of a host slot.
    ///
    /// # Safety
    /// No copy is writing it, and `span` is as the slot was made with.
    pub unsafe fn bytes(&self) -> &[u8] {
        assert!(self.span.is_host());
        // SAFETY: the slot owns this host memory.
        unsafe { std::slice::from_raw_parts(self.span.ptr as *const u8, self.span.len) }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Backing::Pool(segment, range) = &self.backing {
            segment.free.lock().free_range(range.clone());
        }
    }
}
