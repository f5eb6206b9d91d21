//! `gpulane doctor`.

mod checks;
mod report;
mod team;
mod trial;
mod validate;

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use gpulane::Context;
use gpulane_simulate::SIMULATED_VARIABLE;

use self::report::{Report, ReportFile, Validation};
use crate::output::{self, Format};
use crate::values::binary_size;

/// Tells what this machine has, what is slow for lack of something, and how to mend it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpulane doctor
  gpulane doctor --validate
  gpulane doctor --validate --report report.json

The status is 1 if a transfer fails. What is only missing or slow leaves it 0.")]
pub struct Args {
    /// Also verify and time transfers, batches, plans, kernels' puts and collectives on every pair of GPUs, and write a
    /// report
    #[arg(long)]
    validate: bool,
    /// The size of the large transfers (1M is 1MiB). Each side allocates four buffers of this size
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = binary_size, requires = "validate")]
    size: u64,
    /// Where to write the report, as JSON [default: a new gpulane-report-*.json here, unless --format is json]
    #[arg(long, value_name = "FILE", requires = "validate")]
    report: Option<PathBuf>,
    /// How to print the findings
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
}

pub fn run(args: Args) -> Result<()> {
    let (simulated, is_table) =
        (std::env::var_os(SIMULATED_VARIABLE).is_some(), args.format == Format::Table);
    // A wrong path is refused before the minutes that a validation can take.
    let named = args.report.as_deref().map(ReportFile::at).transpose()?;
    let (checks, gpus) = (checks::all()?, Context::open_all());
    if is_table {
        let label =
            if simulated { ", on simulated GPUs: the figures say nothing about real ones" } else { "" };
        output::print(&format!(
            "gpulane {}{label}\n\n{}",
            env!("CARGO_PKG_VERSION"),
            checks::table(&checks)
        ))?;
    }
    let mut report = Report::new(simulated, checks);
    if let (true, Ok(gpus)) = (args.validate, &gpus) {
        report.validation = Some(Validation::of(gpus, args.size as usize)?);
    }
    match (is_table, &report.validation) {
        (true, None) => {}
        (true, Some(Validation { transfers, collectives, .. })) => {
            output::print(&format!("{}\n{}\n", validate::table(transfers), team::table(collectives)))?
        }
        (false, _) => output::print(&report.json()?)?,
    }
    if let Some(file) = named {
        file.write(&report)?;
    } else if is_table && report.validation.is_some() {
        // Nobody asked for this file, so the status stays the machine's.
        if let Err(error) = ReportFile::anew().and_then(|file| file.write(&report)) {
            eprintln!("gpulane: {error:#}");
        }
    }
    if args.validate {
        gpus.context("there is no GPU to validate")?;
    }
    ensure!(report.failures() == 0, "{} of the checks and transfers failed", report.failures());
    Ok(())
}
