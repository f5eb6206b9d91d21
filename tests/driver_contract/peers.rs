//! Two GPUs with peer access. On hardware these are skipped unless devices 0 and 1 have it.

use std::ptr::null_mut;

use gpulane_testkit::{Peer, Test, skip};

use crate::sharing::{open, receive_handle, send_handle};
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let bodies: [(&str, fn()); 6] = [
        ("a_kernel_needs_peer_access_in_its_own_direction", a_kernel_needs_peer_access_in_its_own_direction),
        ("a_pool_has_rights_of_its_own", a_pool_has_rights_of_its_own),
        ("a_mapping_has_rights_of_its_own", a_mapping_has_rights_of_its_own),
        ("a_copy_needs_no_peer_access", a_copy_needs_no_peer_access),
        ("events_and_kernels_keep_to_their_context", events_and_kernels_keep_to_their_context),
        ("a_handle_opens_on_a_peer", a_handle_opens_on_a_peer),
    ];
    let both = |(name, body): (&str, fn())| {
        let on_hardware = move || {
            ok!(cuInit(0));
            if get!(cuDeviceGetCount()) < 2 || get!(cuDeviceCanAccessPeer(0, 1)) == 0 {
                skip("needs two GPUs with peer access");
            }
            body();
        };
        [
            Test::simulated(format!("peers::{name}"), "pcie-4", body),
            Test::real_gpu(format!("peers::{name}_on_hardware"), on_hardware),
        ]
    };
    bodies.into_iter().flat_map(both).collect()
}

fn a_kernel_needs_peer_access_in_its_own_direction() {
    let (first, on_first) = (enter(0), allocate(MIB));
    let (_, on_second) = (enter(1), allocate(MIB));
    ok!(cuCtxEnablePeerAccess(first, 0));
    assert_eq!(code!(cuCtxEnablePeerAccess(first, 0)), 704);
    assert_eq!((device_pointer(on_first), Fill::load().run(on_first, 64, 1)), (Some(on_first), 0));
    enter(0);
    assert_eq!(device_pointer(on_second), None);
    assert_eq!(download(on_first, 64), pattern(64, 1));
    assert_eq!(Fill::load().run(on_second, 64, 1), 700);
}

fn a_pool_has_rights_of_its_own() {
    let first = enter(0);
    let pools = [exportable_pool(0), exportable_pool(0)];
    ok!(cuMemPoolSetAccess(pools[0], &read_write(1), 1));
    let [granted, other] = pools.map(|pool| get!(cuMemAllocFromPoolAsync(MIB, pool, null_mut())));
    ok!(cuCtxSynchronize());
    enter(1);
    ok!(cuCtxEnablePeerAccess(first, 0));
    let fill = Fill::load();
    assert_eq!([fill.run(granted, 64, 1), fill.run(other, 64, 1)], [0, 700]);
}

fn a_mapping_has_rights_of_its_own() {
    let first = enter(0);
    let start = map(0, &[chunk(0, NO_HANDLE), chunk(0, NO_HANDLE)]);
    ok!(cuMemSetAccess(start, CHUNK, &read_write(1), 1));
    enter(1);
    ok!(cuCtxEnablePeerAccess(first, 0));
    let fill = Fill::load();
    assert_eq!([fill.run(start, CHUNK, 1), fill.run(start, CHUNK + 1, 1)], [0, 700]);
}

fn a_copy_needs_no_peer_access() {
    let (first, source) = (enter(0), allocate(64));
    upload(source, &pattern(64, 2));
    let (second, destination) = (enter(1), allocate(64));
    ok!(cuMemcpyPeerAsync(destination, second, source, first, 32, null_mut()));
    ok!(cuMemcpyAsync(destination + 32, source + 32, 32, null_mut()));
    assert_eq!(download(destination, 64), pattern(64, 2));
}

fn events_and_kernels_keep_to_their_context() {
    enter(0);
    let (event, fill, address) = (event(), Fill::load(), allocate(8));
    ok!(cuEventRecord(event, null_mut()));
    enter(1);
    let stream = stream();
    ok!(cuStreamWaitEvent(stream, event, 0));
    assert_eq!(code!(cuEventRecord(event, stream)), 400);
    assert_eq!(fill.launch(stream, address, 8, 0), 400);
}

fn a_handle_opens_on_a_peer() {
    enter(0);
    let address = allocate(4 * MIB);
    let mut peer = Peer::spawn(|parent| {
        enter(1);
        assert_eq!(Fill::load().run(open(receive_handle(parent)), 64, 3), 0);
    });
    send_handle(&mut peer, address);
    peer.join();
    assert_eq!(download(address, 64), pattern(64, 3));
}
