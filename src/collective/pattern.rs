//! An algorithm as the steps of each rank, and what those are expected to take. It does no I/O, and knows no sizes.
//!
//! A collective has *parts*. Each is reduced up a tree, or passed down one, or both: an algorithm only chooses the trees.
//! A step's *level* is its depth in its tree, and is negative on the way up. Data always goes from one level to the next, so
//! ranks that take their steps in the order of levels never wait for each other in a circle.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::algorithm::Algorithm;
use super::call::{Kind, Shape};
use super::fabric::{Fabric, Graph, spread};
use crate::cuda::collective_abi::{MAX_PEERS, MAX_STEPS};

/// A kernel's start, and each hop of its data, in nanoseconds. They fit `gpulane perf --start graph` under MPS on an H200.
const KERNEL_HOP: f64 = 3000.0;
/// What each step adds for the rank that has most: a fence in a kernel, or posting a request.
const STEP: f64 = 700.0;
/// A chain of ranks works on this many bytes at once, so only that much waits for every link in turn.
const PIPELINED: f64 = (4 << 20) as f64;

#[derive(Clone, Copy)]
pub struct Source {
    pub rank: usize,
    /// Whether it sends a partial result, and not its input or a final one.
    pub is_partial: bool,
}

/// Combines the rank's input, if it `reads`, with what comes `from` others, all in the order of their ranks. The result goes to
/// the output, if it `writes`, and `to` others.
#[derive(Clone, Default)]
pub struct Step {
    level: isize,
    pub part: usize,
    pub reads: bool,
    pub writes: bool,
    pub from: SmallVec<[Source; 1]>,
    pub to: SmallVec<[usize; 2]>,
    /// Whether the result is partial, or is the end of a reduction.
    pub is_partial: bool,
    pub finishes: bool,
}

impl Step {
    /// The bytes of its part, of which there are this many.
    pub fn len(&self, shape: &Shape, parts: usize) -> usize {
        shape.part(self.part, parts)[usize::from(!self.reads)].len()
    }

    /// Whether it only takes a result, which can then be received in its place.
    pub fn only_receives(&self, kind: Kind) -> bool {
        // In place, an all-to-all has yet to send what lies there.
        self.from.len() == 1 && !self.reads && kind != Kind::AllToAll
    }

    /// The buffers that it needs when it is moved by messages: for what comes, and for a result that only passes through.
    pub fn slots(&self, kind: Kind) -> usize {
        if self.from.is_empty() || self.only_receives(kind) {
            0
        } else {
            self.from.len() + usize::from(!self.writes)
        }
    }
}

/// One rank's steps. All other fields are the same at every rank.
pub struct Pattern {
    pub algorithm: Algorithm,
    pub steps: Vec<Step>,
    pub parts: usize,
    /// The most that any rank's steps need.
    pub slots: usize,
    pub is_kernel: bool,
    /// Whether it avoids the fabric's fast ways, or crosses the network needlessly.
    pub is_detour: bool,
    /// In nanoseconds: whatever the size, for a byte on the busiest link, and for a byte along the longest chain.
    fixed: f64,
    busiest: f64,
    chain: f64,
}

