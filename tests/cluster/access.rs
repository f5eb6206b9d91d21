//! Keys, and the errors of a connection that cannot be made.

use std::fmt::{Debug, Display};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use gpulane::{Address, Context, Error, Key, Lane, Worker};
use gpulane_testkit::{Launch, Test, need_ucx, scratch};

use crate::support::swap_addresses;

const KEY: &str = "sixteen bytes or more";
const DIFFERENT_KEY: &str = "it has a different key";

pub fn tests() -> Vec<Test> {
    let test = |name, body: fn()| Test::no_driver(name, body);
    vec![
        test("a_wrong_or_missing_key_is_named", wrong_key),
        test("a_listener_beyond_loopback_needs_a_key", beyond_loopback),
        test("the_key_comes_from_a_file_or_a_variable", key_sources),
        test("the_key_is_never_sent_and_a_replay_fails", replay),
        test("a_listener_that_cannot_prove_the_key_is_refused", impostor),
        test("a_version_a_port_a_name_and_silence_have_their_own_errors", distinct_errors),
        test("silent_callers_do_not_lock_a_listener", silent_callers),
        test("a_host_name_and_ipv6_lead_to_a_listener", names),
        test("one_host_use_loads_no_ucx_and_opens_no_port", one_host),
        test("without_ucx_a_remote_peer_says_what_to_install", no_ucx)
            .env("GPULANE_UCX_PATH", "/nonexistent"),
    ]
}

fn worker(key: Option<&str>) -> Worker {
    worker_on(key, &[Lane::CudaCopy, Lane::Shm, Lane::Ucx])
}

fn worker_on(key: Option<&str>, lanes: &[Lane]) -> Worker {
    let builder = Context::builder().lanes(lanes.iter().copied());
    let builder = key.into_iter().fold(builder, |builder, key| builder.key(Key::from_bytes(key).unwrap()));
    builder.host().unwrap().worker().unwrap()
}

/// A server that says `words` to its first caller, and returns what it hears.
fn mock(words: Vec<u8>) -> (SocketAddr, std::thread::JoinHandle<Vec<u8>>) {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let at = socket.local_addr().unwrap();
    let serve = move || {
        let (mut caller, mut heard) = (socket.accept().unwrap().0, Vec::new());
        caller.write_all(&words).unwrap();
        let _ = caller.read_to_end(&mut heard);
        heard
    };
    (at, std::thread::spawn(serve))
}

/// Version 2's greeting, from a worker with a key.
fn greeting() -> Vec<u8> {
    [&b"GPLG\x02\x00\x01"[..], &[7; 8], &[9; 32]].concat()
}

#[track_caller]
fn assert_key_error<T: Debug>(result: Result<T, Error>, expected: &str) {
    assert!(matches!(&result, Err(Error::Key { reason, .. }) if *reason == expected), "{result:?}");
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T, Error>, expected: &str) {
    assert!(
        matches!(&result, Err(Error::InvalidArgument { reason, .. }) if reason == expected),
        "{result:?}"
    );
}

fn wrong_key() {
    let listener = worker(Some(KEY)).listen("127.0.0.1:0").unwrap();
    let no_key = "it needs a key, and this side has none; set GPULANE_KEY or GPULANE_KEY_FILE";
    for (key, reason) in [(Some("another key, as long"), DIFFERENT_KEY), (None, no_key)] {
        assert_key_error(worker(key).connect_to(listener.local_addr()), reason);
    }
    assert!(!listener.accept().test_for(Duration::from_millis(50)));
    need_ucx();
    let result =
        worker_on(Some("another key, as long"), &[Lane::Ucx]).connect(&listener.worker().address().unwrap());
    assert_key_error(result, DIFFERENT_KEY);
}

fn beyond_loopback() {
    for at in ["0.0.0.0:0", "[::]:0"] {
        let reason =
            format!("listening on {at}, beyond loopback, needs a key: set GPULANE_KEY or GPULANE_KEY_FILE");
        assert_invalid(worker(None).listen(at), &reason);
    }
}

fn key_sources() {
    let (listener, file) = (worker(Some(KEY)).listen("127.0.0.1:0").unwrap(), scratch().join("key"));
    std::fs::write(&file, format!("{KEY}\n")).unwrap();
    for launch in [Launch::new().env("GPULANE_KEY", KEY), Launch::new().env("GPULANE_KEY_FILE", &file)] {
        let mut peer = launch.spawn(|parent| {
            let worker = worker(None);
            assert!(worker.context().has_key());
            worker.connect_to(parent.recv::<SocketAddr>()).unwrap().send(1, vec![5u8]).wait().unwrap();
        });
        peer.send(&listener.local_addr());
        assert_eq!(listener.accept().wait().unwrap().recv(1, vec![0u8]).wait().unwrap().0, [5]);
    }
    Launch::new().env("GPULANE_KEY", "hunter2").spawn(|_| {
        // The message must not repeat the secret.
        let reason = "GPULANE_KEY must have 16 to 4096 bytes; `openssl rand -hex 32` makes a good one";
        assert_invalid(Context::host(), reason);
    });
}

