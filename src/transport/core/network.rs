//! A worker's part in the ucx lane: starting it, and bulk transfers, in which UCX reads or writes a buffer itself.

use std::os::fd::RawFd;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::State;
use super::state::{BulkTransfer, ConnId, Direction, Job, LARGEST_BULK, OpId, Plan, Step};
use crate::memory::{Slot, Span};
use crate::topology::Protocol;
use crate::transport::lanes::ucx::{Call, ControlSocket, UcxHandle};
use crate::transport::lanes::{Broken, Lane};
use crate::transport::path::Carrier;
use crate::transport::protocol::frame::{Bulk, Head};
use crate::transport::protocol::{Violation, Why};
use crate::transport::refusals;
use crate::{Error, Result};

impl State {
    /// Starts UCX on first use.
    pub fn ucx(&mut self) -> Result<Arc<UcxHandle>> {
        self.ucx.start(self.env.info(), self.env.signal())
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
        let (busy, ended) = self.ucx.progress();
        for (name, failure) in ended {
            self.on_landed(name, failure);
            self.drain();
        }
        busy
    }

    pub(super) fn attend_network(&mut self, ready: &[RawFd]) {
        for (control, call) in self.acceptors.take_ucx_calls() {
            self.answer(control, call);
        }
        self.ucx.attend(ready, |BulkTransfer { job, slot, .. }| {
            // An owned buffer can stay with its failed op for as long as it takes. A borrowed one keeps its scope from ending.
            let op = &self.requests[job.op];
            (op.error.is_some() && !op.owned && slot.is_none())
                || self.conns.get(job.conn).is_none_or(|conn| conn.ended().is_some())
        });
    }

    /// Sends `data`, which is in the op's buffer or is the slot. The pipeline counts it until it has gone.
    pub(super) fn send_bulk(&mut self, conn: ConnId, op: OpId, head: Bulk, data: &Span, slot: Option<Slot>) {
        let direction = Direction::Out { len: data.len, from_gpu: !data.is_host() };
        let transfer = self.begin(op, conn, slot, direction);
        match self.conns[conn].link.bulk() {
            // SAFETY: the transfer keeps the slot, or the op from being done.
            Some(link) => unsafe { link.send(head.wire().as_bytes(), data, transfer) },
            None => self.on_landed(transfer, Some("the connection has ended".into())),
        }
    }

    fn begin(&mut self, op: OpId, conn: ConnId, slot: Option<Slot>, direction: Direction) -> u64 {
        self.requests[op].copies += 1;
        self.ucx.add(BulkTransfer { job: Job::new(op, conn, Step::Landed { chunk: 0 }), slot, direction })
    }

    pub(super) fn on_bulk(&mut self, conn: ConnId, head: Bulk) -> Result<(), Violation> {
        const UNSUITED: Violation = "bulk data on a link that carries none";
        let len = head.len as usize;
        if len > LARGEST_BULK {
            return Err("an oversized piece of bulk data");
        }
        let Some(id) = self.staged_reader(conn, head.reader, head.at, len, Why::decode(head.why)?)? else {
            return Ok(());
        };
        let link = self.conns[conn].link.bulk().ok_or(UNSUITED)?;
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
        let transfer = self.begin(id, conn, slot, Direction::In { at });
        let link = self.conns[conn].link.bulk().ok_or(UNSUITED)?;
        // SAFETY: the transfer keeps the slot, or the op from being done.
        unsafe { link.receive(&into, transfer) };
        Ok(())
    }

    fn on_landed(&mut self, name: u64, failure: Option<String>) {
        let Some(BulkTransfer { job, slot, direction }) = self.ucx.take(name) else { return };
        let (op, conn) = (job.op, job.conn);
        let result = match failure {
            None => Ok(0),
            Some(reason) => {
                self.deferred.lose(conn, Broken::Lost(reason));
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
        self.deferred.copy_done(job, result);
    }
}
