//! Ranks that die, leave or hang, and the survivors' going on.

use std::time::{Duration, Instant, SystemTime};

use gpulane::{DataType, Error, ReduceOp::Sum, Result, Rights, Team};
use gpulane_testkit::{Channel, Launch, Network, Peer, Test, sim_control};

use crate::cases::capture;
use crate::{PATIENCE, as_rank, everywhere, named, new_stream, place, run, spawn, team};

pub fn tests() -> Vec<Test> {
    let bodies = named!("failures":
        kills_are_named_and_the_survivors_go_on,
        a_rank_that_leaves_is_named_while_its_neighbour_sleeps,
    );
    let mut tests = Vec::from_iter(bodies.into_iter().flat_map(|(name, body)| everywhere(name, body)));
    let late = everywhere(
        "failures::a_late_rank_times_the_others_out_and_is_left_behind",
        a_late_rank_times_the_others_out_and_is_left_behind,
    );
    tests.extend(late);
    tests.extend([
        Test::no_driver("failures::survivors_agree_while_kills_go_on", survivors_agree_while_kills_go_on),
        Test::simulated(
            "failures::a_faulted_gpu_fails_all_ranks",
            "dgx1-v100",
            a_faulted_gpu_fails_all_ranks,
        ),
        Test::no_driver("failures::a_late_rank_0_is_left_behind_too", a_late_rank_0_is_left_behind_too)
            .env("GPULANE_TEAM_TIMEOUT", "3s"),
        Test::simulated("failures::kills_while_slow_copies_are_in_flight", "h100-1", || {
            kill_in_turn(spawn(4, survive), &[2, 3])
        })
        .env(SLOW, "1"),
        Test::no_driver("failures::kills_on_another_host_are_named", kills_on_another_host_are_named),
    ]);
    tests
}

/// Sums in one of four ways until that fails. It tells the parent once it is under way.
fn sum_until_failure(team: &Team, way: usize, parent: &mut Channel) -> Result<()> {
    let (count, size) =
        (fastrand::Rng::with_seed(team.size() as u64).choice([1, 70_000]).unwrap(), team.size() as u32);
    if way == 0 {
        for step in 0.. {
            assert!(team.all_reduce(vec![step; count], Sum).wait()? == vec![step * size; count]);
            (step == 0).then(|| parent.send(&()));
        }
    }
    let stream = new_stream(team);
    let mut region = team.worker().register(team.context().alloc::<u32>(count)?, Rights::NONE)?;
    let slice = region.as_slice();
    let sum = || team.all_reduce(slice.clone(), Sum).data_type(DataType::U32);
    let graph = (way == 3).then(|| capture(&stream, || sum().start_on(&stream))).transpose()?;
    for step in 0.. {
        stream.memcpy_htod(&vec![step; count], &mut region.view_mut())?;
        match &graph {
            Some(graph) => graph.launch()?,
            None if way == 2 => sum().start_on(&stream)?,
            None => drop(stream.synchronize().map(|()| sum().wait())??),
        }
        stream.synchronize()?;
        team.status()?;
        assert!(stream.clone_dtoh(&region.view())? == vec![step * size; count]);
        (step == 0).then(|| parent.send(&()));
    }
    Ok(())
}

/// Has the simulator delay every copy.
const SLOW: &str = "GPULANE_TEST_SLOW_STREAMS";

fn survive(parent: &mut Channel) {
    let mut team = team();
    std::env::var_os(SLOW).inspect(|_| sim_control::delay_streams(Duration::from_millis(100)));
    while let Some(way) = parent.recv() {
        let error = sum_until_failure(&team, way, parent).unwrap_err();
        let Error::RankLost { rank, .. } = error else { panic!("{error}") };
        parent.send(&(rank, SystemTime::now()));
        assert!(matches!(team.barrier().wait(), Err(Error::RankLost { rank: again, .. }) if again == rank));
        let mut expected = team.job_ranks().to_vec();
        expected.remove(rank);
        team = team.shrink().unwrap();
        assert_eq!(team.job_ranks(), expected);
    }
    assert_eq!(team.all_reduce(vec![1], Sum).wait().unwrap(), [team.size()]);
}

fn kill_in_turn(mut ranks: Vec<Peer>, ways: &[usize]) {
    for &way in ways {
        ranks.iter_mut().for_each(|rank| rank.send(&Some(way)));
        ranks.iter_mut().for_each(|rank| rank.recv::<()>());
        std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        let (victim, signalled) =
            (if way == 1 { 0 } else { fastrand::usize(..ranks.len()) }, SystemTime::now());
        ranks.remove(victim).kill();
        let exit = signalled.elapsed().unwrap();
        let (named, times): (Vec<usize>, Vec<SystemTime>) =
            ranks.iter_mut().map(|rank| rank.recv::<(usize, SystemTime)>()).unzip();
        let took = times.into_iter().max().unwrap().duration_since(signalled).unwrap();
        eprintln!(
            "way {way}: {} survivors knew {took:.1?} after the signal; the exit took {exit:.1?}",
            ranks.len()
        );
        assert!(named.iter().all(|&rank| rank == victim), "{named:?} and not {victim}");
        // It was not the timeout that ended the waits.
        assert!(took < PATIENCE / 4);
    }
    ranks.iter_mut().for_each(|rank| rank.send(&None::<usize>));
}

