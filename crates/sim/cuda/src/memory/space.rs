//! The table of regions, and the translation of an address to its bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::{Mutex, RwLock};

use super::arena::Arena;
use super::{GRANULE, Kind, Mapping, Physical, Region, Rights};
use crate::context::Context;
use crate::error::{Error, Result, ensure};

/// Room for the memory of sixteen large GPUs, in a small part of a 47-bit address space.
const DEVICE_ADDRESSES: u64 = 2 << 40;
/// What `cuMemAlloc` aligns small allocations to.
const SMALL_ALIGNMENT: u64 = 512;

/// Where device addresses lie.
struct Window {
    addresses: Mapping,
    /// The bytes of `cuMemMap`'s mappings, laid out as their addresses so that neighbours stay neighbours.
    mirror: Mapping,
}

pub struct Space {
    /// The driver's own, which `arena` divides, and one for each reservation at an address of the caller's choice.
    windows: RwLock<Vec<Window>>,
    arena: Mutex<Arena>,
    /// From `cuMemAddressReserve`: start to length.
    reservations: Mutex<BTreeMap<u64, u64>>,
    regions: RwLock<BTreeMap<u64, Arc<Region>>>,
}

/// A checked range. It keeps its bytes mapped.
pub struct Span {
    pub host: u64,
    /// The region in which it starts.
    pub region: Arc<Region>,
}

impl Space {
    pub fn new() -> Result<Self> {
        let addresses = Mapping::inaccessible(DEVICE_ADDRESSES)?;
        Ok(Self {
            arena: Mutex::new(Arena::new(addresses.address(), DEVICE_ADDRESSES)),
            windows: vec![Window { addresses, mirror: Mapping::inaccessible(DEVICE_ADDRESSES)? }].into(),
            reservations: Mutex::default(),
            regions: RwLock::default(),
        })
    }

    /// Whether it is a device address, in use or not.
    pub fn is_device_address(&self, address: u64) -> bool {
        self.windows.read().iter().any(|window| window.addresses.contains(address))
    }

    /// Puts part of a file, or else blank memory, behind device addresses, and says where the CPU finds it.
    fn back(&self, start: u64, len: u64, source: Option<(&File, u64)>) -> Result<u64> {
        let windows = self.windows.read();
        let window = windows.iter().find(|window| window.addresses.contains(start));
        let Window { addresses, mirror } = window.ok_or(Error::INVALID_VALUE)?;
        let offset = start - addresses.address();
        mirror.replace(offset, len, source).map(|()| mirror.address() + offset)
    }

    /// Gives `storage` a device address.
    pub fn add_device(&self, len: u64, storage: Mapping, kind: Kind) -> Result<Arc<Region>> {
        let alignment = if len > GRANULE / 2 { GRANULE } else { SMALL_ALIGNMENT };
        let start = self.arena.lock().take(len, alignment, 0).ok_or(Error::OUT_OF_MEMORY)?;
        let region = Region::new(start, len, storage.address(), Some(storage), kind);
        self.regions.write().insert(start, region.clone());
        Ok(region)
    }

    /// Adds memory that has the same address on the CPU and the GPUs.
    pub fn add_host(&self, start: u64, len: u64, storage: Option<Mapping>, kind: Kind) -> Result {
        let mut regions = self.regions.write();
        ensure(!overlaps(&regions, start, len), Error::HOST_MEMORY_ALREADY_REGISTERED)?;
        regions.insert(start, Region::new(start, len, start, storage, kind));
        Ok(())
    }

    pub fn remove(&self, region: &Arc<Region>) {
        let mut regions = self.regions.write();
        if !regions.get(&region.start).is_some_and(|listed| Arc::ptr_eq(listed, region)) {
            return;
        }
        regions.remove(&region.start);
        if let Kind::Mapped { .. } = region.kind {
            // Blank memory, not a hole: a racing copy must not crash the process. On failure the old bytes stay.
            let _ = self.back(region.start, region.len, None);
        } else {
            self.arena.lock().give_back(region.start);
        }
    }

    pub fn remove_all_of(&self, context: &'static Context) {
        self.select(|region| region.context() == Some(context)).iter().for_each(|region| self.remove(region));
    }

    pub fn select(&self, wanted: impl Fn(&Region) -> bool) -> Vec<Arc<Region>> {
        self.regions.read().values().filter(|region| wanted(region)).cloned().collect()
    }

