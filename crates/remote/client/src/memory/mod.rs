//! What each address is. The client knows that by itself, so no question about a pointer costs a round trip.

pub mod heap;
pub mod pinned;
pub mod pool;
pub mod variables;
pub mod window;

use std::collections::BTreeMap;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::Rows;
use parking_lot::RwLock;

use crate::context::Context;
use crate::{client, handles};

#[derive(Clone, Copy)]
pub struct Allocation {
    pub start: u64,
    pub len: usize,
    pub context: &'static Context,
    pub id: u64,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// Its pool, and the size of its block.
    Pooled(u64, u64),
    Variable,
    /// With its flags.
    Pinned(u32),
    Registered(u32),
}

/// What the caller says that an address is.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    Host,
    Device,
    Either,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Device(&'static Context),
    Pinned,
    Pageable,
}

static ALLOCATIONS: RwLock<BTreeMap<u64, Allocation>> = RwLock::new(BTreeMap::new());

impl Allocation {
    pub fn new(start: u64, len: usize, context: &'static Context, kind: Kind) -> Self {
        Self { start, len, context, id: handles::fresh(), kind }
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned(_) | Kind::Registered(_))
    }

    fn holds(&self, address: u64, len: usize) -> bool {
        address
            .checked_sub(self.start)
            .is_some_and(|offset| offset.saturating_add(len as u64) <= self.len as u64)
    }

    /// Fails if it overlaps another, as only registered memory can.
    fn add(self) -> Result<u64> {
        let (mut all, end) =
            (ALLOCATIONS.write(), self.start.checked_add(self.len as u64).ok_or(Error::INVALID_VALUE)?);
        let overlaps =
            all.range(..end).next_back().is_some_and(|(start, other)| start + other.len as u64 > self.start);
        ensure(!overlaps, Error::HOST_MEMORY_ALREADY_REGISTERED)?;
        all.insert(self.start, self);
        Ok(self.start)
    }
}

fn listed(address: u64) -> Option<Allocation> {
    ALLOCATIONS
        .read()
        .range(..=address)
        .next_back()
        .map(|(_, found)| *found)
        .filter(|found| found.holds(address, 1))
}

/// The allocation that starts exactly here.
fn starting_at(address: u64) -> Option<Allocation> {
    ALLOCATIONS.read().get(&address).copied()
}

/// Fails if another thread has taken it first.
fn take(allocation: &Allocation) -> Result {
    let mut all = ALLOCATIONS.write();
    ensure(
        all.get(&allocation.start).is_some_and(|listed| listed.id == allocation.id),
        Error::INVALID_VALUE,
    )?;
    all.remove(&allocation.start);
    Ok(())
}

/// The allocation or variable around an address.
pub fn find(address: u64, claim: Claim) -> Result<Option<Allocation>> {
    client::get()?;
    match listed(address) {
        Some(found) if !found.is_on_host() => Ok(Some(found)),
        on_host => Ok(variables::find(address, claim)?.or(on_host)),
    }
}

pub fn is_pinned(address: u64) -> bool {
    !window::MAY_HOLD.contains(&address) && listed(address).is_some_and(|found| found.is_on_host())
}

/// Where rows are. On a GPU they must lie within one allocation.
pub fn locate(rows: Rows, claim: Claim) -> Result<Place> {
    ensure(
        rows.address != 0 && rows.address.checked_add(rows.extent() as u64).is_some(),
        Error::INVALID_VALUE,
    )?;
    match find(rows.address, claim)? {
        Some(found) if found.holds(rows.address, rows.extent()) => {
            Ok(if found.is_on_host() { Place::Pinned } else { Place::Device(found.context) })
        }
        Some(Allocation { kind: Kind::Registered(_), .. }) | None if claim != Claim::Device => {
            let is_freed = client::get()?.devices.iter().any(|device| device.window.contains(rows.address));
            ensure(!is_freed, Error::INVALID_VALUE).map(|()| Place::Pageable)
        }
        _ => Err(Error::INVALID_VALUE),
    }
}

/// For a context that has ended, and whose GPU memory the session has freed.
pub fn forget(context: &'static Context) {
    let mut all = ALLOCATIONS.write();
    let lost: Vec<_> = all.values().filter(|found| found.context == context).copied().collect();
    lost.iter().for_each(|allocation| _ = all.remove(&allocation.start));
    drop(all);
    lost.iter().for_each(pinned::unmap);
    pool::forget(context, &lost);
    std::mem::take(&mut *context.heap.lock()).abandon(context);
}
