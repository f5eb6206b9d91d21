//! The machines that have names.

use crate::{BusId, FarEnd, Gpu, HostBridge, Machine, Nic, NvLink, Pcie, Upstream};

/// Each name that [`by_name`] knows, with what it stands for.
pub const NAMES: &[(&str, &str)] = &[
    ("dgx1-v100", "8 V100s in an NVLink cube mesh; 12 of the 28 pairs have no peer access"),
    ("dgx2-v100", "16 V100s on 12 NVSwitches"),
    ("hgx-a100", "8 A100s on 6 NVSwitches"),
    ("hgx-h100", "8 H100s on 4 NVSwitches"),
    ("hgx-h100-vm", "the same in a virtual machine, which hides the NVSwitches and NUMA nodes"),
    ("hgx-h200", "8 H200s on 4 NVSwitches"),
    ("hgx-b200", "8 B200s on 2 NVSwitches"),
    ("gb200-4", "4 GB200s on two Grace CPUs: a tray of an NVL72, whose NVSwitches are in other trays"),
    ("h100-1", "one H100 in a virtual machine"),
    ("pcie-4", "4 A100s on two PCIe switches, with peer access and no NVLink"),
    ("no-p2p-2", "2 GeForce cards with no peer access"),
    ("mixed-3", "2 V100s and an A100, which CUDA lists first and NVML last"),
    ("mig-a100", "two MIG slices of one A100, and a whole one"),
    ("many-N", "N A100s on PCIe, eight to a switch, for N up to 4096"),
];

/// Other names that [`by_name`] takes, each with the machine that it is.
pub const ALIASES: &[(&str, &str)] = &[
    ("dgx-1", "dgx1-v100"),
    ("dgx1", "dgx1-v100"),
    ("dgx-v100", "dgx1-v100"),
    ("dgx-2", "dgx2-v100"),
    ("dgx2", "dgx2-v100"),
    ("dgx-a100", "hgx-a100"),
    ("dgx-h100", "hgx-h100"),
    ("dgx-h200", "hgx-h200"),
    ("dgx-b200", "hgx-b200"),
    ("h100", "h100-1"),
    ("gb200", "gb200-4"),
    ("dgx-gb200", "gb200-4"),
];

/// Well past any real machine; it keeps a mistyped number from filling the disk with sysfs files.
const MOST_GPUS: usize = 4096;

/// The machine called `name`, in any case, and with a space or `_` for a dash.
pub fn by_name(name: &str) -> Option<Machine> {
    let name = name.to_ascii_lowercase().replace([' ', '_'], "-");
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(&name[..], |(_, name)| name);
    Some(match name {
        "dgx1-v100" => dgx1_v100(),
        "dgx2-v100" => dgx2_v100(),
        "hgx-h100" => hgx_h100(),
        "hgx-h100-vm" => hgx_h100_vm(),
        "hgx-a100" => hgx_a100(),
        "hgx-h200" => hgx("hgx-h200", &H200, 4, &[4, 5, 5, 4]),
        "hgx-b200" => hgx("hgx-b200", &B200, 5, &[9, 9]),
        "gb200-4" => gb200_4(),
        "h100-1" => h100_1(),
        "pcie-4" => pcie_4(),
        "no-p2p-2" => no_p2p_2(),
        "mixed-3" => mixed_3(),
        "mig-a100" => mig_a100(),
        _ => many(name.strip_prefix("many-")?.parse().ok().filter(|&count| count <= MOST_GPUS)?),
    })
}

/// A UUID that is the same on every run and differs, from its first digits, for each `seed` and `index`.
pub fn uuid(seed: &str, index: usize) -> [u8; 16] {
    // FNV-1a's 128-bit offset and prime. The index goes first so that the text stirs it into every byte.
    let bytes = (index as u64).to_le_bytes().into_iter().chain(seed.bytes()).chain(*b"gpulane");
    let step = |hash: u128, byte| (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b);
    bytes.fold(0x6c62272e07bb014262b821756295c58d, step).to_be_bytes()
}

