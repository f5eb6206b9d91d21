//! What a worker's core shares with the rest of the library. None of it changes.

use std::sync::Arc;

use crate::memory::{Slot, Staging};
use crate::transport::config::Config;
use crate::transport::context_info::ContextInfo;
use crate::transport::protocol::WorkerId;
use crate::transport::signal::Signal;

pub struct Env {
    info: Arc<ContextInfo>,
    id: WorkerId,
    signal: Arc<Signal>,
    staging: Arc<Staging>,
}

impl Env {
    pub fn new(info: Arc<ContextInfo>, id: WorkerId, signal: Arc<Signal>) -> Self {
        Self { info, id, signal, staging: Staging::shared() }
    }

    #[inline]
    pub fn info(&self) -> &Arc<ContextInfo> {
        &self.info
    }

    #[inline]
    pub fn config(&self) -> &Config {
        &self.info.config
    }

    pub fn id(&self) -> WorkerId {
        self.id
    }

    #[inline]
    pub fn signal(&self) -> &Arc<Signal> {
        &self.signal
    }

    pub fn staging(&self) -> &Staging {
        &self.staging
    }

    /// Host memory for `len` staged bytes. It comes from the heap if the pool is full.
    pub fn host_slot(&self, len: usize) -> Slot {
        self.staging.take_host(len, self.config().host_staging)
    }
}
