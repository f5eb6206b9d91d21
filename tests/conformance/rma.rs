//! Puts, gets and atomics.

use gpulane::{Atomic, Error, Layout, Refusal, RemoteKey, Rights};
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Kind, Side, Way, assert_same, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(
        &Way::all(),
        "rma",
        named![
            puts_and_gets_move_between_all_kinds,
            atomics_work_on_all_kinds,
            rights_and_bounds_are_kept,
            a_fence_orders_what_would_overtake,
            a_flush_completes_all_before_it,
            a_notification_follows_its_data,
            a_get_sees_what_the_owner_wrote_in_place
        ],
    )
}

fn puts_and_gets_move_between_all_kinds(side: &Side) {
    let rows = Layout::strided(400_001, 100, 900, 333).unwrap();
    for (local, remote) in side.kind_pairs() {
        let region = side.worker.register(side.zeros(remote, 700_000), Rights::READ_WRITE).unwrap();
        let (key, mut expected) = (side.swap_keys(region.key()), vec![0; 700_000]);
        for (offset, len) in [(0, 0), (1, 9), (13, 300_001)] {
            let data = pattern(len, 5);
            side.peer.put(side.holding(local, &data), &key, offset).wait().unwrap();
            let back = side.peer.get(side.zeros(local, len), &key, offset).wait().unwrap();
            assert_same(&back.bytes(), &data, (local, remote, len));
            expected[offset..][..len].copy_from_slice(&data);
        }
        let data = pattern(rows.len(), 6);
        side.peer.put_notify(side.holding(local, &data), &key, &rows, 8, b"rows").wait().unwrap();
        assert_same(
            &side.peer.get(side.zeros(local, rows.len()), &key, &rows).wait().unwrap().bytes(),
            &data,
            (local, remote),
        );
        data.chunks(100)
            .enumerate()
            .for_each(|(row, bytes)| expected[400_001 + row * 333..][..100].copy_from_slice(bytes));
        assert_eq!(side.peer.recv(8, vec![0u8; 4]).wait().unwrap().0, b"rows");
        side.barrier();
        assert_same(&region.deregister().wait().unwrap().bytes(), &expected, (local, remote));
    }
}

fn atomics_work_on_all_kinds(side: &Side) {
    for kind in Kind::ALL {
        let region = side.worker.register(side.zeros(kind, 16), Rights::READ_WRITE).unwrap();
        let key = side.swap_keys(region.key());
        let wide = |operation| side.peer.atomic::<u64>(&key, 8, operation).wait().unwrap();
        assert_eq!(wide(Atomic::Add(1 << 40 | 6)), 0);
        assert_eq!(wide(Atomic::And(1 << 40 | 3)), 1 << 40 | 6);
        assert_eq!(wide(Atomic::Or(8)), 1 << 40 | 2);
        assert_eq!(wide(Atomic::Xor(1 << 40)), 1 << 40 | 10);
        assert_eq!(wide(Atomic::CompareSwap { expected: 11, new: 1 }), 10);
        assert_eq!(wide(Atomic::CompareSwap { expected: 10, new: 2 }), 10);
        assert_eq!(wide(Atomic::Swap(7)), 2);
        let narrow = |operation| side.peer.atomic::<u32>(&key, 4, operation).wait().unwrap();
        assert_eq!((narrow(Atomic::Add(u32::MAX)), narrow(Atomic::Add(3))), (0, u32::MAX));
        side.barrier();
        assert_eq!(
            region.deregister().wait().unwrap().bytes(),
            [0, 0, 0, 0, 2, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0]
        );
    }
}

/// The key as it would be with all rights and twice the length, so that only the region's owner can refuse.
fn overstated(key: RemoteKey) -> RemoteKey {
    let mut bytes = key.to_bytes();
    bytes[6] = 3;
    bytes[24..].copy_from_slice(&(2 * key.len() as u64).to_le_bytes());
    let changed = RemoteKey::from_bytes(&bytes).unwrap();
    assert_eq!((changed.rights(), changed.len()), (Rights::READ_WRITE, 2 * key.len()));
    changed
}

#[track_caller]
fn refusal<T, B>(result: Result<T, gpulane::Failure<B>>) -> Refusal {
    match result.err().expect("it was allowed").into() {
        Error::Refused(refusal) => refusal,
        other => panic!("{other}"),
    }
}

