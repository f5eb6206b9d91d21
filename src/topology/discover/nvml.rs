//! What NVML says of the GPUs, including those that CUDA hides. Any call may be unsupported.

use std::num::NonZero;

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

use crate::topology::facts::{C2c, PcieFacts};
use crate::topology::{CpuSet, GpuUuid, Link, PciBusId};

/// Twice the 18 links of Hopper and Blackwell. A GPU refuses the numbers that it lacks.
const MAX_NVLINKS: u32 = 36;
/// Enough 64-bit words for 4,096 CPUs.
const AFFINITY_WORDS: usize = 64;

/// A physical GPU.
#[derive(Debug, Clone, Default)]
pub(super) struct Board {
    pub name: Option<String>,
    pub uuid: GpuUuid,
    pub bus_id: PciBusId,
    pub compute_capability: Option<(u32, u32)>,
    pub pcie: PcieFacts,
    pub cpus: Option<CpuSet>,
    /// The UUID and name of each MIG slice.
    pub slices: Vec<(GpuUuid, Option<String>)>,
    pub nvlink_version: Option<u8>,
    /// `None` if NVML does not answer about NVLinks.
    pub nvlinks: Option<Vec<NvLinkState>>,
    pub c2c: Option<C2c>,
    /// By position in the list of boards.
    pub relations: Vec<Relation>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Relation {
    pub peer_access: Option<bool>,
    pub pcie_class: Option<Link>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum NvLinkState {
    Down,
    Up { kind: Option<FarEnd>, bus_id: Option<PciBusId> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FarEnd {
    Gpu,
    Cpu,
    Switch,
}

/// The GPUs that this process may query, or why there is no NVML.
///
/// Pairs are many and slow to ask about, so those of two GPUs that are `known` otherwise are left out.
pub(super) fn boards(known: impl Fn(&Board) -> bool) -> Result<Vec<Board>, String> {
    let explain = |error| match error {
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".into(),
        other => other.to_string(),
    };
    // It stays loaded. Otherwise what its globals point to would be leaks, in the eyes of a program's sanitizer.
    static LIBRARY: std::sync::OnceLock<Option<libloading::Library>> = std::sync::OnceLock::new();
    // SAFETY: loading NVML runs only its initialisers.
    LIBRARY.get_or_init(|| unsafe { libloading::Library::new("libnvidia-ml.so.1") }.ok());
    let nvml = Nvml::init().map_err(explain)?;
    // A cgroup may forbid some of the devices, and one may have fallen off the bus.
    let devices =
        (0..nvml.device_count().map_err(explain)?).filter_map(|index| nvml.device_by_index(index).ok());
    let (devices, mut boards): (Vec<_>, Vec<_>) =
        devices.filter_map(|device| describe(&device).map(|board| (device, board))).unzip();
    let known: Vec<_> = boards.iter().map(known).collect();
    for (a, board) in boards.iter_mut().enumerate() {
        let relate = |b| {
            if a == b || (known[a] && known[b]) {
                Relation::default()
            } else {
                relation(&nvml, &devices[a], &devices[b])
            }
        };
        board.relations = (0..devices.len()).map(relate).collect();
    }
    Ok(boards)
}

fn describe(device: &Device) -> Option<Board> {
    let small = |value: Result<u32, NvmlError>| u8::try_from(value.ok()?).ok().filter(|&value| value > 0);
    let width = small(device.current_pcie_link_width()).or_else(|| small(device.max_pcie_link_width()));
    let (numbers, nvlinks): (Vec<_>, Vec<_>) =
        (0..MAX_NVLINKS).filter_map(|link| Some((link, nvlink(device, link)?))).unzip();
    Some(Board {
        name: device.name().ok(),
        uuid: device.uuid().ok()?.parse().ok()?,
        bus_id: device.pci_info().ok()?.bus_id.parse().ok()?,
        compute_capability: device.cuda_compute_capability().ok().map(|c| (c.major as u32, c.minor as u32)),
        pcie: PcieFacts { generation: small(device.max_pcie_link_gen()), width },
        cpus: cpus(device),
        slices: slices(device),
        nvlink_version: numbers.into_iter().find_map(|link| nvlink_version(device, link)),
        nvlinks: Some(nvlinks).filter(|links| !links.is_empty()),
        c2c: c2c(device),
        relations: Vec::new(),
    })
}

fn cpus(device: &Device) -> Option<CpuSet> {
    let words = device.cpu_affinity(AFFINITY_WORDS).ok()?;
    let cpus = (0..words.len() * 64).filter(|cpu| words[cpu / 64] >> (cpu % 64) & 1 == 1);
    Some(CpuSet::from_ranges(cpus.map(|cpu| (cpu, cpu)))).filter(|cpus| !cpus.is_empty())
}

fn slices(device: &Device) -> Vec<(GpuUuid, Option<String>)> {
    if !device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        return Vec::new();
    }
    let slice = |index| {
        let slice = device.mig_device_by_index(index).ok()?;
        Some((slice.uuid().ok()?.parse().ok()?, slice.name().ok()))
    };
    (0..device.mig_device_count().unwrap_or(0)).filter_map(slice).collect()
}

fn c2c(device: &Device) -> Option<C2c> {
    let count = field(device, field_id::NVML_FI_DEV_C2C_LINK_COUNT, 0)?.min(MAX_NVLINKS);
    let is_up = |&link: &u32| field(device, field_id::NVML_FI_DEV_C2C_LINK_GET_STATUS, link) != Some(0);
    let up: Vec<_> = (0..count).filter(is_up).collect();
    let mbps = field(device, field_id::NVML_FI_DEV_C2C_LINK_GET_MAX_BW, *up.first()?);
    Some(C2c { links: NonZero::new(up.len() as u16), mbps: mbps.and_then(NonZero::new) })
}

/// Calls NVML itself, since the wrapper's `field_values_for` cannot name a link.
fn field(device: &Device, id: u32, link: u32) -> Option<u32> {
    let call = device.nvml().lib().nvmlDeviceGetFieldValues.as_ref().ok()?;
    // SAFETY: zeros are a valid `nvmlFieldValue_t`. The handle is valid while `device` is, and NVML fills one value.
    // These fields are unsigned, and on a little-endian CPU their low 32 bits come first.
    unsafe {
        let mut value = nvmlFieldValue_t { fieldId: id, scopeId: link, ..std::mem::zeroed() };
        (call(device.handle(), 1, &mut value) == 0 && value.nvmlReturn == 0).then_some(value.value.uiVal)
    }
}

fn nvlink(device: &Device, number: u32) -> Option<NvLinkState> {
    let link = device.link_wrapper_for(number);
    if !link.is_active().ok()? {
        return Some(NvLinkState::Down);
    }
    let bus_id = link.remote_pci_info().ok().and_then(|info| info.bus_id.parse().ok());
    Some(NvLinkState::Up { kind: far_end(device, number), bus_id })
}

/// Calls NVML itself, since the wrapper's `remote_device_type` drops the answer.
fn far_end(device: &Device, link: u32) -> Option<FarEnd> {
    let call = device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref().ok()?;
    let mut kind = u32::MAX;
    // SAFETY: the handle is valid while `device` is, and `kind` is a valid place for the result.
    let status = unsafe { call(device.handle(), link, &mut kind) };
    // The values of `nvmlIntNvLinkDeviceType_t`.
    [FarEnd::Gpu, FarEnd::Cpu, FarEnd::Switch].get(kind as usize).copied().filter(|_| status == 0)
}

/// `nvmlNvlinkVersion_t` also counts the minor versions 2.2 and 3.1.
fn nvlink_version(device: &Device, link: u32) -> Option<u8> {
    match device.link_wrapper_for(link).version().ok()? {
        0 => None,
        1 => Some(1),
        2 | 3 => Some(2),
        4 | 5 => Some(3),
        later => u8::try_from(later - 2).ok(),
    }
}

fn relation(nvml: &Nvml, a: &Device, b: &Device) -> Relation {
    let status =
        a.p2p_status(b, P2pCapabilitiesIndex::Read).ok().filter(|&status| status != P2pStatus::Unknown);
    let pcie_class = nvml.topology_common_ancestor(a, b).ok().map(|level| match level {
        TopologyLevel::Internal | TopologyLevel::Single => Link::Pix,
        TopologyLevel::Multiple => Link::Pxb,
        TopologyLevel::HostBridge => Link::Phb,
        TopologyLevel::Node => Link::Node,
        TopologyLevel::System => Link::Sys,
    });
    Relation { peer_access: status.map(|status| status == P2pStatus::Ok), pcie_class }
}