impl Pattern {
    /// `None` if the algorithm cannot do that among these ranks. `has_kernels` says whether their workspaces are mapped.
    pub fn new(
        fabric: &Fabric,
        (kind, root): (Kind, usize),
        algorithm: Algorithm,
        rank: usize,
        has_kernels: bool,
    ) -> Option<Self> {
        let (size, is_direct) = (fabric.size(), matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot));
        let applies = match kind {
            // Kernels swap headers with their neighbours. If those are not all ranks, a token goes up a tree and down.
            Kind::Barrier if has_kernels && !fabric.is_flat() => algorithm == Algorithm::Tree,
            Kind::Barrier | Kind::Gather | Kind::Scatter | Kind::AllToAll => algorithm == Algorithm::OneShot,
            _ if is_direct => {
                size <= MAX_PEERS && (algorithm == Algorithm::OneShot || kind == Kind::AllReduce)
            }
            _ => true,
        };
        let (graph, owners) = (applies.then(|| fabric.graph(algorithm))??, fabric.owners(algorithm));
        let parts = if kind == Kind::AllReduce { owners.len() } else { 1 };
        let (mut steps, mut tally) = (Vec::new(), Tally::new(fabric, kind, has_kernels));
        let mut emit = |who: usize, step: Step| {
            tally.add(who, &step);
            steps.extend((who == rank).then_some(step));
        };
        let trees = Trees { graph: &graph, size, is_direct };
        let reducer = |rank: usize| if is_direct { rank } else { fabric.leader[rank] };
        match kind {
            Kind::Barrier if is_direct => {}
            Kind::Barrier => trees.reduce(owners[0], 0, None, &mut emit),
            Kind::Broadcast => trees.pass_down(root, 0, &mut emit),
            Kind::Reduce => trees.reduce(reducer(root), 0, Some(root), &mut emit),
            Kind::AllReduce if algorithm == Algorithm::OneShot => {
                (0..size).for_each(|who| one_shot(who, size, &mut emit))
            }
            Kind::AllReduce => owners
                .iter()
                .enumerate()
                .for_each(|(part, &owner)| trees.reduce(owner, part, None, &mut emit)),
            Kind::AllGather => (0..size).for_each(|part| trees.pass_down(part, part, &mut emit)),
            Kind::ReduceScatter => {
                (0..size).for_each(|part| trees.reduce(reducer(part), part, Some(part), &mut emit))
            }
            Kind::Gather => (0..size).for_each(|part| pass([part, root], [part; 2], &mut emit)),
            Kind::Scatter => (0..size).for_each(|part| pass([root, part], [part; 2], &mut emit)),
            Kind::AllToAll => (0..size * size)
                .map(|pair| [pair / size, pair % size])
                .for_each(|[a, b]| pass([a, b], [b, a], &mut emit)),
        }
        steps.sort_by_key(|step| step.level);
        let is_kernel = tally.fits_kernel && tally.steps.iter().all(|&steps| steps <= MAX_STEPS);
        let hops =
            tally.levels.iter().flatten().map(|&(fixed, _)| if is_kernel { KERNEL_HOP } else { fixed });
        Some(Self {
            algorithm,
            steps,
            parts,
            slots: tally.slots.iter().copied().max()?,
            is_kernel,
            is_detour: is_direct && !fabric.is_flat(),
            fixed: if is_kernel { KERNEL_HOP } else { 0.0 }
                + hops.sum::<f64>()
                + STEP * tally.steps.iter().copied().max()? as f64,
            busiest: tally
                .loads
                .iter()
                .flatten()
                .copied()
                .fold(if is_kernel { tally.kernel_load() } else { 0.0 }, f64::max),
            chain: tally.levels.iter().flatten().map(|&(_, per_byte)| per_byte).sum(),
        })
    }

    /// For a call whose shape has this length.
    pub fn nanoseconds(&self, len: usize) -> f64 {
        let part = len as f64 / self.parts as f64;
        self.fixed + (part * self.busiest).max(part.min(PIPELINED) * self.chain)
    }

    /// The ranks that this one talks to, some more than once.
    pub fn partners(&self) -> impl Iterator<Item = usize> {
        self.steps
            .iter()
            .flat_map(|step| step.from.iter().map(|source| source.rank).chain(step.to.iter().copied()))
    }
}

fn from(rank: usize) -> Source {
    Source { rank, is_partial: false }
}

/// From one rank's input to another's output. Each has its own number for the part.
fn pass([a, b]: [usize; 2], parts: [usize; 2], emit: &mut impl FnMut(usize, Step)) {
    let to = [b].into_iter().filter(|_| a != b).collect();
    emit(a, Step { part: parts[0], reads: true, writes: a == b, to, ..Step::default() });
    if a != b {
        emit(b, Step { level: 1, part: parts[1], writes: true, from: [from(a)].into(), ..Step::default() });
    }
}

fn one_shot(who: usize, size: usize, emit: &mut impl FnMut(usize, Step)) {
    let (others, reads) = ((0..size).filter(|&other| other != who), Step { reads: true, ..Step::default() });
    if size > 1 {
        emit(who, Step { level: -1, to: others.clone().collect(), ..reads.clone() });
    }
    emit(who, Step { writes: true, finishes: true, from: others.map(from).collect(), ..reads });
}

struct Trees<'a> {
    graph: &'a Graph,
    size: usize,
    is_direct: bool,
}

#[derive(Clone, Default)]
struct Node {
    depth: isize,
    parent: Option<usize>,
    children: SmallVec<[usize; 2]>,
}

