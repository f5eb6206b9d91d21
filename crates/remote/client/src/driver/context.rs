//! Contexts.

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_abi::pointers::{In, Out};

use crate::arguments::Via;
use crate::client::{self, Device, device};
use crate::context::{self, CURRENT, Context, by_handle, current};
use crate::{calls, report, streams};

/// Lets `visitor`'s kernels use all memory of `owner`, or ends that.
pub fn grant(owner: &Device, visitor: &Device, allowed: bool) -> Result {
    ensure(visitor.can_access(owner), Error::PEER_ACCESS_UNSUPPORTED)?;
    calls::grant(Via(owner.link), owner.position, visitor.position, allowed.into()).map(drop)
}

pub fn enable_peer(visitor: &'static Context, owner: &Context) -> Result {
    visitor.check()?;
    ensure(!visitor.memo.lock().peers.contains(&owner.handle), Error::PEER_ACCESS_ALREADY_ENABLED)?;
    grant(owner.device, visitor.device, true)?;
    visitor.memo.lock().peers.insert(owner.handle);
    owner.admit(visitor);
    Ok(())
}

driver! {
    fn cuDevicePrimaryCtxRetain(place: Out<u64>, ordinal: i32) {
        let context = device(ordinal)?.primary();
        let mut life = context.life.lock();
        place.set_with(|| context.start(&life).map(|()| context.handle)).map(|()| life.references += 1)
    }

    fn cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxRelease(ordinal: i32) {
        let context = device(ordinal)?.primary();
        let mut life = context.life.lock();
        life.references = life.references.checked_sub(1).ok_or(Error::INVALID_CONTEXT)?;
        if life.references == 0 { context.end(&life) } else { Ok(()) }
    }

    fn cuDevicePrimaryCtxReset_v2 | cuDevicePrimaryCtxReset(ordinal: i32) {
        let context = device(ordinal)?.primary();
        context.end(&context.life.lock())
    }

    fn cuDevicePrimaryCtxSetFlags_v2(ordinal: i32, flags: u32) {
        let context = device(ordinal)?.primary();
        let mut life = context.life.lock();
        // `CU_CTX_FLAGS_MASK`. Mapping the host's memory is the default, and that flag cannot be set later.
        ensure(flags <= 0xFF, Error::INVALID_VALUE)?;
        if context.id() != 0 && flags != life.flags {
            streams::within(context, || calls::cuCtxSetFlags(flags & !8))?;
        }
        life.flags = flags & !8;
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) {
        let context = device(ordinal)?.primary();
        flags.set(context.life.lock().flags).and(active.set((context.id() != 0).into()))
    }

    fn cuCtxCreate_v2(place: Out<u64>, flags: u32, ordinal: i32) {
        place.set_with(|| {
            let context = Context::new(device(ordinal)?, false);
            context.start(&context::Life { references: 0, flags })?;
            context::push(context);
            Ok(context.handle)
        })
    }

    fn cuCtxCreate_v3(place: Out<u64>, _affinities: usize, count: i32, flags: u32, ordinal: i32) {
        if count != 0 {
            return Err(report::unsupported("a context's execution affinity"));
        }
        cuCtxCreate_v2(place, flags, ordinal)
    }

    fn cuCtxCreate_v4(place: Out<u64>, parameters: In<[usize; 3]>, flags: u32, ordinal: i32) {
        let [affinities, count, graphics] = parameters.get().unwrap_or_default();
        cuCtxCreate_v3(place, affinities, count as i32 | i32::from(graphics != 0), flags, ordinal)
    }

    fn cuCtxDestroy_v2(handle: u64) {
        let context = by_handle(handle)?;
        ensure(handle != 0 && !context.is_primary && context.id() != 0, Error::INVALID_CONTEXT)?;
        (CURRENT.get() == Some(context)).then(context::pop);
        context.end(&context.life.lock())
    }

    fn cuCtxGetCurrent(place: Out<u64>) {
        client::get().and_then(|_| place.set(CURRENT.get().map_or(0, |context| context.handle)))
    }

    fn cuCtxSetCurrent(handle: u64) {
        client::get()?;
        if handle == 0 {
            _ = context::pop()
        } else {
            CURRENT.set(Some(by_handle(handle)?))
        }
        Ok(())
    }

    fn cuCtxPushCurrent_v2(handle: u64) {
        ensure(handle != 0, Error::INVALID_VALUE).and_then(|()| by_handle(handle)).map(context::push)
    }

    fn cuCtxPopCurrent_v2(place: Out<u64>) {
        place.set_optional(current()?.handle);
        context::pop();
        Ok(())
    }

    fn cuCtxGetDevice(place: Out<i32>) {
        cuCtxGetDevice_v2(place, 0)
    }

    fn cuCtxGetDevice_v2(place: Out<i32>, handle: u64) {
        place.set(by_handle(handle)?.device.ordinal)
    }

    fn cuCtxGetId(handle: u64, id: Out<u64>) {
        id.set(by_handle(handle)?.check()?.into())
    }

    fn cuCtxGetApiVersion(handle: u64, version: Out<i32>) {
        // The version of the `_v2` functions.
        by_handle(handle)?.check().and_then(|_| version.set(3020))
    }

    fn cuCtxSynchronize() {
        cuCtxSynchronize_v2(0)
    }

    fn cuCtxSynchronize_v2(handle: u64) {
        streams::synchronize(by_handle(handle)?)
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        // Either may be null.
        let ask = |first| Out::collect(|second| calls::cuCtxGetStreamPriorityRange(first, second));
        Out::collect(|first| ask(first).map(|value| greatest.set_optional(value)))
            .map(|value| least.set_optional(value))
    }

    fn cuCtxEnablePeerAccess(peer: u64, flags: u32) {
        ensure(flags == 0, Error::INVALID_VALUE)?;
        enable_peer(current()?, by_handle(peer)?)
    }

    fn cuCtxDisablePeerAccess(peer: u64) {
        let (visitor, owner) = (current()?, by_handle(peer)?);
        ensure(visitor.memo.lock().peers.remove(&peer), Error::PEER_ACCESS_NOT_ENABLED)?;
        streams::synchronize(visitor).and_then(|()| grant(owner.device, visitor.device, false))
    }
}
