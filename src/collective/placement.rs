//! Which GPU each rank gets. Every rank works it out for its host, from the same facts.

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use crate::Context;
use crate::topology::{Gpu, Topology};

/// What a rank tells the others of its place.
#[derive(Serialize, Deserialize)]
pub(super) struct Seat {
    pub host: String,
    pub has_key: bool,
    /// In CUDA's order: each GPU's UUID, and whether the rank may run on a CPU next to it.
    gpus: Vec<([u8; 16], bool)>,
}

fn visible(topology: &Topology) -> impl Iterator<Item = &Gpu> {
    topology.gpus().iter().filter(|gpu| gpu.cuda_ordinal().is_some())
}

impl Seat {
    pub fn of(context: &Context) -> Self {
        let (topology, allowed) = (context.topology(), rustix::thread::sched_getaffinity(None).ok());
        let is_near = |gpu: &Gpu| match (topology.nearest_cpus(gpu.sys_device()), &allowed) {
            (Some(near), Some(allowed)) => {
                near.iter().any(|cpu| cpu < rustix::thread::CpuSet::MAX_CPU && allowed.is_set(cpu))
            }
            _ => true,
        };
        let gpus = visible(topology).map(|gpu| (*gpu.uuid().as_bytes(), is_near(gpu))).collect();
        Self { host: context.host_id().into(), has_key: context.has_key(), gpus }
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }
}

/// The CUDA ordinal for `rank`, unless it sees no GPU.
pub(super) fn choose(topology: &Topology, seats: &[Seat], rank: usize) -> Option<usize> {
    let is_neighbour = |seat: &&Seat| seat.host == seats[rank].host;
    let candidates: Vec<_> = visible(topology).map(Gpu::sys_device).collect();
    let count = seats.iter().filter(is_neighbour).count().min(candidates.len());
    let best = topology.best_connected(count, &candidates)?;
    let best: Vec<_> = best.iter().filter_map(|&gpu| Some(*topology.gpu(gpu)?.uuid().as_bytes())).collect();
    deal(seats[..=rank].iter().filter(is_neighbour), &best)
}

/// Each seat in turn takes the least used GPU, then one near its CPUs, then one of the `best`. Returns the last choice.
fn deal<'a>(seats: impl Iterator<Item = &'a Seat>, best: &[[u8; 16]]) -> Option<usize> {
    let mut users: HashMap<[u8; 16], usize> = HashMap::new();
    seats.fold(None, |_, seat| {
        let cost = |(_, (uuid, near)): &(_, &([u8; 16], bool))| {
            (users.get(uuid).copied(), !near, !best.contains(uuid))
        };
        let (ordinal, (uuid, _)) = seat.gpus.iter().enumerate().min_by_key(cost)?;
        *users.entry(*uuid).or_default() += 1;
        Some(ordinal)
    })
}

#[test]
fn ranks_spread_out_and_prefer_near_then_well_connected_gpus() {
    let seat = |near: [bool; 4]| Seat {
        host: String::new(),
        has_key: false,
        gpus: (0..4).map(|gpu| ([gpu; 16], near[usize::from(gpu)])).collect(),
    };
    let all = |seats: &[Seat]| -> Vec<_> {
        (0..seats.len()).map(|rank| deal(seats[..=rank].iter(), &[[1; 16], [3; 16]]).unwrap()).collect()
    };
    assert_eq!(all(&[[true; 4]; 5].map(seat)), [1, 3, 0, 2, 1]);
    assert_eq!(all(&[[false, false, true, true]; 3].map(seat)), [3, 2, 1]);
}
