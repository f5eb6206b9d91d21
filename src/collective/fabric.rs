//! What joins the ranks of a team, for host memory or for GPU memory, and the graph that each algorithm takes through that.
//!
//! The ranks of a time-sliced GPU form a *unit*, for which its *leader* stands. Any other rank is a unit of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use super::algorithm::Algorithm;
use super::facts::{Cost, Facts};
use crate::cuda::collective_abi::{MAX_PEERS, MAX_SOURCES};

/// The children that a rank has at most in its unit's tree, and in its host's. With those on other hosts, one launch combines them.
const UNIT_FAN: usize = 32;
const HOST_FAN: usize = 16;
const _: () = assert!(UNIT_FAN + HOST_FAN + 4 <= MAX_SOURCES);
/// The steps that a search for a ring may take. A DGX-1 needs tens.
const RING_SEARCH: usize = 20_000;

/// For each rank, those that it can pass data to.
pub type Graph = Vec<Vec<usize>>;

pub struct Fabric {
    facts: Arc<[Facts]>,
    /// Each rank's place among the facts.
    members: Vec<usize>,
    pub on_gpu: bool,
    /// For each rank: its leader, its host's index, and the first rank of its GPU.
    pub leader: Vec<usize>,
    pub host: Vec<usize>,
    pub gpu: Vec<usize>,
    /// The leaders of each host.
    hosts: Vec<Vec<usize>>,
    /// For each leader, the leaders of its host that it should talk to, the fastest first.
    pub near: Graph,
    /// Whether all of those are mapped, and whether they are all there are.
    is_mapped: bool,
    is_complete: bool,
    is_time_sliced: bool,
}

