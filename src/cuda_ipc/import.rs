//! Mapping the allocations that a peer has exported.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock, Weak};

use hashbrown::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::import_cache::{CACHE, Key, Mapping, Pin, Receipt, touch};
use super::{Announcement, MAX_EXPORTS, PASSING_NAME, Place, method};
use crate::backoff::Backoff;
use crate::cuda::driver::IpcHandle;
use crate::cuda::memory::{Physical, Release, map_chunks};
use crate::cuda::pointer::{Chunk, Class};
use crate::cuda::sharing::{self, ImportedPool};
use crate::cuda::{Device, reclaim};
use crate::memory::{Allocation, SharedMemory, Span};
use crate::{Error, Result, descriptors};

/// More than any GPU holds, and small enough that sums of sizes cannot overflow.
const MAX_ALLOCATION: u64 = 1 << 44;

/// A peer's pool: its descriptor until the first use, and then the driver's handle.
enum RemotePool {
    Announced(OwnedFd),
    Imported(Arc<ImportedPool>),
}

/// By the peer's process and its name for the pool.
type Pools = HashMap<(u64, u64), Weak<Mutex<RemotePool>>>;
static POOLS: LazyLock<Mutex<Pools>> = LazyLock::new(Mutex::default);

/// No descriptor is kept for an allocation, or a few thousand would leave the program none.
enum Opener {
    Legacy(IpcHandle),
    /// With the allocation's addresses in the peer.
    Pool(IpcHandle, Range<u64>, Arc<Mutex<RemotePool>>),
    Vmm(Arc<[Physical]>),
    Host(Arc<SharedMemory>),
}

/// A GPU that has used an allocation, or the host.
struct Use {
    user: Option<usize>,
    allocation: Weak<Allocation>,
    receipt: Receipt,
    last_use: Arc<AtomicU64>,
}

struct Remote {
    size: u64,
    method: u8,
    /// An error if the descriptors were lost or refused. The peer then has to announce the allocation again.
    opener: Result<Opener>,
    uses: SmallVec<[Use; 1]>,
    /// The last failure to map it, for which GPU, and when to try again.
    failure: Option<(Option<usize>, Error, Backoff)>,
}

/// The allocations that one connection's peer has exported. They are mapped on first use.
pub(crate) struct Imports {
    process: u64,
    capacity: usize,
    remotes: HashMap<u64, Remote>,
    closing: Vec<(u64, SmallVec<[Receipt; 1]>)>,
    /// When to ask for an unusable allocation to be announced again.
    next_renewal: Backoff,
    /// Every mapping holds it, so it is dropped once the connection has ended and all are closed.
    presence: Option<Arc<dyn Send + Sync>>,
    /// How many mappings it has opened, and how many others were evicted for them.
    counts: (u64, u64),
}

impl Imports {
    pub fn new(process: u64, capacity: usize, presence: Option<Arc<dyn Send + Sync>>) -> Self {
        let (remotes, closing, next_renewal, counts) = Default::default();
        Self { process, capacity, remotes, closing, next_renewal, presence, counts }
    }

    pub fn opened_and_evicted(&self) -> (u64, u64) {
        self.counts
    }

    pub fn pin(&self, place: Place) -> Pin {
        Pin::new(self.process, place.export)
    }

