//! A worker's part in the ucx lane: starting it, and bulk transfers, in which UCX reads or writes a buffer itself.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;
use zerocopy::IntoBytes;

use super::State;
use super::copies::{Job, Plan, Step};
use super::state::{ConnId, OpId, unwire, wire};
use crate::memory::{Slot, Span};
use crate::topology::Protocol;
use crate::transport::lanes::ucx::{Call, ControlSocket, UcxHandle};
use crate::transport::lanes::{Broken, Lane};
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::{Bulk, Head};
use crate::transport::protocol::{Violation, Why};
use crate::transport::refusals;
use crate::{Error, Result};

/// How long UCX may keep memory that has to come back, before the connection is ended to get it.
const STUCK_AFTER: Duration = Duration::from_secs(2);

slotmap::new_key_type! {
    struct TransferId;
}

/// Its op counts it as a copy, so the op is not done while UCX may touch its buffer.
struct Transfer {
    op: OpId,
    conn: ConnId,
    /// `None` if UCX has the op's own buffer.
    slot: Option<Slot>,
    direction: Direction,
    unwanted_since: Option<Instant>,
}

enum Direction {
    Out { len: usize, from_gpu: bool },
    In { at: usize },
}

#[derive(Default)]
pub(super) struct Network {
    ucx: Option<Arc<UcxHandle>>,
    /// Whether UCX is polled in every round. If not, its events raise the signal.
    active: bool,

    transfers: SlotMap<TransferId, Transfer>,
}

impl Network {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.active
    }

    /// False if it has to be polled.
    pub fn arm(&mut self) -> bool {
        let armed = self.ucx.as_ref().is_none_or(|ucx| ucx.arm());
        self.active |= !armed;
        armed
    }

    pub fn wants_tick(&self) -> bool {
        self.ucx.as_ref().is_some_and(|ucx| ucx.is_closing_connections())
    }
}

impl State {
    /// Starts UCX on first use.
    pub fn ucx(&mut self) -> Result<Arc<UcxHandle>> {
        let ucx = self
            .network
            .ucx
            .take()
            .map_or_else(|| UcxHandle::open(self.env.info(), self.env.signal()), Ok)?;
        self.network.active = true;
        Ok(self.network.ucx.insert(ucx).clone())
    }

    /// Takes the connection of a caller that has been admitted. The signal already watches its control socket.
    pub fn answer(&mut self, control: ControlSocket, call: Call) {
        let ucx = match self.env.config().lanes.has(Lane::Ucx) {
            _ if self.progress.is_shut_down() => Err(Error::Closed),
            true => self.ucx(),
            false => Err(Error::invalid("its GPULANE_LANES leaves out ucx")),
        };
        let caller = call.hello.address.clone();
        match ucx.inspect_err(|error| control.refuse(error)).and_then(|ucx| ucx.answer(control, call)) {
            Ok((hello, link)) => drop(self.admit(hello, link, Carrier::Network)),
            Err(error) => refusals::log(caller, error),
        }
    }

    pub(super) fn progress_network(&mut self) -> bool {
        let (Some(ucx), mut landed) = (&self.network.ucx, Vec::new()) else { return false };
        let (busy, active) = ucx.progress(&mut landed);
        self.network.active = active || busy;
        let any = !landed.is_empty();
        landed.into_iter().for_each(|(transfer, failure)| self.on_landed(unwire(transfer), failure));
        busy || any
    }

    pub(super) fn attend_network(&mut self, ready: &[RawFd]) {
        for (control, call) in self.acceptors.take_ucx_calls() {
            self.answer(control, call);
        }
        let Some(ucx) = &self.network.ucx else { return };
        self.network.active |= ucx.attend(ready);
        let now = Instant::now();
        for (id, transfer) in &mut self.network.transfers {
            // An owned buffer can stay in quarantine. A borrowed one keeps its scope from ending.
            let op = &self.requests[transfer.op];
            let is_needed = op.error.is_some() && !op.owned && transfer.slot.is_none();
            if (is_needed || self.conns.get(transfer.conn).is_none_or(|conn| conn.ended.is_some()))
                && now - *transfer.unwanted_since.get_or_insert(now) > STUCK_AFTER
            {
                ucx.abandon(wire(id), "it stalled in the middle of a transfer that was given up");
            }
        }
    }

