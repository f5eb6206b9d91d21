//! `gpulane run`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpulane::topology::{GpuUuid, SysDevice, Topology};
use gpulane_placement::spec::{Identity, Spec};
use gpulane_placement::{Gpu, Settings, Variables, renumber, take_map};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::lease::{self, Board};
use crate::{process, values};

const EXAMPLES: &str = "\
Examples:
  gpulane run --devices \"0 3 2\" -- ./solver
  gpulane run --lease 4 --bind-cpus -- python train.py
  gpulane run --managed --memory-limit 8GiB -- python infer.py

Leases are cooperative: they hold back only programs that ask for one too.";

/// Runs an unmodified program on chosen or leased GPUs, or with managed memory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The GPUs to show, in order: numbers, UUIDs or bus ids, or @ for all [default: $GPULANE_DEVICES]
    #[arg(long, value_name = "SPEC")]
    devices: Option<String>,
    /// Take the best-connected N GPUs that no other job has leased, waiting for them if need be
    #[arg(long, value_name = "N")]
    lease: Option<NonZeroUsize>,
    /// Fail with status 75 rather than wait for a lease
    #[arg(long, requires = "lease", conflicts_with = "timeout")]
    no_wait: bool,
    /// Fail with status 75 after waiting this long for a lease
    #[arg(long, value_name = "SECONDS", requires = "lease", value_parser = values::time)]
    timeout: Option<Duration>,
    /// Share one lease with your other commands that give this id [default: the Slurm, LSF or PBS job]
    #[arg(long, value_name = "ID", requires = "lease")]
    job: Option<String>,
    /// Run on the CPUs nearest to the GPUs
    #[arg(long)]
    bind_cpus: bool,
    /// Turn device allocations into managed memory, which can exceed the card
    #[arg(long)]
    managed: bool,
    /// The most GPU memory that each process may allocate, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = values::binary_size)]
    memory_limit: Option<u64>,
    /// Add the virtual and the real number to each GPU's name
    #[arg(long)]
    show_numbers: bool,
    /// Tell standard error what is renumbered, caught and allocated
    #[arg(long)]
    debug: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let inherited = Settings::from_environment().map_err(anyhow::Error::msg)?;
    let Args { managed, memory_limit, show_numbers, debug, .. } = args;
    let settings = Settings { managed, memory_limit, show_numbers, debug };
    let needs_library = [settings, inherited] != [Settings::default(); 2];
    let library = needs_library.then(gpulane_simulate::preload_library).transpose()?;
    let preload = library.map(|library| ("LD_PRELOAD", gpulane_simulate::prepended(&library, "LD_PRELOAD")));
    let variables = [place(&args)?, settings.variables()].concat();
    let failure = process::replace_with(&args.command, |command| command.envs(variables).envs(preload));
    Err(failure.into())
}

/// Chooses the GPUs and binds the CPUs.
fn place(args: &Args) -> Result<Variables> {
    let spec = device_map(args)?;
    if spec.is_none() && args.lease.is_none() && !args.bind_cpus {
        return Ok(Variables::new());
    }
    // Before CUDA starts here, so that the claim's keeper has nothing of the driver.
    let claim = args.lease.map(|_| Board::open().and_then(|board| board.claim().map(|claim| (board, claim))));
    let claim = claim.transpose()?;

    let topology = Topology::discover()?;
    let visible = visible_gpus(&topology)?;
    let mut chosen: Vec<_> = match &spec {
        Some(spec) => {
            let identities: Vec<_> = visible.iter().map(|gpu| gpu.identity).collect();
            spec.resolve_local(&identities)?.into_iter().map(|position| &visible[position]).collect()
        }
        None => visible.iter().collect(),
    };
    if let Some((count, claim)) = args.lease.zip(claim.as_ref()) {
        let command = args.command.join(" ".as_ref());
        let request = lease::Request {
            count: count.get(),
            job: args.job.as_deref(),
            patience: args.no_wait.then_some(Duration::ZERO).or(args.timeout),
            command: &command.to_string_lossy(),
        };
        chosen =
            lease::acquire(claim, &request, &chosen, |free| best_connected(&topology, count.get(), free))?;
    }
    if args.bind_cpus {
        bind_cpus(&topology, &chosen).context("cannot bind the CPUs")?;
    }
    if args.debug {
        for (number, gpu) in chosen.iter().enumerate() {
            eprintln!("gpulane: GPU {number} is GPU {} ({})", gpu.ordinal, gpu.uuid());
        }
    }
    let mut variables = renumber(&chosen);
    variables.extend(claim.map(|(_, claim)| (lease::CLAIM_VARIABLE, claim.id)));
    Ok(variables)
}

fn device_map(args: &Args) -> Result<Option<Spec>> {
    // SAFETY: this process has one thread until CUDA starts.
    let inherited = unsafe { take_map() };
    let stated = args.devices.clone().map(|map| ("--devices", map)).or(inherited);
    let Some((source, map)) = stated else { return Ok(None) };
    let spec: Spec = map.parse().context(source)?;
    spec.require_local().context(source)?;
    Ok(Some(spec))
}

/// In CUDA's order.
fn visible_gpus(topology: &Topology) -> Result<Vec<Gpu>> {
    let describe = |gpu: &gpulane::topology::Gpu| {
        let bus_id = gpu.bus_id();
        let bus_id = (bus_id.domain(), bus_id.bus(), bus_id.device());
        let identity = Identity { uuid: *gpu.uuid().as_bytes(), bus_id };
        Some(Gpu { ordinal: gpu.cuda_ordinal()?, name: gpu.name().into(), identity })
    };
    let mut gpus: Vec<_> = topology.gpus().iter().filter_map(describe).collect();
    gpus.sort_by_key(|gpu| gpu.ordinal);
    let why = match topology.gpus() {
        [] => topology.assumptions().first().map_or("this machine has none", String::as_str),
        _ => "check CUDA_VISIBLE_DEVICES and the driver",
    };
    ensure!(!gpus.is_empty(), "CUDA shows no GPU: {why}");
    Ok(gpus)
}

fn sys_device(topology: &Topology, gpu: &Gpu) -> Option<SysDevice> {
    Some(topology.find_gpu(GpuUuid::from_bytes(gpu.identity.uuid))?.sys_device())
}

/// In the order of `free`.
fn best_connected<'g>(topology: &Topology, count: usize, free: &[&'g Gpu]) -> Option<Vec<&'g Gpu>> {
    let candidates: Vec<_> = free.iter().filter_map(|gpu| sys_device(topology, gpu)).collect();
    let best = topology.best_connected(count, &candidates)?;
    Some(
        free.iter()
            .copied()
            .filter(|gpu| sys_device(topology, gpu).is_some_and(|gpu| best.contains(&gpu)))
            .collect(),
    )
}

/// Never adds a CPU that the batch system has withheld.
fn bind_cpus(topology: &Topology, gpus: &[&Gpu]) -> Result<()> {
    let (allowed, mut near) = (sched_getaffinity(None)?, CpuSet::new());
    let cpus = gpus.iter().filter_map(|gpu| topology.nearest_cpus(sys_device(topology, gpu)?));
    for cpu in cpus.flat_map(|cpus| cpus.iter()).filter(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)) {
        near.set(cpu);
    }
    if near.count() == 0 {
        eprintln!("gpulane: none of this process's CPUs is known to be near its GPUs; they stay as they are");
        return Ok(());
    }
    Ok(sched_setaffinity(None, &near)?)
}
