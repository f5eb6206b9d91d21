//! A long copy on one thread does not hold up its worker's other threads.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpulane::{Context, Rights, Worker};
use gpulane_testkit::Test;

use crate::support::{assert_same, eventually, pattern};

const LEN: usize = 4 << 20;

pub fn tests() -> Vec<Test> {
    tests!(no_driver: a_worker_is_free_while_it_copies_a_message, a_worker_is_free_while_a_region_is_read)
        .into_iter()
        .collect()
}

static PAGE: AtomicUsize = AtomicUsize::new(0);
static IS_STUCK: AtomicBool = AtomicBool::new(false);
static MAY_GO_ON: AtomicBool = AtomicBool::new(false);

fn protect(protection: c_int) {
    // SAFETY: the page lies within a buffer of the test's.
    assert_eq!(unsafe { libc::mprotect(PAGE.load(SeqCst) as _, 1, protection) }, 0);
}

extern "C" fn on_fault(_: c_int) {
    IS_STUCK.store(true, SeqCst);
    let deadline = Instant::now() + Duration::from_secs(20);
    while !MAY_GO_ON.load(SeqCst) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    IS_STUCK.store(false, SeqCst);
    protect(libc::PROT_READ | libc::PROT_WRITE);
}

/// Stops the copy that `fill` makes in the middle of its buffer, as a page on a slow disk would, and uses the worker
/// meanwhile. Returns the buffer.
fn interrupted(worker: &Worker, fill: impl FnOnce(Vec<u8>) -> Vec<u8> + Send) -> Vec<u8> {
    let (itself, buffer) = (worker.connect(&worker.address().unwrap()).unwrap(), vec![0u8; LEN]);
    PAGE.store((buffer.as_ptr() as usize + LEN / 2).next_multiple_of(rustix::param::page_size()), SeqCst);
    // SAFETY: the handler only sleeps, and makes the page accessible again.
    unsafe { libc::signal(libc::SIGSEGV, on_fault as extern "C" fn(c_int) as usize) };
    protect(libc::PROT_NONE);
    std::thread::scope(|scope| {
        let copy = scope.spawn(|| fill(buffer));
        eventually("the copy reaches the page", || IS_STUCK.load(SeqCst));
        itself.send(2, vec![7u8]).wait().unwrap();
        assert_eq!(worker.recv(2, vec![0u8]).wait().unwrap().0, [7]);
        assert!(IS_STUCK.load(SeqCst), "the message had to wait for the copy");
        MAY_GO_ON.store(true, SeqCst);
        copy.join().unwrap()
    })
}

fn a_worker_is_free_while_it_copies_a_message() {
    let context = Context::builder().host().unwrap();
    let (sender, receiver) = (context.worker().unwrap(), context.worker().unwrap());
    let send = sender.connect(&receiver.address().unwrap()).unwrap().send(1, pattern(LEN, 1));
    eventually("the offer arrives", || receiver.probe(1).is_some());
    let received = interrupted(&receiver, |buffer| receiver.recv(1, buffer).wait().unwrap().0);
    assert_same(&received, &pattern(LEN, 1), "the message");
    send.wait().unwrap();
}

fn a_worker_is_free_while_a_region_is_read() {
    let worker = Context::builder().host().unwrap().worker().unwrap();
    let region = worker.register(pattern(LEN, 1), Rights::READ).unwrap();
    let read = interrupted(&worker, |mut buffer| {
        region.read(0, &mut buffer).unwrap();
        buffer
    });
    assert_same(&read, &pattern(LEN, 1), "the region");
}
