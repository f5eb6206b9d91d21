//! Stream groups on one buffer in place, on memory that is not cudarc's, and with notifications.
//!
//! As in `order`, each case sets up before a barrier and cleans up after one.

use std::time::Duration;

use gpulane::{
    Batch, BlockTable, Blocks, Error, Layout, PinnedBuffer, RawBuffer, Refusal, Rights, StreamGroup,
};
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Kernels, Kind, Side, Way, assert_same, kernel_pattern, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(
        &Way::all(),
        "groups",
        named![
            pieces_of_one_buffer_are_swapped_in_place,
            pinned_raw_and_region_memory_follow_the_stream,
            a_group_notifies_after_its_data_and_never_after_a_failure,
            what_a_first_group_receives_is_copied_to_the_host_at_once,
        ],
    )
}

const DELAY: Duration = Duration::from_millis(20);

/// The copy blocks the driver calls with which a first transfer makes its streams and bounce buffers.
fn what_a_first_group_receives_is_copied_to_the_host_at_once(side: &Side) {
    let (gpu, (ours, theirs)) = (Kernels::load(&side.context), side.seeds(0));
    for (len, kind) in [(100, Kind::CUDA), (5 << 20, Kind::CUDA), (300_000, Kind::Slice)] {
        let (mut out, mut into) = (side.zeros(kind, len), side.zeros(kind, len));
        side.barrier();
        gpu.fill(&mut out.on_gpu_mut(), ours, DELAY);
        let (source, mut sink) = (out.on_gpu(), into.on_gpu_mut());
        let group = StreamGroup::new(&gpu.stream).send(&side.peer, 1, &source).recv(&side.peer, 1, &mut sink);
        let committed = group.commit().unwrap();
        // Between threads, the other side's commit could itself be blocked.
        side.barrier();
        let bytes = gpu.stream.clone_dtoh(&sink).unwrap();
        committed.wait().unwrap();
        assert_same(&bytes, &kernel_pattern(len, theirs), kind);
        side.barrier();
    }
}

fn pieces_of_one_buffer_are_swapped_in_place(side: &Side) {
    const ROWS: usize = 900;
    let (gpu, (ours, theirs)) = (Kernels::load(&side.context), side.seeds(0));
    let column = |at: usize| Layout::strided(at, 4, 30, 16).unwrap().repeated(ROWS / 30, 480).unwrap();
    for kind in Kind::GPU {
        let mut grid = side.zeros(kind, 16 * ROWS);
        side.barrier();
        gpu.fill(&mut grid.on_gpu_mut(), ours, DELAY);
        let mut view = grid.on_gpu_mut();
        let group = StreamGroup::new(&gpu.stream).in_place(&mut view);
        let group = group.send_pieces(&side.peer, 1, &column(4)).recv_pieces(&side.peer, 1, &column(12));
        let group = group.send_pieces(&side.peer, 2, &column(8)).recv_pieces(&side.peer, 2, &column(0));
        let messages = group.commit().unwrap().wait().unwrap();
        let is_zero_copy =
            messages.iter().all(|message| message.protocol() == gpulane::topology::Protocol::ZeroCopy);
        assert!(is_zero_copy || !side.way.maps || kind != Kind::CUDA, "{messages:?}");

        let (mut expected, source) = (kernel_pattern(16 * ROWS, ours), kernel_pattern(16 * ROWS, theirs));
        for (row, theirs) in expected.chunks_mut(16).zip(source.chunks(16)) {
            row[..4].copy_from_slice(&theirs[8..12]);
            row[12..].copy_from_slice(&theirs[4..8]);
        }
        side.barrier();
        assert_same(&grid.bytes(), &expected, kind);
    }
    let forgotten = StreamGroup::new(&gpu.stream).send_pieces(&side.peer, 1, &column(0)).commit();
    assert_eq!(forgotten.unwrap_err().to_string(), "call `in_place` before adding its pieces");
}

