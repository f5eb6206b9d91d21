//! Which GPUs a process sees, and in what order.

use gpulane_abi::names::Visible;
use gpulane_machine::{Gpu, Machine};

use crate::error::{Error, Result, ensure};

/// The indices in the machine's `gpus` that `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER` select.
pub fn select(machine: &Machine) -> Result<Vec<usize>> {
    let gpus = &machine.gpus;
    let mut order: Vec<usize> = (0..gpus.len()).collect();
    if std::env::var("CUDA_DEVICE_ORDER").is_ok_and(|value| value == "PCI_BUS_ID") {
        order.sort_by_key(|&gpu| gpus[gpu].bus_id);
    }
    if let Some(list) = std::env::var_os("CUDA_VISIBLE_DEVICES") {
        let mut chosen = Vec::new();
        // The list ends at the first entry that names no GPU.
        for gpu in list.to_string_lossy().split(',').map_while(|entry| find(gpus, &order, entry)) {
            ensure(!chosen.contains(&gpu), Error::INVALID_DEVICE)?;
            chosen.push(gpu);
        }
        order = chosen;
    }
    ensure(!order.is_empty(), Error::NO_DEVICE)?;
    Ok(apply_mig_limits(machine, order))
}

/// Drops what the driver silently leaves out, by "CUDA Device Enumeration" in NVIDIA's MIG user guide.
fn apply_mig_limits(machine: &Machine, mut order: Vec<usize>) -> Vec<usize> {
    const MOST_SLICES: usize = 64;
    let first_slice = order.iter().find(|&&index| machine.gpus[index].mig_parent.is_some());
    if let Some(&slice) = first_slice.filter(|_| machine.single_mig_slice) {
        return vec![slice];
    }
    let mut instances = Vec::new();
    order.retain(|&index| {
        let gpu = &machine.gpus[index];
        let Some(parent) = gpu.mig_parent else { return true };
        let instance = (parent, gpu.shared_gpu_instance);
        let is_taken = gpu.shared_gpu_instance.is_some() && instances.contains(&instance);
        let is_listed = !is_taken && instances.len() < MOST_SLICES;
        instances.extend(is_listed.then_some(instance));
        is_listed
    });
    order
}

fn find(gpus: &[Gpu], order: &[usize], entry: &str) -> Option<usize> {
    let (kind, prefix) = match Visible::parse(entry)? {
        Visible::Uuid(kind, prefix) => (kind, prefix),
        Visible::Number(number) => return order.get(number).copied(),
    };
    let mut matches = order.iter().filter_map(|&index| {
        let gpu = &gpus[index];
        // The UUID of a partitioned GPU stands for its first slice.
        let uuid = match (kind, gpu.mig_parent) {
            ("GPU-", Some(parent)) => parent,
            ("MIG-", None) => return None,
            _ => gpu.uuid,
        };
        format!("{:032x}", u128::from_be_bytes(uuid)).starts_with(&prefix).then_some((index, uuid))
    });
    let (index, uuid) = matches.next()?;
    (!prefix.is_empty() && matches.all(|(_, other)| other == uuid)).then_some(index)
}
