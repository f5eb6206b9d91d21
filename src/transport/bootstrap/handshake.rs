//! What is said at an acceptor before a peer is trusted with anything.
//!
//! The acceptor sends a [`Greeting`], which may be a refusal. If it has a key, the caller sends a [`Response`]. The acceptor then sends a record: that
//! the key is wrong, or its own proof, its token and its worker's address. Each proof covers both sides' nonces and its
//! maker's role, so it is of no use in another handshake or in the other direction.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::process::unguessable;
use crate::transport::address::{Address, TRUNCATED, check_preamble};
use crate::transport::config::Config;
use crate::transport::lanes::ucx::{ControlSocket, record};
use crate::transport::protocol::{VERSION, WorkerId};
use crate::transport::secret::{Key, Proof};
use crate::{Error, Result};

const MAGIC: [u8; 4] = *b"GPLG";
const GREETING: &str = "listener's greeting";
const CALLER: &[u8] = b"caller";
const ACCEPTOR: &[u8] = b"gate";

/// On which an acceptor admits callers.
mod terms {
    pub const NO_KEY: u8 = 0;
    pub const KEY: u8 = 1;
    /// None: it is out of file descriptors.
    pub const FULL: u8 = 2;
}

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Greeting {
    magic: [u8; 4],
    version: u16,
    terms: u8,
    worker: u64,
    nonce: [u8; 32],
}

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Response {
    nonce: [u8; 32],
    proof: Proof,
}

/// What a caller has once an acceptor has admitted it.
pub(crate) struct Admission {
    pub address: Address,
    pub token: u64,
    /// Set if both sides have proved the key, so that a connection can begin on it.
    pub control: Option<ControlSocket>,
}

/// The acceptor's side, when it has no descriptors for a connection.
pub(crate) fn refuse(control: &ControlSocket, worker: WorkerId) {
    let greeting =
        Greeting { magic: MAGIC, version: VERSION, terms: terms::FULL, worker: worker.0, nonce: [0; 32] };
    let _ = control.write(greeting.as_bytes(), Instant::now());
}

/// The acceptor's side. Says whether the caller has proved the key, which it need not if there is none.
pub(crate) fn admit(
    control: &mut ControlSocket,
    key: Option<&Key>,
    token: u64,
    address: &Address,
    deadline: Instant,
) -> io::Result<bool> {
    let (terms, worker, nonce) = (
        key.map_or(terms::NO_KEY, |_| terms::KEY),
        address.worker().0,
        unguessable().map_err(io::Error::other)?,
    );
    let greeting = Greeting { magic: MAGIC, version: VERSION, terms, worker, nonce };
    control.write(greeting.as_bytes(), deadline)?;
    let (welcome, mut proof) = ([&token.to_le_bytes()[..], &address.to_bytes()].concat(), Proof::default());
    if let Some(key) = key {
        let response: Response = control.read(deadline)?;
        if !key.accepts(&[CALLER, greeting.as_bytes(), &response.nonce], &response.proof) {
            let _ = control.write_record(record::WRONG_KEY, &[], deadline);
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it has the wrong key"));
        }
        proof = key.prove(&[ACCEPTOR, greeting.as_bytes(), &response.nonce, &welcome]);
    }
    control.write_record(record::ADMISSION, &[&proof[..], &welcome].concat(), deadline)?;
    Ok(key.is_some())
}

/// The caller's side.
pub(crate) struct Caller {
    /// How errors name the peer.
    pub peer: String,
    /// The worker that must answer, if it is known.
    pub worker: Option<WorkerId>,
    pub config: Config,
    pub deadline: Instant,
}

impl Caller {
    pub fn unreachable(&self, reason: impl Into<String>) -> Error {
        Error::Unreachable { peer: self.peer.clone(), reason: reason.into() }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
    }

