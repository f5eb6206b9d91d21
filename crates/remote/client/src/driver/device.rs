//! Initialisation and devices.

use gpulane_abi::error::{Error, ensure};
use gpulane_abi::names::parse_bus_id;
use gpulane_abi::pointers::{Out, OutText, Text};
use gpulane_abi::versions::VERSION;

use crate::client::{self, device};

driver! {
    fn cuInit(flags: u32) {
        ensure(flags == 0, Error::INVALID_VALUE).and_then(|()| client::init()).map(drop)
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(client::plan()?.driver_version.min(VERSION))
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(client::get()?.devices.len() as i32)
    }

    fn cuDeviceGet(place: Out<i32>, ordinal: i32) {
        place.set(device(ordinal)?.ordinal)
    }

    fn cuDeviceGetName(name: OutText, capacity: i32, ordinal: i32) {
        // SAFETY: `capacity` is the caller's length for `name`.
        unsafe { name.set(&device(ordinal)?.gpu.identity.name, capacity) }
    }

    fn cuDeviceGetUuid_v2 | cuDeviceGetUuid(uuid: Out<[u8; 16]>, ordinal: i32) {
        uuid.set(device(ordinal)?.gpu.identity.uuid)
    }

    fn cuDeviceGetPCIBusId(text: OutText, capacity: i32, ordinal: i32) {
        let (domain, bus, slot) = device(ordinal)?.gpu.identity.bus_id;
        // SAFETY: `capacity` is the caller's length for `text`.
        unsafe { text.set(&format!("{domain:04X}:{bus:02X}:{slot:02X}.0"), capacity) }
    }

    fn cuDeviceGetByPCIBusId(place: Out<i32>, text: Text) {
        let (domain, bus, slot, _) = parse_bus_id(text.get()?).ok_or(Error::INVALID_VALUE)?;
        let found =
            client::get()?.devices.iter().find(|device| device.gpu.identity.bus_id == (domain, bus, slot));
        place.set(found.ok_or(Error::INVALID_DEVICE)?.ordinal)
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: i32) {
        bytes.set(device(ordinal)?.gpu.identity.memory)
    }

    fn cuDeviceGetAttribute(value: Out<i32>, which: u32, ordinal: i32) {
        value.set(device(ordinal)?.attribute(which)?)
    }

    fn cuDeviceComputeCapability(major: Out<i32>, minor: Out<i32>, ordinal: i32) {
        let capability = device(ordinal)?.gpu.identity.capability;
        major.set(capability.0).and(minor.set(capability.1))
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) {
        can.set(device(ordinal)?.can_access(device(peer)?).into())
    }
}
