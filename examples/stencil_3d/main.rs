//! A 7-point stencil on a periodic grid that 2 x 2 x 2 ranks share, checked against a serial run.
//!
//! Rank 0 scatters the grid, and gathers it at the end. Each step swaps six strided faces in place, and sums one cell of every
//! rank into a source term, in the order of the rank's stream. The host only queues the steps.
//! With `--graph`, the swaps are plans, and the host only replays a graph of two steps.
//! It starts its own ranks, unless a launcher has: `gpulane launch -n 8 -- stencil_3d`.
//! With `--threads` on one GPU, eight streams wait at once, which takes `CUDA_DEVICE_MAX_CONNECTIONS=32`.

#[path = "../peers/mod.rs"]
mod peers;

use std::sync::{Arc, Mutex};

use anyhow::{Context as _, Result, ensure};
use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gpulane::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use gpulane::{
    DataType, DeviceBuffer, Endpoint, Layout, Plan, ReduceOp::Sum, Region, Rights, StreamGroup, Team, sim,
};
use peers::Peer;

const RANKS: usize = 8;
const STEPS: usize = 10;
/// A rank's cells each way, without and with the halo.
const N: usize = 24;
const SIDE: usize = N + 2;
/// The elements between neighbours along x, y and z.
const STRIDES: [usize; 3] = [1, SIDE, SIDE * SIDE];
const SHAPE: LaunchConfig =
    LaunchConfig { grid_dim: (N as u32, N as u32, 1), block_dim: (N as u32, 1, 1), shared_mem_bytes: 0 };

type Grid = DeviceBuffer<u32>;

/// The new value of a cell, given that of the cell `step` away along an axis. Each neighbour has a weight of its own.
fn update(source: u32, at: impl Fn(usize, isize) -> u32) -> u32 {
    let weights = [(0, 0, 1), (0, -1, 2), (0, 1, 3), (1, -1, 5), (1, 1, 7), (2, -1, 11), (2, 1, 13)];
    weights
        .iter()
        .fold(source, |sum: u32, &(axis, step, weight)| sum.wrapping_add(at(axis, step).wrapping_mul(weight)))
}

