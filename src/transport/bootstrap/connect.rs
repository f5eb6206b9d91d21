//! Connecting to a worker's address, over the best lane that reaches it.

use std::sync::Arc;
use std::time::Duration;

use super::handshake::{Caller, NO_KEY};
use crate::transport::address::Address;
use crate::transport::config::deadline_after;
use crate::transport::core::{ConnId, Origin};
use crate::transport::lanes::ucx::{self, ControlSocket};
use crate::transport::lanes::{self, Hello, Link};
use crate::transport::path::{Carrier, Path};
use crate::transport::runtime::Shared;
use crate::transport::runtime::progress_thread;
use crate::{Error, Result, descriptors, process};

/// Connects the worker whose address is `ours` to `peer`. The connection counts one endpoint.
///
/// `token` names one of the peer's listeners, or is 0. That listener may have admitted us on a `control` socket.
pub(crate) fn connect(
    shared: &Arc<Shared>,
    ours: Address,
    peer: &Address,
    token: u64,
    control: Option<ControlSocket>,
) -> Result<ConnId> {
    /// Keeps the pair indices of listeners' connections apart from the counted ones.
    const UNPAIRED: u64 = 1 << 63;
    let carrier = Carrier::best(&shared.info, peer)?;
    let pair_index =
        if token == 0 { shared.lock().next_pair_index(peer.worker()) } else { UNPAIRED | process::random() };
    open(shared, peer, carrier, Hello { address: ours, pair_index, token }, control)
        .inspect_err(|_| shared.lock().return_pair_index(peer.worker(), pair_index))
}

fn open(
    shared: &Arc<Shared>,
    peer: &Address,
    carrier: Carrier,
    hello: Hello,
    control: Option<ControlSocket>,
) -> Result<ConnId> {
    let pair_index = hello.pair_index;
    let has_way_round =
        control.is_some() || (shared.info.config.key.is_some() && !peer.0.tcp_addresses.is_empty());
    let link = match carrier {
        Carrier::Process => join_sibling(shared, peer, hello)?,
        Carrier::Socket => match lanes::connect_unix(peer, &hello, &shared.info.config, &shared.signal) {
            Err(Error::Unreachable { reason, .. })
                if has_way_round && Carrier::allows_network(&shared.info, peer) =>
            {
                return call(shared, peer, &hello, control).map_err(|error| match error {
                    Error::Unreachable { reason: second, .. } => {
                        peer.unreachable(format!("{reason}; over TCP: {second}"))
                    }
                    error => error,
                });
            }
            link => link?,
        },
        Carrier::Network => return call(shared, peer, &hello, control),
    };
    let path = Arc::new(Path::new(&shared.info, peer.clone(), carrier));
    Ok(shared.lock().add_conn(link, path, pair_index, Origin::Dialled))
}

fn call(
    shared: &Arc<Shared>,
    peer: &Address,
    hello: &Hello,
    control: Option<ControlSocket>,
) -> Result<ConnId> {
    ucx::check_installed()?;
    // An acceptor answers on a thread of its own, whatever its worker is doing.
    let over_tcp = |control| (control, shared.info.config.connect_timeout);
    let (control, patience) = match control {
        Some(control) => over_tcp(control),
        None if shared.info.config.key.is_some() && !peer.0.tcp_addresses.is_empty() => {
            over_tcp(connect_tcp(shared, peer)?)
        }
        None => connect_unix_for_ucx(shared, peer)?,
    };
    let starter = shared.lock().ucx_starter();
    let ucx = starter.start()?;
    shared.lock().activate_ucx();
    let link = ucx.call(control, peer, hello, patience);
    let path = Arc::new(Path::new(&shared.info, peer.clone(), Carrier::Network));
    let mut state = shared.lock();
    // The call may have given UCX work, even if it failed, after progress had stopped polling it.
    state.activate_ucx();
    Ok(state.add_conn(link?, path, hello.pair_index, Origin::Dialled))
}

/// As the same user of the same machine, for when one side has no key.
fn connect_unix_for_ucx(shared: &Arc<Shared>, peer: &Address) -> Result<(ControlSocket, Duration)> {
    let (info, no_port) = (&shared.info, peer.0.tcp_addresses.is_empty());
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

fn connect_tcp(shared: &Arc<Shared>, peer: &Address) -> Result<ControlSocket> {
    descriptors::check(lanes::CONNECTION_DESCRIPTORS, "connect")?;
    let config = &shared.info.config;
    let (worker, deadline) = (Some(peer.worker()), deadline_after(config.connect_timeout));
    let caller = Caller { peer: peer.to_string(), worker, config: config.clone(), deadline };
    caller.enter_any(&peer.0.tcp_addresses)?.control.ok_or_else(|| peer.unreachable("it has no key"))
}

fn join_sibling(shared: &Arc<Shared>, peer: &Address, hello: Hello) -> Result<Box<dyn Link>> {
    let gone = || peer.unreachable("its worker has been dropped");
    let sibling = progress_thread::find(peer.worker()).ok_or_else(gone)?;
    let [ours, theirs] = lanes::local_pair(shared.info.config.ring_size(), [&shared.signal, &sibling.signal]);
    if !sibling.lock().admit(hello, theirs, Carrier::Process) {
        return Err(gone());
    }
    if !Arc::ptr_eq(shared, &sibling) {
        shared.add_sibling(&sibling);
        sibling.add_sibling(shared);
    }
    Ok(ours)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Context;
    use crate::transport::core::State;

    /// Another thread may make progress between the opening of a link and its adding, and take the news of its end.
    #[test]
    fn a_peer_that_leaves_before_its_link_is_added_ends_the_connection() {
        let [ours, theirs] = [(); 2].map(|()| Context::host().unwrap().worker().unwrap());
        let (shared, peer) = (ours.shared(), theirs.address().unwrap());
        let hello = Hello { address: ours.address().unwrap(), pair_index: 0, token: 0 };
        let link = lanes::connect_unix(&peer, &hello, &shared.info.config, &shared.signal).unwrap();
        drop(theirs);
        shared.wait(Some(deadline_after(Duration::from_millis(200))), |_| None::<()>, State::watch);

        let path = Arc::new(Path::new(&shared.info, peer, Carrier::Socket));
        let conn = shared.lock().add_conn(link, path, 0, Origin::Dialled);
        let deadline = Some(deadline_after(Duration::from_secs(10)));
        let error = shared.wait(deadline, |state| state.conn_error(conn), State::watch);
        assert!(matches!(error, Some(Error::PeerLost { .. } | Error::Closed)), "{error:?}");
    }
}
