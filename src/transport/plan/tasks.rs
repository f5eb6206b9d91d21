//! Turning a plan's transfers into tasks for its kernel, and those into the phases of a start. Each phase is one launch.
//!
//! | phase | does |
//! |---|---|
//! | out | the mapped puts and gets, and the copies of long messages into their mailboxes |
//! | send | short messages, and every signal |
//! | wait | every wait, each followed by the copy of a short message |
//! | in | the copies of long messages out of their mailboxes |
//!
//! So only a few blocks ever spin. Sending and waiting are one phase, unless the stream pauses for the host between them, or a
//! receive would overwrite what is sent.

use std::ops::Range;

use super::board::Board;
use super::matching::{Access, Matched, Message};
use super::port::Route;
use super::runs::{chunks, is_short, may_overlap, runs};
use crate::cuda::plan_abi::{Phase, Run, Task};
use crate::memory::Span;
use crate::{Error, Refusal, Result, Rights};

/// They take 64 MiB of GPU memory.
const MAX_RUNS: usize = 1 << 20;

const OUT: usize = 0;
const SEND: usize = 1;
const WAIT: usize = 2;
const IN: usize = 3;

/// What in a plan uses one of a peer's regions.
#[derive(Clone, Copy, PartialEq)]
pub enum User {
    Message(usize),
    Access(usize),
    Window(usize),
}

/// A launch: its tasks, the flags of its [`Phase`], and whether any of those tasks waits.
pub struct Part {
    pub tasks: Range<usize>,
    pub flags: u32,
    pub waits: bool,
}

pub struct Tasks {
    pub tasks: Vec<Task>,
    pub users: Vec<Option<User>>,
    /// Those beyond the first of each task. A task's `more` is an index into them.
    pub runs: Vec<Run>,
    pub parts: Vec<Part>,
    pub pauses: bool,
}

#[derive(Default)]
struct Lists {
    phases: [Vec<(Task, Option<User>)>; 4],
    runs: Vec<Run>,
}

impl Lists {
    /// Adds a task for each chunk of a copy of `len` bytes.
    fn copy(
        &mut self,
        phase: usize,
        user: User,
        [src, dst]: [&Span; 2],
        len: usize,
        task: impl Fn(usize) -> Task,
    ) -> Result<()> {
        for (chunk, bytes) in chunks(len).enumerate() {
            let mut all = runs(src, dst, bytes, MAX_RUNS).into_iter();
            let (first, more, more_count) =
                (all.next().unwrap_or_default(), self.runs.len() as u64, all.len() as u32);
            self.runs.extend(all);
            Error::check_limit("irregular pieces in a plan", self.runs.len(), MAX_RUNS)?;
            self.phases[phase].push((Task { first, more, more_count, ..task(chunk) }, Some(user)));
        }
        Ok(())
    }

    fn access(&mut self, user: User, Access { local, at, needed, mapped, .. }: &Access) -> Result<()> {
        let Some(region) = mapped else { return Ok(()) };
        region.rights.check(*needed).map_err(Error::Refused)?;
        let (whole, local) = (region.whole.clone(), &local.span);
        let remote = match &at.layout {
            Some(layout) => whole.select(layout),
            None => whole.slice(at.offset as u64, local.len),
        };
        let remote = &remote.ok_or(Error::Refused(Refusal::OutOfBounds))?;
        let ends = if *needed == Rights::WRITE { [local, remote] } else { [remote, local] };
        self.copy(OUT, user, ends, local.len, |_| Task { needs_peer: 1, ..Task::default() })
    }

