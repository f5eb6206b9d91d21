//! The client's contexts.

use std::cell::Cell;
use std::sync::Arc;

use gpulane_abi::error::{Error, Result, ensure};
use gpulane_remote_protocol::kind::*;
use parking_lot::Mutex;

use crate::arguments::Via;
use crate::session::{Call, Object, Raw};
use crate::staging::Staging;

pub struct Context {
    pub id: u32,
    pub raw: Raw,
    pub ordinal: i32,
    is_primary: bool,
    pub staging: Arc<Staging>,
    pub lt: Mutex<Option<Raw>>,
}

thread_local! {
    /// The id of this thread's context. The client gives no id twice.
    static CURRENT: Cell<u32> = const { Cell::new(0) };
}

impl Context {
    pub fn enter(&self) -> Result {
        if CURRENT.get() != self.id {
            call!(cuCtxSetCurrent(self.raw))?;
            CURRENT.set(self.id);
        }
        Ok(())
    }
}

/// For when something else may have changed this thread's context.
pub fn forget_current() {
    CURRENT.set(0);
}

pub fn create_context(call: &mut Call, (): Via, id: u32, gpu: u32, primary: u32, flags: u32) -> Result {
    let (ordinal, is_primary) = (call.session.ordinal(gpu)?, primary != 0);
    ensure(id != 0 && !call.session.contexts.read().contains_key(&id), Error::INVALID_VALUE)?;
    forget_current();
    let raw = if is_primary {
        (flags != 0).then(|| call!(cuDevicePrimaryCtxSetFlags_v2(ordinal, flags))).transpose()?;
        get!(cuDevicePrimaryCtxRetain(ordinal) as Raw)?
    } else {
        let raw = get!(cuCtxCreate_v2(flags, ordinal) as Raw)?;
        get!(cuCtxPopCurrent_v2() as Raw).map(|_| raw)?
    };
    let context = Context { id, raw, ordinal, is_primary, staging: Arc::default(), lt: Mutex::default() };
    call.session.contexts.write().insert(id, Arc::new(context));
    Ok(())
}

/// It ends each object by itself, as a primary context lives on if gpulane has used it for a copy between servers.
/// After a fault that fails, and the objects go with the context.
pub fn destroy_context(call: &mut Call, (): Via, id: u32) -> Result {
    let session = call.session;
    let context = session.contexts.write().remove(&id).ok_or(Error::INVALID_CONTEXT)?;
    let _ = context.enter().and_then(|()| call!(cuCtxSynchronize()));
    session.outbox.abandon(&context.staging);
    session.functions.write().retain(|_, function| function.context != id);
    let objects: Vec<_> = session.objects.write().extract_if(|_, object| object.context == id).collect();
    for (_, Object { kind, raw, .. }) in objects {
        let _ = match kind {
            STREAM => call!(cuStreamDestroy_v2(raw)),
            EVENT => call!(cuEventDestroy_v2(raw)),
            MODULE => call!(cuModuleUnload(raw)),
            GRAPH => call!(cuGraphDestroy(raw)),
            EXECUTABLE => call!(cuGraphExecDestroy(raw)),
            _ => call!(blas::cublasDestroy_v2(raw)),
        };
    }
    let _ = context.lt.lock().take().map(|handle| call!(lt::cublasLtDestroy(handle)));
    context.staging.free();
    let ended = if context.is_primary {
        call!(cuDevicePrimaryCtxRelease_v2(context.ordinal))
    } else {
        call!(cuCtxDestroy_v2(context.raw))
    };
    // Mappings belong to no context, and a faulted one would refuse to unmap them.
    forget_current();
    let _ = call!(cuCtxSetCurrent(0usize));
    session.memory.release(&session.peers, |range| range.context.id == id);
    ended
}
