//! Results as text, a line at a time.

use std::collections::BTreeSet;

use gpulane_perf::Measurement;
use gpulane_simulate::SIMULATED_VARIABLE;

use super::{figure, pair_name, size_name, title};

fn line([gpus, size, window, median, p90, p99, bandwidth, rate, estimate, way]: [&str; 10]) -> String {
    format!(
        "{gpus:<7} {size:>9} {window:>6} {median:>10} {p90:>9} {p99:>9} {bandwidth:>9} {rate:>11} {estimate:>13}  {way}"
    )
}

pub fn heading(first: &Measurement) -> String {
    let meaning = match first.window {
        _ if first.test.is_ping_pong() => "one way",
        _ if first.test.is_both_ways() => "between one operation and the next, of either side",
        1 => "for a whole operation",
        _ => "between one operation and the next",
    };
    let names = [
        "GPUs",
        "size",
        "window",
        "median µs",
        "p90 µs",
        "p99 µs",
        "GB/s",
        "messages/s",
        "estimate",
        "lane, protocol",
    ];
    format!("{}. Times are {meaning}.\n{}\n", title(first), line(names))
}

pub fn row(result: &Measurement) -> String {
    let estimate = match result.window {
        1 => format!("{} µs", figure(result.estimated_latency_us)),
        _ => format!("{} GB/s", figure(result.estimated_bandwidth_gbps)),
    };
    let protocol = result.protocol.as_ref().map_or(String::new(), |protocol| format!(", {protocol}"));
    let matmul = result.matmul.map_or(String::new(), |times| {
        let (alone, beside, loss) =
            (figure(times.alone_us), figure(times.beside_us), times.beside_us / times.alone_us);
        format!("\n        matrix product: {alone} µs alone, {beside} µs beside the transfers ({loss:.2}x)")
    });
    line([
        &pair_name(result).unwrap_or_else(|| "-".into()),
        &size_name(result.size),
        &result.window.to_string(),
        &figure(result.latency_us),
        &figure(result.latency_p90_us),
        &figure(result.latency_p99_us),
        &figure(result.bandwidth_gbps),
        &figure(result.messages_per_s),
        &estimate,
        &format!("{}{protocol}{}", result.lane, if gap(result).is_some() { " *" } else { "" }),
    ]) + &matmul
}

/// Each reason for staging, and for a figure that is far from its estimate, once.
pub fn notes(results: &[Measurement]) -> String {
    let reasons: BTreeSet<_> = results.iter().filter_map(|result| result.fallback.as_ref()).collect();
    let gaps: BTreeSet<_> = results.iter().filter_map(gap).collect();
    let gaps = gaps.into_iter().map(|gap| format!("* Over 25% from the estimate: {gap}\n"));
    reasons.into_iter().map(|reason| format!("Staged: {reason}\n")).chain(gaps).collect()
}

/// On simulated GPUs, a notice has already said that no figure means anything.
fn gap(result: &Measurement) -> Option<&'static str> {
    result.estimate_gap.filter(|_| std::env::var_os(SIMULATED_VARIABLE).is_none())
}
