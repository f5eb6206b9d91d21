//! The flags of `gpulane perf`, and the cases that they ask for.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgGroup;
use gpulane::{Algorithm, Context, Lane};
use gpulane_perf::{Case, Effort, Memory, Start, Test};

use crate::values::{self, HostPort};

/// Measures latency, bandwidth and message rate. Without HOST, --local or --team, it serves a client
#[derive(clap::Args)]
#[command(group = ArgGroup::new("client").args(["host", "local", "team"]), after_help = "Examples:
  gpulane perf --local -t tag_lat -m cuda -s 8
  gpulane perf --local -t tag_bw -m cuda -s 8..256MiB --format svg > sweep.svg
  gpulane perf --local -t put -m cuda -s 4KiB --pieces 4096
  gpulane perf --local --ranks 4 -t all_reduce -m cuda -s 8..64MiB
  gpulane perf --bind 0.0.0.0                     # on node1
  gpulane perf node1 -t get_bw -m cuda -s 1MiB    # on node2")]
pub struct Args {
    /// The host on which `gpulane perf` serves, or HOST:PORT
    pub host: Option<HostPort>,
    /// Start a peer on this host: a process, or a thread for --lane cuda_copy. For a collective, start all ranks
    #[arg(long)]
    pub local: bool,
    /// Be one rank of a collective, under srun, mpirun, torchrun or `gpulane launch`
    #[arg(long)]
    pub team: bool,
    /// The server's TCP port. A server takes a free one for 0 [default: 13337]
    #[arg(short, long, conflicts_with = "local")]
    pub port: Option<u16>,
    /// The address to serve on. Clients on other hosts need the same GPULANE_KEY as the server
    #[arg(long, value_name = "HOST[:PORT]", default_value = "127.0.0.1", conflicts_with = "client")]
    pub bind: HostPort,
    /// Serve one client after another, instead of ending after the first
    #[arg(long, conflicts_with = "client")]
    pub keep_serving: bool,
    /// How --local starts its peer.
    #[arg(long, hide = true, conflicts_with = "client")]
    pub serve_parent: Option<String>,
    #[command(flatten)]
    pub what: What,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Client options")]
#[group(requires = "client")]
pub struct What {
    /// What to measure
    #[arg(short, long, value_enum, default_value = "tag_lat")]
    pub test: Test,
    /// The memory of both sides
    #[arg(short, long, value_enum, default_value = "host")]
    memory: Memory,
    /// The size of a message, of each piece, or of each rank's part: 4096 or 64KiB (1M is 1MB), a comma list, or FROM..TO for a sweep that doubles
    #[arg(short, long, value_name = "BYTES", default_value = "8", value_parser = sizes)]
    size: Sizes,
    /// Timed iterations [default: as many as take --time]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 48))]
    iterations: Option<u64>,
    /// About how long to time each case: 500ms, or a number of seconds
    #[arg(long, default_value = "500ms", value_parser = time, conflicts_with = "iterations")]
    time: Duration,
    /// Requests in flight, each with its own buffer [default: 1; for the _bw and _bibw tests 256, or what fits in 1 GiB]
    #[arg(short = 'O', long)]
    window: Option<usize>,
    /// Move this many pieces at once, which each side has in a random order
    #[arg(long, value_name = "N", default_value_t = 1)]
    pieces: usize,
    /// The distance between neighbouring pieces [default: twice their size]
    #[arg(long, value_name = "BYTES", value_parser = bytes, requires = "pieces")]
    pitch: Option<usize>,
    /// This side's GPU
    #[arg(long, value_name = "N", default_value_t = 0)]
    gpu: usize,
    /// The peer's GPU, by the peer's numbers
    #[arg(long, value_name = "N", default_value_t = 0)]
    peer_gpu: usize,
    /// Measure from every GPU to every GPU
    #[arg(long, conflicts_with_all = ["host", "gpu", "peer_gpu"])]
    all_pairs: bool,
    /// Use this lane or fail: cuda_copy, cuda_ipc, shm or ucx
    #[arg(long)]
    pub lane: Option<Lane>,
    /// Launch no copy kernels, at either side
    #[arg(long)]
    copy_engines_only: bool,
    /// In a ping-pong or graph_swap, both sides run a kernel on each message before they send it
    #[arg(long)]
    compute: bool,
    /// Multiply N x N matrices on this side's GPU meanwhile, and report how much the transfers slow that
    #[arg(long, value_name = "N")]
    matmul: Option<u32>,
    /// Pin this side's measuring thread to a CPU
    #[arg(short, long, value_name = "N")]
    cpu: Option<usize>,
    /// Pin the peer's measuring thread to a CPU
    #[arg(long, value_name = "N")]
    peer_cpu: Option<usize>,
    /// How many ranks --local starts for a collective [default: 2]
    #[arg(long, value_name = "N", value_parser = crate::launch::count)]
    pub ranks: Option<usize>,
    /// How each collective is started [default: request]
    #[arg(long, value_enum)]
    start: Option<Start>,
    /// A collective's algorithm: one-shot, two-shot, ring, tree, leader or hierarchical [default: the team's choice]
    #[arg(long, value_name = "NAME")]
    pub algorithm: Option<Algorithm>,
    /// How to write the results
    #[arg(long, value_enum, default_value = "table")]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Svg,
}

#[derive(Clone)]
struct Sizes {
    all: Vec<usize>,
    /// A sweep may have a single size.
    is_list: bool,
}

fn bytes(text: &str) -> Result<usize> {
    Ok(values::decimal_size(text)?.try_into()?)
}

fn sizes(text: &str) -> Result<Sizes> {
    let mut all = Vec::new();
    for part in text.split(',') {
        let (from, to) = match part.split_once("..") {
            Some((from, to)) => (bytes(from)?, bytes(to)?),
            None => bytes(part).map(|size| (size, size))?,
        };
        ensure!(from <= to, "the sweep {part} ends before it starts");
        all.extend(
            std::iter::successors(Some(from), |size| size.checked_mul(2)).take_while(|&size| size <= to),
        );
    }
    Ok(Sizes { all, is_list: text.contains(',') || text.contains("..") })
}

fn time(text: &str) -> Result<Duration> {
    let time = values::time(text)?;
    ensure!(time <= Duration::from_secs(24 * 3600), "it must be at most a day");
    Ok(time)
}

impl What {
    /// Whether the flags can give several results.
    pub fn is_list(&self) -> bool {
        self.size.is_list || self.all_pairs
    }

