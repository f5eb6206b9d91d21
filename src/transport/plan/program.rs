//! What a plan keeps in GPU memory, and the launches of one start.

use std::sync::Arc;
use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::board::Board;
use super::matching::{Matched, Window};
use super::tasks::{Part, Tasks, User};
use crate::cuda::plan_abi::{Phase, PlanState, RawHandle, Run, Task, VERSION, WindowMapping};
use crate::cuda::{CudaError, Device, Stream};
use crate::memory::{Kept, Scratch};
use crate::{Context, Result};

/// A phase that waits has a block for only one in this many multiprocessors. Each holds three blocks, so 12 plans can spin on
/// one GPU at once.
const SPINNING_SHARE: u32 = 4;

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
    tables: Tasks,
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
        let (device, mut tables) = (context.device()?, Tasks::of(matched, board)?);
        let (most_blocks, parts) = (device.prepare_plans()?, std::mem::take(&mut tables.parts));
        let gone = |item| board.gone(item).as_ptr() as u64;
        let window = |(index, window): (usize, &Window)| {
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

        let (turns, pauses) =
            (|index| state + (size_of::<PlanState>() + index * turns_bytes) as u64, tables.pauses);
        let phases = parts.iter().enumerate().map(|(index, &Part { ref tasks, flags, waits })| {
            let (count, tasks) = (tasks.len() as u32, tasks_at + (tasks.start * size_of::<Task>()) as u64);
            let last_turns = if index == 0 && parts.len() > 1 { turns(parts.len() - 1) } else { 0 };
            let blocks = if waits { most_blocks.div_ceil(SPINNING_SHARE) } else { most_blocks };
            (Phase { state, tasks, turns: turns(index), last_turns, count, flags }, count.min(blocks))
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
        let Tasks { tasks, users, .. } = &mut self.tables;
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
