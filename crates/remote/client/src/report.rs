//! Lines on standard error.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpulane_abi::error::Error;
use gpulane_remote_protocol::Id;
use parking_lot::Mutex;

pub static BYTES_SENT: AtomicU64 = AtomicU64::new(0);
pub static BYTES_RECEIVED: AtomicU64 = AtomicU64::new(0);
static ROUND_TRIPS: [AtomicU64; Id::ALL.len()] = [const { AtomicU64::new(0) }; Id::ALL.len()];

/// `eprintln` would panic if standard error is closed.
pub fn say(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("gpulane: {line}\n").as_bytes());
}

pub fn say_once(line: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(line.clone()) {
        say(line);
    }
}

pub fn unsupported(what: impl Display) -> Error {
    say_once(format!("{what} is not supported on remote GPUs"));
    Error::NOT_SUPPORTED
}

pub fn count_round_trip(call: Id) {
    ROUND_TRIPS[call as usize].fetch_add(1, Relaxed);
}

/// What `gpulane run --debug` prints at a process's exit.
pub extern "C" fn summarise() {
    if crate::client::get().is_ok() {
        let counts =
            Id::ALL.iter().zip(&ROUND_TRIPS).map(|(call, count)| (format!("{call:?}"), count.load(Relaxed)));
        let counts: BTreeMap<_, _> = counts.filter(|(_, count)| *count > 0).collect();
        let (trips, sent, received) =
            (counts.values().sum::<u64>(), BYTES_SENT.load(Relaxed), BYTES_RECEIVED.load(Relaxed));
        say(format_args!("{trips} round trips, {sent} bytes sent, {received} bytes received"));
        let counts: Vec<_> = counts.iter().map(|(call, count)| format!("{call} {count}")).collect();
        say(format_args!("waited for: {}", counts.join(", ")));
    }
}

/// What the server's driver has printed. It follows what the program has left in C's stream, unless a thread holds that:
/// that thread may be waiting for this one.
pub fn print(descriptor: u32, bytes: &[u8]) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        fn ftrylockfile(stream: *mut libc::FILE) -> i32;
        fn funlockfile(stream: *mut libc::FILE);
    }
    // SAFETY: it is C's own stream, and the descriptor is only borrowed.
    let mut file = unsafe {
        if descriptor == 1 && ftrylockfile(stdout) == 0 {
            libc::fflush(stdout);
            funlockfile(stdout);
        }
        ManuallyDrop::new(File::from_raw_fd(if descriptor == 1 { 1 } else { 2 }))
    };
    let _ = file.write_all(bytes);
}
