//! Servers and clients that die or stop.

use gpulane_testkit::{Launch, Test};

use crate::rig::*;
use crate::support::*;

pub fn tests() -> Vec<Test> {
    let mut tests =
        tests!(any_gpu: a_dead_server_fails_its_own_device_only, a_stopped_server_fails_its_own_device_only);
    tests.extend(tests!(any_gpu: a_killed_client_frees_everything).into_iter().map(Test::alone));
    tests
}

fn lose_the_first_server(signal: i32) {
    let servers = [serve(&[]), serve(&[])];
    let launch = Launch::new().env("GPULANE_KEEP_ALIVE", "3s");
    let mut peer = start(launch, &format!("{}/0 {}/0", servers[0].at, servers[1].at), |test| {
        let [kept, lost] = [1, 0].map(|gpu| (enter(gpu), allocate(128 * MIB)).1);
        let (held, gate) = (stream() as usize, Gate::new());
        ok!(cuMemcpy(kept, lost, 64));
        gate.hold(held as _);
        let waiter = std::thread::spawn(move || code!(cuStreamSynchronize(held as _)));
        test.barrier();
        test.barrier();
        // More than the sockets hold.
        assert_eq!(code!(cuMemcpyHtoD_v2(lost, vec![0u8; 128 * MIB].as_ptr().cast(), 128 * MIB)), 46);
        assert_eq!([waiter.join().unwrap(), code!(cuMemAlloc_v2(&mut 0, 8))], [46; 2]);
        enter(1);
        assert_eq!(code!(cuMemcpy(kept, lost, 64)), 46);
        assert_eq!(Fill::load().run(kept, 64, 1), 0);
        assert_eq!(download(kept, 64), pattern(64, 1));
    });
    peer.barrier();
    eventually("the trial's session ends", || sessions(&servers[0]).len() == 1);
    // SAFETY: it is a child of this test's server.
    assert_eq!(unsafe { libc::kill(sessions(&servers[0])[0], signal) }, 0);
    peer.barrier();
    peer.join();
    assert!(log().contains(&format!("lost the server {}", servers[0].at)), "{}", log());
}

fn a_dead_server_fails_its_own_device_only() {
    lose_the_first_server(libc::SIGKILL);
}

fn a_stopped_server_fails_its_own_device_only() {
    lose_the_first_server(libc::SIGSTOP);
}

fn a_killed_client_frees_everything() {
    let server = serve(&[]);
    enter(0);
    let before = free_memory();
    let mut peer = start(Launch::new(), &format!("{}/0", server.at), |test| {
        enter(0);
        allocate(1024 * MIB);
        Gate::new().hold(stream());
        // As a data loader's worker, it outlives its parent.
        // SAFETY: the child only sleeps, until the test's end kills it.
        unsafe { (libc::fork() == 0).then(|| libc::_exit(libc::sleep(60) as i32)) };
        test.barrier();
        ok!(cuCtxSynchronize());
    });
    peer.barrier();
    assert!(free_memory() <= before - 1024 * MIB);
    peer.kill();
    eventually("the session ends", || sessions(&server).is_empty());
    eventually("the memory is free", || free_memory() + 64 * MIB >= before);
}
