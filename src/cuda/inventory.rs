//! The GPUs that CUDA shows this process, read without creating a context.

use std::ffi::{CStr, c_int};

use super::driver::{CudaError, Driver, code, driver};

/// A GPU as the CUDA driver shows it to this process.
#[derive(Debug, Clone)]
pub(crate) struct VisibleGpu {
    pub ordinal: usize,
    pub name: String,
    pub uuid: [u8; 16],
    /// PCI domain, bus and device.
    pub bus_id: (u32, u8, u8),
    pub compute_capability: (u32, u32),
    /// By ordinal: whether this GPU can map that one's memory. True for itself.
    pub peer_access: Vec<bool>,
}

/// Values of `CUdevice_attribute`.
pub(crate) mod attribute {
    pub const PCI_BUS: u32 = 33;
    pub const PCI_DEVICE: u32 = 34;
    pub const PCI_DOMAIN: u32 = 50;
    pub const COMPUTE_MAJOR: u32 = 75;
    pub const COMPUTE_MINOR: u32 = 76;
}

/// The visible GPUs in CUDA's order. A driver that shows none gives an empty list.
pub(crate) fn visible_gpus() -> Result<Vec<VisibleGpu>, CudaError> {
    let driver = match driver() {
        Err(error) if error.code() == Some(code::NO_DEVICE) => return Ok(Vec::new()),
        other => other?,
    };
    let mut count = 0;
    // SAFETY: `count` is a valid place for the result.
    unsafe { driver.cuDeviceGetCount(&mut count) }?;
    let devices = (0..count as usize).map(|i| driver.device(i)).collect::<Result<Vec<_>, _>>()?;
    (0..devices.len()).map(|ordinal| describe(driver, &devices, ordinal)).collect()
}

fn describe(driver: &Driver, devices: &[c_int], ordinal: usize) -> Result<VisibleGpu, CudaError> {
    let device = devices[ordinal];
    let (mut name, mut uuid) = ([0u8; 256], [0u8; 16]);
    // SAFETY: both buffers are as long as the driver is told, or expects.
    unsafe {
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device)?;
        driver.cuDeviceGetUuid_v2(&mut uuid, device)?;
    }
    let read = |attribute: u32| driver.attribute(device, attribute);
    let can_access = |&peer: &c_int| {
        let mut can = 0;
        // SAFETY: `can` is a valid place for the result.
        peer == device
            || (unsafe { driver.cuDeviceCanAccessPeer(&mut can, device, peer) }.is_ok() && can != 0)
    };
    Ok(VisibleGpu {
        ordinal,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid,
        bus_id: (
            read(attribute::PCI_DOMAIN)?,
            read(attribute::PCI_BUS)? as u8,
            read(attribute::PCI_DEVICE)? as u8,
        ),
        compute_capability: (read(attribute::COMPUTE_MAJOR)?, read(attribute::COMPUTE_MINOR)?),
        peer_access: devices.iter().map(can_access).collect(),
    })
}