fn pinned_raw_and_region_memory_follow_the_stream(side: &Side) {
    const LEN: usize = 100_001;
    let (mut gpu, (ours, theirs)) = (Kernels::load(&side.context), side.seeds(0));
    let mut region = side.worker.register(side.context.alloc::<u8>(3 * LEN).unwrap(), Rights::NONE).unwrap();
    let exposed =
        side.worker.register(side.holding(Kind::CUDA, &kernel_pattern(LEN, ours)), Rights::READ).unwrap();
    let (key, pinned) = (side.swap_keys(exposed.key()), side.context.alloc_pinned::<u8>(LEN).unwrap());
    let [first, second, third] = [0, 1, 2].map(|nth| region.slice(nth * LEN..(nth + 1) * LEN).unwrap());
    // SAFETY: the region outlives the group, which alone uses these bytes.
    let raw = unsafe { RawBuffer::new(second.ptr(), LEN) }.unwrap();
    side.barrier();

    gpu.fill(&mut region.view_mut().slice_mut(..LEN), ours, DELAY);
    let group =
        StreamGroup::new(&gpu.stream).recv_buffer(&side.peer, 1, pinned).recv_buffer(&side.peer, 2, raw);
    let group = group.send_buffer(&side.peer, 1, first.clone()).send_buffer(&side.peer, 2, first);
    let group = group.send_buffer(&side.peer, 3, pattern(9, ours)).recv_buffer(&side.peer, 3, vec![0u8; 9]);
    let mut committed = group.get_buffer(&side.peer, third, &key, 0).commit().unwrap();
    [1, 2].into_iter().for_each(|nth| gpu.check(&region.view().slice(nth * LEN..(nth + 1) * LEN), theirs));

    let pinned = committed.take_buffer::<PinnedBuffer<u8>>().unwrap();
    assert_same(&pinned, &kernel_pattern(LEN, theirs), "pinned");
    let vectors = [(); 3].map(|()| committed.take_buffer::<Vec<u8>>());
    assert_eq!(vectors, [Some(pattern(9, ours)), Some(pattern(9, theirs)), None]);
    assert_eq!((committed.wait().unwrap().len(), gpu.mismatches()), (3, 0));
    side.barrier();
}

fn a_group_notifies_after_its_data_and_never_after_a_failure(side: &Side) {
    const LEN: usize = 100_000;
    let (gpu, (ours, theirs)) = (Kernels::load(&side.context), side.seeds(0));
    let mut source = side.worker.register(side.context.alloc::<u8>(LEN).unwrap(), Rights::READ).unwrap();
    let sink = side.worker.register(side.context.alloc::<u8>(LEN).unwrap(), Rights::WRITE).unwrap();
    let (source_key, key, blocks) =
        (side.swap_keys(source.key()), side.swap_keys(sink.key()), Blocks::new(4, LEN / 4));
    let tables =
        (BlockTable::flat([source.as_slice()], blocks).unwrap(), BlockTable::flat([key], blocks).unwrap());
    let batch = Batch::all(&tables.0, &tables.1).unwrap();
    let group = || StreamGroup::new(&gpu.stream);
    side.barrier();

    // With no transfer, it tells that the stream's work is done.
    gpu.fill(&mut source.view_mut(), ours + 2, DELAY);
    let committed = group().notify(&side.peer, 1, b"written").commit().unwrap();
    assert_eq!(side.peer.recv_bytes(1).wait().unwrap().0, b"written");
    let got = side.peer.get(vec![0u8; LEN], &source_key, 0).wait().unwrap();
    assert_same(&got, &kernel_pattern(LEN, theirs + 2), "after the kernel");
    committed.wait().unwrap();
    side.barrier();

    // So it does if the transfers are empty.
    gpu.fill(&mut source.view_mut(), ours + 4, DELAY);
    let empty = group().send_buffer(&side.peer, 5, ()).recv_buffer(&side.peer, 5, ());
    let committed = empty.notify(&side.peer, 1, b"again").commit().unwrap();
    assert_eq!(side.peer.recv_bytes(1).wait().unwrap().0, b"again");
    let got = side.peer.get(vec![0u8; LEN], &source_key, 0).wait().unwrap();
    assert_same(&got, &kernel_pattern(LEN, theirs + 4), "after empty transfers");
    committed.wait().unwrap();
    side.barrier();

    gpu.fill(&mut source.view_mut(), ours, DELAY);
    let committed = group().put_batch(&side.peer, &batch).notify(&side.peer, 2, b"landed").commit().unwrap();
    assert_eq!(side.peer.recv_bytes(2).wait().unwrap().0, b"landed");
    let sink = sink.deregister().wait().unwrap();
    committed.wait().unwrap();
    side.barrier();
    assert_same(&gpu.stream.clone_dtoh(&sink).unwrap(), &kernel_pattern(LEN, theirs), "after the batch");

    let refused = group().put_buffer(&side.peer, source.as_slice(), &key, 0).notify(&side.peer, 3, b"never");
    assert_error!(refused.commit().unwrap().wait().unwrap_err(), Error::Refused(Refusal::UnknownKey));
    let late = group().recv_buffer(&side.peer, 4, source.as_slice()).notify(&side.peer, 3, b"never");
    assert_error!(late.timeout(DELAY).commit().unwrap().wait().unwrap_err(), Error::Timeout);
    assert_error!(group().notify(&side.peer, 3, &[0; 5000]).commit().unwrap_err(), Error::Limit { .. });
    let bad_last = group().send_buffer(&side.peer, 3, vec![1u8]).get_batch(&side.peer, &batch);
    assert_error!(bad_last.commit().unwrap_err(), Error::Batch { .. });
    side.barrier();
    assert!(side.peer.probe(3).is_none());
}