impl Trees<'_> {
    fn rooted_at(&self, root: usize) -> Vec<Node> {
        let star = || (0..self.size).filter(|&rank| rank != root).map(|rank| (root, rank)).collect();
        let mut nodes = vec![Node::default(); self.size];
        for (parent, child) in if self.is_direct { star() } else { spread(self.graph, root, usize::MAX) } {
            (nodes[child].depth, nodes[child].parent) = (nodes[parent].depth + 1, Some(parent));
            nodes[parent].children.push(child);
        }
        nodes.iter_mut().for_each(|node| node.children.sort_unstable());
        nodes
    }

    fn pass_down(&self, root: usize, part: usize, emit: &mut impl FnMut(usize, Step)) {
        self.rooted_at(root)
            .iter()
            .enumerate()
            .for_each(|(who, node)| emit(who, Step { reads: who == root, ..node.down(part) }));
    }

    /// The result goes to `only`, which is the root or a child of it, or else to all.
    fn reduce(&self, root: usize, part: usize, only: Option<usize>, emit: &mut impl FnMut(usize, Step)) {
        let nodes = self.rooted_at(root);
        for (who, node) in nodes.iter().enumerate() {
            let source = |&rank: &usize| Source { rank, is_partial: !nodes[rank].children.is_empty() };
            let up = Step {
                level: -node.depth,
                part,
                reads: true,
                from: node.children.iter().map(source).collect(),
                ..Step::default()
            };
            let Some(parent) = node.parent else {
                let to = only.map_or(node.children.clone(), |only| {
                    [only].into_iter().filter(|&only| only != root).collect()
                });
                emit(who, Step { writes: only.is_none_or(|only| only == root), finishes: true, to, ..up });
                continue;
            };
            emit(
                who,
                Step { is_partial: !node.children.is_empty(), to: [parent].into_iter().collect(), ..up },
            );
            match only {
                None => emit(who, node.down(part)),
                Some(only) if only == who => {
                    emit(who, Node { depth: 1, parent: Some(root), ..Node::default() }.down(part))
                }
                Some(_) => {}
            }
        }
    }
}

impl Node {
    fn down(&self, part: usize) -> Step {
        let (from, to) = (self.parent.map(from).into_iter().collect(), self.children.clone());
        Step { level: self.depth, part, writes: true, from, to, ..Step::default() }
    }
}

/// What the steps of all ranks add up to.
struct Tally<'a> {
    fabric: &'a Fabric,
    kind: Kind,
    steps: Vec<usize>,
    slots: Vec<usize>,
    /// The time for a byte of each part in a rank's memory, on its links out and in, and on its host's to the network.
    loads: Vec<[f64; 4]>,
    /// The slowest transfer that leaves each level, if any does: its fixed time, and that for a byte.
    levels: Vec<Option<(f64, f64)>>,
    fits_kernel: bool,
    /// For a kernel, the time for a byte of each part in a rank's memory, by level and rank.
    work: HashMap<(isize, usize), f64>,
    /// A kernel's queues have room for one transfer between two ranks at each level.
    transfers: HashSet<(isize, usize, usize)>,
}

impl<'a> Tally<'a> {
    fn new(fabric: &'a Fabric, kind: Kind, fits_kernel: bool) -> Self {
        let (size, transfers) = (fabric.size(), HashSet::new());
        let (steps, slots, loads, levels) =
            (vec![0; size], vec![0; size], vec![[0.0; 4]; size], vec![None; 2 * size + 1]);
        Self { fabric, kind, steps, slots, loads, levels, fits_kernel, work: HashMap::new(), transfers }
    }

    /// A kernel's blocks take the levels in turn, and have only their rank's share of its GPU.
    fn kernel_load(&self) -> f64 {
        let mut slowest = BTreeMap::<isize, f64>::new();
        for (&(level, rank), time) in &self.work {
            let slowest = slowest.entry(level).or_default();
            *slowest = slowest.max(time * self.fabric.sharers(rank) as f64);
        }
        slowest.values().sum()
    }

    fn add(&mut self, who: usize, step: &Step) {
        let fabric = self.fabric;
        self.steps[who] += 1;
        self.slots[who] += step.slots(self.kind);
        // A copy reads and writes each byte once.
        let passes = (step.from.len() + usize::from(step.reads) + usize::from(step.writes)) as f64 / 2.0;
        let memory = if fabric.on_gpu { fabric.gpu[who] } else { who };
        self.loads[memory][0] += passes * fabric.cost(who, who).per_byte;
        if self.fits_kernel {
            *self.work.entry((step.level, who)).or_default() +=
                (passes + step.to.len() as f64 / 2.0) * fabric.cost(who, who).per_byte;
        }
        for &to in &step.to {
            let cost = fabric.cost(who, to);
            if fabric.host[who] != fabric.host[to] {
                self.loads[fabric.host[who]][3] += cost.per_byte;
            } else if fabric.on_gpu && fabric.gpu[to] == memory {
                self.loads[memory][0] += cost.per_byte / 2.0;
            } else {
                self.loads[who][1] += cost.per_byte;
                self.loads[to][2] += cost.per_byte;
            }
            let slowest = self.levels[fabric.size().wrapping_add_signed(step.level)].get_or_insert_default();
            *slowest = (slowest.0.max(cost.fixed), slowest.1.max(cost.per_byte));
            self.fits_kernel = self.fits_kernel
                && fabric.near[who].contains(&to)
                && self.transfers.insert((step.level, who, to));
        }
    }
}
