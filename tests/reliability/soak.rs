//! Eight processes that all send to each other. `GPULANE_TEST_MESSAGES` says how many messages in all.

use std::time::{Duration, Instant};

use gpulane::{Address, Atomic, Context, Endpoint, RemoteKey, Rights};
use gpulane_testkit::{Channel, Peer, Test};

use crate::common::*;
use crate::support::{Buffer, Kind, pattern};

const PROCESSES: usize = 8;
/// In each round a process sends each peer this many tagged host messages, of which two are too large to be eager.
const TAGGED: usize = 92;
/// Besides: two GPU messages, an active message, a send that is cancelled, a stream write, a put, a get and an atomic.
const PER_ROUND: usize = TAGGED + 8;
const GPU: [Kind; 2] = [Kind::CUDA, Kind::Slice];
const LEN: usize = 2048;
const SAMPLES: usize = 10;
/// The first of the samples that count: by then tables and pools have their size.
const WARM: usize = 3;

pub fn tests() -> Vec<Test> {
    let patience = Duration::from_secs(90 + messages() as u64 / 5000);
    // There may be far fewer cores than processes.
    let test = Test::simulated("soak::memory_stays_flat", "dgx1-v100", soak).env("GPULANE_SPIN", "20us");
    // glibc counts the free blocks in its threads' caches as heap in use, and those take millions of messages to fill.
    vec![test.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").timeout(patience).alone()]
}

fn messages() -> usize {
    count("GPULANE_TEST_MESSAGES", 200_000)
}

fn rounds() -> usize {
    messages().div_ceil(PROCESSES * (PROCESSES - 1) * PER_ROUND).next_multiple_of(SAMPLES)
}

fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

fn soak() {
    let mut members: Vec<_> = (0..PROCESSES).map(|_| Peer::spawn(member)).collect();
    members.iter_mut().enumerate().for_each(|(rank, member)| member.send(&rank));
    let cards: Vec<[Vec<u8>; 2]> = members.iter_mut().map(|member| member.recv()).collect();
    members.iter_mut().for_each(|member| member.send(&cards));
    let (start, mut samples) = (Instant::now(), Vec::new());
    for _ in 0..SAMPLES {
        let each: Vec<[usize; 3]> = members.iter_mut().map(|member| member.recv()).collect();
        members.iter_mut().for_each(|member| member.send(&()));
        let [heap, resident, open] =
            [0, 1, 2].map(|column| each.iter().map(|row| row[column]).sum::<usize>());
        println!(
            "all processes: heap {} KiB, resident {} KiB, {open} descriptors",
            heap >> 10,
            resident >> 10
        );
        samples.push([heap, resident, open]);
    }
    println!("{} messages in {:.1?}", rounds() * PROCESSES * (PROCESSES - 1) * PER_ROUND, start.elapsed());
    let ([heap, _, open], last) = (samples[WARM - 1], samples[SAMPLES - 1]);
    // Over ten million messages, one byte for each would be seven times this.
    assert!(last[0] <= heap + (1 << 20) && last[2] <= open + PROCESSES);
}

struct Neighbour {
    endpoint: Endpoint,
    key: RemoteKey,
    gpu: Vec<[Buffer; 2]>,
}

fn member(parent: &mut Channel) {
    let rank: usize = parent.recv();
    let (context, noise) = (Context::open(rank).unwrap(), pattern(1 << 16, 1));
    let worker = context.worker().unwrap();
    let region = worker.register(vec![0u64; 2 * PROCESSES * LEN / 8], Rights::READ_WRITE).unwrap();
    parent.send(&[worker.address().unwrap().to_bytes(), region.key().to_bytes()]);
    let mut cards: Vec<[Vec<u8>; 2]> = parent.recv();
    cards.remove(rank);
    let meet = |[address, key]: [Vec<u8>; 2]| Neighbour {
        endpoint: worker.connect(&Address::from_bytes(&address).unwrap()).unwrap(),
        key: RemoteKey::from_bytes(&key).unwrap(),
        gpu: GPU.map(|kind| [kind.zeros(&context, LEN), kind.zeros(&context, LEN)]).into(),
    };
    let mut neighbours: Vec<_> = cards.into_iter().map(meet).collect();
    for round in 0..rounds() {
        let waits: Vec<_> =
            neighbours.iter_mut().map(|to| exchange(&context, to, rank, round, &noise)).collect();
        waits.into_iter().for_each(|wait| wait());
        if (round + 1) % (rounds() / SAMPLES) == 0 {
            parent.send(&[heap(), resident(), descriptors()]);
            parent.recv::<()>();
        }
    }
}

/// Posts one round with a neighbour, and returns what waits for it and checks every byte.
fn exchange<'a>(
    context: &Context,
    Neighbour { endpoint, key, gpu }: &'a mut Neighbour,
    rank: usize,
    round: usize,
    noise: &'a [u8],
) -> impl FnOnce() + use<'a> {
    let data = move |slot: usize, len: usize| &noise[(round * PER_ROUND + slot) % 30_011..][..len];
    let tagged = move |slot: usize| data(slot, if slot < 2 { 20_000 } else { (round + slot * 37) % 600 });
    let mut sends: Vec<_> =
        (0..TAGGED).map(|slot| endpoint.send(slot as u64, tagged(slot).to_vec())).collect();
    let receives: Vec<_> =
        (0..TAGGED).map(|slot| endpoint.recv(slot as u64, vec![0u8; tagged(slot).len()])).collect();
    let on_gpu = |(slot, (kind, [source, sink])): (usize, (Kind, [Buffer; 2]))| {
        let (tag, source) = ((TAGGED + slot) as u64, refill(context, kind, source, data(slot, LEN)));
        (endpoint.send(tag, source), endpoint.recv(tag, sink))
    };
    let transfers: Vec<_> = GPU.into_iter().zip(gpu.drain(..)).enumerate().map(on_gpu).collect();
    // No receive matches it.
    let mut cancelled = endpoint.send(u64::MAX, data(0, 20_000).to_vec());
    cancelled.cancel();
    let place = 2 * rank * LEN;
    sends.push(endpoint.send_am(0, data(3, 40), data(4, 100).to_vec()));
    sends.push(endpoint.write(data(5, 3000).to_vec()));
    sends.push(endpoint.put(data(6, LEN).to_vec(), key, place));
    endpoint.fence();
    let (getting, counting) =
        (endpoint.get(vec![0u8; LEN], key, place), endpoint.atomic(key, place + LEN, Atomic::Add(1u64)));
    let (claim, reading) = (endpoint.recv_am(0), endpoint.read_exact(vec![0u8; 3000]));
    move || {
        for (slot, receive) in receives.into_iter().enumerate() {
            assert!(ended(receive).unwrap().0 == tagged(slot));
        }
        for (slot, (sending, receive)) in transfers.into_iter().enumerate() {
            let sink = ended(receive).unwrap().0;
            assert!(sink.bytes() == data(slot, LEN));
            gpu.push([ended(sending).unwrap(), sink]);
        }
        let message = ended(claim).unwrap();
        assert!(message.header() == data(3, 40));
        assert!(ended(message.receive(vec![0u8; 100])).unwrap().0 == data(4, 100));
        assert!(ended(reading).unwrap() == data(5, 3000) && ended(getting).unwrap() == data(6, LEN));
        assert_eq!(ended(counting).unwrap(), round as u64);
        sends.into_iter().for_each(|sending| drop(ended(sending).unwrap()));
        assert_error!(error_of(cancelled), gpulane::Error::Cancelled);
    }
}