    /// Sends `data`, which is in the op's buffer or is the slot. The pipeline counts it until it has gone.
    pub(super) fn send_bulk(&mut self, conn: ConnId, op: OpId, head: Bulk, data: &Span, slot: Option<Slot>) {
        let direction = Direction::Out { len: data.len, from_gpu: !data.is_host() };
        let transfer = self.begin(Transfer { op, conn, slot, direction, unwanted_since: None });
        match self.conns[conn].link.as_mut().and_then(|link| link.bulk()) {
            // SAFETY: the transfer keeps the slot, or the op from being done.
            Some(link) => unsafe { link.send(head.wire().as_bytes(), data, wire(transfer)) },
            None => self.on_landed(transfer, Some("the connection has ended".into())),
        }
    }

    fn begin(&mut self, transfer: Transfer) -> TransferId {
        self.requests[transfer.op].copies += 1;
        self.network.transfers.insert(transfer)
    }

    pub(super) fn on_bulk(&mut self, conn: ConnId, head: Bulk) -> Result<(), Violation> {
        const UNSUITED: Violation = "bulk data on a link that carries none";
        let len = head.len as usize;
        if len > super::staged::LARGEST_BULK {
            return Err("an oversized piece of bulk data");
        }
        let Some(id) = self.staged_reader(conn, head.reader, head.at, len, Why::decode(head.why)?)? else {
            return Ok(());
        };
        let link = self.conns[conn].link.as_mut().and_then(|link| link.bulk()).ok_or(UNSUITED)?;
        let op = &mut self.requests[id];
        let at = op.outcome.len + head.at as usize;
        let (into, slot) = match (link.reaches(&op.span)
            && op.span.device.is_none_or(|gpu| gpu.takes_remote_writes()))
        .then(|| op.span.clone().slice(at as u64, len))
        .flatten()
        {
            Some(direct) => (direct, None),
            None => {
                let slot = self.env.host_slot(len);
                (slot.span.clone(), Some(slot))
            }
        };
        op.left -= len;
        op.outcome.protocol = if into.is_host() { Protocol::HostStaging } else { Protocol::ZeroCopy };
        let transfer = self.begin(Transfer {
            op: id,
            conn,
            slot,
            direction: Direction::In { at },
            unwanted_since: None,
        });
        let link = self.conns[conn].link.as_mut().and_then(|link| link.bulk()).ok_or(UNSUITED)?;
        // SAFETY: the transfer keeps the slot, or the op from being done.
        unsafe { link.receive(&into, wire(transfer)) };
        Ok(())
    }

    fn on_landed(&mut self, id: TransferId, failure: Option<String>) {
        let Some(Transfer { op, conn, slot, direction, .. }) = self.network.transfers.remove(id) else {
            return;
        };
        let result = match failure {
            None => Ok(0),
            Some(reason) => {
                self.lose(conn, Broken::Lost(reason));
                Err(Error::Aborted)
            }
        };
        match (direction, slot) {
            (Direction::Out { len, from_gpu }, _) => {
                self.conns.get_mut(conn).into_iter().for_each(|conn| conn.pipeline.uncount(len, from_gpu))
            }
            (Direction::In { at }, Some(slot)) if result.is_ok() && self.requests.is_running(op) => {
                // SAFETY: the request keeps its memory valid and holds the range, and the job keeps the slot.
                let plan =
                    unsafe { Plan::new(&self.requests[op].span, at, &slot.span, 0, slot.span.len, None) };
                self.run(plan, Job::new(op, conn, Step::Uploaded(Box::new(slot))));
            }
            (Direction::In { .. }, None) if result.is_ok() => {
                if let Some(Err(error)) = self.requests[op].span.device.map(|gpu| gpu.flush_remote_writes()) {
                    self.fail(op, error.into());
                }
            }
            (Direction::In { .. }, _) => {}
        }
        self.job_done(Job::new(op, conn, Step::Landed { chunk: 0 }), result);
    }
}
