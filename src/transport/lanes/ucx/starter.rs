//! Starting UCX for a worker, at its first connection on the ucx lane. That takes long, so no worker may be locked.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::control_socket::{Call, ControlSocket};
use super::handle::UcxHandle;
use crate::Result;
use crate::transport::context_info::ContextInfo;
use crate::transport::lanes::{Hello, Link};
use crate::transport::refusals;
use crate::transport::signal::Signal;

pub(crate) struct UcxStarter {
    info: Arc<ContextInfo>,
    signal: Arc<Signal>,
    handle: OnceLock<Arc<UcxHandle>>,
    starting: Mutex<()>,
}

impl UcxStarter {
    pub fn new(info: Arc<ContextInfo>, signal: Arc<Signal>) -> Arc<Self> {
        Arc::new(Self { info, signal, handle: OnceLock::new(), starting: Mutex::new(()) })
    }

    /// The handle, if UCX has been started. It never waits.
    #[inline]
    pub fn get(&self) -> Option<&Arc<UcxHandle>> {
        self.handle.get()
    }

    /// Starts UCX unless that has been done. After a failure, the next call tries again.
    pub fn start(&self) -> Result<&Arc<UcxHandle>> {
        let _one_at_a_time = self.starting.lock();
        match self.get() {
            Some(handle) => Ok(handle),
            None => {
                UcxHandle::open(&self.info, &self.signal).map(|handle| self.handle.get_or_init(|| handle))
            }
        }
    }

    /// Grants a caller's connection, or else tells the caller and the log why not. The signal already watches `control`.
    pub fn answer(&self, control: ControlSocket, call: Call) -> Option<(Hello, Box<dyn Link>)> {
        let caller = call.hello.address.clone();
        let handle = self.start().inspect_err(|error| control.refuse(error));
        handle
            .and_then(|handle| handle.answer(control, call))
            .map_err(|error| refusals::log(caller, error))
            .ok()
    }
}
