//! Memory that gpulane itself allocated or mapped.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::arena::Arenas;
use super::kind::MemoryKind;
use super::retired;
use super::shared::SharedMemory;
use crate::backoff::Backoff;
use crate::cuda::driver::code;
use crate::cuda::memory::{self, Release};
use crate::cuda::pointer::{self, Class};
use crate::cuda::{CudaError, Device, Stream, pool, reclaim};
use crate::{Error, Result, process};

/// Marks the ids of shared host memory, which no buffer id of the driver's reaches.
const HOST_ID: u64 = 1 << 62;
/// How long to wait for frees that wait for peers or streams.
const PATIENCE: Duration = Duration::from_secs(1);

/// Allocations that their owner has dropped and that a peer still maps.
static AWAITING_PEERS: AtomicUsize = AtomicUsize::new(0);

/// The allocations of users' buffers, by address. A view of one, in a loan or a stream group, is only a pointer.
static BY_ADDRESS: RwLock<BTreeMap<u64, Weak<Allocation>>> = RwLock::new(BTreeMap::new());

/// The memory is released when the last reference goes. Transfers and importing peers each hold one.
pub(crate) struct Allocation {
    pub ptr: u64,
    pub size: usize,
    pub class: Class,
    /// Unique in this process. The parts of an arena have the arena's.
    pub id: u64,
    /// Where the memory with that id begins.
    pub base: u64,
    arena: Option<Arc<Allocation>>,
    /// `None` for host memory.
    pub device: Option<&'static Device>,
    /// For shared host memory that we made.
    pub fd: Option<OwnedFd>,
    retired: AtomicBool,
    /// For shared host memory: whether GPUs can address it, and how to undo that.
    pinned: OnceLock<(bool, Release)>,
    next_pin: Mutex<Backoff>,
    /// For VMM memory that other GPUs of this process may be given access to: those that have been.
    guests: Option<Mutex<Vec<usize>>>,
    release: Option<Release>,
}

impl Allocation {
    /// Memory of another process, or of no interest to exporters.
    ///
    /// # Safety
    /// The `size` bytes at `ptr` are memory of this `class` and `device`, and stay valid until `release` is called.
    pub unsafe fn mapped(
        device: Option<&'static Device>,
        class: Class,
        size: usize,
        (ptr, release): (u64, Release),
    ) -> Self {
        let (fd, retired, pinned, next_pin, guests) = Default::default();
        Self {
            ptr,
            size,
            class,
            id: 0,
            base: ptr,
            arena: None,
            device,
            fd,
            retired,
            pinned,
            next_pin,
            guests,
            release: Some(release),
        }
    }

    /// Memory that this process has allocated on `device`.
    ///
    /// # Safety
    /// The pointer in `memory` leads to `size` bytes, which stay valid until its release is called.
    pub unsafe fn on_gpu(
        device: &'static Device,
        size: usize,
        memory: (u64, Release),
    ) -> Result<Self, CudaError> {
        // SAFETY: the caller vouches for the memory, and the class is corrected below.
        let mut allocation = unsafe { Self::mapped(Some(device), Class::Legacy, size, memory) };
        // A preloaded library may have turned the allocation into a managed one.
        let info = pointer::inspect(allocation.ptr)?;
        (allocation.class, allocation.id) = (info.class, info.buffer_id);
        Ok(allocation)
    }

    /// `size` bytes of an arena.
    ///
    /// # Safety
    /// They lie in the arena, and nothing else uses them until `give_back` is called.
    pub(super) unsafe fn part(arena: &Arc<Self>, offset: usize, size: usize, give_back: Release) -> Self {
        // SAFETY: the part keeps its arena.
        let mut part =
            unsafe { Self::mapped(arena.device, arena.class, size, (arena.ptr + offset as u64, give_back)) };
        (part.id, part.base, part.arena) = (arena.id, arena.ptr, Some(arena.clone()));
        part
    }

    /// What a peer has to map to reach it: its arena, or else itself.
    pub fn whole(self: &Arc<Self>) -> &Arc<Self> {
        self.arena.as_ref().unwrap_or(self)
    }

