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

use self::report::{Report, Validation};
use self::trial::Trials;
use crate::output::{self, Format};
use crate::values::binary_size;

/// Tells what this machine has, what is slow for lack of something, and how to mend it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpulane doctor
  gpulane doctor --validate
  gpulane doctor --validate --report report.json

The status is 1 if a check or a transfer fails, or --validate finds no GPU. What is only missing or slow leaves it 0.")]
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
    let (size, mut path, mut trials) = (args.size as usize, args.report, Trials::new(false));
    validate::check_size(size)?;
    path.as_deref().map(report::check_path).transpose()?;
    let (checks, gpus) = (checks::all(&mut trials)?, Context::open_all());
    let has_hung = trials.has_hung();
    drop(trials);
    if is_table {
        let label =
            if simulated { ", on simulated GPUs: the figures say nothing about real ones" } else { "" };
        output::print(&format!(
            "gpulane {}{label}\n\n{}",
            env!("CARGO_PKG_VERSION"),
            checks::table(&checks)
        ))?;
    }
    let mut validation = None;
    if let (true, Ok(gpus)) = (args.validate, &gpus) {
        let validation = validation.insert(Validation::new()?);
        if is_table && path.is_none() {
            // Nobody asked for this file, so the status stays the machine's.
            path = report::new_path().inspect_err(output::error).ok();
        }
        let save = |so_far: &Validation| {
            // A pipe takes only the last report, and the last write gives any error.
            if let Some(path) = path.as_ref().filter(|path| path.is_file()) {
                let _ = Report::new(simulated, &checks, Some(so_far)).write(path);
            }
        };
        save(validation);
        if !has_hung {
            validation.run(gpus.len(), size, save);
        }
    }
    let report = Report::new(simulated, &checks, validation.as_ref());
    if !is_table {
        output::print(&report.json()?)?;
    } else if let Some(validation) = &validation {
        output::print(&validation.tables())?;
    }
    if let Some(path) = path {
        report.write(&path)?;
        output::note(&format!(
            "The report is in {}. Please attach it to an issue in gpulane's repository.",
            path.display()
        ));
    }
    if args.validate {
        gpus.context("there is no GPU to validate")?;
    }
    ensure!(report.failures() == 0, "{} of the checks and transfers failed", report.failures());
    Ok(())
}
