//! Opening an endpoint to an address.

use std::sync::Arc;
use std::time::Duration;

use super::address::Address;
use super::config::deadline_after;
use super::core::{ConnId, Origin};
use super::endpoint::Endpoint;
use super::handshake::{Caller, NO_KEY};
use super::lanes::ucx::{self, ControlSocket};
use super::lanes::{self, Hello, Link};
use super::path::{Carrier, Path};
use super::progress_thread;
use super::worker::Worker;
use crate::{Error, Result, descriptors, process};

impl Worker {
    /// An endpoint to the worker with this address, which need not call anything for it.
    ///
    /// On one host it does not wait for the peer, except for up to a second if that may refuse for lack of file
    /// descriptors. A later refusal fails the endpoint's requests. Between hosts it waits, for at most the
    /// `connect_timeout`, until both have proved their [`Key`](crate::Key), and as long again for the peer's answer.
    ///
    /// Two workers may each connect to the other: their first endpoints then share a byte stream each way, as do their
    /// second, and so on.
    pub fn connect(&self, peer: &Address) -> Result<Endpoint> {
        self.dial(peer, 0, None)
    }

    pub(super) fn publish(&self) -> Result<Address> {
        let mut state = self.shared().lock();
        state.listen_on_unix()?;
        state.listen_on_tcp(self.shared())
    }

    /// `token` names one of the peer's listeners, or is 0. That listener may have admitted us on a `control`.
    pub(super) fn dial(
        &self,
        peer: &Address,
        token: u64,
        control: Option<ControlSocket>,
    ) -> Result<Endpoint> {
        /// Keeps the pair indices of listeners' connections apart from the counted ones.
        const UNPAIRED: u64 = 1 << 63;
        process::refuse_fork()?;
        let shared = self.shared();
        let carrier = Carrier::best(&shared.info, peer)?;
        let mut state = shared.lock();
        let pair_index =
            if token == 0 { state.next_pair_index(peer.worker()) } else { UNPAIRED | process::random() };
        let hello =
            Hello { address: state.published().unwrap_or(&shared.address).clone(), pair_index, token };
        drop(state);
        let conn = self.open(peer, carrier, hello, control);
        let conn = conn.inspect_err(|_| shared.lock().return_pair_index(peer.worker(), pair_index))?;
        Endpoint::on(self, conn, true).ok_or(Error::Closed)
    }

    fn open(
        &self,
        peer: &Address,
        carrier: Carrier,
        hello: Hello,
        control: Option<ControlSocket>,
    ) -> Result<ConnId> {
        let (shared, pair_index) = (self.shared(), hello.pair_index);
        let has_way_round =
            control.is_some() || (shared.info.config.key.is_some() && !peer.0.tcp_addresses.is_empty());
        let link = match carrier {
            Carrier::Process => self.join_sibling(peer, hello)?,
            Carrier::Socket => match lanes::connect_unix(peer, &hello, &shared.info.config, &shared.signal) {
                Err(Error::Unreachable { reason, .. })
                    if has_way_round && Carrier::allows_network(&shared.info, peer) =>
                {
                    return self.call(peer, &hello, control).map_err(|error| match error {
                        Error::Unreachable { reason: second, .. } => {
                            peer.unreachable(format!("{reason}; over TCP: {second}"))
                        }
                        error => error,
                    });
                }
                link => link?,
            },
            Carrier::Network => return self.call(peer, &hello, control),
        };
        let path = Arc::new(Path::new(&shared.info, peer.clone(), carrier));
        Ok(shared.lock().add_conn(link, path, pair_index, Origin::Dialled))
    }

    fn call(&self, peer: &Address, hello: &Hello, control: Option<ControlSocket>) -> Result<ConnId> {
        ucx::check_installed()?;
        let shared = self.shared();
        // An acceptor answers on a thread of its own, whatever its worker is doing.
        let over_tcp = |control| (control, shared.info.config.connect_timeout);
        let (control, patience) = match control {
            Some(control) => over_tcp(control),
            None if shared.info.config.key.is_some() && !peer.0.tcp_addresses.is_empty() => {
                over_tcp(self.connect_tcp(peer)?)
            }
            None => self.connect_unix_for_ucx(peer)?,
        };
        let ucx = shared.lock().ucx()?;
        let link = ucx.call(control, peer, hello, patience);
        let path = Arc::new(Path::new(&shared.info, peer.clone(), Carrier::Network));
        let mut state = shared.lock();
        // The call may have given UCX work, even if it failed, after progress had stopped polling it.
        state.ucx()?;
        Ok(state.add_conn(link?, path, hello.pair_index, Origin::Dialled))
    }

    /// As the same user of the same machine, for when one side has no key.
    fn connect_unix_for_ucx(&self, peer: &Address) -> Result<(ControlSocket, Duration)> {
        let (info, no_port) = (&self.shared().info, peer.0.tcp_addresses.is_empty());
        lanes::connect_unix_for_ucx(peer, &info.config).map_err(|error| match error {
            Error::Unreachable { .. } if peer.0.host != info.machine.host || !no_port => Error::Key {
                peer: peer.to_string(),
                reason: if no_port {
                    "it has none, and connections between hosts need one on both sides"
                } else {
                    NO_KEY
                },
            },
            error => error,
        })
    }

    fn connect_tcp(&self, peer: &Address) -> Result<ControlSocket> {
        descriptors::check(lanes::CONNECTION_DESCRIPTORS, "connect")?;
        let config = &self.shared().info.config;
        let (worker, deadline) = (Some(peer.worker()), deadline_after(config.connect_timeout));
        let caller = Caller { peer: peer.to_string(), worker, config: config.clone(), deadline };
        caller.enter_any(&peer.0.tcp_addresses)?.control.ok_or_else(|| peer.unreachable("it has no key"))
    }

    fn join_sibling(&self, peer: &Address, hello: Hello) -> Result<Box<dyn Link>> {
        let (shared, gone) = (self.shared(), || peer.unreachable("its worker has been dropped"));
        let sibling = progress_thread::find(peer.worker()).ok_or_else(gone)?;
        let [ours, theirs] =
            lanes::local_pair(shared.info.config.ring_size(), [&shared.signal, &sibling.signal]);
        if !sibling.lock().admit(hello, theirs, Carrier::Process) {
            return Err(gone());
        }
        if !Arc::ptr_eq(shared, &sibling) {
            shared.add_sibling(&sibling);
            sibling.add_sibling(shared);
        }
        Ok(ours)
    }
}
