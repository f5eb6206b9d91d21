//! Writes the part of `/sys` that describes a machine's PCI devices, network cards and NUMA nodes.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use gpulane_machine::{BusId, Machine, Nic, Pcie, Upstream, bus_id_text};

/// A PCI class and vendor, as the PCI ID database lists them.
type Kind = (u32, u16);
const ROOT_PORT: Kind = (0x060400, 0x8086);
const SWITCH_PORT: Kind = (0x060400, 0x10b5);
const GPU: Kind = (0x030200, 0x10de);
const NVSWITCH: Kind = (0x068000, 0x10de);
const INFINIBAND: Kind = (0x020700, 0x15b3);
const ETHERNET: Kind = (0x020000, 0x8086);

pub(crate) fn write(machine: &Machine, root: &Path) -> io::Result<()> {
    fs::create_dir_all(root.join("bus/pci/devices"))?;
    let devices = machine.gpus.iter().map(|gpu| gpu.bus_id).chain(machine.nics.iter().map(|nic| nic.bus_id));
    let taken = devices.chain(machine.nvswitches.iter().copied()).map(|(domain, bus, ..)| (domain, bus));
    let mut tree = Tree { machine, root, taken: taken.collect(), next_bus: 0, hubs: HashMap::new() };

    let mut written = HashSet::new();
    // MIG slices are one PCI device.
    for gpu in machine.gpus.iter().filter(|gpu| written.insert(gpu.bus_id)) {
        let path = tree.plug(gpu.bus_id, GPU, &gpu.pcie)?;
        // An idle GPU slows its link down.
        tree.attribute(&path, "current_link_speed", speed(1))?;
    }
    for &bus_id in &machine.nvswitches {
        tree.plug(bus_id, NVSWITCH, &Pcie { width: 2, ..Pcie::default() })?;
    }
    machine.nics.iter().try_for_each(|nic| tree.nic(nic))?;
    tree.cpus()
}

/// A host bridge or switch: where its ports go.
struct Hub {
    path: PathBuf,
    bus: (u32, u8),
    ports: u32,
}

/// Paths are relative to `root`. The description gives bridges no addresses, so they get unused ones.
struct Tree<'a> {
    machine: &'a Machine,
    root: &'a Path,
    taken: HashSet<(u32, u8)>,
    next_bus: u32,
    hubs: HashMap<Upstream, Hub>,
}

impl Tree<'_> {
    fn free_bus(&mut self) -> (u32, u8) {
        loop {
            let bus = (self.next_bus >> 8, self.next_bus as u8);
            self.next_bus += 1;
            if self.taken.insert(bus) {
                return bus;
            }
        }
    }

    fn new_hub(&mut self, upstream: Upstream) -> io::Result<Hub> {
        let (domain, bus) = self.free_bus();
        Ok(match upstream {
            Upstream::HostBridge(_) => Hub {
                path: format!("devices/pci{domain:04x}:{bus:02x}").into(),
                bus: (domain, bus),
                ports: 0,
            },
            Upstream::Switch(index) => {
                let path = self.plug((domain, bus, 0, 0), SWITCH_PORT, &self.machine.pcie_switches[index])?;
                Hub { path, bus: self.free_bus(), ports: 0 }
            }
        })
    }

    /// Adds a device, the port that it is plugged into, and whatever is still missing above that.
    fn plug(&mut self, bus_id: BusId, kind: Kind, pcie: &Pcie) -> io::Result<PathBuf> {
        let mut hub = match self.hubs.remove(&pcie.upstream) {
            Some(hub) => hub,
            None => self.new_hub(pcie.upstream)?,
        };
        // A bus has 32 devices of 8 functions.
        if hub.ports == 256 {
            (hub.bus, hub.ports) = (self.free_bus(), 0);
        }
        let port_id = (hub.bus.0, hub.bus.1, (hub.ports % 32) as u8, (hub.ports / 32) as u8);
        let port_kind = if matches!(pcie.upstream, Upstream::Switch(_)) { SWITCH_PORT } else { ROOT_PORT };
        let port = self.device(&hub.path, port_id, port_kind, pcie)?;
        hub.ports += 1;
        self.hubs.insert(pcie.upstream, hub);
        self.device(&port, bus_id, kind, pcie)
    }

    fn device(
        &self,
        parent: &Path,
        bus_id: BusId,
        (class, vendor): Kind,
        pcie: &Pcie,
    ) -> io::Result<PathBuf> {
        let name = bus_id_text(bus_id);
        let path = parent.join(&name);
        fs::create_dir_all(self.root.join(&path))?;
        let node = self.machine.numa_node(pcie).map_or(-1, |node| node as i64);
        for (attribute, value) in [
            ("class", format!("{class:#08x}")),
            ("vendor", format!("{vendor:#06x}")),
            ("numa_node", node.to_string()),
            ("local_cpulist", cpu_list(self.machine.local_cpus(pcie))),
            ("max_link_speed", speed(pcie.generation).into()),
            ("current_link_speed", speed(pcie.generation).into()),
            ("max_link_width", pcie.width.to_string()),
            ("current_link_width", pcie.width.to_string()),
        ] {
            self.attribute(&path, attribute, &value)?;
        }
        symlink(Path::new("../../..").join(&path), self.root.join("bus/pci/devices").join(&name))
            .map_err(|error| io::Error::new(error.kind(), format!("PCI device {name}: {error}")))?;
        Ok(path)
    }

    fn nic(&mut self, nic: &Nic) -> io::Result<()> {
        let (kind, class) = if nic.rdma { (INFINIBAND, "infiniband") } else { (ETHERNET, "net") };
        let path = self.plug(nic.bus_id, kind, &nic.pcie)?.join(class).join(&nic.name);
        let (listing, port) = (self.root.join("class").join(class), path.join("ports/1"));
        fs::create_dir_all(&listing)?;
        fs::create_dir_all(self.root.join(if nic.rdma { &port } else { &path }))?;
        symlink(Path::new("../..").join(&path), listing.join(&nic.name))?;
        symlink(Path::new("../../..").join(bus_id_text(nic.bus_id)), self.root.join(&path).join("device"))?;
        if nic.rdma {
            self.attribute(&port, "rate", &format!("{} Gb/sec (4X)", nic.gigabits))?;
            self.attribute(&port, "state", "4: ACTIVE")?;
            self.attribute(&port, "link_layer", "InfiniBand")
        } else {
            self.attribute(&path, "speed", &(u64::from(nic.gigabits) * 1000).to_string())?;
            self.attribute(&path, "operstate", "up")
        }
    }

    fn cpus(&self) -> io::Result<()> {
        let list = |directory: &str, name, cpus| {
            let path = Path::new("devices/system").join(directory);
            fs::create_dir_all(self.root.join(&path))?;
            self.attribute(&path, name, &cpu_list(cpus))
        };
        for (node, cpus) in self.machine.numa_nodes.iter().enumerate() {
            list(&format!("node/node{node}"), "cpulist", cpus.clone())?;
        }
        list("node", "online", (0..self.machine.numa_nodes.len() as u32).collect())?;
        list("cpu", "online", self.machine.numa_nodes.concat())?;
        let Some((family, model)) = self.machine.cpu else { return Ok(()) };
        let alias = format!("cpu:type:x86,ven0000fam{family:04X}mod{model:04X}:feature:,0000");
        self.attribute(Path::new("devices/system/cpu"), "modalias", &alias)
    }

    fn attribute(&self, directory: &Path, name: &str, value: &str) -> io::Result<()> {
        fs::write(self.root.join(directory).join(name), format!("{value}\n"))
    }
}

