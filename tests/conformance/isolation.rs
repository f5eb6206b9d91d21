//! What does not get in each other's way: two connections of two workers, and a region's owner and its peers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpulane::{Context, Error, Rights, StreamGroup, TagFilter};
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Kernels, Kind, Side, Way, assert_same, kernel_pattern, on_ways};

pub fn tests() -> Vec<Test> {
    let mut tests = on_ways(
        &[Way::COPY, Way::IPC, Way::SHM, Way::UCX],
        "isolation",
        named![
            an_endpoint_receives_only_from_its_pair,
            a_regions_copies_and_its_accesses_are_whole,
            a_groups_send_follows_its_put,
            a_groups_send_fails_with_its_put,
        ],
    );
    tests.push(Test::no_driver("isolation::each_accepted_endpoint_has_its_own_messages", accepted_endpoints));
    tests
}

fn an_endpoint_receives_only_from_its_pair(side: &Side) {
    let second = side.reconnect();
    for len in [8, 1 << 16] {
        let on_second = (second.peer.send(1, vec![2u8; len]), second.peer.send_am(1, &[2], ()));
        second.barrier();
        assert!(side.peer.probe(TagFilter::ANY).is_none());
        side.barrier();
        let on_first = (side.peer.send(1, vec![1u8; len]), side.peer.send_am(1, &[1], ()));
        for (endpoint, byte) in [(&side.peer, 1), (&second.peer, 2)] {
            assert_same(&endpoint.recv(1, vec![0u8; len]).wait().unwrap().0, &vec![byte; len], byte);
            assert_eq!(endpoint.recv_am(1).wait().unwrap().header(), [byte]);
        }
        for (send, active) in [on_first, on_second] {
            send.wait().unwrap();
            active.wait().unwrap();
        }
    }
    second.barrier();
}

/// The second client is the listener's own worker.
fn accepted_endpoints() {
    let [server, client] = [(); 2].map(|()| Context::host().unwrap().worker().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let ends = [&client, &client, &server]
        .map(|worker| [worker.connect_to(listener.local_addr()).unwrap(), listener.accept().wait().unwrap()]);
    let sends: Vec<_> =
        (0..6u8).zip(ends.as_flattened()).map(|(n, end)| end.send(1, vec![n; 1 << 16])).collect();
    for (n, end) in ends.as_flattened().iter().enumerate().rev() {
        assert_eq!(end.recv(1, vec![0u8; 1 << 16]).wait().unwrap().0[0], n as u8 ^ 1);
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

fn a_regions_copies_and_its_accesses_are_whole(side: &Side) {
    const LEN: usize = 1 << 20;
    let is_whole = |bytes: &[u8]| bytes[1..] == bytes[..LEN - 1];
    let region =
        side.worker.register(side.context.alloc_pinned::<u8>(LEN).unwrap(), Rights::READ_WRITE).unwrap();
    let (key, is_over) = (side.swap_keys(region.key()), AtomicBool::new(false));
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let mut seen = vec![0u8; LEN];
            for byte in [1u8, 2].into_iter().cycle().take_while(|_| !side.first && !is_over.load(Relaxed)) {
                region.write(0, &vec![byte; LEN]).unwrap();
                region.read(0, &mut seen).unwrap();
                assert!(is_whole(&seen), "a read saw half a put");
            }
        });
        for kind in [Kind::Host, Kind::CUDA].into_iter().cycle().take(if side.first { 30 } else { 0 }) {
            let gets = [(); 2].map(|()| side.peer.get(side.zeros(kind, LEN), &key, 0));
            assert!(
                gets.map(|get| is_whole(&get.wait().unwrap().bytes())) == [true; 2],
                "a get saw half a write"
            );
            side.peer.put(side.holding(kind, &vec![3; LEN]), &key, 0).wait().unwrap();
        }
        side.barrier();
        is_over.store(true, Relaxed);
    });
}

fn a_groups_send_follows_its_put(side: &Side) {
    const LEN: usize = 8 << 20;
    let gpu = Kernels::load(&side.context);
    for (kind, note_len) in [(Kind::CUDA, 1), (Kind::Slice, 0), (Kind::Slice, 1)] {
        let region = side.worker.register(side.zeros(kind, LEN), Rights::WRITE).unwrap();
        let (key, mut data, note) = (
            side.swap_keys(region.key()),
            side.context.alloc::<u8>(LEN).unwrap(),
            side.context.alloc::<u8>(note_len).unwrap(),
        );
        if side.first {
            gpu.fill(&mut data.as_view_mut(), 1, Duration::from_millis(20));
            StreamGroup::new(&gpu.stream)
                .put(&side.peer, &data, &key, 0)
                .send(&side.peer, 1, &note)
                .commit()
                .unwrap()
                .wait()
                .unwrap();
        } else {
            side.peer.recv(1, vec![0u8]).wait().unwrap();
            // Revoking the key would fail a put that is still on its way.
            let landed = region.deregister().wait().unwrap().bytes();
            assert_same(&landed, &kernel_pattern(LEN, 1), kind);
        }
        side.barrier();
    }
}

fn a_groups_send_fails_with_its_put(side: &Side) {
    let region = side.worker.register(side.zeros(Kind::CUDA, 8), Rights::WRITE).unwrap();
    let (key, data) = (side.swap_keys(region.key()), side.context.alloc::<u8>(8).unwrap());
    region.deregister().wait().unwrap();
    side.barrier();
    let group = StreamGroup::new(data.stream()).put(&side.peer, &data, &key, 0).send(&side.peer, 1, &data);
    assert_error!(group.commit().unwrap().wait().unwrap_err(), Error::Refused(_));
    side.barrier();
    assert!(side.peer.probe(1).is_none());
}
