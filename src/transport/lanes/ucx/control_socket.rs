//! The socket on which a connection of the ucx lane begins, and the records that cross it.
//!
//! A record is a kind byte, a 32-bit length and that many bytes. All numbers are little-endian.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::connection::Pass;
use crate::transport::address::Address;
use crate::transport::close_on_fork::CloseOnFork;
use crate::transport::lanes::{Hello, Rejection, socket};
use crate::transport::protocol::VERSION;

/// Room for two addresses: ours, and UCX's with hundreds of devices.
pub(crate) const MAX_RECORD: usize = Address::MAX_BYTES + (64 << 10);
const RECORD_HEAD: usize = 5;

/// Kinds of record.
pub(crate) mod record {
    /// A [`Call`](super::Call). It can be the first packet at a Unix acceptor, whose own kinds are 1 to 4.
    pub const CALL: u8 = 5;
    /// The [`Contact`](super::Contact) of the side that was called.
    pub const WELCOME: u8 = 6;
    /// Why not, in words. A Unix acceptor sends it on any lane.
    pub const REFUSAL: u8 = 7;
    pub const WRONG_KEY: u8 = 8;
    /// An acceptor's proof of the key, its token and its worker's address.
    pub const ADMISSION: u8 = 9;
}

/// How to reach one end of a connection through UCX.
#[derive(Debug, PartialEq)]
pub(super) struct Contact {
    pub pass: Pass,
    pub takes_gpu_memory: bool,
    pub ucx_address: Vec<u8>,
}

impl Contact {
    pub fn encode(&self) -> Vec<u8> {
        [self.pass.as_bytes(), &[self.takes_gpu_memory.into()], &self.ucx_address].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (pass, rest) = Pass::read_from_prefix(bytes).ok()?;
        let (flags, ucx_address) = rest.split_first().filter(|(_, address)| !address.is_empty())?;
        Some(Self { pass, takes_gpu_memory: flags & 1 != 0, ucx_address: ucx_address.into() })
    }
}

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct CallHead {
    version: u16,
    pair_index: u64,
    token: u64,
    address_len: u32,
}

/// An admitted peer's request for a connection.
pub(crate) struct Call {
    pub hello: Hello,
    pub(super) contact: Contact,
}

impl Call {
    pub(super) fn encode(hello: &Hello, contact: &Contact) -> Vec<u8> {
        let (&Hello { pair_index, token, .. }, address) = (hello, hello.address.to_bytes());
        let head = CallHead { version: VERSION, pair_index, token, address_len: address.len() as u32 };
        [head.as_bytes(), &address, &contact.encode()].concat()
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        let (head, rest) =
            CallHead::read_from_prefix(body).ok().filter(|(head, _)| { head.version } == VERSION)?;
        let (address, contact) = rest.split_at_checked(head.address_len as usize)?;
        let hello = Hello {
            address: Address::from_bytes(address).ok()?,
            pair_index: head.pair_index,
            token: head.token,
        };
        Some(Self { hello, contact: Contact::decode(contact)? })
    }

    /// From a whole record.
    pub fn from_packet(packet: &[u8]) -> Option<Self> {
        Self::decode(packet.get(RECORD_HEAD..)?)
    }
}