    /// Fails with the rule that the peer broke.
    pub fn learn(&mut self, announcement: Announcement) -> Result<(), &'static str> {
        let Announcement { id, size, method, pool, handle, mut fds } = announcement;
        if self.remotes.len() + self.closing.len() >= MAX_EXPORTS || self.remotes.contains_key(&id) {
            return Err("too many or repeated exports");
        }
        let ipc_handle =
            |bytes: &[u8]| bytes.try_into().map(IpcHandle).map_err(|_| "an IPC handle of the wrong size");
        let lost = || Error::invalid("its descriptors did not arrive; check `ulimit -n`");
        let opener = match method {
            _ if size > MAX_ALLOCATION => return Err("an export larger than any GPU"),
            method::LEGACY => Ok(Opener::Legacy(ipc_handle(&handle)?)),
            method::POOL if size > sharing::LARGEST_POOL_IMPORT as u64 => {
                return Err("a pool allocation that the driver cannot import");
            }
            method::POOL => {
                let (handle, base) = handle.split_last_chunk().unwrap_or((&[], &[0; 8]));
                let (handle, base) = (ipc_handle(handle)?, u64::from_le_bytes(*base));
                fds.pop()
                    .ok_or_else(lost)
                    .and_then(|fd| self.pool(pool, fd))
                    .map(|pool| Opener::Pool(handle, base..base.saturating_add(size), pool))
            }
            method::VMM => {
                let sizes =
                    handle.as_chunks().0.iter().map(|&size| u64::from_le_bytes(size).min(MAX_ALLOCATION));
                if sizes.clone().sum::<u64>() != size {
                    return Err("chunks that do not add up to their export");
                }
                let import = |(fd, size)| Ok(sharing::import_chunk(fd, size as usize)?);
                match sizes.len() == fds.len() {
                    true => fds.iter().zip(sizes).map(import).collect::<Result<_>>().map(Opener::Vmm),
                    false => Err(lost()),
                }
            }
            method::HOST => {
                let map = |fd| SharedMemory::open(&fd, size as usize);
                fds.pop().ok_or_else(lost).and_then(map).map(|memory| Opener::Host(memory.into()))
            }
            _ => return Err("an unknown kind of export"),
        };
        self.remotes.insert(id, Remote { size, method, opener, uses: SmallVec::new(), failure: None });
        Ok(())
    }

    /// One descriptor serves all of a pool's allocations.
    fn pool(&self, name: u64, fd: OwnedFd) -> Result<Arc<Mutex<RemotePool>>> {
        let mut pools = POOLS.lock();
        pools.retain(|_, pool| pool.strong_count() > 0);
        if let Some(known) = pools.get(&(self.process, name)).and_then(Weak::upgrade) {
            return Ok(known);
        }
        descriptors::check(1, "import a peer's memory pool")?;
        let pool = Arc::new(Mutex::new(RemotePool::Announced(fd)));
        pools.insert((self.process, name), Arc::downgrade(&pool));
        Ok(pool)
    }

    /// How the memory at `place` was exported, unless it has been withdrawn.
    pub fn method(&self, place: Place) -> Option<u8> {
        self.remotes.get(&place.export).map(|remote| remote.method)
    }

    /// `len` bytes at `place`, as `device` addresses them, or as the CPU does if the export is host memory.
    #[inline(always)]
    pub fn open(&mut self, place: Place, len: usize, device: Option<&'static Device>) -> Result<Span> {
        let remote = self
            .remotes
            .get_mut(&place.export)
            .ok_or_else(|| Error::invalid("the peer has withdrawn the memory"))?;
        let device = device.filter(|_| remote.method != method::HOST);
        let ordinal = device.map(|device| device.ordinal);
        let upgrade = |known: &Use| {
            touch(&known.last_use);
            known.allocation.upgrade()
        };
        let allocation = match remote.uses.iter().find(|known| known.user == ordinal).and_then(upgrade) {
            Some(allocation) => allocation,
            None => self.map(place.export, device)?,
        };
        if place.offset.checked_add(len as u64).is_none_or(|end| end > allocation.size as u64) {
            return Err(Error::invalid("the peer named bytes outside its export"));
        }
        Ok(Span::within(allocation, place.offset, len))
    }

    /// The address of `len` bytes of GPU memory at `place` and their mapping, if `device` has them mapped.
    ///
    /// If `spare` is that mapping, it is taken, which saves two atomic instructions.
    #[inline(always)]
    pub fn reopen(
        &self,
        place: Place,
        len: usize,
        device: &Device,
        spare: Option<&mut Option<Arc<Allocation>>>,
    ) -> Option<(u64, Arc<Allocation>)> {
        let known =
            self.remotes.get(&place.export)?.uses.iter().find(|known| known.user == Some(device.ordinal))?;
        let fits = |mapping: &Allocation| {
            place.offset.checked_add(len as u64).is_some_and(|end| end <= mapping.size as u64)
        };
        let is_it =
            |spare: &mut Arc<Allocation>| Arc::as_ptr(spare) == known.allocation.as_ptr() && fits(spare);
        let mapping = match spare.and_then(|spare| spare.take_if(is_it)) {
            Some(mapping) => mapping,
            None => known.allocation.upgrade().filter(|mapping| fits(mapping))?,
        };
        touch(&known.last_use);
        Some((mapping.ptr + place.offset, mapping))
    }

    #[cold]
    fn map(&mut self, id: u64, device: Option<&'static Device>) -> Result<Arc<Allocation>> {
        let remote = self.remotes.get_mut(&id).expect("the caller has found it");
        let key = (self.process, id, device.map(|device| device.ordinal));
        let mapped = remote.map(key, device, self.capacity, &self.presence, &mut self.counts);
        match remote.opener {
            Ok(_) => self.next_renewal = if mapped.is_ok() { Backoff::default() } else { self.next_renewal },
            Err(_) if self.next_renewal.is_due() => {
                self.next_renewal.failed();
                self.close(id);
            }
            Err(_) => {}
        }
        mapped
    }

    /// Starts to close an export that the peer has withdrawn.
    pub fn close(&mut self, id: u64) {
        if let Some(remote) = self.remotes.remove(&id) {
            let mut cache = CACHE.lock();
            let forget = |Use { user, receipt, .. }| {
                cache.remove((self.process, id, user));
                receipt
            };
            self.closing.push((id, remote.uses.into_iter().map(forget).collect()));
        }
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    /// The withdrawn exports that are now closed.
    pub fn take_closed(&mut self) -> Vec<u64> {
        let closed =
            self.closing.extract_if(.., |(_, receipts)| receipts.iter().all(|open| open.strong_count() == 0));
        closed.map(|(id, _)| id).collect()
    }

    /// Closes everything, without telling the peer.
    pub fn clear(&mut self) {
        let ids: Vec<u64> = self.remotes.keys().copied().collect();
        ids.into_iter().for_each(|id| self.close(id));
        self.closing.clear();
        self.presence = None;
    }
}