    pub fn effort(&self) -> Effort {
        Effort { iterations: self.iterations, time: self.time, matmul: self.matmul }
    }

    pub fn start(&self) -> Start {
        self.start.unwrap_or(Start::Request)
    }

    pub fn cases(&self) -> Result<Vec<Case>> {
        if self.test.is_collective() {
            let is_for_two =
                self.all_pairs || [self.gpu, self.peer_gpu] != [0; 2] || self.cpu.or(self.peer_cpu).is_some();
            ensure!(!is_for_two, "a collective's ranks get their GPUs and CPUs as from `gpulane launch`");
            ensure!(
                self.matmul.is_none() && !self.copy_engines_only,
                "a collective takes no --matmul or --copy-engines-only"
            );
            ensure!(
                self.start() == Start::Request || !self.memory.is_host(),
                "--start needs GPU memory, such as -m cuda"
            );
        } else {
            let is_for_ranks = self.ranks.is_some() || self.start.is_some() || self.algorithm.is_some();
            ensure!(
                !is_for_ranks,
                "--ranks, --start and --algorithm need a collective, such as -t all_reduce"
            );
        }
        ensure!(
            self.format != Format::Svg || self.size.all.iter().any(|&size| size != self.size.all[0]),
            "--format svg draws a sweep; give several sizes, such as -s 8..1MiB"
        );
        let mut pairs = vec![[self.gpu, self.peer_gpu]];
        if self.all_pairs {
            ensure!(!self.memory.is_host(), "--all-pairs needs GPU memory, such as -m cuda");
            let count = Context::open_all()?.len();
            pairs = (0..count).flat_map(|from| (0..count).map(move |to| [from, to])).collect();
        }
        let case = |gpus, size| Case {
            test: self.test,
            memory: self.memory,
            size,
            pieces: self.pieces,
            pitch: self.pitch,
            window: self.window,
            compute: self.compute,
            lane: self.lane.map(|lane| lane.to_string()),
            copy_engines_only: self.copy_engines_only,
            gpus,
            cpus: [self.cpu, self.peer_cpu],
            timeout: None,
        };
        let cases =
            pairs.into_iter().flat_map(|gpus| self.size.all.iter().map(move |&size| case(gpus, size)));
        cases.map(|case| case.check().map(|()| case)).collect()
    }
}
