//! Puts and gets over blocks of many regions, and their notifications.

use std::time::Duration;

use gpulane::{
    Batch, BatchFault, BatchSide, BlockTable, Blocks, Error, Refusal, Region, RegionSlice, RemoteKey, Rights,
};
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Buffer, Kernels, Kind, Side, Way, assert_same, kernel_pattern, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(
        &Way::all(),
        "batches",
        named![
            layers_move_between_every_kind,
            flat_tables_lists_and_single_allocations_pair_up,
            bad_input_names_its_entry,
            a_revoked_key_moves_nothing_and_notifies_nobody,
            a_batch_that_waits_for_its_stream_holds_up_no_other,
            a_get_notifies_after_its_data_and_never_after_a_failure,
        ],
    )
}

/// Regions of one size at both sides. Region `n` starts with `pattern(len, seed + 2 * n)`.
struct Layers {
    ours: Vec<Region<Buffer>>,
    theirs: Vec<RemoteKey>,
}

fn content(seed: u64, layer: usize, len: usize) -> Vec<u8> {
    pattern(len, seed + 2 * layer as u64)
}

impl Layers {
    fn new(side: &Side, kinds: &[Kind], len: usize) -> Self {
        let register = |(layer, &kind)| {
            side.worker
                .register(side.holding(kind, &content(side.seeds(0).0, layer, len)), Rights::READ_WRITE)
                .unwrap()
        };
        let ours: Vec<_> = kinds.iter().enumerate().map(register).collect();
        Self { theirs: ours.iter().map(|region| side.swap_keys(region.key())).collect(), ours }
    }

    fn slices(&self) -> impl Iterator<Item = RegionSlice> {
        self.ours.iter().map(Region::as_slice)
    }

    fn tables(&self, blocks: Blocks) -> (BlockTable<RegionSlice>, BlockTable<RemoteKey>) {
        (
            BlockTable::layers(self.slices(), blocks).unwrap(),
            BlockTable::layers(self.theirs.clone(), blocks).unwrap(),
        )
    }

    fn finish(self, side: &Side) -> Vec<Vec<u8>> {
        side.barrier();
        self.ours.into_iter().map(|region| region.deregister().wait().unwrap().bytes()).collect()
    }
}

/// `count` distinct blocks from `first` on, out of order. `count` must not be a multiple of `step`.
fn shuffled(first: u32, count: u32, step: u32) -> Vec<u32> {
    (0..count).map(|n| first + n * step % count).collect()
}

fn layers_move_between_every_kind(side: &Side) {
    // Each third of the blocks has its use: sources, the peer's put, and our get.
    const THIRD: u32 = 200;
    const LEN: usize = 120;
    const STRIDE: usize = 136;
    const REGION: usize = 5 + 3 * THIRD as usize * STRIDE;
    let mixed = [Kind::CUDA, Kind::VMM, Kind::POOL];
    let pairs = side.kind_pairs().into_iter().map(|(first, second)| ([first; 3], [second; 3]));
    for (first, second) in pairs.chain([(mixed, mixed), ([Kind::Pinned, Kind::Host, Kind::Pinned], mixed)]) {
        let layers = Layers::new(side, if side.first { &first } else { &second }, REGION);
        let (local, remote) = layers.tables(Blocks::new(3 * THIRD as usize, LEN).offset(5).stride(STRIDE));
        let (sources, put_to, get_to) =
            (shuffled(0, THIRD, 7), shuffled(THIRD, THIRD, 11), shuffled(2 * THIRD, THIRD, 13));
        let put =
            side.peer.put_batch(&Batch::new(&local, &sources, &remote, &put_to).unwrap().notify(1, b"put"));
        let get =
            side.peer.get_batch(&Batch::new(&local, &get_to, &remote, &sources).unwrap().notify(2, b"get"));
        put.wait().and(get.wait()).unwrap();
        assert_eq!([1, 2].map(|tag| side.peer.recv_bytes(tag).wait().unwrap().0), [b"put", b"get"]);

        let ((ours, theirs), at) = (side.seeds(0), |block: u32| 5 + block as usize * STRIDE);
        for (layer, bytes) in layers.finish(side).into_iter().enumerate() {
            let (mut expected, source) = (content(ours, layer, REGION), content(theirs, layer, REGION));
            for (&from, &to) in sources.iter().zip(&put_to).chain(sources.iter().zip(&get_to)) {
                expected[at(to)..][..LEN].copy_from_slice(&source[at(from)..][..LEN]);
            }
            assert_same(&bytes, &expected, (first, second, layer));
        }
    }
}

