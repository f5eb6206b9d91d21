//! Counts the memory of `cuMemCreate`. The driver frees it once its last handle is released and its last mapping is
//! gone, in either order, so each handle and each mapping holds a share of one [`Charge`].
//!
//! An entry is removed before the driver call that ends it, and put back if that fails. Removing it afterwards would
//! race: the driver may already have given the same handle or address to another thread.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::ledger::Charge;
use super::notices;
use crate::driver::{Error, Location, Out, Result};
use crate::settings::settings;

/// `CUmemGenericAllocationHandle`.
pub(crate) type Handle = u64;

/// The start of `CUmemAllocationProp` and of `CUmemPoolProps`.
#[repr(C)]
pub(crate) struct Properties {
    _kind: c_int,
    _handle_types: c_uint,
    pub location: Location,
}

/// The handles and mappings of GPU memory that this process created. Imported memory counts against its creator's
/// limit.
struct Table {
    /// One share for each release that is still to come.
    handles: BTreeMap<Handle, Vec<Arc<Charge>>>,
    /// By address, with the length.
    mappings: BTreeMap<u64, (usize, Arc<Charge>)>,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: Mutex<Table> = Mutex::new(Table { handles: BTreeMap::new(), mappings: BTreeMap::new() });
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Table {
    fn add_handle(&mut self, handle: Handle, charge: Arc<Charge>) {
        self.handles.entry(handle).or_default().push(charge);
    }

    fn take_handle(&mut self, handle: Handle) -> Option<Arc<Charge>> {
        let shares = self.handles.get_mut(&handle)?;
        let share = shares.pop();
        if shares.is_empty() {
            self.handles.remove(&handle);
        }
        share
    }
}

/// Makes a call that gives a handle, and records the handle as a holder of `charge`.
fn hand_out(out: Out<Handle>, charge: Arc<Charge>, real: impl FnOnce(Out<Handle>) -> Result) -> Result {
    let (out, mut handle) = (out.ok_or(Error::INVALID_VALUE)?, MaybeUninit::new(0));
    real(Some(&mut handle))?;
    // SAFETY: it was initialised above.
    table().add_handle(*out.write(unsafe { handle.assume_init() }), charge);
    Ok(())
}

pub(crate) fn create(
    out: Out<Handle>,
    bytes: usize,
    properties: Option<&Properties>,
    real: impl FnOnce(Out<Handle>) -> Result,
) -> Result {
    let Some(location) = properties.map(|properties| &properties.location).filter(|at| !at.is_host()) else {
        return real(out);
    };
    notices::physical_memory(location.id);
    if settings().memory_limit.is_none() {
        return real(out);
    }
    hand_out(out, Arc::new(Charge::new(bytes)?), real)
}

pub(crate) fn retain(out: Out<Handle>, address: u64, real: impl FnOnce(Out<Handle>) -> Result) -> Result {
    let below =
        table().mappings.range(..=address).next_back().map(|(start, mapping)| (*start, mapping.clone()));
    match below {
        Some((start, (bytes, charge))) if address - start < bytes as u64 => hand_out(out, charge, real),
        _ => real(out),
    }
}

pub(crate) fn release(handle: Handle, real: impl FnOnce() -> Result) -> Result {
    let share = table().take_handle(handle);
    real().inspect_err(|_| share.into_iter().for_each(|share| table().add_handle(handle, share)))
}

pub(crate) fn map(address: u64, bytes: usize, handle: Handle, real: impl FnOnce() -> Result) -> Result {
    let share = table().handles.get(&handle).and_then(|shares| shares.last().cloned());
    real().map(|()| table().mappings.extend(share.map(|share| (address, (bytes, share)))))
}

/// One call may end several neighbouring mappings.
pub(crate) fn unmap(address: u64, bytes: usize, real: impl FnOnce() -> Result) -> Result {
    let ended: Vec<_> = {
        let mappings = &mut table().mappings;
        let starts: Vec<_> =
            mappings.range(address..address.saturating_add(bytes as u64)).map(|(start, _)| *start).collect();
        starts.iter().filter_map(|start| mappings.remove_entry(start)).collect()
    };
    real().inspect_err(|_| table().mappings.extend(ended))
}
