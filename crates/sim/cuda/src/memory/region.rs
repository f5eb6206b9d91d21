//! One allocation, import or mapping, and who may touch it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use super::{Lease, Mapping, Pool};
use crate::abi::{AccessDescription, AllocationProperties, Handle, rights};
use crate::context::Context;
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::ledger::Block;

/// `CU_MEMHOSTREGISTER_PORTABLE` and `CU_MEMHOSTREGISTER_READ_ONLY`.
const REGISTER_PORTABLE: u32 = 1;
const REGISTER_READ_ONLY: u32 = 8;
/// `CU_MEMHOSTALLOC_WRITECOMBINED`.
const WRITE_COMBINED: u32 = 4;

/// Whether this process's writes into another GPU's pool memory have no effect, as on one driver. A test sets it.
pub static LOSE_POOL_WRITES: AtomicBool = AtomicBool::new(false);

/// The access rights that each GPU of the machine was given.
#[derive(Default)]
pub struct Rights(RwLock<BTreeMap<usize, u32>>);

impl Rights {
    pub fn of(&self, gpu: usize) -> u32 {
        self.0.read().get(&gpu).copied().unwrap_or(rights::NONE)
    }

    pub fn set(&self, gpu: usize, rights: u32) {
        self.0.write().insert(gpu, rights);
    }

    /// Applies a caller's list to memory that is on the GPU `home`.
    pub fn grant(&self, driver: &Driver, home: usize, list: &[AccessDescription]) -> Result {
        for entry in list {
            let device = driver.device_at(entry.location)?;
            ensure(
                matches!(entry.rights, rights::NONE | rights::READ | rights::READ_WRITE),
                Error::INVALID_VALUE,
            )?;
            ensure(entry.rights == rights::NONE || device.reaches(home), Error::INVALID_DEVICE)?;
            self.set(device.gpu, entry.rights);
        }
        Ok(())
    }
}

/// Memory from `cuMemCreate`.
pub struct Physical {
    pub handle: Handle,
    pub block: Block,
    pub properties: AllocationProperties,
    pub imported: bool,
    /// References through the handle; mappings hold their own.
    pub references: Mutex<u32>,
}

pub enum Kind {
    /// From `cuMemAlloc`.
    Plain {
        context: &'static Context,
        block: Block,
    },
    /// From `cuIpcOpenMemHandle`.
    Opened {
        context: &'static Context,
        block: Block,
        opens: AtomicU32,
    },
    /// From a pool. It has a block if the pool is exportable, and no lease if it is imported.
    Pooled {
        pool: Arc<Pool>,
        block: Option<Block>,
        lease: Option<Lease>,
        /// If it is imported, its address in its owner.
        origin: u64,
    },
    /// From `cuMemMap`.
    Mapped {
        physical: Arc<Physical>,
        rights: Rights,
    },
    Managed {
        context: &'static Context,
    },
    Pinned {
        context: &'static Context,
        flags: u32,
    },
    Registered {
        context: &'static Context,
        flags: u32,
    },
}

pub struct Region {
    pub start: u64,
    pub len: u64,
    pub buffer_id: u64,
    /// Where the driver finds the bytes.
    pub host: u64,
    _storage: Option<Mapping>,
    pub kind: Kind,
    pub sync_memops: AtomicBool,
    /// A free has been asked for, though a stream may not have come to it.
    pub freed: AtomicBool,
}

impl Region {
    pub fn new(start: u64, len: u64, host: u64, storage: Option<Mapping>, kind: Kind) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let (buffer_id, sync_memops, freed) = (NEXT_ID.fetch_add(1, Relaxed), false.into(), false.into());
        Arc::new(Self { start, len, buffer_id, host, _storage: storage, kind, sync_memops, freed })
    }

    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// The context with which it ends. Pools and mappings belong to none.
    pub fn context(&self) -> Option<&'static Context> {
        match self.kind {
            Kind::Plain { context, .. }
            | Kind::Opened { context, .. }
            | Kind::Managed { context }
            | Kind::Pinned { context, .. }
            | Kind::Registered { context, .. } => Some(context),
            Kind::Pooled { .. } | Kind::Mapped { .. } => None,
        }
    }

    /// The GPU that holds it, unless the CPU can read it.
    pub fn gpu(&self) -> Option<usize> {
        match &self.kind {
            Kind::Plain { block, .. } | Kind::Opened { block, .. } => Some(block.gpu()),
            Kind::Pooled { pool, .. } => Some(pool.gpu),
            Kind::Mapped { physical, .. } => Some(physical.block.gpu()),
            Kind::Managed { .. } | Kind::Pinned { .. } | Kind::Registered { .. } => None,
        }
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned { .. } | Kind::Registered { .. })
    }

    pub fn is_import(&self) -> bool {
        match &self.kind {
            Kind::Opened { .. } | Kind::Pooled { lease: None, .. } => true,
            Kind::Mapped { physical, .. } => physical.imported,
            _ => false,
        }
    }

    /// cuda.h gives such memory another address on the GPU, so kernels cannot use the host's.
    pub fn is_write_combined(&self) -> bool {
        matches!(self.kind, Kind::Pinned { flags, .. } if flags & WRITE_COMBINED != 0)
    }

    /// Whether writes to it from this GPU succeed without effect.
    pub fn loses_writes_from(&self, driver: &Driver, gpu: usize) -> bool {
        let pool_fault = matches!(self.kind, Kind::Pooled { .. }) && LOSE_POOL_WRITES.load(Relaxed);
        self.gpu().is_some_and(|home| driver.ledger.loses_writes(gpu, home) || (pool_fault && home != gpu))
    }

    /// What a kernel of `user` may do with it.
    pub fn kernel_rights(&self, user: &Context) -> u32 {
        let all_if = |allowed| if allowed { rights::READ_WRITE } else { rights::NONE };
        match &self.kind {
            Kind::Plain { context, .. } => {
                all_if(*context == user || user.peers.read().contains(&context.handle))
            }
            Kind::Opened { context, .. } => all_if(*context == user),
            Kind::Pooled { pool, .. } => pool.rights.of(user.gpu),
            Kind::Mapped { rights, .. } => rights.of(user.gpu),
            Kind::Managed { .. } | Kind::Pinned { .. } => all_if(!self.is_write_combined()),
            Kind::Registered { context, flags } => {
                let most = if flags & REGISTER_READ_ONLY == 0 { rights::READ_WRITE } else { rights::READ };
                most & all_if(*context == user || flags & REGISTER_PORTABLE != 0)
            }
        }
    }

    /// What a copy on a stream of `user` may do with it. The driver stages what it cannot reach, as
    /// long as the memory's own GPU can.
    pub fn copy_rights(&self, user: &Context) -> u32 {
        match &self.kind {
            Kind::Mapped { physical, rights } => rights.of(user.gpu) | rights.of(physical.block.gpu()),
            Kind::Pooled { pool, .. } => pool.rights.of(user.gpu) | pool.rights.of(pool.gpu),
            _ => rights::READ_WRITE,
        }
    }

    /// Overwrites the first bytes, at most `limit`, so that code which relies on them fails.
    pub fn scribble(&self, byte: u8, limit: u64) {
        // SAFETY: `host` has `len` writable bytes for as long as the region lives.
        unsafe { (self.host as *mut u8).write_bytes(byte, self.len.min(limit) as usize) };
    }

    /// New memory is not zero on a real GPU. One page shows that and keeps large allocations sparse.
    pub fn scribble_as_new(&self) {
        self.scribble(0xCD, super::PAGE);
    }
}
