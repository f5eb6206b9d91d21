//! Connecting near the limit of file descriptors.

use std::fs::File;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use gpulane::{Context, Endpoint, Result, Worker};
use gpulane_testkit::{Channel, Network, Peer, Test, need_ucx};
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::loading::use_ucx;
use crate::support::swap_addresses;

const HANG: Duration = Duration::from_secs(30);
/// What gpulane leaves to the program under a small limit.
const RESERVE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Short {
    Server,
    Caller,
    /// The server's program has taken every descriptor, the reserve too.
    Exhausted,
}

pub fn tests() -> Vec<Test> {
    let mut tests = vec![Test::no_driver("descriptors::ucx_outlives_an_accept_that_fails", accept_fails)];
    for (lane, key) in [("shm", ""), ("ucx", ""), ("ucx", Network::KEY)] {
        for (way, by_port) in [("port", true), ("address", false)] {
            for short in [Short::Server, Short::Caller, Short::Exhausted] {
                let keyed = if key.is_empty() { "" } else { "_with_a_key" };
                let name = format!("descriptors::{lane}{keyed}::by_{way}::{short:?}").to_lowercase();
                let body = move || {
                    (lane == "ucx").then(need_ucx);
                    // Too few to start UCX, and enough for some connections.
                    [RESERVE + 6, RESERVE + 60].into_iter().for_each(|free| refusal(by_port, short, free));
                };
                tests.push(Test::no_driver(name, body).env("GPULANE_LANES", lane).env("GPULANE_KEY", key));
            }
        }
    }
    tests
}

/// Lowers the limit so that about this many more files can be opened.
fn leave(free: usize) {
    let open = std::fs::read_dir("/proc/self/fd").unwrap().count();
    let limit = Rlimit { current: Some((open + free) as u64), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

fn take_all() -> Vec<File> {
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Something of gpulane's may be open for a moment.
fn assert_reserve_is_free() {
    let free = take_all().len();
    assert!(free >= RESERVE - 2, "only {free} descriptors are free");
}

fn server(parent: &mut Channel) {
    let worker = Context::host().unwrap().worker().unwrap();
    let (listener, limit) = (worker.listen("127.0.0.1:0").unwrap(), getrlimit(Resource::Nofile));
    swap_addresses(parent, &worker);
    let (free, takes_all): (Option<usize>, bool) = parent.recv();
    free.into_iter().for_each(leave);
    let taken = takes_all.then(take_all);
    parent.send(&listener.local_addr());
    for _ in 0..parent.recv::<usize>() {
        worker.recv(0, ()).wait_timeout(HANG).unwrap();
    }
    if taken.is_none() && free.is_some() {
        assert_reserve_is_free();
    }
    setrlimit(Resource::Nofile, limit).unwrap();
    parent.barrier();
    worker.recv(1, ()).wait_timeout(HANG).unwrap();
    parent.barrier();
}

/// Connects until that is refused. Every connection that was granted must deliver, and the refusal must not be final.
fn refusal(by_port: bool, short: Short, free: usize) {
    let (mut other, worker) = (Peer::spawn(server), Context::host().unwrap().worker().unwrap());
    let (address, limit) = (swap_addresses(&mut other, &worker), getrlimit(Resource::Nofile));
    other.send(&((short != Short::Caller).then_some(free), short == Short::Exhausted));
    let port: SocketAddr = other.recv();
    if short == Short::Caller {
        leave(free);
    }
    let call = |worker: &Worker, tag| -> Result<Endpoint> {
        let peer = if by_port { worker.connect_to(port) } else { worker.connect(&address) }?;
        // On a busy machine the refusal may come after `connect` has stopped waiting for it.
        peer.send(tag, ()).wait_timeout(HANG)?;
        peer.flush().wait_timeout(HANG)?;
        Ok(peer)
    };
    let mut granted = Vec::new();
    let error = (0..=free).try_for_each(|_| call(&worker, 0).map(|peer| granted.push(peer))).unwrap_err();
    assert!(error.to_string().contains("file descriptors (see ulimit -n)"), "{error}");
    assert!(granted.len() > 5 || free < 2 * RESERVE || short == Short::Exhausted, "{}", granted.len());
    if short == Short::Caller {
        assert_reserve_is_free();
        setrlimit(Resource::Nofile, limit).unwrap();
    }
    other.send(&granted.len());
    other.barrier();
    let _last = call(&worker, 1).unwrap();
    other.barrier();
}

/// A peer's UCX may connect to ours long after it was admitted, when the program has no descriptor left.
fn accept_fails() {
    let (worker, limit) = (use_ucx(), getrlimit(Resource::Nofile));
    // Without a key or a listener, this process's only TCP port is UCX's.
    let port = |number| {
        // SAFETY: a number that is not open only makes the calls fail.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        net::sockopt::socket_acceptconn(socket).ok()?.then_some(())?;
        SocketAddr::try_from(net::getsockname(socket).ok()?).ok()
    };
    let port = (0..256).find_map(port).unwrap();
    let early = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    leave(0);
    let taken = take_all();
    net::connect(&early, &port).unwrap();
    // UCX's thread gives no sign that it has tried. If it is late, the test only proves less.
    std::thread::sleep(Duration::from_millis(200));
    setrlimit(Resource::Nofile, limit).unwrap();
    drop(taken);
    TcpStream::connect(port).expect("UCX has closed its port");
    let caller = Context::builder().lanes([gpulane::Lane::Ucx]).host().unwrap().worker().unwrap();
    let _peer = caller.connect(&worker.address().unwrap()).inspect(|peer| drop(peer.send(2, ()))).unwrap();
    worker.recv(2, ()).wait_timeout(HANG).unwrap();
}
