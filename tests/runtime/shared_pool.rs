//! Ordinary `CudaSlice`s, with and without the line that shares their pool.

use gpulane::cudarc::driver::{DevicePtr, sys};
use gpulane::topology::Protocol;
use gpulane::{Context, Layout, Received};
use gpulane_testkit::Test;

use crate::support::raw::{self, MIB};
use crate::support::{Buffer, Kind, Side, Way, assert_same, pattern};

pub fn tests() -> Vec<Test> {
    let shared = |way: Way, name: &str, body| {
        way.test(&format!("shared_pool::{name}"), body).env("GPULANE_SHARE_POOL", "1")
    };
    let mut tests = tests!(simulated "hgx-h100": other_gpus_keep_their_access);
    tests.extend([
        Way::IPC.test("shared_pool::the_fallback_names_the_line_that_ends_it", the_line),
        Way::IPC.test("shared_pool::without_it_the_cheaper_route_is_taken", routes),
        Way::IPC.test("shared_pool::a_pool_of_the_programs_serves_one_new_slice_after_another", own_pool),
        shared(Way::IPC, "slices_that_come_and_go_are_zero_copy", churn),
        shared(Way::PCIE, "slices_that_come_and_go_are_zero_copy", churn),
        shared(Way::IPC, "a_slice_too_large_to_import_arrives", too_large).alone(),
    ]);
    tests
}

#[track_caller]
fn swap(side: &Side, len: usize, round: usize) -> (Buffer, Buffer, Received) {
    let (ours, theirs) = side.seeds(round);
    let send = side.peer.send(1, side.holding(Kind::Slice, &pattern(len, ours)));
    let (sink, message) = side.peer.recv(1, side.zeros(Kind::Slice, len)).wait().unwrap();
    assert_same(&sink.bytes(), &pattern(len, theirs), round);
    (send.wait().unwrap(), sink, message)
}

fn the_line(side: &Side) {
    assert_ne!(swap(side, MIB, 0).2.protocol(), Protocol::ZeroCopy);
    let reason = side.peer.fallback().unwrap();
    assert!(reason.contains(".share_pool(true)") && reason.contains("GPULANE_SHARE_POOL=1"), "{reason}");
    // It outlasts its context, and a second call changes nothing.
    (0..2).for_each(|_| drop(Context::builder().share_pool(true).open(0).unwrap()));
    assert_eq!(swap(side, MIB, 1).2.protocol(), Protocol::ZeroCopy);
}

fn routes(side: &Side) {
    assert_eq!(swap(side, MIB, 0).2.protocol(), Protocol::HostStaging);
    assert_eq!(swap(side, 32 * MIB, 1).2.protocol(), Protocol::DeviceBounce);
    // Many at once share the switches of process.
    let sends =
        Vec::from_iter((0..32).map(|seed| side.peer.send(2, side.holding(Kind::Slice, &pattern(MIB, seed)))));
    side.barrier();
    for seed in 0..32 {
        let (sink, message) = side.peer.recv(2, side.zeros(Kind::Slice, MIB)).wait().unwrap();
        assert_same(&sink.bytes(), &pattern(MIB, seed), seed);
        assert!(seed > 0 || message.protocol() == Protocol::DeviceBounce);
    }
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
}

/// The pool hands out the addresses of freed slices again, cut in other ways, while the peer still has them imported.
fn churn(side: &Side) {
    let (mut rng, mut kept) = (fastrand::Rng::with_seed(1), Vec::new());
    for round in 0..if gpulane_testkit::is_simulated() { 60 } else { 1500 } {
        let largest = 1 << rng.u32(8..=22);
        let (source, sink, message) = swap(side, rng.usize(1..largest), round);
        assert_eq!(message.protocol(), Protocol::ZeroCopy, "round {round}: {:?}", side.peer.fallback());
        kept.extend([source, sink]);
        kept.retain(|_| rng.u8(..3) == 0);
    }
}

/// Nothing of the pool outlives a round, so the peer imports it anew each time. The size is one that the driver copies.
fn own_pool(side: &Side) {
    raw::enter(0);
    ok!(cuDeviceSetMemPool(0, raw::exportable_pool(0)));
    let (len, rounds) = if gpulane_testkit::is_simulated() { (MIB, 10) } else { (64 * MIB, 300) };
    let stream = side.context.cuda().unwrap().default_stream();
    for round in 0..rounds {
        let mut slice = stream.alloc_zeros::<u8>(len).unwrap();
        if side.first {
            stream.memcpy_htod(&pattern(4096, round), &mut slice.slice_mut(len - 4096..)).unwrap();
            side.peer.send(1, slice).wait().unwrap();
        } else {
            let (slice, message) = side.peer.recv(1, slice).wait().unwrap();
            assert_eq!(message.protocol(), Protocol::ZeroCopy, "round {round}: {:?}", side.peer.fallback());
            assert_same(
                &stream.clone_dtoh(&slice.slice(len - 4096..)).unwrap(),
                &pattern(4096, round),
                round,
            );
        }
    }
}

fn too_large(side: &Side) {
    let (stream, (ours, theirs)) = (side.context.cuda().unwrap().default_stream(), side.seeds(0));
    // SAFETY: only bytes that were written are read.
    let [mut source, sink] = [(); 2].map(|()| unsafe { stream.alloc::<u8>(6 << 30) }.unwrap());
    stream.memcpy_htod(&pattern(MIB, ours), &mut source.slice_mut(..MIB)).unwrap();
    let part = Layout::range(0..MIB).unwrap();
    let send = side.peer.send(1, part.over(source));
    let (sink, message) = side.peer.recv(1, part.over(sink)).wait().unwrap();
    let (sink, _source) = (sink.into_inner(), send.wait().unwrap());
    assert_same(&stream.clone_dtoh(&sink.slice(..MIB)).unwrap(), &pattern(MIB, theirs), "the part");
    assert!(message.protocol() != Protocol::ZeroCopy && side.peer.fallback().unwrap().contains("5 GiB"));
    // The pool has grown past that size, which does not matter.
    assert_eq!(swap(side, MIB, 1).2.protocol(), Protocol::ZeroCopy);
}

fn other_gpus_keep_their_access() {
    raw::enter(0);
    ok!(cuMemPoolSetAccess(get!(cuDeviceGetDefaultMemPool(0)), &raw::read_write(2), 1));
    let context = Context::builder().share_pool(true).open(0).unwrap();
    let stream = context.cuda().unwrap().default_stream();
    let slice = stream.alloc_zeros::<u8>(8).unwrap();
    let pool = raw::attribute(
        slice.device_ptr(&stream).0,
        sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    );
    assert_ne!(pool as sys::CUmemoryPool, get!(cuDeviceGetDefaultMemPool(0)));
    let rights =
        [1, 2].map(|gpu| get!(cuMemPoolGetAccess(pool as sys::CUmemoryPool, &mut raw::location(gpu))) as u32);
    assert_eq!(rights, [0, 3]);
}
