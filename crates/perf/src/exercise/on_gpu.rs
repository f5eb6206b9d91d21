//! Transfers that the GPU starts: replayed from graphs, or made by a kernel. The host times only whole rounds.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use gpulane::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gpulane::cudarc::driver::{CudaFunction, CudaGraph, CudaStream, LaunchConfig, PushKernelArg};
use gpulane::{GpuBuffer, Plan, Region, RemoteKey, Rights, sim};

use super::{Exercise, Tally};
use crate::case::Test;
use crate::clock::Clock;
use crate::data::Slot;
use crate::kernels::Step;
use crate::memory::Allocate;
use crate::side::{Role, Side, hear, say};

/// The iterations in one graph, as in a solver that checks its residual now and then.
const UNROLLED: u64 = 100;

/// What a side sends, and what it receives. A word for a signal follows each.
struct Buffers<B: GpuBuffer> {
    outgoing: Region<B>,
    incoming: Region<B>,
    stream: Arc<CudaStream>,
}

fn signal_at(side: &Side) -> usize {
    side.case.extent().next_multiple_of(256)
}

impl<B: Allocate + GpuBuffer<Item = u8>> Buffers<B> {
    fn new(side: &Side) -> Result<Self> {
        let region = |rights| -> Result<_> {
            let buffer = B::zeros(&side.allocator, side.case.memory, signal_at(side) + size_of::<u64>())?;
            Ok(side.peer.worker().register(buffer, rights).map_err(gpulane::Error::from)?)
        };
        let stream = side.allocator.cuda()?.new_stream()?;
        Ok(Self { outgoing: region(Rights::NONE)?, incoming: region(Rights::READ_WRITE)?, stream })
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        let mut bytes = vec![0; side.case.extent()];
        self.stream.memcpy_htod(&bytes, &mut self.incoming.view_mut())?;
        side.data.fill(&mut bytes, Slot { sender: side.role, index: 0, base: 0 })?;
        self.stream.memcpy_htod(&bytes, &mut self.outgoing.view_mut())?;
        Ok(self.stream.synchronize()?)
    }

    fn check(&self, side: &Side, added: u8) -> Result<()> {
        let bytes = self.stream.clone_dtoh(&self.incoming.view())?;
        side.data.check(&bytes, Slot { sender: side.role.other(), index: 0, base: 0 }, added)
    }

    /// Times the work that `queue` puts on the stream.
    fn time(&self, side: &Side, clock: &mut Clock, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        side.meet()?;
        clock.start();
        queue()?;
        self.stream.synchronize()?;
        clock.stop();
        Ok(())
    }
}

/// A ping-pong, or a swap in which both sides send at once.
pub struct Replay<B: GpuBuffer> {
    /// Of [`UNROLLED`] iterations, and of one.
    graphs: [CudaGraph; 2],
    plans: Vec<Plan>,
    buffers: Buffers<B>,
    _step: Option<Step>,
}

impl<B: Allocate + GpuBuffer<Item = u8>> Replay<B> {
    pub fn new(side: &Side) -> Result<Self> {
        let (buffers, peer) = (Buffers::<B>::new(side)?, &side.peer);
        let step = side.case.compute.then(|| Step::load(side.allocator.cuda()?)).transpose()?;
        let [from, into] =
            [&buffers.outgoing, &buffers.incoming].map(|region| side.layout.over(region.as_slice()));
        let plan = || Plan::builder(peer.worker());
        // The last plan sends.
        let plans = match (side.case.test, side.role) {
            (Test::GraphLat, Role::Server) => {
                vec![plan().recv(peer, 1, into).build()?, plan().send(peer, 1, from).build()?]
            }
            _ => vec![plan().send(peer, 1, from).recv(peer, 1, into).build()?],
        };
        let stream = &buffers.stream;
        let iteration = || {
            let (sends, receives) = plans.split_last().context("there is a plan")?;
            receives.iter().try_for_each(|plan| plan.start_on(stream))?;
            if let Some(step) = &step {
                // SAFETY: these are the region's bytes, and the graphs are dropped before it.
                unsafe { step.launch(stream, buffers.outgoing.as_slice().ptr(), side.case.size) }?;
            }
            anyhow::Ok(sends.start_on(stream)?)
        };
        let capture = |iterations| {
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let captured = (0..iterations).try_for_each(|_| iteration());
            let graph =
                stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
            let graph = captured.and(graph?.context("the capture gave no graph"))?;
            anyhow::Ok(graph.upload().map(|()| graph)?)
        };
        Ok(Self { graphs: [capture(UNROLLED)?, capture(1)?], plans, buffers, _step: step })
    }
}

