//! A 7-point stencil on a periodic grid that 2 x 2 x 2 ranks share, checked against a serial run.
//!
//! Each step swaps six strided faces in place, in the order of the rank's stream. The host only queues the steps.
//! With `--graph`, the swaps are plans, and the host only replays a graph of two steps.
//! With `--threads` on one GPU, eight streams wait at once, which takes `CUDA_DEVICE_MAX_CONNECTIONS=32`.

#[path = "../peers/mod.rs"]
mod peers;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gpulane::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use gpulane::{Address, Context, DeviceBuffer, Endpoint, Layout, Plan, Region, Rights, StreamGroup, sim};
use peers::Peer;

const RANKS: usize = 8;
const STEPS: usize = 10;
/// A rank's cells each way, without and with the halo.
const N: usize = 24;
const SIDE: usize = N + 2;
/// The elements between neighbours along x, y and z.
const STRIDES: [usize; 3] = [1, SIDE, SIDE * SIDE];
const PATIENCE: Duration = Duration::from_secs(60);
const SHAPE: LaunchConfig =
    LaunchConfig { grid_dim: (N as u32, N as u32, 1), block_dim: (N as u32, 1, 1), shared_mem_bytes: 0 };

type Grid = DeviceBuffer<u32>;

/// The new value of a cell, given that of the cell `step` away along an axis. Each neighbour has a weight of its own.
fn update(at: impl Fn(usize, isize) -> u32) -> u32 {
    let weights = [(0, 0, 1), (0, -1, 2), (0, 1, 3), (1, -1, 5), (1, 1, 7), (2, -1, 11), (2, 1, 13)];
    weights
        .iter()
        .fold(0, |sum: u32, &(axis, step, weight)| sum.wrapping_add(at(axis, step).wrapping_mul(weight)))
}

/// What the kernel does, for machines without a GPU.
fn twin(launch: &sim::Launch) -> gpulane::Result<()> {
    let (now, next) = (launch.read::<u32>(launch.arg(0)?, SIDE.pow(3))?, launch.arg::<u64>(1)?);
    (0..N * N).map(|row| place(row * N)).try_for_each(|first| {
        let cell = |i: usize| update(|axis, step| now[i.wrapping_add_signed(step * STRIDES[axis] as isize)]);
        launch.write(next + 4 * first as u64, &Vec::from_iter((first..first + N).map(cell)))
    })
}

/// Where a rank's nth cell lies in its own grid, and in the whole one.
fn place(nth: usize) -> usize {
    (0..3).map(|axis| (nth / N.pow(axis as u32) % N + 1) * STRIDES[axis]).sum()
}

fn global(rank: usize, nth: usize) -> usize {
    (0..3).map(|axis| ((rank >> axis & 1) * N + nth / N.pow(axis) % N) * (2 * N).pow(axis)).sum()
}

/// The N x N cells at this depth along an axis. However large, that is a few numbers.
fn face(axis: usize, depth: usize) -> gpulane::Result<Layout> {
    let [normal, a, b] = [[0, 1, 2], [1, 0, 2], [2, 0, 1]][axis].map(|axis| STRIDES[axis] * size_of::<u32>());
    Layout::strided(depth * normal + a + b, size_of::<u32>(), N, a)?.repeated(N, b)
}

/// What a rank works with.
struct Rank {
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
    neighbours: [Endpoint; 3],
}

impl Rank {
    /// The six swaps: with whom, by which tag, the face that is sent, and the halo that is received.
    fn swaps(&self) -> gpulane::Result<Vec<(&Endpoint, u64, Layout, Layout)>> {
        let ways = (0..3).flat_map(|axis| [(axis, 0, 1, N + 1), (axis, 1, N, 0)]);
        ways.map(|(axis, tag, from, to)| {
            Ok((&self.neighbours[axis], tag, face(axis, from)?, face(axis, to)?))
        })
        .collect()
    }

    fn in_stream_order(&self, [mut now, mut next]: [Grid; 2]) -> Result<Grid> {
        let (swaps, mut groups) = (self.swaps()?, Vec::new());
        for _ in 0..STEPS {
            let mut group = StreamGroup::new(&self.stream).in_place(&mut now);
            for (peer, tag, face, halo) in &swaps {
                group = group.send_pieces(peer, *tag, face).recv_pieces(peer, *tag, halo);
            }
            groups.push(group.commit()?);
            let mut launch = self.stream.launch_builder(&self.kernel);
            // SAFETY: these are the kernel's parameters, and both grids have SIDE cells each way.
            unsafe { launch.arg(&now).arg(&mut next).arg(&(SIDE as u32)).launch(SHAPE) }?;
            std::mem::swap(&mut now, &mut next);
        }
        groups.into_iter().try_for_each(|group| group.wait().map(drop))?;
        Ok(now)
    }

