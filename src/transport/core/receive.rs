//! The receiving side: moving a matched message into its buffer.

use slotmap::Key;

use super::State;
use super::state::{
    Body, ConnId, Job, MessageId, Offered, OpId, PeerMemory, Phase, Plan, Retry, Role, Step, device_of, wire,
};
use crate::cuda_ipc::Place;
use crate::memory::Span;
use crate::topology::Protocol;
use crate::transport::protocol::frame::{Channel, Fetch, Finish, Mode, Status};
use crate::transport::protocol::{Case, Reach, Route, Violation, Why};

impl State {
    /// Has `reader` receive a message, or as much of a stream's as it has room for.
    #[inline]
    pub(super) fn bind(&mut self, reader: OpId, id: MessageId) {
        let (op, message) = (&mut self.requests[reader], &mut self.inbox[id]);
        (op.phase, op.message, message.reader) = (Phase::Matched, id, reader);
        (op.outcome.tag, op.outcome.peer, op.outcome.conn) = (message.tag, message.peer, message.conn);
        op.segment = (message.len - message.taken).min(op.span.len - op.outcome.len);
        op.left = op.segment;
        if !op.fenced {
            // What has wholly arrived no longer depends on its sender.
            let conn = if message.op == 0 { ConnId::null() } else { message.conn };
            self.attach(reader, conn);
        }
        self.receive(reader);
    }

    /// Starts to move the data, if both buffers are ready.
    #[inline]
    pub(super) fn receive(&mut self, id: OpId) {
        let Some(op) = self.requests.get(id).filter(|op| op.phase == Phase::Matched) else { return };
        if self.order.is_committing() && op.latch_hold().is_some() && self.copy_on_stream(id) {
            return;
        }
        let op = &mut self.requests[id];
        let message = &self.inbox[op.message];
        match &message.body {
            Body::Gone(error) => self.fail(id, (**error).clone()),
            Body::Offered(Offered { late: true, .. }) | Body::Coming => {}
            _ if op.segment == 0 => {
                op.phase = Phase::Receiving;
                self.check_arrival(id);
            }
            _ if !op.is_ready() => self.order.await_ready(id),
            _ if op.would_block() => self.deferred.retry(Retry::Receive(id)),
            Body::Bytes(bytes) => {
                let data = Span::from(&bytes[message.taken..][..op.segment]);
                (op.phase, op.outcome.protocol) = (Phase::Receiving, Protocol::Eager);
                self.land(id, 0, &data);
            }
            &Body::Kept(keeper) => self.copy_kept(id, keeper),
            Body::Offered(_) => self.route(id),
        }
    }

    /// Copies up to a frame's worth of bytes to `at` bytes into the segment that an op is receiving.
    pub(super) fn land(&mut self, id: OpId, at: usize, data: &Span) {
        let op = &mut self.requests[id];
        op.left -= data.len;
        let at = op.outcome.len + at;
        if op.span.is_host() {
            // SAFETY: the request keeps its memory valid.
            unsafe { op.span.copy_from(at, data, 0, data.len) };
            return self.check_arrival(id);
        }
        let slot = self.env.host_slot(data.len);
        // SAFETY: the request keeps its memory valid. A GPU reads from the slot, which the job keeps.
        let plan = unsafe {
            slot.span.copy_from(0, data, 0, data.len);
            Plan::new(&op.span, at, &slot.span, 0, data.len, None)
        };
        let job = Job::new(id, op.conn, Step::Uploaded(Box::new(slot)));
        self.run(plan, job);
    }

    #[inline(always)]
    fn route(&mut self, id: OpId) {
        let op = &self.requests[id];
        let Body::Offered(offered) = &self.inbox[op.message].body else { return };
        let conn = &mut self.conns[op.conn];
        let (Some(ours), Some(theirs)) = (op.span.device, offered.device) else {
            // One end is host memory. Within a process, the CPU or a GPU reaches it unless it is pageable.
            let direct = matches!(&offered.memory, PeerMemory::Local(lent) if match (lent.span.device, op.span.device) {
                (Some(gpu), None) => op.span.is_pinned_for(gpu),
                (None, Some(gpu)) => lent.span.is_pinned_for(gpu),
                // Only a region's owner can keep its puts and atomics from racing with the CPU's copy.
                _ => self.inbox[op.message].channel != Channel::Reply,
            });
            if !direct || self.pull(id).is_err() {
                self.fetch(id, Mode::Stage, Why::Natural, Place::default());
            }
            return;
        };
        let mut case = Case {
            len: op.segment,
            reach: Err(Why::Natural),
            can_pull: !matches!(offered.memory, PeerMemory::None),
            // Only memory that we can keep from the user for as long as it takes is exposed to a peer's writes.
            can_push: op.owned
                && op.span.layout.is_none()
                && conn.epoch().is_some_and(|epoch| epoch.sees_exit()),
            leads: conn.copy_leader.is_ours(),
            obstacle: if offered.scattered { Why::Scattered } else { Why::NotExportable },
        };
        let conn = op.conn;
        loop {
            let reach = self.conns[conn].importer.reach(ours, theirs);
            let shared = matches!(reach, Ok(Reach::Same));
            match (Case { reach, ..case }).route() {
                Route::Pull => match self.pull(id) {
                    Ok(()) => return,
                    Err(why) if self.conns[conn].local => {
                        return self.fetch(id, Mode::Stage, why, Place::default());
                    }
                    Err(why) => (case.can_pull, case.obstacle) = (false, why),
                },
                Route::Push => {
                    let op = &self.requests[id];
                    match self.conns[conn].export(&op.span, None) {
                        Some(Place { export, offset }) => {
                            let place = Place { export, offset: offset + op.outcome.len as u64 };
                            return self.fetch(id, Mode::Push, Why::Natural, place);
                        }
                        None => case.can_push = false,
                    }
                }
                Route::Bounce(why) if shared => {
                    return self.fetch(id, Mode::SharedBounce, why, Place::default());
                }
                Route::Bounce(why) => return self.fetch(id, Mode::Bounce, why, Place::default()),
                Route::Stage(why) => return self.fetch(id, Mode::Stage, why, Place::default()),
            }
        }
    }

