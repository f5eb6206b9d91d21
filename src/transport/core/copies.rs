//! Running copies on the CPU or a GPU, and what follows each.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::State;
use super::staged::Chunk;
use super::state::{ConnId, OpId, Role};
use crate::cuda::{AtomicEntry, Device, Engine, Piece, Pieces, Via};
use crate::memory::{Allocation, Slot, Span, pair_up};
use crate::topology::Protocol;
use crate::transport::protocol::Why;
use crate::transport::protocol::frame::{ChunkDone, Finish, Head, Pushed, Status};
use crate::{Error, Result};

pub(super) enum Step {
    /// Bytes of a message are in the receive buffer. They came from the sender's chunk, unless that is 0.
    Landed {
        chunk: u64,
    },
    /// The same, from a slot of our own.
    Uploaded(#[expect(dead_code, reason = "the GPU reads it")] Box<Slot>),
    /// The same, from the buffer of a dropped receive, which the job holds.
    Reclaimed {
        keeper: OpId,
    },
    Pushed {
        reader: u64,
        len: usize,
    },
    Filled(Box<Chunk>),
    /// A put or get on a mapped region.
    Direct,
    Atomic,
}

/// A copy for an op, which cannot be done until the copy is.
pub(super) struct Job {
    pub op: OpId,
    pub conn: ConnId,
    pub step: Step,
    pub access: Option<u64>,
    /// Keeps the peer's memory mapped.
    pub mapping: Option<Arc<Allocation>>,
}

impl Job {
    #[inline(always)]
    pub fn new(op: OpId, conn: ConnId, step: Step) -> Self {
        Self { op, conn, step, access: None, mapping: None }
    }
}

/// A frame that waits for the end of its batch, ready to be copied to the link.
#[derive(Default)]
pub(super) struct Answer {
    conn: ConnId,
    len: usize,
    bytes: [u8; 1 + size_of::<Finish>()],
}

pub(super) enum Plan {
    /// The CPU has done it.
    Done,
    One(&'static Device, Via, Piece),
    Many(&'static Device, Via, Box<dyn Pieces>),
    Atomic(&'static Device, AtomicEntry),
}

impl Plan {
    /// How to copy `len` bytes from `skip` bytes into `src` to `at` bytes into `dst`. Between two GPUs, `ours` does it.
    ///
    /// # Safety
    /// Both spans hold those bytes, and stay valid until the plan's job is done. The span of `ours`
    /// [`copies_with`](Span::copies_with) the other.
    #[inline(always)]
    pub unsafe fn new(
        dst: &Span,
        at: usize,
        src: &Span,
        skip: usize,
        len: usize,
        ours: Option<&'static Device>,
    ) -> Self {
        let (device, via) = match (src.device, dst.device) {
            (None, None) => {
                // SAFETY: the caller vouches for the memory.
                unsafe { dst.copy_from(at, src, skip, len) };
                return Self::Done;
            }
            (Some(from), Some(to)) => {
                let device = if ours == Some(from) { from } else { to };
                (device, Span::via(src, dst, device))
            }
            (None, Some(to)) if src.is_pinned_for(to) && dst.is_mapped_on(to) => (to, Via::Upload),
            (Some(from), None) if dst.is_pinned_for(from) && src.is_mapped_on(from) => (from, Via::Download),
            (None, Some(device)) | (Some(device), None) => (device, Via::Pageable),
        };
        let via = if src.is_async_freeable() || dst.is_async_freeable() {
            via.without_driver(src.is_host())
        } else {
            via
        };
        if src.layout.is_none() && dst.layout.is_none() {
            Self::One(
                device,
                via,
                Piece { src: src.ptr + skip as u64, dst: dst.ptr + at as u64, len: len as u64 },
            )
        } else {
            Self::Many(device, via, Box::new(pair_up(src.cursor(skip), dst.cursor(at), len)))
        }
    }
}

impl State {
    #[inline]
    fn engine(&mut self, device: &'static Device) -> usize {
        self.engines.iter().position(|engine| engine.device == device).unwrap_or_else(|| {
            self.engines.push(Engine::new(device, !self.env.config().copy_engines_only));
            self.engines.len() - 1
        })
    }

    #[inline(always)]
    pub(super) fn run(&mut self, plan: Plan, job: Job) {
        let op = &mut self.requests[job.op];
        op.copies += 1;
        let engine = match plan {
            Plan::Done => return self.job_done(job, Ok(0)),
            _ if op.latch_hold().is_some_and(|latch_hold| latch_hold.latch.has_expired()) => {
                return self.job_done(job, Err(Error::Timeout));
            }
            Plan::One(device, ..) | Plan::Many(device, ..) | Plan::Atomic(device, _) => self.engine(device),
        };
        let engine = &mut self.engines[engine];
        // SAFETY: whoever made the plan vouches for the memory until the job is done.
        unsafe {
            match plan {
                Plan::One(_, via, piece) => engine.copy(piece, via, job),
                Plan::Many(_, via, pieces) => engine.scatter(pieces, via, job),
                Plan::Atomic(_, entry) => engine.atomic(entry, job),
                Plan::Done => {}
            }
        }
    }

    /// After a post: a lone copy starts now, and others gather until the next progress.
    #[inline]
    pub(super) fn start_copies(&mut self) {
        self.engines.iter_mut().for_each(Engine::start_if_idle);
    }

    /// Handles the copies that have ended, and says whether there were any.
    #[inline]
    pub(super) fn reap_copies(&mut self) -> bool {
        let mut any = false;
        for index in 0..self.engines.len() {
            while let Some((job, result)) = self.engines[index].poll() {
                (any, self.reaping) = (true, true);
                self.job_done(job, result.map_err(Error::from));
            }
        }
        if any {
            self.reaping = false;
            let mut answers = std::mem::take(&mut self.answers);
            answers
                .iter()
                .for_each(|answer| self.send_parts(answer.conn, &[&answer.bytes[..answer.len], &[], &[]]));
            answers.clear();
            self.answers = answers;
        }
        any
    }

    /// Tells the peer that its data has moved. A batch of copies is answered in one burst: the atomic instructions
    /// between two answers would each wait for the last frame to reach the peer's core.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, conn: ConnId, head: impl Head) {
        if !self.reaping {
            return self.send(conn, head);
        }
        let (index, frame) = (self.answers.len(), head.wire());
        self.answers.push(Answer { conn, len: size_of_val(&frame), ..Answer::default() });
        self.answers[index].bytes[..size_of_val(&frame)].copy_from_slice(frame.as_bytes());
    }

    #[inline]
    pub(super) fn job_done(&mut self, Job { op: id, conn, step, access, mapping }: Job, result: Result<u64>) {
        drop(mapping);
        if let Some(access) = access {
            self.conns[conn].end_access(access);
        }
        let value = result.unwrap_or_else(|error| {
            self.fail(id, error);
            0
        });
        let op = &mut self.requests[id];
        op.copies -= 1;
        let (running, role, len) = (!op.has_ended(), op.role, op.span.len);
        match step {
            Step::Landed { chunk } if chunk != 0 => {
                self.send(conn, ChunkDone { why: Why::Natural as u8, chunk })
            }
            Step::Reclaimed { keeper } => self.release(keeper),
            Step::Filled(chunk) => {
                // The op may be done by the time this returns.
                self.requests[id].holds += 1;
                self.ship(conn, chunk);
                return self.release(id);
            }
            Step::Pushed { reader, len } if running => {
                self.acknowledge(conn, Pushed { reader });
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
                    self.send(conn, Finish { status: Status::Eager as u8, op, value });
                }
                return self.succeed(id);
            }
            _ => {}
        }
        if running { self.check_arrival(id) } else { self.try_complete(id) }
    }
}
