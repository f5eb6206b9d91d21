//! Where processes of one host meet.
//!
//! A worker listens on an abstract socket, which leaves nothing on disk, and for peers in other network namespaces
//! also in a directory. The caller's first packet carries its address and the ring, so it can send without waiting.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, RecvFlags, SocketAddrUnix, SocketFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Link;
use super::ring::{RING_SIZES, Ring, Segment};
use super::shm::ShmLink;
use super::socket::{self, packet};
use super::ucx::{Call, ControlSocket, MAX_RECORD, record};
use crate::memory::SharedMemory;
use crate::transport::address::Address;
use crate::transport::close_on_fork::CloseOnFork;
use crate::transport::config::Config;
use crate::transport::protocol::{VERSION, WorkerId};
use crate::transport::refusals;
use crate::transport::signal::Signal;
use crate::{Error, Result, descriptors};

/// Callers that have not yet said who they are. Past this the oldest is dropped.
const MAX_PENDING: usize = 256;
const BACKLOG: i32 = 4096;
const PREFIX: &str = "gpulane-";
/// What a connection opens at each side: its socket, the peer's pidfd, and for a moment the ring's memory.
pub(crate) const CONNECTION_DESCRIPTORS: usize = 3;
/// How long a caller waits for the verdict of a peer that may be short of descriptors. One that is stopped gives none.
const VERDICT_PATIENCE: Duration = Duration::from_secs(1);

/// Who is connecting, and to what.
pub(crate) struct Hello {
    pub address: Address,
    /// Pairs the byte streams of two endpoints.
    pub pair_index: u64,
    /// The listener that was asked for, or 0.
    pub token: u64,
}

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct HelloHead {
    kind: u8,
    version: u16,
    pair_index: u64,
    token: u64,
}

/// Why a worker turned a caller away.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Rejection {
    Version(u16),
    OtherUser,
    Unusable,
    /// One of the two sides cannot make the connection, as when it lacks UCX or descriptors.
    Reason(String),
}

impl Rejection {
    /// Room for a Unix acceptor's longest refusal.
    pub(super) const MAX_BYTES: usize = 256;

    /// From the body of a refusal record.
    pub fn in_words(text: &[u8]) -> Self {
        Self::Reason(format!("it says: {}", String::from_utf8_lossy(text).replace(char::is_control, " ")))
    }

    fn encode(self) -> Vec<u8> {
        match self {
            Self::Version(version) => [&[packet::REJECT, 0][..], &version.to_le_bytes()].concat(),
            Self::OtherUser => vec![packet::REJECT, 1],
            Self::Unusable | Self::Reason(_) => vec![packet::REJECT, 2],
        }
    }

    /// `None` if the packet is of another kind.
    pub(super) fn decode(packet: &[u8]) -> Option<Self> {
        Some(match *packet {
            [packet::REJECT, 0, low, high] => Self::Version(u16::from_le_bytes([low, high])),
            [packet::REJECT, 1] => Self::OtherUser,
            [packet::REJECT, ..] => Self::Unusable,
            [record::REFUSAL, _, _, _, _, ref text @ ..] => Self::in_words(text),
            _ => return None,
        })
    }

    /// For the log of the side that refuses.
    fn cause(&self) -> &str {
        match self {
            Self::Version(_) => "it has another version of the protocol",
            Self::OtherUser => "it belongs to another user",
            Self::Unusable => "its greeting is malformed, or its shared memory cannot be mapped",
            Self::Reason(reason) => reason,
        }
    }

    pub fn error(self, peer: &Address) -> Error {
        match self {
            Self::Version(theirs) => Error::Version { what: "the peer's protocol", ours: VERSION, theirs },
            Self::OtherUser => {
                peer.unreachable("it belongs to another user; give both sides one GPULANE_KEY")
            }
            Self::Reason(reason) => peer.unreachable(reason),
            Self::Unusable => {
                peer.unreachable("it could not take the connection; it may be out of files or memory")
            }
        }
    }
}

fn socket_name(worker: WorkerId) -> String {
    format!("{PREFIX}{worker}")
}

fn connect(to: &SocketAddrUnix, timeout: Duration) -> Result<CloseOnFork, Errno> {
    let socket = socket::open(SocketFlags::empty())?;
    set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
    retry_on_intr(|| net::connect(&socket, to)).map(|()| socket)
}

/// The socket of a worker of this user. Fails with [`Error::Unreachable`] if it cannot be reached from here.
fn reach(peer: &Address, timeout: Duration, directory: Option<&Path>) -> Result<CloseOnFork> {
    descriptors::check(CONNECTION_DESCRIPTORS, "connect")?;
    let name = socket_name(peer.worker());
    let mut connected =
        SocketAddrUnix::new_abstract_name(name.as_bytes()).and_then(|to| connect(&to, timeout));
    if let (Err(Errno::CONNREFUSED), Some(directory)) = (&connected, directory) {
        connected = SocketAddrUnix::new(directory.join(&name)).and_then(|to| connect(&to, timeout));
    }
    let socket = connected.map_err(|cause| match cause {
        Errno::CONNREFUSED | Errno::NOENT => peer.unreachable(
            "its socket is not here: it has ended, or is in another container (share a GPULANE_SOCKET_DIR or a GPULANE_KEY with it)",
        ),
        Errno::AGAIN => Error::Timeout,
        cause => Error::io(format!("connect to {peer}"), cause),
    })?;
    if !socket::is_same_user(&socket) {
        return Err(Rejection::OtherUser.error(peer));
    }
    Ok(socket)
}