/// As Linux spells each PCIe generation's rate.
fn speed(generation: u32) -> &'static str {
    match generation {
        1 => "2.5 GT/s PCIe",
        2 => "5.0 GT/s PCIe",
        3 => "8.0 GT/s PCIe",
        4 => "16.0 GT/s PCIe",
        5 => "32.0 GT/s PCIe",
        6 => "64.0 GT/s PCIe",
        _ => "Unknown",
    }
}

/// `0-19,40-59`.
fn cpu_list(mut cpus: Vec<u32>) -> String {
    cpus.sort_unstable();
    let runs = cpus.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use gpulane_machine::presets;

    use super::*;

    #[test]
    fn a_dgx1_has_its_switches_numa_nodes_and_cards() {
        let root = tempfile::tempdir().unwrap();
        write(&presets::dgx1_v100(), root.path()).unwrap();
        let resolve = |path: &str| root.path().join(path).canonicalize().unwrap();
        let gpu = |bus: &str| resolve(&format!("bus/pci/devices/0000:{bus}:00.0"));
        let read = |bus, name: &str| fs::read_to_string(gpu(bus).join(name)).unwrap();
        let above = |path: PathBuf, levels| path.ancestors().nth(levels).unwrap().to_owned();

        assert_eq!(above(gpu("06"), 2), above(gpu("07"), 2));
        assert_eq!(above(gpu("06"), 2), above(resolve("class/infiniband/mlx5_0/device"), 2));
        assert_ne!(above(gpu("06"), 3), above(gpu("0a"), 3));
        assert_eq!(above(gpu("06"), 4), above(gpu("0a"), 4));
        assert_ne!(above(gpu("06"), 4), above(gpu("85"), 4));
        assert_eq!(read("85", "local_cpulist"), "20-39,60-79\n");
        assert_eq!(read("85", "numa_node"), "1\n");
        assert_eq!(read("85", "class"), "0x030200\n");
        assert_eq!(read("85", "max_link_speed"), "8.0 GT/s PCIe\n");
        assert_eq!(read("85", "current_link_speed"), "2.5 GT/s PCIe\n");
    }

    #[test]
    fn every_preset_lists_each_of_its_gpus() {
        for (name, _) in presets::NAMES {
            let machine = presets::by_name(&name.replace('N', "300")).unwrap();
            let root = tempfile::tempdir().unwrap();
            write(&machine, root.path()).unwrap();
            for gpu in &machine.gpus {
                let vendor = root.path().join("bus/pci/devices").join(bus_id_text(gpu.bus_id)).join("vendor");
                assert_eq!(fs::read_to_string(vendor).unwrap(), "0x10de\n");
            }
        }
    }
}
