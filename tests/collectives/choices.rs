//! Which algorithm the topology map chooses, and the way that the bytes then take.

use gpulane::{Algorithm, AlgorithmChoice, ReduceOp, Team};
use gpulane_testkit::{Channel, Network, Peer, Test};

use crate::{as_rank, new_stream, place, run, team};

pub fn tests() -> Vec<Test> {
    vec![
        Test::simulated("choices::no_all_reduce_of_a_dgx1_goes_through_the_host", "dgx1-v100", || {
            run(8, on_a_dgx1)
        }),
        Test::simulated("choices::a_switch_takes_one_shot_and_then_two", "hgx-h100", || run(8, all_mapped)),
        Test::simulated("choices::so_do_clients_of_mps", "h100-1", || run(4, all_mapped))
            .env("GPULANE_SIM_MPS", "1"),
        Test::simulated("choices::one_process_works_for_a_time_sliced_gpu", "h100-1", || run(4, time_sliced)),
        Test::simulated("choices::hosts_reduce_within_themselves_first", "hgx-h100", on_two_hosts),
    ]
}

/// Sums this many bytes on the GPU, and checks that.
fn sum(team: &Team, bytes: usize) -> AlgorithmChoice {
    let (stream, mut numbers) = (new_stream(team), team.context().alloc::<u64>(bytes / 8).unwrap());
    stream.memcpy_htod(&vec![1 << team.rank(); bytes / 8], &mut numbers).unwrap();
    let collective = team.all_reduce(numbers, ReduceOp::Sum);
    let (is_kernel, numbers) = (collective.is_kernel(), collective.wait().unwrap());
    assert_eq!(is_kernel, team.last_choice().unwrap().is_kernel);
    assert!(stream.clone_dtoh(&numbers).unwrap() == vec![(1 << team.size()) - 1; bytes / 8]);
    team.last_choice().inspect(|choice| eprintln!("{bytes} bytes: {choice}")).unwrap()
}

fn on_a_dgx1(_: &mut Channel) {
    let team = team();
    let before = team.counters();
    let choices = [8, 4096, 16 << 20].map(|bytes| sum(&team, bytes));
    assert!(choices.iter().all(|choice| choice.is_kernel && choice.reason.contains("every pair")));
    assert_eq!([choices[0].algorithm, choices[2].algorithm], [Algorithm::Tree, Algorithm::Ring]);
    let after = team.counters();
    assert_eq!((after.staged_bytes, after.bounced_bytes, after.eager_bytes), (0, 0, before.eager_bytes));
    // A ring sends and receives 2 x 7/8 of the buffer.
    assert!((56 << 20..57 << 20).contains(&after.zero_copy_bytes), "{after:?}");
    // Each of the four GPUs that NVLink joins to this one has a workspace, and the memory of a test copy.
    assert_eq!(after.mappings_opened, 2 * 4);
}

fn all_mapped(_: &mut Channel) {
    let team = team();
    assert!(team.last_choice().is_none());
    let [small, large] = [8, 4 << 20].map(|bytes| sum(&team, bytes));
    assert_eq!([small.algorithm, large.algorithm], [Algorithm::OneShot, Algorithm::TwoShot]);
    assert!(small.is_kernel && large.is_kernel && small.estimate < large.estimate);
    assert!(large.to_string().contains("map each other's GPU memory; one-shot would take"), "{large}");
}

fn time_sliced(_: &mut Channel) {
    let (team, launches) = (team(), || gpulane_testkit::sim_control::call_count("cuLaunchKernel"));
    sum(&team, 1 << 20);
    let buffer = team.context().alloc::<f32>(1 << 18).unwrap();
    let before = launches();
    team.all_reduce(buffer, ReduceOp::Sum).wait().unwrap();
    let choice = team.last_choice().unwrap();
    assert!(
        choice.algorithm == Algorithm::Leader && choice.reason.contains("take turns on one GPU"),
        "{choice}"
    );
    assert_eq!((launches() > before, team.counters().staged_bytes), (team.rank() == 0, 0));
}

fn on_two_hosts() {
    let network = Network::new(2);
    let at = if network.is_isolated() { format!("{}:29400", network.ip(0)) } else { place() };
    let body = |parent: &mut Channel| {
        let team = team();
        let choice = sum(&team, 4 << 20);
        assert!(
            matches!(choice.algorithm, Algorithm::Hierarchical | Algorithm::Tree)
                && choice.reason.contains("2 hosts")
        );
        parent.send(&team.counters().staged_bytes);
    };
    let mut ranks =
        Vec::from_iter((0..6).map(|rank| as_rank(network.launch(rank / 3), rank, 6, &at).spawn(body)));
    // One rank of each host sends the buffer once, and receives it once.
    assert_eq!(Vec::from_iter(ranks.iter_mut().map(|rank| rank.recv::<u64>() >> 20)), [8, 0, 0, 8, 0, 0]);
    ranks.into_iter().for_each(Peer::join);
}
