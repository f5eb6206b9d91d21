//! Adding connections, handing them to a listener's `accept`, and counting the endpoints that stand for them.

use std::sync::Arc;

use super::state::{Conn, ConnId, Followup, MAX_UNACCEPTED, Op, OpId, Origin, Role, State, Task};
use super::{departed, leaving, peer_events, service, teardown};
use crate::Error;
use crate::transport::lanes::ucx::{Call, ControlSocket};
use crate::transport::lanes::{Hello, Lane, Link};
use crate::transport::path::{Carrier, Path};
use crate::transport::refusals;

/// Adds a connection, and joins it with the other of its pair if that exists.
pub fn add(
    state: &mut State,
    link: Box<dyn Link>,
    path: Arc<Path>,
    pair_index: u64,
    origin: Origin,
) -> ConnId {
    tracing::debug!(peer = %path.peer(), lane = %path.lane(), ?origin, "connected");
    let id = state.conns.insert(Conn::new(link, path, pair_index, origin, state.env.config()));
    // Progress may have consumed news of the link before the link was among the connections.
    state.env.signal().raise(None);
    leaving::join_pair(state, id);
    peer_events::connected(state, id);
    service::service(state, id);
    id
}

/// Takes a caller's connection. If it cannot, the link is dropped, which the caller sees.
pub fn admit(
    state: &mut State,
    Hello { address, pair_index, token }: Hello,
    link: Box<dyn Link>,
    carrier: Carrier,
) -> bool {
    let has_room = state.acceptors.has_room(token);
    if state.progress.is_shut_down() || (token != 0 && has_room != Some(true)) {
        if has_room.is_some() {
            refusals::log(address, format_args!("{MAX_UNACCEPTED} callers already wait for `accept`"));
        }
        return false;
    }
    let path = Arc::new(Path::new(state.env.info(), address, carrier));
    let id = match token {
        0 => add(state, link, path, pair_index, Origin::Incoming),
        // It pairs with nothing, not even with its other end if a worker has called its own listener.
        _ => add(state, link, path, crate::process::random() | 1 << 63, Origin::Accepted),
    };
    if token != 0 {
        state.acceptors.add_connection(token, id);
        hand_over(state, token);
        state.waiters.wake_watchers();
    } else if let Some(conn) = state.conns.get(id)
        && state.conns.iter().any(|paired| paired.aborted && paired.closing && paired.is_paired_with(conn))
    {
        teardown::cut(state, id);
    }
    true
}

/// Accepts the processes of this host that have connected to the worker's Unix sockets.
pub fn admit_callers(state: &mut State) {
    for (hello, link) in state.acceptors.take_links(state.env.signal(), state.env.config().connect_timeout) {
        admit(state, hello, link, Carrier::Socket);
    }
}

/// Answers a caller on the ucx lane, once the lock is released. The signal already watches its control socket.
pub fn answer(state: &mut State, control: ControlSocket, call: Call) {
    let error = match state.env.config().lanes.has(Lane::Ucx) {
        _ if state.progress.is_shut_down() => Error::Closed,
        true => return state.blocking.add(Task::Answer(Box::new((state.ucx.starter(), control, call)))),
        false => Error::invalid("its GPULANE_LANES leaves out ucx"),
    };
    control.refuse(&error);
    refusals::log(call.hello.address, error);
}

/// Follows [`answer`]. There is no `caller` if that has failed.
pub fn admit_answered(state: &mut State, caller: Option<Box<(Hello, Box<dyn Link>)>>) {
    // Even an answer that failed may have given UCX work.
    state.ucx.activate();
    if let Some(caller) = caller {
        admit(state, caller.0, caller.1, Carrier::Network);
    }
}

pub fn close_accept_queue(state: &mut State, token: u64) {
    let (waiting, arrived) = state.acceptors.close_queue(token);
    waiting.into_iter().for_each(|op| state.completion().fail(op, Error::Closed));
    arrived.into_iter().for_each(|conn| drop_handle(state, conn));
}

pub fn post_accept(state: &mut State, token: u64) -> OpId {
    let id = state.requests.insert(Op::bare(Role::Accept(token)));
    state.acceptors.add_request(token, id, |op| state.requests.is_running(op));
    hand_over(state, token);
    id
}

/// Puts back a connection whose `accept` was dropped unseen.
pub fn unaccept(state: &mut State, token: u64, conn: ConnId) {
    if !state.acceptors.return_connection(token, conn) {
        drop_handle(state, conn);
    }
    hand_over(state, token);
}

/// Completes a listener's waiting `accept` requests with its waiting connections.
fn hand_over(state: &mut State, token: u64) {
    while let Some((id, conn)) = state.acceptors.next_match(token, |op| state.requests.is_running(op)) {
        state.requests[id].outcome.conn = conn;
        state.completion().succeed(id);
    }
}

/// Counts an endpoint for a connection, unless it is `counted` already, and returns the connection's path.
pub fn add_handle(state: &mut State, id: ConnId, counted: bool) -> Option<Arc<Path>> {
    let conn = state.conns.get_mut(id)?;
    conn.handles += usize::from(!counted);
    if counted {
        departed::unshelve(state, id)
    } else {
        leaving::note_reply_endpoint(state, id)
    }
    Some(state.conns[id].path.clone())
}

/// An endpoint has been dropped. After the last one, a connection that we own ends once its ops have.
pub fn drop_handle(state: &mut State, id: ConnId) {
    let conn = &mut state.conns[id];
    conn.handles -= 1;
    if conn.ended().is_some() {
        state.deferred.follow_up(Followup::FreeConnection(id));
    } else if conn.handles == 0 {
        conn.draining |= conn.origin != Origin::Incoming && !conn.closing;
        service::service(state, id);
    }
}
