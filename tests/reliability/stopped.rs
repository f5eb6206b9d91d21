//! Peers that are stopped at a chosen step, and later resumed or killed.

use std::sync::Arc;

use gpulane::{Context, Error, RawBuffer, Rights, StreamGroup};
use gpulane_testkit::{Channel, Peer, Test};

use crate::common::*;
use crate::support::{Kind, assert_same, eventually, pattern};

const LEN: usize = 1 << 20;

pub fn tests() -> Vec<Test> {
    let pushing =
        |name: &str, end: fn(Peer)| Test::any_gpu(format!("stopped::d3_{name}"), move || quarantine(end));
    vec![
        Test::any_gpu(
            "stopped::d3_a_handshake_times_out_and_a_restart_on_the_port_connects",
            in_the_handshake,
        ),
        Test::any_gpu("stopped::d3_deadlines_catch_an_idle_peer_and_it_then_reads_nothing_stale", while_idle),
        Test::any_gpu("stopped::d3_a_reader_that_resumes_does_not_trust_a_reused_buffer", while_reading),
        on_lane("stopped", "shm", "d3_deadlines_catch_an_idle_peer", true, while_idle),
        on_lane("stopped", "ucx", "d3_deadlines_catch_an_idle_peer", true, while_idle),
        on_lane("stopped", "shm", "many_receives_share_one_time_of_grace", true, many_receives)
            .env("GPULANE_CMA", "0"),
        pushing("buffers_that_it_may_write_are_kept_until_it_resumes", |mut victim| {
            victim.resume();
            victim.barrier();
        }),
        pushing("buffers_that_it_may_write_are_kept_until_it_dies", Peer::kill),
    ]
}

/// One after the other, their 80 ms would add up to 40 s.
fn many_receives() {
    const COUNT: u64 = 500;
    let mut victim = Peer::spawn(|parent| {
        let worker = worker();
        let peer = meet(parent, &worker);
        let _sends = Vec::from_iter((0..COUNT).map(|tag| peer.send(tag, vec![0u8; 100_000])));
        idle(parent);
    });
    let worker = worker();
    let peer = meet(&mut victim, &worker);
    eventually("all were announced", || peer.probe(COUNT - 1).is_some());
    victim.stop();
    let start = std::time::Instant::now();
    for result in gpulane::wait_all((0..COUNT).map(|tag| peer.recv(tag, vec![0u8; 100_000])), BRIEF) {
        let failure = result.err().unwrap();
        assert_error!(failure.error(), Error::Timeout);
        assert!(failure.into_buffer().is_none(), "its data was not on the way");
    }
    assert!(start.elapsed().as_secs() < 20);
    victim.kill();
}

fn in_the_handshake() {
    fn serve(parent: &mut Channel) {
        let listener = Context::host().unwrap().worker().unwrap().listen(parent.recv::<String>()).unwrap();
        parent.send(&listener.local_addr());
        let _client = ended(listener.accept()).unwrap();
        idle(parent);
    }
    let start = |at: &str| {
        let mut server = Peer::spawn(serve);
        server.send(at);
        (server.recv::<String>(), server)
    };
    let impatient = Context::builder().connect_timeout(4 * BRIEF).host().unwrap().worker().unwrap();
    let (worker, (at, server)) = (worker(), start("127.0.0.1:0"));
    let (bystander, first) = (Bystander::of(&impatient), worker.connect_to(&at).unwrap());
    server.stop();
    assert_error!(impatient.connect_to(&at), Err(Error::Unreachable { .. }));
    bystander.answers();
    std::thread::scope(|threads| {
        let connecting = threads.spawn(|| worker.connect_to(&at));
        std::thread::sleep(BRIEF);
        server.kill();
        assert_error!(connecting.join().unwrap(), Err(Error::Unreachable { .. }));
    });
    assert_error!(error_of(first.recv_am(0)), Error::PeerLost { .. });

    let (_, server) = start(&at);
    let second = worker.connect_to(&at).unwrap();
    ended(second.send(0, vec![1u8]))
        .map_err(Error::from)
        .and(ended(second.flush()).map_err(Error::from))
        .unwrap();
    server.kill();
}

