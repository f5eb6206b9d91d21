//! What one GPU or MIG slice is.

use std::ffi::c_ulong;

use crate::abi::{Memory, MemoryV2, Out, PciInfo, Result, Status, answer, answer_text, put, status};
use crate::inventory::{Device, Handle, inventory};

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(handle: Handle, out: *mut u8, length: u32) -> Status {
    // SAFETY: the caller gives the buffer's length.
    unsafe { answer_text(out, length, || Ok(handle.device()?.gpu.name.clone())) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(handle: Handle, out: *mut u8, length: u32) -> Status {
    // SAFETY: the caller gives the buffer's length.
    unsafe { answer_text(out, length, || Ok(handle.device()?.uuid())) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetIndex(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || Ok(handle.card()?.index()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || Ok(handle.card()?.index()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: Out<PciInfo>) -> Status {
    answer(out, || Ok(PciInfo::new(handle.card()?.gpu.bus_id)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCudaComputeCapability(handle: Handle, major: Out<u32>, minor: Out<u32>) -> Status {
    status(|| {
        let capability = handle.card()?.gpu.compute_capability;
        put(major, capability.0).and(put(minor, capability.1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetArchitecture(handle: Handle, out: Out<u32>) -> Status {
    // `NVML_DEVICE_ARCH_*`, from Kepler to Blackwell.
    answer(out, || {
        Ok(match handle.card()?.gpu.compute_capability {
            (3, _) => 2,
            (5, _) => 3,
            (6, _) => 4,
            (7, 0..5) => 5,
            (7, _) => 6,
            (8, 9) => 8,
            (8, _) => 7,
            (9, _) => 9,
            (10..=12, _) => 10,
            _ => u32::MAX,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(handle: Handle, out: Out<Memory>) -> Status {
    answer(out, || {
        handle.device().map(|d| Memory { total: d.gpu.memory_bytes, free: d.gpu.memory_bytes, used: 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: Handle, out: Option<&mut MemoryV2>) -> Status {
    status(|| {
        let (total, out) = (handle.device()?.gpu.memory_bytes, out.ok_or(Status::InvalidArgument)?);
        *out = MemoryV2 { version: out.version, total, reserved: 0, free: total, used: 0 };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNumaNodeId(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || {
        Ok(inventory()?.machine.numa_node(&handle.card()?.gpu.pcie).ok_or(Status::NotSupported)? as u32)
    })
}

/// # Safety
/// `out` is null or has room for `words` words.
unsafe fn answer_set(out: *mut c_ulong, words: u32, members: impl FnOnce() -> Result<Vec<u32>>) -> Status {
    status(|| {
        let members = members()?;
        if out.is_null() || words == 0 {
            return Err(Status::InvalidArgument);
        }
        for word in 0..words {
            let bits = members.iter().filter(|&member| member / c_ulong::BITS == word);
            // SAFETY: the caller's promise.
            unsafe {
                out.add(word as usize).write(bits.fold(0, |set, member| set | 1 << (member % c_ulong::BITS)))
            };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCpuAffinity(handle: Handle, words: u32, out: *mut c_ulong) -> Status {
    // SAFETY: the caller gives the array's length.
    unsafe { answer_set(out, words, || Ok(inventory()?.machine.local_cpus(&handle.card()?.gpu.pcie))) }
}

/// A simulated socket is one NUMA node, so both scopes have one answer.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCpuAffinityWithinScope(
    handle: Handle,
    words: u32,
    out: *mut c_ulong,
    _scope: u32,
) -> Status {
    // SAFETY: the same contract.
    unsafe { nvmlDeviceGetCpuAffinity(handle, words, out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetMemoryAffinity(
    handle: Handle,
    words: u32,
    out: *mut c_ulong,
    _scope: u32,
) -> Status {
    let nodes = || {
        let node = inventory()?.machine.numa_node(&handle.card()?.gpu.pcie);
        Ok(vec![node.ok_or(Status::NotSupported)? as u32])
    };
    // SAFETY: the caller gives the array's length.
    unsafe { answer_set(out, words, nodes) }
}

/// The A100 and its data-centre successors can be cut into this many slices.
const MOST_SLICES: u32 = 7;

fn has_mig(card: &Device) -> bool {
    !card.slices.is_empty() || matches!(card.gpu.compute_capability, (8..=10, 0))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(handle: Handle, current: Out<u32>, pending: Out<u32>) -> Status {
    status(|| {
        let card = Some(handle.card()?).filter(|card| has_mig(card)).ok_or(Status::NotSupported)?;
        let enabled = u32::from(!card.slices.is_empty());
        put(current, enabled).and(put(pending, enabled))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || Ok(if has_mig(handle.card()?) { MOST_SLICES } else { 0 }))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(handle: Handle, index: u32, out: Out<Handle>) -> Status {
    answer(out, || handle.card()?.slices.get(index as usize).copied().ok_or(Status::NotFound))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceIsMigDeviceHandle(handle: Handle, out: Out<u32>) -> Status {
    answer(out, || Ok(handle.device()?.parent.is_some().into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle: Handle, out: Out<Handle>) -> Status {
    answer(out, || handle.device()?.parent.ok_or(Status::InvalidArgument))
}