fn rights_and_bounds_are_kept(side: &Side) {
    let (peer, data) = (&side.peer, pattern(64, 1));
    for kind in Kind::FEW {
        let regions = [Rights::READ, Rights::WRITE, Rights::READ_WRITE]
            .map(|rights| side.worker.register(side.holding(kind, &data), rights).unwrap());
        let keys = regions.each_ref().map(|region| side.swap_keys(region.key()));
        let eight = || side.zeros(kind, 8);
        for [read, write, both] in [keys, keys.map(overstated)] {
            assert_eq!(refusal(peer.put(eight(), &read, 0).wait()), Refusal::NoRight);
            assert_eq!(refusal(peer.put_notify(eight(), &read, 0, 5, b"no").wait()), Refusal::NoRight);
            assert_eq!(refusal(peer.get(eight(), &write, 0).wait()), Refusal::NoRight);
            for key in [read, write] {
                assert_eq!(refusal(peer.atomic(&key, 0, Atomic::Add(1u32)).wait()), Refusal::NoRight);
            }
            for offset in [57, 64, usize::MAX - 3] {
                assert_eq!(refusal(peer.put(eight(), &both, offset).wait()), Refusal::OutOfBounds);
                assert_eq!(refusal(peer.get(eight(), &both, offset).wait()), Refusal::OutOfBounds);
            }
            let straddling = Layout::pieces([0..4, 61..65]).unwrap();
            assert_eq!(refusal(peer.put(eight(), &both, &straddling).wait()), Refusal::OutOfBounds);
            assert_eq!(refusal(peer.atomic(&both, 64, Atomic::Add(1u64)).wait()), Refusal::OutOfBounds);
            assert_eq!(refusal(peer.atomic(&both, 4, Atomic::Add(1u64)).wait()), Refusal::Misaligned);
            assert_eq!(peer.get(eight(), &read, 56).wait().unwrap().bytes(), data[56..]);
            peer.put(side.holding(kind, &data[56..]), &write, 56).wait().unwrap();
        }
        assert_eq!(refusal(peer.get(eight(), &regions[0].key(), 0).wait()), Refusal::UnknownKey);
        side.barrier();
        assert!(side.worker.probe(5).is_none(), "a refused put was announced");
        for region in regions {
            assert_eq!(region.deregister().wait().unwrap().bytes(), data, "{kind:?}");
        }
        side.barrier();
        assert_eq!(refusal(peer.put(eight(), &keys[2], 0).wait()), Refusal::UnknownKey);
        assert_eq!(refusal(peer.get(eight(), &keys[2], 0).wait()), Refusal::UnknownKey);
        assert_eq!(refusal(peer.atomic(&keys[2], 0, Atomic::Add(1u32)).wait()), Refusal::UnknownKey);
    }
}

/// A large put from the host is slow, and the small ones behind it take quicker ways.
fn a_fence_orders_what_would_overtake(side: &Side) {
    const LEN: usize = 2 << 20;
    for kind in Kind::FEW {
        let region = side.worker.register(side.zeros(kind, LEN), Rights::READ_WRITE).unwrap();
        let key = side.swap_keys(region.key());
        for round in 0..3u8 {
            let (small, result) = (side.holding(Kind::CUDA, &[round, 0, 0, 0]), side.zeros(Kind::CUDA, 5));
            drop(side.peer.put(vec![0xff_u8; LEN], &key, 0));
            side.peer.fence();
            drop(side.peer.put(small, &key, LEN - 4));
            side.peer.fence();
            drop(side.peer.atomic(&key, LEN - 4, Atomic::Add(256u32)));
            side.peer.fence();
            assert_eq!(side.peer.get(result, &key, LEN - 5).wait().unwrap().bytes(), [0xff, round, 1, 0, 0]);
        }
        side.barrier();
    }
}

fn a_flush_completes_all_before_it(side: &Side) {
    for kind in Kind::FEW {
        let region = side.worker.register(side.zeros(kind, 6 * 50_000), Rights::WRITE).unwrap();
        let (key, data) = (side.swap_keys(region.key()), pattern(6 * 50_000, 1));
        let put = |n: usize| {
            side.peer.put(side.holding(Kind::ALL[n], &data[n * 50_000..][..50_000]), &key, n * 50_000)
        };
        let puts: Vec<_> = (0..6).map(put).collect();
        side.peer.flush().wait().unwrap();
        for mut put in puts {
            // Cancelling makes no progress, and fails a put that has not ended.
            put.cancel();
            put.wait().unwrap();
        }
        side.barrier();
        assert_same(&region.deregister().wait().unwrap().bytes(), &data, kind);
    }
}

fn a_notification_follows_its_data(side: &Side) {
    const LEN: usize = 1 << 20;
    for local in Kind::FEW {
        let on_host = side.worker.register(vec![0u8; LEN], Rights::WRITE).unwrap();
        let on_gpu = side.worker.register(side.context.alloc::<u8>(LEN).unwrap(), Rights::WRITE).unwrap();
        let keys = [side.swap_keys(on_host.key()), side.swap_keys(on_gpu.key())];
        let puts = [0, 1]
            .map(|n| side.peer.put_notify(side.holding(local, &pattern(LEN, 1)), &keys[n], 0, n as u64, &[]));
        let mut got = vec![0; LEN];
        side.peer.recv(0, ()).wait().unwrap();
        on_host.read(0, &mut got).unwrap();
        assert_same(&got, &pattern(LEN, 1), local);
        side.peer.recv(1, ()).wait().unwrap();
        let stream = side.context.cuda().unwrap().default_stream();
        assert_same(&stream.clone_dtoh(&on_gpu.view()).unwrap(), &pattern(LEN, 1), local);
        puts.into_iter().for_each(|put| drop(put.wait().unwrap()));
    }
}

fn a_get_sees_what_the_owner_wrote_in_place(side: &Side) {
    const LEN: usize = 70_001;
    let mut region = side.worker.register(side.context.alloc::<u8>(LEN).unwrap(), Rights::READ).unwrap();
    let (key, stream) = (side.swap_keys(region.key()), side.context.cuda().unwrap().default_stream());
    for (ours, theirs) in [0, 1].map(|round| side.seeds(round)) {
        stream.memcpy_htod(&pattern(LEN, ours), &mut region.view_mut()).unwrap();
        stream.synchronize().unwrap();
        side.barrier();
        let got = side.peer.get(side.zeros(Kind::CUDA, LEN), &key, 0).wait().unwrap();
        assert_same(&got.bytes(), &pattern(LEN, theirs), ours);
        side.barrier();
    }
}