impl<B: Allocate + GpuBuffer<Item = u8>> Exercise for Replay<B> {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        let mut launches = self.graphs.iter().zip([iterations / UNROLLED, iterations % UNROLLED]);
        let launch =
            || Ok(launches.try_for_each(|(graph, times)| (0..times).try_for_each(|_| graph.launch()))?);
        self.buffers.time(side, clock, launch)?;
        Ok(self.plans.iter().try_for_each(Plan::status)?)
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        self.buffers.load(side)
    }

    fn check(self: Box<Self>, side: &Side, tally: Tally) -> Result<()> {
        self.buffers.check(side, if side.case.compute { tally.total as u8 } else { 0 })
    }
}

/// A ping-pong of puts with signals, between one kernel at each side.
pub struct Kernels<B: GpuBuffer> {
    plan: Plan,
    buffers: Buffers<B>,
    kernel: CudaFunction,
    done: u64,
}

fn twin(launch: &sim::Launch) -> gpulane::Result<()> {
    let (peer, [from, len, word, signal_at, first, count, leads]) =
        (launch.window(0, 0)?, launch.arg::<[u64; 7]>(1)?);
    for round in first..first + count {
        let send = || peer.put_signal(0, &launch.read::<u8>(from, len as usize)?, signal_at, round);
        let is_ok = |status| status == sim::Status::Ok;
        if !((leads == 0 || is_ok(send()?))
            && is_ok(peer.wait(word, round)?)
            && (leads != 0 || is_ok(send()?)))
        {
            break;
        }
    }
    Ok(())
}

/// The kernel's `PingPong`.
#[repr(C)]
struct PingPong([u64; 7]);

// SAFETY: it is plain words, laid out as in the kernel.
unsafe impl gpulane::cudarc::driver::DeviceRepr for PingPong {}

impl<B: Allocate + GpuBuffer<Item = u8>> Kernels<B> {
    pub fn new(side: &Side) -> Result<Self> {
        sim::add_twin("perf_ping_pong", twin)?;
        let (buffers, kernel) = (
            Buffers::<B>::new(side)?,
            side.allocator
                .cuda()?
                .load_module(include_str!("kernel_lat.ptx").into())?
                .load_function("perf_ping_pong")?,
        );
        say(&side.peer, &buffers.incoming.key().to_bytes())?;
        let key = RemoteKey::from_bytes(&hear::<Vec<u8>>(&side.peer)?)?;
        let plan = Plan::builder(side.peer.worker()).window(&side.peer, &key).build()?;
        plan.ready()?;
        Ok(Self { plan, buffers, kernel, done: 0 })
    }
}

impl<B: Allocate + GpuBuffer<Item = u8>> Exercise for Kernels<B> {
    fn run(&mut self, side: &Side, iterations: u64, clock: &mut Clock) -> Result<()> {
        let Buffers { outgoing, incoming, stream } = &self.buffers;
        let (len, at, leads) =
            (side.case.size as u64, signal_at(side) as u64, u64::from(side.role == Role::Client));
        let work = PingPong([
            outgoing.as_slice().ptr(),
            len,
            incoming.as_slice().ptr() + at,
            at,
            self.done + 1,
            iterations,
            leads,
        ]);
        let threads = if len > 4096 { 1024 } else { 256 };
        let shape = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        self.buffers.time(side, clock, || {
            let handle = self.plan.device_handle(stream)?;
            // SAFETY: these are the kernel's parameters, and it ends before the regions do.
            unsafe { stream.launch_builder(&self.kernel).arg(&handle).arg(&work).launch(shape) }?;
            Ok(())
        })?;
        self.done += iterations;
        Ok(self.plan.wait()?)
    }

    fn load(&mut self, side: &Side) -> Result<()> {
        self.buffers.load(side)
    }

    fn check(self: Box<Self>, side: &Side, _: Tally) -> Result<()> {
        self.buffers.check(side, 0)
    }
}
