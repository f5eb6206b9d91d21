//! Each collective among all the GPUs, whose rings and trees no pair has.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use gpulane_perf::Test;
use serde::Serialize;
use serde_json::Value;

use super::trial::Trials;
use crate::output::columns;

const TESTS: [Test; 5] =
    [Test::AllReduce, Test::Broadcast, Test::AllGather, Test::ReduceScatter, Test::AllToAll];

/// One collective, on 8 bytes and on a large buffer.
#[derive(Serialize)]
pub struct Collective {
    test: Test,
    ranks: usize,
    /// As `gpulane perf` writes them.
    results: Vec<Value>,
    pub error: Option<String>,
}

/// With a process for each GPU, or two on a lone one. It gives each outcome to `found`, and `false` if it ends at a hang.
pub fn all(gpus: usize, size: usize, mut found: impl FnMut(Collective)) -> bool {
    let (ranks, mut trials) = (gpus.max(2), Trials::new(false));
    TESTS.into_iter().all(|test| {
        let parts = if matches!(test, Test::AllReduce | Test::Broadcast) { 1 } else { ranks };
        let outcome = launch(&mut trials, test, ranks, size.div_ceil(parts).next_multiple_of(4));
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        found(Collective { test, ranks, results: outcome.unwrap_or_default(), error });
        !trials.has_hung()
    })
}

fn launch(trials: &mut Trials, test: Test, ranks: usize, part: usize) -> Result<Vec<Value>> {
    let words =
        format!("perf --local --ranks {ranks} -t {test} -m cuda -s 8,{part} --time 50ms --format json");
    let mut command = Command::new(std::env::current_exe()?);
    // So that ranks which wait in vain end by themselves, within the trial's limit.
    command.args(words.split(' ')).env("GPULANE_TEAM_TIMEOUT", "60s");
    let launcher = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let output = trials.within_limit(Some(launcher.id()), || Ok(launcher.wait_with_output()?))?;
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", Vec::from_iter(messages.lines()).join("; "));
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn table(collectives: &[Collective]) -> String {
    let heads =
        ["collective", "ranks", "data", "8 B: us", "algorithm", "large: bus GB/s", "algorithm", "note"];
    let mut lines = vec![heads.map(String::from).to_vec()];
    lines.extend(collectives.iter().map(|Collective { test, ranks, results, error }| {
        let verdict = if error.is_some() { "FAILED" } else { "ok" };
        let mut cells = vec![test.to_string(), ranks.to_string(), verdict.into()];
        for (result, key) in results.iter().zip(["latency_us", "bus_bandwidth_gbps"]) {
            let how = if result["is_kernel"] == true { "one kernel" } else { "by messages" };
            cells.push(format!("{:.1}", result[key].as_f64().unwrap_or_default()));
            cells.push(format!("{}, {how}", result["algorithm"].as_str().unwrap_or_default()));
        }
        cells.resize(heads.len() - 1, "-".into());
        cells.push(error.clone().unwrap_or_default());
        cells
    }));
    format!("\n{}", columns(&lines))
}
