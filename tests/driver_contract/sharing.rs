//! Memory and events between processes.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;

use gpulane_testkit::{Channel, Peer, Test};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests = tests!(any_gpu:
        a_handle_covers_its_whole_allocation_and_opens_are_counted,
        a_process_cannot_open_its_own_handle,
        default_pool_memory_cannot_be_exported,
        an_open_handle_keeps_freed_memory_alive,
        a_descriptor_carries_a_chunk_and_keeps_it_alive,
        a_descriptor_carries_a_pool,
        an_event_orders_two_processes,
        an_imported_chunk_needs_no_context_and_holds_no_descriptor,
    );
    tests.extend(tests!(simulated "h100-1": a_larger_pool_allocation_crashes_its_importer));
    let large = tests!(any_gpu: a_pool_allocation_of_5_gib_is_imported, destroying_an_exported_pool_gives_its_memory_back);
    tests.extend(large.into_iter().map(Test::alone));
    tests
}

/// Sends one of the driver's 64-byte handles.
fn send<T: Copy>(channel: &mut Channel, handle: T) {
    assert_eq!(size_of::<T>(), 64);
    channel.send_bytes(&peek::<[u8; 64]>(&raw const handle as u64));
}

fn receive<T: Copy>(channel: &mut Channel) -> T {
    let bytes = channel.recv_bytes();
    assert_eq!(size_of::<T>(), bytes.len());
    // SAFETY: a handle is any 64 bytes.
    unsafe { bytes.as_ptr().cast::<T>().read_unaligned() }
}

pub fn send_handle(channel: &mut Channel, address: u64) {
    send(channel, get!(cuIpcGetMemHandle(address)));
}

pub fn receive_handle(channel: &mut Channel) -> CUipcMemHandle {
    receive(channel)
}

/// With `CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS`.
pub fn open(handle: CUipcMemHandle) -> u64 {
    get!(cuIpcOpenMemHandle_v2(handle, 1))
}

/// A descriptor that the next peer inherits.
fn inheritable(export: impl FnOnce(*mut c_void)) -> OwnedFd {
    let mut raw = -1;
    export((&raw mut raw).cast());
    // SAFETY: the driver gave us a new descriptor.
    let descriptor = unsafe { OwnedFd::from_raw_fd(raw) };
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty()).unwrap();
    descriptor
}

pub fn export_chunk(chunk: CUmemGenericAllocationHandle) -> OwnedFd {
    inheritable(|descriptor| ok!(cuMemExportToShareableHandle(descriptor, chunk, POSIX_FD, 0)))
}

fn a_handle_covers_its_whole_allocation_and_opens_are_counted() {
    enter(0);
    let address = allocate(4 * MIB);
    upload(address, &pattern(64, 1));
    let mut peer = Peer::spawn(|parent| {
        enter(0);
        let handle = receive_handle(parent);
        let address = open(handle);
        assert_eq!(open(handle), address);
        ok!(cuIpcCloseMemHandle(address));
        assert_eq!(download(address, 64), pattern(64, 1));
        assert_eq!(Fill::load().run(address, 4 * MIB, 2), 0);
        ok!(cuIpcCloseMemHandle(address));
        assert_ne!(code!(cuIpcCloseMemHandle(address)), 0);
    });
    send_handle(&mut peer, address + 4096);
    peer.join();
    assert!(download(address, 4 * MIB) == pattern(4 * MIB, 2));
}

fn a_process_cannot_open_its_own_handle() {
    enter(0);
    let handle = get!(cuIpcGetMemHandle(allocate(4 * MIB)));
    assert_eq!(code!(cuIpcOpenMemHandle_v2(&mut 0, handle, 1)), 201);
}

fn default_pool_memory_cannot_be_exported() {
    enter(0);
    let address = get!(cuMemAllocAsync(MIB, null_mut()));
    assert_eq!(code!(cuIpcGetMemHandle(&mut std::mem::zeroed(), address)), 1);
    assert_eq!(code!(cuMemPoolExportPointer(&mut std::mem::zeroed(), address)), 1);
}

fn an_open_handle_keeps_freed_memory_alive() {
    enter(0);
    let address = allocate(4 * MIB);
    set(address, 1, 4 * MIB);
    let mut peer = Peer::spawn(|parent| {
        enter(0);
        let address = open(receive_handle(parent));
        parent.barrier();
        parent.barrier();
        assert_eq!(download(address, 64), [1; 64]);
    });
    send_handle(&mut peer, address);
    peer.barrier();
    ok!(cuMemFree_v2(address));
    set(allocate(4 * MIB), 2, 4 * MIB);
    peer.barrier();
}

fn a_descriptor_carries_a_chunk_and_keeps_it_alive() {
    enter(0);
    let chunk = chunk(0, POSIX_FD);
    let (descriptor, address) = (export_chunk(chunk), map(0, &[chunk]));
    upload(address, &pattern(CHUNK, 3));
    ok!(cuMemUnmap(address, CHUNK));
    ok!(cuMemAddressFree(address, CHUNK));
    let mut peer = Peer::spawn(|parent| {
        enter(0);
        let descriptor = parent.recv::<usize>() as *mut c_void;
        let address = map(0, &[get!(cuMemImportFromShareableHandle(descriptor, POSIX_FD))]);
        assert!(download(address, CHUNK) == pattern(CHUNK, 3));
    });
    peer.send(&descriptor.as_raw_fd());
}

