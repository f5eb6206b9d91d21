//! What a session tells its client of the GPUs.

use std::ffi::CStr;

use gpulane_abi::error::Result;
use gpulane_remote_protocol::agent::{Gpu, Greeting, Identity};

/// It brought `cuFuncGetParamInfo`, without which a launch's arguments cannot be sent.
const OLDEST_DRIVER: i32 = 12040;
/// `CU_DEVICE_ATTRIBUTE_MAX` of CUDA 13.0.
const ATTRIBUTES: u32 = 148;
/// `CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED`.
const MAPS_MEMORY: usize = 102;

fn describe(ordinal: i32, offered: &[i32]) -> Result<Gpu> {
    let attributes: Vec<_> =
        (0..ATTRIBUTES).map(|which| get!(cuDeviceGetAttribute(which, ordinal) as i32).ok()).collect();
    let (mut name, number) = ([0u8; 256], |which: usize| attributes[which].unwrap_or(0));
    call!(cuDeviceGetName(name.as_mut_ptr(), 255, ordinal))?;
    let identity = Identity {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
        uuid: get!(cuDeviceGetUuid_v2(ordinal) as [u8; 16])?,
        bus_id: (number(50) as u32, number(33) as u8, number(34) as u8),
        memory: get!(cuDeviceTotalMem_v2(ordinal) as usize)?,
        capability: (number(75), number(76)),
    };
    let reaches = |&peer: &i32| peer != ordinal && get!(cuDeviceCanAccessPeer(ordinal, peer) as i32) == Ok(1);
    Ok(Gpu { identity, attributes, peers: offered.iter().map(reaches).collect() })
}

/// The error is for the client's user.
pub fn greeting(ordinals: &[i32], port: u16, address: Vec<u8>) -> std::result::Result<Greeting, String> {
    let failed = |error: gpulane_abi::error::Error| format!("its driver failed with error {}", error.0);
    let driver_version =
        call!(cuInit(0u32)).and_then(|()| get!(cuDriverGetVersion() as i32)).map_err(failed)?;
    if driver_version < OLDEST_DRIVER {
        return Err(
            "its driver is for a CUDA before 12.4, which cannot describe a kernel's parameters".into()
        );
    }
    let gpus: Vec<_> =
        ordinals.iter().map(|&gpu| describe(gpu, ordinals)).collect::<Result<_>>().map_err(failed)?;
    if let Some(gpu) = gpus.iter().find(|gpu| gpu.attributes[MAPS_MEMORY] != Some(1)) {
        return Err(format!("its {} has no virtual memory management", gpu.identity.name));
    }
    Ok(Greeting { port, address, driver_version, gpus })
}