fn replay() {
    let listener = worker(Some(KEY)).listen("127.0.0.1:0").unwrap();
    let call = || {
        let (mut socket, mut greeting) = (TcpStream::connect(listener.local_addr()).unwrap(), vec![0; 47]);
        socket.read_exact(&mut greeting).unwrap();
        (socket, greeting)
    };
    let ((mut first, greeting), (mut second, _)) = (call(), call());
    let (at, heard) = mock([&greeting[..], b"\x08\0\0\0\0"].concat());
    assert_key_error(worker(Some(KEY)).connect_to(at), DIFFERENT_KEY);
    let response = heard.join().unwrap();
    assert!(response.len() == 64 && !response.windows(7).any(|part| part == b"sixteen"));
    // Kind 9 admits, and 8 says that the key is wrong.
    for (socket, kind) in [(&mut first, 9), (&mut second, 8)] {
        let mut answer = [0];
        socket.write_all(&response).and_then(|()| socket.read_exact(&mut answer)).unwrap();
        assert_eq!(answer, [kind]);
    }
}

fn impostor() {
    let (at, _) = mock([&greeting()[..], b"\x09\x40\0\0\0", &[0; 64]].concat());
    assert_key_error(worker(Some(KEY)).connect_to(at), "it could not prove that it has the key");
}

fn distinct_errors() {
    let worker = Context::builder().connect_timeout(Duration::from_secs(1)).host().unwrap().worker().unwrap();
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let fails = |at: &dyn Display, words: &str| {
        let (start, error) = (Instant::now(), worker.connect_to(at).unwrap_err());
        assert!(
            error.to_string().contains(words) && start.elapsed() < Duration::from_secs(5),
            "{at}: {error}"
        );
        error
    };
    let error = fails(&mock(b"GPLG\x01\x00".into()).0, "has version 1");
    assert!(matches!(error, Error::Version { ours: 2, theirs: 1, .. }), "{error:?}");
    let error = fails(&mock(b"SSH-2.0-".into()).0, "not a gpulane listener");
    let other_bytes = "it begins with other bytes than gpulane writes";
    assert!(matches!(error, Error::Malformed { reason, .. } if reason == other_bytes), "{error:?}");
    for (at, start) in [
        (mock(Vec::new()).0.to_string(), "it did not answer in time"),
        (closed.to_string(), "Connection refused"),
        // The resolver refuses an empty label without asking a server.
        ("no..such.invalid:1".into(), "it is no known host and port: "),
    ] {
        let error = fails(&at, start);
        assert!(
            matches!(&error, Error::Unreachable { peer, reason, .. } if *peer == at && reason.starts_with(start)),
            "{error:?}"
        );
    }
}

fn silent_callers() {
    let listener = worker(Some(KEY)).listen("127.0.0.1:0").unwrap();
    let _silent: Vec<_> = (0..200).map(|_| TcpStream::connect(listener.local_addr()).unwrap()).collect();
    worker(Some(KEY)).connect_to(listener.local_addr()).unwrap();
    assert!(std::fs::read_dir("/proc/self/task").unwrap().count() < 150);
}

fn names() {
    need_ucx();
    for host in ["localhost", "[::1]"] {
        let Ok(listener) = worker_on(Some(KEY), &[Lane::Ucx]).listen(format!("{host}:0")) else {
            gpulane_testkit::skip(format!("this machine has no {host}"));
        };
        let peer = worker(Some(KEY)).connect_to(format!("{host}:{}", listener.local_addr().port())).unwrap();
        peer.write(b"hello".to_vec()).wait().unwrap();
        assert_eq!(listener.accept().wait().unwrap().read_exact(vec![0u8; 5]).wait().unwrap(), b"hello");
        assert_eq!(peer.path().lane(), Lane::Ucx);
    }
}

fn one_host() {
    let worker = worker_on(None, &[Lane::Shm, Lane::Ucx]);
    worker.connect(&worker.address().unwrap()).unwrap().flush().wait().unwrap();
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucp"));
    let tcp =
        ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    for file in std::fs::read_dir("/proc/self/fd").unwrap().flatten() {
        let target = std::fs::read_link(file.path()).unwrap_or_default().to_string_lossy().into_owned();
        let Some(inode) = target.strip_prefix("socket:[").and_then(|rest| rest.strip_suffix(']')) else {
            continue;
        };
        assert!(!tcp.concat().lines().any(|line| line.split_whitespace().nth(9) == Some(inode)));
    }
}

fn no_ucx() {
    let mut remote = Launch::new().env("GPULANE_HOST_ID", "elsewhere").spawn(|parent| {
        let worker = worker(Some(KEY));
        swap_addresses(parent, &worker);
        parent.barrier();
    });
    let worker = worker(Some(KEY));
    let address: Address = swap_addresses(&mut remote, &worker);
    let error = worker.connect(&address).unwrap_err();
    assert!(matches!(error, Error::Ucx { .. }) && error.to_string().contains("libucx0"), "{error}");
    remote.barrier();
    worker.connect(&worker.address().unwrap()).unwrap().flush().wait().unwrap();
}