fn an_imported_chunk_needs_no_context_and_holds_no_descriptor() {
    enter(0);
    let chunk = chunk(0, POSIX_FD);
    let (descriptor, address) = (export_chunk(chunk), map(0, &[chunk]));
    set(address, 6, 8);
    let mut peer = Peer::spawn(|parent| {
        ok!(cuInit(0));
        let (descriptor, open) =
            (parent.recv::<i32>(), || std::fs::read_dir("/proc/self/fd").unwrap().count());
        let before = open();
        let chunk = get!(cuMemImportFromShareableHandle(descriptor as usize as *mut c_void, POSIX_FD));
        // SAFETY: it was inherited, and nothing else owns it.
        drop(unsafe { OwnedFd::from_raw_fd(descriptor) });
        assert_eq!(open(), before - 1);
        enter(0);
        assert_eq!(download(map(0, &[chunk]), 8), [6; 8]);
    });
    peer.send(&descriptor.as_raw_fd());
}

fn export_pool(pool: CUmemoryPool) -> OwnedFd {
    inheritable(|descriptor| ok!(cuMemPoolExportToShareableHandle(descriptor, pool, POSIX_FD, 0)))
}

/// Whether another process survives importing a pool allocation of this size.
fn is_imported(len: usize) -> bool {
    enter(0);
    let pool = exportable_pool(0);
    let (descriptor, address) = (export_pool(pool), get!(cuMemAllocFromPoolAsync(len, pool, null_mut())));
    ok!(cuCtxSynchronize());
    let mut peer = Peer::spawn(|parent| {
        enter(0);
        let pool =
            get!(cuMemPoolImportFromShareableHandle(parent.recv::<usize>() as *mut c_void, POSIX_FD, 0));
        let mut ticket = receive(parent);
        ok!(cuMemFree_v2(get!(cuMemPoolImportPointer(pool, &mut ticket))));
    });
    peer.send(&descriptor.as_raw_fd());
    send(&mut peer, get!(cuMemPoolExportPointer(address)));
    peer.wait().success()
}

fn a_pool_allocation_of_5_gib_is_imported() {
    assert!(is_imported(5 << 30));
}

fn a_larger_pool_allocation_crashes_its_importer() {
    assert!(!is_imported(6 << 30));
}

fn destroying_an_exported_pool_gives_its_memory_back() {
    enter(0);
    let (before, pool) = (free_memory(), exportable_pool(0));
    let (descriptor, address) =
        (export_pool(pool), get!(cuMemAllocFromPoolAsync(1024 * MIB, pool, null_mut())));
    get!(cuMemPoolExportPointer(address));
    ok!(cuMemFreeAsync(address, null_mut()));
    ok!(cuCtxSynchronize());
    ok!(cuMemPoolTrimTo(pool, 0));
    let kept = before.saturating_sub(free_memory());
    println!("the trimmed pool keeps {} MiB", kept / MIB);
    // CUDA's manual says that such a pool does not shrink, but a driver is free to do better.
    assert!(kept >= 1024 * MIB || !gpulane_testkit::is_simulated());
    drop(descriptor);
    ok!(cuMemPoolDestroy(pool));
    assert!(free_memory() + 64 * MIB >= before);
}

fn a_descriptor_carries_a_pool() {
    enter(0);
    let pool = exportable_pool(0);
    let descriptor = export_pool(pool);
    let address = get!(cuMemAllocFromPoolAsync(1000, pool, null_mut()));
    set(address, 4, 1000);
    let mut peer = Peer::spawn(|parent| {
        enter(0);
        let descriptor = parent.recv::<usize>() as *mut c_void;
        let pool = get!(cuMemPoolImportFromShareableHandle(descriptor, POSIX_FD, 0));
        ok!(cuMemPoolSetAccess(pool, &read_write(0), 1));
        let mut ticket = receive(parent);
        let address = get!(cuMemPoolImportPointer(pool, &mut ticket));
        assert_eq!(download(address, 1000), [4; 1000]);
        assert_eq!(Fill::load().run(address, 1000, 5), 0);
        // One free ends both imports.
        assert_eq!(get!(cuMemPoolImportPointer(pool, &mut ticket)), address);
        ok!(cuMemFree_v2(address));
        assert_ne!(code!(cuMemGetAddressRange_v2(&mut 0, &mut 0, address)), 0);
        assert_ne!(code!(cuMemAllocFromPoolAsync(&mut 0, 8, pool, null_mut())), 0);
    });
    peer.send(&descriptor.as_raw_fd());
    send(&mut peer, get!(cuMemPoolExportPointer(address)));
    peer.join();
    assert_eq!(download(address, 1000), pattern(1000, 5));
}

fn an_event_orders_two_processes() {
    enter(0);
    // Interprocess, without timing.
    let (event, stream) = (get!(cuEventCreate(6)), stream());
    let mut peer = Peer::spawn(|parent| {
        enter(0);
        let handle = receive(parent);
        let event = get!(cuIpcOpenEventHandle(handle));
        parent.barrier();
        parent.barrier();
        parent.send(&code!(cuEventQuery(event)));
        ok!(cuEventSynchronize(event));
        ok!(cuEventQuery(event));
    });
    send(&mut peer, get!(cuIpcGetEventHandle(event)));
    peer.barrier();
    let gate = Gate::new();
    gate.hold(stream);
    ok!(cuEventRecord(event, stream));
    peer.barrier();
    let early: u32 = peer.recv();
    gate.open();
    assert_eq!(early, 600);
}
