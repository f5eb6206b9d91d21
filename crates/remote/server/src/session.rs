//! What a session holds, and one call on it.

use std::sync::Arc;

use gpulane_abi::error::{Error, Result};
use gpulane_remote_protocol::wire::{BlasSettings, Reader};
use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};

use crate::contexts::Context;
use crate::memory::Memory;
use crate::modules::Function;
use crate::outbox::Outbox;
use crate::peers::Peers;

/// One of the driver's or cuBLAS's handles.
pub type Raw = usize;

#[derive(Clone, Copy)]
pub struct Object {
    pub kind: u8,
    pub raw: Raw,
    pub context: u32,
}

#[derive(Default)]
pub struct Session {
    /// CUDA's numbers for the GPUs that are offered.
    pub ordinals: Vec<i32>,
    pub quota: Option<u64>,
    pub contexts: RwLock<HashMap<u32, Arc<Context>>>,
    /// By the client's handle, as are the next two.
    pub objects: RwLock<HashMap<u64, Object>>,
    pub functions: RwLock<HashMap<u64, Arc<Function>>>,
    /// What each cuBLAS handle was last set to.
    pub blas: Mutex<HashMap<u64, BlasSettings>>,
    pub memory: Memory,
    pub outbox: Arc<Outbox>,
    pub peers: Peers,
}

impl Session {
    pub fn ordinal(&self, gpu: u32) -> Result<i32> {
        self.ordinals.get(gpu as usize).copied().ok_or(Error::INVALID_DEVICE)
    }

    pub fn object(&self, id: u64, kind: u8) -> Result<Object> {
        self.objects
            .read()
            .get(&id)
            .copied()
            .filter(|object| object.kind == kind)
            .ok_or(Error::INVALID_HANDLE)
    }
}

pub struct Call<'a> {
    pub session: &'a Session,
    /// It is current on this thread.
    pub context: Option<Arc<Context>>,
    pub input: Reader<'a>,
    pub reply: &'a mut Vec<u8>,
    /// For cuBLAS: whether the next scalar, and the one after it, are in GPU memory.
    pub scalars_on_device: [bool; 2],
}

impl Call<'_> {
    pub fn context(&self) -> Result<&Arc<Context>> {
        self.context.as_ref().ok_or(Error::INVALID_CONTEXT)
    }

    /// Lists a new object of this call's context.
    pub fn add(&self, id: u64, kind: u8, raw: Raw) -> Result {
        self.session.objects.write().insert(id, Object { kind, raw, context: self.context()?.id });
        Ok(())
    }
}
