//! Renumbers GPUs by listing them in `CUDA_VISIBLE_DEVICES`.

use std::env;

use crate::Variables;
use crate::spec::{APPLIED_VARIABLE, DEVICES_VARIABLE, Identity};

pub(crate) const VISIBLE_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
pub(crate) const ORDER_VARIABLE: &str = "CUDA_DEVICE_ORDER";
pub(crate) const BY_BUS_ID: &str = "PCI_BUS_ID";

/// Where a map may stand, in order of precedence. The second is libfairydust's.
const MAP_VARIABLES: [&str; 2] = [DEVICES_VARIABLE, "FDUST_ALLOCATE"];
/// `UUID=NUMBER,…`: each GPU's number before the first renumbering.
const REAL_VARIABLE: &str = "GPULANE_REAL_NUMBERS";

/// A GPU that CUDA can show.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    /// CUDA's number for it, before this renumbering. Those that MIG keeps off CUDA's list follow the others.
    pub ordinal: usize,
    /// As CUDA gives it.
    pub name: String,
    /// What a map can call it.
    pub identity: Identity,
}

impl Gpu {
    /// Whether it is a MIG slice. Only its name tells, short of asking NVML.
    pub fn is_slice(&self) -> bool {
        self.name.contains(" MIG ")
    }

    /// Its UUID as `CUDA_VISIBLE_DEVICES` wants it.
    pub fn uuid(&self) -> String {
        let kind = if self.is_slice() { "MIG" } else { "GPU" };
        let hex = hex(&self.identity.uuid);
        [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }
}

fn hex(uuid: &[u8; 16]) -> String {
    format!("{:032x}", u128::from_be_bytes(*uuid))
}

fn stated_map() -> Option<(&'static str, String)> {
    let read = |variable| Some((variable, env::var_os(variable)?.to_string_lossy().into_owned()));
    MAP_VARIABLES.into_iter().filter_map(read).find(|(_, map)| !map.trim().is_empty())
}

/// The variable that asks for a map, and its text, unless an ancestor has applied that map. The map
/// leaves the environment, so that nothing else in this process or its children applies it again.
///
/// # Safety
/// As for [`env::set_var`].
pub unsafe fn take_map() -> Option<(&'static str, String)> {
    let (variable, map) = stated_map()?;
    let is_new = env::var(APPLIED_VARIABLE).as_ref() != Ok(&map);
    // SAFETY: the caller's promise.
    unsafe {
        env::set_var(APPLIED_VARIABLE, &map);
        MAP_VARIABLES.into_iter().for_each(|variable| env::remove_var(variable));
    }
    is_new.then_some((variable, map))
}

/// The number that a GPU had before any renumbering, if there was one.
pub fn real_number(uuid: &[u8; 16]) -> Option<usize> {
    let (numbers, key) = (env::var(REAL_VARIABLE).ok()?, hex(uuid) + "=");
    numbers.split(',').find_map(|entry| entry.strip_prefix(&key)?.parse().ok())
}

/// The variables that show just `chosen`. `by_bus_id` is what CUDA lists in that order when nothing is hidden.
///
/// Programs such as vLLM read each entry as a number, and take it for NVML's. NVML counts by bus id, so CUDA is told to
/// do the same. The two agree only up to the first MIG slice, as NVML counts no slices; beyond it, UUIDs are written.
pub(crate) fn renumber(chosen: &[Gpu], by_bus_id: &[Gpu]) -> Variables {
    let number = |gpu: &Gpu| {
        let mut whole = by_bus_id.iter().take_while(|other| !other.is_slice());
        Some(whole.position(|other| other.identity.uuid == gpu.identity.uuid)?.to_string())
    };
    let real = |gpu: &Gpu| {
        format!("{}={}", hex(&gpu.identity.uuid), real_number(&gpu.identity.uuid).unwrap_or(gpu.ordinal))
    };
    let list = |item: fn(&Gpu) -> String| chosen.iter().map(item).collect::<Vec<_>>().join(",");
    let mut variables = match chosen.iter().map(number).collect::<Option<Vec<_>>>() {
        Some(numbers) => vec![(ORDER_VARIABLE, BY_BUS_ID.into()), (VISIBLE_VARIABLE, numbers.join(","))],
        None => vec![(VISIBLE_VARIABLE, list(Gpu::uuid))],
    };
    variables.push((REAL_VARIABLE, list(real)));
    variables
}
