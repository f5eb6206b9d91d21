//! The pools of the stream-ordered allocator.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;

use super::{GRANULE, Rights};
use crate::abi::{Handle, rights};
use crate::error::{Error, Result};
use crate::handles;
use crate::ledger::{Block, Ledger, Purpose};

pub struct Pool {
    pub handle: Handle,
    pub gpu: usize,
    /// What other processes know an exportable pool by.
    pub identity: Option<Block>,
    pub imported: bool,
    pub rights: Rights,
    /// Frees that are queued on streams.
    pub pending_frees: AtomicUsize,
    pub usage: Mutex<Usage>,
}

#[derive(Default)]
pub struct Usage {
    pub used: u64,
    pub used_high: u64,
    pub reserved_high: u64,
    pub release_threshold: u64,
    /// The three reuse policies, which are stored and have no effect.
    pub reuse_disabled: [bool; 3],
    /// What the pool counts against the GPU. An exportable pool has none: its allocations count.
    charges: Vec<Block>,
    charged: u64,
    /// Freed memory of an exportable pool, which serves its later allocations and is never given back.
    /// The count is exact. The block's size is whole pages, so sums of that would grow with each allocation.
    retained: Option<(u64, Block)>,
}

impl Usage {
    pub fn reserved(&self) -> u64 {
        self.charged.max(self.used + self.retained_bytes())
    }

    fn retained_bytes(&self) -> u64 {
        self.retained.as_ref().map_or(0, |&(bytes, _)| bytes)
    }

    fn retain(&mut self, ledger: &'static Ledger, gpu: usize, bytes: u64) {
        self.retained = None;
        let block = (bytes > 0).then(|| ledger.allocate(Purpose::Charge, gpu, bytes).ok()).flatten();
        self.retained = block.map(|block| (bytes, block));
    }

    /// Gives unused memory back to the GPU, keeping at least `keep` bytes.
    pub fn trim(&mut self, keep: u64) {
        while let Some(last) = self.charges.pop_if(|last| self.charged - last.size() >= keep.max(self.used)) {
            self.charged -= last.size();
        }
    }
}

/// Bytes that a pool has handed out.
pub struct Lease {
    pool: Arc<Pool>,
    ledger: &'static Ledger,
    len: u64,
}

impl Pool {
    fn new(gpu: usize, identity: Option<Block>, imported: bool) -> Arc<Self> {
        let (handle, rights) = (handles::fresh(), Rights::default());
        rights.set(gpu, rights::READ_WRITE);
        Arc::new(Self {
            handle,
            gpu,
            identity,
            imported,
            rights,
            pending_frees: 0.into(),
            usage: Mutex::default(),
        })
    }

    pub fn local(gpu: usize, identity: Option<Block>) -> Arc<Self> {
        Self::new(gpu, identity, false)
    }

    pub fn imported(identity: Block) -> Arc<Self> {
        Self::new(identity.gpu(), Some(identity), true)
    }

    /// Accounts for an allocation, and gives its block if other processes may map it.
    pub fn lease(self: &Arc<Self>, ledger: &'static Ledger, len: u64) -> Result<(Lease, Option<Block>)> {
        let mut usage = self.usage.lock();
        let used = usage.used.checked_add(len).ok_or(Error::OUT_OF_MEMORY)?;
        let retained = usage.retained_bytes();
        usage.retain(ledger, self.gpu, retained.saturating_sub(len));
        let block = self.identity.as_ref().map(|_| ledger.allocate(Purpose::Pooled, self.gpu, len));
        let block = block.transpose().inspect_err(|_| usage.retain(ledger, self.gpu, retained))?;
        if block.is_none() && used > usage.charged {
            let more =
                (used - usage.charged).checked_next_multiple_of(GRANULE).ok_or(Error::OUT_OF_MEMORY)?;
            usage.charges.push(ledger.allocate(Purpose::Charge, self.gpu, more)?);
            usage.charged += more;
        }
        usage.used = used;
        usage.used_high = usage.used_high.max(used);
        usage.reserved_high = usage.reserved_high.max(usage.reserved());
        Ok((Lease { pool: self.clone(), ledger, len }, block))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = self.pool.usage.lock();
        usage.used -= self.len;
        if self.pool.identity.is_some() {
            let retained = usage.retained_bytes() + self.len;
            usage.retain(self.ledger, self.pool.gpu, retained);
        }
        let keep = usage.release_threshold;
        usage.trim(keep);
    }
}
