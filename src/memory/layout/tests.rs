use proptest::prelude::*;

use super::*;

/// A layout, and the offset of each of its bytes.
type Case = (Layout, Vec<u64>);

fn offsets(layout: &Layout) -> Vec<u64> {
    let (cursor, line) = (Cursor::new(0, Some(layout.clone()), None, 0), Cursor::new(0, None, None, 0));
    pair_up(cursor, line, layout.len()).flat_map(|piece| piece.src..piece.src + piece.len).collect()
}

fn encoded(layout: &Layout) -> Vec<u8> {
    let mut bytes = Vec::new();
    layout.encode(&mut bytes);
    bytes
}

fn any_case() -> impl Strategy<Value = Case> {
    let pieces = prop::collection::vec((0..100usize, 1..9usize), 1..6);
    let axes = prop::collection::vec((1..4usize, 0..12usize), 0..6);
    (pieces, any::<bool>(), axes).prop_map(|(pieces, is_even, axes)| {
        let ranges = pieces.iter().map(|&(at, len)| at..at + if is_even { pieces[0].1 } else { len });
        let first = (Layout::pieces(ranges.clone()).unwrap(), ranges.flatten().map(|at| at as u64).collect());
        axes.into_iter().fold(first, |(layout, bytes): Case, (count, pitch)| {
            let shifted = (0..count).flat_map(|step| bytes.iter().map(move |at| at + (step * pitch) as u64));
            (layout.repeated(count, pitch).unwrap(), shifted.collect())
        })
    })
}

proptest! {
    #[test]
    fn pairs_follow_both_layouts_from_any_position((a, from) in any_case(), (b, to) in any_case(), i in 0..500usize, j in 0..500usize) {
        let (i, j) = (i % a.len(), j % b.len());
        let len = (a.len() - i).min(b.len() - j);
        let pieces = pair_up(Cursor::new(0, Some(a.clone()), None, i), Cursor::new(0, Some(b), None, j), len);
        let got: Vec<_> = pieces.flat_map(|p| (0..p.len).map(move |k| (p.src + k, p.dst + k))).collect();
        prop_assert_eq!(a.extent() as u64, from.iter().max().unwrap() + 1);
        prop_assert_eq!(got, from.into_iter().skip(i).zip(to.into_iter().skip(j)).collect::<Vec<_>>());
    }

    #[test]
    fn a_peer_reads_the_same_layout((layout, expected) in any_case()) {
        prop_assert_eq!(offsets(&Layout::decode(&encoded(&layout)).unwrap()), expected);
    }

    #[test]
    fn whatever_passes_the_checks_stays_within_its_parts(
        head in prop::array::uniform5((0..3u64, 0..5u64)),
        axes in prop::collection::vec((2..4u64, 0..2u64, 0..5u64), 0..3),
        indices in prop::collection::vec(0..6u32, 0..5),
        lens in prop::collection::vec(0..60usize, 1..8),
    ) {
        let place = |part: u64, at: u64| part * PART as u64 + at;
        let [offset, (_, width), (_, columns), stride, pitch] = head;
        let mut words = vec![place(offset.0, offset.1), width, columns, place(stride.0 / 2, stride.1)];
        words.extend([place(pitch.0, pitch.1), axes.len() as u64]);
        words.extend(axes.iter().flat_map(|&(count, part, at)| [count, place(part, at)]));
        let layout = Layout::decode(&[bytemuck::cast_slice(&words), bytemuck::cast_slice::<_, u8>(&indices)].concat());
        if let Some(layout) = layout.filter(|layout| !layout.is_empty() && layout.check_parts(&lens).is_ok()) {
            for (part, at) in offsets(&layout).into_iter().map(parts::split) {
                prop_assert!(at < lens[part] as u64);
            }
        }
    }
}

#[test]
fn the_encoding_of_version_2_is_unchanged() {
    let words = |words: &[u64]| bytemuck::cast_slice::<_, u8>(words).to_vec();
    let picked = Layout::pieces([24..27, 8..11]).unwrap().repeated(5, 100).unwrap();
    assert_eq!(encoded(&picked), words(&[8, 3, 0, 16, 0, 1, 5, 100, 1]));
    assert_eq!(encoded(&Layout::pieces([4..6, 0..1]).unwrap()), words(&[0, 0, 0, 0, 0, 0, 4, 2, 0, 1]));
}

#[test]
fn a_face_of_any_size_stays_a_few_numbers() {
    let face = Layout::strided(4, 4, 4096, 16392).unwrap().repeated(4096, 4098 * 16392).unwrap();
    assert_eq!((face.len(), encoded(&face).len()), (4 << 24, 80));
}

#[test]
fn overflowing_backward_and_endless_lists_are_refused() {
    assert!(Layout::strided(0, 8, usize::MAX, 16).is_err());
    assert!(Layout::strided(0, 8, usize::MAX, 8).is_err());
    assert!(Layout::pieces([0..usize::MAX, 1..usize::MAX]).is_err());
    assert!(Layout::range(Range { start: 5, end: 2 }).is_err());
    assert!(matches!(Layout::pieces(std::iter::repeat(0..1)), Err(Error::Limit { .. })));
}
