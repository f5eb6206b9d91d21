//! Modules' variables. The driver chooses their addresses, so one may equal an address of this process, or of a
//! variable on another server.

use std::collections::BTreeMap;

use gpulane_abi::error::Result;
use gpulane_remote_protocol::wire::GRANULE;
use parking_lot::RwLock;

use super::{Allocation, Claim, Kind, window};
use crate::context::{self, Context};
use crate::report;

struct Variables {
    /// With their modules.
    all: Vec<(u64, Allocation)>,
    /// For each granule with a variable in it, whether the process could be kept out of it.
    granules: BTreeMap<u64, bool>,
}

static VARIABLES: RwLock<Variables> = RwLock::new(Variables { all: Vec::new(), granules: BTreeMap::new() });

pub fn add(module: u64, context: &'static Context, start: u64, len: usize) {
    let mut variables = VARIABLES.write();
    for granule in start / GRANULE..start.saturating_add(len as u64).div_ceil(GRANULE) {
        variables.granules.entry(granule).or_insert_with(|| window::occupy(granule * GRANULE, GRANULE));
    }
    variables.all.push((module, Allocation::new(start, len, context, Kind::Variable)));
}

pub fn forget(module: u64) {
    VARIABLES.write().all.retain(|(owner, _)| *owner != module);
}

/// Of several, the one in the current context.
pub fn find(address: u64, claim: Claim) -> Result<Option<Allocation>> {
    let variables = VARIABLES.read();
    let Some(&is_unique) = variables.granules.get(&(address / GRANULE)) else { return Ok(None) };
    let around =
        variables.all.iter().map(|(_, variable)| *variable).filter(|variable| variable.holds(address, 1));
    match around.max_by_key(|variable| context::CURRENT.get() == Some(variable.context)) {
        Some(_) if !is_unique && claim == Claim::Host => Ok(None),
        Some(_) if !is_unique && claim == Claim::Either => Err(report::unsupported(
            "leaving open whether an address is a module's variable or the host's, when it is both,",
        )),
        found => Ok(found),
    }
}
