//! Peers that are killed while graphs replay, or while kernels put.

use std::time::{Duration, Instant};

use gpulane::{Context, Endpoint, Error, RemoteKey, Rights, Worker};
use gpulane_testkit::{Channel, Launch, Test, is_simulated, sim_control};

use crate::kernels::{Gpu, Group, swaps_bytes};
use crate::support::{eventually, swap_addresses};
use crate::{Swap, plan};

const LEN: usize = 1 << 20;
const WORDS: u64 = 16_384;

pub fn tests() -> Vec<Test> {
    let kills =
        if std::env::var("GPULANE_TEST_DRIVER").is_ok_and(|driver| driver == "real") { 20 } else { 5 };
    let tests = [
        Test::any_gpu("kills::in_mid_replay", move || in_mid_replay(kills, "0")),
        Test::any_gpu("kills::in_mid_replay_through_the_host", || in_mid_replay(5, "0"))
            .env("GPULANE_LANES", "shm"),
        Test::simulated("kills::in_mid_replay_over_nvlink", "dgx1-v100", || in_mid_replay(5, "1")),
        Test::any_gpu("kills::while_kernels_put", || while_kernels_put("0")),
        Test::simulated("kills::while_kernels_put_over_nvlink", "dgx1-v100", || while_kernels_put("1")),
    ];
    tests.map(|test| test.timeout(Duration::from_secs(200))).into()
}

fn victim_s_worker() -> Worker {
    Context::open(std::env::var("VICTIM_GPU").unwrap().parse().unwrap()).unwrap().worker().unwrap()
}

fn connect(channel: &mut Channel, worker: &Worker) -> Endpoint {
    worker.connect(&swap_addresses(channel, worker)).unwrap()
}

/// One process, with one context and one worker, outlives them all.
fn in_mid_replay(kills: u64, victim_gpu: &str) {
    let worker = Context::open(0).unwrap().worker().unwrap();
    let gpu = Gpu::new(&worker);
    for _ in 0..kills {
        let mut victim = Launch::new().env("VICTIM_GPU", victim_gpu).spawn(|parent| {
            let worker = victim_s_worker();
            let (gpu, peer) = (Gpu::new(&worker), connect(parent, &worker));
            let swap = Swap::new(&gpu, plan(&peer), &peer, LEN, (2, 1));
            let graph = swap.graph(&gpu, 4);
            while swap.plan.status().is_ok() {
                graph.launch().and_then(|()| gpu.stream.synchronize()).unwrap();
            }
        });
        let peer = connect(&mut victim, &worker);
        let swap = Swap::new(&gpu, plan(&peer), &peer, LEN, (1, 2));
        let graph = swap.graph(&gpu, 4);
        gpu.reset();
        graph.launch().unwrap();
        assert_eq!(gpu.counts(), [4, 0]);
        let killed = std::thread::scope(|threads| {
            let killer = threads.spawn(|| {
                std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
                victim.kill();
                Instant::now()
            });
            loop {
                graph.launch().unwrap();
                let [_, wrong] = gpu.counts();
                match swap.plan.status() {
                    Ok(()) => assert_eq!(wrong, 0),
                    Err(error) => break assert_error!(error, Error::PeerLost { .. }),
                }
            }
            killer.join().unwrap()
        });
        // It was not the timeout that ended the waits.
        assert!(killed.elapsed() < crate::PATIENCE / 4);
        eprintln!("the survivor went on {:.1?} after its peer had exited", killed.elapsed());
    }
    if is_simulated() {
        eventually("the dead peers' memory is unmapped", || sim_control::open_imports() == 0);
    }
}

fn while_kernels_put(victim_gpu: &str) {
    fn swaps(
        channel: &mut Channel,
        gpu: &Gpu,
        worker: &Worker,
        seeds: (u64, u64),
    ) -> (gpulane::Plan, crate::kernels::Memory) {
        let (peer, ours) =
            (connect(channel, worker), gpu.region(swaps_bytes(Group::Block, WORDS), Rights::READ_WRITE));
        channel.send_bytes(&ours.key().to_bytes());
        let plan = plan(&peer)
            .window(&peer, &RemoteKey::from_bytes(&channel.recv_bytes()).unwrap())
            .build()
            .unwrap();
        gpu.swaps(&plan, Group::Block, &ours, WORDS, 1..3, seeds);
        plan.wait().unwrap();
        // Each wait has a deadline, and so the kernel ends with its peer.
        gpu.swaps(&plan, Group::Block, &ours, WORDS, 3..100_000, seeds);
        (plan, ours)
    }
    let worker = Context::open(0).unwrap().worker().unwrap();
    let gpu = Gpu::new(&worker);
    for _ in 0..5 {
        let mut victim = Launch::new().env("VICTIM_GPU", victim_gpu).spawn(|parent| {
            let worker = victim_s_worker();
            let (plan, _ours) = swaps(parent, &Gpu::new(&worker), &worker, (2, 1));
            let _ = plan.wait();
        });
        let (plan, ours) = swaps(&mut victim, &gpu, &worker, (1, 2));
        std::thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        victim.kill();
        assert_error!(plan.wait().unwrap_err(), Error::PeerLost { .. });
        assert_eq!(gpu.counts()[1], 0);
        ours.deregister().wait_timeout(crate::PATIENCE).unwrap();
    }
}
