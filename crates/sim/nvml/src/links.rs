//! How GPUs are connected: PCIe, NVLink and peer access.

use gpulane_machine::{BusId, Distance, FarEnd, NvLink};

use crate::abi::{FieldValue, Out, PciInfo, Result, Status, answer, status};
use crate::inventory::{Device, Handle, inventory};

/// The address that NVML gives for a far end that is not on this host's PCI bus.
const NOWHERE: BusId = (u32::MAX, 0xff, 0xff, 0);

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxPcieLinkGeneration(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || Ok(handle.card()?.gpu.pcie.generation))
}

/// An idle GPU slows its link down.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrPcieLinkGeneration(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || handle.card().map(|_| 1))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxPcieLinkWidth(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || Ok(handle.card()?.gpu.pcie.width))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrPcieLinkWidth(handle: Handle, out: Out<u32>) -> Status {
    nvmlDeviceGetMaxPcieLinkWidth(handle, out)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTopologyCommonAncestor(a: Handle, b: Handle, out: Out<u32>) -> Status {
    // `nvmlGpuTopologyLevel_t`.
    answer(out, || {
        Ok(match inventory()?.machine.distance(&a.card()?.gpu.pcie, &b.card()?.gpu.pcie) {
            _ if a == b => 0,
            Distance::OneSwitch => 10,
            Distance::Switches => 20,
            Distance::HostBridge => 30,
            Distance::NumaNode => 40,
            Distance::System => 50,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetP2PStatus(a: Handle, b: Handle, capability: u32, out: Out<u32>) -> Status {
    // `nvmlGpuP2PCapsIndex_t` and `nvmlGpuP2PStatus_t`.
    const READ: u32 = 0;
    const WRITE: u32 = 1;
    const NVLINK: u32 = 2;
    const ATOMICS: u32 = 3;
    const PCI: u32 = 4;
    const OK: u32 = 0;
    const NOT_SUPPORTED: u32 = 5;
    answer(out, || {
        let (a, b) = (a.card()?, b.card()?);
        let capable = match capability {
            READ | WRITE | PCI => true,
            NVLINK | ATOMICS => {
                active(a).any(|link| link.far_end == FarEnd::Gpu(b.position))
                    || (active(a).any(is_switched) && active(b).any(is_switched))
            }
            _ => return Err(Status::InvalidArgument),
        };
        Ok(if a.handle == b.handle || (capable && a.gpu.peers.contains(&b.position)) {
            OK
        } else {
            NOT_SUPPORTED
        })
    })
}

fn active(card: &Device) -> impl Iterator<Item = &NvLink> {
    card.gpu.nvlinks.iter().filter(|link| link.active)
}

fn is_switched(link: &NvLink) -> bool {
    matches!(link.far_end, FarEnd::Switch(_) | FarEnd::HiddenSwitch)
}

fn nvlink(handle: Handle, number: u32) -> Result<&'static NvLink> {
    match handle.card()?.gpu.nvlinks.as_slice() {
        [] => Err(Status::NotSupported),
        links => links.get(number as usize).ok_or(Status::InvalidArgument),
    }
}

/// A link that is down cannot say what it leads to.
fn far_end(handle: Handle, number: u32) -> Result<FarEnd> {
    let link = nvlink(handle, number)?;
    link.active.then_some(link.far_end).ok_or(Status::NotSupported)
}

/// `nvmlNvlinkVersion_t`, which counts minor versions too.
fn version_code(link: &NvLink) -> u32 {
    match link.version {
        version @ 0..=2 => version,
        3 => 4,
        version => version.saturating_add(2),
    }
}

/// One direction's rate, as `nvidia-smi nvlink --status` prints it for each generation.
fn megabytes_per_second(link: &NvLink) -> u32 {
    match link.version {
        1 => 20_000,
        2 => 25_781,
        3 => 25_000,
        4 => 26_562,
        _ => 53_125,
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(handle: Handle, number: u32, out: Out<u32>) -> Status {
    answer(out, || Ok(nvlink(handle, number)?.active.into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkVersion(handle: Handle, number: u32, out: Out<u32>) -> Status {
    answer(out, || nvlink(handle, number).map(version_code))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkCapability(
    handle: Handle,
    number: u32,
    capability: u32,
    out: Out<u32>,
) -> Status {
    // `nvmlNvLinkCapability_t`: peer access, system memory, the atomics of each, SLI, and "valid".
    answer(out, || {
        let to_cpu = nvlink(handle, number)?.far_end == FarEnd::Cpu;
        let answers = [!to_cpu, to_cpu, !to_cpu, to_cpu, false, true];
        answers.get(capability as usize).map(|&has| has.into()).ok_or(Status::InvalidArgument)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemotePciInfo_v2(handle: Handle, number: u32, out: Out<PciInfo>) -> Status {
    answer(out, || {
        let machine = &inventory()?.machine;
        Ok(PciInfo::new(match far_end(handle, number)? {
            FarEnd::Gpu(gpu) => machine.gpus[gpu].bus_id,
            FarEnd::Switch(switch) => machine.nvswitches[switch],
            FarEnd::HiddenSwitch | FarEnd::Cpu => NOWHERE,
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkRemoteDeviceType(handle: Handle, number: u32, out: Out<u32>) -> Status {
    // `nvmlIntNvLinkDeviceType_t`.
    answer(out, || {
        Ok(match far_end(handle, number)? {
            FarEnd::Gpu(_) => 0,
            FarEnd::Cpu => 1,
            FarEnd::Switch(_) | FarEnd::HiddenSwitch => 2,
        })
    })
}

fn field(handle: Handle, field: u32, scope: u32) -> Result<u32> {
    // `NVML_FI_DEV_*`.
    const COMMON_SPEED: u32 = 90;
    const LINK_COUNT: u32 = 91;
    const SWITCH_LINK_COUNT: u32 = 147;
    const SPEED: u32 = 164;
    const STATE: u32 = 165;
    const VERSION: u32 = 166;
    const C2C_COUNT: u32 = 170;
    const C2C_STATE: u32 = 171;
    const C2C_SPEED: u32 = 172;
    let card = handle.card()?;
    let c2c = card.gpu.c2c.ok_or(Status::NotSupported);
    let c2c_link =
        c2c.and_then(|(count, mbps)| if scope < count { Ok(mbps) } else { Err(Status::InvalidArgument) });
    match field {
        C2C_COUNT => c2c.map(|(count, _)| count),
        C2C_STATE => c2c_link.map(|_| 1),
        C2C_SPEED => c2c_link,
        COMMON_SPEED => active(card).next().map(megabytes_per_second).ok_or(Status::NotSupported),
        LINK_COUNT => Ok(card.gpu.nvlinks.len() as u32),
        SWITCH_LINK_COUNT => Ok(active(card).filter(|link| is_switched(link)).count() as u32),
        SPEED => nvlink(handle, scope).map(megabytes_per_second),
        STATE => nvlink(handle, scope).map(|link| link.active.into()),
        VERSION => nvlink(handle, scope).map(version_code),
        _ => Err(Status::NotSupported),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetFieldValues(handle: Handle, count: i32, values: *mut FieldValue) -> Status {
    const UNSIGNED_INT: u32 = 1;
    status(|| {
        handle.card()?;
        let count =
            usize::try_from(count).ok().filter(|_| !values.is_null()).ok_or(Status::InvalidArgument)?;
        // SAFETY: the caller passes that many, with the ids filled in.
        for value in unsafe { std::slice::from_raw_parts_mut(values, count) } {
            let result = field(handle, value.field, value.scope);
            *value = FieldValue {
                timestamp: 0,
                latency: 0,
                value_type: UNSIGNED_INT,
                status: result.err().unwrap_or(Status::Success) as u32,
                value: result.unwrap_or(0).into(),
                ..*value
            };
        }
        Ok(())
    })
}
