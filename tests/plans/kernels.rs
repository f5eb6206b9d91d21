//! Launching the kernels of kernels.cu, and their twins.

use std::sync::{Arc, Mutex};

use gpulane::cudarc::driver::sys::CUgraphInstantiate_flags;
use gpulane::cudarc::driver::{
    CudaFunction, CudaGraph, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg, result, sys,
};
use gpulane::sim::{self, Launch, Status};
use gpulane::{DeviceBuffer, DeviceHandle, Plan, Region, RegionSlice, Rights, Worker};

use crate::support::raw::{RELAXED, THREAD_LOCAL, exchange_mode};

#[repr(C)]
struct Words<const N: usize>([u64; N]);

// SAFETY: each kernel's structure is such words.
unsafe impl<const N: usize> DeviceRepr for Words<N> {}

#[derive(Debug, Clone, Copy)]
pub enum Group {
    Thread,
    Warp,
    Block,
}

pub const GROUPS: [Group; 3] = [Group::Thread, Group::Warp, Group::Block];

#[derive(Clone, Copy)]
pub enum Call<'a> {
    Put(usize, &'a RegionSlice),
    Get(usize, &'a RegionSlice),
    Signal(usize, u64),
    Wait(&'a RegionSlice, u64),
    Flush,
    Store(usize, &'a RegionSlice),
}

/// What [`Call::Store`] gives when there is no pointer.
pub const NO_POINTER: u32 = 100;

fn values(seed: u64, step: u64, count: u64) -> impl Iterator<Item = u32> {
    let base = (seed as u32).wrapping_mul(0x9E37_79B9).wrapping_add(step as u32).wrapping_mul(2_654_435_761);
    (0..count as u32).map(move |i| base.wrapping_add(i))
}

fn count_wrong(
    launch: &Launch,
    at: u64,
    expected: impl Iterator<Item = u32>,
    words: u64,
    wrong: u64,
) -> gpulane::Result<()> {
    let more =
        launch.read::<u32>(at, words as usize)?.into_iter().zip(expected).filter(|(a, b)| a != b).count();
    launch.write(wrong, &[launch.read::<u64>(wrong, 1)?[0] + more as u64])
}

fn advance(launch: &Launch) -> gpulane::Result<()> {
    let [edge, halo, edge_words, halo_words, ours, theirs, counts] = launch.arg(0)?;
    let step = launch.read::<u64>(counts, 1)?[0];
    count_wrong(
        launch,
        halo,
        values(theirs, step, halo_words),
        halo_words * u64::from(step > 0),
        counts + 8,
    )?;
    launch.write(edge, &Vec::from_iter(values(ours, step + 1, edge_words)))?;
    launch.write(counts, &[step + 1])
}

fn call(launch: &Launch) -> gpulane::Result<()> {
    let [_, window, operation, offset, local, len, value, result]: [u64; 8] = launch.arg(1)?;
    let (peer, mut bytes) = (launch.window(0, window as u32)?, launch.read::<u8>(local, len as usize)?);
    let status = match operation {
        0 => peer.put(offset, &bytes)? as u32,
        1 => peer.get(&mut bytes, offset).and_then(|status| launch.write(local, &bytes).map(|()| status))?
            as u32,
        2 => peer.signal(offset, value)? as u32,
        3 => peer.wait(local, value)? as u32,
        4 => peer.flush()? as u32,
        _ => peer
            .ptr(offset, bytes.len(), Rights::WRITE)
            .map_or(Ok(NO_POINTER), |to| launch.write(to, &bytes).map(|()| 0))?,
    };
    launch.write(result, &[status])
}

fn swaps(launch: &Launch) -> gpulane::Result<()> {
    let [_, groups, words, first, rounds, our_seed, their_seed, ours, _, wrong]: [u64; 10] = launch.arg(1)?;
    let peer = launch.window(0, 0)?;
    for round in first..first + rounds {
        let slot = |index| 4 * (2 * groups + (2 * index + round % 2) * words);
        for index in 0..groups {
            let out = Vec::from_iter(values(our_seed + index, round, words));
            peer.put_signal(slot(index), &out, 8 * index, round)?;
        }
        for index in 0..groups {
            if peer.wait(ours + 8 * index, round)? != Status::Ok {
                return Ok(());
            }
            count_wrong(launch, ours + slot(index), values(their_seed + index, round, words), words, wrong)?;
        }
    }
    peer.flush().map(drop)
}

pub type Memory = Region<DeviceBuffer<u8>>;

/// A stream, and the kernels. It uses addresses alone, as cudarc's own ordering of buffers cannot be captured.
pub struct Gpu {
    pub stream: Arc<CudaStream>,
    worker: Worker,
    kernels: [CudaFunction; 3],
    /// The steps, the wrong words, and a call's status.
    counts: Memory,
}

impl Gpu {
    pub fn new(worker: &Worker) -> Self {
        // Threads take turns at a stream's first launch, as docs/plans.md says. And cudarc's `new_stream` synchronises the
        // context: after a pool's memory is freed, driver 580 has crashed in that while another thread did it or loaded a kernel.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap();
        let (cuda, twins) = (worker.context().cuda().unwrap(), [advance, call, swaps]);
        let (names, module) =
            (["advance", "call", "swaps"], cuda.load_module(include_str!("kernels.ptx").into()).unwrap());
        names.iter().zip(twins).for_each(|(name, twin)| sim::add_twin(name, twin).unwrap());
        let counts = worker.register(worker.context().alloc(24).unwrap(), Rights::NONE).unwrap();
        let kernels = names.map(|name| module.load_function(name).unwrap());
        // Unloading would wait for the kernels of another side in this process.
        std::mem::forget(module);
        let gpu = Self { stream: cuda.new_stream().unwrap(), worker: worker.clone(), kernels, counts };
        let none = gpu.counts.slice(..0).unwrap();
        gpu.advance(&none, &none, (0, 0));
        gpu.reset();
        gpu
    }

    pub fn region(&self, len: usize, rights: Rights) -> Memory {
        self.worker.register(self.worker.context().alloc(len).unwrap(), rights).unwrap()
    }

    pub fn write(&self, to: &RegionSlice, bytes: &[u8]) {
        assert!(bytes.len() <= to.len());
        self.stream.context().bind_to_thread().unwrap();
        // SAFETY: the slice holds them, and the copy ends here.
        unsafe { result::memcpy_htod_async(to.ptr(), bytes, self.stream.cu_stream()) }.unwrap();
        self.stream.synchronize().unwrap();
    }

    pub fn read(&self, from: &RegionSlice) -> Vec<u8> {
        let mut bytes = vec![0; from.len()];
        // A copy to pageable memory that has to wait blocks other threads' calls.
        self.stream.synchronize().unwrap();
        // SAFETY: the slice has that many, and the copy ends here.
        unsafe { result::memcpy_dtoh_async(&mut bytes, from.ptr(), self.stream.cu_stream()) }.unwrap();
        self.stream.synchronize().unwrap();
        bytes
    }

    /// Waits for the stream, and gives the steps that `advance` has made and the wrong words that kernels have seen.
    pub fn counts(&self) -> [u64; 2] {
        bytemuck::pod_read_unaligned(&self.read(&self.counts.as_slice())[..16])
    }

    pub fn reset(&self) {
        self.write(&self.counts.as_slice(), &[0; 24]);
    }

    fn launch<const N: usize>(
        &self,
        kernel: usize,
        handle: Option<&DeviceHandle>,
        words: [u64; N],
        (blocks, threads): (u32, u32),
    ) {
        let words = Words(words);
        let mut launch = self.stream.launch_builder(&self.kernels[kernel]);
        handle.into_iter().for_each(|handle| _ = launch.arg(handle));
        let shape =
            LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: each caller passes its kernel's words, and the tests keep their regions.
        unsafe { launch.arg(&words).launch(shape) }.unwrap();
    }

    /// Queues a check of the last step's `halo`, and the writing of the next `edge`.
    pub fn advance(&self, edge: &RegionSlice, halo: &RegionSlice, (ours, theirs): (u64, u64)) {
        let [edge_words, halo_words] = [edge, halo].map(|slice| slice.len() as u64 / 4);
        let words =
            [edge.ptr(), halo.ptr(), edge_words, halo_words, ours, theirs, self.counts.as_slice().ptr()];
        self.launch(0, None, words, (1, 1024));
    }

    pub fn queue_call(&self, plan: &Plan, group: Group, window: u64, call: Call<'_>) {
        self.queue_call_with(&plan.device_handle(&self.stream).unwrap(), group, window, call)
    }

    pub fn queue_call_with(&self, handle: &DeviceHandle, group: Group, window: u64, call: Call<'_>) {
        let (operation, offset, local, value) = match call {
            Call::Put(offset, local) => (0, offset, Some(local), 0),
            Call::Get(offset, local) => (1, offset, Some(local), 0),
            Call::Signal(offset, value) => (2, offset, None, value),
            Call::Wait(word, value) => (3, 0, Some(word), value),
            Call::Flush => (4, 0, None, 0),
            Call::Store(offset, local) => (5, offset, Some(local), 0),
        };
        let (ptr, len) = local.map_or((0, 0), |local| (local.ptr(), local.len() as u64));
        let words = [
            group as u64,
            window,
            operation,
            offset as u64,
            ptr,
            len,
            value,
            self.counts.as_slice().ptr() + 16,
        ];
        self.launch(1, Some(handle), words, (1, [1, 32, 200][group as usize]));
    }

    /// The status of the last call, once it has ended.
    pub fn status(&self) -> u32 {
        bytemuck::pod_read_unaligned(&self.read(&self.counts.slice(16..20).unwrap()))
    }

    pub fn call(&self, plan: &Plan, group: Group, call: Call<'_>) -> u32 {
        self.queue_call(plan, group, 0, call);
        self.status()
    }

    /// Queues these rounds of swaps among four blocks of 64 threads. `ours` has [`swaps_bytes`].
    pub fn swaps(
        &self,
        plan: &Plan,
        group: Group,
        ours: &Memory,
        words: u64,
        rounds: std::ops::Range<u64>,
        seeds: (u64, u64),
    ) {
        let (groups, ptr, wrong) = (groups(group), ours.as_slice().ptr(), self.counts.as_slice().ptr() + 8);
        let (scratch, count) = (ptr + 8 * groups * (1 + words), rounds.end - rounds.start);
        let words = [
            group as u64,
            groups,
            words,
            rounds.start,
            count,
            seeds.0 << 10,
            seeds.1 << 10,
            ptr,
            scratch,
            wrong,
        ];
        self.launch(2, Some(&plan.device_handle(&self.stream).unwrap()), words, (4, 64));
    }

    pub fn capture_in(&self, mode: sys::CUstreamCaptureMode, work: impl FnOnce()) -> CudaGraph {
        self.stream.begin_capture(mode).unwrap();
        work();
        // This instantiates it, which would otherwise spoil the other side's global capture in this process.
        let earlier = exchange_mode(RELAXED);
        let graph = self
            .stream
            .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        exchange_mode(earlier);
        graph.unwrap().unwrap()
    }

    /// The other side may be a thread, whose calls a global capture would refuse.
    pub fn capture(&self, work: impl FnOnce()) -> CudaGraph {
        self.capture_in(THREAD_LOCAL, work)
    }
}

fn groups(group: Group) -> u64 {
    [256, 8, 4][group as usize]
}

pub fn swaps_bytes(group: Group, words: u64) -> usize {
    (groups(group) * (8 + 12 * words)) as usize
}
