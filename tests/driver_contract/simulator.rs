//! What only the simulated driver offers: described machines, exact accounting, strictness and faults.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;
use std::ptr::null_mut;
use std::thread::sleep;

use gpulane_testkit::{Channel, Launch, Peer, Test, machine, sim_control, skip};

use crate::devices::{uuid, visible};
use crate::sharing::{export_chunk, open, receive_handle, send_handle};
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(simulated "pcie-4":
        visible_devices_reorders,
        memory_outlives_a_killed_exporter_until_its_importer_closes,
        processes_that_are_all_pid_1_are_told_apart,
        killing_processes_mid_call_leaves_the_accounts_exact,
        closing_the_last_descriptor_frees_a_chunk,
        huge_allocations_are_sparse_and_the_heap_is_reused,
        a_bus_id_may_lack_its_domain_or_its_function,
        a_pool_waits_for_its_queued_frees_before_it_runs_out,
        destroying_a_pool_before_its_queued_free_aborts,
        a_copy_that_runs_after_the_free_reads_poison,
        one_byte_past_an_allocation_is_caught,
        a_free_holds_up_other_threads_launches,
        calls_are_counted_and_fail_on_request,
        a_raised_error_releases_waiting_streams,
        peer_writes_are_lost_in_every_process,
        pinned_memory_can_be_limited,
        pool_and_vmm_memory_crosses_gpus_only_by_the_peer_call,
        write_combined_memory_has_another_address_on_the_gpu,
    );
    tests.extend(tests!(simulated "no-p2p-2": gpus_without_peer_access_share_nothing));
    tests.extend(tests!(simulated "mig-a100": slices_share_a_bus_id_and_nothing_else));
    tests
}

fn directory() -> PathBuf {
    std::env::var_os(machine::DIRECTORY_VARIABLE).unwrap().into()
}

fn bytes_on_disk() -> usize {
    directory().join("heap").metadata().unwrap().blocks() as usize * 512
}

fn visible_devices_reorders() {
    ok!(cuInit(0));
    assert_eq!(visible("3,0,2"), Ok(vec![uuid(3), uuid(0), uuid(2)]));
    assert_eq!(visible(&format!("1,GPU-{},4,0", &uuid(2)[..8])), Ok(vec![uuid(1), uuid(2)]));
    assert_eq!([visible(""), visible("1,1")], [Err(100), Err(101)]);
}

fn a_bus_id_may_lack_its_domain_or_its_function() {
    ok!(cuInit(0));
    let bus = get!(cuDeviceGetAttribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 1));
    let find = |text: String| {
        let mut device = -1;
        (code!(cuDeviceGetByPCIBusId(&mut device, (text + "\0").as_ptr().cast())), device)
    };
    let forms =
        [format!("0:{bus:x}:0.0"), format!("0:{bus:x}:0"), format!("{bus:x}:0.0"), format!("{bus:x}:0")];
    assert_eq!(forms.map(find), [(0, 1), (0, 1), (0, 1), (1, -1)]);
}

fn slices_share_a_bus_id_and_nothing_else() {
    ok!(cuInit(0));
    let bus = |device| get!(cuDeviceGetAttribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
    assert_eq!((bus(0), get!(cuDeviceCanAccessPeer(0, 1))), (bus(1), 0));
    assert_ne!(uuid(0), uuid(1));
    assert_eq!(visible(&format!("MIG-{}", &uuid(1)[..8])), Ok(vec![uuid(1)]));
}

fn gpus_without_peer_access_share_nothing() {
    let (first, address) = (enter(0), allocate(MIB));
    assert_eq!(code!(cuMemSetAccess(map(0, &[chunk(0, NO_HANDLE)]), CHUNK, &read_write(1), 1)), 101);
    enter(1);
    assert_eq!(code!(cuCtxEnablePeerAccess(first, 0)), 217);
    let mut peer = Peer::spawn(|parent| {
        enter(1);
        assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0, receive_handle(parent), 1)), 217);
    });
    send_handle(&mut peer, address);
}

/// Exports 4 MiB, holds 8 MiB more, and waits to be killed.
fn exporter(parent: &mut Channel) {
    enter(0);
    let address = allocate(4 * MIB);
    set(address, 6, 4 * MIB);
    get!(cuMemAllocAsync(8 * MIB, null_mut()));
    send_handle(parent, address);
    parent.barrier();
}

fn memory_outlives_a_killed_exporter_until_its_importer_closes() {
    enter(0);
    let (start, mut peer) = (free_memory(), Peer::spawn(exporter));
    let handle = receive_handle(&mut peer);
    let address = open(handle);
    assert_eq!((start - free_memory(), sim_control::open_imports()), (12 * MIB, 1));
    peer.kill();
    assert_eq!((start - free_memory(), download(address, 8)), (4 * MIB, vec![6; 8]));
    ok!(cuIpcCloseMemHandle(address));
    assert_eq!((free_memory(), sim_control::open_imports()), (start, 0));
    assert!(bytes_on_disk() < MIB);
    assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0, handle, 1)), 400);
}

