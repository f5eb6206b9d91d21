//! Peers that are killed, and forks.

use std::time::Duration;

use gpulane::topology::Protocol;
use gpulane::{Atomic, Batch, BlockTable, Blocks, Context, Error, Rights, StreamGroup};
use gpulane_testkit::{Channel, Launch, Peer, Test, is_simulated, scratch, sim_control};

use crate::common::*;
use crate::support::{Kind, assert_same, eventually, pattern};

const LEN: usize = 1 << 20;

pub fn tests() -> Vec<Test> {
    let on_each_lane = LANES.map(|lane| {
        let name = "d3_a_dead_peer_fails_every_request_and_gives_back_every_buffer";
        on_lane("death", lane, name, true, every_request_fails).alone()
    });
    let batches = LANES.map(|lane| {
        on_lane("death", lane, "a_batch_whose_peer_dies_touches_only_its_blocks", true, batches_fail)
    });
    let others = [
        Test::any_gpu("death::d2_gpu_memory_returns_after_frees_and_after_a_kill", memory_returns).alone(),
        Test::simulated(
            "death::d4_a_forked_child_gets_an_error_and_harms_nothing",
            "h100-1",
            a_child_harms_nothing,
        ),
        Test::no_driver("death::a_death_is_seen_although_a_child_keeps_the_socket", a_child_hides_no_death),
        Test::no_driver("death::a_killed_process_leaves_no_file", no_file_is_left),
    ];
    on_each_lane.into_iter().chain(batches).chain(others).collect()
}

fn batches_fail() {
    const BLOCK: usize = 4096;
    let mut victim = Peer::spawn(|parent| {
        let worker = worker();
        let _peer = meet(parent, &worker);
        let layer =
            |_| worker.register(Kind::CUDA.holding(worker.context(), &vec![1; LEN]), Rights::READ).unwrap();
        let layers = [0, 1].map(layer);
        layers.iter().for_each(|layer| _ = swap_keys(parent, layer.key()));
        idle(parent);
    });
    let (worker, blocks) = (worker(), Blocks::new(LEN / BLOCK, BLOCK));
    let peer = meet(&mut victim, &worker);
    let layers =
        [0, 1].map(|_| worker.register(Kind::CUDA.zeros(worker.context(), LEN), Rights::NONE).unwrap());
    let remote =
        BlockTable::layers(layers.iter().map(|layer| swap_keys(&mut victim, layer.key())), blocks).unwrap();
    let local = BlockTable::layers(layers.iter().map(|layer| layer.as_slice()), blocks).unwrap();
    let even = Vec::from_iter((0..local.len() as u32).step_by(2));
    let batch = Batch::new(&local, &even, &remote, &even).unwrap();

    let mut in_flight = std::collections::VecDeque::from([(); 4].map(|()| peer.get_batch(&batch)));
    ended(peer.get_batch(&batch)).unwrap();
    strike(victim.pid());
    let error = loop {
        in_flight.push_back(peer.get_batch(&batch));
        if let Err(failure) = ended(in_flight.pop_front().unwrap()) {
            break Error::from(failure);
        }
    };
    assert_error!(error, Error::PeerLost { .. });
    victim.wait();
    for layer in layers {
        let bytes = ended(layer.deregister()).unwrap().bytes();
        assert!(bytes.chunks(BLOCK).skip(1).step_by(2).all(|block| block == [0; BLOCK]));
    }
}

