//! Each rank's GPU and CPUs.

use anyhow::Result;
use gpulane::topology::Topology;
use gpulane_placement::Variables;
use rustix::thread::CpuSet;

use crate::choice;

pub struct Places {
    /// They put the best-connected GPUs first. Every rank sees all, as it could not map the others' memory otherwise.
    pub variables: Variables,
    /// For each rank, unless none is known to be near its GPU.
    pub cpus: Vec<Option<CpuSet>>,
}

pub fn choose(ranks: usize) -> Result<Places> {
    // Ranks need no GPU.
    let Ok(inventory) = choice::inventory() else {
        return Ok(Places { variables: Variables::new(), cpus: vec![None; ranks] });
    };
    let (topology, listed) = (Topology::discover()?, Vec::from_iter(inventory.listed()));
    let best = choice::best(&inventory, &topology, ranks.min(listed.len()), &listed).unwrap_or_default();
    let mut gpus = inventory.listed().to_vec();
    gpus.sort_by_key(|gpu| !best.contains(&gpu));
    let cpus = gpus
        .chunks(1)
        .cycle()
        .take(ranks)
        .map(|gpu| choice::near_cpus(&topology, gpu))
        .collect::<Result<_>>()?;
    Ok(Places { variables: inventory.renumber(&gpus), cpus })
}
