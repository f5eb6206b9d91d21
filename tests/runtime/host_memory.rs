//! Host memory between two processes: one copy by the kernel, and regions that peers map.

use std::time::Duration;

use gpulane::topology::Protocol;
use gpulane::{Atomic, Context, Endpoint, Error, Layout, Refusal, RemoteKey, Rights, Worker};
use gpulane_testkit::{Channel, Launch, Peer, Test, skip};

use crate::support::{Kind, assert_same, pattern, swap_addresses};

const LEN: usize = 100_000;
const WINDOW: u64 = 12;
const SOON: Duration = Duration::from_secs(20);

pub fn tests() -> Vec<Test> {
    tests!(no_driver:
        messages_are_copied_once,
        what_the_kernel_refuses_is_staged,
        the_setting_keeps_a_strict_filter_from_killing,
        a_cancelled_sends_buffer_is_not_believed,
        a_cancelled_put_does_not_overwrite_a_later_one,
        a_shared_region_needs_no_owner,
        a_shared_region_keeps_its_rights_and_its_end,
        direct_and_served_atomics_add_up,
        shared_buffers_are_zeros_and_go_back,
    )
}

fn meet(channel: &mut Channel) -> Endpoint {
    let worker = Context::host().unwrap().worker().unwrap();
    worker.connect(&swap_addresses(channel, &worker)).unwrap()
}

/// Gives the system calls of this process that copy to or from another this `action` of seccomp.
fn filter(calls: &[libc::c_long], action: u32) {
    let step = |code: u32, jf: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.extend([step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32), step(libc::BPF_RET, 0, action)]);
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program is whole, and outlives the call.
    let status = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_TSYNC,
            &program,
        )
    };
    assert_eq!(status, 0);
}

/// Skips the test where the kernel would keep a child from reading its parent.
fn need_cma() {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if !matches!(scope.trim(), "" | "0") {
        skip("Yama restricts cross-memory attach");
    }
}

