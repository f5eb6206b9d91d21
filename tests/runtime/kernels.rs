//! The copy and atomics kernels, which only a real GPU runs. They are small enough for compute-sanitizer.

use std::ops::Range;

use gpulane::{Atomic, Context, Endpoint, Layout, Rights};
use gpulane_testkit::Test;

use crate::support::{Kind, assert_same, pattern};

/// The simulated twins run them too, which keeps the tests themselves right.
pub fn tests() -> Vec<Test> {
    tests!(any_gpu: copies_are_exact_at_every_alignment, atomics_match_the_cpu)
}

pub fn looped() -> Endpoint {
    let worker = Context::open(0).unwrap().worker().unwrap();
    worker.connect(&worker.address().unwrap()).unwrap()
}

/// Copies each range of a source to its place in a destination. Both end with their last piece, so that the
/// sanitizer sees any access past it.
fn copy(peer: &Endpoint, kinds: (Kind, Kind), pieces: &[(Range<usize>, usize)]) {
    let from = Layout::pieces(pieces.iter().map(|(range, _)| range.clone())).unwrap();
    let to = Layout::pieces(pieces.iter().map(|(range, at)| *at..at + range.len())).unwrap();
    let (context, data, mut expected) =
        (peer.worker().context(), pattern(from.extent(), 1), vec![0; to.extent()]);
    pieces
        .iter()
        .for_each(|(range, at)| expected[*at..][..range.len()].copy_from_slice(&data[range.clone()]));
    let send = peer.send(1, from.over(kinds.0.holding(context, &data)));
    let (sink, _) = peer.recv(1, to.over(kinds.1.zeros(context, to.extent()))).wait().unwrap();
    send.wait().unwrap();
    assert_same(&sink.into_inner().bytes(), &expected, (kinds, pieces.len(), &pieces[0]));
}

/// Pieces of these lengths, one after the other, whose two ends go through every pair of offsets within 16 bytes.
fn skewed(lens: impl IntoIterator<Item = usize>) -> Vec<(Range<usize>, usize)> {
    let mut base = 0;
    let piece = |(n, len): (usize, usize)| {
        let (start, at) = (base + n % 16, base + n / 16 % 16);
        base += (len + 32).next_multiple_of(16);
        (start..start + len, at)
    };
    lens.into_iter().enumerate().map(piece).collect()
}

fn copies_are_exact_at_every_alignment() {
    let (peer, on_gpu) = (looped(), (Kind::CUDA, Kind::CUDA));
    // The longest piece of a launch decides how many threads share each.
    for lens in [1..6, 7..10, 15..18, 31..34, 63..66, 255..258, 1023..1026, 4095..4098] {
        copy(&peer, on_gpu, &skewed(lens.flat_map(|len| [len; 256])));
    }
    // Up to four pieces travel in the launch's parameters.
    for (count, len) in (1..=5).flat_map(|count| [1, 16, 17, 70_001].map(|len| (count, len))) {
        copy(&peer, on_gpu, &skewed(vec![len; count]));
    }
    for (start, at) in [(0, 0), (3, 3), (4, 8), (1, 2)] {
        copy(&peer, on_gpu, &[(start..start + (1 << 20) + 5, at)]);
    }
    copy(&peer, on_gpu, &skewed((0..10_000).map(|n| 1 + n % 40)));
    copy(&peer, on_gpu, &skewed([3, 2_500_001, 9, 16, 100, 7]));
    copy(&peer, on_gpu, &skewed([3, 9, 16, 100, 7, 9_000_001]));
    for kinds in [(Kind::Pinned, Kind::CUDA), (Kind::CUDA, Kind::Pinned)] {
        copy(&peer, kinds, &skewed([37; 256]));
    }
}

fn atomics_match_the_cpu() {
    let peer = looped();
    let (worker, data) = (peer.worker(), pattern(16, 1));
    let [on_gpu, on_host] = [Kind::CUDA, Kind::Host].map(|kind| {
        let region = worker.register(kind.holding(worker.context(), &data), Rights::READ_WRITE).unwrap();
        macro_rules! post_all {
            ($word:ty, $offset:expr) => {{
                let each = |n: u64| {
                    let value = n.wrapping_mul(0x9E37_79B9_7F4A_7C15) as $word;
                    let swap_if = |expected| Atomic::CompareSwap { expected, new: !value };
                    let rest = [
                        Atomic::Add(value),
                        Atomic::Or(value >> 3),
                        Atomic::Xor(value),
                        Atomic::And(!value | 5),
                    ];
                    [Atomic::Swap(value), swap_if(value ^ 1), swap_if(value)].into_iter().chain(rest)
                };
                let post = |operation| peer.atomic(&region.key(), $offset, operation);
                // One launch applies many, in the order of their arrival.
                let posted: Vec<_> = (1..40).flat_map(each).map(post).collect();
                posted.into_iter().map(|atomic| u64::from(atomic.wait().unwrap())).collect::<Vec<_>>()
            }};
        }
        let earlier = [post_all!(u64, 0), post_all!(u32, 12)];
        (earlier, region.deregister().wait().unwrap().bytes())
    });
    assert_eq!(on_gpu, on_host);
    assert_eq!(on_gpu.1[8..12], data[8..12]);
}