fn processes_that_are_all_pid_1_are_told_apart() {
    let unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork"];
    if !Command::new(unshare[0]).args(&unshare[1..]).arg("true").status().is_ok_and(|status| status.success())
    {
        skip("cannot make a PID namespace");
    }
    enter(0);
    let start = free_memory();
    let mut owner = Launch::new().under(unshare).spawn(exporter);
    let mut importer = Launch::new().under(unshare).spawn(|parent| {
        enter(0);
        assert_eq!((std::process::id(), download(open(receive_handle(parent)), 8)), (1, vec![6; 8]));
    });
    importer.send_bytes(&owner.recv_bytes());
    importer.join();
    assert_eq!(start - free_memory(), 12 * MIB);
    owner.kill();
    assert_eq!(free_memory(), start);
}

fn killing_processes_mid_call_leaves_the_accounts_exact() {
    fn churn(parent: &mut Channel) {
        enter(0);
        parent.barrier();
        loop {
            [allocate(MIB), allocate(100)].into_iter().for_each(|address| ok!(cuMemFree_v2(address)));
        }
    }
    enter(0);
    let kept = allocate(MIB);
    set(kept, 3, MIB);
    let start = free_memory();
    for _ in 0..4 {
        let mut peers: Vec<Peer> = (0..8).map(|_| Peer::spawn(churn)).collect();
        peers.iter_mut().for_each(|peer| peer.barrier());
        peers.into_iter().for_each(Peer::kill);
        assert_eq!(free_memory(), start);
    }
    assert!(download(kept, MIB) == vec![3; MIB]);
}

fn closing_the_last_descriptor_frees_a_chunk() {
    enter(0);
    let (start, chunk) = (free_memory(), chunk(0, POSIX_FD));
    let descriptor = export_chunk(chunk);
    ok!(cuMemRelease(chunk));
    assert_eq!(start - free_memory(), CHUNK);
    drop(descriptor);
    assert_eq!(free_memory(), start);
}

fn huge_allocations_are_sparse_and_the_heap_is_reused() {
    enter(0);
    let (len, kept) = (free_memory() - MIB, allocate(8));
    set(kept, 1, 8);
    // More than the heap's 4 TiB in all.
    for _ in 0..(5 << 40) / len {
        let address = allocate(len);
        set(address + len as u64 - 8, 2, 8);
        assert!(bytes_on_disk() < 16 * MIB);
        ok!(cuMemFree_v2(address));
    }
    assert_eq!(download(kept, 8), [1; 8]);
    poke(get!(cuMemAllocManaged(2 * len, 1)) + len as u64, 1u8);
}

fn a_pool_waits_for_its_queued_frees_before_it_runs_out() {
    enter(0);
    let (stream, gate, most) = (stream(), Gate::new(), free_memory() / 4 * 3);
    gate.hold(stream);
    ok!(cuMemFreeAsync(get!(cuMemAllocAsync(most, stream)), stream));
    gate.open_after(A_WHILE);
    get!(cuMemAllocAsync(most, stream));
    assert_eq!(code!(cuMemAllocAsync(&mut 0, most, stream)), 2);
}

fn destroying_a_pool_before_its_queued_free_aborts() {
    let peer = Peer::spawn(|_| {
        enter(0);
        let (stream, gate, pool) = (stream(), Gate::new(), exportable_pool(0));
        gate.hold(stream);
        ok!(cuMemFreeAsync(get!(cuMemAllocFromPoolAsync(MIB, pool, stream)), stream));
        ok!(cuMemPoolDestroy(pool));
    });
    assert_eq!(peer.wait().signal(), Some(libc::SIGABRT));
}

fn a_copy_that_runs_after_the_free_reads_poison() {
    enter(0);
    let (late, gate, result, address) =
        (stream(), Gate::new(), pinned(8), get!(cuMemAllocAsync(8, null_mut())));
    set(address, 1, 8);
    gate.hold(late);
    ok!(cuMemcpyAsync(result, address, 8, late));
    ok!(cuMemFreeAsync(address, null_mut()));
    gate.open();
    ok!(cuStreamSynchronize(late));
    assert_eq!(peek::<[u8; 8]>(result), [0xDD; 8]);
}

