//! `GPULANE_TEST_SEEDS=FIRST..END` replaces a test's own seeds.

use std::panic::catch_unwind;
use std::process::Command;

use fastrand::Rng;
use gpulane_testkit::machine::presets;
use gpulane_testkit::{Simulation, is_simulated};

use super::stranger::feed_frames;
use super::world::World;
use crate::Error;
use crate::memory::Staging;

fn for_each_seed(count: u64, run: fn(u64)) {
    let chosen = std::env::var("GPULANE_TEST_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("GPULANE_TEST_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    // Making the pool takes longer than a seed.
    let _staging = Staging::shared();
    let failed: Vec<_> =
        chosen.unwrap_or(0..count).filter(|&seed| catch_unwind(|| run(seed)).is_err()).take(8).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

#[test]
fn host_transfers_keep_to_the_model_under_seeded_faults() {
    for_each_seed(300, |seed| World::new(seed, false).run());
}

#[test]
fn gpu_transfers_keep_to_the_model_under_seeded_faults() {
    if is_simulated() {
        // In these, a read outlasts its connection.
        [1834, 1928].into_iter().for_each(|seed| World::new(seed, true).run());
        return for_each_seed(30, |seed| World::new(seed, true).run());
    }
    // The driver is chosen when a process starts.
    let (simulation, thread) = (Simulation::new(&presets::h100_1()).unwrap(), std::thread::current());
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args([thread.name().unwrap(), "--exact"]).envs(simulation.environment());
    let output = again.env_remove("CUDA_VISIBLE_DEVICES").output().unwrap();
    let (report, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(report.contains("ok. 1 passed"), "{report}{errors}");
}

/// A frame of some kind, whose fields have values that the worker's requests and buffers make likely to matter.
fn plausible_frame(rng: &mut Rng) -> Vec<u8> {
    let kinds: Vec<_> = include_str!("../../protocol/frames-v2.txt").lines().collect();
    let mut words = rng.choice(kinds).unwrap().split(' ');
    let mut frame = vec![words.next().unwrap().parse().unwrap()];
    for (name, width) in words.filter_map(|field| field.split_once(":u")) {
        let value = match name {
            _ if rng.u8(..30) == 0 => [u64::MAX, 1 << 63, rng.u64(..)][rng.usize(..3)],
            "len" | "value" | "size" => [0, 8, 64, 9000][rng.usize(..4)],
            "op" | "reader" | "tag" | "id" => rng.u64(..14),
            "header" | "at" | "from" | "count" => 0,
            "device" => u64::MAX,
            "bytes" => 8,
            "region" => 1,
            _ => rng.u64(..5),
        };
        frame.extend(&value.to_le_bytes()[..width.parse::<usize>().unwrap() / 8]);
    }
    frame.resize(frame.len() + [0, 0, 0, 8, 64][rng.usize(..5)], 1);
    frame
}

#[test]
fn frames_out_of_order_harm_only_their_connection() {
    for_each_seed(300, |seed| {
        let mut rng = Rng::with_seed(seed);
        let mut script = vec![rng.u8(..)];
        for _ in 0..25 {
            let frame = plausible_frame(&mut rng);
            let call = (rng.u8(..4) == 0).then(|| rng.u8(128..));
            let longer = [&script, call.as_slice(), &[frame.len() as u8], &frame].concat();
            // Only frames that the worker accepts lead deeper.
            match feed_frames(&longer) {
                None => script = longer,
                Some(error) => {
                    assert!(matches!(error, Error::Protocol { .. } | Error::PeerLost { .. } | Error::Closed))
                }
            }
        }
    });
}
