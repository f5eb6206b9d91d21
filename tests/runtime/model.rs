//! Random mixes of operations, held against a simple model. Both sides draw the same plan from a seed.

use std::collections::VecDeque;

use gpulane::{Atomic, Rights, TagFilter};
use gpulane_testkit::Test;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};

use crate::named;
use crate::support::{Kind, Side, Way, assert_same, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(&Way::all(), "model", named![random_mixes_match_the_model])
}

const REGION: usize = 600_000;

#[derive(Debug, Clone, Copy)]
enum Step {
    Send(u64),
    SendActive(u64),
    Write,
    /// These take the earliest message that fits, and are skipped if the plan has sent none yet.
    Receive(Option<u64>),
    Claim,
    Read,
    Put,
    Get,
    Add,
}

fn plan(seed: u8) -> Vec<(Step, Kind, usize, usize)> {
    let step = prop_oneof![
        2 => (0..3u64).prop_map(Step::Send),
        1 => (0..3u64).prop_map(Step::SendActive),
        2 => prop::option::of(0..3u64).prop_map(Step::Receive),
        6 => prop::sample::select(&[Step::Write, Step::Claim, Step::Read, Step::Put, Step::Get, Step::Add][..]),
    ];
    let len = prop_oneof![0..64usize, 8000..8400usize, 0..REGION / 2];
    let steps = prop::collection::vec((step, prop::sample::select(&Kind::ALL[..]), len, 0..REGION / 2), 80);
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    steps.new_tree(&mut TestRunner::new_with_rng(Default::default(), random)).unwrap().current()
}

/// `GPULANE_TEST_SEEDS=200` runs more of them.
fn random_mixes_match_the_model(side: &Side) {
    let seeds = std::env::var("GPULANE_TEST_SEEDS").map_or(6, |seeds| seeds.parse().unwrap());
    (0..seeds).for_each(|seed| run(side, seed));
}

fn run(side: &Side, seed: u8) {
    let peer = &side.peer;
    let region = side
        .worker
        .register(side.zeros(Kind::ALL[usize::from(seed) % Kind::ALL.len()], REGION), Rights::READ_WRITE)
        .unwrap();
    let key = side.swap_keys(region.key());
    let (mut tags, mut active, mut stream) = (VecDeque::new(), VecDeque::new(), Vec::new());
    let mut memory = vec![0; REGION];
    // Nothing is waited for until the end, so that all of it is in flight at once.
    let (mut sends, mut checks) = (Vec::new(), Vec::<Box<dyn FnOnce()>>::new());

    let leftovers = [Step::Receive(None), Step::Claim, Step::Read].map(|step| (step, Kind::CUDA, REGION, 0));
    for (n, (step, kind, len, at)) in plan(seed).into_iter().chain(leftovers.repeat(80)).enumerate() {
        let (data, what) = (pattern(len.min(REGION / 2), n as u64), (seed, n, step, kind, len));
        let mut expect = |got: Box<dyn FnOnce() -> Vec<u8>>, bytes: Vec<u8>| {
            checks.push(Box::new(move || assert_same(&got(), &bytes, what)));
        };
        match step {
            Step::Send(tag) => {
                sends.push(peer.send(tag, side.holding(kind, &data)));
                tags.push_back((tag, data));
            }
            Step::SendActive(id) => {
                sends.push(peer.send_am(id, &data[..len.min(20)], side.holding(kind, &data)));
                active.push_back((id, data));
            }
            Step::Write => {
                sends.push(peer.write(side.holding(kind, &data)));
                stream.extend(data);
            }
            Step::Receive(wanted) => {
                let earliest = tags.iter().position(|(tag, _)| wanted.is_none_or(|wanted| wanted == *tag));
                let Some((_, data)) = earliest.and_then(|index| tags.remove(index)) else { continue };
                let receive =
                    peer.recv(wanted.map_or(TagFilter::ANY, Into::into), side.zeros(kind, data.len()));
                expect(Box::new(|| receive.wait().unwrap().0.bytes()), data);
            }
            Step::Claim => {
                let Some((id, data)) = active.pop_front() else { continue };
                let message = peer.recv_am(TagFilter::masked(0, !3)).wait().unwrap();
                assert_eq!((message.id(), message.header()), (id, &data[..data.len().min(20)]), "{what:?}");
                let receive = message.receive(side.zeros(kind, data.len()));
                expect(Box::new(|| receive.wait().unwrap().0.bytes()), data);
            }
            Step::Read if stream.is_empty() => {}
            Step::Read => {
                let rest = stream.split_off(len.min(stream.len()));
                let read = peer.read_exact(side.zeros(kind, stream.len()));
                expect(Box::new(|| read.wait().unwrap().bytes()), std::mem::replace(&mut stream, rest));
            }
            Step::Put => {
                sends.push(peer.put(side.holding(kind, &data), &key, at));
                memory[at..][..len].copy_from_slice(&data);
            }
            Step::Get => {
                let get = peer.get(side.zeros(kind, len), &key, at);
                expect(Box::new(|| get.wait().unwrap().bytes()), memory[at..][..len].to_vec());
            }
            Step::Add => {
                let (add, word) =
                    (peer.atomic(&key, at & !7, Atomic::Add(len as u64)), &mut memory[at & !7..][..8]);
                expect(Box::new(|| add.wait().unwrap().to_le_bytes().into()), word.to_vec());
                let sum = u64::from_le_bytes(word.try_into().unwrap()).wrapping_add(len as u64);
                word.copy_from_slice(&sum.to_le_bytes());
            }
        }
        if matches!(step, Step::Put | Step::Get | Step::Add) {
            peer.fence();
        }
    }
    checks.into_iter().for_each(|check| check());
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    side.barrier();
    assert_same(&region.deregister().wait().unwrap().bytes(), &memory, seed);
}
