//! The sender's side of a rendezvous: `Offer` is its request to send, and `Fetch` the receiver's ready to receive.
//!
//! If the receiver pulls the data itself, the sender hears nothing until the `Finish` that acknowledges it.

use zerocopy::IntoBytes;

use super::context::Transfer;
use super::{host_copy, launch, staged_send};
use crate::cuda_ipc::Place;
use crate::topology::Protocol;
use crate::transport::core::state::{
    ConnId, CopyPlan, Job, Layouts, OpId, PeerMemory, Phase, Retry, Step, Transition, Way, device_of, wire,
};
use crate::transport::protocol::frame::{self, Channel, Fetch, Head, Mode, Offer, Ready, flag};
use crate::transport::protocol::{Violation, Why, message_cost};

/// Completes `head` from the op, and sends it. `extra` bytes of a layout went ahead of it.
#[inline]
pub fn offer(t: &mut Transfer<'_>, conn: ConnId, id: OpId, mut head: Offer, mut extra: usize) {
    let (op, connection) = (&mut t.requests[id], &mut t.conns[conn]);
    op.advance(Transition::Offer);
    op.left = op.span.len;
    (head.header, head.device) = (op.header().len() as u16, device_of(&op.span));
    (head.len, head.op) = (op.span.len as u64, wire(id));
    let data = op.inline_data(t.env.config().eager_limit);
    if data.is_some() {
        head.flags |= flag::INLINE;
    } else {
        if !op.is_ready() {
            head.flags |= flag::LATE | if op.follows_others() { flag::FOLLOWS } else { 0 };
            t.order.await_ready(id);
        }
        if !op.span.is_host() && !connection.local && connection.copy_leader.on_send() {
            head.flags |= flag::LEADS;
        }
        // SAFETY: an offered op ends by the peer's answer, or else revokes its buffer.
        let place = unsafe {
            match (op.span.is_host(), connection.local) {
                (true, false) => connection.export_host(&op.span),
                // Another worker's copy from a host region would race with ours.
                (true, true) if op.has_slice() => None,
                _ => connection.export(&op.span, op.latch_hold()),
            }
        };
        let Place { export, offset } = place.unwrap_or_default();
        (head.export, head.offset) = (export, offset);
        if op.span.layout.is_some() {
            if op.span.parts().is_some() {
                head.flags |= flag::PARTS;
            } else if head.export != 0 && !connection.local {
                head.flags |= flag::SCATTERED;
                extra += Layouts::send_buffer(&mut connection.link, &op.span);
            }
        }
    }
    let data = data.unwrap_or_default();
    if head.channel != Channel::Reply as u8 && head.flags & flag::WANTED == 0 {
        connection.credits_for(head.channel).spend(message_cost(extra + op.header().len() + data.len()));
    }
    connection.link.send(&[head.wire().as_bytes(), op.header(), &data]);
    t.conns.wrote(conn);
}

/// Tells the receiver of a `LATE` offer that the buffer may now be read.
pub fn announce_ready(t: &mut Transfer<'_>, id: OpId) {
    t.conns.send(t.requests[id].conn, Ready { op: wire(id) });
}

#[inline]
pub fn on_fetch(t: &mut Transfer<'_>, conn: ConnId, fetch: Fetch) -> Result<(), Violation> {
    let (mode, why) = (Mode::decode(fetch.mode)?, Why::decode(fetch.why)?);
    let sink = if fetch.flags & flag::SCATTERED == 0 {
        PeerMemory::placed(fetch.export, fetch.offset)
    } else {
        t.conns[conn]
            .scattered_memory(Place { export: fetch.export, offset: fetch.offset }, fetch.len as usize)?
            .0
    };
    let Some(id) = t.requests.named(conn, fetch.op) else { return Ok(()) };
    let op = &mut t.requests[id];
    if op.phase() != Phase::Offered || !op.is_ready() {
        return Err("a fetch of something that is not on offer");
    }
    // No byte is fetched twice, which bounds the work that a peer can ask for.
    let end = fetch.from.saturating_add(fetch.len) as usize;
    if (fetch.from as usize) < op.fetched_to || fetch.len == 0 || end > op.span.len {
        return Err("a fetch outside the offer");
    }
    op.fetched_to = end;
    match mode {
        Mode::Push => push(t, id, fetch, sink),
        Mode::SharedBounce => staged_send::stage(t, id, fetch, Way::SharedBounce, why),
        Mode::Bounce => staged_send::stage(t, id, fetch, Way::Bounce, why),
        Mode::Stage => staged_send::stage(t, id, fetch, Way::Host, why),
    }
    Ok(())
}

/// Copies straight into the receive buffer, or stages the data if that cannot be mapped.
#[inline]
pub fn push(t: &mut Transfer<'_>, id: OpId, fetch: Fetch, memory: PeerMemory) {
    let Some(op) = t.requests.running(id) else { return };
    if op.would_block() {
        return t.deferred.retry(Retry::Push(id, Box::new((fetch, memory))));
    }
    if op.span.is_host() {
        return push_on_host(t, id, fetch, memory);
    }
    let (conn, len) = (&mut t.conns[op.conn], fetch.len as usize);
    let sink = match conn.importer.import(
        &memory,
        frame::peer_device(fetch.device),
        len,
        op.span.device,
        t.blocking.tester(op.conn),
    ) {
        Ok(Some(sink)) => sink,
        Ok(None) => return t.deferred.retry(Retry::Push(id, Box::new((fetch, memory)))),

        Err(why) => return staged_send::stage(t, id, fetch, Way::Host, why),
    };
    let Some(access) = conn.begin_access() else {
        return t.deferred.retry(Retry::Push(id, Box::new((fetch, memory))));
    };
    // SAFETY: the request keeps its memory valid, the job keeps the mapping, and both hold the range.
    let plan = unsafe { CopyPlan::copy(&sink, 0, &op.span, fetch.from as usize, len, op.span.device) };
    let job = t.requests.begin_copy(id, Step::Pushed { reader: fetch.reader, len });
    launch::start(t, plan, Job { access: Some(access), mapping: sink.into_allocation(), ..job });
}

/// The same between host buffers.
#[inline(never)]
fn push_on_host(t: &mut Transfer<'_>, id: OpId, fetch: Fetch, memory: PeerMemory) {
    let Some(copy) = host_copy::plan(t, id, fetch.from as usize, (&memory, 0..fetch.len as usize), true)
    else {
        return stage_instead(t, id, fetch);
    };
    match t.conns[t.requests[id].conn].begin_access() {
        access @ Some(_) => host_copy::start(t, id, copy, Step::Written(Box::new(fetch)), access),
        None => t.deferred.retry(Retry::Push(id, Box::new((fetch, memory)))),
    }
}

/// Stages host memory that cannot be pushed.
pub fn stage_instead(t: &mut Transfer<'_>, id: OpId, fetch: Fetch) {
    staged_send::stage(t, id, fetch, Way::Host, Why::Natural);
}

/// Counts `len` more bytes that the receiver has of an offer. The send succeeds with the last.
#[inline]
pub fn taken(t: &mut Transfer<'_>, id: OpId, len: usize, protocol: Protocol) -> Result<(), Violation> {
    let op = &mut t.requests[id];
    op.left = op.left.checked_sub(len).ok_or("it took more than was offered")?;
    if op.left == 0 {
        t.conns[op.conn].counters.count_sent(op.span.len, protocol);
        (op.outcome.len, op.outcome.protocol) = (op.span.len, protocol);
        t.completion().succeed(id);
    }
    Ok(())
}
