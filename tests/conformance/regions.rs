//! Regions that many requests share in slices.

use std::time::Duration;

use gpulane::cudarc::driver::DevicePtr;
use gpulane::{After, Error, Metadata, RawBuffer, Rights, wait_all};
use gpulane_testkit::Test;

use crate::named;
use crate::support::{Kernels, Kind, Side, Way, assert_same, eventually, kernel_pattern, on_ways, pattern};

pub fn tests() -> Vec<Test> {
    on_ways(
        &Way::all(),
        "regions",
        named![
            threads_share_a_region_with_every_operation,
            a_slice_follows_only_the_stream_that_it_names,
            deregistering_cancels_waiting_receives_and_waits_for_the_rest,
            a_dropped_receive_keeps_its_message_although_the_slice_is_reused,
            another_librarys_memory_is_found_by_address,
        ],
    )
}

const PATIENCE: Duration = Duration::from_secs(60);

fn threads_share_a_region_with_every_operation(side: &Side) {
    const THREADS: usize = 3;
    for (kind, len) in [Kind::Host, Kind::Pinned, Kind::Slice, Kind::CUDA]
        .into_iter()
        .flat_map(|kind| [(kind, 50), (kind, 70_001)])
    {
        // Each thread has a source, and room for a message, a get, the peer's put and an active message.
        let ((ours, theirs), share) = (side.seeds(0), 5 * len);
        let whole = |first: &[u8], rest: &[u8]| [first, &rest.repeat(4)].concat().repeat(THREADS);
        let region = side
            .worker
            .register(side.holding(kind, &whole(&pattern(len, ours), &vec![0; len])), Rights::READ_WRITE)
            .unwrap();
        let (key, all) = (side.swap_keys(region.key()), region.as_slice());
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                let (all, peer, tag) = (&all, &side.peer, thread as u64);
                scope.spawn(move || {
                    let part =
                        |nth: usize| all.slice(thread * share + nth * len..).unwrap().slice(..len).unwrap();
                    let receive = peer.recv(tag, part(1));
                    let others = [
                        peer.send(tag, part(0)),
                        peer.get(part(2), &key, thread * share),
                        peer.put(part(0), &key, thread * share + 3 * len),
                        peer.send_am(tag, &[], part(0)),
                    ];
                    peer.recv_am(tag).wait().unwrap().receive(part(4)).wait().and(receive.wait()).unwrap();
                    wait_all(others, PATIENCE).into_iter().for_each(|result| drop(result.unwrap()));
                });
            }
        });
        side.barrier();
        let bytes = region.deregister().wait().unwrap().bytes();
        assert_same(&bytes, &whole(&pattern(len, ours), &pattern(len, theirs)), (kind, len));
    }
}

fn a_slice_follows_only_the_stream_that_it_names(side: &Side) {
    const LEN: usize = 100_000;
    let (gpu, (ours, theirs)) = (Kernels::load(&side.context), side.seeds(0));
    let source = side.worker.register(side.holding(Kind::CUDA, &pattern(LEN, ours)), Rights::READ).unwrap();
    let mut cache = side.worker.register(side.context.alloc::<u8>(3 * LEN).unwrap(), Rights::NONE).unwrap();
    let key = side.swap_keys(source.key());
    let [first, second, third] = [0, 1, 2].map(|nth| cache.slice(nth * LEN..(nth + 1) * LEN).unwrap());
    // Mapping memory for the first time may wait for kernels.
    side.peer.get(third.clone(), &key, 0).wait().unwrap();
    side.barrier();

    if side.first {
        gpu.fill(&mut cache.view_mut().slice_mut(..LEN), 7, Duration::from_millis(1500));
        let (send, kernel) =
            (side.peer.send(1, After::new(&gpu.stream, first)), gpu.stream.record_event(None).unwrap());
        side.peer.get(second, &key, 0).wait().unwrap();
        assert!(!kernel.is_complete(), "the get has waited for a kernel on other bytes");
        send.wait().unwrap();
        let bytes = gpu.stream.clone_dtoh(&cache.view()).unwrap();
        assert_same(&bytes[LEN..], &pattern(LEN, theirs).repeat(2), "the gets");
    } else {
        assert_same(&side.peer.recv_bytes(1).wait().unwrap().0, &kernel_pattern(LEN, 7), "the send");
    }
    side.barrier();
}

