//! Descriptions of simulated machines: what the launcher writes and the simulated driver reads.

mod names;
mod pcie;
pub mod presets;
mod validate;

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use names::{bus_id_text, uuid_text};
pub use pcie::{Distance, HostBridge, Pcie, Upstream};
pub use validate::InvalidMachine;

/// Names the directory that the processes of one simulated machine share.
pub const DIRECTORY_VARIABLE: &str = "GPULANE_SIM_DIR";
/// The [`Machine`] as JSON, in that directory.
pub const MACHINE_FILE: &str = "machine.json";

/// A PCI address: domain, bus, device and function.
pub type BusId = (u32, u8, u8, u8);

/// One simulated host.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    /// What output calls it.
    pub name: String,
    /// In CUDA's default order. NVML lists them by bus id.
    pub gpus: Vec<Gpu>,
    /// The network cards.
    pub nics: Vec<Nic>,
    /// The family and model of an x86 CPU, as Linux numbers them.
    pub cpu: Option<(u32, u32)>,
    /// The CPUs of each NUMA node.
    pub numa_nodes: Vec<Vec<u32>>,
    /// The roots of the PCIe tree.
    pub host_bridges: Vec<HostBridge>,
    /// Each PCIe switch's link towards the CPU. A switch comes after the one that it hangs from.
    pub pcie_switches: Vec<Pcie>,
    /// The NVSwitches that the host can see.
    pub nvswitches: Vec<BusId>,
    /// Whether NVML fails to start, as in a container that was not given it.
    pub without_nvml: bool,
    /// Whether CUDA lists MIG slices as drivers before 570 do: a single one, and then no whole GPU.
    pub single_mig_slice: bool,
}

/// One GPU or MIG slice.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// As the driver spells it.
    pub name: String,
    /// As `cuDeviceGetUuid_v2` gives it.
    pub uuid: [u8; 16],
    /// For a MIG slice, the UUID of the whole GPU.
    pub mig_parent: Option<[u8; 16]>,
    /// For a MIG slice that shares its GPU instance with other compute instances, that instance's id on the GPU.
    pub shared_gpu_instance: Option<u32>,
    /// Its PCI address, which the MIG slices of one GPU share.
    pub bus_id: BusId,
    /// Major and minor.
    pub compute_capability: (u32, u32),
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The other GPUs, by index in [`Machine::gpus`], whose memory it can map.
    pub peers: Vec<usize>,
    /// Its place in the PCIe tree.
    pub pcie: Pcie,
    /// By link number. With none, NVML's NVLink calls say "not supported".
    pub nvlinks: Vec<NvLink>,
    /// Its NVLink-C2C to a Grace CPU: the number of links, and the MB/s of one.
    pub c2c: Option<(u32, u32)>,
}

/// One NVLink of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvLink {
    /// The generation: 1 for P100, 2 for V100, 3 for A100, 4 for H100, 5 for B200.
    pub version: u32,
    /// False for a link that is dead or not wired.
    pub active: bool,
    /// What it leads to.
    pub far_end: FarEnd,
}

/// What an NVLink leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FarEnd {
    /// By index in [`Machine::gpus`].
    Gpu(usize),
    /// By index in [`Machine::nvswitches`].
    Switch(usize),
    /// An NVSwitch that is not on this host's PCI bus, as in a virtual machine.
    HiddenSwitch,
    /// A POWER CPU.
    Cpu,
}

/// One network card.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    /// The name of its RDMA device (`mlx5_0`), or else of its interface (`eth0`).
    pub name: String,
    /// Its PCI address.
    pub bus_id: BusId,
    /// Its place in the PCIe tree.
    pub pcie: Pcie,
    /// The port's rate in gigabits a second.
    pub gigabits: u32,
    /// Whether it is an RDMA device.
    pub rdma: bool,
}

impl Machine {
    /// The machine that this process was launched on.
    pub fn from_environment() -> io::Result<Self> {
        let directory = std::env::var_os(DIRECTORY_VARIABLE)
            .ok_or_else(|| io::Error::other(format!("{DIRECTORY_VARIABLE} is not set")))?;
        let text = std::fs::read(Path::new(&directory).join(MACHINE_FILE))?;
        Ok(serde_json::from_slice(&text)?)
    }
}
