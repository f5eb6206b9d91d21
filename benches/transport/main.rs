//! The transport's speed. The parts that need a real GPU say so and are skipped without one.
//!
//! `gpulane sim --machine h100-1 -- cargo test --bench transport` runs each once, and times nothing.

mod blocks;
mod matching;
mod paths;
mod posting;
mod stream_order;
mod threads;
mod waiting;

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use gpulane::{Context, Endpoint};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

/// Starts the second process of `paths`.
const SERVE: &str = "--serve-parent";

fn main() {
    let words: Vec<String> = std::env::args().skip(1).collect();
    if words.first().is_some_and(|word| word == SERVE) {
        return gpulane_perf::serve_parent(&words[1]).unwrap();
    }
    if words.first().is_some_and(|word| word == blocks::SERVE) {
        return blocks::serve(&words[1]).unwrap();
    }
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(10)
        .nresamples(5000)
        .configure_from_args();
    paths::host(&mut criterion);
    matching::run(&mut criterion);
    waiting::run(&mut criterion);
    let simulated = std::env::var_os("GPULANE_SIMULATED").is_some();
    match Context::open(0) {
        Err(error) => println!("Skipped the GPU benchmarks: {error}"),
        Ok(_) if simulated && words.iter().any(|word| word == "--bench") => {
            println!("Skipped the GPU benchmarks: the driver is simulated");
        }
        Ok(context) => {
            paths::gpu(&mut criterion, &context);
            posting::run(&mut criterion, &context);
            blocks::run(&mut criterion, &context);
            threads::run(&mut criterion, &context);
            stream_order::run(&mut criterion, &context);
        }
    }
    criterion.final_summary();
}

fn group<'a>(criterion: &'a mut Criterion, name: &str) -> Group<'a> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    group
}

/// Benchmarks `time(iterations)`. Unless it was filtered out or only tested, gives an iteration's median time.
fn bench(group: &mut Group, name: &str, mut time: impl FnMut(u64) -> Duration) -> Option<f64> {
    let mut samples = Vec::new();
    group.bench_function(name, |bencher| {
        // Criterion would take the cost of a first use for the pace, and then run too few iterations.
        if samples.is_empty() {
            time(1);
        }
        bencher.iter_custom(|iterations| {
            let elapsed = time(iterations);
            samples.push(elapsed.as_secs_f64() / iterations as f64);
            elapsed
        });
    });
    // The warm-up's calls come first.
    let mut measured = *samples.last_chunk::<10>()?;
    measured.sort_by(f64::total_cmp);
    Some(measured[measured.len() / 2])
}

/// Criterion compares a benchmark only with its own past.
fn print_ratio(what: &str, top: Option<f64>, bottom: Option<f64>) {
    if let Some((top, bottom)) = top.zip(bottom) {
        println!("ratio: {what}: {:.3}\n", top / bottom);
    }
}

/// The two ends of a connection between new workers of these contexts.
fn connected(first: &Context, second: &Context) -> (Endpoint, Endpoint) {
    let listener = second.worker().unwrap().listen("127.0.0.1:0").unwrap();
    let near = first.worker().unwrap().connect_to(listener.local_addr()).unwrap();
    (near, listener.accept().wait().unwrap())
}
