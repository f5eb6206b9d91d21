//! `gpulane perf`. The measurements themselves are in the crate gpulane-perf.

mod args;
mod collective;
mod plot;
mod table;

use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
pub use args::Args;
use args::{Format, What};
use gpulane::Lane;
use gpulane_perf::{Client, Measurement, control_worker};
use gpulane_simulate::SIMULATED_VARIABLE;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// The progress bar's steps for one case.
const STEPS: u64 = 100;
/// That of `ucx_perftest`.
const DEFAULT_PORT: u16 = 13337;

pub fn run(args: Args) -> Result<()> {
    match &args.serve_parent {
        Some(address) => gpulane_perf::serve_parent(address),
        None if args.what.test.is_collective() && args.host.is_some() => {
            bail!("a collective has no server; use --local, or --team under srun or mpirun")
        }
        None if args.what.test.is_collective() => collective::run(&args),
        None if args.team => bail!("--team needs a collective, such as -t all_reduce"),
        None if args.local || args.host.is_some() => measure(&args),
        None => serve(&args),
    }
}

fn serve(args: &Args) -> Result<()> {
    let listener = control_worker()?.listen(args.bind.complete(args.port, DEFAULT_PORT)?)?;
    eprintln!("Waiting for a client on {}", listener.local_addr());
    loop {
        let client = listener.accept().wait()?;
        eprintln!("Serving {}", client.path().peer());
        match gpulane_perf::serve(&client) {
            result if !args.keep_serving => return result,
            Err(error) => crate::output::error(&error),
            Ok(()) => {}
        }
    }
}

fn connect(args: &Args) -> Result<Client> {
    let in_process = args.what.lane == Some(Lane::CudaCopy);
    match &args.host {
        Some(host) => {
            ensure!(!in_process, "cuda_copy joins the workers of one process; use --local instead of a host");
            Client::connect(&host.complete(args.port, DEFAULT_PORT)?)
        }
        None if in_process => Client::with_thread(),
        None => Client::with_child(Command::new(std::env::current_exe()?).args(["perf", "--serve-parent"])),
    }
}

fn simulation_notice() -> Option<String> {
    let machine = std::env::var(SIMULATED_VARIABLE).ok()?;
    Some(format!("Simulated {machine}: these figures mean nothing about the speed of a GPU."))
}

fn measure(args: &Args) -> Result<()> {
    let (what, cases, mut results, mut out) = (&args.what, args.what.cases()?, Vec::new(), io::stdout());
    simulation_notice().iter().for_each(|notice| eprintln!("{notice}"));
    let mut client = connect(args)?;
    let bar = ProgressBar::new(cases.len() as u64 * STEPS)
        .with_style(ProgressStyle::with_template("{msg:32} {wide_bar} {percent:>3}% {elapsed}")?)
        .with_finish(ProgressFinish::AndClear);
    for (index, case) in cases.iter().enumerate() {
        let name = format!("{} of {} on {}", case.test, size_name(case.size), case.memory);
        bar.set_message(name.clone());
        let progress = |done| bar.set_position(((index as f64 + done) * STEPS as f64) as u64);
        let result = client.measure(case, what.effort(), progress).context(name)?;
        if what.format == Format::Table {
            let heading = if index == 0 { table::heading(&result) } else { String::new() };
            bar.suspend(|| writeln!(out, "{heading}{}", table::row(&result)))?;
        }
        results.push(result);
    }
    drop(bar);
    report(what, &results)
}

/// Writes all but a table's rows, which are written as they come.
fn report(what: &What, results: &[Measurement]) -> Result<()> {
    let notice = simulation_notice();
    let text = match what.format {
        Format::Table => table::notes(results),
        Format::Json => json(results, what.is_list(), notice.is_some())? + "\n",
        Format::Svg => plot::sweep(results, notice.as_deref())?,
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn json(results: &[Measurement], as_list: bool, simulated: bool) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Entry<'a> {
        version: u32,
        simulated: bool,
        #[serde(flatten)]
        measurement: &'a Measurement,
    }
    let entries: Vec<_> =
        results.iter().map(|measurement| Entry { version: 1, simulated, measurement }).collect();
    if as_list { serde_json::to_string_pretty(&entries) } else { serde_json::to_string_pretty(&entries[0]) }
}

/// In the largest unit that divides it.
fn size_name(bytes: usize) -> String {
    let power = (bytes.trailing_zeros() / 10).min(3);
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

/// Three significant digits, or all those before the point.
fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

fn title(first: &Measurement) -> String {
    let pieces = if first.pieces > 1 { format!(", {} pieces", first.pieces) } else { String::new() };
    let ranks =
        first.collective.as_ref().map_or(String::new(), |figures| format!(", {} ranks", figures.ranks));
    format!("{} on {} memory{pieces}{ranks}", first.test, first.memory)
}

fn pair_name(result: &Measurement) -> Option<String> {
    result.gpu.zip(result.peer_gpu).map(|(ours, theirs)| format!("{ours} to {theirs}"))
}