struct Model {
    name: &'static str,
    compute_capability: (u32, u32),
    gibibytes: u64,
}

const V100: Model = Model { name: "Tesla V100-SXM2-16GB", compute_capability: (7, 0), gibibytes: 16 };
const V100_SXM3: Model = Model { name: "Tesla V100-SXM3-32GB", compute_capability: (7, 0), gibibytes: 32 };
const V100_PCIE: Model = Model { name: "Tesla V100-PCIE-16GB", compute_capability: (7, 0), gibibytes: 16 };
const A100: Model = Model { name: "NVIDIA A100-PCIE-40GB", compute_capability: (8, 0), gibibytes: 40 };
const A100_SLICE: Model = Model { name: "NVIDIA A100-PCIE-40GB MIG 3g.20gb", gibibytes: 20, ..A100 };
const H100: Model = Model { name: "NVIDIA H100 80GB HBM3", compute_capability: (9, 0), gibibytes: 80 };
const A100_SXM: Model = Model { name: "NVIDIA A100-SXM4-80GB", gibibytes: 80, ..A100 };
const H200: Model = Model { name: "NVIDIA H200", gibibytes: 140, ..H100 };
const B200: Model = Model { name: "NVIDIA B200", compute_capability: (10, 0), gibibytes: 179 };
const GB200: Model = Model { name: "NVIDIA GB200", gibibytes: 185, ..B200 };
const RTX_4090: Model = Model { name: "NVIDIA GeForce RTX 4090", compute_capability: (8, 9), gibibytes: 24 };

/// Builds a machine whose PCIe links are all x16 of one generation.
struct Builder {
    machine: Machine,
    generation: u32,
}

impl Builder {
    /// Linux numbers the first thread of every core before the second ones.
    fn new(name: &str, generation: u32, sockets: u32, cores: u32) -> Self {
        let threads = |first: u32| first * cores..(first + 1) * cores;
        let numa_nodes = (0..sockets).map(|s| threads(s).chain(threads(sockets + s)).collect()).collect();
        Self { machine: Machine { name: name.into(), numa_nodes, ..Machine::default() }, generation }
    }

    fn link(&self, upstream: Upstream) -> Pcie {
        Pcie { upstream, generation: self.generation, width: 16 }
    }

    fn host_bridge(&mut self, numa_node: Option<usize>) -> Upstream {
        self.machine.host_bridges.push(HostBridge { numa_node });
        Upstream::HostBridge(self.machine.host_bridges.len() - 1)
    }

    fn switch(&mut self, upstream: Upstream) -> Upstream {
        self.machine.pcie_switches.push(self.link(upstream));
        Upstream::Switch(self.machine.pcie_switches.len() - 1)
    }

    fn gpu(&mut self, model: &Model, bus_id: BusId, upstream: Upstream) {
        self.machine.gpus.push(Gpu {
            name: model.name.into(),
            uuid: uuid(&self.machine.name, self.machine.gpus.len()),
            bus_id,
            compute_capability: model.compute_capability,
            memory_bytes: model.gibibytes << 30,
            pcie: self.link(upstream),
            ..Gpu::default()
        });
    }

    fn nic(&mut self, gigabits: u32, bus_id: BusId, upstream: Upstream) {
        let name = format!("mlx5_{}", self.machine.nics.len());
        self.machine.nics.push(Nic { name, bus_id, pcie: self.link(upstream), gigabits, rdma: true });
    }

    fn nvlinks(&mut self, gpu: usize, version: u32, far_ends: impl IntoIterator<Item = FarEnd>) {
        let link = |far_end| NvLink { version, active: true, far_end };
        self.machine.gpus[gpu].nvlinks = far_ends.into_iter().map(link).collect();
    }

