//! `gpulane doctor`.

mod checks;
mod trial;
mod validate;

use anyhow::{Context as _, Result, ensure};
use gpulane::Context;
use gpulane_simulate::SIMULATED_VARIABLE;
use serde::Serialize;

use self::checks::{Check, Status};
use self::validate::Transfer;
use crate::output::{self, Format};
use crate::values::binary_size;

/// Tells what this machine has, what is slow for lack of something, and how to mend it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpulane doctor
  gpulane doctor --validate
  gpulane doctor --validate --format json > report.json

The status is 1 if a transfer fails. What is only missing or slow leaves it 0.")]
pub struct Args {
    /// Also verify and time transfers between every pair of GPUs, in one process and between two
    #[arg(long)]
    validate: bool,
    /// The size of the large transfers (1M is 1MiB). Each side holds four
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = binary_size, requires = "validate")]
    size: u64,
    /// How to write the report
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    gpulane: &'static str,
    simulated: bool,
    checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transfers: Option<Vec<Transfer>>,
}

pub fn run(args: Args) -> Result<()> {
    let simulated = std::env::var_os(SIMULATED_VARIABLE).is_some();
    let (checks, gpus) = (checks::all()?, Context::open_all());
    if args.format == Format::Table {
        let label =
            if simulated { ", on simulated GPUs: the figures say nothing about real ones" } else { "" };
        output::print(&format!(
            "gpulane {}{label}\n\n{}",
            env!("CARGO_PKG_VERSION"),
            checks::table(&checks)
        ))?;
    }
    let transfers = match (args.validate, &gpus) {
        (true, Ok(gpus)) => Some(validate::all(gpus.len(), args.size as usize)?),
        _ => None,
    };
    let failures = checks.iter().filter(|check| check.status == Status::Failed).count()
        + transfers.iter().flatten().filter(|transfer| transfer.error.is_some()).count();
    match (args.format, transfers) {
        (Format::Table, None) => {}
        (Format::Table, Some(transfers)) => output::print(&validate::table(&transfers))?,
        (Format::Json, transfers) => {
            let report =
                Report { version: 1, gpulane: env!("CARGO_PKG_VERSION"), simulated, checks, transfers };
            output::print(&serde_json::to_string_pretty(&report)?)?;
        }
    }
    if args.validate {
        gpus.context("there is no GPU to validate")?;
    }
    ensure!(failures == 0, "{failures} of the checks and transfers failed");
    Ok(())
}