fn one_byte_past_an_allocation_is_caught() {
    enter(0);
    let (fill, address) = (Fill::load(), allocate(100));
    assert_eq!(code!(cuMemcpyAsync(address + 1, pinned(100), 100, null_mut())), 1);
    assert_eq!([fill.run(address, 100, 0), fill.run(address, 101, 0)], [0, 700]);
    ok!(cuDevicePrimaryCtxRelease_v2(0));
    enter(0);
    assert_eq!(Fill::load().run(vec![0u8; 8].as_mut_ptr() as u64, 8, 0), 700);
}

fn a_free_holds_up_other_threads_launches() {
    enter(0);
    let (held, other, gate, fill) = (stream(), stream(), Gate::new(), Fill::load());
    let (freed, kept) = (allocate(8), allocate(8));
    gate.hold(held);
    let freeing = std::thread::spawn(move || {
        enter(0);
        ok!(cuMemFree_v2(freed));
    });
    while attribute(freed, CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != 0 {
        sleep(A_WHILE);
    }
    sleep(A_WHILE);
    gate.open_after(A_WHILE);
    assert_eq!((fill.launch(other, kept, 8, 0), gate.is_open()), (0, true));
    freeing.join().unwrap();
}

fn calls_are_counted_and_fail_on_request() {
    enter(0);
    let allocating = || code!(cuMemAlloc_v2(&mut 0, 8));
    sim_control::fail_nth_call("cuMemAlloc", 2, 2);
    assert_eq!([allocating(), allocating(), allocating()], [0, 2, 0]);
    sim_control::fail_every_call("cuMemAlloc_v2", 999);
    assert_eq!([allocating(), allocating()], [999, 999]);
    sim_control::stop_failing("cuMemAlloc");
    assert_eq!((allocating(), sim_control::call_count("cuMemAlloc")), (0, 6));

    let (stream, start) = (stream(), std::time::Instant::now());
    sim_control::delay_streams(A_WHILE);
    ok!(cuMemsetD8Async(allocate(8), 0, 8, stream));
    ok!(cuStreamSynchronize(stream));
    assert!(start.elapsed() >= A_WHILE);
}

fn a_raised_error_releases_waiting_streams() {
    enter(0);
    let (stream, gate, event) = (stream(), Gate::new(), event());
    gate.hold(stream);
    ok!(cuEventRecord(event, stream));
    sim_control::raise_sticky_error(0, 214);
    assert_eq!([code!(cuEventQuery(event)), code!(cuEventSynchronize(event))], [214, 214]);
    assert!(!gate.is_open());
    enter(1);
    set(allocate(8), 0, 8);
}

fn peer_writes_are_lost_in_every_process() {
    fn arrive() -> [bool; 2] {
        let (first, target) = (enter(0), allocate(16));
        set(target, 0, 16);
        enter(1);
        ok!(cuCtxEnablePeerAccess(first, 0));
        let source = allocate(8);
        set(source, 1, 8);
        ok!(cuMemcpyDtoD_v2(target, source, 8));
        assert_eq!(Fill::load().run(target + 8, 8, 1), 0);
        [download(target, 8) == [1; 8], download(target + 8, 8) == pattern(8, 1)]
    }
    let in_a_peer = || Peer::spawn(|parent| parent.send(&arrive())).recv::<[bool; 2]>();
    sim_control::lose_peer_writes(0, 1);
    assert_eq!(in_a_peer(), [false; 2]);
    sim_control::restore_peer_writes(0, 1);
    assert_eq!(in_a_peer(), [true; 2]);
}

fn pinned_memory_can_be_limited() {
    enter(0);
    sim_control::limit_pinned_bytes(MIB as u64);
    let first = pinned(MIB);
    assert_eq!((sim_control::pinned_bytes(), code!(cuMemHostAlloc(&mut null_mut(), 1, 0))), (MIB as u64, 2));
    ok!(cuMemFreeHost(first as *mut _));
    pinned(MIB);
}

fn pool_and_vmm_memory_crosses_gpus_only_by_the_peer_call() {
    let (first, sources) = (enter(0), [get!(cuMemAllocAsync(8, null_mut())), map(0, &[chunk(0, NO_HANDLE)])]);
    sources.iter().for_each(|&source| set(source, 3, 8));
    let (second, destination) = (enter(1), allocate(8));
    ok!(cuCtxEnablePeerAccess(first, 0));
    for source in sources {
        set(destination, 0, 8);
        assert_eq!(code!(cuMemcpyAsync(destination, source, 8, null_mut())), 1);
        ok!(cuMemcpyPeerAsync(destination, second, source, first, 8, null_mut()));
        assert_eq!(download(destination, 8), [3; 8]);
    }
}

fn write_combined_memory_has_another_address_on_the_gpu() {
    enter(0);
    let host = get!(cuMemHostAlloc(8, 7));
    assert_ne!(get!(cuMemHostGetDevicePointer_v2(host, 0)), host as u64);
    assert_eq!(Fill::load().run(host as u64, 8, 0), 700);
}
