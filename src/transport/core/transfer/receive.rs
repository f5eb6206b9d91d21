//! Starting to move a matched message into its buffer, by whichever way its body calls for.

use slotmap::Key;

use super::context::Transfer;
use super::{keeper, landing, on_stream, rendezvous_recv};
use crate::Error;
use crate::topology::Protocol;
use crate::transport::core::state::{Body, ConnId, MessageId, Offered, OpId, Phase, Retry, Transition};

/// Has `reader` receive a message, or as much of a stream's as it has room for.
#[inline]
pub fn bind(t: &mut Transfer<'_>, reader: OpId, id: MessageId) {
    let (op, message) = (&mut t.requests[reader], &mut t.inbox[id]);
    op.advance(Transition::Match);
    (op.message, message.reader) = (id, reader);
    (op.outcome.tag, op.outcome.peer, op.outcome.conn) = (message.tag, message.peer, message.conn);
    op.segment = (message.len - message.taken).min(op.span.len - op.outcome.len);
    op.left = op.segment;
    if !op.fenced {
        // What has wholly arrived no longer depends on its sender.
        let conn = if message.op == 0 { ConnId::null() } else { message.conn };
        t.completion().attach(reader, conn);
    }
    start(t, reader);
}

/// Starts to move the data, if both buffers are ready.
#[inline]
pub fn start(t: &mut Transfer<'_>, id: OpId) {
    let Some(op) = t.requests.get(id).filter(|op| op.phase() == Phase::Matched) else { return };
    if t.order.is_committing() && op.latch_hold().is_some() && on_stream::queue_copy(t, id) {
        return;
    }
    let op = &mut t.requests[id];
    let message = &t.inbox[op.message];
    match &message.body {
        Body::Gone(error) => {
            let error = Error::clone(error);
            t.completion().fail(id, error)
        }
        Body::Offered(Offered { late: true, .. }) | Body::Coming => {}
        _ if op.segment == 0 => {
            op.advance(Transition::Receive);
            landing::check_arrival(t, id);
        }
        _ if !op.is_ready() => t.order.await_ready(id),
        _ if op.would_block() => t.deferred.retry(Retry::Receive(id)),
        Body::Bytes(_) => {
            op.advance(Transition::Receive);
            op.outcome.protocol = Protocol::Eager;
            landing::land_message(t, id);
        }
        Body::Kept(hold) => {
            let keeper = hold.op();
            keeper::copy_kept(t, id, keeper)
        }
        Body::Offered(_) => rendezvous_recv::route(t, id),
    }
}

pub fn on_ready(t: &mut Transfer<'_>, conn: ConnId, op: u64) {
    let Some(message) = t.conns[conn].offers.get(op).map(|id| &mut t.inbox[id]) else {
        return;
    };
    if let Body::Offered(offered) = &mut message.body
        && std::mem::take(&mut offered.late)
    {
        let reader = message.reader;
        start(t, reader);
    }
}
