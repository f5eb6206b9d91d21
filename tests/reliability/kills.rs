//! Peers that are killed at random moments of mixed traffic. `GPULANE_TEST_KILLS` says how many on each lane.

use std::time::{Duration, Instant};

use fastrand::Rng;
use gpulane::{
    Address, Context, Endpoint, Error, Failure, Region, RemoteKey, Request, Rights, TagFilter, Worker,
};
use gpulane_testkit::{Channel, Peer, Test, is_simulated, sim_control};

use crate::common::*;
use crate::support::{Buffer, Kind, assert_same, eventually, pattern, swap_addresses};

const SIZES: [usize; 4] = [8, 5000, 100_000, 1_200_000];
const MESSAGES: usize = 4;
const REGION: usize = 200_000;
/// One segment of the staging pool, which may be first needed after the baseline was taken.
const STAGING: usize = 16 << 20;

pub fn tests() -> Vec<Test> {
    let patience = Duration::from_secs(120 + count("GPULANE_TEST_KILLS", 0) as u64);
    let test = |lane| on_lane("kills", lane, "no_hang_no_wrong_byte_and_no_leak", true, storm);
    LANES.map(|lane| test(lane).timeout(patience).alone()).into()
}

fn context() -> Context {
    Context::builder().host_staging(4 << 20).device_staging(STAGING).open(0).unwrap()
}

/// One side's buffers. Both sides make the same choices from the seed.
struct Traffic {
    context: Context,
    /// To send from and to receive into: the messages, the stream, and last the peer's region.
    buffers: Vec<(usize, [(Kind, Buffer); 2])>,
    region: Region<Buffer>,
}

#[derive(Default)]
struct Tally {
    verified: usize,
    failed: usize,
    quarantined: usize,
    /// When the last requests were all posted, and when they had all ended.
    times: Option<[Instant; 2]>,
}

impl Traffic {
    fn new(worker: &Worker, seed: u64) -> Self {
        let (mut rng, context) = (Rng::with_seed(seed), worker.context().clone());
        let mut sizes: Vec<_> = (0..=MESSAGES).map(|_| SIZES[rng.usize(..SIZES.len())]).collect();
        sizes.push(REGION);
        let mut buffer = |len| rng.choice(Kind::ALL).map(|kind| (kind, kind.zeros(&context, len))).unwrap();
        let buffers = sizes.into_iter().map(|len| (len, [buffer(len), buffer(len)])).collect();
        let region = worker.register(buffer(REGION).1, Rights::READ_WRITE).unwrap();
        Self { context, buffers, region }
    }

    /// Goes on until a request fails.
    fn run(&mut self, peer: &Endpoint, key: &RemoteKey, tally: &mut Tally, after_round: impl Fn()) {
        for round in 1.. {
            let tag = |slot: usize| (round << 8 | slot) as u64;
            let fill = |(slot, (len, [(kind, source), sink])): (usize, (usize, [(Kind, Buffer); 2]))| {
                (len, [(kind, refill(&self.context, kind, source, &pattern(len, tag(slot)))), sink])
            };
            let filled: Vec<_> = self.buffers.drain(..).enumerate().map(fill).collect();
            let post =
                |(slot, (len, [(from, source), (to, sink)])): (usize, (usize, [(Kind, Buffer); 2]))| {
                    let (out, back) = match slot {
                        ..MESSAGES => {
                            (peer.send(tag(slot), source), Back::Message(peer.recv(tag(slot), sink)))
                        }
                        MESSAGES => (peer.write(source), Back::Plain(peer.read_exact(sink))),
                        _ => {
                            let putting = peer.put(source, key, 0);
                            peer.fence();
                            (putting, Back::Plain(peer.get(sink, key, 0)))
                        }
                    };
                    (len, [from, to], out, back)
                };
            let requests: Vec<_> = filled.into_iter().enumerate().map(post).collect();
            let posted = Instant::now();
            let wait = |(len, kinds, out, back): (_, _, _, Back)| (len, kinds, ended(out), back.ended());
            let results: Vec<_> = requests.into_iter().map(wait).collect();
            tally.times = Some([posted, Instant::now()]);

            let failed = tally.failed;
            for (slot, (len, [from, to], out, back)) in results.into_iter().enumerate() {
                // The region holds this round's bytes only if the put succeeded.
                if let Some(sink) = back.as_ref().ok().filter(|_| slot <= MESSAGES || out.is_ok()) {
                    assert_same(&sink.bytes(), &pattern(len, tag(slot)), (round, slot, from, to));
                    tally.verified += 1;
                }
                if let [Some(source), Some(sink)] = [out, back].map(|result| tally.count(result)) {
                    self.buffers.push((len, [(from, source), (to, sink)]));
                }
            }
            if tally.failed > failed {
                return;
            }
            after_round();
        }
    }
}

enum Back {
    Message(gpulane::RecvRequest<Buffer>),
    Plain(Request<Buffer>),
}

impl Back {
    fn ended(self) -> Result<Buffer, Failure<Buffer>> {
        match self {
            Self::Message(request) => ended(request).map(|(buffer, _)| buffer),
            Self::Plain(request) => ended(request),
        }
    }
}

impl Tally {
    fn count(&mut self, result: Result<Buffer, Failure<Buffer>>) -> Option<Buffer> {
        let Err(failure) = result else { return result.ok() };
        assert_error!(failure.error(), Error::PeerLost { .. } | Error::Unreachable { .. });
        self.failed += 1;
        self.quarantined += usize::from(failure.into_buffer().is_none());
        None
    }
}

