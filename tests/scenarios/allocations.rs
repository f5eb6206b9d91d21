//! Mapping the right memory: addresses that are reused, slices of one allocation, and ranges of several.

use gpulane::topology::Protocol;
use gpulane::{Context, Error, RawBuffer, Refusal, RemoteKey, Rights, StreamGroup};
use gpulane_testkit::{Channel, Peer, Test, is_simulated, sim_control};

use crate::support::raw::{self, CHUNK, MIB, NO_HANDLE, POSIX_FD};
use crate::support::{Kind, Side, Way, assert_same, eventually, pattern, swap_addresses};

pub fn tests() -> Vec<Test> {
    vec![
        Way::IPC.test("a8_a_reused_address_gives_new_bytes", a_reused_address_gives_new_bytes),
        Test::any_gpu("a8_a_restarted_exporter_gives_new_bytes", a_restarted_exporter_gives_new_bytes),
        Test::any_gpu("evicted_memory_is_mapped_again_while_still_in_use", evicted_memory_is_mapped_again),
        Test::simulated("vmm_handles_outlive_their_mappings", "h100-1", vmm_handles_outlive_their_mappings),
        Test::simulated(
            "a_late_free_spares_a_pool_import_made_since",
            "h100-1",
            a_late_free_spares_a_new_import,
        ),
        Way::IPC.test("a9_slices_of_one_allocation_keep_their_bounds", slices_keep_their_bounds),
        Way::PCIE.test("b2_puts_and_gets_both_map", puts_and_gets_both_map),
        Way::IPC.test("c2_vmm_ranges_are_copied_across_their_seams", vmm_ranges_are_copied),
        Way::PCIE.test("c2_vmm_ranges_are_copied_across_their_seams", vmm_ranges_are_copied),
    ]
}

fn borrowed(ptr: u64, len: usize) -> RawBuffer {
    // SAFETY: each test frees its memory only after the requests on it have ended.
    unsafe { RawBuffer::new(ptr, len) }.unwrap()
}

fn owned(ptr: u64, len: usize) -> RawBuffer {
    // SAFETY: as above.
    unsafe { RawBuffer::with_owner(ptr, len, ()) }.unwrap()
}

/// Swaps messages from `ptr`. They go into memory that cannot be exported, so each receiver must map the sender's.
#[track_caller]
fn pull(side: &Side, ptr: u64, len: usize, seed: u64) -> Protocol {
    raw::upload(ptr, &pattern(len, seed));
    let send = side.peer.send(1, borrowed(ptr, len));
    let (buffer, message) = side.peer.recv(1, side.zeros(Kind::Slice, len)).wait().unwrap();
    send.wait().unwrap();
    assert_same(&buffer.bytes(), &pattern(len, seed), seed);
    message.protocol()
}

fn a_reused_address_gives_new_bytes(side: &Side) {
    raw::enter(0);
    // First uses allocate too, and would take the freed address.
    pull(side, raw::allocate(MIB), MIB, 0);
    let (mut old_keys, mut addresses) = (Vec::<RemoteKey>::new(), Vec::new());
    for (len, seed) in [4 * MIB, 4 * MIB, 4 * MIB, 8 * MIB, 1000, 1000].into_iter().zip(1..) {
        let ptr = raw::allocate(len);
        addresses.push(ptr);
        assert_eq!(pull(side, ptr, len, seed), Protocol::ZeroCopy);
        let region = side.worker.register(owned(ptr, len), Rights::READ).unwrap();
        let key = side.swap_keys(region.key());
        let got = side.peer.get(side.zeros(Kind::Slice, len), &key, 0).wait().unwrap();
        assert_same(&got.bytes(), &pattern(len, seed), seed);
        for old in &old_keys {
            let failure = side.peer.get(side.zeros(Kind::Slice, 8), old, 0).wait().err().unwrap();
            assert_error!(failure.error(), Error::Refused(Refusal::UnknownKey));
        }
        old_keys.push(key);
        side.barrier();
        region.deregister().wait().unwrap();
        ok!(cuMemFree_v2(ptr));
    }
    assert_eq!(side.peer.fallback(), None);
    assert!(addresses.windows(2).any(|pair| pair[0] == pair[1]), "no address was reused: {addresses:x?}");
}

