//! Collectives that are one kernel each. The ranks' kernels pass the data through workspaces, which a plan maps.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::call::{Kind, compare};
use super::data_type::ReduceOp;
use super::fabric::Fabric;
use super::links::{Links, blame};
use super::operands::Operands;
use super::pattern::Pattern;
use crate::cuda::collective_abi::{
    CollectiveJob, DEPTH, Header, KernelStep, MAX_BLOCKS, PAGE, Report, TOKEN_AT, WORKSPACE_HEAD,
};
use crate::cuda::{Kernel, PinnedPage, PooledEvent, Stream};
use crate::memory::Kept;
use crate::{Error, Plan, Region, RemoteKey, Result, Rights};

/// The most that a workspace's slots take, and the size of each. Larger ones need fewer signals, and smaller ones stay in the cache.
const WORKSPACE: usize = 32 << 20;
const SLOT_SIZES: [usize; 2] = [2 * PAGE, 64 << 10];
/// The blocks of a rank that has a GPU to itself. The program's own kernels need multiprocessors too.
const OWN_GPU_BLOCKS: usize = 64;

/// A rank's workspace, before the others have mapped it.
pub struct Workspace {
    region: Region<Kept>,
    /// In ascending order.
    neighbours: Vec<usize>,
    /// What is the same for every launch.
    job: CollectiveJob,
    longest_unannounced: usize,
}

impl Workspace {
    pub fn new(links: &Links, fabric: &Fabric) -> Result<Self> {
        let (context, ranks) = (links.peers.worker.context(), 0..links.size());
        let mut neighbours = fabric.near[links.rank].clone();
        neighbours.sort_unstable();
        let gpus = ranks.clone().map(|rank| {
            (fabric.facts(rank).gpu.as_ref().map_or(0, |gpu| gpu.multiprocessors), fabric.sharers(rank) - 1)
        });
        // A multiprocessor has room for three blocks. Two kernels of each other rank of the GPU, which is what a client of MPS
        // runs at once, must leave room for a block of this one's.
        let blocks = gpus.clone().map(|(multiprocessors, others)| match others {
            0 => (multiprocessors / 2).min(OWN_GPU_BLOCKS),
            _ => ((3 * multiprocessors).saturating_sub(1) / (2 * others))
                .min(2 * multiprocessors / (others + 1))
                .min(MAX_BLOCKS),
        });
        let blocks = blocks.min().unwrap_or(0).max(1);
        // Those that wait for a late rank may take a quarter of its multiprocessors.
        let waiting =
            gpus.filter_map(|(multiprocessors, others)| multiprocessors.checked_div(4 * others)).min();
        let longest_unannounced = waiting.map_or(usize::MAX, |blocks| blocks.max(1) * PAGE);
        let degree = ranks.map(|rank| fabric.near[rank].len()).max().unwrap_or(0).max(1);
        // Only ranks that share a GPU have that many blocks, and they share its cache too.
        let [least, most] = [SLOT_SIZES[0], SLOT_SIZES[1] >> u32::from(blocks > OWN_GPU_BLOCKS)];
        let slot_bytes = (WORKSPACE / (blocks * degree * DEPTH) / least * least).clamp(least, most);
        let size = WORKSPACE_HEAD + blocks * neighbours.len() * DEPTH * slot_bytes;
        let device = context.device()?;
        let memory = Kept::scratch(device, size, &vec![0; WORKSPACE_HEAD], context.arenas(Some(device)))?;
        let mut job = CollectiveJob {
            workspace: memory.span.ptr,
            peers: neighbours.len() as u32,
            earlier: neighbours.partition_point(|&rank| rank < links.rank) as u32,
            ranks: links.size() as u32,
            blocks: blocks as u32,
            slot_bytes: slot_bytes as u32,
            ..Zeroable::zeroed()
        };
        for (index, theirs) in neighbours.iter().map(|&rank| &fabric.near[rank]).enumerate() {
            job.places[index] = theirs.iter().filter(|&&rank| rank < links.rank).count() as u8;
            job.degrees[index] = theirs.len() as u8;
        }
        Ok(Self {
            region: links.peers.worker.register(memory, Rights::READ_WRITE)?,
            neighbours,
            job,
            longest_unannounced,
        })
    }

    pub fn key(&self) -> RemoteKey {
        self.region.key()
    }

    /// Maps the neighbours' workspaces, given every rank's key.
    pub fn map(self, links: &Links, keys: &[RemoteKey]) -> Result<Kernels> {
        let (Self { region, neighbours, job, longest_unannounced }, context) =
            (self, links.peers.worker.context());
        let device = context.device()?;
        device.prepare_plans()?;
        let (kernel, report) = (Kernel::collective(device)?, Arc::new(PinnedPage::take(device)?));
        let mut plan = Plan::builder(&links.peers.worker).timeout(context.config().team_timeout);
        for &rank in &neighbours {
            if keys[rank].len() < WORKSPACE_HEAD + job.blocks as usize * DEPTH * job.slot_bytes as usize {
                return Err(Error::invalid(format!("rank {rank}'s workspace is too small")));
            }
            plan = plan.window(links.connect(rank)?, &keys[rank]);
        }
        let plan = plan.keeping(Arc::new((Mutex::new(region), report.clone()))).build()?;
        if !plan.is_mapped()? {
            return Err(Error::invalid("this GPU cannot map another rank's workspace"));
        }
        Ok(Kernels {
            plan,
            kernel,
            neighbours,
            job: CollectiveJob { report: report.ptr(), ..job },
            report,
            longest_unannounced,
        })
    }
}

