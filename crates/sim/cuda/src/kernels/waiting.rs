//! Twins of the library's src/cuda/waiting_kernels.cu.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytemuck::AnyBitPattern;

use super::{Launch, Twin};
use crate::error::{Error, Result, ensure};

pub const TWINS: &[Twin] = &[
    Twin { name: "gpulane_plan", params: &[size_of::<Phase>()], run: plan },
    Twin { name: "gpulane_resident", params: &[size_of::<Resident>()], run: resident },
];

const TIMED_OUT: u32 = 2;
pub const OVERLAP: u32 = 0x207;
const ASKS_HOST: u32 = 1;
const PAUSES: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Run {
    src: u64,
    dst: u64,
    width: u64,
    rows: u32,
    planes: u32,
    row: [u64; 2],
    plane: [u64; 2],
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Task {
    awaited: u64,
    signal: u64,
    gone: u64,
    more: u64,
    slot: [u64; 2],
    lag: u32,
    more_count: u32,
    closed: u32,
    needs_peer: u32,
    first: Run,
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Phase {
    state: u64,
    tasks: u64,
    turns: u64,
    last_turns: u64,
    count: u32,
    flags: u32,
}

/// A plan's `State`, with what never changes in it.
pub struct State<'a> {
    launch: &'a Launch,
    address: u64,
    timeout: Duration,
    board: u64,
}

impl<'a> State<'a> {
    pub fn at(launch: &'a Launch, address: u64) -> Result<Self> {
        let [_, timeout, board]: [u64; 3] = launch.load(address)?;
        Ok(Self { launch, address, timeout: Duration::from_nanos(timeout), board })
    }

    pub fn word(&self, address: u64) -> Result<u32> {
        Ok(self.launch.atomic_u32(address)?.load(SeqCst))
    }

    pub fn fail(&self, code: u32) -> Result {
        let set = |at| Ok(self.launch.atomic_u32(at)?.compare_exchange(0, code, SeqCst, SeqCst).is_ok());
        set(self.address).and_then(|is_first| if is_first { set(self.board).map(drop) } else { Ok(()) })
    }

    /// The code with which a wait that began at `start` fails, unless its word has been written.
    pub fn reason_to_stop(&self, gone: u64, start: Instant) -> Result<Option<u32>> {
        let late = if start.elapsed() > self.timeout { TIMED_OUT } else { 0 };
        Ok([self.word(self.board)?, self.word(gone)?, late].into_iter().find(|&code| code != 0))
    }

    /// Gives 0 or a code.
    pub fn wait(&self, word: u64, value: u64, gone: u64) -> Result<u32> {
        let (start, word) = (Instant::now(), self.launch.atomic_u64(word)?);
        loop {
            match self.reason_to_stop(gone, start)? {
                _ if word.load(SeqCst) >= value => return Ok(0),
                Some(code) => return Ok(code),
                None => self.launch.pause(start)?,
            }
        }
    }

    /// Gives 0 or a code.
    fn run(&self, task: &Task, start: u64) -> Result<u32> {
        let code = match task.awaited {
            _ if task.closed != 0 && task.needs_peer != 0 => task.closed,
            0 => 0,
            word => self.wait(word, start - u64::from(task.lag), task.gone)?,
        };
        if code != 0 {
            return Ok(code);
        }
        for index in 0..=u64::from(task.more_count) {
            let run = if index == 0 { task.first } else { self.launch.load(task.more + (index - 1) * 64)? };
            // The kernel counts a run's words in 32 bits.
            let pieces = u64::from(run.rows) * u64::from(run.planes);
            ensure(pieces <= 1 || pieces * run.width < 1 << 31, Error::LAUNCH_FAILED)?;
            for (plane, row) in
                (0..pieces).map(|piece| (piece / u64::from(run.rows), piece % u64::from(run.rows)))
            {
                let [src, dst] = [(0, run.src), (1, run.dst)].map(|(side, first)| {
                    let steps =
                        plane.wrapping_mul(run.plane[side]).wrapping_add(row.wrapping_mul(run.row[side]));
                    first.wrapping_add(steps).wrapping_add(start % 3 * task.slot[side])
                });
                self.launch.copy(dst, src, run.width)?;
            }
        }
        if task.signal != 0 && task.closed == 0 {
            self.launch.atomic_u64(task.signal)?.store(start, SeqCst);
        }
        Ok(0)
    }
}

fn plan(launch: &Launch) -> Result {
    let phase: Phase = launch.param(0);
    let state = State::at(launch, phase.state)?;
    let board = state.board;
    let ([blocks, 1, 1], [256, 1, 1]) = (launch.grid, launch.block) else { return Err(Error::LAUNCH_FAILED) };
    ensure(blocks <= phase.count && phase.tasks.is_multiple_of(16), Error::LAUNCH_FAILED)?;
    // The first block's count stands for all.
    launch.readable(phase.turns, 8 * u64::from(blocks))?;
    let turn = launch.atomic_u64(phase.turns)?.fetch_add(1, SeqCst);
    let (start, asks_host) = (turn / 2 + 1, phase.flags & ASKS_HOST != 0);
    let is_paused = asks_host && state.word(board + 4)? == 0;
    let is_early = phase.last_turns != 0 && launch.atomic_u64(phase.last_turns)?.load(SeqCst) != turn;
    let mut code = match (state.word(phase.state)?, if asks_host { state.word(board)? } else { 0 }) {
        (0, 0) if is_paused || is_early || turn % 2 == 1 => OVERLAP,
        (0, code) | (code, _) => code,
    };
    for index in 0..u64::from(phase.count) {
        if code == 0 {
            code = state.run(&launch.load(phase.tasks + index * size_of::<Task>() as u64)?, start)?;
        }
    }
    if code != 0 {
        return state.fail(code);
    }
    launch.atomic_u64(phase.turns)?.store(2 * start, SeqCst);
    if phase.flags & PAUSES != 0 {
        launch.atomic_u32(board + 4)?.store(0, SeqCst);
        launch.atomic_u64(board + 8)?.store(start, SeqCst);
    }
    Ok(())
}

#[repr(C)]
#[derive(Clone, Copy, AnyBitPattern)]
struct Resident {
    command: u64,
    left: u64,
    flag: u64,
    ticket: u32,
    idle_ns: u32,
    life_ns: u32,
    _padding: u32,
}

fn resident(launch: &Launch) -> Result {
    let (resident, born): (Resident, _) = (launch.param(0), Instant::now());
    let (mut ticket, mut since) = (resident.ticket, born);
    let [idle, life] = [resident.idle_ns, resident.life_ns].map(|time| Duration::from_nanos(time.into()));
    while ticket == resident.ticket || since - born < life {
        let mut words = [0; 6];
        for (index, word) in (0..).zip(&mut words) {
            *word = launch.atomic_u64(resident.command + 8 * index)?.load(SeqCst);
        }
        let [src_low, src_high, dst_low, dst_high, len, sequence] = words.map(|word| word & 0xffff_ffff);
        match words.iter().all(|word| word >> 32 == u64::from(ticket)) {
            true if len > 0 => {
                launch.copy(dst_high << 32 | dst_low, src_high << 32 | src_low, len)?;
                launch.atomic_u32(resident.flag)?.store(sequence as u32, SeqCst);
                (ticket, since) = (ticket.wrapping_add(1), Instant::now());
            }
            false if since.elapsed() < idle => launch.pause(since)?,
            _ => break,
        }
    }
    launch.atomic_u64(resident.left)?.store(1 << 32 | u64::from(ticket), SeqCst);
    Ok(())
}