fn flat_tables_lists_and_single_allocations_pair_up(side: &Side) {
    // The long batch has more indices than one launch takes.
    const EACH: u32 = 5000;
    const REGION: usize = 2 * 8 * EACH as usize;
    for kind in [Kind::CUDA, Kind::Host] {
        let (layers, (ours, theirs)) = (Layers::new(side, &[kind; 3], REGION), side.seeds(0));
        let one = side.worker.register(side.zeros(kind, 3 * REGION), Rights::NONE).unwrap();
        let source: Vec<_> = (0..3).map(|layer| content(theirs, layer, REGION)).collect();
        let get = |batch: gpulane::Result<Batch>| side.peer.get_batch(&batch.unwrap()).wait().unwrap();
        let (before, mut expected) = (side.peer.counters(), vec![0; 3 * REGION]);

        // The first halves of their regions, block by block, into the first half of ours.
        let (from, to) = (shuffled(0, 3 * EACH, 7), shuffled(0, 3 * EACH, 11));
        let remote = BlockTable::flat(layers.theirs.clone(), Blocks::new(EACH as usize, 8)).unwrap();
        get(Batch::new(
            &BlockTable::flat([one.as_slice()], Blocks::new(3 * EACH as usize, 8)).unwrap(),
            &to,
            &remote,
            &from,
        ));
        for (from, to) in from.into_iter().zip(to) {
            expected[to as usize * 8..][..8]
                .copy_from_slice(&source[(from / EACH) as usize][(from % EACH) as usize * 8..][..8]);
        }
        // Layers that are three regions there, and one allocation here.
        let local =
            BlockTable::layers([one.slice(2 * REGION..).unwrap()], Blocks::new(4, 10).repeated(3, 100))
                .unwrap();
        get(Batch::new(&local, &[3], &layers.tables(Blocks::new(4, 10)).1, &[1]));
        (0..3).for_each(|layer| {
            expected[2 * REGION + 100 * layer + 30..][..10].copy_from_slice(&source[layer][10..20])
        });
        // Pieces of any size, into the second halves of our own three.
        let pieces = [(2, 1..8), (0, 0..0), (1, 9..30_000), (2, 500..501)];
        let slices: Vec<_> = layers.slices().map(|slice| slice.slice(REGION / 2..).unwrap()).collect();
        let local = BlockTable::list(pieces.clone().map(|(layer, range)| (slices[2 - layer].clone(), range)))
            .unwrap();
        get(Batch::all(
            &local,
            &BlockTable::list(pieces.clone().map(|(layer, range)| (layers.theirs[layer], range))).unwrap(),
        ));
        get(Batch::new(&local, &[], &remote, &[]));

        let copied = side.peer.counters().zero_copy_bytes - before.zero_copy_bytes;
        assert!(
            !(side.way.maps && kind == Kind::CUDA) || copied >= 3 * 8 * u64::from(EACH) + 30_000,
            "{copied}"
        );
        assert_same(&one.deregister().wait().unwrap().bytes(), &expected, kind);
        let mut expected: Vec<_> = (0..3).map(|layer| content(ours, layer, REGION)).collect();
        for (layer, range) in pieces {
            expected[2 - layer][REGION / 2..][range.clone()].copy_from_slice(&source[layer][range]);
        }
        assert!(layers.finish(side) == expected, "{kind:?}");
    }
}

#[track_caller]
fn fault<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>) -> (BatchSide, usize, BatchFault) {
    match result.map_err(Into::into) {
        Err(Error::Batch { side, entry, fault, .. }) => (side, entry, fault),
        other => panic!("{other:?}"),
    }
}

