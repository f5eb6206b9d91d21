//! What a plan keeps in GPU memory, and the launches of one start.
//!
//! A start has up to three phases, each one launch. The first does the mapped puts and gets. The second sends, and receives
//! too if it can. The third receives if that would overwrite what is sent, or if the stream has to pause for the host first.

use std::sync::Arc;
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::board::Board;
use super::matching::{Access, Matched, Message};
use super::memory::Kept;
use super::port::Route;
use super::runs::{chunks, may_overlap, runs};
use crate::cuda::plan_abi::{Phase, PlanState, RawHandle, Run, Task, VERSION, WindowMapping};
use crate::cuda::{CudaError, Device, Stream};
use crate::memory::{Scratch, Span};
use crate::{Context, Error, Refusal, Result, Rights};

/// They take 64 MiB of GPU memory.
const MAX_RUNS: usize = 1 << 20;

/// What in a plan uses one of a peer's regions.
#[derive(Clone, Copy, PartialEq)]
pub enum User {
    Message(usize),
    Access(usize),
    Window(usize),
}

/// The tasks, and the runs beyond the first of each. A task's `more` is an index until they are placed.
#[derive(Default)]
struct Tables {
    tasks: Vec<Task>,
    users: Vec<Option<User>>,
    runs: Vec<Run>,
}

impl Tables {
    fn add(&mut self, user: Option<User>, task: Task) {
        self.tasks.push(task);
        self.users.push(user);
    }

    /// Adds a task for each chunk of a copy of `len` bytes.
    fn copy(
        &mut self,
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
            self.add(Some(user), Task { first, more, more_count, ..task(chunk) });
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
        self.copy(user, ends, local.len, |_| Task { needs_peer: 1, ..Task::default() })
    }

    /// The copy into a mailbox, or out of it.
    fn message(&mut self, index: usize, message: &Message, gone: u64) -> Result<()> {
        let &Message { shape, is_send, route, ref local, .. } = message;
        let (ours, theirs) = ends(message);
        let mailbox = message.staging.as_ref().map(|staging| &staging.span).or(if is_send {
            theirs
        } else {
            ours.as_ref()
        });
        let mailbox = mailbox.expect("matching gives each route its mailbox");
        let (slot, pitch) =
            (&Span::host(mailbox.ptr + shape.slot(0) as u64, shape.len), shape.pitch() as u64);
        let flag = |memory: Option<&Span>, chunk| {
            memory.filter(|_| route == Route::Direct).map_or(0, |memory| shape.flag(memory, chunk))
        };
        if is_send {
            let task = |chunk| Task {
                slot: [0, pitch],
                needs_peer: 1,
                signal: flag(theirs, chunk),
                ..Task::default()
            };
            self.copy(User::Message(index), [&local.span, slot], shape.len, task)
        } else {
            let task = |chunk| Task {
                slot: [pitch, 0],
                awaited: flag(ours.as_ref(), chunk),
                gone,
                ..Task::default()
            };
            self.copy(User::Message(index), [slot, &local.span], shape.len, task)
        }
    }

    /// A direct receive says that its start has begun. A direct send waits until the one before its own has.
    fn credit(&mut self, index: usize, message: &Message, gone: u64) {
        match ends(message) {
            _ if message.route != Route::Direct => {}
            (Some(ours), _) if message.is_send => {
                self.add(None, Task { awaited: ours.ptr, lag: 1, gone, ..Task::default() })
            }
            (_, theirs) => {
                let signal = theirs.map_or(0, |theirs| theirs.ptr);
                self.add(Some(User::Message(index)), Task { signal, ..Task::default() })
            }
        }
    }
}

fn ends(message: &Message) -> (Option<Span>, Option<&Span>) {
    let ours = message.ours.as_ref().map(|region| region.as_slice().span());
    (ours, message.theirs.as_ref().map(|region| &region.whole))
}

/// The launches of a start, each with its blocks.
pub struct Launches {
    phases: Vec<(Phase, u32)>,
    pub pauses: bool,
    pub handle: RawHandle,
}

impl Launches {
    /// # Safety
    /// `stream` is in the GPU's primary context, and the plan's [`Program`] and memory are kept until this has run.
    pub unsafe fn queue(&self, stream: Stream, board: &Board) -> Result<(), CudaError> {
        // SAFETY: the caller vouches for it all.
        self.phases.iter().try_for_each(|&(phase, blocks)| unsafe {
            stream.launch_phase(phase, blocks, &board.words().resume)
        })
    }
}

pub struct Program {
    device: &'static Device,
    /// The state, each phase's counts of starts, the windows, the tasks, and the runs.
    memory: Scratch,
    windows_at: u64,
    windows: Vec<WindowMapping>,
    tables: Tables,
    /// The kernels write it.
    _board: Arc<Board>,
}