    /// Copies straight from the send buffer, or says why that cannot be done.
    #[inline]
    fn pull(&mut self, id: OpId) -> Result<(), Why> {
        let op = &mut self.requests[id];
        let (message, conn) = (&self.inbox[op.message], &mut self.conns[op.conn]);
        let Body::Offered(offered) = &message.body else { return Err(Why::Natural) };
        let source = conn.importer.import(&offered.memory, offered.device, message.len, op.span.device)?;
        let mut job = Job::new(id, op.conn, Step::Landed { chunk: 0 });
        if conn.local {
            if !op.span.copies_with(&source) {
                self.fetch(id, Mode::Bounce, Why::Natural, Place::default());
                return Ok(());
            }
            job.access = conn.begin_access();
            if job.access.is_none() {
                self.deferred.retry(Retry::Receive(id));
                return Ok(());
            }
        }
        (op.phase, op.left, op.has_read) = (Phase::Receiving, 0, !conn.local);
        op.outcome.protocol = Protocol::ZeroCopy;
        // SAFETY: the request keeps its memory valid. The job keeps the mapping, or pins the sender's buffer.
        let plan = unsafe {
            Plan::new(&op.span, op.outcome.len, &source, message.taken, op.segment, op.span.device)
        };
        job.mapping = source.allocation;
        self.run(plan, job);
        Ok(())
    }

    /// Asks the sender to move the data.
    #[inline]
    fn fetch(&mut self, id: OpId, mode: Mode, why: Why, Place { export, offset }: Place) {
        let conn = self.requests[id].conn;
        if let Err(error) = self.conns.note_staging(conn, why, self.env.config()) {
            return self.fail(id, error);
        }
        let op = &mut self.requests[id];
        let message = &self.inbox[op.message];
        (op.phase, op.outcome.protocol) = match mode {
            Mode::Push => (Phase::Exposed, Protocol::ZeroCopy),
            Mode::Stage => (Phase::Receiving, Protocol::HostStaging),
            _ => (Phase::Receiving, Protocol::DeviceBounce),
        };
        let (mode, why, device, reader) = (mode as u8, why as u8, device_of(&op.span), wire(id));
        let (from, len, op) = (message.taken as u64, op.segment as u64, message.op);
        self.conns.send(conn, Fetch { mode, why, device, op, reader, from, len, export, offset });
    }

    #[inline]
    pub(super) fn on_pushed(&mut self, conn: ConnId, reader: u64) -> Result<(), Violation> {
        let Some(id) = self.requests.named(conn, reader) else { return Ok(()) };
        if self.requests[id].phase != Phase::Exposed {
            return Err("a push that was not asked for");
        }
        self.segment_done(id, false);
        Ok(())
    }

    /// Completes the segment if all of it has landed, and nothing that it read was revoked meanwhile.
    #[inline]
    pub(super) fn check_arrival(&mut self, id: OpId) {
        let Some(op) =
            self.requests.get(id).filter(|op| op.phase == Phase::Receiving && op.left == 0 && op.copies == 0)
        else {
            return;
        };
        if op.has_read && self.conns.get(op.conn).is_some_and(|conn| !conn.knows_all_revocations()) {
            return self.deferred.retry(Retry::Verify(id));
        }
        self.segment_done(id, true);
    }

    #[inline]
    fn segment_done(&mut self, id: OpId, answer: bool) {
        let op = &mut self.requests[id];
        let (message_id, len, protocol) = (std::mem::take(&mut op.message), op.segment, op.outcome.protocol);
        let message = &mut self.inbox[message_id];
        (op.phase, op.has_read, message.reader) = (Phase::Queued, false, OpId::null());
        op.outcome.len += len;
        message.taken += len;
        let has_stand_in = op.rare.as_ref().is_some_and(|rare| !rare.stand_in.is_null());
        let (role, conn, sender, whole) = (op.role, message.conn, message.op, message.taken == message.len);
        if sender != 0 {
            self.conns[conn].counters.count_received(len, protocol, whole);
            if answer {
                let finish = Finish { status: Status::of(Ok(protocol)) as u8, op: sender, value: len as u64 };
                self.conns.acknowledge(conn, finish);
            }
        }
        if whole {
            self.forget(message_id);
        }
        match role {
            Role::Read { peer, pair_index, .. } => self.deferred.retry(Retry::Stream((peer, pair_index))),
            _ if has_stand_in => self.fill_stand_in(id),
            _ => self.succeed(id),
        }
    }
}