/// A TCP socket, or a Unix one with a record in each packet.
pub(crate) struct ControlSocket {
    socket: Arc<CloseOnFork>,
    unread: Vec<u8>,
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl ControlSocket {
    pub fn new(socket: impl Into<Arc<CloseOnFork>>) -> Self {
        Self { socket: socket.into(), unread: Vec::new() }
    }

    pub fn connect(to: &SocketAddr, deadline: Instant) -> io::Result<Self> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let control =
            Self::new(CloseOnFork::open(|| net::socket_with(family, SocketType::STREAM, flags, None))?);
        // A socket can get the very port that it calls, if nothing listens there, and reach itself. A listener may still take that.
        sockopt::set_socket_reuseaddr(&control, true)?;
        loop {
            // Asking again gives the result of the first call.
            match net::connect(&control, to) {
                Ok(()) | Err(Errno::ISCONN) if net::getsockname(&control)? == (*to).into() => {
                    return Err(Errno::CONNREFUSED.into());
                }
                Ok(()) | Err(Errno::ISCONN) => return Ok(control),
                Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => {
                    control.wait(PollFlags::OUT, deadline)?
                }
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    /// Another handle on the socket, to wait for it while its reader is locked away.
    pub(super) fn share(&self) -> Self {
        Self::new(self.socket.clone())
    }

    /// Has a TCP socket fail within `time` of the peer's host going silent.
    pub fn keep_alive(&self, time: Duration) -> io::Result<()> {
        const SECOND: Duration = Duration::from_secs(1);
        sockopt::set_tcp_nodelay(self, true)?;
        sockopt::set_tcp_keepidle(self, Duration::from_secs(time.as_secs() / 4).max(SECOND))?;
        sockopt::set_tcp_keepintvl(self, SECOND)?;
        // The kernel compares the silence with this only at each probe, and its timers run a little late.
        sockopt::set_tcp_user_timeout(self, (time - SECOND * 3 / 2).as_millis() as u32)?;
        Ok(sockopt::set_socket_keepalive(self, true)?)
    }

    /// The peer sees the end at once, even if a child process holds the socket.
    pub fn hang_up(&self) {
        let _ = net::shutdown(self, net::Shutdown::Both);
    }

    pub fn wait(&self, until: PollFlags, deadline: Instant) -> io::Result<()> {
        socket::wait(self, until, deadline)
    }

    pub fn write(&self, mut bytes: &[u8], deadline: Instant) -> io::Result<()> {
        while !bytes.is_empty() {
            match net::send(self, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, deadline)?,
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }

    pub fn write_record(&self, kind: u8, body: &[u8], deadline: Instant) -> io::Result<()> {
        self.write(&[&[kind][..], &(body.len() as u32).to_le_bytes(), body].concat(), deadline)
    }

    /// Tells a caller why it gets no connection.
    pub fn refuse(&self, cause: impl std::fmt::Display) {
        let _ = self.write_record(record::REFUSAL, cause.to_string().as_bytes(), Instant::now());
    }

    /// Why a write failed: the peer's refusal, if it sent one before it hung up.
    pub fn explain(&mut self, cause: io::Error) -> Rejection {
        match self.try_read_record() {
            Ok(Some((record::REFUSAL, text))) => Rejection::in_words(&text),
            _ => Rejection::Reason(format!("it hung up: {cause}")),
        }
    }

    /// Reads what has come, and says whether there was anything. The end is an error.
    fn fill(&mut self) -> io::Result<bool> {
        // A packet is read whole or lost.
        let mut room = Vec::with_capacity(RECORD_HEAD + MAX_RECORD);
        match net::recv(&*self, rustix::buffer::spare_capacity(&mut room), RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
            // A reset is reported once, ahead of the packets that came before it.
            Ok(_) | Err(Errno::INTR | Errno::CONNRESET) => self.unread.extend(room),
            Err(Errno::AGAIN) => return Ok(false),
            Err(cause) => return Err(cause.into()),
        }
        Ok(true)
    }

    /// What has come and was not taken, even if the socket has since ended.
    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// Waits until at least `len` bytes are [`unread`](Self::unread).
    pub fn expect(&mut self, len: usize, deadline: Instant) -> io::Result<()> {
        while self.unread.len() < len {
            self.wait(PollFlags::IN, deadline)?;
            self.fill()?;
        }
        Ok(())
    }

    pub fn read<T: FromBytes>(&mut self, deadline: Instant) -> io::Result<T> {
        self.expect(size_of::<T>(), deadline)?;
        let value = T::read_from_bytes(self.unread.drain(..size_of::<T>()).as_slice()).ok();
        Ok(value.ok_or(ErrorKind::InvalidData)?)
    }

    /// The kind and the body of the next record, if all of it has come.
    pub fn try_read_record(&mut self) -> io::Result<Option<(u8, Vec<u8>)>> {
        loop {
            if let Some((&[kind, a, b, c, d], rest)) = self.unread.split_first_chunk() {
                let len = u32::from_le_bytes([a, b, c, d]) as usize;
                if len > MAX_RECORD {
                    return Err(io::Error::new(ErrorKind::InvalidData, "it sent an oversized record"));
                }
                if let Some(body) = rest.get(..len).map(<[u8]>::to_vec) {
                    self.unread = rest[len..].into();
                    return Ok(Some((kind, body)));
                }
            }
            if !self.fill()? {
                return Ok(None);
            }
        }
    }

    pub fn read_record(&mut self, deadline: Instant) -> io::Result<(u8, Vec<u8>)> {
        loop {
            match self.try_read_record()? {
                Some(record) => return Ok(record),
                None => self.wait(PollFlags::IN, deadline)?,
            }
        }
    }
}

#[test]
fn the_records_of_version_2_are_unchanged() {
    let address = crate::Context::host().unwrap().worker().unwrap().shared().address.clone();
    let contact =
        Contact { pass: Pass { conn: 3, secret: 4 }, takes_gpu_memory: true, ucx_address: b"ucx".into() };
    let (bytes, (ours, mut theirs)) = (address.to_bytes(), std::os::unix::net::UnixStream::pair().unwrap());
    let body = Call::encode(&Hello { address, pair_index: 1, token: 2 }, &contact);
    ControlSocket::new(CloseOnFork::adopt(ours)).write_record(record::CALL, &body, Instant::now()).unwrap();
    let (mut written, len) = (Vec::new(), |bytes: &[u8]| (bytes.len() as u32).to_le_bytes());
    io::Read::read_to_end(&mut theirs, &mut written).unwrap();
    let (numbers, pass) = ([1u64, 2], [3u64, 4, 0]);
    let expected: [&[u8]; 8] =
        [&[5], &len(&body), &[2, 0], numbers.as_bytes(), &len(&bytes), &bytes, pass.as_bytes(), b"\x01ucx"];
    assert_eq!(written, expected.concat());
    assert_eq!(Call::from_packet(&written).unwrap().contact, contact);
    assert!((0..body.len() - 2).all(|len| Call::decode(&body[..len]).is_none()));
}
