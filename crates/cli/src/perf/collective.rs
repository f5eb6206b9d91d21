//! `gpulane perf` for collectives. With --local it launches copies of itself, of which rank 0 reports.

use std::io::{self, Write};

use anyhow::{Context as _, Result};
use gpulane::{Context, Team};
use gpulane_perf::{CollectiveCase, Measurement};

use super::args::{Args, Format};
use super::{figure, report, simulation_notice, size_name, title};
use crate::launch;

pub fn run(args: &Args) -> Result<()> {
    let what = &args.what;
    let cases = what.cases()?;
    if !args.team {
        let words =
            std::env::args_os().skip(1).map(|word| if word == "--local" { "--team".into() } else { word });
        let command = [std::env::current_exe()?.into()].into_iter().chain(words).collect();
        return launch::run(launch::Args::unlabelled(what.ranks.unwrap_or(2), command));
    }
    let settings = what.lane.into_iter().fold(Context::builder(), |settings, lane| settings.lanes([lane]));
    // Ranks that need no GPU take none.
    let builder = if cases[0].memory.needs_gpu() {
        Team::builder().settings(settings)
    } else {
        Team::builder().context(&settings.host()?)
    };
    let (team, mut results) = (builder.from_env()?, Vec::new());
    let launched = format!("--ranks is not the {} ranks that were started", team.size());
    anyhow::ensure!(what.ranks.is_none_or(|ranks| ranks == team.size()), launched);
    let is_reporting = team.rank() == 0;
    simulation_notice().iter().filter(|_| is_reporting).for_each(|notice| eprintln!("{notice}"));
    for case in &cases {
        let measured = CollectiveCase { team: &team, case, start: what.start(), algorithm: what.algorithm }
            .measure(what.effort());
        results.push(
            measured
                .with_context(|| format!("{} of {} on {}", case.test, size_name(case.size), case.memory))?,
        );
        if is_reporting && what.format == Format::Table {
            writeln!(io::stdout(), "{}", table_lines(&results))?;
        }
    }
    if is_reporting { report(what, &results) } else { Ok(()) }
}

/// The last result, after the heading if it is the first.
fn table_lines(results: &[Measurement]) -> String {
    let line = |[size, median, p90, p99, bandwidth, bus, estimate, how]: [&str; 8]| {
        format!("{size:>9} {median:>10} {p90:>9} {p99:>9} {bandwidth:>11} {bus:>11} {estimate:>12}  {how}")
    };
    let Some((result, figures)) = results.last().and_then(|last| Some((last, last.collective.as_ref()?)))
    else {
        return String::new();
    };
    let row = line([
        &size_name(result.size),
        &figure(result.latency_us),
        &figure(result.latency_p90_us),
        &figure(result.latency_p99_us),
        &figure(result.bandwidth_gbps),
        &figure(figures.bus_bandwidth_gbps),
        &figure(result.estimated_latency_us),
        &format!("{}, {}", figures.algorithm, if figures.is_kernel { "one kernel" } else { "by messages" }),
    ]);
    let names = line([
        "size",
        "median µs",
        "p90 µs",
        "p99 µs",
        "algbw GB/s",
        "busbw GB/s",
        "estimate µs",
        "algorithm",
    ]);
    if results.len() > 1 {
        row
    } else {
        format!("{}. Times are the slowest rank's.\n{names}\n{row}", title(result))
    }
}