fn every_request_fails() {
    let mut victim = Peer::spawn(|parent| {
        let worker = manual_worker();
        let (peer, context) = (meet(parent, &worker), worker.context());
        let region = worker.register(Kind::Host.zeros(context, LEN), Rights::READ_WRITE).unwrap();
        swap_keys(parent, region.key());
        let _mapped = ended(peer.send(0, Kind::CUDA.zeros(context, LEN))).unwrap();
        parent.barrier();
        idle(parent);
    });
    let worker = worker();
    let (peer, context, bystander) = (meet(&mut victim, &worker), worker.context(), Bystander::of(&worker));
    let region = worker.register(Kind::CUDA.zeros(context, LEN), Rights::READ_WRITE).unwrap();
    let key = swap_keys(&mut victim, region.key());
    ended(peer.recv(0, Kind::Slice.zeros(context, LEN))).unwrap();
    victim.barrier();

    let data = pattern(LEN, 1);
    let buffers = || Kind::FEW.map(|kind| ready(context, kind, &data));
    let plain = [
        buffers().map(|buffer| peer.send(1, buffer)),
        buffers().map(|buffer| peer.write(buffer)),
        buffers().map(|buffer| peer.read_exact(buffer)),
        buffers().map(|buffer| peer.put(buffer, &key, 0)),
        buffers().map(|buffer| peer.get(buffer, &key, 0)),
    ];
    let receives = buffers().map(|buffer| peer.recv(1, buffer));
    let (claim, atomic, flush) = (peer.recv_am(1), peer.atomic(&key, 0, Atomic::Add(1u64)), peer.flush());
    let stream = context.cuda().unwrap().new_stream().unwrap();
    let mut halo = stream.alloc_zeros::<u8>(64).unwrap();
    let group = StreamGroup::new(&stream).recv(&peer, 2, &mut halo).commit().unwrap();

    let struck = strike(victim.pid());
    let mut failures: Vec<_> =
        plain.into_iter().flatten().map(|request| ended(request).err().unwrap()).collect();
    failures.extend(receives.map(|request| ended(request).err().unwrap()));
    let others = [error_of(claim), error_of(atomic), error_of(flush), group.wait().unwrap_err()];
    let took = struck.elapsed();
    println!("every request had failed after {took:.2?}");
    // Other work shares the cores of a machine that simulates.
    assert!(took < Duration::from_millis(if is_simulated() { 5000 } else { 100 }));

    stream.synchronize().unwrap();
    others.iter().for_each(|error| assert_error!(error, Error::PeerLost { .. }));
    for failure in failures {
        assert_error!(failure.error(), Error::PeerLost { .. });
        assert_same(&failure.into_buffer().unwrap().bytes(), &data, "a buffer that came back");
    }
    assert_error!(error_of(peer.send(1, vec![0u8])), Error::PeerLost { .. });
    ended(region.deregister()).unwrap();
    eventually("the imports were closed", || !is_simulated() || sim_control::open_imports() == 0);
    bystander.answers();
    victim.wait();
}

fn memory_returns() {
    const ROUNDS: usize = 200;
    const KINDS: [Kind; 3] = [Kind::CUDA, Kind::POOL, Kind::VMM];
    // A tenth of what the rounds would leak. The driver's own needs vary by some pages.
    const SLACK: usize = 40 << 20;
    const HELD: usize = 64 << 20;
    let worker = worker();
    let (context, buffer) = (worker.context(), Kind::Slice.zeros(worker.context(), HELD));
    warm_up(&worker);
    let alone = free_gpu_memory(context);

    let mut exporter = Peer::spawn(|parent| {
        let worker = self::worker();
        let (peer, context) = (meet(parent, &worker), worker.context());
        for rounds in [KINDS.len(), ROUNDS] {
            for kind in KINDS.into_iter().cycle().take(rounds) {
                ended(peer.send(0, kind.holding(context, &pattern(2 << 20, 1)))).unwrap();
            }
            while !parent.is_ready() {
                free_gpu_memory(context);
                std::thread::sleep(Duration::from_millis(5));
            }
            parent.barrier();
        }
        let _held = KINDS.map(|kind| ended(peer.send(0, kind.zeros(context, HELD))).unwrap());
        idle(parent);
    });
    let peer = meet(&mut exporter, &worker);
    let mut buffer = Some(buffer);
    let mut receive = |count: usize| {
        for _ in 0..count {
            let (filled, message) = ended(peer.recv(0, buffer.take().unwrap())).unwrap();
            assert_eq!(message.protocol(), Protocol::ZeroCopy, "{:?}", peer.fallback());
            buffer = Some(filled);
        }
    };
    let returns_to = |start: usize, what: &str| {
        println!("{what}: {} MiB were free before, {} now", start >> 20, free_gpu_memory(context) >> 20);
        eventually(what, || free_gpu_memory(context) + SLACK >= start);
    };
    receive(KINDS.len());
    let together = free_gpu_memory(context);
    exporter.barrier();
    receive(ROUNDS);
    returns_to(together, "freed buffers were released");
    exporter.barrier();
    receive(KINDS.len());
    exporter.kill();
    returns_to(alone, "a dead exporter's memory was released");
}

