//! Contexts and peer access.

use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{Handle, Out};
use crate::context::{self, Context};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};

/// The least and the greatest priority of a stream, as on an H100.
pub const PRIORITIES: (i32, i32) = (0, -5);
/// The default of each `CUlimit`.
const LIMITS: [usize; 7] = [1024, 1 << 20, 8 << 20, 2, 2048, 64, 0];

fn create(driver: &Driver, out: Out<Handle>, flags: u32, device: i32) -> Result {
    out.set_with(|| {
        let context = Context::new(device, driver.device(device)?.gpu, false);
        context.flags.store(flags, Relaxed);
        context::push(context)?;
        Ok(driver.contexts.insert(context.handle, context))
    })
}

fn synchronize(context: &Context) -> Result {
    crate::capture::check_context_wait(context)?;
    context.synchronize();
    context.check()
}

/// A current context that may have faulted.
fn current() -> Result<&'static Context> {
    let context = context::current().ok_or(Error::INVALID_CONTEXT)?;
    ensure(context.is_active(), Error::CONTEXT_IS_DESTROYED).map(|()| context)
}

api! {
    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) |driver| {
        let context = driver.device(device)?.primary;
        out.set(context.handle)?;
        let mut retained = context.retained.lock();
        *retained += 1;
        context.activate();
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) |driver| {
        let context = driver.device(device)?.primary;
        let mut retained = context.retained.lock();
        *retained = retained.checked_sub(1).ok_or(Error::INVALID_CONTEXT)?;
        if *retained == 0 {
            driver.tear_down(context);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxReset_v2(device: i32) |driver| {
        let context = driver.device(device)?.primary;
        let _retained = context.retained.lock();
        driver.tear_down(context);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) |driver| {
        let context = driver.device(device)?.primary;
        flags.set(context.flags.load(Relaxed)).and(active.set(context.is_active().into()))
    }

    fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) |driver| {
        driver.device(device)?.primary.flags.store(flags, Relaxed);
        Ok(())
    }

    fn cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) |driver| {
        create(driver, out, flags, device)
    }

    fn cuCtxCreate_v3(out: Out<Handle>, _affinity: usize, _count: i32, flags: u32, device: i32) |driver| {
        create(driver, out, flags, device)
    }

    fn cuCtxCreate_v4(out: Out<Handle>, _parameters: usize, flags: u32, device: i32) |driver| {
        create(driver, out, flags, device)
    }

    fn cuCtxDestroy_v2(handle: Handle) |driver| {
        let context = driver.context(handle)?;
        ensure(!context.is_primary, Error::INVALID_CONTEXT)?;
        driver.contexts.remove(handle)?;
        driver.tear_down(context);
        if context::current() == Some(context) {
            context::pop();
        }
        Ok(())
    }

    fn cuCtxGetCurrent(out: Out<Handle>) |_driver| {
        out.set(context::current().map_or(0, |context| context.handle))
    }

    fn cuCtxSetCurrent(handle: Handle) |driver| {
        let context = (handle != 0).then(|| driver.context(handle)).transpose()?;
        context::pop();
        context.map_or(Ok(()), context::push)
    }

    fn cuCtxPushCurrent_v2(handle: Handle) |driver| {
        ensure(handle != 0, Error::INVALID_VALUE)?;
        context::push(driver.context(handle)?)
    }

    fn cuCtxPopCurrent_v2(out: Out<Handle>) |_driver| {
        out.set_optional(context::pop().ok_or(Error::INVALID_CONTEXT)?.handle);
        Ok(())
    }

    fn cuCtxGetDevice(device: Out<i32>) |_driver| {
        device.set(current()?.ordinal)
    }

    fn cuCtxGetDevice_v2(device: Out<i32>, handle: Handle) |driver| {
        device.set(if handle == 0 { current() } else { driver.context(handle) }?.ordinal)
    }

    fn cuCtxGetId(handle: Handle, id: Out<u64>) |driver| {
        id.set(if handle == 0 { current() } else { driver.context(handle) }?.handle as u64)
    }

    fn cuCtxGetApiVersion(_handle: Handle, version: Out<u32>) |_driver| {
        version.set(3020)
    }

    fn cuCtxSynchronize() |_driver| {
        synchronize(current()?)
    }

    fn cuCtxSynchronize_v2(handle: Handle) |driver| {
        synchronize(if handle == 0 { current() } else { driver.context(handle) }?)
    }

    fn cuCtxGetFlags(flags: Out<u32>) |driver| {
        flags.set(driver.current()?.flags.load(Relaxed))
    }

    fn cuCtxSetFlags(flags: u32) |driver| {
        driver.current().map(|context| context.flags.store(flags, Relaxed))
    }

    fn cuCtxGetCacheConfig(config: Out<u32>) |driver| {
        config.set(driver.current()?.cache_config.load(Relaxed))
    }

    fn cuCtxSetCacheConfig(config: u32) |driver| {
        driver.current().map(|context| context.cache_config.store(config, Relaxed))
    }

    fn cuCtxGetLimit(value: Out<usize>, limit: u32) |driver| {
        let default = LIMITS.get(limit as usize).ok_or(Error::UNSUPPORTED_LIMIT)?;
        value.set(*driver.current()?.limits.lock().get(&limit).unwrap_or(default))
    }

    fn cuCtxSetLimit(limit: u32, value: usize) |driver| {
        ensure((limit as usize) < LIMITS.len(), Error::UNSUPPORTED_LIMIT)?;
        driver.current()?.limits.lock().insert(limit, value);
        Ok(())
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) |driver| {
        driver.current()?;
        least.set_optional(PRIORITIES.0);
        greatest.set_optional(PRIORITIES.1);
        Ok(())
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) |driver| {
        let (context, peer) = (driver.current()?, driver.context(peer)?);
        ensure(flags == 0, Error::INVALID_VALUE)?;
        peer.check()?;
        let reaches = context.gpu != peer.gpu && driver.device(context.ordinal)?.reaches(peer.gpu);
        ensure(reaches, Error::PEER_ACCESS_UNSUPPORTED)?;
        ensure(context.peers.write().insert(peer.handle), Error::PEER_ACCESS_ALREADY_ENABLED)
    }

    fn cuCtxDisablePeerAccess(peer: Handle) |driver| {
        let (context, peer) = (driver.current()?, driver.context(peer)?);
        context.synchronize();
        ensure(context.peers.write().remove(&peer.handle), Error::PEER_ACCESS_NOT_ENABLED)
    }
}
