//! Running copies on the CPU or a GPU, and what follows each.

use super::State;
use super::state::{Job, Plan, Role, Step};
use crate::topology::Protocol;
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::{ChunkDone, Finish, Pushed, Status};
use crate::{Error, Result};

impl State {
    #[inline(always)]
    pub(super) fn run(&mut self, plan: Plan, job: Job) {
        let op = &mut self.requests[job.op];
        op.copies += 1;
        match plan {
            Plan::Done => self.deferred.copy_done(job, Ok(0)),
            _ if op.latch_hold().is_some_and(|hold| hold.latch.has_expired()) => {
                self.deferred.copy_done(job, Err(Error::Timeout))
            }
            _ => self.copies.queue(plan, job),
        }
    }

    /// Handles the copies that have ended, and says whether there were any.
    #[inline]
    pub(super) fn reap_copies(&mut self) -> bool {
        let mut any = false;
        while let Some((job, result)) = self.copies.next_ended() {
            any = true;
            self.conns.begin_batch();
            self.job_done(job, result.map_err(Error::from));
            self.drain();
        }
        if any {
            self.conns.end_batch();
        }
        any
    }

    #[inline]
    pub(super) fn job_done(&mut self, Job { op: id, conn, step, access, mapping }: Job, result: Result<u64>) {
        drop(mapping);
        if let Some(access) = access {
            self.conns[conn].end_access(access);
        }
        let value = result.unwrap_or_else(|error| {
            self.give_up(id, error);
            0
        });
        let op = &mut self.requests[id];
        op.copies -= 1;
        let (running, role, len) = (!op.has_ended(), op.role, op.span.len);
        match step {
            Step::Landed { chunk } if chunk != 0 => {
                self.conns.send(conn, ChunkDone { why: Why::Natural as u8, chunk })
            }
            Step::Reclaimed { keeper } => self.release(keeper),
            Step::Filled(chunk) => {
                self.ship(conn, chunk);
                return self.try_complete(id);
            }
            Step::Pushed { reader, len } if running => {
                self.conns.acknowledge(conn, Pushed { reader });
                if self.taken(id, len, Protocol::ZeroCopy).is_err() {
                    self.fail(id, Error::Aborted);
                }
                return;
            }
            Step::Direct if running => {
                (op.outcome.len, op.outcome.protocol) = (len, Protocol::ZeroCopy);
                let counters = &mut self.conns[conn].counters;
                match role {
                    Role::Put(_) => counters.count_sent(len, Protocol::ZeroCopy),
                    _ => counters.count_received(len, Protocol::ZeroCopy, true),
                }
                return self.succeed(id);
            }
            Step::Atomic if running => {
                if let Role::Serve(op) = role {
                    self.conns.send(conn, Finish { status: Status::Eager as u8, op, value });
                }
                return self.succeed(id);
            }
            _ => {}
        }
        if running { self.check_arrival(id) } else { self.try_complete(id) }
    }
}