fn a_restarted_exporter_gives_new_bytes() {
    fn exporter(parent: &mut Channel) {
        let (seed, worker) = (parent.recv(), Context::open(0).unwrap().worker().unwrap());
        let region =
            worker.register(Kind::CUDA.holding(worker.context(), &pattern(MIB, seed)), Rights::READ).unwrap();
        swap_addresses(parent, &worker);
        parent.send_bytes(&region.key().to_bytes());
        parent.barrier();
    }
    let (worker, mut earlier) = (Context::open(0).unwrap().worker().unwrap(), None);
    for seed in [1u64, 2] {
        let mut other = Peer::spawn(exporter);
        other.send(&seed);
        let peer = worker.connect(&swap_addresses(&mut other, &worker)).unwrap();
        let key = RemoteKey::from_bytes(&other.recv_bytes()).unwrap();
        let get =
            |peer: &gpulane::Endpoint, key| peer.get(Kind::CUDA.zeros(worker.context(), MIB), &key, 0).wait();
        assert_same(&get(&peer, key).unwrap().bytes(), &pattern(MIB, seed), seed);
        assert_eq!(peer.counters().zero_copy_bytes, MIB as u64);
        if let Some((old_peer, old_key)) = &earlier {
            assert_error!(get(&peer, *old_key).err().unwrap().error(), Error::Refused(Refusal::UnknownKey));
            assert_error!(get(old_peer, *old_key).err().unwrap().error(), Error::PeerLost { .. });
        }
        earlier = Some((peer, key));
        other.kill();
    }
}

fn slices_keep_their_bounds(side: &Side) {
    const LEN: usize = 100_001;
    let slices = side.context.alloc::<u8>(3 * LEN).unwrap().into_chunks(LEN).unwrap();
    let regions: Vec<_> =
        slices.into_iter().map(|slice| side.worker.register(slice, Rights::READ_WRITE).unwrap()).collect();
    let keys: Vec<_> = regions.iter().map(|region| side.swap_keys(region.key())).collect();
    let (stream, mut seeds) = (side.context.cuda().unwrap().default_stream(), 0..);
    let mut use_all = |side: &Side| {
        let (seeds, before) = (keys.iter().zip(&mut seeds).collect::<Vec<_>>(), side.peer.counters());
        for &(key, seed) in &seeds {
            side.peer.put(side.holding(Kind::Slice, &pattern(LEN, seed)), key, 0).wait().unwrap();
            let outside = side.peer.put(side.zeros(Kind::Slice, 2), key, LEN - 1).wait();
            assert_error!(outside.err().unwrap().error(), Error::Refused(Refusal::OutOfBounds));
        }
        assert_eq!(side.peer.counters().zero_copy_bytes - before.zero_copy_bytes, 3 * LEN as u64);
        side.barrier();
        for (region, (_, seed)) in regions.iter().zip(seeds) {
            assert_same(&stream.clone_dtoh(&region.view()).unwrap(), &pattern(LEN, seed), seed);
        }
        side.barrier();
    };
    let second = side.reconnect();
    use_all(side);
    use_all(&second);
    if is_simulated() {
        assert_eq!(sim_control::call_count("cuIpcOpenMemHandle"), 1);
    }
    second.peer.close().wait().unwrap();
    use_all(side);
    use_all(&side.reconnect());
}

