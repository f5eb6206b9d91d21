//! The PCIe tree.

use serde::{Deserialize, Serialize};

use crate::Machine;

/// A root of the PCIe tree.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostBridge {
    /// By index in [`Machine::numa_nodes`]. Many virtual machines do not say.
    pub numa_node: Option<usize>,
}

/// The link from a device or switch towards the CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pcie {
    /// What it is plugged into.
    pub upstream: Upstream,
    /// The generation that it is capable of. An idle GPU reports 1 as its current one.
    pub generation: u32,
    /// The number of lanes.
    pub width: u32,
}

impl Default for Pcie {
    fn default() -> Self {
        Self { upstream: Upstream::HostBridge(0), generation: 3, width: 16 }
    }
}

/// Something with PCIe slots.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Upstream {
    /// By index in [`Machine::host_bridges`]. One that is not listed there has no NUMA node.
    HostBridge(usize),
    /// By index in [`Machine::pcie_switches`].
    Switch(usize),
}

/// The widest thing that the PCIe path between two devices crosses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// nvidia-smi's `PIX`.
    OneSwitch,
    /// `PXB`.
    Switches,
    /// `PHB`.
    HostBridge,
    /// `NODE`.
    NumaNode,
    /// `SYS`.
    System,
}

impl Machine {
    /// The switches above a device, nearest first, and last its host bridge.
    fn ancestors(&self, device: &Pcie) -> impl Iterator<Item = Upstream> {
        let above = |upstream: &Upstream| match *upstream {
            Upstream::Switch(index) => self.pcie_switches.get(index).map(|switch| switch.upstream),
            Upstream::HostBridge(_) => None,
        };
        std::iter::successors(Some(device.upstream), above).take(self.pcie_switches.len() + 1)
    }

    /// The NUMA node that a device belongs to, if the machine says.
    pub fn numa_node(&self, device: &Pcie) -> Option<usize> {
        match self.ancestors(device).last()? {
            Upstream::HostBridge(index) => self.host_bridges.get(index)?.numa_node,
            Upstream::Switch(_) => None,
        }
    }

    /// The CPUs of a device's NUMA node, or all of them if it has none.
    pub fn local_cpus(&self, device: &Pcie) -> Vec<u32> {
        let node = self.numa_node(device).and_then(|node| self.numa_nodes.get(node));
        let mut cpus = node.cloned().unwrap_or_else(|| self.numa_nodes.concat());
        cpus.sort_unstable();
        cpus
    }

    /// How far apart two devices are.
    pub fn distance(&self, a: &Pcie, b: &Pcie) -> Distance {
        match self.ancestors(a).find(|above_a| self.ancestors(b).any(|above_b| above_b == *above_a)) {
            Some(Upstream::Switch(_)) if a.upstream == b.upstream => Distance::OneSwitch,
            Some(Upstream::Switch(_)) => Distance::Switches,
            Some(Upstream::HostBridge(_)) => Distance::HostBridge,
            None if self.numa_node(a) == self.numa_node(b) => Distance::NumaNode,
            None => Distance::System,
        }
    }
}