    fn with_peers(mut self, are_peers: impl Fn(usize, usize) -> bool) -> Machine {
        let count = self.machine.gpus.len();
        for (a, gpu) in self.machine.gpus.iter_mut().enumerate() {
            gpu.peers = (0..count).filter(|&b| a != b && are_peers(a, b)).collect();
        }
        self.machine
    }
}

const fn bus(number: u8) -> BusId {
    (0, number, 0, 0)
}

/// NVIDIA's DGX-1 with V100s.
pub fn dgx1_v100() -> Machine {
    // The far end of each GPU's six links, from that machine's `nvidia-smi topo -m`.
    const MESH: [[usize; 6]; 8] = [
        [1, 2, 3, 3, 4, 4],
        [0, 2, 2, 3, 5, 5],
        [0, 1, 1, 3, 3, 6],
        [0, 0, 1, 2, 2, 7],
        [0, 0, 5, 6, 7, 7],
        [1, 1, 4, 6, 6, 7],
        [2, 4, 5, 5, 7, 7],
        [3, 4, 4, 5, 6, 6],
    ];
    let mut b = Builder::new("dgx1-v100", 3, 2, 20);
    let sockets =
        [[([0x06, 0x07], 0x05), ([0x0a, 0x0b], 0x0c)], [([0x85, 0x86], 0x84), ([0x89, 0x8a], 0x8b)]];
    for (node, switches) in sockets.into_iter().enumerate() {
        let bridge = b.host_bridge(Some(node));
        for (gpus, nic) in switches {
            let switch = b.switch(bridge);
            gpus.into_iter().for_each(|gpu| b.gpu(&V100, bus(gpu), switch));
            b.nic(100, bus(nic), switch);
        }
    }
    (0..8).for_each(|gpu| b.nvlinks(gpu, 2, MESH[gpu].map(FarEnd::Gpu)));
    b.with_peers(|a, b| MESH[a].contains(&b))
}

/// NVIDIA's DGX-2: two boards, each with eight GPUs and six NVSwitches.
pub fn dgx2_v100() -> Machine {
    let mut b = Builder::new("dgx2-v100", 3, 2, 24);
    for (quad, first) in [0x34, 0x57, 0xb7, 0xe0].into_iter().enumerate() {
        let bridge = b.host_bridge(Some(quad / 2));
        let outer = b.switch(bridge);
        for first in [first, first + 5] {
            let inner = b.switch(outer);
            b.gpu(&V100_SXM3, bus(first), inner);
            b.gpu(&V100_SXM3, bus(first + 2), inner);
            b.nic(100, bus(first + 1), inner);
        }
    }
    b.machine.nvswitches = (0x61..0x67).chain(0xc1..0xc7).map(bus).collect();
    (0..16).for_each(|gpu| b.nvlinks(gpu, 2, (0..6).map(|link| FarEnd::Switch(gpu / 8 * 6 + link))));
    b.with_peers(|_, _| true)
}

/// An HGX board with eight A100s, each two on a PCIe switch with two network cards.
fn hgx_a100() -> Machine {
    let mut b = Builder::new("hgx-a100", 4, 2, 64);
    b.machine.nvswitches = (0xc4..0xca).map(bus).collect();
    for (pair, numbers) in [[0x07, 0x0f], [0x47, 0x4e], [0x87, 0x90], [0xb7, 0xbd]].into_iter().enumerate() {
        let bridge = b.host_bridge(Some(pair / 2));
        let outer = b.switch(bridge);
        for number in numbers {
            let (to_gpu, to_nic) = (b.switch(outer), b.switch(outer));
            b.gpu(&A100_SXM, bus(number), to_gpu);
            b.nic(200, bus(number + 3), to_nic);
        }
    }
    (0..8).for_each(|gpu| b.nvlinks(gpu, 3, (0..12).map(|link| FarEnd::Switch(link / 2))));
    b.with_peers(|_, _| true)
}

/// An HGX board with eight H100s.
pub fn hgx_h100() -> Machine {
    hgx("hgx-h100", &H100, 4, &[4, 5, 5, 4])
}