    pub fn find(&self, address: u64) -> Option<Arc<Region>> {
        let regions = self.regions.read();
        regions
            .range(..=address)
            .next_back()
            .map(|(_, region)| region)
            .filter(|region| address < region.end())
            .cloned()
    }

    /// As the caller sees it: memory is gone once its free is queued, though streams may still use it.
    pub fn find_unfreed(&self, address: u64) -> Option<Arc<Region>> {
        self.find(address).filter(|region| !region.freed.load(Ordering::SeqCst))
    }

    /// The region that starts exactly here.
    pub fn at(&self, address: u64) -> Result<Arc<Region>> {
        self.regions.read().get(&address).cloned().ok_or(Error::INVALID_VALUE)
    }

    /// Translates a range if all of it is `allowed`. Only `cuMemMap`'s mappings join up.
    pub fn span(&self, address: u64, len: u64, allowed: impl Fn(&Region) -> bool) -> Option<Span> {
        let end = address.checked_add(len)?;
        let region = self.find(address).filter(|region| allowed(region))?;
        let is_mapped = |region: &Region| matches!(region.kind, Kind::Mapped { .. });
        let mut reached = region.end();
        while reached < end {
            reached = self
                .find(reached)
                .filter(|next| is_mapped(&region) && is_mapped(next) && allowed(next))?
                .end();
        }
        Some(Span { host: region.host + (address - region.start), region })
    }

    pub fn reserve(&self, len: u64, alignment: u64, hint: u64) -> Result<u64> {
        // Driver 580 grants any free address.
        if let Some(addresses) = (hint > 0 && hint.is_multiple_of(alignment))
            .then(|| Mapping::inaccessible_at(hint, len).ok())
            .flatten()
        {
            self.windows.write().push(Window { addresses, mirror: Mapping::inaccessible(len)? });
            self.reservations.lock().insert(hint, len);
            return Ok(hint);
        }
        let mut arena = self.arena.lock();
        let start = arena.take(len, alignment, hint).or_else(|| arena.take(len, alignment, 0));
        drop(arena);
        let start = start.ok_or(Error::OUT_OF_MEMORY)?;
        self.reservations.lock().insert(start, len);
        Ok(start)
    }

    pub fn unreserve(&self, start: u64, len: u64) -> Result {
        let mut reservations = self.reservations.lock();
        ensure(reservations.get(&start) == Some(&len), Error::INVALID_VALUE)?;
        ensure(!overlaps(&self.regions.read(), start, len), Error::INVALID_VALUE)?;
        reservations.remove(&start);
        self.arena.lock().give_back(start);
        let mut windows = self.windows.write();
        let own = windows.iter().skip(1).position(|window| window.addresses.address() == start);
        own.into_iter().for_each(|index| drop(windows.remove(index + 1)));
        Ok(())
    }

    /// The start and length of the reservation around an address.
    pub fn reservation(&self, address: u64) -> Option<(u64, u64)> {
        let reservations = self.reservations.lock();
        let (&start, &len) = reservations.range(..=address).next_back()?;
        (address - start < len).then_some((start, len))
    }

    pub fn map(&self, start: u64, len: u64, physical: Arc<Physical>) -> Result {
        let (base, reserved) = self.reservation(start).ok_or(Error::INVALID_VALUE)?;
        let mut regions = self.regions.write();
        ensure(len <= base + reserved - start && !overlaps(&regions, start, len), Error::INVALID_VALUE)?;
        let host = self.back(start, len, Some(physical.block.storage()))?;
        let kind = Kind::Mapped { physical, rights: Rights::default() };
        regions.insert(start, Region::new(start, len, host, None, kind));
        Ok(())
    }

    /// The whole mappings that make up exactly this range.
    pub fn mappings(&self, start: u64, len: u64) -> Result<Vec<Arc<Region>>> {
        let end = start.checked_add(len).filter(|_| len > 0).ok_or(Error::INVALID_VALUE)?;
        let (mut mappings, mut reached) = (Vec::new(), start);
        while reached < end {
            let region = self.at(reached)?;
            reached = region.end();
            ensure(matches!(region.kind, Kind::Mapped { .. }) && reached <= end, Error::INVALID_VALUE)?;
            mappings.push(region);
        }
        Ok(mappings)
    }
}

fn overlaps(regions: &BTreeMap<u64, Arc<Region>>, start: u64, len: u64) -> bool {
    regions.range(..start.saturating_add(len)).next_back().is_some_and(|(_, region)| region.end() > start)
}