/// How long to wait for a refusal. A worker answers only when it makes progress, so a caller waits only if one is likely.
fn patience(socket: &OwnedFd, config: &Config) -> Duration {
    match descriptors::may_be_short(socket::peer_pid(socket)) {
        true => VERDICT_PATIENCE.min(config.connect_timeout),
        false => Duration::ZERO,
    }
}

/// For the ucx lane without a key. UCX then keeps to loopback, so a socket directory would not help.
///
/// Also says how long to wait for the answer to a call.
pub(crate) fn connect_unix_for_ucx(peer: &Address, config: &Config) -> Result<(ControlSocket, Duration)> {
    let socket = reach(peer, config.connect_timeout, None)?;
    let patience = patience(&socket, config);
    Ok((ControlSocket::new(socket), patience))
}

/// The peer's refusal, if that is the first packet to come within `patience`.
fn refusal(socket: &OwnedFd, patience: Duration) -> Option<Rejection> {
    let (deadline, mut bytes) = (Instant::now() + patience, [0; Rejection::MAX_BYTES]);
    loop {
        match net::recv(socket, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((len, _)) => return Rejection::decode(&bytes[..len]),
            // A reset is reported once, ahead of the packets that came before it.
            Err(Errno::CONNRESET) => {}
            Err(Errno::AGAIN) => socket::wait(socket, PollFlags::IN, deadline).ok()?,
            Err(_) => return None,
        }
    }
}

/// Connects to a worker of this host.
pub(crate) fn connect_unix(
    peer: &Address,
    hello: &Hello,
    config: &Config,
    signal: &Signal,
) -> Result<Box<dyn Link>> {
    let socket = reach(peer, config.connect_timeout, config.socket_dir.as_deref())?;
    let (memory, descriptor) = SharedMemory::create(Segment::size(config.ring_size()))?;
    let ring = Ring::new(Segment::shared(memory).map_err(Error::invalid)?, 0);
    let head =
        HelloHead { kind: packet::HELLO, version: VERSION, pair_index: hello.pair_index, token: hello.token };
    let sent = socket::send(&socket, &[head.as_bytes(), &hello.address.to_bytes()].concat(), &[descriptor]);
    if let Some(rejection) = refusal(&socket, sent.map_or(Duration::ZERO, |()| patience(&socket, config))) {
        return Err(rejection.error(peer));
    }
    sent.map_err(|cause| peer.unreachable(format!("it hung up: {cause}")))?;
    signal.watch(&socket)?;
    ShmLink::open(ring, socket, signal)
}

/// A worker's listening sockets.
pub(crate) struct UnixAcceptor {
    listeners: Vec<CloseOnFork>,
    file: Option<PathBuf>,
    pending: VecDeque<(CloseOnFork, Instant)>,
    /// Accepting failed, even to refuse the caller, and no event will say when to try again.
    stalled: bool,
    /// Callers that want the ucx lane.
    calls: Vec<(ControlSocket, Call)>,
}

impl UnixAcceptor {
    pub fn open(worker: WorkerId, directory: Option<&Path>, signal: &Signal) -> Result<Self> {
        let listen = |at: Result<SocketAddrUnix, Errno>| {
            let socket = socket::open(SocketFlags::NONBLOCK)?;
            net::bind(&socket, &at?).and_then(|()| net::listen(&socket, BACKLOG)).map(|()| socket)
        };
        let name = socket_name(worker);
        let first = listen(SocketAddrUnix::new_abstract_name(name.as_bytes()));
        let listeners = vec![first.map_err(|cause| Error::io("listen on a Unix socket", cause))?];
        let mut unix_acceptor =
            Self { listeners, file: None, pending: VecDeque::new(), stalled: false, calls: Vec::new() };
        if let Some(directory) = directory {
            sweep(directory);
            // It gets its name once it listens, or another process's sweep could take it for a dead one.
            let (hidden, file) = (directory.join(format!(".{worker}")), directory.join(name));
            let named = |socket| rustix::fs::rename(&hidden, &file).map(|()| socket);
            let failed =
                |cause| Error::io(format!("listen in GPULANE_SOCKET_DIR ({})", directory.display()), cause);
            unix_acceptor
                .listeners
                .push(listen(SocketAddrUnix::new(&hidden)).and_then(named).map_err(failed)?);
            unix_acceptor.file = Some(file);
        }
        unix_acceptor.listeners.iter().try_for_each(|listener| signal.watch(listener))?;
        Ok(unix_acceptor)
    }

