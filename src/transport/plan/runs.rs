//! Cutting a copy into chunks, one for each block, and describing a chunk's pieces by a few strides.

use std::ops::Range;

use crate::cuda::Piece;
use crate::cuda::plan_abi::Run;
use crate::memory::{Span, pair_up};

/// One 16-byte load for each thread of a block.
const SHORTEST_CHUNK: usize = 4 << 10;
/// About the multiprocessors of an H100.
const MAX_CHUNKS: usize = 128;
/// A short message has at most this many chunks, of up to four loads for each thread. Both ends must agree on these two.
const SHORT_CHUNKS: usize = 16;
const LONGEST_SHORT: usize = 256 << 10;
/// Wider pieces are quicker each by itself.
const WIDEST_ROW: u64 = 4 << 10;

/// Whether the blocks that signal or wait for a message also copy it. That saves two launches.
pub fn is_short(len: usize) -> bool {
    len <= LONGEST_SHORT
}

/// The chunks of a transfer. An empty one has one.
pub fn chunks(len: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    let each = len
        .div_ceil(if is_short(len) { SHORT_CHUNKS } else { MAX_CHUNKS })
        .max(1)
        .next_multiple_of(SHORTEST_CHUNK);
    (0..len.max(1)).step_by(each).map(move |start| start..len.min(start + each))
}

/// The runs that copy these bytes of `src` to the same of `dst`. It stops once it has more than `most`.
pub fn runs(src: &Span, dst: &Span, bytes: Range<usize>, most: usize) -> Vec<Run> {
    let (mut runs, mut rows) = (Vec::<Run>::new(), None::<Run>);
    for Piece { src, dst, len } in pair_up(src.cursor(bytes.start), dst.cursor(bytes.start), bytes.len()) {
        let piece = Run { start: [src, dst], width: len, rows: 1, planes: 1, ..Run::default() };
        let fits = |run: &&mut Run| run.width == len && len <= WIDEST_ROW;
        if !rows
            .as_mut()
            .filter(fits)
            .is_some_and(|run| extend(run.start, &mut run.rows, &mut run.row_pitch, &piece))
        {
            rows.replace(piece).into_iter().for_each(|plane| add_plane(&mut runs, plane));
        }
        if runs.len() > most {
            break;
        }
    }
    rows.into_iter().for_each(|plane| add_plane(&mut runs, plane));
    runs
}

/// Whether some of the bytes of `these` may be among `those`. Each span comes with how many of its bytes count.
pub fn may_overlap(these: &[(&Span, usize)], those: &[(&Span, usize)]) -> bool {
    /// Sorting this many takes a tenth of a second.
    const MOST: usize = 1 << 21;
    let near = |ours: &[(&Span, usize)], others: &[(&Span, usize)], side: usize| {
        let near = ours.iter().filter(|(span, _)| others.iter().any(|(other, _)| span.overlaps(other)));
        let pieces = near.flat_map(|&(span, len)| pair_up(span.cursor(0), span.cursor(0), len));
        Vec::from_iter(pieces.take(MOST).map(|piece| (piece.src, piece.src + piece.len, side)))
    };
    let (mut pieces, mut ends) = ([near(these, those, 0), near(those, these, 1)].concat(), [0; 2]);
    pieces.len() >= MOST || {
        pieces.sort_unstable();
        pieces.into_iter().any(|(start, end, side)| {
            ends[side] = end.max(ends[side]);
            start < ends[1 - side]
        })
    }
}

fn add_plane(runs: &mut Vec<Run>, plane: Run) {
    let fits =
        |run: &&mut Run| (run.width, run.rows, run.row_pitch) == (plane.width, plane.rows, plane.row_pitch);
    let last = runs.last_mut().filter(|_| plane.rows > 1).filter(fits);
    if !last.is_some_and(|run| extend(run.start, &mut run.planes, &mut run.plane_pitch, &plane)) {
        runs.push(plane);
    }
}

/// Counts `next` as one more step from `start`, if that is where it lies. The second step sets the pitch.
fn extend(start: [u64; 2], count: &mut u32, pitch: &mut [u64; 2], next: &Run) -> bool {
    let distance = [0, 1].map(|side| next.start[side].wrapping_sub(start[side]));
    if *count == 1 {
        *pitch = distance;
    }
    let fits = distance == pitch.map(|pitch| pitch.wrapping_mul((*count).into()));
    *count += u32::from(fits);
    fits
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    #[test]
    fn a_face_of_a_grid_is_one_run() {
        let face = Layout::strided(4, 4, 24, 104).unwrap().repeated(24, 2704).unwrap();
        let grid = Span::host(1 << 20, 1 << 20).select(&face).unwrap();
        let [run] = runs(&grid, &Span::host(64, face.len()), 0..face.len(), 9)[..] else {
            panic!("it is several")
        };
        assert_eq!((run.start, run.width, run.rows, run.planes), ([(1 << 20) + 4, 64], 4, 24, 24));
        assert_eq!((run.row_pitch, run.plane_pitch), ([104, 4], [2704, 96]));
    }

    #[test]
    fn columns_overlap_only_where_they_share_a_byte() {
        let column = |at| Span::host(4096, 4096).select(&Layout::strided(at, 4, 10, 40).unwrap()).unwrap();
        let overlaps = |at, len| may_overlap(&[(&column(8), 40)], &[(&column(at), len)]);
        assert_eq!(
            [overlaps(4, 40), overlaps(12, 40), overlaps(11, 40), overlaps(5, 40), overlaps(5, 3)],
            [false, false, true, true, false]
        );
    }

    #[test]
    fn chunks_cover_a_transfer_once() {
        for len in [0, 1, 4096, 4097, 65536, 128 * 4096 + 1, 1 << 30] {
            let all = Vec::from_iter(chunks(len));
            assert!((1..=MAX_CHUNKS).contains(&all.len()));
            assert_eq!(
                all.iter().try_fold(0, |at, chunk| (chunk.start == at).then_some(chunk.end)),
                Some(len)
            );
        }
    }
}