impl Remote {
    fn map(
        &mut self,
        key: Key,
        device: Option<&'static Device>,
        capacity: usize,
        presence: &Option<Arc<dyn Send + Sync>>,
        (opened, evicted): &mut (u64, u64),
    ) -> Result<Arc<Allocation>> {
        let opener = self.opener.as_ref().map_err(Clone::clone)?;
        let mut backoff = Backoff::default();
        if let Some((_, error, earlier)) = self.failure.as_mut().filter(|(user, ..)| *user == key.2) {
            if !earlier.is_due() {
                return Err(error.clone());
            }
            backoff = *earlier;
        }
        let mut cache = CACHE.lock();
        let mapping = match cache.get(&key) {
            Some(mapping) => mapping.clone(),
            None => {
                // Those were freed, but may have come over another connection, whose `Release` has yet to be sent.
                let freed = opener.in_the_way();
                if !freed.is_empty() {
                    freed.into_iter().for_each(|id| cache.remove((key.0, id, key.2)));
                    reclaim::catch_up();
                }
                // The driver refuses an address at which a mapping of freed memory is still waiting to be closed.
                let open = || opener.open(key.1, self.size as usize, device, presence.clone());
                let mapping = open().or_else(|error| if reclaim::catch_up() { open() } else { Err(error) });
                let mapping = mapping.inspect_err(|error| {
                    backoff.failed();
                    self.failure = Some((key.2, error.clone(), backoff));
                })?;
                tracing::debug!(export = key.1, size = self.size, "mapped a peer's allocation");
                *opened += 1;
                *evicted += cache.insert(key, mapping.clone(), capacity);
                mapping
            }
        };
        let Mapping { allocation, receipt, last_use } = mapping;
        touch(&last_use);
        self.uses.retain(|known| known.user != key.2);
        self.uses.push(Use { user: key.2, allocation: Arc::downgrade(&allocation), receipt, last_use });
        Ok(allocation)
    }
}

