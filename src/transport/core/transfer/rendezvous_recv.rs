//! The receiver's side of a rendezvous: choosing the route, then pulling the data or asking for it with `Fetch`.

use std::ops::Range;

use super::context::Transfer;
use super::{host_copy, landing, launch};
use crate::cuda_ipc::Place;
use crate::topology::Protocol;
use crate::transport::core::state::{
    Body, ConnId, CopyPlan, Job, Layouts, Message, Offered, Op, OpId, Outcome, PeerMemory, Phase, Retry,
    Step, Transition, device_of, wire,
};
use crate::transport::protocol::frame::{Channel, Fetch, Mode, flag};
use crate::transport::protocol::{Case, Route, Violation, Why};

/// Starts to move an offered message by the best route. If a mapping fails, it chooses again without that route.
#[inline(always)]
pub fn route(t: &mut Transfer<'_>, id: OpId) {
    let op = &t.requests[id];
    let Body::Offered(offered) = &t.inbox[op.message].body else { return };
    let conn = &mut t.conns[op.conn];
    let (Some(ours), Some(theirs)) = (op.span.device, offered.device) else {
        if op.span.is_host() && offered.device.is_none() && !conn.local {
            return route_on_host(t, id);
        }
        // One end is host memory. Within a process, the CPU or a GPU reaches it unless it is pageable.
        let direct = matches!(&offered.memory, PeerMemory::Local(lent) if match (lent.span.device, op.span.device) {
            (Some(gpu), None) => op.span.is_pinned_for(gpu),
            (None, Some(gpu)) => lent.span.is_pinned_for(gpu),
            // Only a region's owner can keep its puts and atomics from racing with the CPU's copy.
            _ => t.inbox[op.message].channel != Channel::Reply,
        });
        if !direct || pull(t, id).is_err() {
            fetch(t, id, Mode::Stage, Why::Natural, Place::default());
        }
        return;
    };
    let mut case = Case {
        len: op.segment,
        messages: conn.offers.len(),
        is_answer: conn.copy_leader.take_sent(),
        reach: Err(Why::Natural),
        can_pull: !matches!(offered.memory, PeerMemory::None),
        // Only memory that we can keep from the user for as long as it takes is exposed to a peer's writes.
        // A push starts at a layout's first byte.
        can_push: op.owned
            && (op.span.layout.is_none() || op.outcome.len == 0)
            && conn.epoch().is_some_and(|epoch| epoch.sees_exit()),
        leads: conn.copy_leader.is_ours(),
        obstacle: if offered.has_parts || op.span.parts().is_some() {
            Why::Batch
        } else {
            Why::NotExportable
        },
    };
    let conn = op.conn;
    loop {
        let reach = t.conns[conn].importer.reach(ours, theirs);
        match (Case { reach, ..case }).route() {
            Route::Pull => match pull(t, id) {
                Ok(()) => return,
                Err(why) if t.conns[conn].local => {
                    return fetch(t, id, Mode::Stage, why, Place::default());
                }
                Err(why) => (case.can_pull, case.obstacle) = (false, why),
            },
            Route::Fetch(Mode::Push, why) => {
                let op = &t.requests[id];
                // SAFETY: an exposed op ends by the peer's `Pushed`, or else revokes its buffer.
                match unsafe { t.conns[conn].export(&op.span, None) } {
                    Some(Place { export, offset }) => {
                        let place = Place { export, offset: offset + op.outcome.len as u64 };
                        return fetch(t, id, Mode::Push, why, place);
                    }
                    None => case.can_push = false,
                }
            }
            Route::Fetch(mode, why) => return fetch(t, id, mode, why, Place::default()),
        }
    }
}

/// The same for two host buffers in different processes. See [`host_copy`].
#[inline(never)]
fn route_on_host(t: &mut Transfer<'_>, id: OpId) {
    let Op { message, segment: len, outcome: Outcome { len: at, .. }, .. } = t.requests[id];
    let Message { body: Body::Offered(Offered { memory, .. }), taken, .. } = &t.inbox[message] else {
        return;
    };
    let (memory, taken) = (memory.clone(), *taken);
    let share = (!matches!(memory, PeerMemory::None)).then(|| host_copy::senders_share(t, id)).flatten();
    let from = match share {
        Some((all, place)) if all == len => return fetch(t, id, Mode::Push, Why::Natural, place),
        share => share.map_or(0, |(half, _)| half),
    };
    let Some(copy) = host_copy::plan(t, id, at + from, (&memory, taken + from..taken + len), false) else {
        return fetch(t, id, Mode::Stage, Why::Natural, Place::default());
    };
    match share {
        Some((_, place)) => fetch_part(t, id, 0..from, Mode::Push, Why::Natural, place),
        None => t.requests[id].advance(Transition::Receive),
    }
    let op = &mut t.requests[id];
    (op.left, op.fetched_to, op.has_read, op.outcome.protocol) = (from, from, true, Protocol::ZeroCopy);
    host_copy::start(t, id, copy, Step::Read { from }, None)
}