fn kills_are_named_and_the_survivors_go_on() {
    kill_in_turn(spawn(8, survive), &[0, 1, 2, 3, 1, 2, 3]);
}

fn kills_on_another_host_are_named() {
    let network = Network::new(3);
    let at = if network.is_isolated() { format!("{}:29400", network.ip(0)) } else { place() };
    kill_in_turn(
        (0..6).map(|rank| as_rank(network.launch(rank / 2), rank, 6, &at).spawn(survive)).collect(),
        &[0, 0],
    );
}

fn a_rank_that_leaves_is_named_while_its_neighbour_sleeps() {
    let mut ranks = spawn(6, |parent| {
        let team = team();
        let sum = || team.all_reduce(team.context().alloc::<f32>(100).unwrap(), Sum).start().wait();
        sum().unwrap();
        match team.rank() {
            2 => return,
            3 => parent.barrier(),
            _ => {}
        }
        let failure = sum().unwrap_err();
        assert_eq!(failure.to_string(), "rank 2 is lost: it has left the team");
        assert!(failure.into_buffer().is_some());
    });
    let mut sleeper = ranks.remove(3);
    ranks.into_iter().for_each(Peer::join);
    sleeper.barrier();
}

fn a_late_rank_times_the_others_out_and_is_left_behind() {
    let body = |parent: &mut Channel| {
        let team = team();
        if team.rank() == 1 {
            parent.barrier();
            return assert!(team.shrink().unwrap_err().to_string().contains("gone on without this one"));
        }
        let stream = new_stream(&team);
        team.barrier().start_on(&stream).unwrap();
        stream.synchronize().unwrap();
        assert!(matches!(team.status(), Err(Error::Timeout)));
        let smaller = team.shrink().unwrap();
        assert_eq!(
            (smaller.job_ranks(), smaller.all_reduce(vec![1], Sum).wait().unwrap()[0]),
            (&[0, 2][..], 2)
        );
        assert!(team.shrink().unwrap_err().to_string().contains("already"));
        parent.barrier();
        parent.barrier();
    };
    let launch = |rank| as_rank(Launch::new(), rank, 3, &place()).env("GPULANE_TEAM_TIMEOUT", "6s");
    let [mut first, mut late, mut last] = [0, 1, 2].map(|rank| launch(rank).spawn(body));
    [&mut first, &mut last, &mut late].into_iter().for_each(|rank| rank.barrier());
    late.join();
    [first, last].iter_mut().for_each(|rank| rank.barrier());
}

fn a_late_rank_0_is_left_behind_too() {
    let mut ranks = spawn(3, |parent| {
        let team = team();
        if team.rank() == 0 {
            parent.barrier();
            return assert!(team.shrink().unwrap_err().to_string().contains("gone on without this one"));
        }
        assert_eq!(team.shrink().unwrap().job_ranks(), [1, 2]);
    });
    ranks.drain(1..).for_each(Peer::join);
    ranks[0].barrier();
}

/// The lowest rank coordinates the agreement, so that is the one to kill in the middle of it.
fn survivors_agree_while_kills_go_on() {
    for _ in 0..5 {
        let mut ranks = spawn(9, |parent| {
            let (mut team, mut history) = (team(), Vec::new());
            parent.send(&());
            while team.size() > 4 || team.barrier().wait().is_err() {
                while team.barrier().wait().is_ok() {}
                team = team.shrink().unwrap();
                history.push(team.job_ranks().to_vec());
            }
            parent.send(&history);
        });
        ranks.iter_mut().for_each(|rank| rank.recv::<()>());
        for _ in 0..5 {
            ranks.remove(0).kill();
            let until = Instant::now() + Duration::from_micros(fastrand::u64(..50_000));
            std::thread::sleep(until - Instant::now().min(until));
        }
        let histories = Vec::from_iter(ranks.iter_mut().map(|rank| rank.recv::<Vec<Vec<usize>>>()));
        assert!(histories.iter().all(|history| *history == histories[0]), "{histories:?}");
        assert_eq!(histories[0].last().unwrap(), &[5, 6, 7, 8]);
    }
}

fn a_faulted_gpu_fails_all_ranks() {
    run(3, |_| {
        let world = team();
        let team = world.split(0, 0).unwrap();
        let start = || team.all_reduce(team.context().alloc::<f32>(100).unwrap(), Sum).start();
        let pending = (team.rank() != 0).then(start);
        if team.rank() == 1 {
            sim_control::raise_sticky_error(team.context().gpu().unwrap().cuda_ordinal().unwrap(), 700);
        }
        let early = pending.map(|pending| Error::from(pending.wait().unwrap_err()));
        world.barrier().wait().unwrap();
        let error = early.unwrap_or_else(|| start().wait().unwrap_err().into());
        assert!(
            matches!((team.rank(), &error), (1, Error::Cuda(_)) | (0 | 2, Error::RankFailed { rank: 1, .. })),
            "{error}"
        );
    })
}
