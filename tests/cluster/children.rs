//! What child processes inherit, and what a killed process leaves.

use std::process::Command;
use std::time::Duration;

use gpulane::{Context, Error};
use gpulane_testkit::{Network, Peer, Test, need_ucx};

use crate::loading::use_ucx;
use crate::support::swap_addresses;

const HANG: Duration = Duration::from_secs(30);

pub fn tests() -> Vec<Test> {
    let test =
        |name: &str, body: fn()| Test::no_driver(format!("children::{name}"), body).env("UCX_TLS", "all");
    let on_ucx = |name| test(name, a_fork_hides_no_death).env("GPULANE_LANES", "ucx");
    vec![
        on_ucx("a_fork_hides_no_death_over_a_unix_socket"),
        on_ucx("a_fork_hides_no_death_over_tcp").env("GPULANE_KEY", Network::KEY),
        test("a_program_that_is_started_inherits_no_descriptor", nothing_is_inherited),
        test("ucx_makes_no_named_shared_memory", no_named_memory),
        test("ucx_makes_no_named_shared_memory_when_the_site_excludes_a_transport", no_named_memory)
            .env("UCX_TLS", "^cma"),
    ]
}

fn a_fork_hides_no_death() {
    need_ucx();
    let mut victim = Peer::spawn(|parent| {
        let worker = Context::host().unwrap().worker().unwrap();
        let listener = worker.listen("127.0.0.1:0").unwrap();
        swap_addresses(parent, &worker);
        parent.send(&listener.local_addr());
        worker.recv(0, ()).wait().unwrap();
        // SAFETY: the child only sleeps. The harness ends it with the test's process group.
        unsafe {
            if libc::fork() == 0 {
                libc::sleep(3 * HANG.as_secs() as u32);
                libc::_exit(0);
            }
        }
        parent.barrier();
        parent.recv_bytes();
    });
    let worker = Context::host().unwrap().worker().unwrap();
    let (address, port) = (swap_addresses(&mut victim, &worker), victim.recv::<String>());
    let peer = worker.connect(&address).unwrap();
    peer.send(0, ()).wait().unwrap();
    victim.barrier();
    let (receiving, sending) = (peer.recv(1, vec![0u8]), peer.send(2, vec![0u8; 1 << 20]));
    victim.kill();
    for failure in [receiving.wait_timeout(HANG).unwrap_err(), sending.wait_timeout(HANG).unwrap_err()] {
        assert!(matches!(failure.error(), Error::PeerLost { .. }), "{failure}");
    }
    // Nor does the child keep the sockets at which new callers would wait.
    assert!(matches!(worker.connect(&address), Err(Error::Unreachable { .. })));
    std::net::TcpListener::bind(port).unwrap();
}

fn nothing_is_inherited() {
    let inherited =
        || String::from_utf8(Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout).unwrap();
    let before = inherited();
    let _worker = use_ucx();
    assert_eq!(inherited(), before);
}

/// UCX removes a segment's name just after making it, so only a kill at that moment leaves one. It must make none.
fn no_named_memory() {
    let _worker = use_ucx();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains("ucx_shm_posix") && !maps.contains("/SYSV"), "{maps}");
}
