//! Unix sockets that carry packets and descriptors, and what they tell of the process at the other end.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags};

use crate::cuda_ipc::MAX_DESCRIPTORS;
use crate::transport::close_on_fork::CloseOnFork;

/// The first byte of a packet.
pub(super) mod packet {
    pub const HELLO: u8 = 1;
    pub const REJECT: u8 = 2;
    pub const BELL: u8 = 3;
    pub const DESCRIPTORS: u8 = 4;
}

const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
/// Linux 6.5 has it.
const SO_PEERPIDFD: libc::c_int = 77;

pub(super) fn open(flags: SocketFlags) -> Result<CloseOnFork, Errno> {
    let flags = flags | SocketFlags::CLOEXEC;
    CloseOnFork::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))
}

pub(super) fn send(socket: &OwnedFd, bytes: &[u8], descriptors: &[OwnedFd]) -> Result<(), Errno> {
    let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !borrowed.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&borrowed)) {
        return Err(Errno::MSGSIZE);
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    retry_on_intr(|| net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)).map(drop)
}

/// The next packet's length, which is 0 at the end, and its descriptors. `None` if there is none yet.
pub(super) fn recv(socket: &OwnedFd, bytes: &mut [u8]) -> Result<Option<(usize, Vec<OwnedFd>)>, Errno> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = loop {
        match net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags) {
            Err(Errno::AGAIN) => return Ok(None),
            // A reset is reported once, ahead of the packets that came before it.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            other => break other?.bytes,
        }
    };
    let rights = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok(Some((len, rights.flatten().collect())))
}

/// Waits for an event, or a signal. It fails if the deadline had passed already.
pub(super) fn wait(socket: impl AsFd, until: PollFlags, deadline: Instant) -> io::Result<()> {
    let left = deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
    match rustix::event::poll(&mut [PollFd::new(&socket, until)], Timespec::try_from(left).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause.into()),
    }
}

/// # Safety
/// Any bytes are a valid `T`.
unsafe fn option<T>(socket: &OwnedFd, name: libc::c_int) -> Option<T> {
    let (mut value, mut len) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for them.
    unsafe {
        let status =
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value.as_mut_ptr().cast(), &mut len);
        (status == 0).then(|| value.assume_init())
    }
}

/// rustix's type for this cannot hold the pid 0 that a peer in another PID namespace has.
fn credentials(socket: &OwnedFd) -> Option<libc::ucred> {
    // SAFETY: `ucred` is three integers.
    unsafe { option(socket, libc::SO_PEERCRED) }
}

pub(super) fn is_same_user(socket: &OwnedFd) -> bool {
    credentials(socket).is_some_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// 0 if the peer is in another PID namespace.
pub(super) fn peer_pid(socket: &OwnedFd) -> i32 {
    credentials(socket).map_or(0, |peer| peer.pid)
}

/// A pidfd of the peer. Old kernels give none for a process in another PID namespace.
pub(super) fn peer_process(socket: &OwnedFd) -> Option<OwnedFd> {
    // SAFETY: the option is a new descriptor, which is ours to close.
    let direct = unsafe { option::<libc::c_int>(socket, SO_PEERPIDFD).map(|fd| OwnedFd::from_raw_fd(fd)) };
    direct.or_else(|| rustix::process::pidfd_open(Pid::from_raw(peer_pid(socket))?, PidfdFlags::empty()).ok())
}

/// A process counts as exited only once the driver has torn down its GPU work.
pub(super) fn has_exited(process: &OwnedFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
