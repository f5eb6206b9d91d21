//! The handles that the program holds. No value is given twice, so a stale one is an error and not another object.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpulane_abi::error::{Error, Result};
use hashbrown::HashMap;
use parking_lot::RwLock;

use crate::client;
use crate::context::Context;

/// A kind that only the client knows. As a stream, a context's handle means its legacy stream.
pub const CONTEXT: u8 = u8::MAX;

static OBJECTS: LazyLock<RwLock<HashMap<u64, (u8, &'static Context)>>> = LazyLock::new(RwLock::default);

/// They look like pointers, and lie where a program has no code: the runtime names a kernel by its stub's address.
pub fn fresh() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x0800_0000_0000);
    NEXT.fetch_add(64, Relaxed)
}

pub fn add(handle: u64, kind: u8, context: &'static Context) {
    OBJECTS.write().insert(handle, (kind, context));
}

pub fn owner(handle: u64, kind: u8) -> Result<&'static Context> {
    client::get()?;
    OBJECTS
        .read()
        .get(&handle)
        .filter(|object| object.0 == kind)
        .map(|object| object.1)
        .ok_or(Error::INVALID_HANDLE)
}

pub fn remove(handle: u64) {
    OBJECTS.write().remove(&handle);
}

pub fn remove_all_of(context: &Context) {
    OBJECTS.write().retain(|_, (kind, owner)| *kind == CONTEXT || *owner != context);
}