fn while_idle() {
    let mut victim = Peer::spawn(|parent| {
        let worker = worker();
        let peer = meet(parent, &worker);
        let receives = Kind::FEW.map(|kind| peer.recv(1, kind.zeros(worker.context(), LEN)));
        parent.barrier();
        receives.into_iter().for_each(|receive| assert_error!(error_of(receive), Error::Aborted));
        let (buffer, _) = ended(peer.recv(2, Kind::CUDA.zeros(worker.context(), LEN))).unwrap();
        assert_same(&buffer.bytes(), &pattern(LEN, 2), "the message after the stop");
    });
    let worker = worker();
    let (peer, context, bystander) = (meet(&mut victim, &worker), worker.context(), Bystander::of(&worker));
    victim.barrier();
    victim.stop();
    let [_, _, reused] = Kind::FEW.map(|kind| {
        let failure = peer.send(1, ready(context, kind, &pattern(LEN, 1))).wait_timeout(BRIEF).err().unwrap();
        assert_error!(failure.error(), Error::Timeout);
        refill(context, kind, failure.into_buffer().unwrap(), &pattern(LEN, 2))
    });
    assert_error!(peer.flush().wait_timeout(BRIEF).unwrap_err().error(), Error::Timeout);
    let stream = context.cuda().unwrap().new_stream().unwrap();
    let mut halo = stream.alloc_zeros::<u8>(64).unwrap();
    let group = StreamGroup::new(&stream).recv(&peer, 3, &mut halo).timeout(BRIEF).commit().unwrap();
    stream.synchronize().unwrap();
    assert_error!(group.wait(), Err(Error::Timeout));
    bystander.answers();
    victim.resume();
    ended(peer.send(2, reused)).unwrap();
}

fn while_reading() {
    let mut victim = Peer::spawn(|parent| {
        let worker = manual_worker();
        let (peer, buffer) = (meet(parent, &worker), ready(worker.context(), Kind::Slice, &[0; LEN]));
        eventually("the message was announced", || peer.probe(1).is_some());
        // This starts the copy, and nothing looks at its end.
        let receive = peer.recv(1, buffer);
        parent.barrier();
        parent.barrier();
        assert_error!(error_of(receive), Error::Aborted);
    });
    let worker = worker();
    let (peer, context) = (meet(&mut victim, &worker), worker.context());
    let sending = peer.send(1, ready(context, Kind::CUDA, &pattern(LEN, 1)));
    victim.barrier();
    victim.stop();
    let buffer = sending.wait_timeout(BRIEF).err().unwrap().into_buffer().unwrap();
    let _reused = refill(context, Kind::CUDA, buffer, &pattern(LEN, 2));
    victim.resume();
    victim.barrier();
    victim.join();
}

/// GPU memory that holds `token` until it is freed.
fn watched(context: &Context, token: &Arc<()>) -> RawBuffer {
    let mut buffer = context.alloc::<u8>(LEN).unwrap();
    let ptr = buffer.ready_ptr().unwrap();
    // SAFETY: the owner keeps the memory, and nothing else uses it.
    unsafe { RawBuffer::with_owner(ptr, LEN, (buffer, token.clone())) }.unwrap()
}

fn quarantine(end: fn(Peer)) {
    let mut victim = Peer::spawn(|parent| {
        let worker = manual_worker();
        let (peer, context) = (meet(parent, &worker), worker.context());
        let key = gpulane::RemoteKey::from_bytes(&parent.recv_bytes()).unwrap();
        let source = || ready(context, Kind::Slice, &pattern(LEN, 1));
        let (mapped, source) = (ended(peer.put(source(), &key, 0)).unwrap(), source());
        let sending = peer.send(1, source);
        parent.barrier();
        // One round starts the copy into the receive buffer, and nothing looks at the end of either copy.
        worker.progress();
        let putting = peer.put(mapped, &key, 0);
        parent.barrier();
        parent.barrier();
        drop((ended(sending), ended(putting)));
    });
    let (worker, token) = (worker(), Arc::new(()));
    let (peer, context) = (meet(&mut victim, &worker), worker.context());
    let region = worker.register(watched(context, &token), Rights::WRITE).unwrap();
    victim.send_bytes(&region.key().to_bytes());
    eventually("the message was announced", || peer.probe(1).is_some());
    let receive = peer.recv(1, watched(context, &token));
    victim.barrier();
    victim.barrier();
    victim.stop();

    let failures = [receive.wait_timeout(BRIEF).err(), region.deregister().wait_timeout(BRIEF).err()];
    for failure in failures.map(Option::unwrap) {
        assert_error!(failure.error(), Error::Timeout);
        assert!(failure.into_buffer().is_none(), "a buffer that the peer can write was handed back");
    }
    // Not even the end of the worker frees them.
    drop((peer, worker));
    std::thread::sleep(4 * BRIEF);
    assert_eq!(Arc::strong_count(&token), 3);
    end(victim);
    eventually("the buffers were freed", || Arc::strong_count(&token) == 1);
}