impl Program {
    /// `slots` is for kernels' calls on windows that are not mapped. The board's `gone` words are those of the messages, and
    /// then of the windows.
    pub fn new(
        context: &Context,
        matched: &Matched,
        board: &Arc<Board>,
        slots: Option<&Kept>,
        timeout: Duration,
    ) -> Result<(Self, Launches)> {
        let (device, mut tables) = (context.device()?, Tables::default());
        let (most_blocks, gone) = (device.prepare_plans()?, |item| board.gone(item).as_ptr() as u64);
        let messages = |is_send| {
            matched.messages.iter().enumerate().filter(move |(_, message)| message.is_send == is_send)
        };
        let pauses = matched.messages.iter().any(|message| message.route != Route::Direct)
            || matched.accesses.iter().any(|access| access.mapped.is_none());

        matched
            .accesses
            .iter()
            .enumerate()
            .try_for_each(|(index, access)| tables.access(User::Access(index), access))?;
        let first_send = tables.tasks.len();
        messages(true).try_for_each(|(index, message)| tables.message(index, message, gone(index)))?;
        messages(false).for_each(|(index, message)| tables.credit(index, message, gone(index)));
        // A launch needs a task, and the launches around a pause do more than their tasks.
        pauses.then(|| tables.add(None, Task::default()));
        let first_wait = tables.tasks.len();
        messages(false).try_for_each(|(index, message)| tables.message(index, message, gone(index)))?;
        messages(true).for_each(|(index, message)| tables.credit(index, message, gone(index)));
        pauses.then(|| tables.add(None, Task::default()));
        let (end, asks) = (tables.tasks.len(), Phase::ASKS_HOST);
        let buffers = |is_send| {
            Vec::from_iter(messages(is_send).map(|(_, message)| (&message.local.span, message.shape.len)))
        };
        let parts = match pauses {
            true => vec![
                (0..first_send, asks),
                (first_send..first_wait, asks | Phase::PAUSES),
                (first_wait..end, asks | Phase::ENDS),
            ],
            false if may_overlap(&buffers(true), &buffers(false)) => {
                vec![(0..first_send, 0), (first_send..first_wait, 0), (first_wait..end, 0)]
            }
            false => vec![(0..first_send, 0), (first_send..end, 0)],
        };

        let window = |(index, window): (usize, &super::matching::Window)| {
            let whole =
                window.mapped.as_ref().map(|region| (region.whole.ptr, region.whole.len, region.rights));
            let (base, len, rights) = whole.unwrap_or((0, window.key.len, window.key.rights));
            WindowMapping {
                base,
                len: len as u64,
                gone: gone(matched.messages.len() + index),
                rights: rights.0.into(),
                closed: 0,
            }
        };
        let windows = Vec::from_iter(matched.windows.iter().enumerate().map(window));
        let state = PlanState {
            timeout_ns: timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            board: std::ptr::from_ref(board.words()) as u64,
            commands: board.commands().as_ptr() as u64,
            slots: slots.map_or(0, |slots| slots.span.ptr),
            ..PlanState::new_zeroed()
        };
        let (mut start, turns_bytes) = (state.as_bytes().to_vec(), most_blocks as usize * size_of::<u64>());
        start.resize((start.len() + parts.len() * turns_bytes).next_multiple_of(256), 0);
        let sizes =
            [size_of_val(&windows[..]), size_of_val(&tables.tasks[..]), size_of_val(&tables.runs[..])];
        let memory = Scratch::new(
            device,
            start.len() + sizes.iter().sum::<usize>(),
            &start,
            context.arenas(Some(device)),
        )?;
        let (state, windows_at) = (memory.ptr(), memory.ptr() + start.len() as u64);
        let (tasks_at, runs_at) = (windows_at + sizes[0] as u64, windows_at + (sizes[0] + sizes[1]) as u64);
        tables.tasks.iter_mut().for_each(|task| task.more = runs_at + task.more * size_of::<Run>() as u64);
        // SAFETY: the memory has room for the runs.
        unsafe { device.write_now(runs_at, std::mem::take(&mut tables.runs).as_bytes()) }?;

        let phases = parts.into_iter().enumerate().filter(|(_, (tasks, _))| !tasks.is_empty());
        let phases = phases.map(|(index, (tasks, flags))| {
            let turns = state + (size_of::<PlanState>() + index * turns_bytes) as u64;
            let (count, tasks) = (tasks.len() as u32, tasks_at + (tasks.start * size_of::<Task>()) as u64);
            (Phase { state, tasks, turns, count, flags }, count.min(most_blocks))
        });
        let handle = RawHandle { state, mappings: windows_at, count: windows.len() as u32, version: VERSION };
        let program = Self { device, memory, windows_at, windows, tables, _board: board.clone() };
        program.upload()?;
        Ok((program, Launches { phases: phases.collect(), pauses, handle }))
    }

    /// Has kernels that begin after the next [`upload`](Self::upload) keep off this user's region, and fail with `code` if
    /// they need it.
    pub fn close(&mut self, user: User, code: u32) {
        if let User::Window(index) = user {
            self.windows[index].closed = code;
        }
        let Tables { tasks, users, .. } = &mut self.tables;
        tasks
            .iter_mut()
            .zip(users)
            .filter(|(_, of)| **of == Some(user))
            .for_each(|(task, _)| task.closed = code);
    }

    /// Kernels may be reading the tables meanwhile. Only the `closed` words change.
    pub fn upload(&self) -> Result<(), CudaError> {
        // SAFETY: the memory has room for both, one after the other.
        unsafe {
            self.device
                .write_now(self.windows_at, &[self.windows.as_bytes(), self.tables.tasks.as_bytes()].concat())
        }
    }

    /// Has kernels that begin from now on do nothing at all.
    pub fn stop(&self, code: u32) -> Result<(), CudaError> {
        // SAFETY: the state begins with `failed`.
        unsafe { self.device.write_now(self.memory.ptr(), code.as_bytes()) }
    }
}