    fn in_a_graph(&self, [even, odd]: [Grid; 2]) -> Result<Grid> {
        let (worker, stream) = (self.neighbours[0].worker(), &self.stream);
        let grids = [worker.register(even, Rights::NONE)?, worker.register(odd, Rights::NONE)?];
        let plan_for = |grid: &Region<Grid>| {
            let mut plan = Plan::builder(worker);
            for (peer, tag, face, halo) in self.swaps()? {
                plan = plan.send(peer, tag, face.over(grid.as_slice())).recv(
                    peer,
                    tag,
                    halo.over(grid.as_slice()),
                );
            }
            plan.build()
        };
        let plans = [plan_for(&grids[0])?, plan_for(&grids[1])?];

        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        for (turn, plan) in plans.iter().enumerate() {
            plan.start_on(stream)?;
            // Plain addresses, since cudarc would order a buffer by events from before the capture.
            let [now, next] = [turn, 1 - turn].map(|grid| grids[grid].as_slice().ptr());
            // SAFETY: as above.
            unsafe {
                stream.launch_builder(&self.kernel).arg(&now).arg(&next).arg(&(SIDE as u32)).launch(SHAPE)
            }?;
        }
        let graph =
            stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
        let graph = graph.context("nothing was captured")?;

        // With `--threads`, first launches at the same moment could get one hardware queue, and hold each other up.
        static FIRST_LAUNCH: Mutex<()> = Mutex::new(());
        FIRST_LAUNCH.lock().map(|_turn| graph.launch()).expect("no rank panics")?;
        (1..STEPS / 2).try_for_each(|_| graph.launch())?;
        stream.synchronize()?;
        plans.iter().try_for_each(Plan::status)?;
        drop((graph, plans));
        let [even, _] = grids;
        Ok(even.deregister().wait()?)
    }
}

fn run_rank(rank: usize, root: &[u8]) -> Result<()> {
    sim::add_twin("stencil", twin)?;
    let context = peers::open_gpu(rank)?;
    let (worker, stream) = (context.worker()?, context.cuda()?.new_stream()?);
    let kernel = context.cuda()?.load_module(include_str!("stencil.ptx").into())?.load_function("stencil")?;
    let (mut now, next) = (context.alloc::<u32>(SIDE.pow(3))?, context.alloc::<u32>(SIDE.pow(3))?);
    let mut cells = vec![0; SIDE.pow(3)];
    (0..N.pow(3)).for_each(|nth| cells[place(nth)] = global(rank, nth) as u32);
    stream.memcpy_htod(&cells, &mut now)?;

    // Both neighbours along an axis are the rank that differs in that bit.
    let root = worker.connect(&Address::from_bytes(root)?)?;
    root.send(rank as u64, worker.address()?.to_bytes()).wait()?;
    let connect = |axis| worker.connect(&Address::from_bytes(&root.recv_vec(axis).wait()?.0)?);
    let this = Rank { stream, kernel, neighbours: [connect(0)?, connect(1)?, connect(2)?] };

    let last = if peers::has_flag("--graph") {
        this.in_a_graph([now, next])
    } else {
        this.in_stream_order([now, next])
    };
    root.send_am(rank as u64, this.neighbours[0].path().lane().to_string().as_bytes(), last?).wait()?;
    // Unloading a kernel waits for the whole GPU, so nobody leaves while another's stream may be waiting.
    Ok(root.recv(3, ()).wait().map(drop)?)
}

fn serial() -> Vec<u32> {
    (0..STEPS).fold(Vec::from_iter(0..(2 * N).pow(3) as u32), |now, _| {
        let neighbour = |i: usize, axis: usize, step: isize| {
            let (stride, side) = ((2 * N).pow(axis as u32), 2 * N);
            now[i - i / stride % side * stride
                + (i / stride + side).wrapping_add_signed(step) % side * stride]
        };
        (0..now.len()).map(|i| update(|axis, step| neighbour(i, axis, step))).collect()
    })
}

fn root() -> Result<()> {
    let worker = Context::host()?.worker()?;
    let start = |rank| Peer::start(run_rank, rank, &worker.address()?.to_bytes());
    let mut peers = (0..RANKS).map(start).collect::<Result<Vec<_>>>()?;
    let hellos = gpulane::wait_all((0..RANKS as u64).map(|rank| worker.recv_vec(rank)), PATIENCE);
    let hellos = hellos.into_iter().collect::<Result<Vec<_>, _>>()?;
    let ranks = hellos.iter().map(|(_, hello)| worker.reply_to(hello)).collect::<Result<Vec<_>, _>>()?;
    for (rank, axis) in (0..RANKS).flat_map(|rank| [(rank, 0), (rank, 1), (rank, 2)]) {
        ranks[rank].send(axis, hellos[rank ^ 1 << axis].0.clone()).wait()?;
    }
    let expected = serial();
    for (rank, endpoint) in ranks.iter().enumerate() {
        let result = endpoint.recv_am(rank as u64).wait()?;
        let lane = String::from_utf8_lossy(result.header()).into_owned();
        let (cells, _) = result.receive(vec![0u32; SIDE.pow(3)]).wait()?;
        ensure!(
            (0..N.pow(3)).all(|nth| cells[place(nth)] == expected[global(rank, nth)]),
            "rank {rank} is wrong"
        );
        println!("rank {rank}: {STEPS} steps with faces swapped by {lane} match the serial run");
    }
    ranks.iter().try_for_each(|rank| rank.send(3, ()).wait())?;
    peers.iter_mut().try_for_each(Peer::join)
}

fn main() -> Result<()> {
    peers::main(root, run_rank, &["--graph"])
}