impl Fabric {
    pub fn new(facts: &Arc<[Facts]>, members: &[usize], on_gpu: bool) -> Self {
        let (ranks, of) = (0..members.len(), |rank: usize| &facts[members[rank]]);
        // Threads of one process count too: two kernels that wait for each other may get one hardware queue.
        let takes_turns = |own: &Facts| {
            let sharers = Vec::from_iter(facts.iter().filter(|other| other.shares_gpu_with(own)));
            let is_apart = |a: &&Facts| sharers.iter().filter(|b| a.process == b.process).count() == 1;
            let is_client = |a: &&Facts| a.gpu.as_ref().is_some_and(|gpu| gpu.is_mps_client);
            on_gpu && sharers.len() > 1 && !sharers.iter().all(|sharer| is_client(sharer) && is_apart(sharer))
        };
        let sharers = |rank| ranks.clone().filter(move |&other| of(other).shares_gpu_with(of(rank)));
        let gpu = Vec::from_iter(ranks.clone().map(|rank| sharers(rank).next().unwrap_or(rank)));
        let is_sliced = Vec::from_iter(ranks.clone().map(|rank| gpu[rank] == rank && takes_turns(of(rank))));
        // The same process leads in every team, as it does the copies for all connections between two.
        let lead = |rank| sharers(rank).min_by_key(|&other| members[other]).filter(|_| is_sliced[gpu[rank]]);
        let leader = Vec::from_iter(ranks.clone().map(|rank| lead(rank).unwrap_or(rank)));
        let mut hosts = Vec::<Vec<usize>>::new();
        for rank in ranks.clone().filter(|&rank| leader[rank] == rank) {
            match hosts.iter_mut().find(|host| of(host[0]).host == of(rank).host) {
                Some(host) => host.push(rank),
                None => hosts.push(vec![rank]),
            }
        }
        let host = ranks
            .map(|rank| hosts.iter().take_while(|host| of(host[0]).host != of(rank).host).count())
            .collect();
        let (facts, members, near) = (facts.clone(), members.to_vec(), vec![Vec::new(); members.len()]);
        let (is_mapped, is_complete, is_time_sliced) = (true, true, is_sliced.contains(&true));
        let mut fabric = Self {
            facts,
            members,
            on_gpu,
            leader,
            host,
            gpu,
            hosts,
            near,
            is_mapped,
            is_complete,
            is_time_sliced,
        };
        fabric.hosts.clone().iter().for_each(|leaders| fabric.join(leaders));
        fabric
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn facts(&self, rank: usize) -> &Facts {
        &self.facts[self.members[rank]]
    }

    /// How many ranks of the whole job use this one's GPU.
    pub fn sharers(&self, rank: usize) -> usize {
        self.facts.iter().filter(|other| other.shares_gpu_with(self.facts(rank))).count().max(1)
    }

    /// Whether each maps the other's GPU, and if so, whether that is over NVLink.
    fn link(&self, a: usize, b: usize) -> Option<bool> {
        let reach = |from, to: usize| self.facts(from).reach(self.members[to]);
        reach(a, b).zip(reach(b, a)).map(|(there, back)| there.is_nvlink && back.is_nvlink)
    }

    /// Sets `near` for one host: to NVLink if that joins all its leaders, or else to peer access, or else to every pair.
    fn join(&mut self, leaders: &[usize]) {
        for least in [Some(true), Some(false), None] {
            for &a in leaders {
                let mut near = Vec::from_iter(
                    leaders.iter().copied().filter(|&b| a != b && (!self.on_gpu || self.link(a, b) >= least)),
                );
                near.sort_by(|&b, &c| self.cost(a, b).per_byte.total_cmp(&self.cost(a, c).per_byte));
                self.near[a] = near;
            }
            if spread(&self.near, leaders[0], HOST_FAN).len() + 1 == leaders.len() {
                self.is_mapped &= least.is_some();
                self.is_complete &= leaders.iter().all(|&a| self.near[a].len() + 1 == leaders.len());
                return;
            }
        }
    }

    /// Of a transfer from one rank to another.
    pub fn cost(&self, from: usize, to: usize) -> Cost {
        let (facts, is_far) = (self.facts(from), self.host[from] != self.host[to]);
        match facts.gpu.as_ref().filter(|_| self.on_gpu) {
            Some(gpu) if is_far => gpu.network,
            Some(gpu) if from == to => gpu.local,
            Some(gpu) => facts.reach(self.members[to]).map_or(gpu.staged, |reach| reach.cost),
            None if is_far => facts.network,
            None => facts.within,
        }
    }

    /// Whether the ranks' kernels could wait for each other, and reach their neighbours.
    pub fn suits_kernels(&self) -> bool {
        let are_joined =
            self.hosts.len() == 1 && self.is_mapped && !self.is_time_sliced && self.size() <= MAX_PEERS;
        self.on_gpu && (are_joined || self.size() == 1)
    }

    /// Whether talking to every rank takes no slower way than there is, and crosses the network no more often than it must.
    pub fn is_flat(&self) -> bool {
        let leaders: usize = self.hosts.iter().map(Vec::len).sum();
        self.is_complete && leaders == self.size() && [1, leaders].contains(&self.hosts.len())
    }

    /// The ranks among which an all-reduce is divided.
    pub fn owners(&self, algorithm: Algorithm) -> Vec<usize> {
        match algorithm {
            Algorithm::TwoShot => (0..self.size()).collect(),
            Algorithm::Ring => self.hosts[0].clone(),
            Algorithm::Hierarchical => self.heads(),
            _ => vec![self.hosts[0][0]],
        }
    }

    /// The rank of each host that talks to the others.
    fn heads(&self) -> Vec<usize> {
        self.hosts.iter().map(|leaders| leaders[0]).collect()
    }

    /// `None` if the algorithm does not apply. For one-shot and two-shot it is empty, as they join all pairs.
    pub fn graph(&self, algorithm: Algorithm) -> Option<Graph> {
        let (is_one_unit, heads) = (self.size() > 1 && self.hosts.concat().len() == 1, self.heads());
        let cycle = match algorithm {
            Algorithm::OneShot | Algorithm::TwoShot => return Some(Vec::new()),
            Algorithm::Leader if is_one_unit => Vec::new(),
            Algorithm::Tree if !is_one_unit => Vec::new(),
            Algorithm::Ring if heads.len() == 1 && !is_one_unit => self.ring()?,
            Algorithm::Hierarchical if heads.len() > 1 => heads.clone(),
            _ => return None,
        };
        let tree = |ranks: &[usize], fan| {
            Vec::from_iter((1..ranks.len()).map(|nth| (ranks[(nth - 1) / fan], ranks[nth])))
        };
        let mut edges = Vec::new();
        for &leader in self.hosts.iter().flatten() {
            let members = (0..self.size()).filter(|&rank| rank != leader && self.leader[rank] == leader);
            edges.extend(tree(&Vec::from_iter([leader].into_iter().chain(members)), UNIT_FAN));
        }
        if algorithm != Algorithm::Ring {
            edges.extend(heads.iter().flat_map(|&head| spread(&self.near, head, HOST_FAN)));
        }
        if algorithm == Algorithm::Tree {
            edges.extend(tree(&heads, 2));
        }
        let mut graph = vec![Vec::new(); self.size()];
        let round = cycle.iter().copied().zip(cycle.iter().copied().cycle().skip(1));
        edges
            .into_iter()
            .flat_map(|(a, b)| [(a, b), (b, a)])
            .chain(round)
            .for_each(|(a, b)| graph[a].push(b));
        Some(graph)
    }

    /// The cycle through the only host's leaders whose slowest link is fastest.
    fn ring(&self) -> Option<Vec<usize>> {
        let leaders = &self.hosts[0];
        let links = leaders.iter().flat_map(|&a| self.near[a].iter().map(move |&b| (a, b)));
        let mut limits = Vec::from_iter(links.map(|(a, b)| self.cost(a, b).per_byte));
        limits.sort_by(f64::total_cmp);
        limits.dedup();
        limits.into_iter().find_map(|limit| {
            let (mut path, mut steps) = (vec![leaders[0]], RING_SEARCH);
            self.close(&mut path, limit, &mut steps).then_some(path)
        })
    }

    /// Extends `path` to a cycle whose links take no more than `limit` a byte, and says whether it could.
    fn close(&self, path: &mut Vec<usize>, limit: f64, steps: &mut usize) -> bool {
        let last = path[path.len() - 1];
        let mut onward =
            self.near[last].iter().copied().take_while(|&next| self.cost(last, next).per_byte <= limit);
        if path.len() == self.hosts[0].len() {
            return onward.any(|next| next == path[0]);
        }
        onward.any(|next| {
            if *steps == 0 || path.contains(&next) {
                return false;
            }
            *steps -= 1;
            path.push(next);
            self.close(path, limit, steps) || path.pop().is_none()
        })
    }

    /// What decides among the algorithms, in words.
    pub fn describe(&self) -> String {
        let (hosts, leaders) = (self.hosts.len(), self.hosts.concat().len());
        let within = match () {
            () if !self.on_gpu => "use host memory",
            () if leaders == 1 && self.size() > 1 => "take turns on one GPU",
            () if leaders < self.size() => "take turns on their GPUs",
            () if self.is_time_sliced => "take turns on their GPUs with other ranks of the job",
            () if leaders == hosts => "have a GPU each",
            () if !self.is_mapped => "have GPUs that cannot all map each other",
            () if !self.is_complete => "have GPUs whose fastest links join only some pairs",
            () => "all map each other's GPU memory",
        };
        let place = if hosts == 1 { "one host".into() } else { format!("{hosts} hosts") };
        format!("the ranks, {} on {place}, {within}", self.size())
    }
}

/// The edges of a breadth-first tree from `root`, each from parent to child, in which none has more than `fan` children.
pub fn spread(graph: &Graph, root: usize, fan: usize) -> Vec<(usize, usize)> {
    let (mut is_reached, mut edges) = (vec![false; graph.len()], Vec::new());
    is_reached[root] = true;
    let mut queue = VecDeque::from([root]);
    while let Some(parent) = queue.pop_front() {
        let children =
            graph[parent].iter().filter(|&&child| !std::mem::replace(&mut is_reached[child], true));
        for &child in children.take(fan) {
            edges.push((parent, child));
            queue.push_back(child);
        }
    }
    edges
}