    /// The copy into a mailbox or out of it, and on the direct route its signals or waits.
    fn message(&mut self, user: User, message: &Message, gone: u64) -> Result<()> {
        let &Message { shape, is_send, route, ref local, .. } = message;
        let mapped = if is_send { message.their_memory() } else { message.our_memory() };
        let mailbox = message.staging.as_ref().map(|staging| staging.span.ptr).or(mapped);
        let (mailbox, pitch) =
            (mailbox.expect("matching gives each route its mailbox"), shape.pitch() as u64);
        let slot = &Span::host(mailbox + shape.slot(0) as u64, shape.len);
        let with_flag = |chunk, task: Task| match (route, is_send) {
            (Route::Direct, true) => Task { signal: shape.flag(mailbox, chunk), ..task },
            (Route::Direct, false) => Task { awaited: shape.flag(mailbox, chunk), gone, ..task },
            _ => task,
        };
        let (ends, task, [near, far]) = match is_send {
            true => (
                [&local.span, slot],
                Task { slot: [0, pitch], needs_peer: 1, ..Task::default() },
                [SEND, OUT],
            ),
            false => ([slot, &local.span], Task { slot: [pitch, 0], ..Task::default() }, [WAIT, IN]),
        };
        if is_short(shape.len) {
            return self.copy(near, user, ends, shape.len, |chunk| with_flag(chunk, task));
        }
        self.phases[near].extend((route == Route::Direct).then(|| (with_flag(0, task), Some(user))));
        self.copy(far, user, ends, shape.len, |_| task)
    }

    /// A direct receive says that its start has begun. A direct send waits until the one before its own has.
    fn credit(&mut self, user: User, message: &Message, gone: u64) {
        match (message.route, message.our_memory(), message.their_memory()) {
            (Route::Direct, Some(awaited), _) if message.is_send => {
                self.phases[WAIT].push((Task { awaited, lag: 1, gone, ..Task::default() }, None))
            }
            (Route::Direct, _, Some(signal)) => {
                self.phases[SEND].push((Task { signal, ..Task::default() }, Some(user)))
            }
            _ => {}
        }
    }
}

impl Tasks {
    pub fn of(matched: &Matched, board: &Board) -> Result<Self> {
        let (mut lists, gone) = (Lists::default(), |index| board.gone(index).as_ptr() as u64);
        let messages = |is_send| {
            matched.messages.iter().enumerate().filter(move |(_, message)| message.is_send == is_send)
        };
        // In this order, a block that takes a second task has had little to do in its first.
        messages(false).for_each(|(index, message)| lists.credit(User::Message(index), message, gone(index)));
        for (index, message) in matched.messages.iter().enumerate() {
            lists.message(User::Message(index), message, gone(index))?;
        }
        messages(true).for_each(|(index, message)| lists.credit(User::Message(index), message, gone(index)));
        for (index, access) in matched.accesses.iter().enumerate() {
            lists.access(User::Access(index), access)?;
        }

        let pauses = matched.messages.iter().any(|message| message.route != Route::Direct)
            || matched.accesses.iter().any(|access| access.mapped.is_none());
        let Lists { mut phases, runs } = lists;
        let short = |is_send| {
            let buffers = messages(is_send).map(|(_, message)| (&message.local.span, message.shape.len));
            Vec::from_iter(buffers.filter(|&(_, len)| is_short(len)))
        };
        if pauses && phases[SEND].is_empty() {
            // A launch needs a task.
            phases[SEND].push(Default::default());
        } else if !pauses && !may_overlap(&short(true), &short(false)) {
            let waits = std::mem::take(&mut phases[WAIT]);
            phases[SEND].extend(waits);
        }
        let (mut parts, mut end) = (Vec::new(), 0);
        for (index, phase) in phases.iter().enumerate().filter(|(_, phase)| !phase.is_empty()) {
            let flags = match index {
                _ if !pauses => 0,
                SEND => Phase::ASKS_HOST | Phase::PAUSES,
                _ => Phase::ASKS_HOST,
            };
            let waits = phase.iter().any(|(task, _)| task.awaited != 0);
            parts.push(Part { tasks: end..end + phase.len(), flags, waits });
            end += phase.len();
        }
        let (tasks, users) = phases.into_iter().flatten().unzip();
        Ok(Self { tasks, users, runs, parts, pauses })
    }
}
