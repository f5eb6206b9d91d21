//! The allocations that have been exported to one connection's peer.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock, Weak};

use hashbrown::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{MAX_DESCRIPTORS, MAX_EXPORTS, PASSING_NAME, method};
use crate::cuda::driver::Opaque;
use crate::cuda::pointer::{self, Chunk, Class};
use crate::cuda::{Device, pool, sharing};
use crate::memory::{Allocation, Span};
use crate::{descriptors, process};

/// Marks the ids of runs of several VMM chunks, which no buffer id of the driver's reaches.
const COMPOSITE_ID: u64 = 1 << 63;

/// Memory as the wire names it. Export 0 is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub export: u64,
    pub offset: u64,
}

impl Place {
    /// Stands for all of a process's memory, as cross-memory attach reaches it. The offset is an address there.
    pub const PROCESS: u64 = u64::MAX;
}

/// What a peer needs to map an allocation.
pub(crate) struct Announcement {
    pub id: u64,
    pub size: u64,
    pub method: u8,
    /// Names the pool that the descriptor opens.
    pub pool: u64,
    /// The driver's handle, which for a pool allocation is followed by its address. Or else the sizes of the VMM chunks.
    pub handle: Vec<u8>,
    pub fds: Vec<OwnedFd>,
}

/// An allocation, or the run of VMM chunks under a buffer.
pub(crate) struct Export {
    id: u64,
    chunks: SmallVec<[Chunk; 1]>,
    class: Class,
    device: Option<&'static Device>,
    /// Ours is kept until the peer lets go. Nobody tells us when a user's is freed, so its ids are checked again.
    own: Option<Arc<Allocation>>,
    /// The latest transfer from it in stream order. The driver forgets memory as soon as its free is queued.
    user: Option<Weak<dyn Send + Sync>>,
}

impl Export {
    fn of(span: &Span) -> Option<Self> {
        let (class, device, own) =
            (span.class, span.device, span.allocation.as_ref().map(|own| own.whole().clone()));
        let chunks = match (&own, class) {
            (_, Class::Managed | Class::Pinned) => return None,
            (_, Class::Pool { exportable: false, .. } | Class::Vmm { exportable: false }) => return None,
            (Some(own), Class::Pageable | Class::Legacy | Class::Pool { .. }) => {
                SmallVec::from_buf([Chunk { base: own.ptr, size: own.size, buffer_id: own.id }])
            }
            _ => Chunk::covering(device?, span.ptr, span.extent()).ok()?,
        };
        let id = match &chunks[..] {
            [only] => only.buffer_id,
            many => COMPOSITE_ID | BuildHasherDefault::<DefaultHasher>::default().hash_one(many),
        };
        let is_too_large =
            matches!(class, Class::Pool { .. }) && chunks[0].size > sharing::LARGEST_POOL_IMPORT;
        (id != 0 && chunks.len() <= MAX_DESCRIPTORS && !is_too_large).then_some(Self {
            id,
            chunks,
            class,
            device,
            own,
            user: None,
        })
    }

    fn base(&self) -> u64 {
        self.chunks[0].base
    }

    fn end(&self) -> u64 {
        self.chunks[self.chunks.len() - 1].end()
    }

    fn overlaps(&self, span: &Span) -> bool {
        self.base() < span.ptr + span.extent() as u64 && span.ptr < self.end()
    }

    fn is_stale(&self) -> bool {
        match &self.own {
            Some(own) => own.is_retired(),
            None => self.chunks.iter().any(|chunk| pointer::buffer_id(chunk.base) != chunk.buffer_id),
        }
    }

    /// Whether it was freed, and no transfer in stream order still uses it.
    fn is_over(&self) -> bool {
        self.user.as_ref().is_none_or(|user| user.strong_count() == 0) && self.is_stale()
    }

    /// The descriptors are made anew each time: one that we kept would keep the user's freed memory alive.
    ///
    /// # Safety
    /// The memory is still allocated.
    unsafe fn announcement(&self) -> crate::Result<Option<Announcement>> {
        if method::of(self.class) != method::LEGACY || self.device.is_none() {
            descriptors::check(self.chunks.len(), "export memory")?;
        }
        let (id, size, base) = (self.id, self.end() - self.base(), self.base());
        let announce = |method, pool, handle, fds| Announcement { id, size, method, pool, handle, fds };
        Ok(match (self.class, self.device) {
            (Class::Legacy | Class::OtherContext(_), Some(device)) => {
                Some(announce(method::LEGACY, 0, sharing::export_legacy(device, base)?.0.into(), Vec::new()))
            }
            (Class::Pool { pool, .. }, Some(device)) => {
                // SAFETY: the memory is allocated, and so its pool is alive.
                let (handle, fd) = unsafe { sharing::export_pooled(device, pool, base) }?;
                let handle = [&handle.0[..], &base.to_le_bytes()].concat();
                Some(announce(method::POOL, self.pool_name(pool), handle, vec![fd]))
            }
            (Class::Vmm { .. }, Some(device)) => {
                let sizes = self.chunks.iter().flat_map(|chunk| (chunk.size as u64).to_le_bytes()).collect();
                let fds = self.chunks.iter().map(|chunk| sharing::export_chunk(device, chunk.base));
                Some(announce(method::VMM, 0, sizes, fds.collect::<Result<_, _>>()?))
            }
            _ => {
                let fd = self.own.as_ref().and_then(|own| own.fd.as_ref()?.try_clone().ok());
                fd.map(|fd| announce(method::HOST, 0, Vec::new(), vec![fd]))
            }
        })
    }