fn bad_input_names_its_entry(side: &Side) {
    use BatchSide::{Local, Remote};
    let (layers, blocks) = (Layers::new(side, &[Kind::CUDA, Kind::CUDA, Kind::Host], 64), Blocks::new(8, 8));
    let (slices, keys) = (Vec::from_iter(layers.slices()), &layers.theirs);
    let (local, remote) = (
        BlockTable::layers(slices[..2].to_vec(), blocks).unwrap(),
        BlockTable::layers(keys[..2].to_vec(), blocks).unwrap(),
    );
    let text =
        |ours: &[u32], theirs: &[u32]| Batch::new(&local, ours, &remote, theirs).unwrap_err().to_string();
    assert_eq!(text(&[0, 1], &[7, 8]), "remote entry 1 of the batch: there is no block 8 in a table of 8");
    assert_eq!(
        text(&[0, 1, 2], &[0, 1]),
        "local entry 2 of the batch: it has no partner, as there are 3 local and 2 remote indices"
    );
    assert_error!(
        fault(Batch::new(&local, &[u32::MAX], &remote, &[0])),
        (Local, 0, BatchFault::NoSuchBlock { .. })
    );
    let short = BlockTable::list([(keys[0], 0..8), (keys[1], 0..7)]).unwrap();
    let sized = Batch::all(&BlockTable::flat([slices[0].clone()], Blocks::new(2, 8)).unwrap(), &short);
    assert_eq!(
        sized.unwrap_err().to_string(),
        "local entry 1 of the batch: the local block has 1 x 8 bytes, but the remote one 1 x 7"
    );

    let refused = |end, entry, refusal| (end, entry, BatchFault::Refused(refusal));
    let cut = [slices[0].clone(), slices[1].slice(1..).unwrap()];
    assert_eq!(fault(BlockTable::layers(cut, blocks)), refused(Local, 1, Refusal::OutOfBounds));
    assert_eq!(
        fault(BlockTable::list([(keys[0], 0..1), (keys[0], 60..65)])),
        refused(Remote, 1, Refusal::OutOfBounds)
    );
    assert_eq!(fault(BlockTable::flat(layers.slices(), blocks)), refused(Local, 2, Refusal::Mixed));
    assert_error!(BlockTable::layers(std::iter::repeat(keys[0]), blocks).unwrap_err(), Error::Limit { .. });
    assert_error!(BlockTable::<RemoteKey>::flat([], blocks).unwrap_err(), Error::InvalidArgument { .. });
    assert_error!(
        BlockTable::flat([keys[0]], Blocks::new(usize::MAX, 8)).unwrap_err(),
        Error::InvalidArgument { .. }
    );

    let read_only = side.worker.register(side.zeros(Kind::CUDA, 64), Rights::READ).unwrap();
    let put = |second: RemoteKey| {
        side.peer
            .put_batch(&Batch::all(&local, &BlockTable::layers([keys[0], second], blocks).unwrap()).unwrap())
            .wait()
    };
    assert_eq!(fault(put(side.swap_keys(read_only.key()))), refused(Remote, 1, Refusal::NoRight));
    assert_eq!(fault(put(read_only.key())), refused(Remote, 1, Refusal::UnknownKey));
    assert_eq!(fault(put(keys[2])), refused(Remote, 1, Refusal::Mixed));
    // A key can be forged, so the owner has the last word on a region's length.
    let mut longer = keys[1].to_bytes();
    longer[24] = 128;
    let forged = BlockTable::list([
        (keys[0], 0..8),
        (keys[0], 8..16),
        (RemoteKey::from_bytes(&longer).unwrap(), 60..68),
    ])
    .unwrap();
    let three = BlockTable::flat([slices[0].clone()], Blocks::new(3, 8)).unwrap();
    assert_eq!(
        fault(side.peer.put_batch(&Batch::all(&three, &forged).unwrap()).wait()),
        refused(Remote, 2, Refusal::OutOfBounds)
    );

    let batch = Batch::all(&local, &remote).unwrap();
    assert_error!(
        side.peer.get_batch(&batch.clone().notify(1, &[0; 5000])).wait().unwrap_err().error(),
        Error::Limit { .. }
    );
    assert!(layers.finish(side).into_iter().eq((0..3).map(|layer| content(side.seeds(0).0, layer, 64))));
    assert_eq!(fault(side.peer.get_batch(&batch).wait()), (Local, 0, BatchFault::Deregistered));
}

