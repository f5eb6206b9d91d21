//! Initialisation, devices and their attributes.

use gpulane_abi::names::parse_bus_id;
use gpulane_abi::versions::VERSION;
use gpulane_machine::Gpu;

use crate::abi::{Out, OutText, Text, handle_type};
use crate::driver;
use crate::error::{Error, Result, ensure};

/// `CUdevice_attribute`. What the machine does not describe is as on a data-centre GPU.
fn attribute(gpu: &Gpu, attribute: u32) -> Result<i32> {
    let (domain, bus, device, _) = gpu.bus_id;
    Ok(match attribute {
        1..=3 => 1024,           // threads in a block; block width and height
        4 => 64,                 // block depth
        5 | 11 => i32::MAX,      // grid width; pitch
        6 | 7 => 65535,          // grid height and depth
        8 => 48 << 10,           // shared memory of a block
        9 | 12 | 82 => 64 << 10, // constant memory; registers
        10 | 106 => 32,          // warp size; blocks on a multiprocessor
        13 | 36 => 1_500_000,    // clocks, in kHz
        14 => 512,               // texture alignment
        16 => 80,                // multiprocessors
        33 => bus.into(),        // PCI bus
        34 => device.into(),     // PCI device
        37 => 4096,              // memory bus width
        38 => 6 << 20,           // L2 cache
        39 => 2048,              // threads on a multiprocessor
        40 => 3,                 // copy engines
        50 => domain as i32,     // PCI domain
        75 => gpu.compute_capability.0 as i32,
        76 => gpu.compute_capability.1 as i32,
        81 | 97 => 96 << 10,                 // shared memory of a multiprocessor
        87 => 2,                             // single to double precision ratio
        119 => handle_type::POSIX_FD as i32, // handle types of pools
        117 => 1,                            // the host can flush remote writes
        118 => {
            if gpu.compute_capability.0 >= 9 {
                100
            } else {
                0
            }
        } // remote writes are in order for the owner
        133 => (*crate::queues::IS_MPS_CLIENT).into(),
        134 => -1, // NUMA node of the host
        // Overlap, mapped host memory, concurrent kernels, ECC, unified addressing, priorities, L1
        // caching, managed memory, pre-emption, host pointers for registered memory, cooperative
        // launch, host registration.
        15 | 19 | 31 | 32 | 41 | 78..=80 | 83 | 89..=91 | 95 | 99 => 1,
        // Virtual memory, descriptors, read-only registration, pools, 64-bit and NOR stream waits,
        // interprocess events, and fabric handles, which an H100 claims even where they then fail.
        102 | 103 | 113 | 115 | 122 | 123 | 125 | 128 => 1,
        _ if (1..=147).contains(&attribute) => 0,
        _ => return Err(Error::INVALID_VALUE),
    })
}

api! {
    fn cuInit(flags: u32) {
        ensure(flags == 0, Error::INVALID_VALUE)?;
        driver::init()
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(VERSION)
    }

    fn cuDeviceGetCount(count: Out<i32>) |driver| {
        count.set(driver.devices.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) |driver| {
        device.set(driver.device(ordinal)?.ordinal)
    }

    fn cuDeviceGetName(name: OutText, capacity: i32, device: i32) |driver| {
        // SAFETY: `capacity` is the caller's length for `name`.
        unsafe { name.set(&driver.device(device)?.description.name, capacity) }
    }

    fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) |driver| {
        let gpu = &driver.device(device)?.description;
        uuid.set(gpu.mig_parent.unwrap_or(gpu.uuid))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) |driver| {
        uuid.set(driver.device(device)?.description.uuid)
    }

    fn cuDeviceGetPCIBusId(text: OutText, capacity: i32, device: i32) |driver| {
        let (domain, bus, device, function) = driver.device(device)?.description.bus_id;
        // SAFETY: `capacity` is the caller's length for `text`.
        unsafe { text.set(&format!("{domain:04X}:{bus:02X}:{device:02X}.{function:X}"), capacity) }
    }

    fn cuDeviceGetByPCIBusId(device: Out<i32>, text: Text) |driver| {
        let bus_id = parse_bus_id(text.get()?).ok_or(Error::INVALID_VALUE)?;
        let found = driver.devices.iter().find(|device| device.description.bus_id == bus_id);
        device.set(found.ok_or(Error::INVALID_DEVICE)?.ordinal)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) |driver| {
        bytes.set(driver.device(device)?.description.memory_bytes)
    }

    fn cuDeviceGetAttribute(value: Out<i32>, which: u32, device: i32) |driver| {
        value.set(attribute(&driver.device(device)?.description, which)?)
    }

    fn cuDeviceComputeCapability(major: Out<u32>, minor: Out<u32>, device: i32) |driver| {
        let capability = driver.device(device)?.description.compute_capability;
        major.set(capability.0).and(minor.set(capability.1))
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) |driver| {
        let reaches = driver.device(device)?.reaches(driver.device(peer)?.gpu);
        can.set((reaches && device != peer).into())
    }

    fn cuDeviceGetP2PAttribute(value: Out<i32>, which: u32, source: i32, destination: i32) |driver| {
        ensure(source != destination, Error::INVALID_DEVICE)?;
        let reaches = driver.device(source)?.reaches(driver.device(destination)?.gpu);
        match which {
            // Performance rank; native atomics, which many real pairs lack.
            1 | 3 | 5 => value.set(0),
            // Access to memory and to arrays.
            2 | 4 => value.set(reaches.into()),
            _ => Err(Error::INVALID_VALUE),
        }
    }
}