    /// A user's pool may be destroyed and its handle given to another. While one of its allocations lives, it was not.
    fn pool_name(&self, pool: Opaque) -> u64 {
        static NAMES: LazyLock<Mutex<HashMap<Opaque, (u64, Chunk)>>> = LazyLock::new(Mutex::default);
        if let Some(name) = pool::name(pool) {
            return name;
        }
        let mut names = NAMES.lock();
        let same = |(_, witness): &&(u64, Chunk)| pointer::buffer_id(witness.base) == witness.buffer_id;
        let name =
            names.get(&pool).filter(same).map_or_else(|| PASSING_NAME | process::serial(), |&(name, _)| name);
        names.insert(pool, (name, self.chunks[0]));
        name
    }
}

#[derive(Default)]
pub(crate) struct Exports {
    exported: HashMap<u64, Export>,
    /// The addresses and ids of those that the program allocated, and so may free and allocate anew at any time.
    foreign: BTreeSet<(u64, u64)>,
    /// Withdrawn, and kept alive until the peer says that it has closed them.
    leaving: HashMap<u64, Export>,
}

impl Exports {
    /// Where `span` is, if it is ours and the peer knows of it.
    #[inline(always)]
    pub fn known(&self, span: &Span) -> Option<Place> {
        let own = span.allocation.as_ref()?;
        self.exported.contains_key(&own.id).then(|| Place { export: own.id, offset: span.ptr - own.base })
    }

    /// The same for an allocation of the program's. One call to the driver shows that it is still the same one.
    fn known_foreign(&self, span: &Span) -> Option<Place> {
        let &(base, id) = self.foreign.range(..=(span.ptr, u64::MAX)).next_back()?;
        let is_inside = span.ptr + span.extent() as u64 <= self.exported[&id].end();
        (is_inside && pointer::buffer_id(span.ptr) == id)
            .then(|| Place { export: id, offset: span.ptr - base })
    }

    /// Where `span` is, or `None` if it cannot be shared.
    ///
    /// For memory that is new to the peer, `announce` gets the ids of the freed exports that lay at its address, and
    /// its description, and says whether it could send that.
    ///
    /// # Safety
    /// The memory stays allocated during this call.
    pub unsafe fn share(
        &mut self,
        span: &Span,
        announce: impl FnOnce(Vec<u64>, Announcement) -> bool,
    ) -> Option<Place> {
        if let known @ Some(_) = self.known_foreign(span) {
            return known;
        }
        let export = Export::of(span)?;
        let place = Place { export: export.id, offset: span.ptr - export.base() };
        if self.exported.contains_key(&export.id) {
            return Some(place);
        }
        if self.exported.len() + self.leaving.len() >= MAX_EXPORTS || self.leaving.contains_key(&export.id) {
            return None;
        }
        // SAFETY: the caller vouches for the memory.
        let announcement = unsafe { export.announcement() }
            .inspect_err(|error| tracing::debug!(%error, "cannot export"))
            .ok()??;
        // One that is missed here, under another that it overlaps, is found by the periodic check.
        let below = self.foreign.range(..(export.end(), 0)).rev().map(|&(_, id)| id);
        let overlapping = below.take_while(|id| self.exported[id].end() > export.base());
        let replaced = self.withdraw(overlapping.collect(), Export::is_stale);
        announce(replaced, announcement).then(|| {
            self.foreign.extend(export.own.is_none().then(|| (export.base(), export.id)));
            self.exported.insert(export.id, export);
            place
        })
    }

    /// Keeps an export while `user` lives, though a free may be queued behind that.
    pub fn keep_for(&mut self, place: Place, user: Weak<dyn Send + Sync>) {
        if let Some(export) = self.exported.get_mut(&place.export) {
            export.user = Some(user);
        }
    }

    /// Withdraws the allocations that their owner has dropped.
    pub fn withdraw_freed(&mut self) -> Vec<u64> {
        self.withdraw(self.exported.keys().copied().collect(), Export::is_over)
    }

    /// The same for these ones.
    pub fn withdraw_retired(&mut self, ids: &[u64]) -> Vec<u64> {
        if self.is_empty() { Vec::new() } else { self.withdraw(ids.to_vec(), Export::is_over) }
    }

    /// Withdraws the allocations under `span`, freed or not.
    pub fn withdraw_under(&mut self, span: &Span) -> Vec<u64> {
        self.withdraw(self.exported.keys().copied().collect(), |export| export.overlaps(span))
    }

    /// Withdraws those of these exports that are `doomed`, and returns them.
    fn withdraw(&mut self, mut ids: Vec<u64>, doomed: impl Fn(&Export) -> bool) -> Vec<u64> {
        ids.retain(|&id| {
            let export = self.exported.get(&id).is_some_and(&doomed).then(|| self.remove(id)).flatten();
            export.map(|export| self.leaving.insert(id, export)).is_some()
        });
        ids
    }

    fn remove(&mut self, id: u64) -> Option<Export> {
        self.exported.remove(&id).inspect(|export| _ = self.foreign.remove(&(export.base(), id)))
    }

    fn all(&self) -> impl Iterator<Item = &Export> {
        self.exported.values().chain(self.leaving.values())
    }

    /// Whether the peer may have mapped some of `span`.
    pub fn covers(&self, span: &Span) -> bool {
        self.all().any(|export| export.overlaps(span))
    }

    pub fn has_gpu_memory(&self) -> bool {
        self.all().any(|export| export.device.is_some())
    }

    /// The peer has closed this export: on request, or because it could not use it and wants it announced again.
    pub fn released(&mut self, id: u64) {
        self.leaving.remove(&id);
        self.remove(id);
    }

    pub fn is_empty(&self) -> bool {
        self.exported.is_empty()
    }
}
