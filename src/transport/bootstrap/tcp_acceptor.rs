//! TCP ports that lead to a worker. Threads of their own answer there, so callers need not wait for its progress.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::{Arc, Weak};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, SocketFlags};

use super::handshake;
use crate::process::variable;
use crate::transport::address::{Address, MAX_TCP_ADDRESSES};
use crate::transport::close_on_fork::CloseOnFork;
use crate::transport::config::deadline_after;
use crate::transport::context_info::ContextInfo;
use crate::transport::lanes::CONNECTION_DESCRIPTORS;
use crate::transport::lanes::ucx::{Call, ControlSocket, record};
use crate::transport::refusals;
use crate::transport::runtime::Shared;
use crate::{Error, Result, descriptors, process};

/// Handshakes at one acceptor. Further callers wait in the kernel's queue.
const MAX_PENDING: usize = 128;
/// When the acceptor is full, a handshake that has taken this long makes way.
const SLOW: Duration = Duration::from_secs(1);
const BACKLOG: i32 = 4096;

#[derive(Debug)]
pub(crate) struct TcpAcceptor {
    sockets: Arc<[CloseOnFork]>,
    thread: Option<JoinHandle<()>>,
}

/// What an acceptor's threads know. It does not keep the worker alive.
struct Acceptor {
    worker: Weak<Shared>,
    info: Arc<ContextInfo>,
    address: Address,
    token: u64,
}

impl TcpAcceptor {
    /// Callers get `address`, and their connections go to the listener with this `token`, if it is not 0.
    pub fn open(
        sockets: Vec<TcpListener>,
        worker: &Arc<Shared>,
        address: Address,
        token: u64,
    ) -> Result<Self> {
        let acceptor =
            Arc::new(Acceptor { worker: Arc::downgrade(worker), info: worker.info.clone(), address, token });
        let sockets: Arc<[_]> = sockets.into_iter().map(CloseOnFork::adopt).collect();
        let start = || {
            for socket in &*sockets {
                rustix::io::ioctl_fionbio(socket, true)?;
                net::listen(socket, BACKLOG)?;
            }
            let sockets = sockets.clone();
            Builder::new().name("gpulane-accept".into()).spawn(move || acceptor.accept(&sockets))
        };
        let thread = start().map_err(|cause| Error::io("start listening", cause))?;
        Ok(Self { sockets, thread: Some(thread) })
    }

    /// An acceptor for those who have the worker's address, and that address.
    pub fn on_every_interface(worker: &Arc<Shared>) -> Result<(Self, Address)> {
        let failed = |cause| Error::io("open a TCP port for peers on other hosts", cause);
        let interfaces = if_addrs::get_if_addrs().map_err(failed)?;
        let interfaces =
            interfaces.iter().filter(|interface| interface.is_oper_up() || interface.is_loopback());
        let interfaces: Vec<_> =
            interfaces.map(|interface| (interface.name.as_str(), interface.ip())).collect();
        let devices = variable("UCX_NET_DEVICES").unwrap_or_default();
        let mut failure = ErrorKind::AddrNotAvailable.into();
        // An IPv6 address cannot be bound while it is tentative.
        let bind = |ip| TcpListener::bind((ip, 0)).map_err(|cause| failure = cause).ok();
        let sockets: Vec<_> =
            choose(&interfaces, &devices.to_string_lossy()).into_iter().filter_map(bind).collect();
        let tcp_addresses: Vec<SocketAddr> = sockets.iter().flat_map(TcpListener::local_addr).collect();
        if tcp_addresses.is_empty() {
            return Err(failed(failure));
        }
        let address = worker.address.with_tcp_addresses(tcp_addresses);
        Ok((Self::open(sockets, worker, address.clone(), 0)?, address))
    }
}

/// The addresses of the interfaces that `devices` names; or else of all but loopback; or else of loopback.
fn choose(interfaces: &[(&str, IpAddr)], devices: &str) -> Vec<IpAddr> {
    let those = |wanted: &dyn Fn(&str, IpAddr) -> bool| {
        // A link-local address means nothing without its scope, which differs from host to host.
        let routable = |ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let chosen = interfaces.iter().filter(|&&(name, ip)| routable(ip) && wanted(name, ip));
        let mut chosen: Vec<_> = chosen.map(|&(_, ip)| ip).collect();
        chosen.sort_by_key(IpAddr::is_ipv6);
        chosen.truncate(MAX_TCP_ADDRESSES);
        Some(chosen).filter(|chosen| !chosen.is_empty())
    };
    let is_named = |name: &str| devices.trim_start_matches('^').split(',').any(|device| device == name);
    // UCX reads a leading ^ as "all but".
    those(&|name, _| !devices.starts_with('^') && is_named(name))
        .or_else(|| those(&|name, ip| !ip.is_loopback() && !is_named(name)))
        .or_else(|| those(&|_, _| true))
        .unwrap_or_default()
}

/// A handshake in progress. Its thread holds the only lasting reference.
struct Pending {
    socket: Arc<CloseOnFork>,
    since: Instant,
}

