//! Devices.

use gpulane_abi::error::{Error, ensure};
use gpulane_abi::pointers::{Out, OutText, Text};

use super::{DEVICE, current_device, enter, primary};
use crate::context::CURRENT;
use crate::driver::context::*;
use crate::driver::device::*;
use crate::{calls, client};

// These start no context.
exports! { super::status;
    fn cudaGetDeviceCount(count: Out<i32>) {
        count.set(0).and_then(|()| client::init()).and_then(|_| cuDeviceGetCount(count))
    }

    fn cudaGetDevice(ordinal: Out<i32>) {
        ordinal.set(current_device()?)
    }

    fn cudaDeviceGetAttribute(value: Out<i32>, which: u32, ordinal: i32) {
        client::init().and_then(|_| cuDeviceGetAttribute(value, which, ordinal))
    }

    fn cudaDeviceGetPCIBusId(text: OutText, capacity: i32, ordinal: i32) {
        client::init().and_then(|_| cuDeviceGetPCIBusId(text, capacity, ordinal))
    }

    fn cudaDeviceGetByPCIBusId(ordinal: Out<i32>, text: Text) {
        client::init().and_then(|_| cuDeviceGetByPCIBusId(ordinal, text))
    }

    fn cudaDeviceCanAccessPeer(can: Out<i32>, ordinal: i32, peer: i32) {
        client::init().and_then(|_| cuDeviceCanAccessPeer(can, ordinal, peer))
    }

    fn cudaSetDeviceFlags(flags: u32) {
        cuDevicePrimaryCtxSetFlags_v2(current_device()?, flags)
    }

    fn cudaGetDeviceFlags(flags: Out<u32>) {
        flags.set(client::device(current_device()?)?.primary().life.lock().flags)
    }

    fn cudaDeviceReset() {
        cuDevicePrimaryCtxReset_v2(current_device()?)
    }

    // Device guards call it all the time, also to leave a device whose server is lost.
    fn cudaSetDevice(ordinal: i32) {
        CURRENT.set(Some(primary(ordinal)?));
        DEVICE.set(ordinal);
        Ok(())
    }

    fn cudaInitDevice(ordinal: i32, device_flags: u32, flags: u32) {
        client::init()?;
        (flags != 0).then(|| cuDevicePrimaryCtxSetFlags_v2(ordinal, device_flags)).transpose()?;
        primary(ordinal).map(drop)
    }
}

same_as! {
    cudaDeviceSynchronize | cudaThreadSynchronize = cuCtxSynchronize[];
    cudaDeviceGetLimit = calls::cuCtxGetLimit[value: Out<usize>, limit: u32];
    cudaDeviceSetLimit = calls::cuCtxSetLimit[limit: u32, value: usize];
    cudaDeviceGetCacheConfig = calls::cuCtxGetCacheConfig[config: Out<u32>];
    cudaDeviceSetCacheConfig = calls::cuCtxSetCacheConfig[config: u32];
    cudaDeviceGetStreamPriorityRange = cuCtxGetStreamPriorityRange[least: Out<i32>, greatest: Out<i32>];
}

runtime! {
    fn cudaDeviceEnablePeerAccess(peer: i32, flags: u32) {
        ensure(flags == 0, Error::INVALID_VALUE)
            .and_then(|()| enable_peer(enter()?, client::device(peer)?.primary()))
    }

    fn cudaDeviceDisablePeerAccess(peer: i32) {
        cuCtxDisablePeerAccess(client::device(peer)?.primary().handle)
    }
}
