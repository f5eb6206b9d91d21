//! How ranks find each other, and what they are told when they cannot.

use std::sync::{Barrier, Mutex};
use std::time::Duration;

use gpulane::{Context, Error, ReduceOp, Team, TeamBuilder};
use gpulane_testkit::{Channel, Launch, Network, Peer, Test};

use crate::{as_rank, named, place, run, team};

pub fn tests() -> Vec<Test> {
    let bodies = named!("meeting":
        a_process_by_itself_is_a_team_of_one,
        rank_0_may_come_last_and_the_ranks_may_meet_again,
        the_callers_all_gather_serves,
        a_wrong_all_gather_is_refused,
        a_missing_rank_is_named,
        ranks_that_disagree_on_the_team_are_told,
        a_rank_that_cannot_start_fails_all,
        another_host_needs_the_key,
        slurm_s_variables_serve,
    );
    let mut tests = Vec::from(bodies.map(|(name, body)| Test::any_gpu(name, body)));
    tests.push(Test::simulated(
        "meeting::ranks_get_a_gpu_each_or_keep_their_own",
        "dgx1-v100",
        ranks_get_a_gpu_each_or_keep_their_own,
    ));
    tests
}

fn on_threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let body = &body;
    std::thread::scope(|threads| {
        Vec::from_iter((0..count).map(|nth| threads.spawn(move || body(nth))))
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn on_the_host(timeout: Duration) -> TeamBuilder {
    Team::builder().context(&Context::builder().team_timeout(timeout).host().unwrap())
}

fn count_ranks(team: Team) -> usize {
    team.all_reduce(vec![1usize], ReduceOp::Sum).wait().unwrap()[0]
}

fn a_process_by_itself_is_a_team_of_one() {
    assert_eq!(count_ranks(team()), 1);
    assert!(matches!(Team::builder().meet_at(place(), 0, 1025), Err(Error::Limit { .. })));
    assert!(Team::builder().meet_at(place(), 2, 2).unwrap_err().to_string().contains("no rank 2"));
    assert!(Team::builder().meet_at("nonsense", 1, 2).unwrap_err().to_string().contains("nonsense"));
}

fn rank_0_may_come_last_and_the_ranks_may_meet_again() {
    let counts = on_threads(4, |rank| {
        std::thread::sleep(Duration::from_millis(if rank == 0 { 300 } else { 0 }));
        (0..5)
            .map(|_| count_ranks(on_the_host(crate::PATIENCE).meet_at(place(), rank, 4).unwrap()))
            .sum::<usize>()
    });
    assert_eq!(counts, [20; 4]);
}

fn the_callers_all_gather_serves() {
    let (board, barrier) = (Mutex::new(vec![Vec::new(); 3]), Barrier::new(3));
    let counts = on_threads(3, |rank| {
        let all_gather = |own: &[u8]| {
            board.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            let all = board.lock().unwrap().clone();
            barrier.wait();
            Ok::<_, Error>(all)
        };
        count_ranks(Team::builder().from_all_gather(rank, 3, all_gather).unwrap())
    });
    assert_eq!(counts, [3; 3]);
}

fn a_wrong_all_gather_is_refused() {
    type AllGather = fn(&[u8]) -> Result<Vec<Vec<u8>>, &'static str>;
    let refusal =
        |all_gather: AllGather| Team::builder().from_all_gather(0, 2, all_gather).unwrap_err().to_string();
    assert!(refusal(|_| Err("the store is down")).contains("the store is down"));
    assert!(refusal(|own| Ok(vec![own.to_vec()])).contains("must give 2 entries"));
    assert!(refusal(|own| Ok(vec![own.to_vec(), b"\0{}".to_vec()])).contains("different versions"));
}

fn a_missing_rank_is_named() {
    let refusals = on_threads(2, |nth| {
        on_the_host(Duration::from_secs(2)).meet_at(place(), 2 * nth, 4).unwrap_err().to_string()
    });
    assert!(refusals.iter().all(|text| text.contains("rank 1, 3")), "{refusals:?}");
    let alone = on_the_host(Duration::from_millis(100)).meet_at(place(), 1, 2).unwrap_err().to_string();
    assert!(alone.contains("rank 0 at 127."), "{alone}");
}

fn ranks_that_disagree_on_the_team_are_told() {
    let refusals = |places: &[(usize, usize)]| {
        on_threads(places.len(), |nth| {
            on_the_host(crate::PATIENCE)
                .meet_at(place(), places[nth].0, places[nth].1)
                .unwrap_err()
                .to_string()
        })
    };
    assert!(
        refusals(&[(0, 2), (1, 3)])
            .iter()
            .all(|text| text.contains("rank 0 expects 2 ranks, but rank 1 expects 3"))
    );
    assert!(
        refusals(&[(0, 3), (1, 3), (1, 3)])
            .iter()
            .all(|text| text.contains("two processes say that they are rank 1"))
    );
}

fn refusal(parent: &mut Channel) {
    parent.send(&Team::from_env().unwrap_err().to_string());
}

fn a_rank_that_cannot_start_fails_all() {
    let launch =
        |rank| as_rank(Launch::new().env("GPULANE_HOST_ID", format!("host-{}", rank / 2)), rank, 3, &place());
    let body = |parent: &mut Channel| {
        let rank = std::env::var("RANK").unwrap().parse().unwrap();
        let all_gather = |own: &[u8]| Ok::<_, Error>((parent.send(own), parent.recv()).1);
        let refusal = Team::builder().from_all_gather(rank, 3, all_gather).unwrap_err();
        parent.send(&refusal.to_string());
    };
    for (spin, cause) in [("soon", "GPULANE_SPIN"), ("1ms", "several hosts, and rank 0 has no key")] {
        let mut ranks = Vec::from_iter(
            (0..3)
                .map(|rank| launch(rank).env("GPULANE_SPIN", if rank == 1 { spin } else { "" }).spawn(body)),
        );
        let all = Vec::from_iter(ranks.iter_mut().map(|rank| rank.recv::<Vec<u8>>()));
        ranks.iter_mut().for_each(|rank| rank.send(&all));
        ranks
            .iter_mut()
            .map(|rank| rank.recv::<String>())
            .for_each(|text| assert!(text.contains(cause), "{text}"));
    }
}

fn another_host_needs_the_key() {
    let network = Network::new(2);
    let at = if network.is_isolated() { format!("{}:29400", network.ip(0)) } else { place() };
    let launch = |rank| as_rank(network.launch(rank), rank, 2, &at);
    let count = |_: &mut Channel| assert_eq!(count_ranks(team()), 2);
    let root = launch(0).spawn(count);
    let wrong =
        launch(1).env("GPULANE_KEY", "0123456789abcdef0123456789abcdef").spawn(refusal).recv::<String>();
    assert!(wrong.contains("no shared key"), "{wrong}");
    let none = launch(1).env("GPULANE_KEY", "").spawn(refusal).recv::<String>();
    assert!(none.contains("key"), "{none}");
    let stranger = launch(1).env("TORCHELASTIC_RUN_ID", "another").spawn(refusal).recv::<String>();
    assert!(stranger.contains("another job"), "{stranger}");
    [launch(1).spawn(count), root].into_iter().for_each(Peer::join);
}

fn slurm_s_variables_serve() {
    let step = [
        ("SLURM_STEP_NUM_TASKS", "3"),
        ("SLURM_STEP_TASKS_PER_NODE", "3"),
        ("SLURM_STEP_NODELIST", "node07"),
        ("SLURM_STEP_ID", "0"),
    ];
    let launch = |rank: usize| {
        Launch::new().envs(step).env("SLURM_JOB_ID", place()).env("SLURM_PROCID", rank.to_string())
    };
    [0, 1, 2]
        .map(|rank| launch(rank).spawn(|_| assert_eq!(count_ranks(team()), 3)))
        .into_iter()
        .for_each(Peer::join);
}

fn ranks_get_a_gpu_each_or_keep_their_own() {
    run(4, |_| {
        let ordinals = |team: &Team| {
            let own = team.context().gpu().unwrap().cuda_ordinal().unwrap();
            team.all_gather((vec![own], vec![0usize; 4])).wait().unwrap().1
        };
        let spread = team();
        assert_eq!(std::collections::BTreeSet::from_iter(ordinals(&spread)).len(), 4);
        let own = Context::open(7 - spread.rank() / 2).unwrap();
        assert_eq!(ordinals(&Team::builder().context(&own).from_env().unwrap()), [7, 7, 6, 6]);
    })
}
