//! Every rank's steps, run together on made-up machines with no I/O. Data is the set of the ranks that have contributed to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::HashMap;

use super::algorithm::Algorithm;
use super::call::{Call, Kind};
use super::fabric::Fabric;
use super::facts::{Cost, Facts, GpuFacts, Reach};
use super::links::overlay;
use super::pattern::Pattern;
use super::planner::Planner;

/// Hosts whose GPUs all reach each other, with `sharers` ranks taking turns on each.
fn machine(hosts: usize, gpus: usize, sharers: usize) -> Arc<[Facts]> {
    let (cost, each) = (|fixed, gbps: f64| Cost { fixed, per_byte: gbps.recip() }, gpus * sharers);
    let facts = |rank: usize| {
        let others = (rank / each * each..).take(each).filter(|&other| other != rank);
        let gpu = GpuFacts {
            uuid: ((rank / sharers) as u128).to_le_bytes(),
            multiprocessors: 132,
            is_mps_client: false,
            local: cost(8e3, 1300.0),
            staged: cost(2e4, 25.0),
            network: cost(3e4, 20.0),
            reaches: others.map(|rank| Reach { rank, cost: cost(9e3, 370.0), is_nvlink: true }).collect(),
        };
        let (host, process) = ((rank / each).to_string(), rank as u64);
        Facts { host, process, within: cost(500.0, 10.0), network: cost(1e4, 20.0), gpu: Some(gpu) }
    };
    (0..hosts * each).map(facts).collect()
}

/// Runs the ranks' steps, each rank's strictly in order, and gives what each has written to each part.
fn run(patterns: &[Arc<Pattern>]) -> HashMap<(usize, usize), Vec<usize>> {
    let (mut next, mut mail, mut written) = (vec![0; patterns.len()], HashMap::new(), HashMap::new());
    while patterns.iter().zip(&next).any(|(pattern, &next)| next < pattern.steps.len()) {
        let before = next.clone();
        for (rank, pattern) in patterns.iter().enumerate() {
            while let Some(step) = pattern.steps.get(next[rank])
                && step.from.iter().all(|source| mail.contains_key(&(source.rank, rank, step.part)))
            {
                let received =
                    step.from.iter().flat_map(|source| mail.remove(&(source.rank, rank, step.part)));
                let mut data = Vec::from_iter(received.flatten().chain(step.reads.then_some(rank)));
                data.sort_unstable();
                assert!(step.to.iter().all(|&to| mail.insert((rank, to, step.part), data.clone()).is_none()));
                assert!(!step.writes || written.insert((rank, step.part), data).is_none());
                next[rank] += 1;
            }
        }
        assert_ne!(next, before, "the ranks wait for each other");
    }
    assert!(mail.is_empty());
    written
}

fn check(kind: Kind, root: usize, patterns: &[Arc<Pattern>]) {
    let (ranks, all) = (0..patterns.len(), Vec::from_iter(0..patterns.len()));
    let pairs = |parts: usize| ranks.clone().flat_map(move |rank| (0..parts).map(move |part| (rank, part)));
    let expected = match kind {
        Kind::Broadcast => pairs(1).map(|place| (place, vec![root])).collect(),
        Kind::Reduce => HashMap::from([((root, 0), all)]),
        Kind::AllReduce => pairs(patterns[0].parts).map(|place| (place, all.clone())).collect(),
        Kind::AllGather => pairs(all.len()).map(|place| (place, vec![place.1])).collect(),
        _ => ranks.map(|rank| ((rank, rank), all.clone())).collect(),
    };
    assert!(run(patterns) == expected, "{kind} by {}", patterns[0].algorithm);
}

const TREES: [Kind; 5] =
    [Kind::Broadcast, Kind::Reduce, Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter];

#[test]
fn every_algorithm_counts_each_rank_once_and_never_waits_in_a_circle() {
    let mut checked = BTreeSet::new();
    for (hosts, gpus, sharers) in
        [(1, 1, 1), (1, 2, 1), (1, 7, 1), (1, 1, 40), (1, 3, 2), (2, 1, 1), (5, 3, 1), (3, 2, 2), (1, 20, 1)]
    {
        let (facts, size) = (machine(hosts, gpus, sharers), hosts * gpus * sharers);
        // As after a split, the ranks are not in the job's order.
        let fabric = Fabric::new(&facts, &Vec::from_iter((0..size).map(|rank| (rank * 11 + 1) % size)), true);
        for (kind, &algorithm) in
            TREES.into_iter().flat_map(|kind| Algorithm::ALL.iter().map(move |each| (kind, each)))
        {
            let pattern =
                |rank| Pattern::new(&fabric, (kind, size / 2), algorithm, rank, false).map(Arc::new);
            if let Some(patterns) = (0..size).map(pattern).collect::<Option<Vec<_>>>() {
                check(kind, size / 2, &patterns);
                checked.insert(algorithm.to_string());
            }
        }
    }
    assert_eq!(checked.len(), Algorithm::ALL.len());
}

#[test]
fn among_256_ranks_few_pairs_need_a_connection() {
    let (facts, members) = (machine(32, 8, 1), Vec::from_iter(0..256));
    let fabric = |on_gpu| Fabric::new(&facts, &members, on_gpu);
    let mut planners =
        Vec::from_iter((0..256).map(|rank| Planner::new(fabric(false), Some(fabric(true)), rank)));
    let mut connected =
        Vec::from_iter((0..256).map(|rank| BTreeSet::from_iter(overlay(rank, 256).flatten())));
    for (kind, len) in TREES[..3].iter().flat_map(|&kind| [(kind, 8), (kind, 64 << 20)]) {
        let call = Call { root: Some(77), on_gpu: true, ..Call::new(kind) };
        let patterns = Vec::from_iter(planners.iter_mut().map(|planner| planner.choose(&call, len).unwrap()));
        check(kind, 77, &patterns);
        connected.iter_mut().zip(&patterns).for_each(|(peers, pattern)| peers.extend(pattern.partners()));
    }
    let (pairs, most) =
        (connected.iter().map(BTreeSet::len).sum::<usize>() / 2, connected.iter().map(BTreeSet::len).max());
    println!("{pairs} of the 32,640 pairs are connected, and no rank has more than {most:?} peers");
    assert!(pairs < 2100 && most <= Some(24), "{pairs}, {most:?}");
}
