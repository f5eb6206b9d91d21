//! The link between two processes of one host: a ring for frames, and a socket for descriptors, wake-ups and death.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use super::ring::Ring;
use super::socket::{self, packet};
use super::unix_acceptor::Rejection;
use super::{Broken, Link, RevocationEpoch};
use crate::transport::close_on_fork::CloseOnFork;
use crate::transport::signal::Signal;
use crate::{Result, descriptors};

/// Packets of descriptors that may be ahead of their frames. A socket's buffer holds some hundreds.
const MAX_AHEAD: usize = 4096;

pub(super) struct ShmLink {
    ring: Ring,
    socket: CloseOnFork,
    process: Option<Arc<OwnedFd>>,
    descriptors: VecDeque<(u64, Vec<OwnedFd>)>,
    /// What was found on the socket while looking for descriptors.
    broken: Option<Broken>,
    /// Whether it has yet to be serviced. Progress may have taken its descriptors' events before the worker had it.
    is_new: bool,
}

impl ShmLink {
    pub fn open(ring: Ring, socket: CloseOnFork, signal: &Signal) -> Result<Box<dyn Link>> {
        // A child made by a bare `clone` keeps the socket open, so its end alone would not tell of the peer's.
        let process =
            socket::peer_process(&socket).filter(|process| signal.watch(process).is_ok()).map(Arc::new);
        Ok(Box::new(Self { ring, socket, process, descriptors: VecDeque::new(), broken: None, is_new: true }))
    }

    fn read_socket(&mut self) -> Result<(), Broken> {
        let mut bytes = [0; Rejection::MAX_BYTES];
        // Bounded, so that a peer which never stops ringing cannot keep the worker here.
        for _ in 0..MAX_AHEAD {
            let received =
                socket::recv(&self.socket, &mut bytes).map_err(|error| Broken::Lost(error.to_string()))?;
            let Some((len, descriptors)) = received else { break };
            match bytes[..len.min(bytes.len())] {
                [] => return Err(Broken::Lost("its process ended, or dropped the connection".into())),
                [packet::BELL] => {}
                [packet::DESCRIPTORS, ref id @ ..] if self.descriptors.len() < MAX_AHEAD => {
                    let id = id.try_into().map_err(|_| Broken::Violation("descriptors without a name"))?;
                    // A burst must not take from the program's reserve. Memory that lacks its descriptors is staged.
                    let kept = descriptors::check(0, "keep a peer's descriptors")
                        .map_or(Vec::new(), |()| descriptors);
                    self.descriptors.push_back((u64::from_le_bytes(id), kept));
                }
                ref other => {
                    let unexpected = Broken::Violation("an unexpected packet on the socket");
                    return Err(Rejection::decode(other).map_or(unexpected, Broken::Rejected));
                }
            }
        }
        Ok(())
    }
}

impl Link for ShmLink {
    fn send(&mut self, parts: &[&[u8]]) -> bool {
        self.ring.send(parts)
    }

    fn commit(&mut self) {
        if self.ring.take_sleeper() {
            // If the socket is full or closed, the peer has been woken already or is gone.
            let _ = socket::send(&self.socket, &[packet::BELL], &[]);
        }
    }

    fn recv(&mut self, frame: &mut Vec<u8>) -> Result<bool, Broken> {
        match self.ring.recv(frame) {
            Ok(false) if self.broken.is_some() => self.broken.take().map_or(Ok(false), Err),
            result => result.map_err(Broken::Violation),
        }
    }

    fn arm(&mut self) -> bool {
        self.ring.arm() && self.broken.is_none()
    }

    fn service(&mut self, ready: &[RawFd]) -> Result<(), Broken> {
        let is_new = std::mem::take(&mut self.is_new);
        let is_ready = |descriptor: RawFd| is_new || ready.contains(&descriptor);
        if is_ready(self.socket.as_raw_fd()) {
            self.read_socket()?;
        }
        match &self.process {
            Some(process) if is_ready(process.as_raw_fd()) && socket::has_exited(process) => {
                Err(Broken::Lost("its process ended".into()))
            }
            _ => Ok(()),
        }
    }

    fn epoch(&self) -> Option<RevocationEpoch> {
        Some(RevocationEpoch::new(&self.ring, self.process.clone()))
    }

    fn peer_pid(&self) -> Option<i32> {
        Some(socket::peer_pid(&self.socket)).filter(|&pid| pid > 0)
    }

    fn send_descriptors(&mut self, id: u64, descriptors: &[OwnedFd]) -> bool {
        socket::send(&self.socket, &[&[packet::DESCRIPTORS][..], &id.to_le_bytes()].concat(), descriptors)
            .is_ok()
    }

    fn take_descriptors(&mut self, id: u64) -> Vec<OwnedFd> {
        if self.descriptors.is_empty() {
            self.broken = self.broken.take().or_else(|| self.read_socket().err());
        }
        self.descriptors.pop_front().filter(|&(name, _)| name == id).map_or_else(Vec::new, |(_, found)| found)
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}
