//! Random cases against a plain calculation, and the bits of sums that depend on their order.

use gpulane::{Algorithm, ReduceOp, Team};
use gpulane_testkit::{Channel, Network, Peer, Test};

use crate::cases::{Case, Kind, Number, check, decode};
use crate::{as_rank, everywhere, named, new_stream, place, run, team};

pub fn tests() -> Vec<Test> {
    let random = |size| move || run(size, random_cases);
    let mut tests = Vec::new();
    for size in [1, 2, 3, 4, 7, 16] {
        tests.push(Test::any_gpu(format!("one_gpu::results::{size}_ranks"), random(size)));
    }
    for size in [2, 5, 16] {
        tests.push(
            Test::simulated(format!("mps::results::{size}_ranks"), "h100-1", random(size))
                .env("GPULANE_SIM_MPS", "1"),
        );
    }
    for (machine, size) in [
        ("dgx1-v100", 6),
        ("dgx1-v100", 8),
        ("dgx1-v100", 11),
        ("hgx-h100", 8),
        ("no-p2p-2", 3),
        ("pcie-4", 4),
        ("mixed-3", 3),
    ] {
        tests.push(Test::simulated(format!("{machine}::results::{size}_ranks"), machine, random(size)));
    }
    for (hosts, size) in [(2, 2), (3, 7), (4, 16)] {
        tests.push(Test::any_gpu(format!("namespaces::results::{size}_ranks_on_{hosts}_hosts"), move || {
            across(hosts, size)
        }));
    }
    tests.push(Test::no_driver("no_driver::results::5_ranks", random(5)));
    tests.push(Test::any_gpu("without_cuda_ipc::results::3_ranks", random(3)).env("GPULANE_LANES", "shm"));
    tests.push(
        Test::any_gpu("without_the_progress_thread::results::3_ranks", random(3))
            .env("GPULANE_PROGRESS_THREAD", "0"),
    );
    tests.push(
        Test::no_driver("without_eager_messages::results::3_ranks", random(3))
            .env("GPULANE_EAGER_LIMIT", "0"),
    );
    let bodies = named!("results": ranks_may_be_threads, long_buffers_pass_in_many_chunks, all_ranks_get_the_same_bits_every_time);
    let with_queues = |test: Test| test.env("CUDA_DEVICE_MAX_CONNECTIONS", "16");
    tests.extend(bodies.into_iter().flat_map(|(name, body)| everywhere(name, body)).map(with_queues));
    tests
}

fn calculate(case: &Case, rank: usize, _: &[u8]) -> Vec<u8> {
    let (part, ranks) = (case.count * case.data_type.size(), 0..case.size);
    let combine = |(a, b)| match (a, b, case.op) {
        (Number::Whole(a), Number::Whole(b), ReduceOp::Product) => Number::Whole(a.wrapping_mul(b)),
        (Number::Whole(a), Number::Whole(b), ReduceOp::Min) => Number::Whole(a.min(b)),
        (Number::Whole(a), Number::Whole(b), ReduceOp::Max) => Number::Whole(a.max(b)),
        (Number::Whole(a), Number::Whole(b), _) => Number::Whole(a + b),
        (Number::Real(a), Number::Real(b), ReduceOp::Product) => Number::Real(a * b),
        (Number::Real(a), Number::Real(b), ReduceOp::Min) => Number::Real(a.min(b)),
        (Number::Real(a), Number::Real(b), ReduceOp::Max) => Number::Real(a.max(b)),
        (Number::Real(a), Number::Real(b), _) => Number::Real(a + b),
        _ => unreachable!("all ranks have one type"),
    };
    let reduce = |nth: usize| {
        let inputs =
            ranks.clone().map(|rank| decode(case.data_type, &case.input(rank)[nth * part..][..part]));
        case.finish(inputs.reduce(|sums, more| sums.into_iter().zip(more).map(combine).collect()).unwrap())
    };
    let block = |from: usize| {
        let (counts, element) = (&case.counts(from)[0], case.data_type.size());
        case.input(from)[element * counts[..rank].iter().sum::<usize>()..][..element * counts[rank]].to_vec()
    };
    match case.kind {
        Kind::Broadcast => case.input(case.root),
        Kind::Reduce | Kind::AllReduce => reduce(0),
        Kind::ReduceScatter => reduce(rank),
        Kind::AllGather | Kind::Gather => ranks.flat_map(|rank| case.input(rank)).collect(),
        Kind::Scatter => case.input(case.root)[rank * part..][..part].to_vec(),
        Kind::AllToAll => ranks.flat_map(block).collect(),
    }
}