impl Opener {
    /// See [`ImportedPool::in_the_way`]. It includes what may be the same pool under an earlier name.
    fn in_the_way(&self) -> Vec<u64> {
        let Self::Pool(_, theirs, ours) = self else { return Vec::new() };
        let all = Vec::from_iter(POOLS.lock().iter().filter_map(|(&key, pool)| Some((key, pool.upgrade()?))));
        let Some(&((process, name), _)) = all.iter().find(|(_, pool)| Arc::ptr_eq(pool, ours)) else {
            return Vec::new();
        };
        let may_be_ours = |(owner, other): (u64, u64)| {
            owner == process && (other == name || other & name & PASSING_NAME != 0)
        };
        let imports = |(key, pool): &((u64, u64), Arc<Mutex<RemotePool>>)| match &*pool.lock() {
            RemotePool::Imported(pool) => pool.in_the_way(theirs, key.1 == name),
            RemotePool::Announced(_) => Vec::new(),
        };
        all.iter().filter(|(key, _)| may_be_ours(*key)).flat_map(imports).collect()
    }

    fn open(
        &self,
        id: u64,
        size: usize,
        device: Option<&'static Device>,
        presence: Option<Arc<dyn Send + Sync>>,
    ) -> Result<Mapping> {
        let open: Arc<dyn Send + Sync> = Arc::new(presence.filter(|_| device.is_some()));
        let receipt = Arc::downgrade(&open);
        let allocation = match (self, device) {
            (Self::Host(memory), _) => Allocation::shared(memory.clone(), None, open),
            (Self::Legacy(handle), Some(device)) => {
                // SAFETY: the memory is imported here.
                unsafe { checked(device, size, keeping(sharing::import_legacy(device, *handle)?, open)) }?
            }
            (Self::Pool(..), _) if !self.in_the_way().is_empty() => {
                return Err(Error::invalid("memory that the peer has freed is still mapped in its place"));
            }
            (Self::Pool(handle, theirs, remote), Some(device)) => {
                let mut pool = remote.lock();
                let imported = match &*pool {
                    RemotePool::Announced(fd) => Arc::new(ImportedPool::open(device, fd)?),
                    RemotePool::Imported(imported) => imported.clone(),
                };
                *pool = RemotePool::Imported(imported.clone());
                let memory =
                    keeping(imported.import(device, (id, theirs.clone()), handle)?, (open, remote.clone()));
                // SAFETY: the memory is imported here, and its release keeps the pool.
                unsafe { checked(device, size, memory) }?
            }
            (Self::Vmm(chunks), Some(device)) => {
                // The handles outlive every mapping, so that no thread releases one while another unmaps its memory.
                // In that race, driver 580 can free heap memory twice.
                let memory = keeping(map_chunks(device, chunks)?, (chunks.clone(), open));
                // SAFETY: `learn` has checked that the chunks add up to `size`.
                unsafe { Allocation::mapped(Some(device), Class::Legacy, size, memory) }
            }
            (_, None) => return Err(Error::invalid("GPU memory cannot be mapped for the CPU")),
        };
        Ok(Mapping { allocation: Arc::new(allocation), receipt, last_use: Arc::default() })
    }
}

/// Makes `keep` live until the memory is released.
fn keeping((ptr, release): (u64, Release), keep: impl Send + Sync + 'static) -> (u64, Release) {
    let release_then_drop = move || {
        release();
        drop(keep);
    };
    (ptr, Box::new(release_then_drop))
}

/// The size is the peer's word, and a copy past the real end would fault our whole context.
///
/// # Safety
/// The pointer in `memory` stays mapped on `device` until its release is called.
unsafe fn checked(device: &'static Device, size: usize, memory: (u64, Release)) -> Result<Allocation> {
    // SAFETY: the caller vouches for the pointer, and nothing uses `size` before it is checked below.
    let allocation = unsafe { Allocation::mapped(Some(device), Class::Legacy, size, memory) };
    if Chunk::at(device, allocation.ptr)?.end() < allocation.ptr + size as u64 {
        return Err(Error::invalid("the peer's allocation is smaller than it said"));
    }
    Ok(allocation)
}
