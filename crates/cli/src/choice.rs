//! Which GPUs a command may choose among, the best of them, and the CPUs near them.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use anyhow::{Result, anyhow, ensure};
use gpulane::CudaError;
use gpulane::topology::{self, GpuUuid, SysDevice, Topology};
use gpulane_placement::spec::{Identity, Spec};
use gpulane_placement::{Driver, Gpu, Inventory, MIG_RULE};
use rustix::thread::{CpuSet, sched_getaffinity};

/// Call it before CUDA starts in this process.
pub fn inventory() -> Result<Inventory> {
    ensure!(in_driver(c"cuInit").is_some(), "CUDA shows no GPU: {}", CudaError::NoDriver);
    // SAFETY: `in_driver` looks in libcuda alone.
    let inventory = Inventory::new(unsafe { Driver::new(in_driver) })?;
    ensure!(!inventory.listed().is_empty(), "CUDA shows no GPU: check CUDA_VISIBLE_DEVICES and the driver");
    Ok(inventory)
}

fn in_driver(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: loading the driver runs only its initialisers, and it is never unloaded.
    unsafe {
        let driver = NonNull::new(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY))?;
        NonNull::new(libc::dlsym(driver.as_ptr(), name.as_ptr()))
    }
}

/// The GPUs to show, or those of which a lease takes some. Call it before CUDA starts in this process.
pub fn candidates(inventory: &mut Inventory, spec: Option<&Spec>, for_lease: bool) -> Result<Vec<Gpu>> {
    let is_all = |spec: &Spec| matches!(&spec.entries[..], [entry] if entry.text == "@");
    let chosen = match spec.filter(|spec| !is_all(spec)) {
        Some(spec) => inventory.resolve(spec).map_err(|error| anyhow!(error))?,
        None if for_lease && inventory.may_have_unlisted() => {
            Topology::discover_without_cuda()?.gpus().iter().for_each(|gpu| inventory.add(describe(gpu)));
            inventory.all().to_vec()
        }
        None => inventory.listed().to_vec(),
    };
    if !for_lease {
        inventory.require_together(&chosen)?;
    }
    Ok(chosen)
}

fn describe(gpu: &topology::Gpu) -> Gpu {
    let bus_id = (gpu.bus_id().domain(), gpu.bus_id().bus(), gpu.bus_id().device());
    let identity = Identity { uuid: *gpu.uuid().as_bytes(), bus_id };
    Gpu { ordinal: gpu.sys_device().index(), name: gpu.name().into(), identity }
}

/// The parts of `gpus` within which one process can use any `count`. Without MIG, each is the whole.
fn usable_together<'g>(inventory: &Inventory, count: usize, gpus: &[&'g Gpu]) -> [Vec<&'g Gpu>; 2] {
    let listed = gpus.iter().copied().filter(|gpu| count == 1 || inventory.listed().contains(gpu));
    [listed.collect(), gpus.iter().copied().filter(|gpu| !gpu.is_slice()).collect()]
}

/// Refuses a lease that would wait for ever, though there are enough GPUs.
pub fn require_possible(inventory: &Inventory, count: usize, candidates: &[&Gpu]) -> Result<()> {
    let fits = usable_together(inventory, count, candidates).iter().any(|part| part.len() >= count);
    ensure!(fits || count > candidates.len(), "cannot lease {count} of these GPUs together: {MIG_RULE}");
    Ok(())
}

/// The best-connected `count` that one process can use, in the order of `free`.
pub fn best<'g>(
    inventory: &Inventory,
    topology: &Topology,
    count: usize,
    free: &[&'g Gpu],
) -> Option<Vec<&'g Gpu>> {
    usable_together(inventory, count, free).into_iter().find_map(|mut part| {
        let devices: Vec<_> = part.iter().filter_map(|gpu| sys_device(topology, gpu)).collect();
        let best = topology.best_connected(count, &devices)?;
        part.retain(|gpu| sys_device(topology, gpu).is_some_and(|device| best.contains(&device)));
        Some(part)
    })
}

/// `None` if there are none. It never adds a CPU that the batch system has withheld.
pub fn near_cpus(topology: &Topology, gpus: &[Gpu]) -> Result<Option<CpuSet>> {
    let (allowed, mut near) = (sched_getaffinity(None)?, CpuSet::new());
    let cpus = gpus.iter().filter_map(|gpu| topology.nearest_cpus(sys_device(topology, gpu)?));
    for cpu in cpus.flat_map(|cpus| cpus.iter()).filter(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)) {
        near.set(cpu);
    }
    Ok(Some(near).filter(|near| near.count() > 0))
}

pub fn sys_device(topology: &Topology, gpu: &Gpu) -> Option<SysDevice> {
    Some(topology.find_gpu(GpuUuid::from_bytes(gpu.identity.uuid))?.sys_device())
}
