//! Tables from opaque handles to objects.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;

use crate::abi::Handle;
use crate::error::{Error, Result};

/// A handle is never reused, so a stale one or one of another type is an error and not a crash.
pub fn fresh() -> Handle {
    // Aligned like a pointer, and clear of the special stream handles 0 to 2.
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}

pub struct Handles<T>(RwLock<BTreeMap<Handle, T>>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T: Clone> Handles<T> {
    pub fn add(&self, value: T) -> Handle {
        self.insert(fresh(), value)
    }

    pub fn insert(&self, handle: Handle, value: T) -> Handle {
        self.0.write().insert(handle, value);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<T> {
        self.0.read().get(&handle).cloned().ok_or(Error::INVALID_HANDLE)
    }

    pub fn remove(&self, handle: Handle) -> Result<T> {
        self.0.write().remove(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        self.0.write().retain(|_, value| keep(value));
    }

    pub fn all(&self) -> Vec<T> {
        self.0.read().values().cloned().collect()
    }
}
