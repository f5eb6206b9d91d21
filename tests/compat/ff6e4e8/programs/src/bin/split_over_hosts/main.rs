//! Smooths a long row of cells on all devices of a map, wherever they are, and holds the result against the CPU's.
//!
//! Each device has a stretch of the row. After each step, neighbours copy their edge cells straight to each other.
//! The whole run is queued: this program waits only to upload and to download.
//!
//! ```sh
//! export GPULANE_KEY_FILE=gpu.key
//! split_over_hosts --devices "0 node7:7070/0 node8:7070/0"
//! ```

use std::process::ExitCode;

use clap::Parser;
use gpulane::Result;
use gpulane::devices::{Buffer, Device, DeviceMap, Kernel, Launch, Stream};

const PTX: &str = include_str!("smooth.ptx");
const THREADS: u32 = 256;

/// Splits a computation over local and remote GPUs
#[derive(Parser)]
struct Args {
    /// The device map [default: $GPULANE_DEVICES, or all local GPUs]
    #[arg(long, value_name = "SPEC")]
    devices: Option<DeviceMap>,
    /// Cells on each device
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..=1 << 28))]
    cells: u32,
    /// How often to smooth
    #[arg(long, default_value_t = 50)]
    steps: u32,
}

/// One device's cells, with a copy of its neighbour's edge cell at each end.
struct Stretch {
    stream: Stream,
    kernel: Kernel,
    now: Buffer<u32>,
    next: Buffer<u32>,
}

impl Stretch {
    fn new(device: &Device, cells: &[u32]) -> Result<Self> {
        let (stream, kernel) = (device.new_stream()?, device.load_ptx(PTX)?.kernel("smooth")?);
        let (now, next) = (device.alloc(cells.len())?, device.alloc(cells.len())?);
        stream.upload(cells, &now)?;
        Ok(Self { stream, kernel, now, next })
    }

    fn smooth(&mut self, cells: u32) -> Result<()> {
        let launch = Launch::new(&self.kernel, [cells.div_ceil(THREADS), 1, 1], [THREADS, 1, 1]);
        // SAFETY: the kernel touches `cells + 2` elements of each buffer, which is what they hold.
        unsafe { self.stream.launch(&launch.buffer(&self.now).buffer(&self.next).value(&cells)) }?;
        std::mem::swap(&mut self.now, &mut self.next);
        Ok(())
    }

    fn copy_cell(&self, from: usize, neighbour: &Self, to: usize) -> Result<()> {
        self.stream.copy(&self.now.slice(from..=from)?, &neighbour.stream, &neighbour.now.slice(to..=to)?)
    }
}

/// `row` has a zero at each end, which stays.
fn on_devices(devices: &[Device], row: &[u32], args: &Args) -> Result<Vec<u32>> {
    let cells = args.cells as usize;
    let stretch = |device: &Device| Stretch::new(device, &row[device.index() * cells..][..cells + 2]);
    let mut stretches = devices.iter().map(stretch).collect::<Result<Vec<_>>>()?;
    for _ in 0..args.steps {
        stretches.iter_mut().try_for_each(|stretch| stretch.smooth(args.cells))?;
        for (left, right) in stretches.iter().zip(&stretches[1..]) {
            left.copy_cell(cells, right, 0)?;
            right.copy_cell(1, left, cells + 1)?;
        }
    }
    let mut result = vec![0; row.len()];
    for (stretch, part) in stretches.iter().zip(result[1..].chunks_exact_mut(cells)) {
        stretch.stream.download(&stretch.now.slice(1..=cells)?, part)?;
    }
    Ok(result)
}

fn on_cpu(mut row: Vec<u32>, steps: u32) -> Vec<u32> {
    let mut next = vec![0; row.len()];
    for _ in 0..steps {
        for (cell, around) in next[1..].iter_mut().zip(row.windows(3)) {
            *cell = (around[0] + 2 * around[1] + around[2]) / 4;
        }
        std::mem::swap(&mut row, &mut next);
    }
    row
}

fn run(args: &Args) -> Result<bool> {
    let devices = args.devices.clone().map_or_else(DeviceMap::from_env, Ok)?.open()?;
    if let Ok(machine) = std::env::var("GPULANE_SIMULATED") {
        println!("simulated machine {machine}");
    }
    let cells = devices.len() * args.cells as usize;
    let noise = (1..=cells).map(|index| (index as u32).wrapping_mul(2_654_435_761) >> 8);
    let row: Vec<u32> = [0].into_iter().chain(noise).chain([0]).collect();
    let result = on_devices(&devices, &row, args)?;
    for device in &devices {
        let (name, usage) = (&device.properties().name, device.usage()?);
        let (client, servers) = (usage.client_bytes, usage.server_bytes);
        println!(
            "{device}, {name}: its host moved {client} bytes with the client, {servers} with other servers"
        );
    }
    let wrong = result.iter().zip(on_cpu(row, args.steps)).filter(|(ours, cpus)| *ours != cpus).count();
    match wrong {
        0 => println!("all {cells} cells match the CPU's after {} steps", args.steps),
        _ => println!("{wrong} of {cells} cells differ from the CPU's"),
    }
    Ok(wrong == 0)
}

fn main() -> ExitCode {
    let matches = run(&Args::parse()).inspect_err(|error| eprintln!("split_over_hosts: {error}"));
    if matches.unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