/// The next caller, and its address for the log.
fn accept(socket: &CloseOnFork) -> io::Result<(CloseOnFork, String)> {
    let mut from = None;
    let caller = CloseOnFork::open(|| {
        let (caller, address) = net::acceptfrom_with(socket, SocketFlags::CLOEXEC)?;
        from = address;
        io::Result::Ok(caller)
    })?;
    let from = from.and_then(|address| SocketAddr::try_from(address).ok());
    Ok((caller, from.map_or_else(|| "a caller".into(), |address| address.to_string())))
}

impl Acceptor {
    fn accept(self: Arc<Self>, sockets: &[CloseOnFork]) {
        let mut pending: VecDeque<Weak<Pending>> = VecDeque::new();
        loop {
            let mut all: Vec<_> = sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
            let _ = rustix::event::poll(&mut all, None);
            if all.iter().any(|socket| socket.revents().contains(PollFlags::HUP)) {
                return;
            }
            pending.retain(|handshake| handshake.strong_count() > 0);
            let room = descriptors::check(CONNECTION_DESCRIPTORS, "take a connection");
            // A handshake that ends may give its descriptor back, so a shortage is not final while there is one.
            if pending.len() >= MAX_PENDING || (room.is_err() && !pending.is_empty()) {
                let oldest = pending.front().and_then(Weak::upgrade);
                if let Some(slow) = oldest.filter(|handshake| handshake.since.elapsed() > SLOW) {
                    let _ = net::shutdown(&slow.socket, net::Shutdown::Both);
                }
                std::thread::sleep(Duration::from_micros(200));
                continue;
            }
            for socket in sockets {
                let answered = match &room {
                    Ok(()) => self.start_greeting(socket).map(|handshake| pending.push_back(handshake)),
                    Err(shortage) => descriptors::with_spare(|| self.refuse(socket, shortage)),
                };
                // If accepting failed, the caller is still there at the next poll.
                if answered.is_err_and(|cause| cause.kind() != ErrorKind::WouldBlock) {
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        }
    }

    fn refuse(&self, socket: &CloseOnFork, shortage: &Error) -> io::Result<()> {
        let (caller, from) = accept(socket)?;
        refusals::log(from, shortage);
        handshake::refuse(&ControlSocket::new(caller), self.address.worker());
        Ok(())
    }

    fn start_greeting(self: &Arc<Self>, socket: &CloseOnFork) -> io::Result<Weak<Pending>> {
        let ((caller, from), acceptor) = (accept(socket)?, self.clone());
        let pending = Arc::new(Pending { socket: caller.into(), since: Instant::now() });
        let handshake = Arc::downgrade(&pending);
        Builder::new().name("gpulane-auth".into()).spawn(move || acceptor.greet(pending, &from))?;
        Ok(handshake)
    }

    fn greet(&self, pending: Arc<Pending>, from: &str) -> Option<()> {
        let (config, mut control) = (&self.info.config, ControlSocket::new(pending.socket.clone()));
        let deadline = deadline_after(config.connect_timeout);
        control.keep_alive(config.keep_alive).ok()?;
        let log = |cause: io::Error| match cause.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => refusals::log(
                from,
                "it gave no proof of the key; it may have none, or another version of gpulane",
            ),
            ErrorKind::TimedOut => refusals::log(from, "it did not prove the key in time"),
            _ => refusals::log(from, cause),
        };
        handshake::admit(&mut control, config.key.as_ref(), self.token, &self.address, deadline)
            .map_err(log)
            .ok()?
            .then_some(())?;
        // A caller with the key is not hurried: it may be starting UCX. One on this host hangs up instead.
        drop(pending);
        let (_, body) = control.read_record(deadline).ok().filter(|&(kind, _)| kind == record::CALL)?;
        let mut call = Call::decode(&body)?;
        call.hello.token = self.token;
        let (_running, worker) = (process::running(), self.worker.upgrade()?);
        worker.signal.watch(&control).ok()?;
        worker.lock().answer(control, call);
        Some(())
    }
}

impl Drop for TcpAcceptor {
    fn drop(&mut self) {
        if process::is_fork() {
            return std::mem::forget(self.thread.take());
        }
        self.sockets.iter().for_each(|socket| _ = net::shutdown(socket, net::Shutdown::Both));
        crate::may_block::check("joining a thread");
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[test]
fn it_listens_on_the_interfaces_that_ucx_may_use() {
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let all = [("lo", "127.0.0.1"), ("eth0", "fe80::1"), ("eth0", "fd00::1"), ("ib0", "10.0.0.1")];
    let all = all.map(|(name, text)| (name, ip(text)));
    assert_eq!(choose(&all, "lo"), [ip("127.0.0.1")]);
    assert_eq!(choose(&all, "mlx5_0:1,eth0"), [ip("fd00::1")]);
    assert_eq!(choose(&all, "mlx5_0:1"), [ip("10.0.0.1"), ip("fd00::1")]);
    assert_eq!(choose(&all, "^eth0"), [ip("10.0.0.1")]);
    assert_eq!(choose(&all[..2], ""), [ip("127.0.0.1")]);
}
