//! Servers, and programs that use them.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use gpulane_testkit::{Channel, Launch, Peer, Server, program, scratch};

pub const KEY: &str = "the key of the tests' own servers";

pub fn gpulane() -> Command {
    Command::new(program("gpulane"))
}

pub fn serve(flags: &[&str]) -> Server {
    Server::start(gpulane().env("XDG_CACHE_HOME", scratch()), "127.0.0.1", flags)
}

/// Starts `entry` on the GPUs of `map`. Its standard error goes to [`log`].
pub fn start(launch: Launch, map: &str, entry: fn(&mut Channel)) -> Peer {
    let (script, log) = (r#"exec "$@" 2>"$0""#, scratch().join("log"));
    let wrapper = ["sh", "-c", script].map(Into::into).into_iter().chain([log, program("gpulane")]);
    launch.under(wrapper.chain(["run", "--debug", "--devices", map, "--"].map(Into::into))).spawn(entry)
}

pub fn log() -> String {
    fs::read_to_string(scratch().join("log")).unwrap()
}

/// Runs `entry` to its end, and gives its log.
pub fn run_on(map: &str, entry: fn(&mut Channel)) -> String {
    let peer = std::panic::AssertUnwindSafe(start(Launch::new(), map, entry));
    assert!(std::panic::catch_unwind(move || { peer }.0.join()).is_ok(), "{}", log());
    log()
}

/// The same, on the first GPU of a new server.
pub fn run(entry: fn(&mut Channel)) -> String {
    let server = serve(&[]);
    run_on(&format!("{}/0", server.at), entry)
}

/// The round trips, the bytes sent and the bytes received in a log.
pub fn traffic(log: &str) -> [usize; 3] {
    let line = log.lines().find(|line| line.contains("round trips")).expect(log);
    line.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<_>>().try_into().unwrap()
}

pub fn sessions(server: &Server) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{}/task", server.child.id())).unwrap().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "not in time: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
