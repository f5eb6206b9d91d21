//! Where a context stands: its host, its GPU and its settings.

use std::sync::{Arc, OnceLock};

use super::address::{Address, Fields, PeerGpu};
use super::config::Config;
use super::protocol::{VERSION, WorkerId};
use crate::process::variable;
use crate::topology::{Gpu, PeerSysDevice, Topology};
use crate::{Error, Result, process};

const MAX_HOST_ID: usize = 255;

/// What all contexts of the process share.
pub(crate) struct Machine {
    pub topology: Topology,
    pub host: String,
    host_name: String,
}

impl Machine {
    pub fn get() -> Result<&'static Self> {
        static MACHINE: OnceLock<Machine> = OnceLock::new();
        process::refuse_fork()?;
        if let Some(machine) = MACHINE.get() {
            return Ok(machine);
        }
        // This also arranges for a later fork to be noticed.
        process::id();
        let (host, topology) = (host_id()?, Topology::discover()?);
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Ok(MACHINE.get_or_init(|| Self { topology, host, host_name }))
    }

    /// The GPUs that CUDA shows. Their sys_devices equal their ordinals.
    pub fn visible(&self) -> &[Gpu] {
        let gpus = self.topology.gpus();
        &gpus[..gpus.partition_point(|gpu| gpu.cuda_ordinal().is_some())]
    }
}

fn host_id() -> Result<String> {
    const NAME: &str = "GPULANE_HOST_ID";
    match variable(NAME).map(|id| id.to_string_lossy().into_owned()) {
        Some(value) if value.len() > MAX_HOST_ID => {
            Err(Error::Config { name: NAME, value, expected: format!("at most {MAX_HOST_ID} bytes long") })
        }
        Some(id) => Ok(id),
        None => std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .map(|id| id.trim().to_owned())
            .map_err(|cause| Error::io(format!("read the boot id (set {NAME} instead)"), cause)),
    }
}

pub(crate) struct ContextInfo {
    pub machine: &'static Machine,
    /// `None` for a host-only context.
    pub gpu: Option<&'static Gpu>,
    pub config: Config,
}

impl ContextInfo {
    pub fn address(&self, worker: WorkerId) -> Address {
        let number = |gpu: &Gpu| PeerSysDevice::from_index(gpu.sys_device().index());
        let entry = |gpu: &Gpu| PeerGpu { sys_device: number(gpu), bus_id: gpu.bus_id(), uuid: gpu.uuid() };
        Address(Arc::new(Fields {
            protocol: VERSION,
            lanes: self.config.lanes,
            host: self.machine.host.clone(),
            host_name: self.machine.host_name.clone(),
            pid: std::process::id(),
            process: process::id(),
            worker,
            tcp_addresses: Vec::new(),
            device: self.gpu.map(number),
            gpus: self.machine.visible().iter().map(entry).collect(),
        }))
    }
}
