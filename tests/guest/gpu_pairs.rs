//! Transfers between two GPUs, whose contexts and peer access are the program's to manage.

use gpulane::cudarc::driver::CudaContext;
use gpulane::topology::Protocol;
use gpulane::{Context, Endpoint, Layout, Rights, StreamGroup};
use gpulane_testkit::{Test, sim_control};

use crate::support::{Kind, Side, Way, assert_same, pattern, raw};
use crate::{LEN, swap};

const INVALID_VALUE: u32 = 1;

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(simulated "hgx-h100":
        a_group_copies_every_kind_between_gpus,
        the_programs_own_contexts_keep_their_peer_access,
        the_program_may_disable_peer_access,
        first_contact_is_made_before_a_stream_waits,
    );
    let engines = Test::simulated(
        "gpu_pairs::so_do_the_copy_engines",
        "hgx-h100",
        a_group_copies_every_kind_between_gpus,
    );
    let asked =
        Test::simulated("gpu_pairs::peer_access_is_enabled_on_request", "hgx-h100", enabled_on_request);
    tests.extend([
        engines.env("GPULANE_COPY_ENGINES_ONLY", "1"),
        asked.env("GPULANE_ENABLE_PEER_ACCESS", "1"),
        Way::PCIE.test("gpu_pairs::lost_writes_into_pools_are_found", pool_writes_are_lost),
        Way::PCIE.test("gpu_pairs::a_refused_legacy_handle_leaves_other_kinds_zero_copy", legacy_is_refused),
    ]);
    tests
}

/// An endpoint of each context, to the other.
fn connected(contexts: &[Context; 2]) -> [Endpoint; 2] {
    let workers = contexts.each_ref().map(|context| context.worker().unwrap());
    [0, 1].map(|side| workers[side].connect(&workers[1 - side].address().unwrap()).unwrap())
}

fn ours() -> [Context; 2] {
    [0, 1].map(|gpu| Context::open(gpu).unwrap())
}

fn the_programs() -> [Context; 2] {
    [0, 1].map(|gpu| Context::from_cuda(&CudaContext::new(gpu).unwrap()).unwrap())
}

/// Sends every kind into every kind: in one group, into a group, and without one.
fn exchange_all(contexts: &[Context; 2], [near, far]: &[Endpoint; 2]) {
    let (stream, data) = (contexts[1].cuda().unwrap().default_stream(), pattern(LEN, 1));
    for (from, to) in Kind::GPU.into_iter().flat_map(|from| Kind::GPU.map(|to| (from, to))) {
        let (source, mut sinks) =
            (from.holding(&contexts[0], &data), [(); 3].map(|()| to.zeros(&contexts[1], LEN)));
        source.bytes();
        let (view, mut into) = (source.on_gpu(), sinks[0].on_gpu_mut());
        StreamGroup::new(&stream)
            .send(near, 1, &view)
            .recv(far, 1, &mut into)
            .commit()
            .unwrap()
            .wait()
            .unwrap();
        let (sending, mut into) = (near.send(1, source), sinks[1].on_gpu_mut());
        StreamGroup::new(&stream).recv(far, 1, &mut into).commit().unwrap().wait().unwrap();
        let (sending, [first, second, third]) = (near.send(1, sending.wait().unwrap()), sinks);
        let third = far.recv(1, third).wait().unwrap().0;
        sending.wait().unwrap();
        [first, second, third].iter().for_each(|sink| assert_same(&sink.bytes(), &data, (from, to)));
    }
    assert_eq!((far.counters().staged_bytes, far.fallback()), (0, None));
}

fn a_group_copies_every_kind_between_gpus() {
    let contexts = ours();
    exchange_all(&contexts, &connected(&contexts));
}

/// Puts pieces into a region of the other GPU, which is the kernel's work, and gives the bytes that went zero copy.
fn put_pieces(contexts: &[Context; 2], [near, far]: &[Endpoint; 2]) -> u64 {
    let (layout, before) = (Layout::strided(0, 100, 10, 200).unwrap(), near.counters().zero_copy_bytes);
    let region = far.worker().register(Kind::CUDA.zeros(&contexts[1], 2000), Rights::WRITE).unwrap();
    near.put(Kind::CUDA.holding(&contexts[0], &[7; 1000]), &region.key(), &layout).wait().unwrap();
    assert_same(
        &region.deregister().wait().unwrap().bytes(),
        &[[7; 100], [0; 100]].concat().repeat(10),
        "the pieces",
    );
    near.counters().zero_copy_bytes - before
}

fn the_programs_own_contexts_keep_their_peer_access() {
    let contexts = the_programs();
    let endpoints = connected(&contexts);
    exchange_all(&contexts, &endpoints);
    assert_eq!(put_pieces(&contexts, &endpoints), 0);
    assert_eq!(sim_control::call_count("cuCtxEnablePeerAccess"), 0);
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let (peer, _) = (raw::enter(theirs), raw::enter(ours));
        ok!(cuCtxEnablePeerAccess(peer, 0));
    }
    assert_eq!(put_pieces(&contexts, &endpoints), 1000);
}

fn enabled_on_request() {
    let contexts = the_programs();
    assert_eq!(put_pieces(&contexts, &connected(&contexts)), 1000);
}

fn the_program_may_disable_peer_access() {
    let contexts = ours();
    let endpoints = connected(&contexts);
    assert_eq!(put_pieces(&contexts, &endpoints), 1000);
    let (peer, _) = (raw::enter(1), raw::enter(0));
    ok!(cuCtxDisablePeerAccess(peer));
    put_pieces(&contexts, &endpoints);
    // What the program has turned off stays off.
    raw::enter(0);
    ok!(cuCtxEnablePeerAccess(peer, 0));
}

fn first_contact_is_made_before_a_stream_waits() {
    let contexts = ours();
    let ([near, far], stream) = (connected(&contexts), contexts[1].cuda().unwrap().new_stream().unwrap());
    let (source, mut sink) =
        (Kind::CUDA.holding(&contexts[0], &pattern(LEN, 1)), contexts[1].alloc::<u8>(LEN).unwrap());
    let group = StreamGroup::new(&stream).recv(&far, 1, &mut sink).commit().unwrap();
    let calls = || ["cuCtxEnablePeerAccess", "cuStreamSynchronize"].map(sim_control::call_count);
    let before = calls();
    near.send(1, source).wait().unwrap();
    group.wait().unwrap();
    assert_eq!(calls(), before);
}

fn pool_writes_are_lost(side: &Side) {
    sim_control::lose_pool_writes();
    let region = side.worker.register(side.zeros(Kind::POOL, LEN), Rights::WRITE).unwrap();
    assert_eq!(swap(side, Kind::CUDA, Kind::Slice), Protocol::ZeroCopy);
    swap(side, Kind::Slice, Kind::POOL);
    side.peer
        .put(side.holding(Kind::CUDA, &pattern(LEN, 1)), &side.swap_keys(region.key()), 0)
        .wait()
        .unwrap();
    side.barrier();
    assert_same(&region.deregister().wait().unwrap().bytes(), &pattern(LEN, 1), "a put");
    assert_eq!(swap(side, Kind::VMM, Kind::Slice), Protocol::ZeroCopy);
}

fn legacy_is_refused(side: &Side) {
    sim_control::fail_every_call("cuIpcOpenMemHandle", INVALID_VALUE);
    assert_eq!(swap(side, Kind::CUDA, Kind::Slice), Protocol::HostStaging);
    for kind in [Kind::VMM, Kind::POOL] {
        assert_eq!(swap(side, kind, Kind::Slice), Protocol::ZeroCopy, "{kind:?}");
    }
}