/// Sends a window of messages for each pair of kinds, and waits until they are all announced.
fn send_windows(parent: &mut Channel) {
    let (peer, refused) = (meet(parent), parent.recv::<Vec<libc::c_long>>());
    filter(&refused, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
    for kind in [Kind::Host, Kind::Host, Kind::Shared, Kind::Shared] {
        let send = |seed| peer.send(1, kind.holding(peer.worker().context(), &pattern(LEN, seed)));
        let sends = Vec::from_iter((0..WINDOW).map(send));
        peer.flush().wait().unwrap();
        parent.barrier();
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }
}

/// Receives those, and says for each window how many were staged.
fn staged_of_windows(mut sender: Peer, refused_there: &[libc::c_long]) -> [usize; 4] {
    let peer = meet(&mut sender);
    sender.send(refused_there);
    let staged = [Kind::Host, Kind::Shared, Kind::Host, Kind::Shared].map(|kind| {
        sender.barrier();
        let receives =
            Vec::from_iter((0..WINDOW).map(|_| peer.recv(1, kind.zeros(peer.worker().context(), LEN + 1))));
        let is_staged = |(receive, seed): (gpulane::RecvRequest<crate::support::Buffer>, u64)| {
            let (buffer, message) = receive.wait_timeout(SOON).unwrap();
            assert_same(&buffer.bytes(), &[pattern(LEN, seed), vec![0]].concat(), (kind, seed));
            usize::from(message.protocol() == Protocol::HostStaging)
        };
        receives.into_iter().zip(0..).map(is_staged).sum()
    });
    sender.join();
    staged
}

fn messages_are_copied_once() {
    need_cma();
    assert_eq!(staged_of_windows(Peer::spawn(send_windows), &[]), [0; 4]);
}

fn what_the_kernel_refuses_is_staged() {
    need_cma();
    let (reads, writes) = (libc::SYS_process_vm_readv, libc::SYS_process_vm_writev);
    let staged = staged_of_windows(Peer::spawn(send_windows), &[writes]);
    assert!(staged[0] > 0 && staged[3] == 0, "{staged:?}");
    let sender = Peer::spawn(send_windows);
    filter(&[reads, writes], libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
    let staged = staged_of_windows(sender, &[reads, writes]);
    assert_eq!((staged[0], staged[3]), (WINDOW as usize, 0));
}

fn the_setting_keeps_a_strict_filter_from_killing() {
    let mut both = Launch::new().env("GPULANE_CMA", "0").spawn(|parent| {
        filter(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], libc::SECCOMP_RET_KILL_PROCESS);
        let peer = meet(parent);
        for seed in 0..WINDOW {
            let buffer = peer.recv(1, vec![0u8; LEN]).wait().unwrap().0;
            assert_same(&peer.send(1, buffer).wait().unwrap(), &pattern(LEN, seed), seed);
        }
    });
    let peer = meet(&mut both);
    let sends = Vec::from_iter((0..WINDOW).map(|seed| peer.send(1, pattern(LEN, seed))));
    for (send, seed) in sends.into_iter().zip(0..) {
        assert_same(&peer.recv(1, vec![0u8; LEN]).wait().unwrap().0, &send.wait().unwrap(), seed);
    }
    both.join();
}

/// The receiver reads with no help from the sender, which may take its buffer back and change it meanwhile.
fn a_cancelled_sends_buffer_is_not_believed() {
    const ROUNDS: u8 = 200;
    let mut sender = Peer::spawn(|parent| {
        let (peer, mut buffer) = (meet(parent), vec![0u8; 1 << 20]);
        for round in 0..ROUNDS {
            buffer.fill(round);
            let mut send = peer.send(1, buffer);
            send.test_for(Duration::from_micros(fastrand::u64(..300)));
            send.cancel();
            buffer = send.wait().unwrap_or_else(|failure| failure.into_buffer().unwrap());
            buffer.iter_mut().rev().step_by(4096).for_each(|byte| *byte = u8::MAX);
        }
        peer.send(1, vec![ROUNDS; 1 << 20]).wait().unwrap();
    });
    let (peer, mut buffer) = (meet(&mut sender), vec![0u8; 1 << 20]);
    while buffer[0] != ROUNDS {
        buffer = match peer.recv(1, buffer).wait() {
            Ok((buffer, _)) => {
                assert!(buffer == vec![buffer[0]; 1 << 20], "a message was torn");
                buffer
            }
            Err(failure) => {
                assert_error!(failure.error(), Error::Aborted);
                vec![0; 1 << 20]
            }
        };
    }
    sender.join();
}

fn a_cancelled_put_does_not_overwrite_a_later_one() {
    let mut owner = Peer::spawn(|parent| {
        let peer = meet(parent);
        let region = peer.worker().register(vec![0u8; LEN], Rights::READ_WRITE).unwrap();
        parent.send_bytes(&region.key().to_bytes());
        parent.barrier();
    });
    let peer = meet(&mut owner);
    let key = RemoteKey::from_bytes(&owner.recv_bytes()).unwrap();
    let source = peer.put(vec![1u8; LEN], &key, 0).wait().unwrap();
    owner.stop();
    let mut cancelled = peer.put(source, &key, 0);
    cancelled.cancel();
    let _source = cancelled.wait().unwrap_err().into_buffer().unwrap();
    let later = peer.put(vec![2u8; 8], &key, 0);
    owner.resume();
    later.wait_timeout(SOON).unwrap();
    assert_eq!(peer.get(vec![0u8; 8], &key, 0).wait_timeout(SOON).unwrap(), [2; 8]);
    owner.barrier();
}

/// Registers shared regions that allow everything and only gets. Later it deregisters the first, and sends its bytes.
fn own_regions(parent: &mut Channel) {
    let peer = meet(parent);
    let register =
        |rights| peer.worker().register(peer.worker().context().alloc_shared::<u8>(LEN).unwrap(), rights);
    let [open, read_only] = [Rights::READ_WRITE, Rights::READ].map(|rights| register(rights).unwrap());
    parent.send(&[open.key().to_bytes(), read_only.key().to_bytes()]);
    parent.barrier();
    parent.send_bytes(&open.deregister().wait().unwrap());
    parent.barrier();
}

/// The keys of those, once both are mapped.
fn mapped_keys(owner: &mut Peer, peer: &Endpoint) -> [RemoteKey; 2] {
    let keys = owner.recv::<[Vec<u8>; 2]>().map(|bytes| RemoteKey::from_bytes(&bytes).unwrap());
    keys.iter().for_each(|key| drop(peer.get(vec![0u8], key, 0).wait().unwrap()));
    keys
}

fn a_shared_region_needs_no_owner() {
    let mut owner = Peer::spawn(own_regions);
    let peer = meet(&mut owner);
    let [key, _] = mapped_keys(&mut owner, &peer);
    owner.stop();
    let mut expected = peer.put(pattern(LEN, 1), &key, 0).wait_timeout(SOON).unwrap();
    for (len, seed) in [1, 4, 8, 100, 20_000].into_iter().zip(2..) {
        let data = peer.put(pattern(len, seed), &key, 3 * len).wait_timeout(SOON).unwrap();
        assert_same(&peer.get(vec![0u8; len], &key, 3 * len).wait_timeout(SOON).unwrap(), &data, len);
        expected[3 * len..][..len].copy_from_slice(&data);
    }
    let rows = Layout::strided(90_000, 2, 3, 10).unwrap();
    peer.put(vec![7u8; 6], &key, &rows).wait_timeout(SOON).unwrap();
    (0..3).for_each(|row| expected[90_000 + 10 * row..][..2].fill(7));
    let earlier = peer.atomic(&key, 800, Atomic::Swap(5u64)).wait_timeout(SOON).unwrap();
    assert_eq!(earlier.to_ne_bytes(), expected[800..808]);
    expected[800..808].copy_from_slice(&5u64.to_ne_bytes());
    owner.resume();
    owner.barrier();
    assert_same(&owner.recv_bytes(), &expected, "the region");
    owner.barrier();
}

fn a_shared_region_keeps_its_rights_and_its_end() {
    let mut owner = Peer::spawn(own_regions);
    let peer = meet(&mut owner);
    let [key, read_only] = mapped_keys(&mut owner, &peer);
    let refusal = |key: &RemoteKey, at| Error::from(peer.put(vec![1u8; 8], key, at).wait().unwrap_err());
    // A key that claims more than its region has: all rights, and twice the bytes.
    let forged = |key: RemoteKey| {
        let mut bytes = key.to_bytes();
        bytes[6] = 3;
        bytes[24..].copy_from_slice(&(2 * LEN).to_le_bytes());
        RemoteKey::from_bytes(&bytes).unwrap()
    };
    assert_error!(refusal(&forged(read_only), 0), Error::Refused(Refusal::NoRight));
    assert_error!(refusal(&forged(key), LEN - 4), Error::Refused(Refusal::OutOfBounds));
    let misaligned = peer.atomic(&key, 4, Atomic::Add(1u64)).wait().unwrap_err();
    assert_error!(misaligned.error(), Error::Refused(Refusal::Misaligned));
    // Puts go on while the owner deregisters. It must have each one that succeeded, and no other.
    let last = std::thread::scope(|scope| {
        let putting = scope
            .spawn(|| (1u64..).find(|&count| peer.put(vec![count], &key, 0).wait().is_err()).unwrap() - 1);
        std::thread::sleep(Duration::from_millis(20));
        owner.barrier();
        putting.join().unwrap()
    });
    assert_eq!(owner.recv_bytes()[..8], last.to_ne_bytes());
    assert_error!(refusal(&key, 0), Error::Refused(Refusal::UnknownKey));
    owner.barrier();
}

fn direct_and_served_atomics_add_up() {
    const ADDS: u64 = 20_000;
    fn add(peer: &Endpoint, key: &RemoteKey) {
        (0..ADDS).for_each(|_| _ = peer.atomic(key, 0, Atomic::Add(1u64)).wait().unwrap());
    }
    let mut other = Peer::spawn(|parent| {
        add(&meet(parent), &RemoteKey::from_bytes(&parent.recv_bytes()).unwrap());
        parent.barrier();
    });
    let peer = meet(&mut other);
    let worker: &Worker = peer.worker();
    let region =
        worker.register(worker.context().alloc_shared::<u64>(1).unwrap(), Rights::READ_WRITE).unwrap();
    other.send_bytes(&region.key().to_bytes());
    add(&worker.connect(&worker.address().unwrap()).unwrap(), &region.key());
    other.barrier();
    assert_eq!(region.deregister().wait().unwrap()[..], [2 * ADDS]);
}

fn shared_buffers_are_zeros_and_go_back() {
    let (context, descriptors) =
        (Context::host().unwrap(), || std::fs::read_dir("/proc/self/fd").unwrap().count());
    let before = descriptors();
    for _ in 0..2 {
        let mut buffers = Vec::from_iter((0..3000).map(|len| context.alloc_shared::<u16>(len).unwrap()));
        assert!(buffers.iter().enumerate().all(|(len, buffer)| buffer[..] == vec![0; len]));
        buffers.iter_mut().for_each(|buffer| buffer.fill(7));
        assert!(descriptors() < before + 8);
    }
    context.trim().unwrap();
    assert_eq!(descriptors(), before);
    assert_error!(context.alloc_shared::<u64>(usize::MAX).unwrap_err(), Error::Limit { .. });
}