pub struct Kernels {
    pub plan: Plan,
    kernel: Kernel<CollectiveJob>,
    neighbours: Vec<usize>,
    job: CollectiveJob,
    report: Arc<PinnedPage>,
    /// On a shared GPU, a longer collective is announced by a kernel of one block, which waits for the neighbours. Its own blocks
    /// would wait on every multiprocessor, and leave none for a kernel that a late rank has yet to run and that needs a whole one.
    longest_unannounced: usize,
}

impl Kernels {
    /// The kernel's parameter, and the blocks that it needs.
    fn job(
        &self,
        Operands { call, shape, input, output }: &Operands,
        pattern: &Pattern,
    ) -> (CollectiveJob, usize) {
        let mut job = CollectiveJob { what: call.header([0; 2]).what, math: call.math(), ..self.job };
        for (index, &rank) in self.neighbours.iter().enumerate() {
            [job.sends[index], job.expects[index]] = shape.between(rank).map(|len| len as u64);
        }
        let (blocks, is_half, mut needed) = (job.blocks as usize, call.widening() > 1, 1);
        let bit = |rank: usize| 1u16 << self.neighbours.partition_point(|&other| other < rank);
        for step in &pattern.steps {
            let ranges = shape.part(step.part, pattern.parts);
            let (src, dst, len) = match call.kind {
                Kind::Barrier => (job.workspace + TOKEN_AT, job.workspace + TOKEN_AT, 16),
                _ => (
                    input.ptr + ranges[0].start as u64,
                    output.ptr + ranges[1].start as u64,
                    step.len(shape, pattern.parts),
                ),
            };
            let (src, dst) = (if step.reads { src } else { 0 }, if step.writes { dst } else { 0 });
            let dst = if dst == src && step.from.is_empty() { 0 } else { dst };
            if len == 0 || (dst == 0 && step.to.is_empty()) {
                continue;
            }
            let piece =
                len.div_ceil(blocks).next_multiple_of(PAGE).min(job.slot_bytes as usize / call.widening());
            let averages = step.finishes && call.op == Some(ReduceOp::Average);
            let wide = step.from.iter().filter(|source| is_half && source.is_partial);
            job.steps[job.step_count as usize] = KernelStep {
                src,
                dst,
                len: len as u64,
                from: step.from.iter().map(|source| bit(source.rank)).sum(),
                to: step.to.iter().copied().map(bit).sum(),
                wide_from: wide.map(|source| bit(source.rank)).sum(),
                pages: (piece / PAGE) as u8,
                flags: (u8::from(is_half && step.is_partial) * KernelStep::HAS_WIDE_SINKS)
                    | (u8::from(averages) * KernelStep::AVERAGES),
            };
            job.step_count += 1;
            job.rounds = job.rounds.max(len.div_ceil(piece * blocks) as u32);
            needed = needed.max(len.div_ceil(piece).min(blocks));
        }
        (job, needed)
    }

    /// Queues a collective behind the team's earlier ones, on `stream` or else on one of gpulane's. Unless that is captured,
    /// it gives the end.
    ///
    /// # Safety
    /// The stream is in the primary context of the team's GPU. That reaches the operands, which stay valid until then.
    pub unsafe fn launch(
        &self,
        operands: &Operands,
        pattern: &Pattern,
        stream: Option<Stream>,
    ) -> Result<Option<Arc<PooledEvent>>> {
        let (mut job, blocks) = self.job(operands, pattern);
        self.plan.launch(stream, |stream, handle| {
            operands.events().try_for_each(|event| event.precede(stream))?;
            (job.state, job.windows) = (handle.state, handle.mappings);
            // The ranks of an all-to-all have no length in common.
            let len = if operands.call.kind == Kind::AllToAll { usize::MAX } else { operands.shape.len };
            let announcement = (len > self.longest_unannounced)
                .then_some((CollectiveJob { step_count: 0, rounds: 0, ..job }, 1));
            for (nth, (mut job, blocks)) in announcement.into_iter().chain([(job, blocks)]).enumerate() {
                // SAFETY: the plan keeps the workspaces and the report, and the caller vouches for the rest.
                let launched = unsafe { self.kernel.launch(stream, &mut job, blocks) }.map_err(Error::from);
                // After an announcement, the ranks would no longer count alike.
                launched.inspect_err(|error| {
                    if nth > 0 {
                        self.plan.stop_now(error.clone())
                    }
                })?;
            }
            Ok(())
        })
    }

    /// Why a kernel has failed, if one has.
    pub fn status(&self, links: &Links) -> Result<()> {
        let Err(error) = self.plan.status() else { return Ok(()) };
        // SAFETY: the page is ours, began as zeros, and is only ever used through these atomics.
        let report = unsafe { &*(self.report.ptr() as *const Report) };
        if let Some(&rank) = self.neighbours.get((report.peer.load(SeqCst) as usize).wrapping_sub(1)) {
            let header = |end: usize| {
                bytemuck::cast::<_, Header>(report.headers[end].each_ref().map(|word| word.load(SeqCst)))
            };
            compare([(links.rank, header(0)), (rank, header(1))])?;
            return Err(blame(rank)(Error::Closed));
        }
        if matches!(error, Error::PeerLost { .. } | Error::Closed) {
            self.neighbours
                .iter()
                .try_for_each(|&rank| links.connected(rank)?.status().map_err(blame(rank)))?;
        }
        Err(error)
    }
}