fn puts_and_gets_both_map(side: &Side) {
    let region = side.worker.register(side.zeros(Kind::CUDA, 8 * MIB), Rights::READ_WRITE).unwrap();
    let key = side.swap_keys(region.key());
    for len in [8, 8 * MIB] {
        side.peer.put(side.holding(Kind::CUDA, &pattern(len, 1)), &key, 0).wait().unwrap();
        let got = side.peer.get(side.zeros(Kind::CUDA, len), &key, 0).wait().unwrap();
        assert_same(&got.bytes(), &pattern(len, 1), len);
    }
    assert_eq!(side.peer.counters().zero_copy_bytes, 2 * (8 + 8 * MIB) as u64);
    assert!(sim_control::open_imports() > 0);
    side.barrier();
}

fn vmm_ranges_are_copied(side: &Side) {
    let device = side.context.gpu().unwrap().cuda_ordinal().unwrap() as i32;
    raw::enter(device);
    let range = raw::map(device, &[(); 3].map(|()| raw::chunk(device, POSIX_FD)));
    let (start, len) = (range + 1001, 2 * CHUNK + 77);
    let remap_middle = |handle_type| {
        let (middle, chunk) = (range + CHUNK as u64, raw::chunk(device, handle_type));
        ok!(cuMemUnmap(middle, CHUNK));
        ok!(cuMemMap(middle, CHUNK, 0, chunk, 0));
        ok!(cuMemRelease(chunk));
        ok!(cuMemSetAccess(middle, CHUNK, &raw::read_write(device), 1));
    };
    for seed in [1, 2] {
        assert_eq!(pull(side, start, len, seed), Protocol::ZeroCopy);
        assert_eq!(pull(side, range + 2 * CHUNK as u64 + 5, 300_000, seed), Protocol::ZeroCopy);

        let receive = side.peer.recv(2, owned(start, len));
        side.peer.send(2, side.holding(Kind::Slice, &pattern(len, seed + 2))).wait().unwrap();
        assert_eq!(receive.wait().unwrap().1.protocol(), Protocol::ZeroCopy);
        assert_same(&raw::download(start, len), &pattern(len, seed + 2), "a push");
        remap_middle(POSIX_FD);
    }
    assert_eq!(side.peer.fallback(), None);
    side.barrier();

    let private = raw::map(device, &[(); 3].map(|()| raw::chunk(device, NO_HANDLE)));
    assert_ne!(pull(side, private + 1001, len, 5), Protocol::ZeroCopy);
    assert!(side.peer.fallback().unwrap().contains("cannot be exported"));
    remap_middle(NO_HANDLE);
    assert_ne!(pull(side, start, len, 6), Protocol::ZeroCopy);
}

/// Registers two allocations of each kind that the parent asks for, and keeps them until it asks again.
fn lend_regions(parent: &mut Channel) {
    let worker = Context::open(0).unwrap().worker().unwrap();
    swap_addresses(parent, &worker);
    while let Some(kind) = parent.recv::<Option<usize>>() {
        let region = |seed| Kind::ALL[kind].holding(worker.context(), &pattern(MIB, seed));
        let regions = [0, 1].map(|seed| worker.register(region(seed), Rights::READ).unwrap());
        regions.iter().for_each(|region| parent.send_bytes(&region.key().to_bytes()));
        parent.barrier();
    }
}

fn borrow_regions(owner: &mut Peer, kind: Kind) -> [RemoteKey; 2] {
    owner.send(&Kind::ALL.iter().position(|&other| other == kind));
    [(); 2].map(|()| RemoteKey::from_bytes(&owner.recv_bytes()).unwrap())
}

