//! Enough of NVML to count and name the GPUs. Frameworks ask it before they fork, so it connects to no server.

use std::ffi::c_char;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::names::{Visible, parse_bus_id};
use gpulane_abi::pointers::{Out, OutText, Text};
use gpulane_remote_protocol::agent::Identity;

use crate::client::plan;
use crate::driver::device::cuDriverGetVersion;

/// An `nvmlReturn_t`.
pub fn status(outcome: Result) -> u32 {
    match outcome {
        Ok(()) => 0,
        Err(Error::INVALID_VALUE) => 2,
        Err(Error::NOT_SUPPORTED) => 3,
        Err(Error::NOT_FOUND) => 6,
        Err(Error::ILLEGAL_STATE) => 7,
        Err(Error::NO_DEVICE) => 9,
        Err(_) => 999,
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(status: u32) -> *const c_char {
    let text = match status {
        0 => c"Success",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

/// A GPU's handle is its position in the map, plus one.
fn gpu(handle: usize) -> Result<&'static Identity> {
    plan()?.gpus.get(handle.wrapping_sub(1)).map(|(_, gpu)| gpu).ok_or(Error::INVALID_VALUE)
}

fn find(handle: &Out<usize>, chosen: impl Fn(&Identity) -> bool) -> Result {
    handle.set(plan()?.gpus.iter().position(|(_, gpu)| chosen(gpu)).ok_or(Error::NOT_FOUND)? + 1)
}

fn give_text(place: &OutText, capacity: i32, text: &str) -> Result {
    ensure(capacity as usize > text.len(), Error::ILLEGAL_STATE)?;
    // SAFETY: `capacity` is the caller's length for `place`.
    unsafe { place.set(text, capacity) }
}

exports! { self::status;
    fn nvmlInit_v2 | nvmlInit | nvmlInitWithFlags | nvmlShutdown() {
        plan().map(drop)
    }

    fn nvmlSystemGetCudaDriverVersion_v2 | nvmlSystemGetCudaDriverVersion(version: Out<i32>) {
        cuDriverGetVersion(version)
    }

    fn nvmlDeviceGetCount_v2 | nvmlDeviceGetCount(count: Out<u32>) {
        count.set(plan()?.gpus.len() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2 | nvmlDeviceGetHandleByIndex(index: u32, handle: Out<usize>) {
        gpu(index as usize + 1).and_then(|_| handle.set(index as usize + 1))
    }

    fn nvmlDeviceGetHandleByUUID(text: Text, handle: Out<usize>) {
        let Some(Visible::Uuid(_, digits)) = Visible::parse(text.get()?) else {
            return Err(Error::INVALID_VALUE);
        };
        find(&handle, |gpu| gpu.uuid_digits() == digits)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(text: Text, handle: Out<usize>) {
        let (domain, bus, slot, _) = parse_bus_id(text.get()?).ok_or(Error::INVALID_VALUE)?;
        find(&handle, |gpu| gpu.bus_id == (domain, bus, slot))
    }

    fn nvmlDeviceGetIndex(handle: usize, index: Out<u32>) {
        gpu(handle).and_then(|_| index.set(handle as u32 - 1))
    }

    fn nvmlDeviceGetName(handle: usize, name: OutText, capacity: i32) {
        give_text(&name, capacity, &gpu(handle)?.name)
    }

    fn nvmlDeviceGetUUID(handle: usize, uuid: OutText, capacity: i32) {
        let digits = gpu(handle)?.uuid_digits();
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]);
        give_text(&uuid, capacity, &format!("GPU-{}", groups.join("-")))
    }

    fn nvmlDeviceGetCudaComputeCapability(handle: usize, major: Out<i32>, minor: Out<i32>) {
        major.set(gpu(handle)?.capability.0).and(minor.set(gpu(handle)?.capability.1))
    }

    // It lists this host's processes, and none of them has a context on the GPU. PyTorch needs that answer to tell
    // that it is out of memory.
    fn nvmlDeviceGetComputeRunningProcesses_v3 | nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses(
        handle: usize,
        count: Out<u32>,
    ) {
        gpu(handle).and_then(|_| count.set(0))
    }
}