/// Runs `child` in a fork, and returns its id.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child calls the library, which promises to bear that, and then exits.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        std::process::exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into());
    }
    pid
}

fn a_child_harms_nothing() {
    let mut other = Peer::spawn(|parent| {
        let worker = worker();
        let peer = meet(parent, &worker);
        let key = gpulane::RemoteKey::from_bytes(&parent.recv_bytes()).unwrap();
        parent.barrier();
        let (buffer, _) = ended(peer.recv(1, Kind::CUDA.zeros(worker.context(), LEN))).unwrap();
        let buffer = ended(peer.put(buffer, &key, 0)).unwrap();
        ended(peer.send(2, buffer)).unwrap();
    });
    let (worker, data) = (worker(), pattern(LEN, 2));
    let (peer, context) = (meet(&mut other, &worker), worker.context().clone());
    let listener = worker.listen("127.0.0.1:0").unwrap();
    let region = worker.register(Kind::CUDA.zeros(&context, LEN), Rights::WRITE).unwrap();
    other.send_bytes(&region.key().to_bytes());
    let (send, recv) = (peer.send(1, Kind::CUDA.holding(&context, &data)), peer.recv(2, vec![0u8; LEN]));

    let mut everything = Some((context, worker, peer, listener, region, send, recv));
    let child = fork(|| {
        let (context, worker, peer, _listener, _region, _send, recv) = everything.take().unwrap();
        assert_error!(error_of(recv), Error::Forked);
        assert_error!(error_of(peer.send(3, vec![0u8])), Error::Forked);
        assert_error!(worker.address(), Err(Error::Forked));
        assert_error!(context.alloc::<u8>(1), Err(Error::Forked));
        assert_error!(Context::host(), Err(Error::Forked));
        // SAFETY: it names no bytes.
        assert_error!(unsafe { gpulane::RawBuffer::new(0, 0) }, Err(Error::Forked));
    });
    let mut status = -1;
    // SAFETY: it is our child.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));

    let (context, _worker, _peer, listener, region, send, recv) = everything.unwrap();
    other.barrier();
    ended(send).unwrap();
    assert_same(&ended(recv).unwrap().0, &data, "the message");
    assert_same(&ended(region.deregister()).unwrap().bytes(), &data, "the region");
    context.worker().unwrap().connect_to(listener.local_addr()).unwrap();
}

fn host_exchange(channel: &mut Channel) -> gpulane::Endpoint {
    let peer = meet(channel, &Context::host().unwrap().worker().unwrap());
    let sending = peer.send(0, pattern(LEN, 3));
    ended(peer.recv(0, vec![0u8; LEN])).and(ended(sending)).unwrap();
    peer
}

fn a_child_hides_no_death() {
    let mut victim = Peer::spawn(|parent| {
        let _peer = host_exchange(parent);
        // The harness ends it with the test's process group.
        fork(|| std::thread::sleep(2 * HANG));
        parent.barrier();
        idle(parent);
    });
    let waiting = host_exchange(&mut victim).recv(1, vec![0u8]);
    victim.barrier();
    victim.kill();
    assert_error!(error_of(waiting), Error::PeerLost { .. });
}

fn no_file_is_left() {
    let [home, sockets] = ["home", "sockets"].map(|name| scratch().join(name));
    [&home, &sockets].iter().for_each(|directory| std::fs::create_dir(directory).unwrap());
    let places = ["HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"].map(|name| (name, &home));
    let mut victim = Launch::new().envs(places).env("GPULANE_SOCKET_DIR", &sockets).spawn(|parent| {
        let _peer = host_exchange(parent);
        idle(parent);
    });
    let _peer = host_exchange(&mut victim);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", victim.pid())).unwrap();
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(!shared.is_empty() && shared.iter().all(|line| line.contains("/memfd:")), "{shared:#?}");
    victim.kill();
    let files = |directory| std::fs::read_dir(directory).unwrap().count();
    assert_eq!((files(&home), files(&sockets)), (0, 1));
    // The next worker there removes a dead one's socket, and at its end its own.
    Context::builder().socket_dir(&sockets).host().unwrap().worker().unwrap().address().unwrap();
    assert_eq!(files(&sockets), 0);
}