/// Makes two allocations of the kind that the parent names, and sends them in the order that it asks for.
fn send_in_turn(parent: &mut Channel) {
    let worker = Context::builder().arena_limit(0).open(0).unwrap().worker().unwrap();
    let peer = worker.connect(&swap_addresses(parent, &worker)).unwrap();
    while let Some(kind) = parent.recv::<Option<usize>>() {
        let region = |seed| Kind::ALL[kind].holding(worker.context(), &pattern(MIB, seed));
        let regions = [0, 1].map(|seed| worker.register(region(seed), Rights::NONE).unwrap());
        while let Some(order) = parent.recv::<Option<Vec<usize>>>() {
            let sends = Vec::from_iter(order.into_iter().map(|nth| peer.send(1, regions[nth].as_slice())));
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
    }
}

fn receive_in_turn(owner: &mut Peer, worker: &gpulane::Worker, order: &[usize]) {
    let receives =
        Vec::from_iter(order.iter().map(|_| worker.recv(1, Kind::CUDA.zeros(worker.context(), MIB))));
    owner.send(&Some(order));
    for (receive, &nth) in receives.into_iter().zip(order) {
        assert_same(&receive.wait().unwrap().0.bytes(), &pattern(MIB, nth as u64), nth);
    }
}

fn evicted_memory_is_mapped_again() {
    let (mut owner, context) =
        (Peer::spawn(send_in_turn), Context::builder().import_cache(1).open(0).unwrap());
    let worker = context.worker().unwrap();
    let peer = worker.connect(&swap_addresses(&mut owner, &worker)).unwrap();
    for kind in [Kind::CUDA, Kind::POOL, Kind::VMM] {
        let before = peer.counters().mappings_evicted;
        owner.send(&Kind::ALL.iter().position(|&other| other == kind));
        receive_in_turn(&mut owner, &worker, &[0, 1].repeat(20));
        assert!(peer.counters().mappings_evicted > before, "{kind:?}");
        // Of several copies from one mapping, only the last keeps it.
        receive_in_turn(&mut owner, &worker, &[[0; 5], [1; 5]].concat().repeat(4));
        owner.send(&None::<usize>);
    }
    owner.send(&None::<usize>);
}

fn vmm_handles_outlive_their_mappings() {
    let (mut owner, context) = (Peer::spawn(lend_regions), Context::open(0).unwrap());
    let (worker, mut sink) = (context.worker().unwrap(), context.alloc::<u8>(MIB).unwrap());
    let (peer, stream) =
        (worker.connect(&swap_addresses(&mut owner, &worker)).unwrap(), sink.stream().clone());
    sink = peer.get(sink, &borrow_regions(&mut owner, Kind::VMM)[0], 0).wait().unwrap();
    // Nothing is unmapped while a stream waits.
    let looped = worker.connect(&worker.address().unwrap()).unwrap();
    let mut waiting = StreamGroup::new(&stream).recv(&looped, 1, &mut sink).commit().unwrap();
    let calls = || ["cuMemUnmap", "cuMemRelease"].map(sim_control::call_count);
    let before = calls();
    owner.barrier();
    owner.send(&None::<usize>);
    owner.join();
    eventually("the owner is gone", || peer.status().is_err());
    assert_eq!(calls(), before);
    waiting.cancel();
    eventually("the memory is unmapped and released", || calls() == before.map(|count| count + 1));
}

fn a_late_free_spares_a_new_import() {
    let (mut owner, context) =
        (Peer::spawn(send_in_turn), Context::builder().import_cache(1).open(0).unwrap());
    let (worker, stream) = (context.worker().unwrap(), context.cuda().unwrap().new_stream().unwrap());
    let _peer = worker.connect(&swap_addresses(&mut owner, &worker)).unwrap();
    let mut idle = stream.alloc_zeros::<u8>(8).unwrap();
    owner.send(&Kind::ALL.iter().position(|&other| other == Kind::POOL));
    receive_in_turn(&mut owner, &worker, &[0]);
    // Nothing is freed while a stream waits.
    let looped = worker.connect(&worker.address().unwrap()).unwrap();
    let mut waiting = StreamGroup::new(&stream).recv(&looped, 1, &mut idle).commit().unwrap();
    receive_in_turn(&mut owner, &worker, &[1]);
    receive_in_turn(&mut owner, &worker, &[0]);
    let imports = sim_control::open_imports();
    waiting.cancel();
    eventually("the evicted allocation is freed", || sim_control::open_imports() < imports);
    receive_in_turn(&mut owner, &worker, &[0]);
    owner.send(&None::<usize>);
    owner.send(&None::<usize>);
}