fn introduce(channel: &mut Channel, worker: &Worker, seed: u64) -> (Traffic, Address, RemoteKey) {
    let traffic = Traffic::new(worker, seed);
    let (address, key) = (swap_addresses(channel, worker), swap_keys(channel, traffic.region.key()));
    channel.barrier();
    (traffic, address, key)
}

fn victim(parent: &mut Channel) {
    let worker = context().worker().unwrap();
    Kind::CUDA.zeros(worker.context(), 1);
    parent.send(&());
    let seed = parent.recv();
    let (mut traffic, address, key) = introduce(parent, &worker, seed);
    traffic.run(&worker.connect(&address).unwrap(), &key, &mut Tally::default(), || {});
    panic!("a request failed while both sides lived");
}

/// Returns how long after the kill every request had ended.
fn kill_one(worker: &Worker, mut victim: Peer, seed: u64, tally: &mut Tally) -> Option<Duration> {
    victim.send(&seed);
    let ((mut traffic, address, key), pid) = (introduce(&mut victim, worker, seed), victim.pid());
    let mut rng = Rng::with_seed(!seed);
    // Some fall around the handshake, and some in the first round, which maps the buffers.
    let moments = [(0, 1000), (0, 100_000), (1, 20_000), (2, 20_000)];
    // UCX 1.13 can abort when it connects to a dead peer, so on that lane only a run with a count of its own has those.
    let late_only = std::env::var("GPULANE_LANES").is_ok_and(|lanes| lanes == "ucx")
        && std::env::var_os("GPULANE_TEST_KILLS").is_none();
    let (rounds, within) = moments[rng.usize(if late_only { 2..4 } else { 0..4 })];
    let (delay, (round_ended, ends)) = (Duration::from_micros(rng.u64(..within)), std::sync::mpsc::channel());
    let killing = std::thread::spawn(move || {
        (0..rounds).for_each(|_| ends.recv_timeout(HANG).expect("the traffic has stopped"));
        std::thread::sleep(delay);
        strike(pid)
    });
    tally.times = None;
    match worker.connect(&address) {
        Ok(peer) => traffic.run(&peer, &key, tally, || _ = round_ended.send(())),
        Err(error) => assert_error!(error, Error::Unreachable { .. }),
    }
    let struck = killing.join().unwrap();
    ended(traffic.region.deregister()).unwrap();
    assert_eq!(victim.wait().code(), None, "the victim ended by itself");
    while let Some(message) = worker.probe(TagFilter::ANY) {
        if let Ok((bytes, _)) = ended(worker.recv(message.tag(), vec![0u8; message.len()])) {
            assert_same(&bytes, &pattern(message.len(), message.tag()), "a message that outlived its sender");
        }
    }
    let [posted, failed] = tally.times?;
    assert!(failed >= struck, "a request failed while both sides lived");
    Some(failed - struck.max(posted))
}

fn storm() {
    let (kills, batch) = if is_simulated() { (30, 5) } else { (100, 20) };
    let (kills, start, worker) =
        (count("GPULANE_TEST_KILLS", kills), Instant::now(), context().worker().unwrap());
    let (context, bystander) = (worker.context(), Bystander::of(&worker));
    // A pool that can be exported never shrinks, so it gets room for the largest choice of buffers before the baseline.
    drop([(); 2 * (MESSAGES + 3)].map(|()| Kind::POOL.zeros(context, SIZES[SIZES.len() - 1])));
    let (mut tally, mut times, mut baseline) = (Tally::default(), Vec::new(), None);
    for first in (0..kills).step_by(batch) {
        // They start CUDA at the same time, and none does while another is killed.
        let mut victims: Vec<_> = (first..kills).take(batch).map(|_| Peer::spawn(victim)).collect();
        victims.iter_mut().for_each(|victim| victim.recv::<()>());
        for (seed, victim) in (first as u64..).zip(victims) {
            times.extend(kill_one(&worker, victim, seed, &mut tally));
            bystander.answers();
        }
        baseline.get_or_insert_with(|| {
            std::thread::sleep(Duration::from_millis(300));
            context.trim().unwrap();
            (descriptors(), free_gpu_memory(context))
        });
        if !is_simulated() {
            println!("{} kills after {:.1?}", first + batch, start.elapsed());
        }
    }
    times.sort();
    let [median, high, worst] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    let Tally { verified, failed, quarantined, .. } = tally;
    println!(
        "{kills} kills in {:.1?}: {verified} transfers verified, {failed} failed, {quarantined} quarantined",
        start.elapsed()
    );
    println!(
        "until every request had ended: median {median:.2?}, 99th percentile {high:.2?}, longest {worst:.2?}"
    );

    let (open, free) = baseline.unwrap();
    let report = || {
        println!(
            "descriptors {open} -> {}, free GPU MiB {} -> {}",
            descriptors(),
            free >> 20,
            free_gpu_memory(context) >> 20
        )
    };
    context.trim().unwrap();
    report();
    if descriptors() > open {
        let target = |entry: std::fs::DirEntry| std::fs::read_link(entry.path()).ok();
        println!(
            "{:?}",
            Vec::from_iter(std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(target))
        );
    }
    eventually("the descriptors were closed", || descriptors() <= open + 1);
    eventually("the imports were closed", || !is_simulated() || sim_control::open_imports() == 0);
    let slack = if is_simulated() { STAGING } else { 4 * STAGING };
    eventually("GPU memory returned", || context.trim().is_ok() && free_gpu_memory(context) + slack >= free);
    report();
    assert!(verified > 0 && median < Duration::from_millis(100));
}
