//! The kernel that finds strided and picked pieces by itself.

use gpulane::{Batch, BlockTable, Blocks, Layout, Rights};
use gpulane_testkit::{Test, is_simulated, sim_control};

use crate::kernels::looped;
use crate::support::{Kind, assert_same, pattern};

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        any_two_shapes_pair_up,
        blocks_are_found_in_any_number_of_regions,
        an_empty_slice_is_on_no_device,
        a_face_takes_one_launch,
    );
    tests.push(Test::real_gpu("strides::a_face_of_4096_by_4096_has_no_limit", || face(4096)));
    tests
}

/// A layout of at least `len` bytes in pieces of `width` that do not overlap, and where each piece starts.
fn random_shape(rng: &mut fastrand::Rng, width: usize, len: usize) -> (Layout, Vec<usize>) {
    let (offset, pitch) = (rng.usize(..3) * [1, 16][rng.usize(..2)], width + [1, 4, 16][rng.usize(..3)]);
    let (pieces, axes) = (len.div_ceil(width), rng.usize(..6));
    let mut starts = Vec::from_iter(
        (0..if axes == 0 { pieces } else { rng.usize(1..20).min(pieces) }).map(|n| offset + n * pitch),
    );
    rng.shuffle(&mut starts);
    let mut layout = Layout::pieces(starts.iter().map(|&at| at..at + width)).unwrap();
    for left in (0..axes).rev() {
        let (count, pitch) = (
            if left == 0 { pieces.div_ceil(starts.len()) } else { pieces.div_ceil(starts.len()).min(2) },
            layout.extent() + 4 * rng.usize(1..5),
        );
        starts = (0..count).flat_map(|step| starts.iter().map(move |at| at + step * pitch)).collect();
        layout = layout.repeated(count, pitch).unwrap();
    }
    (layout, starts)
}

fn any_two_shapes_pair_up() {
    let (peer, mut rng) = (looped(), fastrand::Rng::with_seed(17));
    let context = peer.worker().context();
    for round in 0..if is_simulated() { 30 } else { 300 } {
        let widths = [1, 3, 4, 8, 12, 16, 31, 64, 100, 1000, 4096, 16_400, 40_000];
        let [from_width, to_width] = [(); 2].map(|()| widths[rng.usize(..widths.len())]);
        // The longest have more indices than one launch takes.
        let narrow = from_width.min(to_width);
        let pieces = if narrow < 100 && round % 3 == 0 { 30_000 } else { rng.usize(512..700) };
        let (from, sources) = random_shape(&mut rng, from_width, pieces * narrow);
        let (to, sinks) = random_shape(&mut rng, to_width, from.len());
        let kinds =
            [[Kind::CUDA; 2], [Kind::CUDA; 2], [Kind::Pinned, Kind::CUDA], [Kind::CUDA, Kind::Pinned]]
                [round % 4];

        // A first read takes some bytes, so that the copy starts within a piece.
        let (data, mut expected, skip) =
            (pattern(from.extent(), 1), vec![0; to.extent()], rng.usize(..3) * 7);
        let packed = sources.iter().map(|&at| &data[at..at + from_width]).collect::<Vec<_>>().concat();
        for (bytes, at) in packed[skip..].chunks(to_width).zip(sinks) {
            expected[at..][..bytes.len()].copy_from_slice(bytes);
        }
        let write = peer.write(from.over(kinds[0].holding(context, &data)));
        assert_eq!(peer.read_exact(vec![0u8; skip]).wait().unwrap(), packed[..skip]);
        let (sink, len) = peer.read(to.over(kinds[1].zeros(context, to.extent()))).wait().unwrap();
        assert_eq!(len, write.wait().map(|_| packed.len() - skip).unwrap());
        assert_same(&sink.into_inner().bytes(), &expected, (round, from_width, to_width));
    }
}

/// The addresses of many regions no longer fit in the kernel's parameters, and many indices not in one launch.
fn blocks_are_found_in_any_number_of_regions() {
    const BLOCK: usize = 8;
    let (peer, mut rng) = (looped(), fastrand::Rng::with_seed(3));
    let worker = peer.worker();
    let context = worker.context();
    for (regions, each) in [(2, if is_simulated() { 300 } else { 200_000 }), (128, 8), (129, 400)] {
        let data = pattern(regions * each * BLOCK, 1);
        let register =
            |bytes: &[u8]| worker.register(Kind::CUDA.holding(context, bytes), Rights::READ).unwrap();
        let theirs = Vec::from_iter(data.chunks(each * BLOCK).map(register));
        let ours = Vec::from_iter((0..regions).map(|_| register(&vec![0; each * BLOCK])));
        let local =
            BlockTable::flat(ours.iter().map(|region| region.as_slice()), Blocks::new(each, BLOCK)).unwrap();
        let remote =
            BlockTable::flat(theirs.iter().map(|region| region.key()), Blocks::new(each, BLOCK)).unwrap();
        let [to, from] = [(); 2].map(|()| {
            let mut indices = Vec::from_iter(0..local.len() as u32);
            rng.shuffle(&mut indices);
            indices
        });
        peer.get_batch(&Batch::new(&local, &to, &remote, &from).unwrap()).wait().unwrap();
        let mut expected = vec![0; data.len()];
        for (to, from) in to.into_iter().zip(from) {
            expected[to as usize * BLOCK..][..BLOCK].copy_from_slice(&data[from as usize * BLOCK..][..BLOCK]);
        }
        let found =
            Vec::from_iter(ours.into_iter().flat_map(|region| region.deregister().wait().unwrap().bytes()));
        assert_same(&found, &expected, regions);
    }
}

fn an_empty_slice_is_on_no_device() {
    let (peer, data) = (looped(), pattern(1000, 1));
    let worker = peer.worker();
    let gpu = worker.register(Kind::CUDA.holding(worker.context(), &data), Rights::READ).unwrap();
    let host = worker.register(vec![0u8; 1000], Rights::NONE).unwrap();
    let local = BlockTable::list([(gpu.slice(..0).unwrap(), 0..0), (host.as_slice(), 0..1000)]).unwrap();
    let remote = BlockTable::flat([gpu.key()], Blocks::new(1, 1000)).unwrap();
    peer.get_batch(&Batch::new(&local, &[1], &remote, &[0]).unwrap()).wait().unwrap();
    assert_same(&host.deregister().wait().unwrap(), &data, "host");
}

/// Sends one face of a block of 4-byte cells to the opposite one.
fn face(side: usize) {
    let (peer, cells) = (looped(), 3 * side * (side + 1));
    let face =
        |x: usize| Layout::strided(4 * x, 4, side, 12).unwrap().repeated(side, 12 * (side + 1)).unwrap();
    let (context, data) = (peer.worker().context(), pattern(4 * cells, 1));
    let mut expected = vec![0; 4 * cells];
    for row in (0..side * (side + 1)).filter(|row| row % (side + 1) != side) {
        expected[12 * row + 8..][..4].copy_from_slice(&data[12 * row..][..4]);
    }
    let send = peer.send(1, face(0).over(Kind::CUDA.holding(context, &data)));
    let (sink, _) = peer.recv(1, face(2).over(Kind::CUDA.zeros(context, 4 * cells))).wait().unwrap();
    send.wait().unwrap();
    assert_same(&sink.into_inner().bytes(), &expected, side);
}

fn a_face_takes_one_launch() {
    face(256);
    if is_simulated() {
        let calls = || ["cuLaunchKernel", "cuMemcpyAsync"].map(sim_control::call_count);
        let [launches, copies] = calls();
        face(256);
        assert_eq!(calls(), [launches + 1, copies]);
    }
}
