//! What each rank's topology map says of its place. All ranks choose algorithms from the same table of these.

use serde::{Deserialize, Serialize};

use crate::cuda::{capacity, is_mps_client};
use crate::topology::{Estimate, Link};
use crate::{Address, Context, Result, process};

/// What a transfer takes, in nanoseconds.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Cost {
    pub fixed: f64,
    pub per_byte: f64,
}

impl From<Estimate> for Cost {
    fn from(estimate: Estimate) -> Self {
        let fixed = (estimate.latency() + estimate.overhead()).as_nanos() as f64;
        Self { fixed, per_byte: estimate.bandwidth().gbps().recip() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Facts {
    pub host: String,
    pub process: u64,
    /// Between host buffers: on its host, and to another.
    pub within: Cost,
    pub network: Cost,
    pub gpu: Option<GpuFacts>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GpuFacts {
    pub uuid: [u8; 16],
    pub multiprocessors: usize,
    pub is_mps_client: bool,
    /// Within the GPU, to another through the host, and to another host.
    pub local: Cost,
    pub staged: Cost,
    pub network: Cost,
    /// The ranks whose GPUs it can map, in ascending order.
    pub reaches: Vec<Reach>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Reach {
    pub rank: usize,
    pub cost: Cost,
    /// The same GPU counts too.
    pub is_nvlink: bool,
}

impl Facts {
    /// `neighbours` are the other ranks of its host.
    pub fn of<'a>(context: &Context, neighbours: impl Iterator<Item = (usize, &'a Address)>) -> Result<Self> {
        let topology = context.topology();
        let reach = |(rank, address)| {
            let path = context.path_to(address).ok().filter(|path| path.reachable())?;
            let is_nvlink = matches!(path.link()?, Link::Same | Link::NvLink(_));
            Some(Reach { rank, cost: path.estimate().into(), is_nvlink })
        };
        let describe = |gpu: &crate::topology::Gpu| -> Result<_> {
            let device = Some(gpu.sys_device());
            let own = topology.pair(gpu.sys_device(), gpu.sys_device());
            Ok(GpuFacts {
                uuid: *gpu.uuid().as_bytes(),
                multiprocessors: capacity::of(gpu.cuda_ordinal().unwrap_or_default())?.1 as usize,
                is_mps_client: is_mps_client(),
                local: own.map(|pair| pair.direct().into()).unwrap_or_default(),
                staged: own.map(|pair| pair.staged().into()).unwrap_or_default(),
                network: topology.network_estimate(device).into(),
                reaches: neighbours.filter_map(reach).collect(),
            })
        };
        Ok(Self {
            host: context.host_id().into(),
            process: process::id(),
            within: topology.staged_estimate(None, None).into(),
            network: topology.network_estimate(None).into(),
            gpu: context.gpu().map(describe).transpose()?,
        })
    }

    pub fn shares_gpu_with(&self, other: &Self) -> bool {
        let uuids = self.gpu.as_ref().zip(other.gpu.as_ref()).map(|(ours, theirs)| (ours.uuid, theirs.uuid));
        uuids.is_some_and(|(ours, theirs)| ours == theirs) && self.host == other.host
    }

    pub fn reach(&self, rank: usize) -> Option<Reach> {
        let reaches = &self.gpu.as_ref()?.reaches;
        Some(reaches[reaches.binary_search_by_key(&rank, |reach| reach.rank).ok()?])
    }
}
