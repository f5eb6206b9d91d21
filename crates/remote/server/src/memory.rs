//! The client's GPU memory. The client chooses its addresses, within a range that none of its other servers has.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::wire::{GRANULE, Rows, put};
use parking_lot::{Mutex, RwLock};

use crate::arguments::{On, Via};
use crate::contexts::Context;
use crate::peers::Peers;
use crate::session::Call;

/// `CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED`.
const EXPORTS_DESCRIPTORS: u32 = 103;

#[derive(Clone)]
pub struct Range {
    pub len: u64,
    pub context: Arc<Context>,
    /// That of a module's variable, whose address the driver chose.
    pub module: Option<u64>,
}

#[derive(Default)]
pub struct Memory {
    window: OnceLock<std::ops::Range<u64>>,
    ranges: RwLock<BTreeMap<u64, Range>>,
    /// Held while memory is mapped, which may take long. Copies need only `ranges`.
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    mapped: u64,
    /// Pairs of an owner and a GPU whose kernels may use its memory.
    grants: BTreeSet<(i32, i32)>,
}

fn set_access(address: u64, len: u64, ordinal: i32, allowed: bool) -> Result {
    // `CUmemAccessDesc`: a device, and reading and writing or nothing.
    let description = [1, ordinal, if allowed { 3 } else { 0 }];
    call!(cuMemSetAccess(address, len, description.as_ptr(), 1usize))
}

impl Memory {
    /// The start and the record of the one range that holds all of `rows`.
    pub fn find(&self, rows: Rows) -> Result<(u64, Range)> {
        let ranges = self.ranges.read();
        let (&start, range) = ranges.range(..=rows.address).next_back().ok_or(Error::INVALID_VALUE)?;
        let fits = (rows.address - start).saturating_add(rows.extent() as u64) <= range.len;
        ensure(fits, Error::INVALID_VALUE).map(|()| (start, range.clone()))
    }

    pub fn owner(&self, rows: Rows) -> Result<Arc<Context>> {
        self.find(rows).map(|(_, range)| range.context)
    }

    pub fn add_variable(&self, address: u64, range: Range) {
        self.ranges.write().insert(address, range);
    }

    pub fn release(&self, peers: &Peers, chosen: impl Fn(&Range) -> bool) {
        let starts: Vec<_> =
            self.ranges.read().iter().filter(|(_, range)| chosen(range)).map(|(at, _)| *at).collect();
        // After a fault the driver refuses, and the memory goes with the session.
        starts.into_iter().for_each(|address| _ = self.release_at(peers, address));
    }

    fn release_at(&self, peers: &Peers, address: u64) -> Result {
        let range = self.ranges.write().remove(&address).ok_or(Error::INVALID_VALUE)?;
        peers.withdraw(address, range.len);
        if range.module.is_none() {
            let mut accounts = self.accounts.lock();
            call!(cuMemUnmap(address, range.len))?;
            accounts.mapped -= range.len;
        }
        Ok(())
    }
}

pub fn reserve(call: &mut Call, (): Via, address: u64, len: u64) -> Result {
    let end = address.checked_add(len).ok_or(Error::INVALID_VALUE)?;
    // The address is only a hint.
    let granted = get!(cuMemAddressReserve(len, 0usize, address, 0u64) as u64)?;
    if !(granted == address || cfg!(fuzzing)) || call.session.memory.window.set(address..end).is_err() {
        return call!(cuMemAddressFree(granted, len)).and(Err(Error::ALREADY_MAPPED));
    }
    Ok(())
}

pub fn map(call: &mut Call, (): On, address: u64, len: u64) -> Result {
    let (memory, context) = (&call.session.memory, call.context()?.clone());
    let (ordinal, mut accounts) = (context.ordinal, memory.accounts.lock());
    let window =
        memory.window.get().filter(|window| window.contains(&address) && len <= window.end - address);
    ensure(window.is_some() && len > 0 && (address | len).is_multiple_of(GRANULE), Error::INVALID_VALUE)?;
    let before =
        memory.ranges.read().range(..address + len).next_back().map(|(start, range)| start + range.len);
    ensure(before.is_none_or(|end| end <= address), Error::ALREADY_MAPPED)?;
    ensure(call.session.quota.is_none_or(|quota| len <= quota - accounts.mapped), Error::OUT_OF_MEMORY)?;

    // `CUmemAllocationProp`: resident on this GPU, and open to another session of this host.
    let by_descriptor = get!(cuDeviceGetAttribute(EXPORTS_DESCRIPTORS, ordinal) as i32)?;
    let properties = [1, by_descriptor, 1, ordinal, 0, 0, 0, 0];
    let physical = get!(cuMemCreate(len, properties.as_ptr(), 0u64) as u64)?;
    // The mapping keeps the memory.
    call!(cuMemMap(address, len, 0usize, physical, 0u64)).and(call!(cuMemRelease(physical)))?;
    let visitors = accounts.grants.iter().filter(|grant| grant.0 == ordinal).map(|grant| grant.1);
    if let Err(error) = visitors.chain([ordinal]).try_for_each(|gpu| set_access(address, len, gpu, true)) {
        return call!(cuMemUnmap(address, len)).and(Err(error));
    }
    accounts.mapped += len;
    memory.ranges.write().insert(address, Range { len, context, module: None });
    Ok(())
}

pub fn unmap(call: &mut Call, (): Via, address: u64) -> Result {
    call.session.memory.release_at(&call.session.peers, address)
}

/// Replies with the free and the total bytes.
pub fn memory_info(call: &mut Call, (): On) -> Result {
    let [mut free, mut total] = [0u64; 2];
    call!(cuMemGetInfo_v2(&raw mut free, &raw mut total))?;
    let left = call.session.quota.map(|quota| quota - call.session.memory.accounts.lock().mapped);
    put(call.reply, [free.min(left.unwrap_or(free)), total]);
    Ok(())
}

pub fn grant(call: &mut Call, (): Via, owner: u32, visitor: u32, allowed: u32) -> Result {
    let (memory, pair) =
        (&call.session.memory, (call.session.ordinal(owner)?, call.session.ordinal(visitor)?));
    ensure(get!(cuDeviceCanAccessPeer(pair.1, pair.0) as i32)? != 0, Error::PEER_ACCESS_UNSUPPORTED)?;
    let mut accounts = memory.accounts.lock();
    let ranges = memory.ranges.read().clone();
    for (address, range) in
        ranges.iter().filter(|(_, range)| range.module.is_none() && range.context.ordinal == pair.0)
    {
        set_access(*address, range.len, pair.1, allowed != 0)?;
    }
    _ = if allowed == 0 { accounts.grants.remove(&pair) } else { accounts.grants.insert(pair) };
    Ok(())
}