    /// GPU memory that `stream` fills with zeros.
    ///
    /// # Safety
    /// `owner` keeps `stream` alive. Pool memory is freed on that stream.
    pub unsafe fn zeroed(
        stream: Stream,
        kind: MemoryKind,
        size: usize,
        owner: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        Self::patiently(stream.device, || unsafe { Self::zeroed_now(stream, kind, size, owner) })
    }

    /// The same, with no second try if memory is short.
    ///
    /// # Safety
    /// As for [`zeroed`](Self::zeroed).
    pub(super) unsafe fn zeroed_now(
        stream: Stream,
        kind: MemoryKind,
        size: usize,
        owner: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Self> {
        let (device, reserved) = (stream.device, size.max(1));
        let memory = match kind {
            MemoryKind::Cuda if stream.is_primary() => Ok(memory::plain(device, reserved, false)?),
            // Kernels of another context do not reach the primary one's `cuMemAlloc` memory.
            MemoryKind::Cuda | MemoryKind::CudaVmm => Ok(memory::vmm_for_kernels(device, reserved)?),
            MemoryKind::CudaManaged => Ok(memory::plain(device, reserved, true)?),
            // SAFETY: the caller vouches that `owner` keeps the stream alive.
            MemoryKind::CudaAsync => Ok(unsafe { pool::allocate(stream, reserved, false, owner.clone()) }?),
            _ => Err(Error::invalid(format!("{kind} is not GPU memory; use a Vec or alloc_pinned"))),
        }?;
        // SAFETY: it was just allocated, with at least this size.
        let allocation = unsafe { Self::on_gpu(device, size, memory) }?;
        // SAFETY: the memory was just allocated, and a free waits for the stream.
        unsafe { stream.set(allocation.ptr, reserved, 0) }?;
        Ok(allocation)
    }

    /// GPU memory that peers can map, even where `cuMemAlloc` is made to give managed memory.
    pub fn exportable(device: &'static Device, size: usize) -> Result<Self, CudaError> {
        // SAFETY: the memory is allocated here, with this size.
        match unsafe { Self::on_gpu(device, size, memory::plain(device, size, false)?) }? {
            plain if plain.class == Class::Legacy => Ok(plain),
            // SAFETY: as above.
            _ => unsafe { Self::on_gpu(device, size, memory::vmm(device, size)?) },
        }
    }

    /// GPU memory that other GPUs of this process can be given access to, with no change to any context.
    pub fn grantable(device: &'static Device, size: usize) -> Result<Self, CudaError> {
        // SAFETY: the memory is allocated here, with this size.
        let mut allocation = unsafe { Self::on_gpu(device, size, memory::vmm(device, size)?) }?;
        allocation.guests = Some(Mutex::default());
        Ok(allocation)
    }

    /// Gives `device` access on first use, if the memory is [grantable](Self::grantable), and says whether it has it.
    pub fn grant(&self, device: &Device) -> bool {
        let Some(mut guests) = self.guests.as_ref().map(Mutex::lock) else { return false };
        let grant = || memory::grant(device, self.ptr, pointer::inspect(self.ptr)?.size);
        if !guests.contains(&device.ordinal) && grant().is_ok() {
            guests.push(device.ordinal);
        }
        guests.contains(&device.ordinal)
    }

    /// Lets [`find`](Self::find) find it.
    pub fn list(self: &Arc<Self>) {
        BY_ADDRESS.write().insert(self.ptr, Arc::downgrade(self));
    }

    /// The listed allocation that holds these bytes.
    #[inline]
    pub fn find(ptr: u64, len: usize) -> Option<Arc<Self>> {
        let nearest = BY_ADDRESS.read().range(..=ptr).next_back()?.1.upgrade();
        nearest.filter(|own| (ptr - own.ptr).saturating_add(len as u64) <= own.size as u64)
    }

    /// `keep` lives until the memory is unmapped.
    pub fn shared(memory: Arc<SharedMemory>, fd: Option<OwnedFd>, keep: impl Send + Sync + 'static) -> Self {
        let (ptr, size) = (memory.as_ptr() as u64, memory.size());
        // SAFETY: the release owns the mapping.
        let mut allocation = unsafe {
            Self::mapped(None, Class::Pageable, size, (ptr, Box::new(move || drop((memory, keep)))))
        };
        (allocation.id, allocation.fd) = (HOST_ID | process::serial(), fd);
        allocation
    }

    /// Calls `allocate` again while memory runs short only because some is kept for later, or because frees are waiting
    /// for peers or streams.
    pub(super) fn patiently<T>(device: &'static Device, allocate: impl Fn() -> Result<T>) -> Result<T> {
        let (deadline, mut is_last_try) = (Instant::now() + PATIENCE, false);
        loop {
            let awaiting = AWAITING_PEERS.load(Ordering::Relaxed) > 0;
            let result = allocate();
            let short =
                matches!(&result, Err(Error::Cuda(error)) if error.code() == Some(code::OUT_OF_MEMORY));
            let trimmed = || (Arenas::trim(Some(device)) > 0) | pool::trim(device) | reclaim::catch_up();
            if !short || Instant::now() > deadline {
                return result;
            }
            let _insisting = reclaim::insist();
            if trimmed() || awaiting {
                is_last_try = false;
                std::thread::sleep(Duration::from_millis(5));
            } else if std::mem::replace(&mut is_last_try, true) {
                // Until this try, another thread may just have made room.
                return result;
            }
        }
    }

    /// Frees what is kept for later buffers on the host and on `device`, and waits a while for that to be done.
    pub fn trim(device: Option<&'static Device>) {
        let (deadline, _insisting) = (Instant::now() + PATIENCE, reclaim::insist());
        Arenas::trim(None);
        if let Some(device) = device {
            Arenas::trim(Some(device));
            pool::trim(device);
        }
        while AWAITING_PEERS.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        reclaim::catch_up();
    }

    /// Pins shared host memory on first use, and says whether GPUs can address it.
    ///
    /// A user's buffer stays pageable. cudarc takes a slice for that, and would not wait for its copies.
    pub fn pin(self: &Arc<Self>, device: &'static Device) -> bool {
        if self.pinned.get().is_none() && self.arena.is_none() {
            let mut next_pin = self.next_pin.lock();
            if self.pinned.get().is_none() && next_pin.is_due() {
                let this = self.clone();
                // SAFETY: `drop` unpins the range before it unmaps it.
                let pin = move || this.pinned.set(unsafe { memory::pin(device, this.ptr, this.size) }?).ok();
                if device.unless_blocked(pin).flatten().is_none() {
                    next_pin.failed();
                }
            }
        }
        matches!(self.pinned.get(), Some((true, _)))
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }

    /// The owner is done with it: frees it now if nothing else holds it, or else once peers have let go.
    pub fn retire(this: Arc<Self>) {
        match Arc::try_unwrap(this) {
            Ok(mut allocation) => allocation.release(reclaim::run_or_defer),
            Err(shared) => shared.mark_retired(),
        }
    }

    /// Has peers close their mappings. Those of a part are its arena's, and stay.
    pub(super) fn mark_retired(&self) {
        if self.arena.is_none() && !process::is_fork() {
            AWAITING_PEERS.fetch_add(1, Ordering::Relaxed);
            self.retired.store(true, Ordering::Release);
            retired::note(self.id);
        }
    }

    fn release(&mut self, run: fn(Release)) {
        let Some(release) = self.release.take() else { return };
        if self.device.is_some() && self.id != 0 && !process::is_fork() {
            BY_ADDRESS.write().remove(&self.ptr);
        }
        match self.pinned.take() {
            _ if process::is_fork() => std::mem::forget(release),
            Some((_, unpin)) => run(Box::new(|| {
                unpin();
                release();
            })),
            // Our own stream-ordered frees, unmapping host memory and returning to an arena never wait.
            None if self.class == Class::Pageable || self.arena.is_some() => release(),
            None if self.id != 0 && matches!(self.class, Class::Pool { .. }) => release(),
            None => run(release),
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.release(reclaim::defer);
        if self.is_retired() {
            AWAITING_PEERS.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
