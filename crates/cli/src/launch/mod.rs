//! `gpulane launch`.

mod labels;
mod places;
mod ranks;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::IsTerminal;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use gpulane::Team;
pub use ranks::Failed;
use ranks::Ranks;

use crate::process::CannotRun;
use crate::values;

const EXAMPLES: &str = "\
Examples:
  gpulane launch -n 8 -- ./solver
  gpulane run --lease 4 -- gpulane launch -n 4 -- python train.py

Each rank gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as under torchrun.
Its GPU is number LOCAL_RANK, modulo the number of GPUs. For several hosts, use srun or mpirun.";

/// Starts the ranks of a job on this host, each with a GPU and the CPUs near it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = count)]
    ranks: usize,
    /// Let the others go on when a rank fails, for a program that shrinks its team
    #[arg(long)]
    keep_going: bool,
    /// How long the others have to end after a rank has failed, between SIGTERM and SIGKILL
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = values::time)]
    grace: Duration,
    /// Leave the ranks' output as it is, without [RANK] before each line
    #[arg(long)]
    no_labels: bool,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    /// For a command of our own, of which one rank writes.
    pub fn unlabelled(ranks: usize, command: Vec<OsString>) -> Self {
        Self { ranks, keep_going: false, grace: Duration::from_secs(5), no_labels: true, command }
    }
}

pub fn count(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|count| (1..=Team::MAX_SIZE).contains(count));
    count.with_context(|| format!("it must be from 1 to {}", Team::MAX_SIZE))
}

pub fn run(args: Args) -> Result<()> {
    // Before any thread or child exists, so that no signal is missed.
    let mut ranks = Ranks::new()?;
    let (places, port) = (places::choose(args.ranks)?, free_ports()?);
    let job = format!("{}-{:?}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let (launcher, mut labels) = (rustix::process::getpid(), labels::Labels::default());
    for (rank, cpus) in places.cpus.into_iter().enumerate() {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]).envs(places.variables.clone()).process_group(0);
        command.envs(
            [
                ("RANK", rank),
                ("LOCAL_RANK", rank),
                ("WORLD_SIZE", args.ranks),
                ("LOCAL_WORLD_SIZE", args.ranks),
                ("MASTER_PORT", port.into()),
            ]
            .map(|(name, number)| (name, number.to_string())),
        );
        command
            .env("MASTER_ADDR", "127.0.0.1")
            .env("GPULANE_LAUNCH_ID", &job)
            .env_remove("GPULANE_TEAM_ADDR");
        // A process outside the terminal's foreground group would be stopped if it read from that.
        if rank != 0 || std::io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if !args.no_labels {
            // Python would hold its output back, as that now goes to a pipe.
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).env("PYTHONUNBUFFERED", "1");
        }
        let prepare = move || {
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            cpus.as_ref().map_or(Ok(()), |cpus| rustix::thread::sched_setaffinity(None, cpus))?;
            if rustix::process::getppid() == Some(launcher) {
                Ok(())
            } else {
                Err(rustix::io::Errno::SRCH.into())
            }
        };
        // SAFETY: it only makes system calls.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        labels.follow(rank, ranks.add(child.map_err(|cause| CannotRun::new(&args.command[0], cause))?))?;
    }
    let result = ranks.supervise(args.keep_going, args.grace);
    result.and(labels.finish())
}

/// A port that is free, as is the next. PyTorch meets at the first, and a team at the second.
fn free_ports() -> Result<u16> {
    // Below those that Linux hands out, of which any connection could take one before rank 0 listens.
    const PORTS: Range<u16> = 20_000..32_000;
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let mut ports =
        PORTS.step_by(2).cycle().skip(RandomState::new().hash_one(()) as usize % PORTS.len()).take(100);
    ports
        .find(|&port| is_free(port) && is_free(port + 1))
        .context("cannot find two free ports in a row on 127.0.0.1")
}
