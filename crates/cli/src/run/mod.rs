//! `gpulane run`.

mod agent;
mod remote;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpulane::topology::Topology;
use gpulane_placement::spec::Spec;
use gpulane_placement::{Gpu, Settings, Variables, take_map};
use rustix::thread::sched_setaffinity;

use crate::lease::{self, Board};
use crate::{choice, process, values};

const EXAMPLES: &str = "\
Examples:
  gpulane run --devices \"0 3 2\" -- ./solver
  gpulane run --devices \"node7:7070/0 node8:7070/1\" -- python train.py
  gpulane run --lease 4 --bind-cpus -- python train.py
  gpulane run --managed --memory-limit 8GiB -- python infer.py

Leases are cooperative: they hold back only programs that ask for one too.";

/// Runs an unmodified program on chosen, leased or remote GPUs, or with managed memory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The GPUs to show, in order: numbers, UUIDs or bus ids, or @ for all, each alone or after a server's
    /// HOST:PORT/ [default: $GPULANE_DEVICES]
    #[arg(long, value_name = "SPEC")]
    devices: Option<String>,
    /// Take the best-connected N GPUs that no other job has leased, waiting for them if need be
    #[arg(long, value_name = "N")]
    lease: Option<NonZeroUsize>,
    /// Fail with status 75 rather than wait for a lease
    #[arg(long, requires = "lease", conflicts_with = "timeout")]
    no_wait: bool,
    /// Fail with status 75 after waiting this long for a lease: 90s, 10m, or a number of seconds
    #[arg(long, value_name = "TIME", requires = "lease", value_parser = values::time)]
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
    /// The most GPU memory that each process may allocate, such as 256MiB (1G is 1GiB)
    #[arg(long, value_name = "SIZE", value_parser = values::binary_size)]
    memory_limit: Option<u64>,
    /// Add the virtual and the real number to each GPU's name
    #[arg(long)]
    show_numbers: bool,
    /// Tell standard error what is renumbered, caught and allocated, or what was sent to servers
    #[arg(long)]
    debug: bool,
    /// Be the process that keeps a program's sessions
    #[arg(long, hide = true, exclusive = true)]
    agent: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    if args.agent {
        return agent::run();
    }
    let inherited = Settings::from_environment().map_err(anyhow::Error::msg)?;
    let Args { managed, memory_limit, show_numbers, debug, .. } = args;
    let settings = Settings { managed, memory_limit, show_numbers, debug };
    let spec = device_map(&args)?;
    if let Some(spec) = spec.as_ref().filter(|spec| spec.require_local().is_err()) {
        refuse_local_flags(&args, inherited)?;
        let entries: Vec<_> = spec.entries.iter().map(|entry| &entry.text[..]).collect();
        return remote::run(&entries.join(" "), debug || inherited.debug, &args.command);
    }
    let needs_library = [settings, inherited] != [Settings::default(); 2];
    let library = needs_library.then(gpulane_simulate::preload_library).transpose()?;
    let preload = library.map(|library| ("LD_PRELOAD", gpulane_simulate::prepended(&library, "LD_PRELOAD")));
    let variables = [place(&args, spec)?, settings.variables()].concat();
    let failure = process::replace_with(&args.command, |command| command.envs(variables).envs(preload));
    Err(failure.into())
}

fn refuse_local_flags(args: &Args, inherited: Settings) -> Result<()> {
    let flags = [
        ("--lease", args.lease.is_some()),
        ("--bind-cpus", args.bind_cpus),
        ("--managed", args.managed || inherited.managed),
        ("--memory-limit", args.memory_limit.or(inherited.memory_limit).is_some()),
        ("--show-numbers", args.show_numbers || inherited.show_numbers),
    ];
    match flags.into_iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => bail!("{flag} is only for this host's GPUs, and the device map names a server"),
        None => Ok(()),
    }
}

/// Chooses the GPUs and binds the CPUs.
fn place(args: &Args, spec: Option<Spec>) -> Result<Variables> {
    if spec.is_none() && args.lease.is_none() && !args.bind_cpus {
        return Ok(Variables::new());
    }
    // Before CUDA starts here, so that the claim's keeper has nothing of the driver.
    let claim = args.lease.map(|_| Board::open().and_then(|board| board.claim().map(|claim| (board, claim))));
    let claim = claim.transpose()?;

    let mut inventory = choice::inventory()?;
    let mut chosen = choice::candidates(&mut inventory, spec.as_ref(), args.lease.is_some())?;
    // CUDA starts in this process here, and the inventory can ask it nothing more.
    let topology = (args.lease.is_some() || args.bind_cpus).then(Topology::discover).transpose()?;
    if let Some(((count, claim), topology)) = args.lease.zip(claim.as_ref()).zip(topology.as_ref()) {
        let command = args.command.join(" ".as_ref());
        let request = lease::Request {
            count: count.get(),
            job: args.job.as_deref(),
            patience: args.no_wait.then_some(Duration::ZERO).or(args.timeout),
            command: &command.to_string_lossy(),
        };
        let candidates: Vec<_> = chosen.iter().collect();
        choice::require_possible(&inventory, count.get(), &candidates)?;
        let leased = lease::acquire(claim, &request, &candidates, |free| {
            choice::best(&inventory, topology, count.get(), free)
        })?;
        chosen = leased.into_iter().cloned().collect();
    }
    if let Some(topology) = topology.filter(|_| args.bind_cpus) {
        bind_cpus(&topology, &chosen).context("cannot bind the CPUs")?;
    }
    if args.debug {
        for (number, gpu) in chosen.iter().enumerate() {
            eprintln!("gpulane: GPU {number} is GPU {} ({})", gpu.ordinal, gpu.uuid());
        }
    }
    let mut variables = inventory.renumber(&chosen);
    if variables.iter().any(|(_, value)| value.starts_with("GPU-")) && !chosen.iter().any(Gpu::is_slice) {
        eprintln!(
            "gpulane: CUDA_VISIBLE_DEVICES gets UUIDs, which some programs cannot read: CUDA and NVML have no \
             common numbers for these GPUs, as happens beside a GPU in MIG mode"
        );
    }
    variables.extend(claim.map(|(_, claim)| (lease::CLAIM_VARIABLE, claim.id)));
    Ok(variables)
}

fn device_map(args: &Args) -> Result<Option<Spec>> {
    // SAFETY: this process has one thread until CUDA starts.
    let inherited = unsafe { take_map() };
    let stated = args.devices.clone().map(|map| ("--devices", map)).or(inherited);
    let Some((source, map)) = stated else { return Ok(None) };
    map.parse().map(Some).context(source)
}

fn bind_cpus(topology: &Topology, gpus: &[Gpu]) -> Result<()> {
    let Some(near) = choice::near_cpus(topology, gpus)? else {
        eprintln!("gpulane: none of this process's CPUs is known to be near its GPUs; they stay as they are");
        return Ok(());
    };
    Ok(sched_setaffinity(None, &near)?)
}
