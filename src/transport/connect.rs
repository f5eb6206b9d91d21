//! Opening an endpoint to an address.

use std::sync::Arc;
use std::time::Duration;

use super::address::Address;
use super::config::deadline_after;
use super::core::{ConnId, Origin};
use super::endpoint::Endpoint;
use super::handshake::{Caller, NO_KEY};
use super::lanes::ucx::{self, Lifeline};
use super::lanes::{self, Hello, Link};
use super::monitor;
use super::path::{Carrier, Path};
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
        state.open_doorways()?;
        state.open_gate(self.shared())
    }

    /// `token` names one of the peer's listeners, or is 0. That listener may have admitted us on a `lifeline`.
    pub(super) fn dial(&self, peer: &Address, token: u64, lifeline: Option<Lifeline>) -> Result<Endpoint> {
        /// Keeps the channels of listeners' connections apart from the counted ones.
        const UNPAIRED: u64 = 1 << 63;
        process::refuse_fork()?;
        let shared = self.shared();
        let carrier = Carrier::best(&shared.home, peer)?;
        let mut state = shared.lock();
        let channel =
            if token == 0 { state.next_channel(peer.worker()) } else { UNPAIRED | process::random() };
        let hello = Hello { address: state.published().unwrap_or(&shared.address).clone(), channel, token };
        drop(state);
        let conn = self.open(peer, carrier, hello, lifeline);
        let conn = conn.inspect_err(|_| shared.lock().return_channel(peer.worker(), channel))?;
        Endpoint::on(self, conn, true).ok_or(Error::Closed)
    }

    fn open(
        &self,
        peer: &Address,
        carrier: Carrier,
        hello: Hello,
        lifeline: Option<Lifeline>,
    ) -> Result<ConnId> {
        let (shared, channel) = (self.shared(), hello.channel);
        let has_way_round =
            lifeline.is_some() || (shared.home.config.key.is_some() && !peer.0.gates.is_empty());
        let link = match carrier {
            Carrier::Process => self.join_sibling(peer, hello)?,
            Carrier::Socket => match lanes::knock(peer, &hello, &shared.home.config, &shared.signal) {
                Err(Error::Unreachable { reason, .. })
                    if has_way_round && Carrier::allows_network(&shared.home, peer) =>
                {
                    return self.call(peer, &hello, lifeline).map_err(|error| match error {
                        Error::Unreachable { reason: second, .. } => {
                            peer.unreachable(format!("{reason}; over TCP: {second}"))
                        }
                        error => error,
                    });
                }
                link => link?,
            },
            Carrier::Network => return self.call(peer, &hello, lifeline),
        };
        let path = Arc::new(Path::new(&shared.home, peer.clone(), carrier));
        Ok(shared.lock().add_conn(link, path, channel, Origin::Dialled))
    }

    fn call(&self, peer: &Address, hello: &Hello, lifeline: Option<Lifeline>) -> Result<ConnId> {
        ucx::check_installed()?;
        let shared = self.shared();
        // A gate answers on a thread of its own, whatever its worker is doing.
        let at_gate = |lifeline| (lifeline, shared.home.config.connect_timeout);
        let (lifeline, patience) = match lifeline {
            Some(lifeline) => at_gate(lifeline),
            None if shared.home.config.key.is_some() && !peer.0.gates.is_empty() => {
                at_gate(self.enter_gate(peer)?)
            }
            None => self.knock_for_ucx(peer)?,
        };
        let hub = shared.lock().hub()?;
        let link = hub.call(lifeline, peer, hello, patience);
        let path = Arc::new(Path::new(&shared.home, peer.clone(), Carrier::Network));
        let mut state = shared.lock();
        // The call may have given UCX work, even if it failed, after progress had stopped polling it.
        state.hub()?;
        Ok(state.add_conn(link?, path, hello.channel, Origin::Dialled))
    }

    /// As the same user of the same machine, for when one side has no key.
    fn knock_for_ucx(&self, peer: &Address) -> Result<(Lifeline, Duration)> {
        let (home, no_gate) = (&self.shared().home, peer.0.gates.is_empty());
        lanes::knock_for_ucx(peer, &home.config).map_err(|error| match error {
            Error::Unreachable { .. } if peer.0.host != home.machine.host || !no_gate => Error::Key {
                peer: peer.to_string(),
                reason: if no_gate {
                    "it has none, and connections between hosts need one on both sides"
                } else {
                    NO_KEY
                },
            },
            error => error,
        })
    }

    fn enter_gate(&self, peer: &Address) -> Result<Lifeline> {
        descriptors::check(lanes::CONNECTION_DESCRIPTORS, "connect")?;
        let config = &self.shared().home.config;
        let (worker, deadline) = (Some(peer.worker()), deadline_after(config.connect_timeout));
        let caller = Caller { peer: peer.to_string(), worker, config: config.clone(), deadline };
        caller.enter_any(&peer.0.gates)?.lifeline.ok_or_else(|| peer.unreachable("it has no key"))
    }

    fn join_sibling(&self, peer: &Address, hello: Hello) -> Result<Box<dyn Link>> {
        let (shared, gone) = (self.shared(), || peer.unreachable("its worker has been dropped"));
        let sibling = monitor::find(peer.worker()).ok_or_else(gone)?;
        let [ours, theirs] =
            lanes::local_pair(shared.home.config.ring_size(), [&shared.signal, &sibling.signal]);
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