fn deregistering_cancels_waiting_receives_and_waits_for_the_rest(side: &Side) {
    const LEN: usize = 100_000;
    for kind in Kind::FEW {
        let ((ours, theirs), other) = (side.seeds(0), side.context.worker().unwrap());
        let region = side.worker.register(side.holding(kind, &pattern(2 * LEN, ours)), Rights::NONE).unwrap();
        let (source, sink) = (region.slice(..LEN).unwrap(), region.slice(LEN..).unwrap());
        assert_eq!(
            region.slice(1..=2 * LEN).unwrap_err().to_string(),
            "the bytes 1..200001 are not among the 200000 there are"
        );
        let (send, waiting, elsewhere) =
            (side.peer.send(1, source.clone()), side.peer.recv(2, sink.clone()), other.recv(2, sink.clone()));
        // One that has ended holds nothing up, although nobody has looked at it.
        let ended = side.peer.recv(3, sink.slice(..1).unwrap());
        side.peer.send(3, vec![0u8]).wait().unwrap();
        side.barrier();

        let mut deregistering = region.deregister();
        assert_error!(waiting.wait().unwrap_err().error(), Error::Cancelled);
        match elsewhere.wait().unwrap_err().error() {
            Error::Cancelled => assert!(!kind.is_host()),
            error => assert_eq!(
                error.to_string(),
                "only the worker that registered a host region can use its slices"
            ),
        }
        let stale = side.peer.send(4, source).wait().unwrap_err();
        assert_eq!(stale.to_string(), "the slice's region has been deregistered");
        assert!(!deregistering.test_for(Duration::from_millis(20)), "the send still reads it");
        side.barrier();
        assert_same(&side.peer.recv_bytes(1).wait().unwrap().0, &pattern(LEN, theirs), kind);
        assert_eq!(deregistering.wait_timeout(PATIENCE).unwrap().bytes()[LEN], 0);
        send.wait().and(ended.wait()).unwrap();
    }
}

fn a_dropped_receive_keeps_its_message_although_the_slice_is_reused(side: &Side) {
    for (kind, len) in Kind::FEW.into_iter().flat_map(|kind| [(kind, 9), (kind, 100_000)]) {
        let (ours, theirs) = side.seeds(0);
        let region = side.worker.register(side.zeros(kind, len), Rights::NONE).unwrap();
        let receive = side.peer.recv(1, region.as_slice());
        side.peer.send(1, pattern(len, ours)).wait().unwrap();
        side.barrier();
        drop(receive);
        // Once the region is back, nothing of gpulane's reads it any more.
        drop(region.deregister().wait().unwrap());
        eventually("the message is back", || side.peer.probe(1).is_some());
        assert_same(&side.peer.recv_bytes(1).wait().unwrap().0, &pattern(len, theirs), (kind, len));
    }
}

fn another_librarys_memory_is_found_by_address(side: &Side) {
    const LEN: usize = 50_000;
    let (stream, (ours, theirs)) = (side.context.cuda().unwrap().default_stream(), side.seeds(0));
    let tensor = stream.clone_htod(&pattern(2 * LEN, ours)).unwrap();
    let ptr = tensor.device_ptr(&stream).0;
    stream.synchronize().unwrap();
    // SAFETY: the tensor has these bytes, and keeps them.
    let raw = unsafe { RawBuffer::with_owner(ptr, 2 * LEN, tensor) }.unwrap();
    let region = side.worker.register(raw, Rights::READ).unwrap();
    let blob = Metadata::new(&side.worker).unwrap().region("tensor", &region).unwrap().to_bytes();
    let metadata = Metadata::from_bytes(&side.swap(&blob)).unwrap();
    let remote = u64::from_le_bytes(side.swap(&ptr.to_le_bytes()).try_into().unwrap());

    let ((key, offset), near) =
        (metadata.find(remote + 7, LEN - 7).unwrap(), side.worker.find_region(ptr + LEN as u64, LEN - 7));
    assert_eq!((key, offset), (metadata.key("tensor").unwrap(), 7));
    side.peer.get(near.unwrap(), &key, offset).wait().unwrap();
    assert!(
        metadata.find(remote + 1, 2 * LEN).is_none() && side.worker.find_region(ptr + 1, 2 * LEN).is_none()
    );
    side.barrier();
    let raw = region.deregister().wait().unwrap();
    assert!(side.worker.find_region(ptr, 1).is_none());
    let bytes = stream.clone_dtoh(raw.owner::<gpulane::cudarc::driver::CudaSlice<u8>>().unwrap()).unwrap();
    assert_same(&bytes[LEN..2 * LEN - 7], &pattern(LEN, theirs)[7..], "the get");
}