/// Eight GPUs, each on a PCIe switch with a network card, and with so many `links` to each NVSwitch.
fn hgx(name: &str, model: &Model, nvlink_version: u32, links: &[usize]) -> Machine {
    let mut b = Builder::new(name, 5, 2, 56);
    b.machine.nvswitches = (0x05..).take(links.len()).map(bus).collect();
    for (gpu, number) in [0x1b, 0x43, 0x52, 0x61, 0x9d, 0xc3, 0xd1, 0xdf].into_iter().enumerate() {
        let bridge = b.host_bridge(Some(gpu / 4));
        let switch = b.switch(bridge);
        b.gpu(model, bus(number), switch);
        b.nic(400, bus(number - 3), switch);
        let far_ends =
            links.iter().enumerate().flat_map(|(switch, &count)| vec![FarEnd::Switch(switch); count]);
        b.nvlinks(gpu, nvlink_version, far_ends);
    }
    b.with_peers(|_, _| true)
}

/// [`hgx_h100`] as a virtual machine sees it, with a PCI domain for each GPU.
pub fn hgx_h100_vm() -> Machine {
    let mut b = Builder::new("hgx-h100-vm", 5, 1, 48);
    for gpu in 0..8 {
        let bridge = b.host_bridge(None);
        b.gpu(&H100, (gpu as u32 + 1, 0, 0, 0), bridge);
        b.nvlinks(gpu, 4, [FarEnd::HiddenSwitch; 18]);
    }
    b.with_peers(|_, _| true)
}

/// Two GB200 superchips. Each GPU and network card has a PCI domain of its own.
pub fn gb200_4() -> Machine {
    let mut b = Builder::new("gb200-4", 5, 0, 0);
    b.machine.numa_nodes = vec![(0..72).collect(), (72..144).collect()];
    for (gpu, (domain, nic_domain)) in
        [(0x08, 0x00), (0x09, 0x02), (0x18, 0x10), (0x19, 0x12)].into_iter().enumerate()
    {
        let (bridge, nic_bridge) = (b.host_bridge(Some(gpu / 2)), b.host_bridge(Some(gpu / 2)));
        b.gpu(&GB200, (domain, 1, 0, 0), bridge);
        b.nic(400, (nic_domain, 3, 0, 0), nic_bridge);
        b.nvlinks(gpu, 5, [FarEnd::HiddenSwitch; 18]);
        b.machine.gpus[gpu].c2c = Some((5, 44_712));
        // Data take the C2C link, so this one is a token.
        b.machine.gpus[gpu].pcie = Pcie { upstream: bridge, generation: 4, width: 1 };
    }
    b.with_peers(|_, _| true)
}

/// One H100 with no NVLink and no NUMA node.
pub fn h100_1() -> Machine {
    let mut b = Builder::new("h100-1", 5, 1, 8);
    let bridge = b.host_bridge(None);
    b.gpu(&H100, bus(0x04), bridge);
    b.machine
}

/// Four GPUs that reach each other over PCIe alone.
pub fn pcie_4() -> Machine {
    let mut b = Builder::new("pcie-4", 4, 1, 32);
    let bridge = b.host_bridge(Some(0));
    for first in [0x25, 0x45] {
        let switch = b.switch(bridge);
        b.gpu(&A100, bus(first), switch);
        b.gpu(&A100, bus(first + 1), switch);
    }
    b.nic(200, bus(0x27), Upstream::Switch(0));
    b.with_peers(|_, _| true)
}

/// A desktop whose two cards cannot map each other's memory.
pub fn no_p2p_2() -> Machine {
    let mut b = Builder::new("no-p2p-2", 4, 1, 16);
    let bridge = b.host_bridge(Some(0));
    b.gpu(&RTX_4090, bus(0x01), bridge);
    b.gpu(&RTX_4090, bus(0x02), bridge);
    let pcie = Pcie { width: 4, ..b.link(bridge) };
    b.machine.nics.push(Nic { name: "eth0".into(), bus_id: bus(0x05), pcie, gigabits: 10, rdma: false });
    b.machine
}

