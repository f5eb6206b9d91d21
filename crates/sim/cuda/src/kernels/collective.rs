//! The twin of the library's src/cuda/collective.cu. It runs the blocks in turn, as every rank's twin does.

use std::sync::atomic::Ordering::SeqCst;

use bytemuck::AnyBitPattern;

use super::reduce::{Ends, Math};
use super::waiting::{OVERLAP, State};
use super::{Launch, Twin};
use crate::error::{Error, Result, ensure};

pub const TWINS: &[Twin] =
    &[Twin { name: "gpulane_collective", params: &[size_of::<Job>()], run: collective }];

const MISMATCH: u32 = 0x307;
const DEPTH: u64 = 2;
/// Where a `Workspace` has its fields, and its slots.
const IS_RUNNING: u64 = 8;
const HAS_REPORTED: u64 = 16;
const CALLS: u64 = 256;
const QUEUES: u64 = CALLS + 16 * 64;
const SLOTS: u64 = QUEUES + 128 * 16 * 64;
/// The same for a `Queue`.
const FILLED: u64 = 0;
const FREED: u64 = 8;
const COUNTS: u64 = 32;

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Step {
    src: u64,
    dst: u64,
    len: u64,
    from: u16,
    to: u16,
    wide_from: u16,
    pages: u8,
    flags: u8,
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Job {
    state: u64,
    windows: u64,
    workspace: u64,
    report: u64,
    what: u64,
    sends: [u64; 16],
    expects: [u64; 16],
    math: Math,
    peers: u32,
    earlier: u32,
    ranks: u32,
    blocks: u32,
    slot_bytes: u32,
    step_count: u32,
    rounds: u32,
    _padding: u32,
    places: [u8; 16],
    degrees: [u8; 16],
    steps: [Step; 32],
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Mapping {
    base: u64,
    _len: u64,
    gone: u64,
    _rights: u32,
    closed: u32,
}

/// Why a launch ends early.
enum Stop {
    Fault(Error),
    Code(u32),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

type Outcome = std::result::Result<(), Stop>;

struct Grid<'a> {
    launch: &'a Launch,
    job: Job,
    state: &'a State<'a>,
    windows: Vec<Mapping>,
    number: u64,
}

impl Grid<'_> {
    fn header(&self, peer: usize) -> [u64; 3] {
        [self.job.what, self.job.sends[peer], self.job.expects[peer]]
    }

    fn wait(&self, peer: usize, word: u64, value: u64) -> Outcome {
        Some(self.state.wait(word, value, self.windows[peer].gone)?)
            .filter(|&code| code != 0)
            .map_or(Ok(()), |code| Err(Stop::Code(code)))
    }

    fn report(&self, peer: usize, headers: [[u64; 3]; 2], code: u32) -> Outcome {
        if self.launch.atomic_u32(self.job.workspace + HAS_REPORTED)?.swap(1, SeqCst) == 0 {
            self.launch.store(self.job.report + 8, headers)?;
            self.launch.atomic_u64(self.job.report)?.store(peer as u64 + 1, SeqCst);
        }
        Err(Stop::Code(code))
    }

    fn compare(&self) -> Outcome {
        // The kernel waits for all at once, so a neighbour that disagrees is found while another is late.
        let call = |peer: usize| self.job.workspace + CALLS + 64 * peer as u64 + 32 * (self.number % 2);
        let (mut awaited, since) = (Vec::from_iter(0..self.windows.len()), std::time::Instant::now());
        while !awaited.is_empty() {
            for index in (0..awaited.len()).rev() {
                let peer = awaited[index];
                let code = self.state.reason_to_stop(self.windows[peer].gone, since)?;
                if self.launch.atomic_u64(call(peer))?.load(SeqCst) < self.number {
                    code.map_or(Ok(()), |code| Err(Stop::Code(code)))?;
                    continue;
                }
                let (own, other): (_, [u64; 3]) =
                    (self.header(awaited.remove(index)), self.launch.load(call(peer) + 8)?);
                let difference =
                    (own[0] ^ other[0]) << if own[0] >> 56 != 0 && other[0] >> 56 != 0 { 0 } else { 8 };
                if difference != 0 || [own[1], own[2]] != [other[2], other[1]] {
                    return self.report(peer, [own, other], MISMATCH);
                }
            }
            awaited.first().map_or(Ok(()), |_| self.launch.pause(since))?;
        }
        Ok(())
    }

    /// One piece of a step.
    fn take(&self, block: u64, step: &Step, begin: u64, len: u64) -> Outcome {
        let Self { launch, job, .. } = self;
        let queue = |workspace: u64, peer: u64| workspace + QUEUES + 64 * (16 * block + peer);
        let slot = |workspace: u64, degree: u64, peer: u64, count: u64| {
            workspace + SLOTS + ((block * degree + peer) * DEPTH + count % DEPTH) * u64::from(job.slot_bytes)
        };
        let (mut sources, mut sinks, mut signals) = (Vec::new(), Vec::new(), Vec::new());
        for (peer, window) in self.windows.iter().enumerate() {
            let (ours, place) = (queue(job.workspace, peer as u64), u64::from(job.places[peer]));
            let [mut sent, mut received]: [u64; 2] = launch.load(ours + COUNTS)?;
            if step.from >> peer & 1 != 0 {
                self.wait(peer, ours + FILLED, received + 1)?;
                sources.push((
                    slot(job.workspace, job.peers.into(), peer as u64, received),
                    step.wide_from >> peer & 1 != 0,
                ));
                received += 1;
                signals.push((queue(window.base, place) + FREED, received));
            }
            if step.to >> peer & 1 != 0 {
                self.wait(peer, ours + FREED, (sent + 1).saturating_sub(DEPTH))?;
                sinks.push(slot(window.base, job.degrees[peer].into(), place, sent));
                sent += 1;
                signals.push((queue(window.base, place) + FILLED, sent));
            }
            launch.store(ours + COUNTS, [sent, received])?;
        }
        if step.src != 0 {
            sources.insert(
                (u32::from(step.from) & ((1 << job.earlier) - 1)).count_ones() as usize,
                (step.src + begin, false),
            );
        }
        sinks.extend((step.dst != 0).then_some(step.dst + begin));
        let (has_wide_sinks, divisor) =
            (step.flags & 1 != 0, if step.flags & 2 != 0 { job.ranks } else { 1 });
        ensure(len << u32::from(has_wide_sinks) <= job.slot_bytes.into(), Error::ILLEGAL_ADDRESS)?;
        let is_aligned = (step.src | step.dst).is_multiple_of(16);
        Ends { sources, sinks, divisor, has_wide_sinks, is_aligned }.combine(launch, job.math, len)?;
        signals.into_iter().try_for_each(|(word, count)| {
            Ok(launch.atomic_u64(word).map(|word| word.store(count, SeqCst))?)
        })
    }

    fn run(&self, blocks: u64) -> Outcome {
        let Self { launch, job, .. } = self;
        if let Some(peer) = self.windows.iter().position(|window| window.closed != 0) {
            return self.report(peer, [[0; 3]; 2], self.windows[peer].closed);
        } else if launch.atomic_u32(job.workspace + IS_RUNNING)?.swap(1, SeqCst) != 0 {
            return Err(Stop::Code(OVERLAP));
        }
        for (peer, window) in self.windows.iter().enumerate() {
            let call = window.base + CALLS + 64 * u64::from(job.places[peer]) + 32 * (self.number % 2);
            launch.store(call + 8, self.header(peer))?;
            launch.atomic_u64(call)?.store(self.number, SeqCst);
        }
        self.compare()?;
        for (block, round) in
            (0..blocks).flat_map(|block| (0..u64::from(job.rounds)).map(move |round| (block, round)))
        {
            for step in &job.steps[..job.step_count as usize] {
                let piece = u64::from(step.pages) * 4096;
                let begin = (round * u64::from(job.blocks) + block) * piece;
                if begin < step.len {
                    self.take(block, step, begin, piece.min(step.len - begin))?;
                }
            }
        }
        launch.atomic_u64(job.workspace)?.store(self.number, SeqCst);
        launch.atomic_u32(job.workspace + IS_RUNNING)?.store(0, SeqCst);
        Ok(())
    }
}

fn collective(launch: &Launch) -> Result {
    let job: Job = launch.param(0);
    let ([blocks, 1, 1], [256, 1, 1]) = (launch.grid, launch.block) else { return Err(Error::LAUNCH_FAILED) };
    ensure(
        blocks <= job.blocks && job.blocks <= 128 && job.peers <= 16 && job.step_count <= 32,
        Error::LAUNCH_FAILED,
    )?;
    let state = &State::at(launch, job.state)?;
    if state.word(job.state)? != 0 {
        return Ok(());
    }
    let windows =
        (0..u64::from(job.peers)).map(|peer| launch.load(job.windows + 32 * peer)).collect::<Result<_>>()?;
    let number = launch.atomic_u64(job.workspace)?.load(SeqCst) + 1;
    match (Grid { launch, job, state, windows, number }).run(blocks.into()) {
        Ok(()) => Ok(()),
        Err(Stop::Code(code)) => state.fail(code),
        Err(Stop::Fault(error)) => Err(error),
    }
}