/// What the kernel does, for machines without a GPU.
fn twin(launch: &sim::Launch) -> gpulane::Result<()> {
    let (now, next) = (launch.read::<u32>(launch.arg(0)?, SIDE.pow(3))?, launch.arg::<u64>(1)?);
    let source = launch.read::<u32>(launch.arg(2)?, 1)?[0];
    (0..N * N).map(|row| place(row * N)).try_for_each(|first| {
        let cell =
            |i: usize| update(source, |axis, step| now[i.wrapping_add_signed(step * STRIDES[axis] as isize)]);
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
struct Rank<'a> {
    team: &'a Team,
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Rank<'_> {
    /// The six swaps: with whom, by which tag, the face that is sent, and the halo that is received.
    fn swaps(&self) -> gpulane::Result<Vec<(&Endpoint, u64, Layout, Layout)>> {
        let ways = (0..3).flat_map(|axis| [(axis, 0, 1, N + 1), (axis, 1, N, 0)]);
        // Both neighbours along an axis are the rank that differs in that bit.
        ways.map(|(axis, tag, from, to)| {
            Ok((self.team.peer(self.team.rank() ^ 1 << axis)?, tag, face(axis, from)?, face(axis, to)?))
        })
        .collect()
    }

    fn in_stream_order(&self, [mut now, mut next, mut source]: [Grid; 3]) -> Result<Grid> {
        let (swaps, mut groups) = (self.swaps()?, Vec::new());
        for _ in 0..STEPS {
            let mut group = StreamGroup::new(&self.stream).in_place(&mut now);
            for (peer, tag, face, halo) in &swaps {
                group = group.send_pieces(peer, *tag, face).recv_pieces(peer, *tag, halo);
            }
            groups.push(group.commit()?);
            self.team
                .all_reduce((&now.slice(place(0)..=place(0)), &mut source), Sum)
                .start_on(&self.stream)?;
            let mut launch = self.stream.launch_builder(&self.kernel);
            // SAFETY: these are the kernel's parameters, and both grids have SIDE cells each way.
            unsafe { launch.arg(&now).arg(&mut next).arg(&source).arg(&(SIDE as u32)).launch(SHAPE) }?;
            std::mem::swap(&mut now, &mut next);
        }
        groups.into_iter().try_for_each(|group| group.wait().map(drop))?;
        self.stream.synchronize()?;
        Ok(now)
    }

    fn in_a_graph(&self, [even, odd, source]: [Grid; 3]) -> Result<Grid> {
        let (worker, stream) = (self.team.worker(), &self.stream);
        let source = worker.register(source, Rights::NONE)?;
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
            let cell = grids[turn].slice(4 * place(0)..4 * place(1))?;
            self.team.all_reduce((cell, source.as_slice()), Sum).data_type(DataType::U32).start_on(stream)?;
            // Plain addresses, since cudarc would order a buffer by events from before the capture.
            let [now, next, source] =
                [&grids[turn], &grids[1 - turn], &source].map(|grid| grid.as_slice().ptr());
            // SAFETY: as above.
            unsafe {
                stream
                    .launch_builder(&self.kernel)
                    .arg(&now)
                    .arg(&next)
                    .arg(&source)
                    .arg(&(SIDE as u32))
                    .launch(SHAPE)
            }?;
        }
        let graph =
            stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
        let graph = graph.context("nothing was captured")?;

        // With `--threads`, making a graph could wait for another rank's launch, and block the copies that that waits for.
        self.team.barrier().wait()?;
        // With `--threads`, first launches at the same moment could get one hardware queue, and hold each other up.
        static FIRST_LAUNCH: Mutex<()> = Mutex::new(());
        FIRST_LAUNCH.lock().map(|_turn| graph.launch()).expect("no rank panics")?;
        (1..STEPS / 2).try_for_each(|_| graph.launch())?;
        stream.synchronize()?;
        plans.iter().try_for_each(Plan::status)?;
        // With `--threads`, taking a region back could also wait for another rank's launch.
        self.team.barrier().wait()?;
        drop((graph, plans));
        let [even, _] = grids;
        Ok(even.deregister().wait()?)
    }
}

fn solve(team: Team) -> Result<()> {
    ensure!(team.size() == RANKS, "it takes {RANKS} ranks, not {}", team.size());
    sim::add_twin("stencil", twin)?;
    let (context, is_root) = (team.context(), team.rank() == 0);
    let kernel = context.cuda()?.load_module(include_str!("stencil.ptx").into())?.load_function("stencil")?;
    let this = Rank { team: &team, stream: context.cuda()?.new_stream()?, kernel };
    let (mut now, next) = (context.alloc::<u32>(SIDE.pow(3))?, context.alloc::<u32>(SIDE.pow(3))?);

    // Only rank 0 has all the ranks' grids.
    let mut all = vec![0; if is_root { RANKS * SIDE.pow(3) } else { 0 }];
    for (rank, cells) in all.chunks_mut(SIDE.pow(3)).enumerate() {
        (0..N.pow(3)).for_each(|nth| cells[place(nth)] = global(rank, nth) as u32);
    }
    let (_, cells) = team.scatter((&all, vec![0u32; SIDE.pow(3)]), 0).wait()?;
    this.stream.memcpy_htod(&cells, &mut now)?;

    let grids = [now, next, context.alloc::<u32>(1)?];
    let last = if peers::has_flag("--graph") { this.in_a_graph(grids) } else { this.in_stream_order(grids) }?;
    team.status()?;
    // This also keeps a rank from unloading its kernel, which waits for the whole GPU, while another's stream is waiting.
    team.gather((this.stream.clone_dtoh(&last)?, &mut all), 0).wait()?;

    let (expected, lane) =
        (is_root.then(serial).unwrap_or_default(), team.peer(team.rank() ^ 1)?.path().lane());
    for (rank, cells) in all.chunks(SIDE.pow(3)).enumerate() {
        ensure!(
            (0..N.pow(3)).all(|nth| cells[place(nth)] == expected[global(rank, nth)]),
            "rank {rank} is wrong"
        );
    }
    team.barrier().wait()?;
    println!("rank {}: {STEPS} steps with faces swapped by {lane} match the serial run", team.rank());
    Ok(())
}

fn serial() -> Vec<u32> {
    (0..STEPS).fold(Vec::from_iter(0..(2 * N).pow(3) as u32), |now, _| {
        let neighbour = |i: usize, axis: usize, step: isize| {
            let (stride, side) = ((2 * N).pow(axis as u32), 2 * N);
            now[i - i / stride % side * stride
                + (i / stride + side).wrapping_add_signed(step) % side * stride]
        };
        let source = (0..RANKS).fold(0, |sum: u32, rank| sum.wrapping_add(now[global(rank, 0)]));
        (0..now.len()).map(|i| update(source, |axis, step| neighbour(i, axis, step))).collect()
    })
}

fn join(rank: usize, place: &[u8]) -> Result<()> {
    solve(Team::builder().meet_at(str::from_utf8(place)?, rank, RANKS)?)
}

fn first() -> Result<()> {
    let launched = Team::from_env()?;
    if launched.size() > 1 {
        return solve(launched);
    }
    drop(launched);
    let place = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let mut peers =
        (1..RANKS).map(|rank| Peer::start(join, rank, place.as_bytes())).collect::<Result<Vec<_>>>()?;
    join(0, place.as_bytes())?;
    peers.iter_mut().try_for_each(Peer::join)
}

fn main() -> Result<()> {
    peers::main(first, join, &["--graph"])
}