/// Has the sender stage a message from this byte on. The caller has counted those bytes as left.
pub fn stage_rest(t: &mut Transfer<'_>, id: OpId, from: usize) {
    match t.requests.running(id) {
        // A chunk would end the exposure, while the sender may still be writing.
        Some(op) if op.phase() == Phase::Exposed => t.deferred.retry(Retry::Rest(id, from)),
        Some(op) => fetch_part(
            t,
            id,
            from..op.segment,
            Mode::Stage,
            Why::Natural,
            Place { export: 0, offset: from as u64 },
        ),
        None => {}
    }
}

/// Copies straight from the send buffer, or says why that cannot be done.
#[inline]
fn pull(t: &mut Transfer<'_>, id: OpId) -> Result<(), Why> {
    let op = &mut t.requests[id];
    let (message, conn) = (&t.inbox[op.message], &mut t.conns[op.conn]);
    let Body::Offered(offered) = &message.body else { return Err(Why::Natural) };
    let Some(source) = conn.importer.import(
        &offered.memory,
        offered.device,
        message.len,
        op.span.device,
        t.blocking.tester(op.conn),
    )?
    else {
        t.deferred.retry(Retry::Receive(id));
        return Ok(());
    };
    let mut access = None;
    if conn.local {
        if !op.span.copies_with(&source) {
            fetch(t, id, Mode::Bounce, Why::Natural, Place::default());
            return Ok(());
        }
        access = conn.begin_access();
        if access.is_none() {
            t.deferred.retry(Retry::Receive(id));
            return Ok(());
        }
    }
    op.advance(Transition::Receive);
    (op.left, op.has_read) = (0, !conn.local);
    op.outcome.protocol = Protocol::ZeroCopy;
    // SAFETY: the request keeps its memory valid. The job keeps the mapping, or its `access` the sender's buffer.
    let plan = unsafe {
        CopyPlan::copy(&op.span, op.outcome.len, &source, message.taken, op.segment, op.span.device)
    };
    let job = t.requests.begin_copy(id, Step::Landed { chunk: 0 });
    launch::start(t, plan, Job { access, mapping: source.into_allocation(), ..job });
    Ok(())
}

/// Asks the sender to move the data.
#[inline]
fn fetch(t: &mut Transfer<'_>, id: OpId, mode: Mode, why: Why, place: Place) {
    fetch_part(t, id, 0..t.requests[id].segment, mode, why, place)
}

/// The same for these bytes of the segment.
#[inline]
fn fetch_part(
    t: &mut Transfer<'_>,
    id: OpId,
    part: Range<usize>,
    mode: Mode,
    why: Why,
    Place { export, offset }: Place,
) {
    let conn = t.requests[id].conn;
    if let Err(error) = t.conns.note_staging(conn, why, t.env.config()) {
        return t.completion().fail(id, error);
    }
    let op = &mut t.requests[id];
    let message = &t.inbox[op.message];
    op.advance(if mode == Mode::Push { Transition::Expose } else { Transition::Receive });
    op.outcome.protocol = match mode {
        Mode::Push => Protocol::ZeroCopy,
        Mode::Stage => Protocol::HostStaging,
        Mode::Bounce | Mode::SharedBounce => Protocol::DeviceBounce,
    };
    let mut flags = 0;
    if mode == Mode::Push && op.span.layout.is_some() {
        flags = flag::SCATTERED;
        Layouts::send_buffer(&mut t.conns[conn].link, &op.span);
    }
    let (mode, why, device, reader) = (mode as u8, why as u8, device_of(&op.span), wire(id));
    let (from, len, op) = ((message.taken + part.start) as u64, part.len() as u64, message.op);
    t.conns.send(conn, Fetch { mode, flags, why, device, op, reader, from, len, export, offset });
}

#[inline]
pub fn on_pushed(t: &mut Transfer<'_>, conn: ConnId, reader: u64) -> Result<(), Violation> {
    let Some(id) = t.requests.named(conn, reader) else { return Ok(()) };
    let op = &mut t.requests[id];
    if op.phase() != Phase::Exposed {
        return Err("a push that was not asked for");
    } else if op.fetched_to == 0 {
        landing::segment_done(t, id, false);
    } else {
        op.advance(Transition::Receive);
        op.left -= op.fetched_to;
        t.conns[conn].cross_memory.on_half();
        landing::check_arrival(t, id);
    }
    Ok(())
}