/// Unlike GPUs. CUDA puts the fastest first, so its order is not that of the bus ids.
pub fn mixed_3() -> Machine {
    let mut b = Builder::new("mixed-3", 3, 2, 16);
    let (first, second) = (b.host_bridge(Some(0)), b.host_bridge(Some(1)));
    b.gpu(&A100, bus(0xaf), second);
    b.gpu(&V100_PCIE, bus(0x18), first);
    b.gpu(&V100_PCIE, bus(0x3b), first);
    b.with_peers(|a, b| a != 0 && b != 0)
}

/// Two MIG slices with one bus id, and a whole GPU whose PCI domain needs more than 16 bits.
pub fn mig_a100() -> Machine {
    let mut b = Builder::new("mig-a100", 4, 1, 16);
    let (first, second) = (b.host_bridge(Some(0)), b.host_bridge(Some(0)));
    for slice in 0..2 {
        b.gpu(&A100_SLICE, bus(0x41), first);
        b.machine.gpus[slice].mig_parent = Some(uuid("mig-a100 parent", 0));
    }
    b.gpu(&A100, (0x10000, 0x41, 0, 0), second);
    b.machine
}

/// `count` GPUs, with peer access among the eight of each PCIe switch.
pub fn many(count: usize) -> Machine {
    let mut b = Builder::new(&format!("many-{count}"), 4, 2, 32);
    for first in (0..count).step_by(8) {
        let bridge = b.host_bridge(Some(first * 2 / count));
        let switch = b.switch(bridge);
        for gpu in first..count.min(first + 8) {
            b.gpu(&A100, ((gpu / 64) as u32, 0x10 + (gpu % 64) as u8 * 2, 0, 0), switch);
        }
    }
    b.with_peers(|a, b| a / 8 == b / 8)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Distance;

    #[test]
    fn every_preset_is_valid_symmetric_and_survives_json() {
        for (name, _) in NAMES {
            let name = name.replace('N', "1000");
            let machine = by_name(&name).unwrap();
            assert_eq!((machine.validate(), &machine.name), (Ok(()), &name));
            let links =
                |a: usize, b| machine.gpus[a].nvlinks.iter().filter(move |l| l.far_end == FarEnd::Gpu(b));
            for (a, gpu) in machine.gpus.iter().enumerate() {
                for &b in &gpu.peers {
                    assert!(machine.gpus[b].peers.contains(&a));
                    assert_eq!(links(a, b).count(), links(b, a).count());
                }
            }
            assert_eq!(
                serde_json::from_str::<Machine>(&serde_json::to_string(&machine).unwrap()).unwrap(),
                machine
            );
        }
    }

    #[test]
    fn an_alias_is_its_machine() {
        for (alias, name) in ALIASES.iter().chain(&[("DGX H100", "hgx-h100"), ("GB200_4", "gb200-4")]) {
            assert_eq!(by_name(alias).unwrap().name, *name);
        }
    }

    #[test]
    fn eight_digits_tell_a_thousand_uuids_apart() {
        let prefixes: std::collections::HashSet<_> =
            many(1000).gpus.iter().map(|g| g.uuid[..4].to_vec()).collect();
        assert_eq!(prefixes.len(), 1000);
    }

    #[test]
    fn distances_follow_the_tree() {
        let from_first =
            |m: Machine, others: [usize; 3]| others.map(|i| m.distance(&m.gpus[0].pcie, &m.gpus[i].pcie));
        assert_eq!(
            from_first(dgx1_v100(), [1, 2, 4]),
            [Distance::OneSwitch, Distance::HostBridge, Distance::System]
        );
        assert_eq!(
            from_first(dgx2_v100(), [2, 4, 8]),
            [Distance::Switches, Distance::NumaNode, Distance::System]
        );
    }
}