fn a_revoked_key_moves_nothing_and_notifies_nobody(side: &Side) {
    const REGION: usize = 40_000;
    for (kind, was_used) in [(Kind::CUDA, false), (Kind::CUDA, true), (Kind::Host, false)] {
        let (mut layers, near) =
            (Layers::new(side, &[kind; 4], REGION), Layers::new(side, &[kind; 4], REGION));
        let blocks = Blocks::new(4, REGION / 4);
        let (local, remote) = (near.tables(blocks).0, layers.tables(blocks).1);
        if was_used {
            let scratch = Layers::new(side, &[kind; 4], REGION);
            side.peer.get_batch(&Batch::all(&scratch.tables(blocks).0, &remote).unwrap()).wait().unwrap();
            side.barrier();
        }
        layers.ours.remove(2).deregister().wait().unwrap();
        side.barrier();

        let batch = Batch::new(&local, &[0, 1], &remote, &[3, 2]).unwrap().notify(1, b"never");
        for request in [side.peer.put_batch(&batch), side.peer.get_batch(&batch)] {
            assert_eq!(
                fault(request.wait()),
                (BatchSide::Remote, 2, BatchFault::Refused(Refusal::UnknownKey))
            );
        }
        let untouched = |layer| content(side.seeds(0).0, layer, REGION);
        assert!(
            layers.finish(side) == [0, 1, 3].map(untouched)
                && near.finish(side) == [0, 1, 2, 3].map(untouched)
        );
        assert!(side.peer.probe(1).is_none());
    }
}

fn a_batch_that_waits_for_its_stream_holds_up_no_other(side: &Side) {
    const HALF: usize = 30_000;
    let (gpu, blocks) = (Kernels::load(&side.context), Blocks::new(2, HALF));
    let mut cache = side.worker.register(side.context.alloc::<u8>(2 * HALF).unwrap(), Rights::WRITE).unwrap();
    let local = BlockTable::layers([cache.as_slice()], blocks).unwrap();
    let remote = BlockTable::layers([side.swap_keys(cache.key())], blocks).unwrap();
    let batch =
        |block: u32| Batch::new(&local, &[block], &remote, &[block]).unwrap().notify(1, &[block as u8]);
    if side.first {
        side.peer.put_batch(&Batch::all(&local, &remote).unwrap()).wait().unwrap();
        gpu.fill(&mut cache.view_mut().slice_mut(..HALF), 5, Duration::from_millis(1000));
        let late = side.peer.put_batch(&batch(0).after(&gpu.stream));
        side.peer.put_batch(&batch(1)).wait().and(late.wait()).unwrap();
    } else {
        assert_eq!([(); 2].map(|()| side.peer.recv_bytes(1).wait().unwrap().0), [[1], [0]]);
        assert_same(
            &gpu.stream.clone_dtoh(&cache.view()).unwrap()[..HALF],
            &kernel_pattern(HALF, 5),
            "the late block",
        );
    }
    side.barrier();
}

fn a_get_notifies_after_its_data_and_never_after_a_failure(side: &Side) {
    for (kind, len) in Kind::FEW.into_iter().flat_map(|kind| [(kind, 9), (kind, 2_000_000)]) {
        let (ours, theirs) = side.seeds(0);
        let region = side.worker.register(side.holding(kind, &pattern(len, ours)), Rights::READ).unwrap();
        let key = side.swap_keys(region.key());
        let get = side.peer.get_notify(side.zeros(Kind::CUDA, len), &key, 0, 1, b"read");
        // The owner reuses its memory as soon as it is told.
        assert_eq!(side.peer.recv_bytes(1).wait().unwrap().0, b"read");
        drop(region.deregister().wait().unwrap());
        assert_same(&get.wait().unwrap().bytes(), &pattern(len, theirs), (kind, len));
        side.barrier();
        let refused =
            side.peer.get_notify(side.zeros(Kind::CUDA, len), &key, 0, 1, b"never").wait().err().unwrap();
        assert_error!(refused.error(), Error::Refused(Refusal::UnknownKey));
        side.barrier();
        assert!(side.peer.probe(1).is_none());
    }
}
