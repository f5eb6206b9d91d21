//! Checks that a description refers only to what it holds, so that its readers can index freely.

use std::collections::HashSet;
use std::fmt;

use crate::{FarEnd, Machine, Pcie, Upstream, uuid_text};

/// What is wrong with a [`Machine`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InvalidMachine(String);

impl fmt::Display for InvalidMachine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for InvalidMachine {}

impl Machine {
    /// Finds the first repeated UUID or dangling reference.
    pub fn validate(&self) -> Result<(), InvalidMachine> {
        let refuse = |problem: String| Err(InvalidMachine(problem));
        let dangles = |pcie: &Pcie, switches| matches!(pcie.upstream, Upstream::Switch(i) if i >= switches);
        let mut uuids = HashSet::new();
        for (index, gpu) in self.gpus.iter().enumerate() {
            let is_other_gpu = |other: usize| other != index && other < self.gpus.len();
            if !uuids.insert(gpu.uuid) {
                return refuse(format!("GPU {index} repeats the UUID {}", uuid_text(&gpu.uuid)));
            }
            if let Some(peer) = gpu.peers.iter().find(|&&peer| !is_other_gpu(peer)) {
                return refuse(format!("peer {peer} of GPU {index} is not another GPU"));
            }
            let leads_nowhere = |far_end| match far_end {
                FarEnd::Gpu(other) => !is_other_gpu(other),
                FarEnd::Switch(switch) => switch >= self.nvswitches.len(),
                FarEnd::HiddenSwitch | FarEnd::Cpu => false,
            };
            if let Some(link) = gpu.nvlinks.iter().position(|link| leads_nowhere(link.far_end)) {
                return refuse(format!("NVLink {link} of GPU {index} leads to no other device"));
            }
            if dangles(&gpu.pcie, self.pcie_switches.len()) {
                return refuse(format!("GPU {index} hangs from a PCIe switch that does not exist"));
            }
        }
        for nic in &self.nics {
            if dangles(&nic.pcie, self.pcie_switches.len()) {
                return refuse(format!("{} hangs from a PCIe switch that does not exist", nic.name));
            }
            // The name becomes a directory in the sysfs tree.
            if nic.name.is_empty() || nic.name.contains('/') || nic.name.starts_with('.') {
                return refuse(format!("{:?} is not the name of a network card", nic.name));
            }
        }
        for (index, switch) in self.pcie_switches.iter().enumerate() {
            if dangles(switch, index) {
                return refuse(format!("PCIe switch {index} hangs from one that does not come before it"));
            }
        }
        for (index, bridge) in self.host_bridges.iter().enumerate() {
            if bridge.numa_node.is_some_and(|node| node >= self.numa_nodes.len()) {
                return refuse(format!("host bridge {index} is on a NUMA node that does not exist"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::presets;

    #[test]
    fn each_broken_reference_is_named() {
        let problem = |damage: fn(&mut Machine)| {
            let mut machine = presets::dgx1_v100();
            damage(&mut machine);
            machine.validate().unwrap_err().to_string()
        };
        assert!(problem(|m| m.gpus[1].uuid = m.gpus[0].uuid).starts_with("GPU 1 repeats"));
        assert!(problem(|m| m.gpus[2].peers.push(8)).starts_with("peer 8 of GPU 2"));
        assert!(
            problem(|m| m.gpus[3].nvlinks[4].far_end = FarEnd::Switch(0)).starts_with("NVLink 4 of GPU 3")
        );
        assert!(problem(|m| m.gpus[4].pcie.upstream = Upstream::Switch(9)).starts_with("GPU 4 hangs"));
        assert!(problem(|m| m.pcie_switches[1].upstream = Upstream::Switch(1)).starts_with("PCIe switch 1"));
        assert!(problem(|m| m.nics[0].name = "a/b".into()).contains("\"a/b\""));
        assert!(problem(|m| m.numa_nodes.truncate(1)).starts_with("host bridge 1"));
    }
}