fn random_cases(_: &mut Channel) {
    let team = team();
    check(&team, if team.size() > 8 { 40 } else { 100 }, &calculate);
}

/// The ranks are dealt round the hosts, so that those of one host are not neighbours.
fn across(hosts: usize, size: usize) {
    let network = Network::new(hosts);
    let at = if network.is_isolated() { format!("{}:29400", network.ip(0)) } else { place() };
    let ranks = Vec::from_iter(
        (0..size).map(|rank| as_rank(network.launch(rank % hosts), rank, size, &at).spawn(random_cases)),
    );
    ranks.into_iter().for_each(Peer::join);
}

fn ranks_may_be_threads() {
    let rank = |rank| move || check(&Team::builder().meet_at(place(), rank, 3).unwrap(), 60, &calculate);
    std::thread::scope(|threads| (0..3).for_each(|nth| drop(threads.spawn(rank(nth)))));
}

fn long_buffers_pass_in_many_chunks() {
    run(4, |_| {
        let (team, count) = (team(), (6 << 20) + 5);
        let numbers = |factor: u32| Vec::from_iter((0..count as u32).map(|index| index.wrapping_mul(factor)));
        let (own, sum, stream) = (numbers(team.rank() as u32 + 1), numbers(10), new_stream(&team));
        let mut on_gpu = team.context().alloc(count).unwrap();
        stream.memcpy_htod(&own, &mut on_gpu).unwrap();
        assert!(team.all_reduce(own, ReduceOp::Sum).wait().unwrap() == sum);
        let on_gpu = team.all_reduce(on_gpu, ReduceOp::Sum).wait().unwrap();
        assert!(stream.clone_dtoh(&on_gpu).unwrap() == sum);
        // Its ranks copy borrowed memory themselves.
        let mut borrowed = on_gpu;
        team.all_reduce(&mut borrowed, ReduceOp::Sum).wait().unwrap();
        assert!(stream.clone_dtoh(&borrowed).unwrap() == numbers(40));
    })
}

fn all_ranks_get_the_same_bits_every_time() {
    run(5, |_| {
        let (team, count) = (team(), 3001);
        let (mut random, stream) = (fastrand::Rng::with_seed(team.rank() as u64), new_stream(&team));
        let mut own =
            Vec::from_iter((0..count).map(|_| (random.f32() - 0.5) * 10f32.powi(random.i32(..) % 6)));
        own[team.rank()] = f32::NAN;
        let on_gpu = stream.clone_htod(&own).unwrap();
        let mut tried = 0;
        for algorithm in
            [Algorithm::OneShot, Algorithm::TwoShot, Algorithm::Ring, Algorithm::Tree, Algorithm::Leader]
        {
            let on_host = |op| team.all_reduce(own.clone(), op).algorithm(algorithm).wait();
            let on_gpu = |op| {
                let mut result = stream.alloc_zeros(count)?;
                team.all_reduce((&on_gpu, &mut result), op).algorithm(algorithm).wait()?;
                Ok(stream.clone_dtoh(&result)?)
            };
            for (way, op) in [
                (&on_host as &dyn Fn(_) -> _, ReduceOp::Sum),
                (&on_gpu, ReduceOp::Sum),
                (&on_host, ReduceOp::Min),
                (&on_gpu, ReduceOp::Max),
            ] {
                let Ok(first) = way(op) else { continue };
                std::thread::sleep(std::time::Duration::from_micros(random.u64(..3000)));
                let again = bytemuck::cast_vec::<f32, u32>(way(op).unwrap());
                let all = team.all_gather((again, vec![0u32; 5 * count])).wait().unwrap().1;
                assert!(
                    all.chunks(count).all(|bits| bits == bytemuck::cast_slice::<f32, u32>(&first)),
                    "{algorithm}"
                );
                assert_eq!(first.iter().position(|value| !value.is_nan()), Some(5));
                tried += 1;
            }
        }
        assert!(tried >= 14, "{tried}");
    })
}