    /// Whether [`admit`](Self::admit) has work, given the descriptors that are `ready`.
    pub fn is_due(&self, ready: &[RawFd]) -> bool {
        self.wants_tick() || self.listeners.iter().any(|listener| ready.contains(&listener.as_raw_fd()))
    }

    pub fn take_calls(&mut self) -> Vec<(ControlSocket, Call)> {
        std::mem::take(&mut self.calls)
    }

    pub fn wants_tick(&self) -> bool {
        self.stalled || !self.pending.is_empty()
    }

    /// The callers that have said who they are. Those that stay silent for `patience` are dropped.
    pub fn admit(&mut self, signal: &Signal, patience: Duration) -> Vec<(Hello, Box<dyn Link>)> {
        let (mut admitted, mut bytes) = (Vec::new(), vec![0; size_of::<HelloHead>() + MAX_RECORD]);
        let mut greet = |socket: CloseOnFork, since: Instant, pending: &mut VecDeque<_>| {
            match socket::recv(&socket, &mut bytes) {
                Ok(Some((len @ 1.., _))) if bytes[0] == record::CALL && socket::is_same_user(&socket) => {
                    self.calls.extend(
                        Call::from_packet(&bytes[..len]).map(|call| (ControlSocket::new(socket), call)),
                    );
                    signal.raise(None);
                }
                Ok(Some((len, descriptors))) => match understand(&socket, &bytes[..len], &descriptors) {
                    Ok((hello, ring)) => {
                        // The caller may be waiting to see whether it is refused.
                        let _ = socket::send(&socket, &[packet::BELL], &[]);
                        admitted.extend(ShmLink::open(ring, socket, signal).map(|link| (hello, link)))
                    }
                    // A caller that hangs up unheard, as `sweep` does, has not been refused.
                    Err(_) if len == 0 => {}
                    Err(rejection) => {
                        refusals::log(caller(&socket), rejection.cause());
                        let _ = socket::send(&socket, &rejection.encode(), &[]);
                    }
                },
                Ok(None) if since.elapsed() < patience => pending.push_back((socket, since)),
                _ => {}
            }
            if pending.len() > MAX_PENDING {
                pending.pop_front();
            }
        };
        for (socket, since) in std::mem::take(&mut self.pending) {
            greet(socket, since, &mut self.pending);
        }
        self.stalled = false;
        for listener in &self.listeners {
            let end = (0..BACKLOG).try_for_each(|_| {
                if let Some(socket) = accept(listener)?
                    && signal.watch(&socket).is_ok()
                {
                    greet(socket, Instant::now(), &mut self.pending);
                }
                Ok(())
            });
            self.stalled |= end != Err(Errno::AGAIN);
        }
        admitted
    }
}

fn caller(socket: &OwnedFd) -> String {
    format!("process {} of this host", socket::peer_pid(socket))
}

/// The next caller, or `None` if it was refused for lack of descriptors.
fn accept(listener: &OwnedFd) -> Result<Option<CloseOnFork>, Errno> {
    let accept = || CloseOnFork::open(|| net::accept_with(listener, SocketFlags::CLOEXEC));
    let Err(error) = descriptors::check(CONNECTION_DESCRIPTORS, "take a connection") else {
        return accept().map(Some);
    };
    descriptors::with_spare(|| {
        let socket = accept()?;
        refusals::log(caller(&socket), &error);
        ControlSocket::new(socket).refuse(&error);
        Ok(None)
    })
}

fn understand(socket: &OwnedFd, bytes: &[u8], descriptors: &[OwnedFd]) -> Result<(Hello, Ring), Rejection> {
    if !socket::is_same_user(socket) {
        return Err(Rejection::OtherUser);
    }
    let (head, address) = HelloHead::read_from_prefix(bytes).map_err(|_| Rejection::Unusable)?;
    if (head.kind, head.version) != (packet::HELLO, VERSION) {
        return Err(Rejection::Version(VERSION));
    }
    let open = || {
        let memory = SharedMemory::open(descriptors.first()?, Segment::size(*RING_SIZES.end())).ok()?;
        let hello = Hello {
            address: Address::from_bytes(address).ok()?,
            pair_index: head.pair_index,
            token: head.token,
        };
        Some((hello, Ring::new(Segment::shared(memory).ok()?, 1)))
    };
    open().ok_or(Rejection::Unusable)
}

/// Removes the sockets of workers that were killed.
fn sweep(directory: &Path) {
    use std::os::unix::fs::FileTypeExt;
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        let ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_socket());
        let call = || SocketAddrUnix::new(entry.path()).and_then(|to| connect(&to, Duration::from_millis(1)));
        if ours && call().err() == Some(Errno::CONNREFUSED) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

impl Drop for UnixAcceptor {
    fn drop(&mut self) {
        // A child made by a bare `clone` may hold the sockets open, and callers would wait for it.
        for listener in &self.listeners {
            let _ = net::shutdown(listener, net::Shutdown::Both);
        }
        let _ = self.file.as_ref().map(std::fs::remove_file);
    }
}
