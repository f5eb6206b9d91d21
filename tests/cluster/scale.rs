//! Many ranks, each connected to every other. With `--nocapture` it prints what that costs.

use std::time::{Duration, Instant};

use gpulane::{Address, Context, Lane};
use gpulane_testkit::{Channel, Launch, Network, Test, need_ucx};

pub fn tests() -> Vec<Test> {
    let test = |ranks| {
        Test::no_driver(format!("all_to_all_among_{ranks}_ranks"), move || all_to_all(ranks))
            .env("GPULANE_KEY", Network::KEY)
            .env("GPULANE_CONNECT_TIMEOUT", "60s")
            .timeout(Duration::from_secs(240))
            .alone()
    };
    let burst = Test::no_driver(
        "the_end_of_a_burst_arrives_while_its_sender_sleeps",
        the_end_of_a_burst_arrives_while_its_sender_sleeps,
    );
    [8, 64].map(test).into_iter().chain([burst.env("GPULANE_LANES", "ucx")]).collect()
}

fn private_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

fn cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn rank(parent: &mut Channel) {
    let worker = Context::host().unwrap().worker().unwrap();
    let own = worker.address().unwrap();
    // Starting UCX is a cost of the worker, not of an endpoint.
    worker.connect(&own).unwrap().close().wait().unwrap();
    parent.send(&own.to_bytes());
    let (addresses, before) = (parent.recv::<Vec<Vec<u8>>>(), (private_kib(), cpu_seconds()));
    let others =
        addresses.iter().map(|bytes| Address::from_bytes(bytes).unwrap()).filter(|other| *other != own);
    let peers: Vec<_> = others.map(|other| worker.connect(&other).unwrap()).collect();
    peers.iter().for_each(|peer| drop(peer.send(1, worker.id().to_string().into_bytes()).wait().unwrap()));
    for peer in &peers {
        assert_eq!(peer.path().lane(), Lane::Ucx);
        assert_eq!(peer.recv(1, vec![0u8; 16]).wait().unwrap().0, peer.peer().to_string().as_bytes());
    }
    parent.send(&(private_kib() - before.0, cpu_seconds() - before.1));
    parent.barrier();
}

fn all_to_all(count: usize) {
    need_ucx();
    let launch =
        |host| Launch::new().env("GPULANE_HOST_ID", format!("host-{host}")).env("GPULANE_LANES", "ucx");
    let mut ranks: Vec<_> = (0..count).map(|host| launch(host).spawn(rank)).collect();
    let addresses: Vec<Vec<u8>> = ranks.iter_mut().map(|rank| rank.recv()).collect();
    let (start, endpoints) = (Instant::now(), (count * (count - 1)) as f64);
    ranks.iter_mut().for_each(|rank| rank.send(&addresses));
    let costs = ranks.iter_mut().map(|rank| rank.recv::<(f64, f64)>());
    let (kib, cpu) = costs.fold((0.0, 0.0), |sum, cost| (sum.0 + cost.0, sum.1 + cost.1));
    let (time, cpu_ms, kib) = (start.elapsed(), cpu * 1e3 / endpoints, kib / endpoints);
    println!("{count} ranks: {time:.2?} in all; per endpoint {cpu_ms:.2} ms of CPU and {kib:.0} KiB");
    ranks.iter_mut().for_each(|rank| rank.barrier());
}

/// The end of a burst waits for more frames, and must leave although the sender never calls again.
fn the_end_of_a_burst_arrives_while_its_sender_sleeps() {
    const COUNT: u32 = 1013;
    gpulane_testkit::need_ucx();
    let mut sender = gpulane_testkit::Peer::spawn(|parent| {
        let worker = Context::host().unwrap().worker().unwrap();
        let peer = worker.connect(&crate::support::swap_addresses(parent, &worker)).unwrap();
        peer.send(0, ()).wait().and(peer.flush().wait()).unwrap();
        let numbers = Vec::from_iter((0..COUNT).map(|number| vec![number]));
        numbers.into_iter().for_each(|number| drop(peer.send(1, number)));
        parent.barrier();
    });
    let worker = Context::host().unwrap().worker().unwrap();
    crate::support::swap_addresses(&mut sender, &worker);
    for number in 0..COUNT {
        assert_eq!(
            worker.recv(1, vec![0u32]).wait_timeout(std::time::Duration::from_secs(10)).unwrap().0,
            [number]
        );
    }
    sender.barrier();
}
