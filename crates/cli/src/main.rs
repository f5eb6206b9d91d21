//! The `gpulane` command.

mod choice;
mod completions;
mod devices;
mod doctor;
mod keeper;
mod launch;
mod lease;
mod leases;
mod output;
mod perf;
mod process;
mod run;
mod serve;
mod sim;
mod topo;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Inspects, measures and simulates GPUs, and runs programs on them.
#[derive(Parser)]
#[command(
    name = "gpulane",
    version,
    after_help = "Examples:
  gpulane doctor                                  # what this machine has and lacks
  gpulane topo                                    # its GPUs and their links
  gpulane perf --local -t tag_bw -m cuda -s 1MiB
  gpulane launch -n 4 -- ./solver                 # four ranks, each with a GPU
  gpulane sim --machine hgx-h100 -- gpulane topo  # no GPU needed
  gpulane help run

A size is 4096, 64KiB (binary) or 1.5GB (decimal). A time is 500ms, 2m or a number of seconds.
A server is HOST, HOST:PORT or [IPV6]:PORT."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Doctor(doctor::Args),
    Topo(topo::Args),
    Perf(perf::Args),
    Sim(sim::Args),
    Launch(launch::Args),
    Run(run::Args),
    Leases(leases::Args),
    Serve(serve::Args),
    Devices(devices::Args),
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Doctor(args) => doctor::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Perf(args) => perf::run(args),
        Command::Sim(args) => sim::run(args),
        Command::Launch(args) => launch::run(args),
        Command::Run(args) => run::run(args),
        Command::Leases(args) => leases::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Devices(args) => devices::run(args),
        Command::Completions(args) => completions::run(args, Cli::command()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::error(&error);
            if error.is::<lease::Busy>() {
                return lease::Busy::EXIT_CODE.into();
            } else if let Some(failed) = error.downcast_ref::<launch::Failed>() {
                return failed.exit_code();
            }
            error.downcast_ref().map_or(ExitCode::FAILURE, process::CannotRun::exit_code)
        }
    }
}