    fn failed(&self, cause: io::Error) -> Error {
        match cause.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => self.unreachable("it did not answer in time"),
            ErrorKind::UnexpectedEof => self.unreachable("it hung up"),
            _ => self.unreachable(cause.to_string()),
        }
    }

    /// Tries each of an acceptor's addresses. One that stays silent holds up the next only briefly.
    pub fn enter_any(self, candidates: &[SocketAddr]) -> Result<Admission> {
        /// RFC 8305's delay between attempts.
        const HEAD_START: Duration = Duration::from_millis(250);
        if let [only] = candidates {
            return self.enter(only);
        }
        let (caller, (sender, results)) = (std::sync::Arc::new(self), std::sync::mpsc::channel());
        let (mut failure, mut waiting, mut candidates) = (None, 0, candidates.iter().copied());
        loop {
            if let Some(candidate) = candidates.next().filter(|_| Instant::now() < caller.deadline) {
                let (caller, sender) = (caller.clone(), sender.clone());
                let attempt =
                    std::thread::Builder::new().spawn(move || drop(sender.send(caller.enter(&candidate))));
                attempt.map_err(|cause| Error::io("start a thread", cause))?;
                waiting += 1;
            } else if waiting == 0 {
                return Err(failure.unwrap_or_else(|| caller.unreachable("the name has no address")));
            }
            match results.recv_timeout(HEAD_START) {
                Ok(Err(error @ Error::Unreachable { .. })) => {
                    (failure, waiting) = (failure.or(Some(error)), waiting - 1)
                }
                // Whatever else listens at one of a worker's addresses says nothing about that worker.
                Ok(Err(error @ (Error::Malformed { .. } | Error::Version { .. }))) => {
                    (failure, waiting) = (Some(error), waiting - 1)
                }
                Ok(result) => return result,
                Err(_) => {}
            }
        }
    }

    fn enter(&self, at: &SocketAddr) -> Result<Admission> {
        let (failed, deadline) = (|cause| self.failed(cause), self.deadline);
        let mut control = ControlSocket::connect(at, deadline).map_err(failed)?;
        control.keep_alive(self.config.keep_alive).map_err(failed)?;
        // Another kind of server may say little and keep the socket open.
        let preamble = control.expect(1, deadline).and_then(|()| match control.unread()[0] == MAGIC[0] {
            true => control.expect(MAGIC.len() + 2, deadline),
            false => Ok(()),
        });
        preamble.or_else(|cause| if control.unread().is_empty() { Err(failed(cause)) } else { Ok(()) })?;
        check_preamble(GREETING, control.unread(), MAGIC, VERSION)?;
        let greeting: Greeting = control.read(deadline).map_err(failed)?;
        if self
            .worker
            .is_some_and(|worker| worker != WorkerId(greeting.worker) || greeting.terms == terms::NO_KEY)
        {
            return Err(self.unreachable("another worker now has its port"));
        }
        if greeting.terms == terms::FULL {
            return Err(self.unreachable(
                "it has too many open files, and needs a higher limit of file descriptors (see ulimit -n)",
            ));
        }
        let refused = |reason| Error::Key { peer: self.peer.clone(), reason };
        let key = (greeting.terms != terms::NO_KEY)
            .then(|| self.config.key.as_ref().ok_or_else(|| refused(NO_KEY)))
            .transpose()?;
        let nonce = unguessable()?;
        if let Some(key) = key {
            let response = Response { nonce, proof: key.prove(&[CALLER, greeting.as_bytes(), &nonce]) };
            control.write(response.as_bytes(), deadline).map_err(failed)?;
        }
        let (kind, body) = control.read_record(deadline).map_err(failed)?;
        if kind == record::WRONG_KEY {
            return Err(refused("it has a different key"));
        }
        let cut = Error::Malformed { what: GREETING, reason: TRUNCATED };
        let (proof, welcome) =
            body.split_first_chunk().filter(|_| kind == record::ADMISSION).ok_or(cut.clone())?;
        if key.is_some_and(|key| !key.accepts(&[ACCEPTOR, greeting.as_bytes(), &nonce, welcome], proof)) {
            return Err(refused("it could not prove that it has the key"));
        }
        let (token, address) = welcome.split_first_chunk().ok_or(cut)?;
        let (address, token) = (Address::from_bytes(address)?, u64::from_le_bytes(*token));
        Ok(Admission { address, token, control: key.map(|_| control) })
    }
}

pub(crate) const NO_KEY: &str = "it needs a key, and this side has none; set GPULANE_KEY or GPULANE_KEY_FILE";
